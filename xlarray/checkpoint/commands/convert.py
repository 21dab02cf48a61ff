"""`convert`: select, dequantise, merge adapters, regroup experts, transpose, cast or quantise."""

from __future__ import annotations

import math
import numbers
import os
from collections.abc import Iterable, Mapping, Sequence, Set
from typing import Any, TypeAlias

from xlarray.checkpoint.checkpoint import Checkpoint, Origin, Step
from xlarray.checkpoint.formats import open_components, open_origin, with_config, with_ways
from xlarray.checkpoint.formats.adapters import Adapter, open_adapter
from xlarray.checkpoint.formats.files import format_named
from xlarray.checkpoint.formats.files.gguf import GGUF
from xlarray.checkpoint.formats.files.safetensors import SAFETENSORS
from xlarray.checkpoint.naming import naming
from xlarray.checkpoint.output.targets import Container, Target
from xlarray.checkpoint.progress import Progress
from xlarray.checkpoint.schemes.presets import Options
from xlarray.checkpoint.schemes.recognition import recognise
from xlarray.checkpoint.steps import transposition
from xlarray.checkpoint.steps.adapting import merge_adapter
from xlarray.checkpoint.steps.experts import FORMS, to_form
from xlarray.checkpoint.steps.fitting import fitted
from xlarray.checkpoint.steps.globs import Globs, matching
from xlarray.checkpoint.steps.policies import Choices, Policy, cast_or_preset
from xlarray.checkpoint.steps.selection import Selection, select
from xlarray.checkpoint.steps.unwrapping import unwrap
from xlarray.checkpoint.storage import PathLike
from xlarray.errors import InvalidValueError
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
    quantize: str | None = None,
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
) -> list[Step]:
    """Copy a checkpoint, and return what happened to each tensor.

    Args:
        source: a checkpoint in any format that xlarray reads, at a path or a URL.
        target: the file or folder to write. A name that ends in .gguf makes a GGUF.
        element_type: the type to cast floating tensors to.
        saturate: whether overflow gives the largest finite value of that type.
        transpose: globs of the matrices to transpose.
        quantize: a scheme for the linear weights, such as "fp8_dynamic" or "w4a16". For a GGUF it
            is one of llama-quantize's mixes, such as "q4_k_m".
        dequantize: undo the source's quantisation first.
        block: the rows and columns that share a scale, such as `(1, 64)`.
        scale_format: for the scheme "fp8", "float" or "ue8m0", which gives powers of two.
        keep: globs of tensors that are neither quantised nor cast.
        only: globs of the tensors to take.
        exclude: globs of the tensors to leave out.
        rename: maps globs to new names, in which each `*` is what that `*` of the glob matched.
        max_size: makes the result a folder of files of at most this size, such as "5GB".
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

    Globs match the source's names. A cast that overflows, or that ruins a tensor, is refused.

    >>> xl.save("a.safetensors", {"w": np.ones((4, 2), np.float32)})
    >>> xl.checkpoint.convert("a.safetensors", "b.safetensors", element_type="bf16")[0].action
    'cast to bf16'
    """
    choices = Choices(
        element_type=None if element_type is None else primitive_type(element_type),
        saturate=bool(saturate),
        quantize=quantize,
        dequantize=bool(dequantize),
        scaling=Options(None if block is None else _two_extents(block), scale_format),
        keeps_some=bool(keep),
        imatrix=imatrix,
        tensor_types=tensor_types,
        pure=bool(pure),
        by_names=bool(by_names),
        loader=loader,
    )
    if experts not in (None, *FORMS):
        raise InvalidValueError(f"experts are {' or '.join(FORMS)}; got {brief(experts)}")
    origin = with_ways(with_config(open_origin(source), config), ways)
    adapters = [open_adapter(*pair) for pair in _with_strengths(lora)]
    if adapters or experts:
        origin.refuse_pipeline("given an adapter" if adapters else "given other experts")
    output = Target(target, origin, max_size, overwrite)
    if quantize:
        origin.refuse_pipeline("quantised")
    policy, container = _policy_and_container(choices, origin, output)
    if saturate and not (policy.can_saturate or adapters):
        raise InvalidValueError("saturating needs a type to convert to")
    changes = element_type, quantize, dequantize, transpose, only, exclude, rename, experts
    is_model = bool(config or adapters) or _keeps_own_config(origin, output, any(changes))
    components = open_components(origin) if output.is_folder or origin.is_pipeline else []
    members = [recognise(member, policy.source_block) for member in (origin, *components)]
    # Globs see a model's own weights or, if it has none, those of its components.
    own, others = (members, []) if origin.is_pipeline else (members[:1], members[1:])
    with naming(origin.location):
        keys = [key for member in own for key in member.source_keys]
        selection, transposed = Selection.of(keys, only, exclude, rename), matching(keys, transpose)
        matches = matching(keys, keep)
        kept = {name for member in own for key in matches for name in member.sources_of(key)}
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
        _check_still_there(transposed.keys() & selected, own)
        own = [transposition.transpose(member, transposed) for member in own]
        is_changed = bool(own[0].adapters or experts)
        has_config = output.is_folder or output.file_format is GGUF
        own[0] = fitted(own[0], is_changed=is_changed, has_config=has_config, by_names=by_names)
        results = [_result(member, policy, container, kept) for member in own]
        # Components follow the model's type, but their loaders take no scheme of the model's.
        plain = Policy(choices)
        results += [_result(plain.restore(member), plain, container, set()) for member in others]
    return container.write(results, dry_run, progress)


def _keeps_own_config(origin: Origin, target: Target, is_changed: bool) -> bool:
    """Tell whether the result is a new model under the source's config, and not just a copy."""
    if target.file_format is GGUF:
        return True
    if origin.is_pipeline or not (origin.is_folder and target.is_folder):
        return False
    is_copy = not origin.ways and SAFETENSORS in map(format_named, origin.files)
    return is_changed or not is_copy


def _policy_and_container(
    choices: Choices, origin: Origin, target: Target
) -> tuple[Policy, Container]:
    if target.file_format is not GGUF:
        return cast_or_preset(choices), Container(target)
    # These import the gguf package, which would slow the start of every other command.
    from xlarray.checkpoint.output.gguf import GgufContainer
    from xlarray.checkpoint.steps.mixing import MixPolicy

    origin.refuse_pipeline("made a GGUF")
    return MixPolicy(choices, origin), GgufContainer(target)


def _result(model: Checkpoint, policy: Policy, container: Container, kept: Set[str]) -> Checkpoint:
    return policy.encode(container.translate(policy.cast(model, kept)), kept)


def _check_still_there(transposed: Set[str], members: Sequence[Checkpoint]) -> None:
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
