"""The DST of `convert` and `merge`: one file or a model folder, and the container that it is."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from pathlib import Path

from xlarray.checkpoint.checkpoint import Checkpoint, Origin
from xlarray.checkpoint.formats.files import format_named
from xlarray.checkpoint.formats.files.gguf import GGUF
from xlarray.checkpoint.formats.folders.components import PIPELINE
from xlarray.checkpoint.formats.folders.filenames import weight_files
from xlarray.checkpoint.output.folder import Folder
from xlarray.checkpoint.output.others import OtherFiles
from xlarray.checkpoint.output.publishing import Files, Result
from xlarray.checkpoint.output.replacement import check_file, check_parts
from xlarray.checkpoint.output.results import (
    named_outputs,
    origins_of,
    result_metadata,
)
from xlarray.checkpoint.output.writer import Draft
from xlarray.checkpoint.schemes.declarations import declare
from xlarray.checkpoint.storage.files import File
from xlarray.errors import InvalidValueError
from xlarray.naming import naming, skipping, warn
from xlarray.paths import PathLike, as_path
from xlarray.shape.arguments import brief, integer

_SIZE = re.compile(
    r"\s*(\d{1,19}(?:\.\d{1,9})?)\s*(?:([kmgt])(i?))?b?\s*", re.ASCII | re.IGNORECASE
)


class Target:
    def __init__(
        self,
        path: PathLike,
        source: Origin,
        max_size: int | None,
        overwrite: bool,
        is_typed: bool = True,
    ) -> None:
        """`is_typed` says that the user gave this very path. Only then may it be the source."""
        self._is_typed = is_typed
        self.path, self._overwrite = as_path(path), bool(overwrite)
        self.max_size = max_size
        with naming(self.path):
            is_file = self.path.is_file() or format_named(self.path.name)
            usual = None if source.properties is None else GGUF  # a GGUF stays one
            self.is_folder = (
                self.path.is_dir()
                or os.fsdecode(path).endswith(("/", os.sep))
                or (not is_file and bool(source.has_folder or max_size))
            )
            self.file_format = None if self.is_folder else format_named(self.path.name) or usual
            if max_size and not self.is_folder and self.file_format is not GGUF:
                raise InvalidValueError(
                    "output that is cut by size needs the name of a folder, or of a GGUF"
                )

    def plan(self, members: Sequence[Checkpoint]) -> Result:
        """Plan the result for a model and its components. A file takes only a pipeline's."""
        if not self.is_folder:
            return self.as_files([self._plan_file(members)], members)
        folder = Folder(self.path, origins_of(members), self._overwrite)
        folder.add_model(members[0], self.max_size)
        # sentence-transformers reads a component's weights only from one file.
        is_diffusers = len(members) > 1 and (members[0].origin.location / PIPELINE).exists()
        for member in members[1:]:
            folder.add_model(member, self.max_size if is_diffusers else None)
        return folder.checked()

    def _plan_file(self, members: Sequence[Checkpoint]) -> Draft:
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
        return Draft.plan(self.path, tensors, metadata, file_format=self.file_format)

    def as_files(
        self,
        drafts: Sequence[Draft],
        members: Sequence[Checkpoint],
        others: Sequence[File] = (),
        earlier: Iterable[Path] = (),
    ) -> Result:
        """Check drafts as a result, and return it.

        `others` are files that are read besides the members'. `earlier` has the files of an
        existing GGUF of this name, whole or in parts.
        """
        paths, overwrite = [draft.path for draft in drafts], self._overwrite
        if len(drafts) == 1:
            overwrite = check_file(drafts[0], members, others, overwrite, self._is_typed)
        stale = []
        if self.max_size:
            stale = check_parts(paths, earlier, members, others, self._overwrite)
        _warn_of_other_weights(members)
        return Files(drafts, members, overwrite, stale)


class Container:
    """A container gives a result its names, settings and files. This one keeps the source's."""

    has_forms_of_experts = True

    def translate(self, model: Checkpoint) -> Checkpoint:
        """Give the model with the names and settings that it has in the container."""
        return model

    def plan(self, target: Target, members: Sequence[Checkpoint]) -> Result:
        """Plan the files of a translated model and its components."""
        return target.plan(members)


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


def as_max_size(size: int | str | None) -> int | None:
    return None if size is None else as_size(size, "a file's largest size")


def as_size(size: int | str, subject: str) -> int:
    """Return a count of bytes, from a number or from text such as 5GB or 512MiB."""
    if isinstance(size, str):
        if not (match := _SIZE.fullmatch(size)):
            raise InvalidValueError(f"a size looks like 5GB, 512MiB or 1000000; got {brief(size)}")
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        size = int(Decimal(number) * (1024 if binary else 1000) ** power)
    return integer(size, subject, 1)
