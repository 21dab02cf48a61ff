"""Writing the results of one command side by side, so that they read their source once."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from xlarray.checkpoint.checkpoint import Checkpoint
from xlarray.checkpoint.joined import check_replicas
from xlarray.checkpoint.output.results import check_written, common_permissions
from xlarray.checkpoint.output.writer import Draft, write_drafts
from xlarray.checkpoint.progress import Meter, Progress
from xlarray.checkpoint.storage.atomic import drafting
from xlarray.naming import naming_file


class Result(Protocol):
    """A result is a file or a folder that has been planned and checked."""

    @property
    def members(self) -> Sequence[Checkpoint]: ...

    @property
    def drafts(self) -> Sequence[Draft]: ...

    def drafting(self) -> contextlib.AbstractContextManager[Sequence[Path]]:
        """Give an empty file for each draft. The result appears if the block succeeds."""


class Files(NamedTuple):
    """This result is one file, or a GGUF in several parts."""

    drafts: Sequence[Draft]
    members: Sequence[Checkpoint]
    overwrite: bool
    stale: Sequence[Path] = ()

    @contextlib.contextmanager
    def drafting(self) -> Iterator[list[Path]]:
        paths, permissions = [draft.path for draft in self.drafts], common_permissions(self.members)
        with naming_file(paths[0]), drafting(paths, self.overwrite, permissions, self.stale) as own:
            yield own


def publish(results: Iterable[Result], dry_run: bool, progress: Progress | None) -> None:
    """Write the results. None of them appears until all are written and checked."""
    results = list(results)
    drafts = [draft for result in results for draft in result.drafts]
    if dry_run:
        check_replicas(tensor for draft in drafts for tensor in draft.tensors.values())
        return
    meter = Meter(sum(draft.layout.tensor_bytes for draft in drafts), progress)
    with contextlib.ExitStack() as stack:
        places: list[tuple[float, Path, Draft]] = []
        for result in results:
            own = zip(stack.enter_context(result.drafting()), result.drafts, strict=True)
            places += [(at / len(result.drafts), *pair) for at, pair in enumerate(own)]
        # If there are too many files to open at once, those with the same tensors stay together.
        places.sort(key=lambda place: place[0])
        findings = write_drafts({path: draft for _, path, draft in places}, meter)
        for result in results:
            check_written(result.members, findings)
