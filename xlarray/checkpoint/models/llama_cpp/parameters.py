"""Finding the tensor of a GGUF for a parameter of transformers' model."""

import re

import gguf

from xlarray.checkpoint.arrays import interleaved
from xlarray.checkpoint.checkpoint import Checkpoint
from xlarray.checkpoint.models.llama_cpp.families import FAMILIES
from xlarray.checkpoint.models.llama_cpp.weights import (
    EMBEDDING,
    HEAD,
    ROTATED,
    STACKS,
    name_map,
    stack_name,
)
from xlarray.checkpoint.models.parameters import ModelParameters, core_name
from xlarray.checkpoint.models.stacks import Stack, first_factor_takes_inputs
from xlarray.errors import InvalidValueError
from xlarray.graph.nodes import Node
from xlarray.shape.arguments import brief

_MOST_LAYERS = 4096
_HEADS = {"q": gguf.Keys.Attention.HEAD_COUNT, "k": gguf.Keys.Attention.HEAD_COUNT_KV}


class GgufParameters(ModelParameters):
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._properties = checkpoint.origin.properties or {}
        self._architecture = str(self._properties.get(gguf.Keys.General.ARCHITECTURE))
        families = {family.architecture: family for family in FAMILIES.values()}
        if self._architecture not in families:
            raise InvalidValueError(
                f"an adapter is merged into a GGUF of {', '.join(families)}; "
                f"got {brief(self._architecture)}"
            )
        self._is_interleaved = families[self._architecture].interleaves_rotation
        layers = min(self._number(gguf.Keys.LLM.BLOCK_COUNT), _MOST_LAYERS)
        self._names = name_map(self._architecture, layers)
        self._keys = {checkpoint.name_of(key): key for key in checkpoint.tensors}
        self.embeddings = [key for name, key in self._keys.items() if name == EMBEDDING]
        self.head = self._keys.get(HEAD, HEAD)
        self.is_tied = self.head not in checkpoint.tensors
        self.by_token, self._tensors = {*self.embeddings, self.head}, checkpoint.tensors

    def key_of(self, name: str) -> str | None:
        names = name, core_name(name), f"model.{core_name(name)}"
        known = (self._names.get_name(one, try_suffixes=(".weight", ".bias")) for one in names)
        found = next(filter(None, known), None)
        return self.head if found == HEAD else self._keys.get(str(found))

    def stack_of(self, module: str, parameter: str) -> Stack | None:
        match = re.fullmatch(r"layers\.([0-9]+)\.\w+\.experts", core_name(module))
        parts = STACKS.get(parameter, ())
        names = [stack_name(match[1], part) for part in parts] if match else []
        is_found = names and all(name in self._keys for name in names)
        return self._stack([[self._keys[name]] for name in names]) if is_found else None

    def first_factor_takes_inputs(self, peft: tuple[int, ...] | None) -> bool | None:
        return first_factor_takes_inputs(self._architecture, False, peft)

    def has_inputs_first(self, key: str) -> bool:
        return False

    def with_stored_rows(self, key: str, tensor: Node) -> Node:
        if not (self._is_interleaved and (match := ROTATED.search(key))):
            return tensor
        heads = self._number(_HEADS[match[1]]) or self._number(_HEADS["q"])
        if heads < 1 or tensor.dimensions[0] % (2 * heads):
            raise InvalidValueError(f"{tensor.dimensions[0]} rows are not {heads} heads")
        return interleaved(tensor, tensor.dimensions[0] // heads)

    def _number(self, key: str) -> int:
        found = self._properties.get(key.format(arch=self._architecture))
        return (found and found.integer) or 0
