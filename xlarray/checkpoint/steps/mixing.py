"""Giving each tensor of a GGUF the type that a mix, or the user, has for it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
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
from xlarray.checkpoint.tensors.checked import checked
from xlarray.checkpoint.tensors.rearranged import SlicedTensor
from xlarray.engine.operations.coding import ENCODED, block_type
from xlarray.errors import InvalidValueError
from xlarray.shape.arguments import brief
from xlarray.shape.boxes import Box
from xlarray.shape.element_types import PrimitiveType, primitive_type

KEPT = "kept"  # in place of a type: the one that it has
_DEQUANTISED = "bf16"  # unless another type is asked for
_FILE_TYPE = Keys.General.FILE_TYPE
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
        if self.mix:
            tensors = {name: _without_leading_ones(tensor) for name, tensor in tensors.items()}
        types = self._new_types(model)
        for name, kind in types.items():
            with naming_tensor(next(iter(model.keys[name]), name)):
                tensors[name] = self._converted(name, tensors[name], kind)
        is_quantised = any(isinstance(tensor, Blocks) for tensor in model.tensors.values())
        if self.mix and is_quantised and not (types or self.dequantizes or self.chosen):
            raise InvalidValueError(
                f"this is quantised already; --dequantize makes {self.mix} of it all the same"
            )
        if any(kind not in PLAIN for kind in types.values()):
            tensors = {name: checked(name, tensor) for name, tensor in tensors.items()}
        self._check_importance(types)
        news = (
            self._notes(tensors) if types or self.mix or _FILE_TYPE not in model.properties else {}
        )
        kept = {key: value for key, value in model.properties.items() if key not in news}
        return model._replace(tensors=tensors, properties=kept | news)

    def _new_types(self, model: Translation) -> dict[str, str]:
        types, narrowed = {}, {}
        for name, wanted in self._wanted_types(model):
            tensor = model.tensors[name]
            kind = mixes.fitting(wanted, tensor.dimensions[-1])
            if kind != wanted:
                narrowed[name] = kind
            if kind != _type_of(tensor):
                types[name] = kind
        if narrowed:
            warn(
                f"in {len(narrowed):,} of the tensors, rows are not whole blocks of the chosen "
                f"type; they become {', '.join(sorted(set(narrowed.values())))}"
            )
        return types

    def _wanted_types(self, model: Translation) -> Iterator[tuple[str, str]]:
        mix = MIXES[self.mix or _DEQUANTISED]
        chooser = mixes.Chooser(mix, model.properties, model.tensors, self.importance is not None)
        for name, tensor in model.tensors.items():
            chosen = self._chosen_type(name, model.keys[name])
            is_restored = self.dequantizes and isinstance(tensor, Blocks)
            if chosen == KEPT or not tensor.element_type.is_floating:
                continue
            if not mixes.is_quantisable(name, tensor.dimensions):
                if is_restored and mix.base in PLAIN:
                    yield name, "f32"
            elif chosen:
                yield name, chosen
            elif self.mix or is_restored:
                yield name, mix.base if self.is_pure else chooser.choose(name, tensor.dimensions)

    def _chosen_type(self, name: str, keys: tuple[str, ...]) -> str | None:
        given = {self.chosen.get(key) for key in keys}
        if len(given) > 1:
            raise InvalidValueError(f"{brief(name)} is made of {listing(keys)}: give them one type")
        return given.pop() if given else None

    def _converted(self, name: str, tensor: Tensor, kind: str) -> Tensor:
        if isinstance(tensor, Blocks) and not self.dequantizes:
            options = "--dequantize" if self.mix else "--dequantize --keep '*'"
            raise InvalidValueError(
                f"it is {tensor.kind} already, and making {kind} of that gives a worse model than "
                f"starting from the original; {options} does it all the same"
            )
        if kind in PLAIN:
            return Cast(tensor, primitive_type(kind), self.saturate)
        if tensor.element_type.bits <= 8:  # so that a job's blocks are sized for what is encoded
            tensor = Cast(tensor, PrimitiveType.F32, False)
        encoder = RowEncoder(name, tensor, block_type(kind), self._weights(name, tensor))
        return Blocks.encoding(encoder)

    def _weights(self, name: str, tensor: Tensor) -> Callable[[int], NDArray[np.float32]] | None:
        if self.importance is None or (sums := self.importance.entries.get(name)) is None:
            return None
        experts, columns = mixes.count_experts(tensor.dimensions), tensor.dimensions[-1]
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

    def _notes(self, tensors: Mapping[str, Tensor]) -> dict[str, Property]:
        """The properties that say how the file was quantised."""
        notes: dict[str, object] = {Keys.General.QUANTIZATION_VERSION: GGML_QUANT_VERSION}
        if mix := self.mix or mix_named(_commonest_type(tensors)):
            notes[_FILE_TYPE] = mixes.file_type(mix)
        if found := self.importance:
            facts = {
                "file": found.file.label[:_MOST_NOTE_CHARACTERS],
                "dataset": (found.dataset or "")[:_MOST_NOTE_CHARACTERS],
                "entries_count": len(found.entries),
                "chunks_count": found.chunks if 0 < found.chunks < 2**32 else 0,
            }
            notes |= {_IMPORTANCE_KEYS + key: fact for key, fact in facts.items() if fact}
        return {key: Property.of(value) for key, value in notes.items()}


def _type_of(tensor: Tensor) -> str:
    return str(tensor.listed_shape.element_type)


def _commonest_type(tensors: Mapping[str, Tensor]) -> str | None:
    counts: Counter[str] = Counter()
    for tensor in tensors.values():
        counts[_type_of(tensor)] += tensor.shape.element_count
    return max(counts, key=counts.__getitem__, default=None)


def _without_leading_ones(tensor: Tensor) -> Tensor:
    """As llama-quantize lists them."""
    if isinstance(tensor, Blocks):
        return Blocks(_without_leading_ones(tensor.records), tensor.kind)
    dimensions = tensor.dimensions
    count = next((axis for axis, size in enumerate(dimensions) if size != 1), len(dimensions) - 1)
    return SlicedTensor(tensor, Box.whole(dimensions), count) if count > 0 else tensor
