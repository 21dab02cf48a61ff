"""`convert`: each chosen tensor is transposed, then cast, quantised or dequantised."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping
from typing import Any

from xlarray.checkpoint import fp8
from xlarray.checkpoint.casts import Reader, write_cast
from xlarray.checkpoint.folders import TYPE_KEYS
from xlarray.checkpoint.header import Entry
from xlarray.checkpoint.jobs import Job
from xlarray.checkpoint.paths import PathLike, naming, naming_tensor
from xlarray.checkpoint.ranks import RECORD
from xlarray.checkpoint.scales import (
    DEFAULT_BLOCK,
    SECTION,
    find_quantization,
    is_narrow_float,
    with_block,
)
from xlarray.checkpoint.selection import (
    Globs,
    Step,
    Weight,
    check_distinct,
    choose,
    matching,
    steps,
)
from xlarray.checkpoint.sources import Checkpoint, open_checkpoint
from xlarray.checkpoint.targets import Target
from xlarray.checkpoint.writer import Progress, TensorFile
from xlarray.errors import InvalidValueError
from xlarray.kernels.formats import FLOAT32, Format
from xlarray.shape.arguments import brief, integer, integers
from xlarray.shape.element_types import PrimitiveType, TypeLike, primitive_type
from xlarray.shape.shape import Shape

# What a config can name as the type of its model.
_MODEL_TYPES = {name: primitive_type(name) for name in ("bfloat16", "float16", "float32")}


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
) -> list[Step]:
    """Copy a checkpoint, and return what happened to each tensor. A file may be its own target.

    Floating tensors are cast to `element_type`, and matrices that match a glob of `transpose` are
    transposed. `quantize="fp8"` makes block fp8 of the linear weights but those in `keep`, and
    `dequantize` undoes that. Globs match the source's names. `progress(done, total)` is told of
    the bytes written, from any thread but one at a time.

    Finite values that overflow, and a tensor that becomes all zeros, give a RuntimeWarning or, if
    the source would be lost, an error.
    """
    wanted = None if element_type is None else primitive_type(element_type)
    extents = None if block is None else _two_extents(block)
    if saturate and not (wanted or dequantize):
        raise InvalidValueError("saturating needs a type to convert to")
    if quantize is not None and (quantize != "fp8" or dequantize):
        reason = "give one of the two" if dequantize else f"got {brief(quantize)}"
        raise InvalidValueError(f'a checkpoint is quantised to "fp8" or dequantised; {reason}')
    if not quantize and (scale_format is not None or keep):
        raise InvalidValueError("a scale format and tensors to keep are only for quantising")

    plan = Conversion(open_checkpoint(source), only, exclude, rename, extents)
    output = Target(target, plan.source, max_size)
    with naming(plan.source.path):
        plan.transpose(transpose)
        if quantize:
            plan.quantize(fp8.Scheme(extents or DEFAULT_BLOCK, scale_format or "float"), keep)
        elif extents:
            plan.check_block(extents)
        if dequantize:
            plan.dequantize(wanted, bool(saturate), output)
        if wanted:
            plan.cast(wanted, bool(saturate), output)
    return plan.finish(output, dry_run, progress)


def _two_extents(block: Iterable[int]) -> tuple[int, int]:
    match integers(block, "a block"):
        case rows, columns:
            return integer(rows, "a block's height", 1), integer(columns, "a block's width", 1)
    raise InvalidValueError(f"a block has a height and a width; got {brief(block)}")


class Conversion:
    """A plan in the making. Weights wait until a stage gives them a job; the rest are copied."""

    def __init__(
        self,
        source: Checkpoint,
        only: Globs,
        exclude: Globs,
        rename: Mapping[str, str] | None,
        block: tuple[int, int] | None = None,
    ) -> None:
        self.source, self.found = source, find_quantization(source, block)
        with naming(source.path):
            self.weights = choose(source.tensors, self.found.scales, only, exclude, rename)
        self.section = renamed_section(self.found.section, self.weights)
        self.actions: dict[str, list[str]] = collections.defaultdict(list)
        self._jobs: dict[str, Job] = {}
        self._read = [name for weight in self.weights for name in weight.names]
        self._keeps_record = not rename
        self._model_type: str | None = None

    def transpose(self, globs: Globs) -> None:
        matches = matching(self.source.tensors, globs)
        for index, weight in enumerate(self.weights):
            name, _, tensor, scales, _ = weight
            if name not in matches:
                if scales and scales.name in matches:
                    raise InvalidValueError(
                        f"{brief(scales.name)} is transposed only with its weight"
                    )
                continue
            if len(tensor.dimensions) != 2:
                raise InvalidValueError(
                    f"{brief(matches[name])} matches {brief(name)}, which is {tensor.shape}; "
                    f"only matrices can be transposed"
                )
            if scales:
                with naming_tensor(name):
                    block = scales.known_block(tensor)[::-1]
                scales = scales._replace(tensor=scales.tensor.transposed(), block=block)
            self.weights[index] = weight._replace(tensor=tensor.transposed(), scales=scales)
            self._keeps_record = False
            for moved in weight.names:
                self.actions[moved].append("transpose")

    def quantize(self, scheme: fp8.Scheme, keep: Globs) -> None:
        scheme.check()
        if self.found.scales or self.section is not None:
            raise InvalidValueError("this checkpoint is quantised already; dequantise it first")
        kept = matching(self.source.tensors, keep)
        linear = [w for w in self.weights if w.name not in kept and fp8.is_linear(w)]
        if not linear:
            raise InvalidValueError(
                "there is nothing to quantise: no floating matrix named *.weight that is not "
                "an embedding, a router or the output head"
            )
        for weight in linear:
            self._jobs[weight.name] = job = scheme.job(weight)
            _, scales = job.shapes.values()
            self.actions[weight.name].append(f"quantise to {fp8.CODE} with scales {scales}")
        self.section, self._keeps_record = scheme.section(linear, self._waiting()), False

    def check_block(self, block: tuple[int, int]) -> None:
        """It replaces the one on record, without which the scales cannot be read."""
        if not self.found.scales:
            raise InvalidValueError("a block is given, but no weight is quantised")
        for name, _, tensor, scales, _ in self.weights:
            if scales and scales.block is None and is_narrow_float(tensor):
                raise InvalidValueError(
                    f"tensor {brief(name)} is {tensor.shape} with scales {scales.tensor.shape}, so "
                    f"its blocks are not {block[0]}x{block[1]}; to change them, dequantise and "
                    f"quantise again"
                )

    def dequantize(self, wanted: PrimitiveType | None, saturate: bool, output: Target) -> None:
        fp8.check_restorable(self.weights, self.found)
        if not self.found.scales:
            raise InvalidValueError("there is nothing to dequantise: no weight has scales")
        named = next(filter(None, map(self.source.config.get, TYPE_KEYS)), None)
        row = wanted or _MODEL_TYPES.get(str(named), PrimitiveType.BF16)
        if not row.is_floating:
            raise InvalidValueError(f"dequantised values need a floating type; got {row}")
        for index, weight in enumerate(self.weights):
            if weight.scales:
                with naming_tensor(weight.name):
                    read = fp8.Restorable.of(weight.tensor, weight.scales, self.section).read_as
                self._jobs[weight.name] = _casting(weight, read, FLOAT32, row, saturate, output)
                self.actions[weight.name].append(f"dequantise to {row}")
                self.actions[weight.scales.name] = ["multiply into its weight"]
                self.weights[index] = weight._replace(scales=None)
        self.section, self._keeps_record = None, False

    def cast(self, wanted: PrimitiveType, saturate: bool, output: Target) -> None:
        is_declared = self.section is not None and not self._jobs
        self._model_type = next((n for n, row in _MODEL_TYPES.items() if row is wanted), None)
        for weight in self._waiting():
            row = weight.tensor.element_type
            if weight.scales or (is_declared and is_narrow_float(weight.tensor)):
                proof = (
                    f"its scales are {brief(weight.scales.name)}"
                    if weight.scales
                    else SECTION + " says so"
                )
                raise InvalidValueError(
                    f"tensor {brief(weight.name)} is quantised ({proof}), and a plain cast would "
                    f"ignore its scale; add --dequantize"
                )
            if row.is_floating and (row is not wanted or saturate):
                read = weight.tensor.read_as
                self._jobs[weight.name] = _casting(
                    weight, read, row._format, wanted, saturate, output
                )
                self.actions[weight.name].append(f"cast to {wanted}")

    def finish(
        self, output: Target, dry_run: bool, progress: Progress | None, advice: str = ""
    ) -> list[Step]:
        """`advice` follows the message about replicas that disagree."""
        for weight in self._waiting():
            scales = {weight.new_scales_name: weight.scales.tensor} if weight.scales else {}
            self._jobs[weight.name] = Job.copying({weight.new_name: weight.tensor} | scales)
        with naming(self.source.path):
            check_distinct((old, new) for old, job in self._jobs.items() for new in job.shapes)
            self._settle_block()
        self.source.check_replicas(self._read, advice)

        jobs = [
            job._replace(origin="".join(part.file for part in self.source.tensors[name].parts[:1]))
            for name, job in self._jobs.items()
        ]
        # One rank's file may be cast on its own. After anything else its record would be untrue.
        pairs = self.source.metadata.items()
        metadata = {key: value for key, value in pairs if key != RECORD or self._keeps_record}
        output.write(jobs, metadata, self.section, self._model_type, dry_run, progress)
        return steps(self.source.tensors, self.weights, self.actions)

    def _waiting(self) -> list[Weight]:
        return [weight for weight in self.weights if weight.name not in self._jobs]

    def _settle_block(self) -> None:
        """The config has one block for all weights, which transposing may have turned."""
        found = self.found.scales
        pairs = [(w.scales.block, found[w.name].block) for w in self.weights if w.scales]
        blocks = [(new, old) for new, old in pairs if new and old and None not in new]
        if any(new != old for new, old in blocks):
            if len({new[-2:] for new, _ in blocks}) > 1:
                raise InvalidValueError(
                    "the blocks are not square, and a checkpoint has one size of block; "
                    "transpose all of its quantised weights or none"
                )
            self.section = with_block(self.section, blocks[0][0][-2:])


def renamed_section(
    section: dict[str, Any] | None, weights: Iterable[Weight]
) -> dict[str, Any] | None:
    """With the new names of the modules that are not quantised."""
    if section is None or not isinstance(listed := section.get(fp8.UNCONVERTED), list):
        return section
    modules = {w.name.rpartition(".")[0]: w.new_name.rpartition(".")[0] for w in weights}
    return section | {fp8.UNCONVERTED: [modules.get(str(name)) or name for name in listed]}


def _casting(
    weight: Weight, read: Reader, own: Format, wanted: PrimitiveType, saturate: bool, output: Target
) -> Job:
    def run(file: TensorFile, entries: Mapping[str, Entry]) -> str | None:
        loss = write_cast(file, entries[weight.new_name], read, own, saturate)
        message = loss and f"tensor {brief(weight.name)}: {loss}"
        if message and output.replaces_source:
            raise InvalidValueError(
                f"{message}. Nothing was written, since {output.path} has the only copy"
            )
        return message

    return Job({weight.new_name: Shape(wanted, weight.tensor.dimensions, None)}, run)
