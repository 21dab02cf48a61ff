"""What a result may replace.

`--overwrite` allows replacing an earlier result. It never allows destroying what the result is made
of, or spoiling the model in whose folder the result lands.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from xlarray.checkpoint.checkpoint import Checkpoint, Origin
from xlarray.checkpoint.formats.files import format_of_file
from xlarray.checkpoint.formats.files.base import FileFormat
from xlarray.checkpoint.formats.folders.filenames import weight_files
from xlarray.checkpoint.output.descriptions import CONFIGS, check_model_stays_true, check_no_part
from xlarray.checkpoint.output.results import origins_of
from xlarray.checkpoint.output.writer import Draft
from xlarray.checkpoint.storage.atomic import check_target
from xlarray.checkpoint.storage.files import File, Location
from xlarray.checkpoint.storage.local import LocalPath, local_paths
from xlarray.errors import InvalidValueError
from xlarray.naming import listing, naming

_ANOTHER_NAME = "give the result another name"


def check_file(
    draft: Draft,
    members: Sequence[Checkpoint],
    others: Iterable[File],
    overwrite: bool,
    may_be_source: bool,
) -> bool:
    """Refuse a file that may not be written, and tell whether it may replace another.

    `others` are the files that are read besides those of the members.
    """
    path, source = draft.path, members[0].origin
    files = _files_read(members, others)
    read = list(local_paths(files))
    with naming(path):
        is_lone = len(files) == len(read) == 1 and not source.has_folder
        if may_be_source and is_lone and path.exists() and path.samefile(read[0]):
            _check_nothing_is_lost(members[0], format_of_file(files[0], path.name), draft)
            overwrite, read = True, []
        elif path.exists() and _is_side_file(path, origins_of(members)):
            read.append(path)
    _check(path, overwrite, read, lambda place: check_model_stays_true(place, members[0], draft))
    return overwrite


def check_parts(
    paths: Sequence[Path],
    earlier: Iterable[Path],
    members: Sequence[Checkpoint],
    others: Iterable[File],
    overwrite: bool,
) -> list[Path]:
    """Refuse the parts of a GGUF if they may not be written, and give the files to remove.

    Those are the `earlier` files of that name, however it was divided, unless they are read.
    """
    read = list(local_paths(_files_read(members, others)))
    stale = [path for path in earlier if path not in paths and not any(map(path.samefile, read))]
    for path in *paths, *stale:
        _check(path, overwrite, read, lambda _: None)
    return stale


def check_other_file(path: Path, overwrite: bool, read: Iterable[Path]) -> None:
    """Refuse a result that is no checkpoint, if it may not be written here."""
    _check(path, overwrite, read, check_no_part)


def _files_read(members: Sequence[Checkpoint], others: Iterable[File]) -> list[File]:
    return [*(file for origin in origins_of(members) for file in origin.files.values()), *others]


def _check(
    path: Path, overwrite: bool, read: Iterable[Path], check_model: Callable[[LocalPath], None]
) -> None:
    """Check a target. Refusals that `--overwrite` cannot lift come first, so its advice works."""
    check_target(path, True, read)
    with naming(path):
        for place in _places(path):
            check_model(LocalPath(place))
    check_target(path, overwrite)


def check_folder(path: Path, origins: Iterable[Origin]) -> None:
    """Refuse to replace a folder that holds anything that is read."""
    folder = Path(os.path.realpath(path))
    for origin in origins:
        places = (
            *local_paths(origin.files.values()),
            *_local([origin.location, origin.config_folder]),
        )
        if any(place.is_relative_to(folder) for place in places):
            raise InvalidValueError(f"this folder holds what is read; {_ANOTHER_NAME}")


def _places(path: Path) -> list[Path]:
    """Give the path and, if it is a link, also the file that it leads to."""
    own, linked = Path(os.path.realpath(path.parent), path.name), Path(os.path.realpath(path))
    return [own] if own == linked else [own, linked]


def _local(locations: Iterable[Location | None]) -> Iterator[Path]:
    return (Path(os.path.realpath(one.path)) for one in locations if isinstance(one, LocalPath))


def _check_nothing_is_lost(source: Checkpoint, stored_as: FileFormat, draft: Draft) -> None:
    """Refuse to overwrite a lone source with another format, or with fewer tensors."""
    if stored_as is not draft.file_format:
        raise InvalidValueError(
            f"this is the source, and would become a file of another format; {_ANOTHER_NAME}"
        )
    kept = {name for key in source.tensors for name in source.sources_of(key)}
    if dropped := {*source.origin.tensors, *source.origin.unread} - kept:
        raise InvalidValueError(
            f"this is the source, and would lose {listing(dropped)}; {_ANOTHER_NAME}"
        )


def _is_side_file(path: Path, origins: Sequence[Origin]) -> bool:
    """Tell whether a path is a config, a tokenizer or another side file of what is read."""
    beside = {folder for one in origins for folder in _local([one.own_folder, one.config_folder])}
    folders = list(_local(origin.location for origin in origins if origin.is_folder))
    for place in _places(path):
        if weight_files([place.name]):
            continue
        if any(map(place.is_relative_to, folders)):
            return True
        if place.parent in beside and any((place.parent / name).exists() for name in CONFIGS):
            return True
    return False
