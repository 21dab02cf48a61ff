"""Where results go: one file, or a folder that is cut by size and has the source's other files."""

from __future__ import annotations

import contextlib
import io
import json
import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from xlarray.checkpoint import folders, formats, npy
from xlarray.checkpoint.header import Entry, make_header
from xlarray.checkpoint.jobs import Job, run_jobs
from xlarray.checkpoint.paths import (
    PathLike,
    as_path,
    check_vacant,
    creating_folder,
    naming,
    naming_file,
    replacing,
)
from xlarray.checkpoint.scales import SECTION, section_of, with_section
from xlarray.checkpoint.sources import Checkpoint
from xlarray.checkpoint.writer import Meter, Progress, TensorFile, lay_out
from xlarray.errors import InvalidValueError
from xlarray.literal.literal import Literal
from xlarray.shape.shape import Shape

_MOST_PROTO_BYTES = 2**31 - 1


class Draft:
    """A file as planned. Making the plan refuses whatever the format cannot hold."""

    def __init__(self, path: Path, jobs: Sequence[Job], metadata: object) -> None:
        self.path, self.jobs, self._suffix = path, jobs, path.suffix.lower()
        shapes = {name: shape for job in jobs for name, shape in job.shapes.items()}
        with naming(path):
            if self._suffix in formats.NEVER_WRITTEN:
                raise InvalidValueError(
                    f"a safetensors file cannot be named {path.suffix}, and xlarray writes "
                    f"no pickles or archives; it writes .safetensors, .npy and .pb"
                )
            if not formats.holds_one_value(path):
                self._header, self.entries = make_header(shapes, metadata)
                return
            ((name, shape),) = only_item(shapes, path)
            shape = Shape(shape.element_type, shape.dimensions)
            if self._suffix == formats.PROTO and shape.byte_size > _MOST_PROTO_BYTES:
                raise InvalidValueError(f"a LiteralProto holds under 2 GiB; got {shape}")
            self._header = npy.make_header(shape) if self._suffix == formats.NPY else b""
            self.entries = {name: Entry(shape, len(self._header))}

    @property
    def tensor_bytes(self) -> int:
        return sum(entry.shape.byte_size for entry in self.entries.values())

    @contextlib.contextmanager
    def opened(self, place: Path, meter: Meter | None, cached: bool) -> Iterator[TensorFile]:
        with naming_file(self.path), replacing(place) as file:
            if self._suffix == formats.PROTO:
                yield TensorFile(values := io.BytesIO(), meter)
                (entry,) = self.entries.values()
                file.write(Literal.from_buffer(values.getvalue(), entry.shape).to_proto())
            else:
                lay_out(file, self._header, self.entries)
                yield TensorFile(file, meter, cached=cached)

    def write(self, place: Path, meter: Meter | None = None, *, cached: bool = False) -> None:
        with self.opened(place, meter, cached) as file:
            run_jobs(self.jobs, file, self.entries)


def only_item(items: Mapping[str, Any], path: Path) -> list[tuple[str, Any]]:
    if len(items) != 1:
        raise InvalidValueError(f"a {path.suffix} file holds one tensor; got {len(items)}")
    return list(items.items())


