"""A result that is a folder: files of weights, their config, and the source's other files."""

from __future__ import annotations

import contextlib
import errno
import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from xlarray.checkpoint.checkpoint import CONFIG, STEM, Checkpoint, Origin, Output
from xlarray.checkpoint.formats.files import format_named
from xlarray.checkpoint.formats.files.safetensors import SAFETENSORS, SUFFIX
from xlarray.checkpoint.formats.folders.filenames import (
    ADAPTER_STEM,
    is_written_weights,
    weight_files,
)
from xlarray.checkpoint.formats.folders.index import index_bytes, index_name, shard_name
from xlarray.checkpoint.formats.folders.model import WEIGHTS_KEY, loaded_stem
from xlarray.checkpoint.models.config import with_end_token
from xlarray.checkpoint.models.tokenizers import (
    GENERATION,
    TokenizerFiles,
    tuned_end_token,
)
from xlarray.checkpoint.output.others import OtherFiles
from xlarray.checkpoint.output.replacement import check_folder
from xlarray.checkpoint.output.results import (
    common_permissions,
    named_outputs,
    result_metadata,
)
from xlarray.checkpoint.output.writer import Draft
from xlarray.checkpoint.schemes.declarations import Declared, declare
from xlarray.checkpoint.storage.atomic import check_vacant, creating, creating_folder, make_folder
from xlarray.checkpoint.storage.files import Location, WholeFile
from xlarray.checkpoint.storage.json_files import json_bytes, json_object, read_optional
from xlarray.checkpoint.storage.permissions import PUBLIC, Permissions
from xlarray.engine.budgets import WINDOW_BYTES
from xlarray.errors import InvalidValueError
from xlarray.graph.bands import map_files
from xlarray.naming import listing, naming, naming_file, warn
from xlarray.shape.arguments import brief


