"""`convert`: select, dequantise, merge adapters, regroup experts, transpose, cast or quantise."""

from __future__ import annotations

import math
import numbers
import os
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, TypeAlias

from xlarray.checkpoint.checkpoint import Checkpoint, Origin, Plan
from xlarray.checkpoint.commands.ladders import folders_for, ladder, merged_plans, naming_rung
from xlarray.checkpoint.formats import open_components, open_origin, with_config, with_ways
from xlarray.checkpoint.formats.adapters import Adapter, open_adapter
from xlarray.checkpoint.formats.files import format_named
from xlarray.checkpoint.formats.files.gguf import GGUF
from xlarray.checkpoint.formats.files.safetensors import SAFETENSORS
from xlarray.checkpoint.output.publishing import publish
from xlarray.checkpoint.output.targets import Container, Target, as_max_size
from xlarray.checkpoint.progress import Progress
from xlarray.checkpoint.schemes.presets import Options
from xlarray.checkpoint.schemes.recognition import recognise
from xlarray.checkpoint.steps import transposition
from xlarray.checkpoint.steps.adapting import merge_adapter
from xlarray.checkpoint.steps.experts import FORMS, to_form
from xlarray.checkpoint.steps.fitting import fitted
from xlarray.checkpoint.steps.globs import Globs, listed, matching, on_either_side
from xlarray.checkpoint.steps.policies import Choices, Policy, cast_or_preset
from xlarray.checkpoint.steps.selection import Selection, select
from xlarray.checkpoint.steps.unwrapping import unwrap
from xlarray.errors import InvalidValueError
from xlarray.naming import naming
from xlarray.paths import PathLike
from xlarray.shape.arguments import brief, integer, integers
from xlarray.shape.element_types import TypeLike, primitive_type

Adapters: TypeAlias = (
    PathLike | Iterable[PathLike | tuple[PathLike, float]] | Mapping[PathLike, float]
)


