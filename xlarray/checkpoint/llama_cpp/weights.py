"""Translates a model's tensors by its family's rules. Each must be there, as the config has it."""

from __future__ import annotations

import functools
import re
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

import gguf
import numpy as np

from xlarray.checkpoint.arrays import is_all_zeros, without_leading_ones
from xlarray.checkpoint.casts import judged_cast
from xlarray.checkpoint.llama_cpp import unsupported
from xlarray.checkpoint.llama_cpp.changes import NegativeExponential
from xlarray.checkpoint.llama_cpp.config import Config
from xlarray.checkpoint.llama_cpp.family import Family
from xlarray.checkpoint.llama_cpp.rules import Rule
from xlarray.checkpoint.models.architectures import Architecture, architecture_for
from xlarray.checkpoint.models.fit import Fit, Stored
from xlarray.checkpoint.quantized import Blocks, Quantized, listed_shape
from xlarray.checkpoint.schemes.gpt_oss import GptOss, is_mxfp4
from xlarray.checkpoint.schemes.mixes import EMBEDDINGS, HEAD, is_quantisable, layer_of
from xlarray.errors import InvalidValueError
from xlarray.graph.nodes import Node, Source
from xlarray.graph.rewrites import broadcast, concatenated, reshaped, stacked
from xlarray.naming import in_natural_order, listing, warn
from xlarray.shape.arguments import brief
from xlarray.shape.element_types import PrimitiveType

_EMBEDDING = EMBEDDINGS[0]
_LAYER = re.compile(r"(?<=\.)[0-9]+(?=\.)")
_RECOMPUTED = ".inv_freq", ".position_ids"
# Some models have layers that predict further tokens, which transformers skips.
_PREDICTING = re.compile(r"((model\.)?mtp\.).*|(.*\.[0-9]+\.)eh_proj\.weight")
_PREDICTING_LEFT_OUT = "the layers that predict further tokens, for drafting, are left out"
_EXP_ROUNDING, _TABLE_ROUNDING = 2**-22, 1e-5  # when they are computed in f32


class Weight(NamedTuple):
    tensor: Node
    sources: tuple[str, ...]  # the names, on the other side, of those that it is made of
    rounding: float = 0  # the relative error by which another converter's may differ


class Place(NamedTuple):
    """A place holds the rule for one parameter, and the names of its tensors in a GGUF."""

    rule: Rule
    names: tuple[str, ...]


