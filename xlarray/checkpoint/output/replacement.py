"""What a result may replace.

`--overwrite` allows replacing an earlier result. It never allows destroying what the result is made
of, or spoiling the model in whose folder the result lands.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from xlarray.checkpoint.checkpoint import CONFIG, Checkpoint, Origin
from xlarray.checkpoint.formats.files import format_of_file, open_file
from xlarray.checkpoint.formats.files.base import FileFormat
from xlarray.checkpoint.formats.folders import model
from xlarray.checkpoint.formats.folders.distributed import OFFSETS
from xlarray.checkpoint.formats.folders.filenames import visible_files, weight_files
from xlarray.checkpoint.formats.folders.index import INDEX_NAME, read_index
from xlarray.checkpoint.formats.folders.ranks import RECORD
from xlarray.checkpoint.models.config import model_type
from xlarray.checkpoint.naming import listing, naming
from xlarray.checkpoint.output.results import origins_of
from xlarray.checkpoint.output.writer import Draft
from xlarray.checkpoint.schemes.declarations import section_in
from xlarray.checkpoint.storage.atomic import check_target
from xlarray.checkpoint.storage.files import EntryKind, File, Location
from xlarray.checkpoint.storage.json_files import read_optional
from xlarray.checkpoint.storage.local import LocalPath, MappedFile
from xlarray.errors import InvalidValueError
from xlarray.shape.arguments import brief

_CONFIGS = CONFIG, "adapter_config.json"
# The names under which loaders look for weights. They take a variant only on request.
_LOADED = re.compile(
    r"(model|diffusion_pytorch_model|adapter_model|consolidated)(?P<variant>\.\w+)?\.safetensors"
)
_ANOTHER_NAME = "give the result another name"


def check_file(
    draft: Draft, members: Sequence[Checkpoint], others: Iterable[File], overwrite: bool
) -> bool:
    """Refuse a file that may not be written, and tell whether it may replace another.

    `others` are the files that are read besides those of the members.
    """
    path, source = draft.path, members[0].origin
    origins = origins_of(members)
    files = [*(file for origin in origins for file in origin.files.values()), *others]
    read = list(_paths(files))
    with naming(path):
        is_lone = len(files) == len(read) == 1 and not source.has_folder
        if is_lone and path.exists() and path.samefile(read[0]):
            _check_nothing_is_lost(members[0], format_of_file(files[0], path.name), draft)
            overwrite, read = True, []
        elif path.exists() and _is_side_file(path, origins):
            read.append(path)
        # These refusals go first, since `--overwrite` would not lift them.
        check_target(path, True, read)
        for place in _places(path):
            _check_model_stays_true(LocalPath(place), draft, members)
        check_target(path, overwrite)
    return overwrite


def check_folder(path: Path, origins: Iterable[Origin]) -> None:
    """Refuse to replace a folder that holds anything that is read."""
    folder = Path(os.path.realpath(path))
    for origin in origins:
        places = *_paths(origin.files.values()), *_local([origin.location, origin.config_folder])
        if any(place.is_relative_to(folder) for place in places):
            raise InvalidValueError(f"this folder holds what is read; {_ANOTHER_NAME}")


def _places(path: Path) -> list[Path]:
    """Give the path and, if it is a link, also the file that it leads to."""
    own, linked = Path(os.path.realpath(path.parent), path.name), Path(os.path.realpath(path))
    return [own] if own == linked else [own, linked]


def _paths(files: Iterable[File]) -> set[Path]:
    return {file.path.resolve() for file in files if isinstance(file, MappedFile)}


def _local(locations: Iterable[Location | None]) -> Iterator[Path]:
    return (Path(os.path.realpath(one.path)) for one in locations if isinstance(one, LocalPath))


def _check_nothing_is_lost(source: Checkpoint, stored_as: FileFormat, draft: Draft) -> None:
    """A lone file is its own target, so there will be no other copy of it."""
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
    """Tell whether it is a config, a tokenizer or any other such part of what is read."""
    beside = {folder for one in origins for folder in _local([one.own_folder, one.config_folder])}
    folders = list(_local(origin.location for origin in origins if origin.is_folder))
    for place in _places(path):
        if weight_files([place.name]):
            continue
        if any(map(place.is_relative_to, folders)):
            return True
        if place.parent in beside and any((place.parent / name).exists() for name in _CONFIGS):
            return True
    return False


def _check_model_stays_true(target: LocalPath, draft: Draft, members: Sequence[Checkpoint]) -> None:
    """Refuse a file that a folder's loader would read, and that its config does not describe."""
    folder = target.parent
    if not os.access(folder.path, os.R_OK):  # then nothing loads a model from it
        return
    entries, old = folder.list(), None
    if target.name in entries:
        with contextlib.suppress(InvalidValueError):  # a damaged file may be replaced
            old = open_file(target)
    # A rank may be cast on its own, which keeps its record of how it was cut.
    is_rank = old is not None and not old.metadata.keys().isdisjoint([RECORD, OFFSETS])
    stays_rank = _is_made_of(members[0], old) and not members[0].is_rearranged
    if _is_indexed(target, entries) or (is_rank and not stays_rank):
        raise InvalidValueError(
            f"this is one of a model's several files, which must fit each other; {_ANOTHER_NAME}, "
            f"or convert the whole folder to a new one"
        )
    if not (described_by := next((name for name in _CONFIGS if name in entries), None)):
        return
    usual = _LOADED.fullmatch(target.name)
    is_variant = bool(usual and usual["variant"])
    if usual and not is_variant:
        old = old or _hidden_weights(target, entries)
    elif not (old and old.properties is None):
        return
    config = read_optional(folder / CONFIG)
    is_only_file = weight_files(visible_files(entries)) == [target.name]
    if not (usual or is_rank or is_only_file or config.get(model.WEIGHTS_KEY) == target.name):
        return
    if change := _untrue_after(draft, members, old, {} if is_variant else config):
        raise InvalidValueError(
            f"the {described_by} beside this would be untrue, since {change}; give a new folder "
            f"as the result, and the model's folder as the source or as --config"
        )


