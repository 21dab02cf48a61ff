"""A model folder's other files: which come along to a result, and which are left out."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

from xlarray.checkpoint.checkpoint import Origin
from xlarray.checkpoint.formats.folders.components import declared_folders
from xlarray.checkpoint.formats.folders.filenames import is_stale, visible_files, weight_files
from xlarray.checkpoint.storage.files import EntryKind, Location
from xlarray.checkpoint.storage.local import LocalPath
from xlarray.checkpoint.storage.permissions import Permissions
from xlarray.errors import InvalidValueError
from xlarray.shape.arguments import MAX_NESTING, printable

_OF_WEIGHTS = re.compile(
    r"\.index\.|quant(ize)?_config\.json$|^recipe\.yaml$|^adapter_config\.json$"
)
_TEMPLATES = "additional_chat_templates"
# The one hidden file that is a model's. Others, such as `.env`, may hold its owner's secrets.
_LFS_RULES = ".gitattributes"


class OtherFiles:
    """They are listed by their paths within the folder. Its components have their own."""

    def __init__(self, origin: Origin, passed_over: Path | None = None) -> None:
        """`passed_over` is the result's own folder, which may lie inside its source."""
        self.copied: dict[str, Location] = {}
        self.permissions: dict[str, Permissions] = {}  # of the subfolders, and of supplied files
        self.left_out: list[str] = []  # those that hold weights, and linked folders
        self._origin, self._passed_over = origin, passed_over and passed_over.resolve()
        if origin.is_folder:
            self._walk(origin.location, "")
        if origin.config_folder:
            self._supply(origin.config_folder)

    def _supply(self, folder: Location) -> None:
        """Take all but its weights, and what describes those."""
        entries = folder.list()
        names = [name for name in visible_files(entries) if not _OF_WEIGHTS.search(name)]
        for name in sorted(set(names) - set(weight_files(names))):
            self.copied[name], self.permissions[name] = folder / name, folder.permissions
        if entries.get(_TEMPLATES) in (EntryKind.FOLDER, EntryKind.LINKED_FOLDER):
            self._walk(folder / _TEMPLATES, f"{_TEMPLATES}/")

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
            if kind is EntryKind.FILE and is_stale(path, origin.stem):
                self.left_out += weight_files([path])
            elif kind is EntryKind.FILE:
                self.copied[path] = location
            elif isinstance(location, LocalPath) and location.path.resolve() == self._passed_over:
                continue
            elif kind is EntryKind.FOLDER or (not prefix and _is_part(name, folder, entries)):
                self._walk(location, f"{path}/")
            else:
                self.left_out.append(f"{path}/")


def _is_part(name: str, folder: Location, entries: Mapping[str, EntryKind]) -> bool:
    """Tell whether a loader reads this subfolder. Any other link may lead anywhere."""
    return name == _TEMPLATES or name in declared_folders(folder, entries)