class Weights:
    def __init__(
        self, family: Family, config: Config, tables: Mapping[str, Node], present: Container[str]
    ) -> None:
        """`tables` are computed from the config. `present` has the names in a GGUF that exists."""
        self._family, self._config, self._tables, self._present = family, config, tables, present
        self._values = config.values | {"model_type": family.plain_type or family.text_type}
        self.model_class = architecture_for(self._values, family.task)

    def place(self, parameter: str) -> Place:
        layer = match[0] if (match := _LAYER.search(parameter)) else ""
        usual = _usual_name(self._family.architecture, _LAYER.sub("0", parameter, count=1))
        rules = (r for r in self._family.rules if re.search(rf"\.({r.pattern})$", parameter))
        rule = next(rules, Rule("")).chosen(usual, layer, self._present)
        if None in (names := rule.names(usual)):
            raise unsupported(f"llama.cpp has no place in this family for {brief(parameter)}")
        return Place(rule, tuple(str(name).format(bid=layer) for name in names))

    # To a GGUF.

    def forward(self, tensors: Mapping[str, Node], needs_head: bool) -> dict[str, Weight]:
        """Return the weights by their names in a GGUF."""
        fit, weights = self._fit(tensors, needs_head), dict[str, Weight]()
        for parameter, sources in fit.sources.items():
            if self._family.is_unused(parameter, self._config):
                continue
            place = self.place(parameter)
            kept = GptOss if place.rule.takes_mxfp4 else ()
            for tensor in map(tensors.get, sources):
                if isinstance(tensor, Quantized) and not isinstance(tensor, kept):
                    raise InvalidValueError(
                        "this checkpoint is quantised in a way that GGUF lacks; add --dequantize"
                    )
            if fit.routes[sources[0]].conversion:
                found = _stacked_experts(tensors, sources, len(place.names))
            else:
                parts = self.changed(place, tensors[sources[0]])
                has_exp = any(isinstance(one, NegativeExponential) for one in place.rule.changes)
                rounding = _EXP_ROUNDING if has_exp else 0
                found = [Weight(part, (sources[0],), rounding) for part in parts]
            weights.update(zip(place.names, found, strict=True))
        # Of two tied tensors a file may have either. Without a head llama.cpp uses the embedding.
        weights.setdefault(_EMBEDDING, weights.get(HEAD) or weights[_EMBEDDING])
        if self._family.needs_head:
            weights.setdefault(HEAD, weights[_EMBEDDING])
        elif HEAD in weights and weights[HEAD].tensor == weights[_EMBEDDING].tensor:
            del weights[HEAD]
        return weights | {
            name: Weight(table, (), _TABLE_ROUNDING) for name, table in self._tables.items()
        }

    def changed(self, place: Place, tensor: Node) -> list[Node]:
        """Return the GGUF's tensors for one parameter."""
        pairs = zip(place.names, place.rule.forward(tensor, self._config), strict=True)
        # llama.cpp computes with the small ones as they are stored, and only in f32.
        return [
            part
            if is_quantisable(name, part.dimensions)
            else judged_cast(part, PrimitiveType.F32, False)
            for name, part in pairs
        ]

    def _fit(self, tensors: Mapping[str, Node], needs_head: bool) -> Fit:
        values = self._values if needs_head else self._values | {"tie_word_embeddings": True}
        fit = Fit(self.model_class, values, {n: Stored.of(t) for n, t in tensors.items()})
        if faults := fit.faults - set(fit.surplus):
            raise InvalidValueError(fit.describe(faults))
        if name := next((n for n in fit.routes if not tensors[n].element_type.is_floating), None):
            raise InvalidValueError(
                f"tensor {brief(name)} is {tensors[name].shape}, and not of floats"
            )
        matches = filter(None, map(_PREDICTING.fullmatch, fit.unused))
        if predicting := tuple({match[1] or match[3] for match in matches}):
            warn(_PREDICTING_LEFT_OUT)
        surplus = [
            name
            for name in fit.unused
            if not (name.startswith(predicting) or name.endswith(_RECOMPUTED))
            and not self._family.is_unused(name, self._config)
            # AutoGPTQ gives a bias of zeros to each module that has none.
            and not (name.endswith(".bias") and is_all_zeros(tensors[name]))
        ]
        if surplus:
            raise unsupported(f"llama.cpp has no place in this family for {listing(surplus)}")
        return fit

    # From a GGUF.

    def backward(
        self, tensors: Mapping[str, Node], keeps_mxfp4: bool, is_whole: bool
    ) -> dict[str, Weight]:
        """Return the parameters by name. With `is_whole`, the GGUF must have all and no more."""
        places = {name: self.place(name) for name in self._parameters}
        if HEAD not in tensors:
            places = {name: place for name, place in places.items() if place.names != (HEAD,)}
        if is_whole:
            self._check_whole(tensors, [name for place in places.values() for name in place.names])
        places = {k: place for k, place in places.items() if all(n in tensors for n in place.names)}
        # A config says of all the experts at once that they are in MXFP4.
        experts = [n for place in places.values() if place.rule.takes_mxfp4 for n in place.names]
        kept = set(experts) if keeps_mxfp4 and all(is_mxfp4(tensors[n]) for n in experts) else ()

        weights = {}
        for parameter, place in places.items():
            zero = Source.of_numbers(np.zeros((), np.float32))
            wanted = self.changed(place, broadcast(zero, self._parameters[parameter]))
            parts = [
                _as_wanted(name, tensors[name], like.dimensions, name in kept)
                for name, like in zip(place.names, wanted, strict=True)
            ]
            weights[parameter] = Weight(place.rule.backward(parts, self._config), place.names)
        return weights

    @functools.cached_property
    def _parameters(self) -> dict[str, tuple[int, ...]]:
        """Return the dimensions of each parameter that the model computes with."""
        # An architecture follows a list of layers only as far as it is given names for them.
        lists = Architecture(self.model_class, self._values).counts
        layers = [
            f"{name}.{layer}.weight" for name in lists for layer in range(self._config.layers)
        ]
        found = Architecture(self.model_class, self._values, layers).parameters
        return {
            name: tuple(size or 0 for size in sizes)
            for name, sizes in found.items()
            if not self._family.is_unused(name, self._config)
        }

    def _check_whole(self, tensors: Mapping[str, Node], wanted: Sequence[str]) -> None:
        others = [n for n in tensors.keys() - set(wanted) if n not in self._tables]
        others = [name for name in others if not self._family.is_unused(name, self._config)]
        surplus = [name for name in others if layer_of(name) < self._config.layers]
        if surplus:
            raise InvalidValueError(f"a {self.model_class} has no place for {listing(surplus)}")
        if missing := [name for name in wanted if name not in tensors]:
            raise InvalidValueError(
                f"a {self.model_class} needs {listing(missing)}, which it lacks"
            )
        if others:
            warn(_PREDICTING_LEFT_OUT)


@functools.cache
def _name_map(architecture: gguf.MODEL_ARCH) -> gguf.TensorNameMap:
    return gguf.get_tensor_name_map(architecture, 1)


def _usual_name(architecture: gguf.MODEL_ARCH, parameter: str) -> str | None:
    """Return the gguf package's name for a parameter of the first layer, as that of any layer."""
    name = parameter if parameter.endswith((".weight", ".bias")) else f"{parameter}.weight"
    found = _name_map(architecture).get_name(name, try_suffixes=(".weight", ".bias"))
    return found and found.replace("blk.0.", "blk.{bid}.")


def _stacked_experts(tensors: Mapping[str, Node], sources: list[str], count: int) -> list[Weight]:
    """Stack experts that were saved one by one into `count` tensors, with gate before up."""
    names = sorted(sources, key=in_natural_order)
    shares = 2 if any(".up_proj." in name for name in names) else 1
    groups = [names[share::shares] for share in range(shares)]
    if len({tensors[name].element_type for name in names}) > 1:
        raise InvalidValueError(f"the experts {brief(names[0])} and on have different types")
    stacks = [stacked([tensors[name] for name in group]) for group in groups]
    if count < shares:
        return [Weight(concatenated(stacks, 1), tuple(names))]
    return [Weight(stack, tuple(group)) for stack, group in zip(stacks, groups, strict=True)]


def _as_wanted(name: str, tensor: Node, dimensions: tuple[int, ...], keeps_blocks: bool) -> Node:
    """Check a GGUF's tensor, and give it back the leading sizes of 1 that files may drop."""
    found, wanted = map(without_leading_ones, (tensor.dimensions, dimensions))
    if found != wanted or not tensor.element_type.is_floating:
        raise InvalidValueError(
            f"tensor {brief(name)} is {listed_shape(tensor)}, where the GGUF's settings need "
            f"floats of {list(dimensions)}"
        )
    if not isinstance(tensor, Blocks):
        return reshaped(tensor, dimensions)
    if not keeps_blocks:
        return reshaped(tensor.values, dimensions)
    return Blocks(reshaped(tensor.records, tensor.kind.stored_dimensions(dimensions)), tensor.kind)