def convert(
    source: PathLike,
    target: PathLike,
    *,
    element_type: TypeLike | None = None,
    saturate: bool = False,
    transpose: Globs = (),
    quantize: str | Iterable[str] | None = None,
    dequantize: bool = False,
    block: Iterable[int] | None = None,
    scale_format: str | None = None,
    keep: Globs = (),
    only: Globs = (),
    exclude: Globs = (),
    rename: Mapping[str, str] | None = None,
    max_size: int | str | None = None,
    dry_run: bool = False,
    progress: Progress | None = None,
    imatrix: PathLike | None = None,
    tensor_types: Mapping[str, str] | None = None,
    pure: bool = False,
    lora: Adapters = (),
    experts: str | None = None,
    config: PathLike | None = None,
    overwrite: bool = False,
    by_names: bool = False,
    loader: str | None = None,
    ways: int | None = None,
    target_size: int | str | Iterable[int | str] | None = None,
    metadata: Mapping[str, object] | None = None,
) -> Plan:
    """Copy a checkpoint, and return what happened to each tensor.

    Args:
        source: a checkpoint in any format that xlarray reads, at a path or a URL.
        target: the file or folder to write. A name that ends in .gguf makes a GGUF, and the
            folder of a GGUF is a model for transformers. With `quantize` or `target_size`, a `{}`
            in it stands for each of those.
        element_type: the type to cast floating tensors to.
        saturate: whether overflow gives the largest finite value of that type.
        transpose: globs of the matrices to transpose.
        quantize: a scheme for the linear weights, such as "fp8_dynamic" or "w4a16". For a GGUF it
            is one of llama-quantize's mixes, such as "q4_k_m". Several, as a list or with commas,
            give a result for each from one read.
        dequantize: undo the source's quantisation first.
        block: the rows and columns that share a scale, such as `(1, 64)`.
        scale_format: for the scheme "fp8", "float" or "ue8m0", which gives powers of two.
        keep: globs of tensors that are neither quantised nor cast.
        only: globs of the tensors to take.
        exclude: globs of the tensors to leave out.
        rename: maps globs to new names, in which each `*` is what that `*` of the glob matched.
        max_size: cuts a folder or a GGUF into files of at most this size, such as "5GB".
        dry_run: return the plan, and write nothing.
        progress: called with the bytes done and their total, from any thread but one at a time.
        imatrix: for a GGUF, the file of an importance matrix.
        tensor_types: for a GGUF, maps globs to types that go before the mix's.
        pure: for a GGUF, give the mix only its base type.
        lora: the folder of a PEFT adapter to merge, several, or a mapping of them to strengths.
            Its tokenizer goes before the model's.
        experts: the form to give a mixture of experts, "stacked" or "separate".
        config: a model's folder, which supplies the config and the tokenizer.
        overwrite: replace the target if it exists, unless it is read or a part of a model.
        by_names: go by the tensors' names, for a family or an architecture that is not known, and
            do not check them against the config.
        loader: the one that a quantised folder is for: "transformers", "vllm" or "sglang". By
            default it must be right in all three.
        ways: how many ranks the source has, if its files do not record that.
        target_size: for a GGUF, the size within which each tensor's type is chosen. It may be
            several, like `quantize`.
        metadata: for a GGUF, values by key. Text is read as JSON, unless the key's value is text.

    Globs match the source's names. From a GGUF to a folder they take either side's, but `rename`
    only the folder's. Towards a GGUF, `keep` and `tensor_types` take either side's. A cast that
    overflows, or that ruins a tensor, is refused.

    >>> xl.save("a.safetensors", {"w": np.ones((4, 2), np.float32)})
    >>> xl.checkpoint.convert("a.safetensors", "b.safetensors", element_type="bf16")[0].action
    'cast to bf16'
    """
    choices = Choices(
        element_type=None if element_type is None else primitive_type(element_type),
        saturate=bool(saturate),
        quantize=None,
        dequantize=bool(dequantize),
        scaling=Options(None if block is None else _two_extents(block), scale_format),
        keep=listed(keep),
        imatrix=imatrix,
        tensor_types=tensor_types,
        pure=bool(pure),
        by_names=bool(by_names),
        loader=loader,
        metadata=metadata,
        max_size=as_max_size(max_size),
    )
    rungs = ladder(target, choices, quantize, target_size)
    quantize = rungs[0].choices.quantize
    if experts not in (None, *FORMS):
        raise InvalidValueError(f"experts are {' or '.join(FORMS)}; got {brief(experts)}")
    origin = with_ways(with_config(open_origin(source), config), ways)
    adapters = [open_adapter(*pair) for pair in _with_strengths(lora)]
    if adapters or experts:
        origin.refuse_pipeline("given an adapter" if adapters else "given other experts")
    outputs = [Target(one.path, origin, choices.max_size, overwrite, one.is_typed) for one in rungs]
    if len({(one.is_folder, one.file_format) for one in outputs}) > 1:
        raise InvalidValueError("some of the results would be folders and others not; end DST in /")
    if quantize:
        origin.refuse_pipeline("quantised")
    output = outputs[0]
    policies, container = _policies_and_container([one.choices for one in rungs], origin, output)
    policy = policies[0]  # until they encode, all do the same
    if saturate and not (policy.can_saturate or adapters):
        raise InvalidValueError("saturating needs a type to convert to")
    changes = element_type, quantize, dequantize, transpose, only, exclude, rename, experts
    is_model = bool(config or adapters) or _keeps_own_config(origin, output, any(changes))
    components = open_components(origin) if output.is_folder or origin.is_pipeline else []
    if origin.properties is not None and output.is_folder and not by_names:
        members = [_model_in_gguf(origin, keeps_mxfp4=not dequantize)]
    else:
        members = [recognise(member, policy.source_block) for member in (origin, *components)]
    # Globs see a model's own weights or, if it has none, those of its components.
    own, others = (members, []) if origin.is_pipeline else (members[:1], members[1:])
    with naming(origin.location):
        keys = [key for member in own for key in member.source_keys]
        only, exclude, transpose = (
            on_either_side(globs, keys, own[0].other_names) for globs in (only, exclude, transpose)
        )
        selection, transposed = Selection.of(keys, only, exclude, rename), matching(keys, transpose)
        kept = policy.kept(own)
        own = [select(member, selection) for member in own]
        selected = {key for member in own for key in member.tensors}
        policy.check(own + others)
        own = [policy.restore(member) for member in own]
        remaining: Sequence[Adapter] = adapters
        if is_model:
            own[0], remaining = unwrap(own[0], adapters, choices.dequantize)
        for adapter in remaining:
            own = [merge_adapter(own[0], adapter, choices.dequantize)]
        if experts and container.has_forms_of_experts:
            own = [to_form(own[0], experts, for_quantizing=bool(quantize))]
        _check_not_regrouped(transposed.keys() & selected, own)
        own = [transposition.transpose(member, transposed) for member in own]
        is_changed = bool(own[0].adapters or experts)
        has_config = output.is_folder or output.file_format is GGUF
        own[0] = fitted(own[0], is_changed=is_changed, has_config=has_config, by_names=by_names)
        own = [container.translate(policy.cast(member, kept)) for member in own]
        # Components follow the model's type, but their loaders take no scheme of the model's.
        plain = Policy(choices)
        others = [plain.encode(plain.cast(plain.restore(one), set()), set()) for one in others]
        encoded = []
        for rung, own_policy in zip(rungs, policies, strict=True):
            with naming_rung(rung):
                encoded.append([*(own_policy.encode(member, kept) for member in own), *others])
    with folders_for(rungs, target):
        results = list(map(container.plan, outputs, encoded))
        publish(results, dry_run, progress)
    plans = [[step for member in members for step in member.plan()] for members in encoded]
    steps = merged_plans(rungs, plans)
    if len(results) == 1 and output.file_format is not GGUF:
        return Plan(steps)
    return Plan(steps, {d.path: d.layout.byte_size for result in results for d in result.drafts})


