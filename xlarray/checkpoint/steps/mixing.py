"""Giving each tensor of a GGUF the type that a mix, or the user, has for it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from gguf import GGML_QUANT_VERSION, Keys
from numpy.typing import NDArray

from xlarray.checkpoint.formats.importance import Importance
from xlarray.checkpoint.naming import listing, naming_tensor, warn
from xlarray.checkpoint.properties import Property
from xlarray.checkpoint.schemes import mixes
from xlarray.checkpoint.schemes.mixes import ALIASES, MIXES, PLAIN
from xlarray.checkpoint.steps.translation import Translation
from xlarray.checkpoint.tensors.base import Tensor
from xlarray.checkpoint.tensors.blocks import Blocks, RowEncoder
from xlarray.checkpoint.tensors.cast import Cast
from xlarray.checkpoint.tensors.rearranged import Part
from xlarray.engine.coding import ENCODED, block_type
from xlarray.errors import InvalidValueError
from xlarray.shape.arguments import brief
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import primitive_type

KEPT = "kept"  # in place of a type: the one that it has
_IMPORTANCE_KEYS = "quantize.imatrix."
_MOST_NOTE_CHARACTERS = 127


def mix_named(name: object) -> str | None:
    lower = name.lower() if isinstance(name, str) else ""
    return ALIASES.get(lower, lower if lower in MIXES else None)


def type_named(name: object) -> str:
    if not isinstance(name, str) or name.lower() not in (*PLAIN, *ENCODED):
        raise InvalidValueError(
            f"a tensor's type is one of {' '.join((*PLAIN, *ENCODED))}; got {brief(name)}"
        )
    return name.lower()


@dataclass(frozen=True)
class Mixing:
    mix: str | None  # without one, tensors keep their types
    is_pure: bool
    chosen: Mapping[str, str]  # the user's types, by the source's keys
    importance: Importance | None
    dequantizes: bool
    saturate: bool

    def apply(self, model: Translation) -> Translation:
        tensors = dict(model.tensors)
        types = {
            name: kind
            for name, kind in self._types(model).items()
            if kind != _type_of(tensors[name])
        }
        for name, kind in types.items():
            with naming_tensor(next(iter(model.keys[name]), name)):
                tensors[name] = self._converted(name, tensors[name], kind)
        if (
            self.mix
            and not types
            and not self.dequantizes
            and self.mix not in PLAIN
            and _has_blocks(model)
        ):
            raise InvalidValueError(
                f"this is quantised already; --dequantize makes {self.mix} of it all the same"
            )
        self._check_importance(types)
        if self.mix:
            tensors = {name: _without_leading_ones(tensor) for name, tensor in tensors.items()}
        return model._replace(
            tensors=tensors, properties=self._properties(model.properties, tensors)
        )

    def _types(self, model: Translation) -> dict[str, str]:
        """For the tensors that may be quantised."""
        mix, types, narrow = MIXES[self.mix or "f32"], {}, []
        facts = mixes.Model.of(model.properties, self.importance is not None)
        chooser = mixes.Chooser(mix, facts, list(model.tensors))
        for name, tensor in model.tensors.items():
            if not tensor.element_type.is_floating or not mixes.is_quantisable(
                name, tensor.dimensions
            ):
                continue
            given = {self.chosen.get(key) for key in model.keys[name]}
            if len(given) > 1:
                raise InvalidValueError(
                    f"{brief(name)} is made of {listing(model.keys[name])}, so they need one type"
                )
            wanted = given.pop() or (KEPT if not self.mix else None)
            wanted = wanted or (
                mix.base if self.is_pure else chooser.choose(name, tensor.dimensions)
            )
            if wanted != KEPT:
                types[name] = mixes.fitting(wanted, tensor.dimensions[-1])
                if types[name] != wanted:
                    narrow.append(name)
        if narrow:
            kinds = ", ".join(sorted({types[name] for name in narrow}))
            warn(
                f"in {len(narrow):,} of the tensors, rows are not whole blocks of the chosen type; "
                f"they become {kinds}"
            )
        return types

    def _converted(self, name: str, tensor: Tensor, kind: str) -> Tensor:
        if isinstance(tensor, Blocks) and not self.dequantizes:
            raise InvalidValueError(
                f"it is {tensor.kind} already, and making {kind} of that gives a worse model than "
                f"starting from the original; --dequantize does it all the same"
            )
        if kind in PLAIN:
            return Cast(tensor, primitive_type(kind), self.saturate)
        source = _without_leading_ones(tensor) if self.mix else tensor
        return Blocks.encoding(
            RowEncoder(name, source, block_type(kind), self._weights(name, source))
        )

    def _weights(self, name: str, tensor: Tensor) -> Callable[[int], NDArray[np.float32]] | None:
        if self.importance is None or (sums := self.importance.entries.get(name)) is None:
            return None
        *_, experts, _, columns = 1, *tensor.dimensions
        if sums.size == experts * columns:
            return lambda expert: sums.weights(expert * columns, (expert + 1) * columns)
        if name in mixes.EMBEDDINGS:
            return None
        raise InvalidValueError(
            f"it has {experts * columns:,} columns, but {self.importance.file.label} has "
            f"{sums.size:,} weights for it; is that for another model?"
        )

    def _check_importance(self, types: Mapping[str, str]) -> None:
        if self.importance is None:
            return
        encoded = {name for name, kind in types.items() if kind not in PLAIN}
        missing, label = encoded - self.importance.entries.keys(), self.importance.file.label
        if missing == encoded:
            raise InvalidValueError(
                f"{label} has weights for none of the tensors that are quantised"
            )
        if missing := missing - {mixes.HEAD, *mixes.EMBEDDINGS}:
            warn(f"{label} has no weights for {listing(missing)}, which are quantised without")

    def _properties(
        self, given: Mapping[str, Property], tensors: Mapping[str, Tensor]
    ) -> dict[str, Property]:
        news: dict[str, object] = {}
        if mix := self.mix or (
            _plain_mix(tensors) if self.dequantizes or Keys.General.FILE_TYPE not in given else None
        ):
            news[Keys.General.QUANTIZATION_VERSION] = GGML_QUANT_VERSION
            news[Keys.General.FILE_TYPE] = mixes.file_type(mix)
        if found := self.importance:
            notes = {
                "file": found.file.label[:_MOST_NOTE_CHARACTERS],
                "dataset": (found.dataset or "")[:_MOST_NOTE_CHARACTERS],
                "entries_count": len(found.entries),
                "chunks_count": found.chunks if 0 < found.chunks < 2**32 else 0,
            }
            news |= {_IMPORTANCE_KEYS + key: note for key, note in notes.items() if note}
        kept = {key: value for key, value in given.items() if key not in news}
        return kept | {key: Property.of(value) for key, value in news.items()}


def _type_of(tensor: Tensor) -> str:
    return str(tensor.listed_shape.element_type)


def _has_blocks(model: Translation) -> bool:
    return any(isinstance(tensor, Blocks) for tensor in model.tensors.values())


def _plain_mix(tensors: Mapping[str, Tensor]) -> str | None:
    """The type that holds the most values, unless that is a block type."""
    counts: Counter[str] = Counter()
    for tensor in tensors.values():
        counts[_type_of(tensor)] += tensor.shape.element_count
    return next((kind for kind, _ in counts.most_common(1) if kind in PLAIN), None)


def _without_leading_ones(tensor: Tensor) -> Tensor:
    """As llama-quantize lists them."""
    if isinstance(tensor, Blocks):
        return Blocks(_without_leading_ones(tensor.records), tensor.kind)
    dimensions = tensor.dimensions
    count = next((axis for axis, size in enumerate(dimensions) if size != 1), len(dimensions) - 1)
    return Part(tensor, Box.whole(dimensions), count) if count > 0 else tensor