class Folder:
    """A folder collects checkpoints, and is then written. It appears whole, or not at all."""

    def __init__(self, path: Path, read: Sequence[Origin], overwrite: bool) -> None:
        """`read` has the source first, and then all else that the result is made of."""
        with naming(path):
            check_folder(path, read)
        self.path, self._source, self._overwrite = path, read[0], overwrite
        self.members: list[Checkpoint] = []
        self.drafts: list[Draft] = []
        # By their paths within the folder:
        self._copies: dict[str, Location] = {}
        self._texts: dict[str, bytes] = {}
        self._permissions: dict[str, Permissions] = {}  # of what the source has too
        self._left_out: list[str] = []
        self._unmerged: list[str] = []

    def other_files(self, origin: Origin, adapters: Sequence[Origin] = ()) -> OtherFiles:
        return OtherFiles(origin, adapters, passed_over=self.path)

    def add_model(self, checkpoint: Checkpoint, max_size: int | None) -> None:
        """Add a checkpoint as the folder's model, or as the subfolder of a component."""
        origin = checkpoint.origin
        if origin.prefix and not self._source.is_pipeline:  # then no glob reaches it
            with naming(origin.location):
                origin.refuse_unread(origin.unread, "save the component again without")
        declared = _ending_as_tuned(checkpoint, _with_new_files(checkpoint))
        others = self.other_files(origin, checkpoint.adapters)
        stem = loaded_stem(origin, declared.config, others.copied)
        groups = _divide(checkpoint, named_outputs([checkpoint]), max_size, self.path)
        is_indexed, names = _needs_index(others), [stem + SUFFIX]
        if stem == ADAPTER_STEM:
            if max_size and len(groups) > 1:
                warn(
                    f"{origin.location}: peft reads an adapter only from one file, so it is not cut"
                )
            is_indexed, groups = False, [[output for group in groups for output in group]]
        elif max_size or origin.index:
            is_indexed = True
            names = [shard_name(stem, at, len(groups)) for at in range(len(groups))]
        if not checkpoint.tensors and (origin.is_pipeline or origin.prefix):
            names, groups, is_indexed = [], [], False

        drafts = []
        for name, outputs in zip(names, groups, strict=True):
            tensors = {_within(output.name, origin): output.tensor for output in outputs}
            path = self.path / origin.prefix / name
            drafts.append(Draft.plan(path, tensors, result_metadata(checkpoint, declared.metadata)))
        if is_indexed:
            index = origin.index.name if origin.index and stem == origin.stem else index_name(stem)
            names = [index]  # a loader opens the index in place of the files
            files = {name: draft.path.name for draft in drafts for name in draft.tensors}
            total = sum(draft.layout.tensor_bytes for draft in drafts)
            has_all = checkpoint.has_all_tensors
            self._texts[origin.prefix + index] = index_bytes(origin.index, files, total, has_all)
        if WEIGHTS_KEY in declared.config and names:
            declared = declared._replace(config={**declared.config, WEIGHTS_KEY: names[0]})
        self.add_files(checkpoint, drafts, declared, others)

    def add_files(
        self,
        checkpoint: Checkpoint,
        drafts: Sequence[Draft],
        declared: Declared,
        others: OtherFiles,
    ) -> None:
        prefix = checkpoint.origin.prefix
        self.members.append(checkpoint)
        self.drafts += drafts
        self._copies |= {prefix + name: location for name, location in others.copied.items()}
        self._left_out += [prefix + name for name in others.left_out]
        self._unmerged += others.unmerged
        self._permissions |= {prefix + name: own for name, own in others.permissions.items()}
        self._permissions[prefix.removesuffix("/")] = checkpoint.origin.folder_permissions
        changed = dict(declared.files)
        if declared.config != checkpoint.origin.config:
            changed[CONFIG] = json_bytes(declared.config) if declared.config else None
        for name, text in changed.items():
            if original := self._copies.pop(prefix + name, None):
                allowed = self._allowed(prefix + name)
                self._permissions[prefix + name] = original.permissions & allowed
            if text is not None:
                self._texts[prefix + name] = text

    def checked(self) -> Folder:
        """Return the folder, or refuse if it may not be written. Add nothing after this."""
        with naming(self.path):
            check_vacant(self.path, self._is_replaced)
            if not self._overwrite and self.path.exists() and any(self.path.iterdir()):
                raise OSError(errno.ENOTEMPTY, "this folder is not empty; --overwrite replaces it")
        is_remote = self._source.location.is_remote
        self._opened = map_files(lambda one: one.open(), [*self._copies.values()], is_remote)
        self._warn()
        return self

    @contextlib.contextmanager
    def drafting(self) -> Iterator[list[Path]]:
        of_weights = common_permissions(self.members)
        replaced = self._is_replaced if self._overwrite else None
        with (
            naming_file(self.path),
            creating_folder(self.path, self._allowed(""), replaced) as place,
        ):
            subfolders = {str(one) for name in self._names for one in PurePosixPath(name).parents}
            for name in sorted(subfolders - {"."}):
                make_folder(place / name, self._allowed(name))
            pairs = zip(self._opened, self._copies, strict=True)
            copies = [(file, place / name, self._allowed(name)) for file, name in pairs]
            map_files(lambda copy: _copy(*copy), copies, self._source.location.is_remote)
            for name, text in self._texts.items():
                with creating(place / name, self._permissions.get(name, of_weights)) as file:
                    file.write(text)
            places = [place / draft.path.relative_to(self.path) for draft in self.drafts]
            for one in places:
                creating(one, of_weights).close()
            yield places

    @functools.cached_property
    def _names(self) -> set[str]:
        weights = (draft.path.relative_to(self.path).as_posix() for draft in self.drafts)
        return {*weights, *self._copies, *self._texts}

    def _is_replaced(self, name: str) -> bool:
        return name in self._names or is_written_weights(name)

    def _allowed(self, name: str) -> Permissions:
        return self._permissions.get(name, PUBLIC)

    def _warn(self) -> None:
        source = self._source.location
        if self._left_out:
            reason = "they seem to be the same weights in another form, or lie behind a link"
            warn(f"{source}: left out {listing(self._left_out)}: {reason}")
        if self._unmerged:
            reason = "loaders would apply it on top of the adapters that were merged"
            warn(f"{source}: left out its own {listing(self._unmerged)}: {reason}")
        if copied := weight_files(self._copies):
            reason = "they are not among the model's own weights"
            warn(f"{source}: {listing(copied)} came along unchanged: {reason}")


