"""Opening any checkpoint: one file, a Hugging Face folder or a split folder."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from xlarray.checkpoint import folders, formats
from xlarray.checkpoint.paths import PathLike, as_path, naming, naming_tensor
from xlarray.checkpoint.ranks import RECORD, Cut, Record, in_rank_order, joined, shards_of
from xlarray.checkpoint.tensors import Tensor
from xlarray.errors import InvalidValueError
from xlarray.shape.arguments import brief


@dataclass(frozen=True)
class Checkpoint:
    """Opening one reads only headers. The tensors are in the order of their names."""

    path: Path
    tensors: dict[str, Tensor]
    metadata: dict[str, str]
    files: tuple[Path, ...]  # those that hold the tensors or their index
    is_indexed: bool = False
    ways: int | None = None  # of a split folder
    rules: dict[str, str] = field(default_factory=dict)  # by which its tensors were cut
    stem: str = folders.STEM  # libraries look for a folder's weights by name, so results keep it

    @property
    def folder(self) -> Path | None:
        return None if self.files == (self.path,) else self.path

    @property
    def config(self) -> dict[str, Any]:
        """A folder's config.json, or nothing."""
        return self.nearest_config if self.folder else {}

    @functools.cached_property
    def nearest_config(self) -> dict[str, Any]:
        """That or, for a file on its own, the one beside it, which may be another model's."""
        path = (self.folder or self.path.parent) / folders.CONFIG
        return folders.read_json(path) if path.exists() else {}

    def check_replicas(self, names: Iterable[str], advice: str = "") -> None:
        for name in names:
            if len(self.tensors[name].parts) > 1:
                with naming(self.path), naming_tensor(name):
                    self.tensors[name].check_replicas(advice)


def open_checkpoint(path: PathLike) -> Checkpoint:
    path = as_path(path)
    with naming(path):
        is_folder = path.is_dir()
    if not is_folder:
        return _open_file(path)
    found = open_folder(path)
    if isinstance(found, Checkpoint):
        return found
    with naming(path):
        raise InvalidValueError(
            f"{found[0].path.name} is one of several files, but the folder has no {folders.INDEX} "
            f"and no record of a split. If they are another tool's ranks, `merge --axis` joins them"
        )


def open_folder(folder: Path) -> Checkpoint | list[Checkpoint]:
    """The checkpoint or, if the folder does not say how its files belong together, those files."""
    with naming(folder):
        paths = [path for path in folder.iterdir() if not path.name.startswith(".")]
    names = sorted((path.name for path in paths), key=folders.in_natural_order)
    indices = [name for name in names if name.endswith(".safetensors.index.json")]
    if folders.INDEX in indices or (len(indices) == 1 and folders.WEIGHTS not in names):
        return _open_indexed(folder / (folders.INDEX if folders.INDEX in indices else indices[0]))

    weights = [name for name in names if name.lower().endswith(formats.SAFETENSORS)]
    if folders.WEIGHTS in weights:
        weights = [folders.WEIGHTS]
    files = [_open_file(folder / name) for name in weights]
    if ranks := [file for file in files if RECORD in file.metadata]:
        return _open_split(folder, ranks)
    if not files:
        pickles = [path.name for path in sorted(paths) if path.suffix.lower() in formats.PICKLES]
        reason = f", only {pickles[0]}; {formats.NEVER_UNPICKLED}" if pickles else ""
        with naming(folder):
            raise InvalidValueError(f"this folder has no safetensors file{reason}")
    if len(files) > 1 or folders.numbered_count(files[0].path.name) not in (None, 1):
        return files
    return replace(files[0], path=folder, stem=files[0].path.stem)


def common_metadata(files: Iterable[Checkpoint]) -> dict[str, str]:
    """Every key, with its value in the first file that has it."""
    pairs = [pair for file in files for pair in file.metadata.items() if pair[0] != RECORD]
    return dict(sorted(dict(reversed(pairs)).items()))


def _open_file(path: Path) -> Checkpoint:
    values, metadata = formats.read_file(path)
    tensors = {}
    for name, value in values.items():
        if value.shape.is_array:
            tensors[name] = Tensor.of(value, path.name)
        else:
            for index, leaf in enumerate(value.leaves()):
                tensors[f"{name}.{index}"] = Tensor.of(leaf, path.name)
    return Checkpoint(path, tensors, metadata, (path,))


def _open_indexed(index: Path) -> Checkpoint:
    listed = folders.read_index(index)
    files = {name: _open_file(index.with_name(name)) for name in sorted(set(listed.values()))}
    tensors: dict[str, Tensor] = {}
    with naming(index):
        for name, file in listed.items():
            if name not in files[file].tensors:
                raise InvalidValueError(f"tensor {brief(name)} should be in {file}, but is not")
            tensors[name] = files[file].tensors[name]
        # What the index forgot is still part of the model.
        for file, opened in files.items():
            for name, tensor in opened.tensors.items():
                if name not in listed and tensors.setdefault(name, tensor) is not tensor:
                    other = tensors[name].parts[0].file
                    raise InvalidValueError(f"tensor {brief(name)} is in both {other} and {file}")
    paths = index, *(file.path for file in files.values())
    tensors, metadata = dict(sorted(tensors.items())), common_metadata(files.values())
    stem = index.name.removesuffix(".safetensors.index.json")
    return Checkpoint(index.parent, tensors, metadata, paths, is_indexed=True, stem=stem)


def _open_split(folder: Path, files: list[Checkpoint]) -> Checkpoint:
    records, ranks = {}, {file.path.name: file.tensors for file in files}
    for file in files:
        with naming(file.path):
            records[file.path.name] = Record.parse(file.metadata[RECORD])
    with naming(folder):
        order = in_rank_order(records)
        ranks, records = {f: ranks[f] for f in order}, {f: records[f] for f in order}
        tensors = {}
        for name in sorted({name for shards in ranks.values() for name in shards}):
            with naming_tensor(name):
                shards = shards_of(name, ranks)
                cuts = [
                    record.cuts.get(name) or Cut.whole(shard.dimensions)
                    for record, shard in zip(records.values(), shards, strict=True)
                ]
                tensors[name] = joined(shards, cuts)

    first = records[order[0]]
    rules = {name: cut.rule for name, cut in first.cuts.items() if cut.rule}
    metadata, paths = common_metadata(files), tuple(file.path for file in files)
    opened = Checkpoint(folder, tensors, metadata, paths, False, len(order), rules, first.stem)
    _check_one_source(opened, records)
    return opened


def _check_one_source(opened: Checkpoint, records: Mapping[str, Record]) -> None:
    (first, record), *others = records.items()
    for file, other in others:
        if other.source != record.source:
            opened.check_replicas(opened.tensors, "; they come from different checkpoints")
            with naming(opened.path):
                raise InvalidValueError(f"{first} and {file} were split from different checkpoints")