class Folder:
    """A new folder with the source's other files, and the given section and type in its config."""

    def __init__(
        self,
        path: Path,
        source: Checkpoint,
        section: dict[str, Any] | None,
        model_type: str | None = None,
    ) -> None:
        self.path, self._source = path, source
        with naming(path):
            check_vacant(path)
        others = folders.other_files(source.path, {*source.files}, source.stem)
        self._copies = list(others) if source.folder else []
        self.texts: dict[str, bytes] = {}
        config = folders.with_model_type(source.config, model_type) if model_type else source.config
        if section != section_of(config):
            config = with_section(config, section)
        if config != source.config:
            self._copies = [name for name in self._copies if name != Path(folders.CONFIG)]
            if config:
                self.texts[folders.CONFIG] = folders.json_bytes(config)

    @property
    def needs_index(self) -> bool:
        """Without one, only the usual name tells the weights from other safetensors files."""
        suffixes = {name.suffix.lower() for name in self._copies if len(name.parts) == 1}
        return self._source.stem != folders.STEM and formats.SAFETENSORS in suffixes

    @contextlib.contextmanager
    def creating(self) -> Iterator[Path]:
        with naming_file(self.path), creating_folder(self.path) as draft:
            for name in self._copies:
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                with naming(self._source.path / name):
                    original = (self._source.path / name).open("rb")
                with original, replacing(draft / name) as copy:
                    shutil.copyfileobj(original, copy)
            for text_name, text in self.texts.items():
                with replacing(draft / text_name) as file:
                    file.write(text)
            yield draft


class Target:
    """The DST of `convert` and `merge`."""

    def __init__(self, path: PathLike, source: Checkpoint, max_size: int | str | None) -> None:
        self.path, self._source, self._stem = as_path(path), source, source.stem
        self._max_size = None if max_size is None else folders.as_size(max_size)
        suffix = self.path.suffix.lower()
        with naming(self.path):
            is_file = self.path.is_file() or suffix in (
                formats.SAFETENSORS,
                formats.NPY,
                formats.PROTO,
                *formats.NEVER_WRITTEN,
            )
            self._is_folder = (
                self.path.is_dir()
                or os.fsdecode(path).endswith(("/", os.sep))
                or (not is_file and bool(source.folder or max_size))
            )
            if max_size and not self._is_folder:
                raise InvalidValueError("output that is cut by size needs the name of a folder")
            self.replaces_source = self.path.exists() and any(map(self.path.samefile, source.files))

    def write(
        self,
        jobs: list[Job],
        metadata: dict[str, str],
        section: dict[str, Any] | None,
        model_type: str | None,
        dry_run: bool,
        progress: Progress | None,
    ) -> None:
        jobs = sorted(jobs, key=lambda job: folders.in_natural_order(next(iter(job.shapes))))
        metadata = {key: value for key, value in metadata.items() if key != SECTION}
        if not self._is_folder:
            if section is not None:
                metadata[SECTION] = json.dumps(section, sort_keys=True)
            draft = Draft(self.path, jobs, metadata)
            if not dry_run:
                draft.write(self.path, Meter(draft.tensor_bytes, progress))
            return

        folder = Folder(self.path, self._source, section, model_type)
        drafts = [Draft(self.path / name, group, metadata) for name, group in self._cut(jobs)]
        total = sum(draft.tensor_bytes for draft in drafts)
        if self._max_size or self._source.is_indexed or folder.needs_index:
            files = {name: draft.path.name for draft in drafts for name in draft.entries}
            folder.texts[f"{self._stem}.safetensors.index.json"] = folders.index_bytes(files, total)
        if not dry_run:
            meter = Meter(total, progress)
            with folder.creating() as place:
                for draft in drafts:
                    draft.write(place / draft.path.name, meter)

    def _cut(self, jobs: list[Job]) -> list[tuple[str, list[Job]]]:
        """Files by size or, if none is given, as the source's are."""
        groups: dict[Any, list[Job]] = {}
        if self._max_size:
            room = -1
            for job in jobs:
                size = Draft(self.path / folders.WEIGHTS, [job], None).tensor_bytes
                if size > room:
                    groups[len(groups)], room = [], self._max_size
                groups[len(groups) - 1].append(job)
                room -= size
        elif self._source.is_indexed:
            for job in jobs:
                groups.setdefault(job.origin, []).append(job)
        else:
            return [(self._stem + formats.SAFETENSORS, jobs)]
        return [
            (folders.shard_name(self._stem, index, len(groups)), groups[key])
            for index, key in enumerate(sorted(groups))
        ]