def _with_new_files(checkpoint: Checkpoint) -> Declared:
    """Declare a checkpoint with its new files, except any that an adapter's tokenizer replaces."""
    declared = declare(checkpoint, in_config=True)
    tokenizer = TokenizerFiles.of(checkpoint.origin, checkpoint.adapters)
    new = checkpoint.new_files.items()
    files = {path: text for path, text in new if not tokenizer.is_replaced(path.split("/")[0])}
    return declared._replace(files={**files, **declared.files})


def _ending_as_tuned(checkpoint: Checkpoint, declared: Declared) -> Declared:
    """Let the end token of an adapter's tokenizer end a text, as it did in the trainer.

    The trainer changes both configs for that, but saves neither of them with an adapter.
    """
    if not declared.config or (token := tuned_end_token(checkpoint)) is None:
        return declared
    adapters, files = checkpoint.adapters, dict(declared.files)
    if text := files.get(GENERATION):
        generation = json_object(text, GENERATION)
    else:
        generation = read_optional(TokenizerFiles.of(checkpoint.origin, adapters) / GENERATION)
    if generation and not any((one.own_folder / GENERATION).exists() for one in adapters):
        ending = with_end_token(generation, token, keeps_others=True)
        if ending is not generation:
            files[GENERATION] = json_bytes(ending)
    config = with_end_token(declared.config, token, keeps_others=False)
    return declared._replace(config=config, files=files)


def _divide(
    checkpoint: Checkpoint, weights: Mapping[str, list[Output]], max_size: int | None, folder: Path
) -> list[list[Output]]:
    """Divide weights into files by size, or else as the source does. Planes stay together."""
    groups: dict[Any, list[Output]] = {}
    origin = checkpoint.origin
    if max_size:
        room = -1
        for outputs in weights.values():
            tensors = {output.name: output.tensor for output in outputs}
            size = Draft.plan(folder / (STEM + SUFFIX), tensors, None).layout.tensor_bytes
            if size > room:
                groups[len(groups)], room = [], max_size
            groups[len(groups) - 1] += outputs
            room -= size
    elif origin.index:
        for key, outputs in weights.items():
            file = origin.index.files[checkpoint.sources_of(key)[0].removeprefix(origin.prefix)]
            groups.setdefault(file, []).extend(outputs)
    else:
        return [[output for outputs in weights.values() for output in outputs]]
    return [groups[key] for key in sorted(groups)]


def _needs_index(others: OtherFiles) -> bool:
    """Tell whether other safetensors files are copied, which vLLM would load without an index."""
    return SAFETENSORS in (format_named(name) for name in others.copied if "/" not in name)


def _within(name: str, origin: Origin) -> str:
    if not name.startswith(origin.prefix):
        raise InvalidValueError(
            f"a component's tensors stay in its folder, so their new names must start with "
            f"{brief(origin.prefix)}; got {brief(name)}"
        )
    return name.removeprefix(origin.prefix)


def _copy(original: WholeFile, path: Path, allowed: Permissions) -> None:
    with creating(path, original.permissions & allowed) as copy:
        for start in range(0, original.size, WINDOW_BYTES):
            stop = min(start + WINDOW_BYTES, original.size)
            copy.write(np.asarray(original.read(start, stop)).data)
        if original.size > WINDOW_BYTES:  # a smaller file came in one read, so from one version
            original.check_unchanged()
