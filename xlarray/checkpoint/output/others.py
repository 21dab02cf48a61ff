"""A model folder's other files: which come along to a result, and which are left out."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from xlarray.checkpoint.checkpoint import Origin
from xlarray.checkpoint.formats.folders.components import declared_folders
from xlarray.checkpoint.formats.folders.filenames import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    is_for_resuming,
    is_stale,
    is_step_folder,
    visible_files,
    weight_files,
)
from xlarray.checkpoint.models.tokenizers import (
    TEMPLATES,
    TokenizerFiles,
    is_tokenizer_file,
)
from xlarray.checkpoint.storage.files import EntryKind, Location
from xlarray.checkpoint.storage.local import LocalPath
from xlarray.checkpoint.storage.permissions import Permissions
from xlarray.errors import InvalidValueError
from xlarray.shape.arguments import MAX_NESTING, printable

_OF_WEIGHTS = re.compile(
    r"\.index\.|quant(ize)?_config\.json$|^recipe\.yaml$|^adapter_config\.json$"
)
# The one hidden file that is a model's. Others, such as `.env`, may hold its owner's secrets.
_LFS_RULES = ".gitattributes"


class OtherFiles:
    """A folder's other files are listed by their paths within it, but not its components'."""

    def __init__(
        self, origin: Origin, adapters: Sequence[Origin] = (), passed_over: Path | None = None
    ) -> None:
        """`adapters` were merged. `passed_over` is the result's folder, which may lie inside."""
        self.copied: dict[str, Location] = {}
        self.permissions: dict[str, Permissions] = {}  # of the subfolders, and of supplied files
        self.left_out: list[str] = []  # those that hold weights, and linked folders
        self.unmerged: list[str] = []  # the weights of an adapter that gives way to those merged
        self._origin, self._tokenizer = origin, TokenizerFiles.of(origin, adapters)
        self._passed_over = {_identity(adapter.own_folder) for adapter in adapters}
        if passed_over:
            self._passed_over.add(str(passed_over.resolve()))
        if origin.is_folder:
            self._walk(origin.location, "")
        if adapters or (origin.config_folder and self.copied.keys().isdisjoint(ADAPTER_WEIGHTS)):
            self._drop_adapter()
        if origin.config_folder:
            self._supply(origin.config_folder, only_tokenizer=False)
        for adapter in adapters:
            if adapter.own_folder.is_folder():
                self._supply(adapter.own_folder, only_tokenizer=True)

    def _drop_adapter(self) -> None:
        """Leave out an adapter beside the weights, which transformers would apply or look for."""
        names = [name for name in (ADAPTER_CONFIG, *ADAPTER_WEIGHTS) if self.copied.pop(name, None)]
        if _identity(self._origin.location) not in self._passed_over:
            self.unmerged = weight_files(names)

    def _supply(self, folder: Location, only_tokenizer: bool) -> None:
        """Copy a folder's tokenizer and perhaps all else, but no weights or their metadata."""
        entries = folder.list()
        for path in [path for path in self.copied if self._is_home(folder, path.split("/")[0])]:
            del self.copied[path]
        names = [name for name in visible_files(entries) if not _OF_WEIGHTS.search(name)]
        for name in sorted(set(names) - set(weight_files(names))):
            if is_tokenizer_file(name) or not (only_tokenizer or is_for_resuming(name)):
                self.copied[name], self.permissions[name] = folder / name, folder.permissions
        if entries.get(TEMPLATES) in (EntryKind.FOLDER, EntryKind.LINKED_FOLDER):
            self._walk(folder / TEMPLATES, f"{TEMPLATES}/")

    def _is_home(self, folder: Location, name: str) -> bool:
        """Tell whether the result takes the tokenizer file of this name from this folder."""
        return is_tokenizer_file(name) and str(self._tokenizer.home(name)) == str(folder)

    def _walk(self, folder: Location, prefix: str) -> None:
        if prefix.count("/") > MAX_NESTING:
            raise InvalidValueError(f"{printable(str(folder))}: folders are nested too deep")
        if prefix:
            self.permissions[prefix.removesuffix("/")] = folder.permissions
        origin, entries = self._origin, folder.list()
        for name, kind in sorted(entries.items()):
            path, location = prefix + name, folder / name
            if path in origin.files or path in origin.components or path in origin.internals:
                continue
            if kind is EntryKind.OTHER or (name.startswith(".") and name != _LFS_RULES):
                continue
            is_training_state = is_for_resuming if kind is EntryKind.FILE else is_step_folder
            if is_training_state(name):
                continue
            if kind is EntryKind.FILE and is_stale(path, origin.stem):
                self.left_out += weight_files([path])
            elif kind is EntryKind.FILE:
                self.copied[path] = location
            elif _identity(location) in self._passed_over:
                continue
            elif kind is EntryKind.FOLDER or (not prefix and _is_part(name, folder, entries)):
                self._walk(location, f"{path}/")
            else:
                self.left_out.append(f"{path}/")


def _identity(folder: Location) -> str:
    return str(folder.path.resolve() if isinstance(folder, LocalPath) else folder)


def _is_part(name: str, folder: Location, entries: Mapping[str, EntryKind]) -> bool:
    """Tell whether a loader reads this subfolder. Any other link may lead anywhere."""
    return name == TEMPLATES or name in declared_folders(folder, entries)
