"""Writing the results of one command side by side, so that they read their source once."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Protocol

from xlarray.checkpoint.checkpoint import Checkpoint
from xlarray.checkpoint.joined import check_replicas
from xlarray.checkpoint.naming import naming_file
from xlarray.checkpoint.output.replacement import check_file, check_part
from xlarray.checkpoint.output.results import check_written, common_permissions
from xlarray.checkpoint.output.writer import Draft, write_drafts
from xlarray.checkpoint.progress import Meter, Progress
from xlarray.checkpoint.storage.atomic import drafting
from xlarray.checkpoint.storage.files import File


class Result(Protocol):
    """A file or a folder that has been planned and checked."""

    @property
    def members(self) -> Sequence[Checkpoint]: ...

    @property
    def drafts(self) -> Sequence[Draft]: ...

    def drafting(self) -> contextlib.AbstractContextManager[Sequence[Path]]:
        """Give an empty file for each draft. The result appears if the block succeeds."""


class Files:
    """A result that is one file, or a GGUF in several parts."""

    def __init__(
        self,
        drafts: Sequence[Draft],
        members: Sequence[Checkpoint],
        overwrite: bool,
        others: Sequence[File] = (),
    ) -> None:
        """`others` are the files that are read besides those of the members."""
        self.drafts, self.members, self._overwrite = drafts, members, overwrite
        if len(drafts) == 1:
            self._overwrite = check_file(drafts[0], members, others, overwrite)
        for draft in drafts if len(drafts) > 1 else ():
            check_part(draft.path, members, others, overwrite)

    @contextlib.contextmanager
    def drafting(self) -> Iterator[list[Path]]:
        """The first part appears last, so whoever sees it finds the others."""
        permissions = common_permissions(self.members)
        with contextlib.ExitStack() as stack:
            places = []
            for draft in self.drafts:
                stack.enter_context(naming_file(draft.path))
                places.append(
                    stack.enter_context(drafting(draft.path, self._overwrite, permissions))
                )
            yield places


def publish(results: Iterable[Result], dry_run: bool, progress: Progress | None) -> None:
    """None of them appears until all are written and found to be right."""
    results = list(results)
    drafts = [draft for result in results for draft in result.drafts]
    if dry_run:
        check_replicas(tensor for draft in drafts for tensor in draft.tensors.values())
        return
    meter = Meter(sum(draft.layout.tensor_bytes for draft in drafts), progress)
    with contextlib.ExitStack() as stack:
        places = [place for result in results for place in stack.enter_context(result.drafting())]
        findings = write_drafts(dict(zip(places, drafts, strict=True)), meter)
        for result in results:
            check_written(result.members, findings)