def _keeps_own_config(origin: Origin, target: Target, is_changed: bool) -> bool:
    """Tell whether the result is a new model under the source's config, and not just a copy."""
    if target.file_format is GGUF:
        return True
    if origin.is_pipeline or not (origin.is_folder and target.is_folder):
        return False
    is_copy = not origin.ways and SAFETENSORS in map(format_named, origin.files)
    return is_changed or not is_copy


def _policies_and_container(
    choices: Sequence[Choices], origin: Origin, target: Target
) -> tuple[Sequence[Policy], Container]:
    if target.file_format is not GGUF:
        return list(map(cast_or_preset, choices)), Container()
    # These import the gguf package, which would slow the start of every other command.
    from xlarray.checkpoint.output.gguf import GgufContainer
    from xlarray.checkpoint.steps.budgeting import BudgetPolicy
    from xlarray.checkpoint.steps.mixing import Encoders, MixPolicy

    origin.refuse_pipeline("made a GGUF")
    encoders = Encoders(choices[0])
    policies = [
        (BudgetPolicy if one.target_size else MixPolicy)(one, origin, encoders) for one in choices
    ]
    return policies, GgufContainer()


def _model_in_gguf(origin: Origin, keeps_mxfp4: bool) -> Checkpoint:
    from xlarray.checkpoint.steps.translating import as_model

    with naming(origin.location):
        try:
            return as_model(origin, keeps_mxfp4)
        except InvalidValueError as error:
            raise InvalidValueError(
                f"{error}. With --by-names, a folder takes the tensors as they are, and is no model"
            ) from None


def _check_not_regrouped(transposed: Set[str], members: Sequence[Checkpoint]) -> None:
    """Refuse to transpose experts that regrouping has replaced, which would silently do nothing."""
    keys = {key for member in members for key in member.tensors}
    if lost := [key for key in transposed - keys if ".experts." in key]:
        raise InvalidValueError(
            f"the experts of {brief(min(lost))} are regrouped, so it cannot be transposed as well"
        )


def _with_strengths(lora: Adapters | None) -> list[tuple[PathLike, float]]:
    given: Iterable[Any] = lora.items() if isinstance(lora, Mapping) else lora or ()  # type: ignore[assignment]
    if isinstance(lora, str | bytes | os.PathLike) or not isinstance(given, Iterable):
        given = [lora]
    pairs = [one if isinstance(one, tuple) and len(one) == 2 else (one, 1) for one in given]
    for _, strength in pairs:
        if not isinstance(strength, numbers.Real) or not math.isfinite(strength):
            raise InvalidValueError(f"a strength is a finite number; got {brief(strength)}")
    return [(path, float(strength)) for path, strength in pairs]


def _two_extents(block: Iterable[int]) -> tuple[int, int]:
    match integers(block, "a block"):
        case rows, columns:
            return integer(rows, "a block's height", 1), integer(columns, "a block's width", 1)
    raise InvalidValueError(f"a block has a height and a width; got {brief(block)}")