def _is_indexed(file: LocalPath, entries: Mapping[str, EntryKind]) -> bool:
    """Tell whether the file exists, and an index names it beside others."""
    indices = filter(INDEX_NAME.fullmatch, entries) if file.name in entries else ()
    listed = (set(read_index(file.parent / index).files.values()) for index in indices)
    return any(file.name in files and len(files) > 1 for files in listed)


def _is_made_of(result: Checkpoint, old: Origin | None) -> bool:
    return bool(old and _paths(old.files.values()) & _paths(result.origin.files.values()))


def _hidden_weights(file: LocalPath, entries: Mapping[str, EntryKind]) -> Origin | None:
    """Find the weights in whose place a loader would read this new file."""
    if model.has_usual_weights(entries):
        with contextlib.suppress(InvalidValueError):
            found = model.open_model(file.parent, entries)
            if isinstance(found, Origin) and found.stem == file.path.stem:
                return found
    return None


def _untrue_after(
    draft: Draft, members: Sequence[Checkpoint], old: Origin | None, config: Mapping[str, Any]
) -> str | None:
    """Say how the result differs from the weights that the config describes, if it does."""
    result = members[0]
    if old is None:
        if (result.quantization is None) == (section_in(config) is None):
            return None
        return "only one of it and the result would say that the weights are quantised"
    for name in sorted({*old.tensors, *draft.tensors}):
        if name not in old.tensors or name not in draft.tensors:
            return f"the model would {'lose' if name in old.tensors else 'gain'} {brief(name)}"
        if old.tensors[name].dimensions != draft.tensors[name].dimensions:
            return f"{brief(name)} would become {draft.tensors[name].shape}"
    before, after = ({t.element_type for t in one.tensors.values()} for one in (old, draft))
    if (declared := model_type(config)) in before - after:
        return f"no weight would be {declared} any more"
    if result.is_rearranged and _is_made_of(result, old):
        return "its weights would be rearranged"
    return None
