"""Finds what a GGUF tells people about its model: the name, size, licence and base model.

They come from the folder's name and its model card, by the rules of the gguf package.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import yaml

from xlarray.checkpoint.storage.files import Location
from xlarray.checkpoint.storage.local import LocalPath
from xlarray.graph.nodes import Node
from xlarray.naming import warn

_CARD, _MOST_CARD_BYTES = "README.md", 1 << 20
_FRONT_MATTER = re.compile(r"\s*---[ \t\r]*\n(.*?)^---", re.DOTALL | re.MULTILINE)
_TEXTS = "model_name", "license", "license_name", "license_link", "pipeline_tag"
_LISTS = "base_model", "tags", "language"
_NULLS = "", "~", "null", "Null", "NULL"
_PUBLISHED = re.compile(r"(https://huggingface\.co/)?(\w[\w.-]*/)?\w[\w.-]*")
_SNAPSHOT = re.compile(r"models--.+?--(.+)/snapshots/[^/]+$")  # in the Hub's cache


def card_properties(folder: Location, tensors: Mapping[str, Node]) -> dict[str, Any]:
    total = sum(tensor.size for tensor in tensors.values())
    name = Path(_name_of(folder))
    found = gguf.Metadata.apply_metadata_heuristic(
        gguf.Metadata(), _read(folder), None, name, total
    )
    if found.size_label is None:
        stacks = [tensor for name, tensor in tensors.items() if "_exps." in name]
        experts = stacks[0].dimensions[0] if stacks else 0
        stacked = sum(stack.size for stack in stacks)
        found.size_label = gguf.size_label(
            total, total - stacked, stacked // max(experts, 1), experts
        )
    found.name = found.name or ""
    writer = gguf.GGUFWriter(None, "")
    found.set_gguf_meta_model(writer)
    return {key: one.value for key, one in writer.kv_data[0].items()}


def _name_of(folder: Location) -> str:
    name = folder.name.partition("@")[0]  # a URL may name a revision
    if isinstance(folder, LocalPath):
        path = folder.path.resolve()
        snapshot = _SNAPSHOT.search(path.as_posix())
        name = snapshot[1] if snapshot else path.name
    return name.encode(errors="replace").decode()


def _read(folder: Location) -> dict[str, Any]:
    """Return those fields of the card's front matter that are text, or lists of text."""
    if not (card := folder / _CARD).exists():
        return {}
    try:
        text = card.open().read_bytes(0, _MOST_CARD_BYTES).decode("utf-8-sig", errors="replace")
        match = _FRONT_MATTER.match(text)
        fields = yaml.load(match[1], yaml.BaseLoader) if match else {}  # all scalars stay text
    except (OSError, ValueError, OverflowError, RecursionError, yaml.YAMLError):
        fields = []
    if not isinstance(fields, dict | None):
        warn(f"{card}: its front matter cannot be read, so the GGUF gets no licence or base model")
        return {}
    kept: dict[str, Any] = {}
    for key in _TEXTS + _LISTS:
        value = (fields or {}).get(key)
        given = value if isinstance(value, list) else [value]
        words = [word for word in given if isinstance(word, str) and word not in _NULLS]
        if key == "base_model":  # trainers leave the path of a local folder here
            words = list(filter(_PUBLISHED.fullmatch, words))
        if words:
            kept[key] = words if key in _LISTS else ",".join(words)
    return kept
