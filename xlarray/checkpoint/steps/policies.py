"""A *policy* gives each tensor its encoding: a cast, a preset, or a mix of `mixing.py`.

Values are exact in f32 from `restore` until the policy rounds them, so none is rounded twice.
"""

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from xlarray.checkpoint.casts import judged_cast
from xlarray.checkpoint.checkpoint import Checkpoint
from xlarray.checkpoint.models.config import with_model_type
from xlarray.checkpoint.models.loaders import loaders_named
from xlarray.checkpoint.models.model import Model
from xlarray.checkpoint.quantized import Quantized
from xlarray.checkpoint.schemes import PRESETS
from xlarray.checkpoint.schemes.fp8 import Fp8
from xlarray.checkpoint.schemes.presets import Options
from xlarray.checkpoint.schemes.weights import Opaque
from xlarray.checkpoint.steps.checking import checked
from xlarray.checkpoint.steps.dequantization import dequantize, has_stale_section, readable_weights
from xlarray.checkpoint.steps.globs import matching, on_either_side
from xlarray.checkpoint.steps.quantization import Wishes, quantize
from xlarray.errors import InvalidValueError
from xlarray.paths import PathLike
from xlarray.shape.arguments import brief
from xlarray.shape.element_types import PrimitiveType


class Choices(NamedTuple):
    """The choices are the arguments of `convert` that make a policy."""

    element_type: PrimitiveType | None
    saturate: bool
    quantize: str | None
    dequantize: bool
    scaling: Options
    keep: Sequence[str]
    imatrix: PathLike | None
    tensor_types: Mapping[str, str] | None
    pure: bool
    by_names: bool
    loader: str | None
    metadata: Mapping[str, object] | None
    max_size: int | None
    target_size: int | None = None
    is_one_of_several: bool = False


class Policy:
    """This base policy only casts. `kept` names the stored tensors that a policy spares."""

    declares_anew = False  # whether its result says nothing of the source's scheme

    def __init__(self, choices: Choices) -> None:
        self.choices = choices
        self.source_block = choices.scaling.block  # of a source in fp8
        self.can_saturate = bool(choices.element_type or choices.dequantize)

    def check(self, members: Sequence[Checkpoint]) -> None:
        """Refuse what would do nothing to a model or any of its components, or contradicts them."""
        kind = self.choices.element_type
        if self.choices.dequantize and kind and not kind.is_floating:
            raise InvalidValueError(f"dequantised values need a floating type; got {kind}")
        if any(member.quantized_keys for member in members):
            if self.source_block:
                for member in members:
                    self._check_block(member)
        elif self.source_block:
            raise InvalidValueError("a block is given, but no weight is quantised")
        elif self.choices.dequantize and not any(map(has_stale_section, members)):
            for member in members:  # any refusal from here is more specific
                readable_weights(member)
            raise InvalidValueError("there is nothing to dequantise: no weight has scales")

    def kept(self, members: Sequence[Checkpoint]) -> set[str]:
        """Find the stored tensors that the user's globs spare."""
        keys = [key for member in members for key in member.source_keys]
        matches = matching(keys, on_either_side(self.choices.keep, keys, members[0].other_names))
        return {name for member in members for key in matches for name in member.sources_of(key)}

    def restore(self, model: Checkpoint) -> Checkpoint:
        """Undo the source's quantisation, if that is asked for or only a config is left of it."""
        is_due = self.choices.dequantize or (self.declares_anew and has_stale_section(model))
        return dequantize(model) if is_due else model

    def cast(self, model: Checkpoint, kept: Collection[str]) -> Checkpoint:
        """Note the plain types, before the container translates the model."""
        if not (wanted := self.choices.element_type):
            return model
        spared, types = set(model.made_of(kept)), dict(model.types)
        is_narrow = wanted not in (PrimitiveType.F32, PrimitiveType.F64)
        precise = Model(model).kept_in_f32(wanted) - spared if is_narrow else set()
        for key, tensor in model.tensors.items():
            if key in spared:
                continue
            if isinstance(tensor, Quantized):
                advice = "--keep spares it" if isinstance(tensor, Opaque) else "add --dequantize"
                raise InvalidValueError(
                    f"tensor {brief(key)} is quantised ({tensor.describe(key)}), and a plain cast "
                    f"would ignore its scale; {advice}"
                )
            is_changed = key in types or tensor.element_type is not wanted or self.choices.saturate
            if tensor.element_type.is_floating and is_changed and key not in precise:
                types[key] = wanted
        return replace(model, types=types, new_config=with_model_type(model.config, wanted))

    def encode(self, model: Checkpoint, kept: Collection[str]) -> Checkpoint:
        """Give the translated model's tensors as they are stored."""
        return self._rounded(model, model.types)

    def _rounded(self, model: Checkpoint, keys: Collection[str]) -> Checkpoint:
        """Round these tensors to the types that the steps have noted, and forget the others'."""
        cast_once = functools.cache(judged_cast)  # so that tied weights stay tied
        saturate = self.choices.saturate
        due = {key: kind for key, kind in model.types.items() if key in keys}
        tensors = {key: cast_once(model.tensors[key], kind, saturate) for key, kind in due.items()}
        actions = {key: f"cast to {kind}" for key, kind in due.items()}
        return replace(model.changed(tensors, actions), types={})

    def _check_block(self, checkpoint: Checkpoint) -> None:
        """Refuse a given block that does not fit the scales. It has replaced the recorded one."""
        for key, weight in checkpoint.tensors.items():
            if isinstance(weight, Fp8) and weight.block is None:
                raise InvalidValueError(
                    f"tensor {brief(key)} is {weight.codes.shape} with scales "
                    f"{weight.scales().shape}, so its blocks are not "
                    f"{'x'.join(map(str, self.source_block or ()))}; to change them, give "
                    f"--dequantize --quantize fp8"
                )


class PresetPolicy(Policy):
    """This policy quantises the linear weights to a scheme, and casts the rest."""

    declares_anew = True

    def __init__(self, choices: Choices) -> None:
        super().__init__(choices)
        name = choices.quantize
        if not isinstance(name, str) or name.lower() not in PRESETS:
            raise InvalidValueError(
                f"a checkpoint is quantised to one of {' '.join(PRESETS)}; got {brief(name)}. "
                f"Types such as q4_k_m need a result that ends in .gguf"
            )
        loaders = loaders_named(choices.loader)
        self._wishes = Wishes(PRESETS[name.lower()], choices.scaling, loaders, choices.by_names)
        self.source_block = None  # the block is that of the result

    def encode(self, model: Checkpoint, kept: Collection[str]) -> Checkpoint:
        model = super().encode(quantize(model, self._wishes, kept), kept)
        return model.changed({key: checked(key, one) for key, one in model.tensors.items()}, {})


def cast_or_preset(choices: Choices) -> Policy:
    for_gguf = choices.tensor_types, choices.pure, choices.metadata, choices.target_size
    if choices.imatrix is not None or any(for_gguf):
        raise InvalidValueError(
            "--imatrix, --tensor-type, --pure, --target-size and --metadata need a result that "
            "ends in .gguf"
        )
    if choices.quantize is not None:
        return PresetPolicy(choices)
    if choices.scaling.scale_format is not None:
        raise InvalidValueError("a scale format is only for quantising")
    if choices.loader is not None:
        raise InvalidValueError("--for is only for quantising")
    if choices.keep and not choices.element_type:
        raise InvalidValueError("tensors to keep are only for quantising or casting")
    return Policy(choices)
