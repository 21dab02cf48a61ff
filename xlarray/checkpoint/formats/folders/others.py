"""A model folder's other files: which come along to a result, and which are left out.

An earlier result may lie inside its source, under any name and with its tensors renamed. Other
weights, such as a second adapter or an average, may have the model's very names. So only values
tell them apart: a result's are the model's, rounded to its type.
"""

from __future__ import annotations

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

import numpy as np

from xlarray.checkpoint.checkpoint import Origin
from xlarray.checkpoint.formats.files import format_named, open_file
from xlarray.checkpoint.formats.files.safetensors import SAFETENSORS
from xlarray.checkpoint.formats.folders.components import PIPELINE
from xlarray.checkpoint.formats.folders.filenames import is_stale, visible_files, weight_files
from xlarray.checkpoint.storage.files import EntryKind, Location
from xlarray.checkpoint.tensors.base import Tensor, first_elements
from xlarray.checkpoint.tensors.derived import Transposed
from xlarray.errors import Error, InvalidValueError
from xlarray.shape.arguments import MAX_NESTING, printable

_OF_WEIGHTS = re.compile(
    r"\.index\.|quant(ize)?_config\.json$|^recipe\.yaml$|^adapter_config\.json$"
)
_TEMPLATES = "additional_chat_templates"
_SAMPLED_TENSORS = 5
_SAMPLED_ELEMENTS = 64
_MOST_TRIED = 32
_MOST_CANDIDATES = 256  # for a tensor whose name the model lacks


class OtherFiles:
    """By their paths within the folder. Its components have their own, and hidden folders none."""

    def __init__(self, origin: Origin, model: Iterable[Origin]) -> None:
        """`model` is the whole that the folder belongs to: its root and its components."""
        self.copied: dict[str, Location] = {}
        self.left_out: list[str] = []  # those that hold weights
        self._origin = origin
        self._tensors = {key: t for member in model for key, t in member.tensors.items()}
        if origin.is_folder:
            self._walk(origin.location, origin.location.list(), "")
        if origin.config_folder:
            self._supply(origin.config_folder)

    def _supply(self, folder: Location) -> None:
        """All but its weights, and what describes those."""
        entries = folder.list()
        names = [name for name in visible_files(entries) if not _OF_WEIGHTS.search(name)]
        self.copied |= {name: folder / name for name in set(names) - set(weight_files(names))}
        if entries.get(_TEMPLATES) is EntryKind.FOLDER:
            templates = visible_files((folder / _TEMPLATES).list())
            self.copied |= {f"{_TEMPLATES}/{n}": folder / _TEMPLATES / n for n in templates}

    def _walk(self, folder: Location, entries: Mapping[str, EntryKind], prefix: str) -> None:
        if prefix.count("/") > MAX_NESTING:
            raise InvalidValueError(f"{printable(str(folder))}: folders are nested too deep")
        origin = self._origin
        for name, kind in sorted(entries.items()):
            path, location = prefix + name, folder / name
            if path in origin.files or path in origin.components or path in origin.internals:
                continue
            if kind is EntryKind.FILE:
                if is_stale(path, origin.stem) or (not prefix and self._is_result(location)):
                    self.left_out += weight_files([path])
                else:
                    self.copied[path] = location
            elif kind is EntryKind.OTHER or name.startswith("."):
                continue
            elif kind is EntryKind.LINKED_FOLDER or self._holds_result(
                location, inside := location.list()
            ):
                self.left_out.append(f"{path}/")
            else:
                self._walk(location, inside, f"{path}/")

    def _holds_result(self, folder: Location, entries: Mapping[str, EntryKind]) -> bool:
        if PIPELINE in entries and self._origin.is_pipeline:
            return any(
                self._holds_result(folder / name, (folder / name).list())
                for name in self._origin.components
                if entries.get(name) is EntryKind.FOLDER
            )
        return any(self._is_result(folder / name) for name in weight_files(entries))

    def _is_result(self, file: Location) -> bool:
        if format_named(file.name) is SAFETENSORS:
            with contextlib.suppress(Error):
                return self._are_converted(open_file(file).tensors)
        return False

    def _are_converted(self, tensors: Mapping[str, Tensor]) -> bool:
        """Whether most of the largest start as one of the model's does.

        Codes and constants say little, so they count only if there is nothing else.
        """
        by_dimensions = defaultdict(list)
        for tensor in self._tensors.values():
            by_dimensions[tensor.dimensions].append(tensor)
        strong, weak = list[bool](), list[bool]()
        largest = sorted(tensors, key=lambda name: -tensors[name].shape.element_count)
        for name in largest[:_MOST_TRIED]:
            theirs, namesake = tensors[name], self._tensors.get(self._origin.prefix + name)
            kind = theirs.element_type
            ours = [namesake] if namesake else by_dimensions[theirs.dimensions]
            if not kind.is_floating or kind.bits <= 8 or not ours:
                weak.append(namesake is not None)
                continue
            values = first_elements(theirs, _SAMPLED_ELEMENTS)
            is_constant = len(np.unique(np.frombuffer(values, f"u{kind.bits // 8}"))) < 2
            starts = (_start(one, theirs) for one in ours[:_MOST_CANDIDATES])
            (weak if is_constant else strong).append(values in starts)
            if len(strong) == _SAMPLED_TENSORS:
                break
        votes = strong or weak
        return 2 * sum(votes) >= len(votes) > 0


def _start(ours: Tensor, theirs: Tensor) -> bytes | None:
    """The first elements of ours, if it were converted to their type and dimensions."""
    if ours.dimensions != theirs.dimensions:
        ours = Transposed(ours)
    if ours.dimensions != theirs.dimensions or not ours.element_type.is_floating:
        return None
    return first_elements(ours, _SAMPLED_ELEMENTS, theirs.element_type)
