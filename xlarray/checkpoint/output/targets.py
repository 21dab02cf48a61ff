"""The DST of `convert` and `merge`: one file or a model folder, and the container that it is."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Iterable, Sequence
from decimal import Decimal

from xlarray.checkpoint.checkpoint import Checkpoint, Origin, Step
from xlarray.checkpoint.formats.files import format_named
from xlarray.checkpoint.formats.files.gguf import GGUF
from xlarray.checkpoint.formats.folders.components import PIPELINE
from xlarray.checkpoint.formats.folders.filenames import weight_files
from xlarray.checkpoint.joined import check_replicas
from xlarray.checkpoint.naming import naming, skipping, warn
from xlarray.checkpoint.output.folder import Folder
from xlarray.checkpoint.output.others import OtherFiles
from xlarray.checkpoint.output.replacement import check_file
from xlarray.checkpoint.output.results import (
    check_written,
    common_permissions,
    named_outputs,
    origins_of,
    result_metadata,
)
from xlarray.checkpoint.output.writer import Draft, writing
from xlarray.checkpoint.progress import Meter, Progress
from xlarray.checkpoint.schemes.declarations import declare
from xlarray.checkpoint.storage import PathLike, as_path
from xlarray.checkpoint.storage.atomic import replacing
from xlarray.checkpoint.storage.files import File
from xlarray.errors import InvalidValueError
from xlarray.shape.arguments import brief, integer

_SIZE = re.compile(
    r"\s*(\d{1,19}(?:\.\d{1,9})?)\s*(?:([kmgt])(i?))?b?\s*", re.ASCII | re.IGNORECASE
)


class Target:
    def __init__(
        self, path: PathLike, source: Origin, max_size: int | str | None, overwrite: bool
    ) -> None:
        self.path, self._overwrite = as_path(path), bool(overwrite)
        self._max_size = None if max_size is None else _as_size(max_size)
        with naming(self.path):
            is_file = self.path.is_file() or format_named(self.path.name)
            self.is_folder = (
                self.path.is_dir()
                or os.fsdecode(path).endswith(("/", os.sep))
                or (not is_file and bool(source.has_folder or max_size))
            )
            usual = None if source.properties is None else GGUF  # a GGUF stays one
            self.file_format = None if self.is_folder else format_named(self.path.name) or usual
            if max_size and self.file_format is GGUF:
                raise InvalidValueError("a GGUF is written as one file; llama-gguf-split cuts it")
            if max_size and not self.is_folder:
                raise InvalidValueError("output that is cut by size needs the name of a folder")

    def write(
        self, members: Sequence[Checkpoint], dry_run: bool, progress: Progress | None
    ) -> None:
        """The members are a model and its components. A file takes only those of a pipeline."""
        if not self.is_folder:
            return self._write_file(members, dry_run, progress)
        folder = Folder(self.path, origins_of(members), self._overwrite)
        folder.add_model(members[0], self._max_size)
        # sentence-transformers reads a component's weights only from one file.
        is_diffusers = len(members) > 1 and (members[0].origin.location / PIPELINE).exists()
        for member in members[1:]:
            folder.add_model(member, self._max_size if is_diffusers else None)
        folder.write(dry_run, progress)

    def _write_file(
        self, members: Sequence[Checkpoint], dry_run: bool, progress: Progress | None
    ) -> None:
        metadata: dict[str, str] = {}
        for member in reversed(members):
            if member.origin.prefix and member.quantization is not None:
                raise InvalidValueError(
                    f"{member.origin.location} is quantised, and a file cannot say so of one "
                    f"component; convert it on its own, or to a folder"
                )
            metadata |= result_metadata(member, declare(member, in_config=False).metadata)
        weights = named_outputs(members).values()
        tensors = {output.name: output.tensor for outputs in weights for output in outputs}
        draft = Draft.plan(self.path, tensors, metadata, file_format=self.file_format)
        self.write_draft(draft, members, dry_run, progress)

    def write_draft(
        self,
        draft: Draft,
        members: Sequence[Checkpoint],
        dry_run: bool,
        progress: Progress | None,
        others: Iterable[File] = (),
    ) -> None:
        overwrite = check_file(draft, members, others, self._overwrite)
        _warn_of_other_weights(members)
        if dry_run:
            return check_replicas(draft.tensors.values())
        create = functools.partial(
            replacing, overwrite=overwrite, permissions=common_permissions(members)
        )
        with writing(
            {self.path: draft}, Meter(draft.layout.tensor_bytes, progress), create=create
        ) as findings:
            check_written(members, findings)


class Container:
    """A container gives a result its names, settings and files. This one keeps the source's."""

    has_forms_of_experts = True

    def __init__(self, target: Target) -> None:
        self.target = target

    def translate(self, model: Checkpoint) -> Checkpoint:
        """Give the model with the names and settings that it has in the container."""
        return model

    def write(
        self, members: Sequence[Checkpoint], dry_run: bool, progress: Progress | None
    ) -> list[Step]:
        """Write a translated model and its components, and return the plan."""
        self.target.write(members, dry_run, progress)
        return [step for member in members for step in member.plan()]


def _warn_of_other_weights(members: Sequence[Checkpoint]) -> None:
    root, skipped = members[0].origin, []
    for member in members:
        others = OtherFiles(member.origin, member.adapters)
        names = others.left_out + others.unmerged + weight_files(others.copied)
        skipped += [member.origin.prefix + name for name in names]
    if not root.is_pipeline:
        skipped += [f"{name}/" for name in root.components]
    if skipped:
        reason = "a file takes only the model's own weights"
        warn(f"{root.location}: {skipping(skipped, reason)}")


def _as_size(size: int | str) -> int:
    """Bytes, from a number or from text such as 5GB or 512MiB."""
    if isinstance(size, str):
        if not (match := _SIZE.fullmatch(size)):
            raise InvalidValueError(f"a size looks like 5GB, 512MiB or 1000000; got {brief(size)}")
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        size = int(Decimal(number) * (1024 if binary else 1000) ** power)
    return integer(size, "a file's largest size", 1)
