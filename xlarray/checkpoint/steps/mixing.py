"""The policy that gives each tensor of a GGUF the type that a mix, or the user, has for it."""

import functools
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np
from gguf import GGML_QUANT_VERSION, Keys
from numpy.typing import NDArray

from xlarray.checkpoint.arrays import without_leading_ones
from xlarray.checkpoint.casts import judged_cast
from xlarray.checkpoint.checkpoint import Checkpoint, Origin, Translated
from xlarray.checkpoint.formats.importance import open_importance
from xlarray.checkpoint.llama_cpp.metadata import given_properties
from xlarray.checkpoint.models.config import model_type
from xlarray.checkpoint.properties import Property
from xlarray.checkpoint.quantized import Blocks, listed_shape
from xlarray.checkpoint.schemes import mixes
from xlarray.checkpoint.schemes.ggml import RowEncoder
from xlarray.checkpoint.schemes.mixes import ALIASES, MIXES, PLAIN
from xlarray.checkpoint.schemes.recognition import quantized_weights
from xlarray.checkpoint.steps.checking import checked
from xlarray.checkpoint.steps.dequantization import readable_weights
from xlarray.checkpoint.steps.globs import listed, matches_any, matching
from xlarray.checkpoint.steps.policies import Choices, Policy
from xlarray.errors import InvalidTypeError, InvalidValueError
from xlarray.graph.codecs.records import ENCODED, block_type
from xlarray.graph.nodes import Node
from xlarray.graph.rewrites import reshaped
from xlarray.naming import listing, naming, naming_tensor, warn
from xlarray.shape.arguments import brief
from xlarray.shape.element_types import PrimitiveType, primitive_type

_KEPT = "kept"  # in place of a type: the one that it has
_DEQUANTISED = "bf16"  # unless another type is asked for
_FILE_TYPE = Keys.General.FILE_TYPE
_IMPORTANCE_KEYS = "quantize.imatrix."
_MOST_NOTE_CHARACTERS = 127


# This function takes the number of an expert, and returns the importance of a tensor's columns.
Weights: TypeAlias = Callable[[int], NDArray[np.float32]]
# A share is the name of a GGUF's tensor, with the key of one tensor that it is made of.
_Share: TypeAlias = tuple[str, str]


class Encoders:
    """All results of one command share this cache, so a tensor is encoded once in each type."""

    def __init__(self, choices: Choices) -> None:
        self._choices = choices
        self.importance = None if choices.imatrix is None else open_importance(choices.imatrix)
        self.converted, self.checked = functools.cache(self._converted), functools.cache(checked)
        self.weights, self.warn_once = functools.cache(self._weights), functools.cache(warn)
        self.without_leading_ones = functools.cache(_without_leading_ones)

    def _converted(self, name: str, tensor: Node, kind: str, weights: Weights | None) -> Node:
        if kind in PLAIN:
            return judged_cast(tensor, primitive_type(kind), self._choices.saturate)
        if tensor.element_type.bits <= 8:  # so that a job's blocks are sized for what is encoded
            tensor = judged_cast(tensor, PrimitiveType.F32, False)
        return RowEncoder(tensor, name, block_type(kind), weights).blocks()

    def _weights(self, name: str, tensor: Node) -> Weights | None:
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


class MixPolicy(Policy):
    """This policy applies a mix. Without one, tensors that the user gives no type keep theirs."""

    declares_anew = True

    def __init__(self, choices: Choices, source: Origin, encoders: Encoders) -> None:
        super().__init__(choices)
        if choices.loader is not None:
            raise InvalidValueError("a GGUF is for llama.cpp, so it takes no --for")
        self.mix, self._is_from_gguf = _chosen_mix(choices), source.properties is not None
        if choices.dequantize and not (self.mix or choices.target_size or self._is_from_gguf):
            with naming(source.location):
                self.mix = str(model_type(source.config) or _DEQUANTISED)
        self.encoders, self.sets_every_type = encoders, bool(self.mix or choices.target_size)
        self.can_saturate = self.sets_every_type or choices.dequantize

    def restore(self, model: Checkpoint) -> Checkpoint:
        """Leave a GGUF's blocks as they are. They are decoded later, if their type changes."""
        return model if self._is_from_gguf else super().restore(model)

    def kept(self, members: Sequence[Checkpoint]) -> set[str]:
        """Return nothing yet. The globs may use llama.cpp's names, so `encode` applies them."""
        return set()

    def cast(self, model: Checkpoint, kept: Collection[str]) -> Checkpoint:
        """Round to the noted types, unless the mix sets every type and so is the only rounding."""
        if not self._is_from_gguf and (model.quantization is not None or quantized_weights(model)):
            readable_weights(model)  # refuse first what --dequantize would not mend
        return model if self.sets_every_type else self._rounded(model, model.types)

    def encode(self, model: Checkpoint, kept: Collection[str]) -> Translated:
        assert isinstance(model, Translated)  # a mix knows tensors by llama.cpp's names
        encoders = self.encoders
        if self.sets_every_type and not self.choices.by_names:
            mixes.check_architecture(model.properties)
        chosen = _kept_types(model, self.choices.keep)
        chosen |= _chosen_types(model, self.choices.tensor_types)
        tensors, types = dict(model.tensors), self._new_types(model, chosen)
        if self.sets_every_type:
            tensors = {name: encoders.without_leading_ones(one) for name, one in tensors.items()}
        for name, kind in types.items():
            with naming_tensor(next(iter(model.original_keys[name]), name)):
                self._check_not_quantised(tensors[name], kind)
                weights = None if kind in PLAIN else self.weights(model, name)
                tensors[name] = encoders.converted(name, tensors[name], kind, weights)
        is_quantised = self._is_from_gguf and any(
            isinstance(one, Blocks) for one in model.tensors.values()
        )
        if self.mix and is_quantised and not (types or self.choices.dequantize or chosen):
            raise InvalidValueError(
                f"this is quantised already; --dequantize makes {self.mix} of it all the same"
            )
        if any(kind not in PLAIN for kind in types.values()):
            tensors = {name: encoders.checked(name, tensor) for name, tensor in tensors.items()}
        self._check_importance(model, types)
        is_changed = types or self.sets_every_type or _FILE_TYPE not in model.properties
        properties = self.properties(model, tensors if is_changed else None)
        files = (encoders.importance.file,) if encoders.importance else ()
        return replace(model, tensors=tensors, properties=properties, other_files=files)

    def choose(
        self, model: Translated, names: Sequence[str], given: Mapping[str, str]
    ) -> dict[str, str]:
        """Choose types for the tensors in `names`. `given` has the types that are settled."""
        mix, is_weighted = MIXES[self.mix or _DEQUANTISED], self.encoders.importance is not None
        if self.choices.pure:
            return dict.fromkeys(names, mix.base)
        chooser = mixes.Chooser(mix, model.properties, model.tensors, is_weighted)
        return {name: chooser.choose(name, model.tensors[name].dimensions) for name in names}

    def weights(self, model: Translated, name: str) -> Weights | None:
        return self.encoders.weights(name, model.tensors[name])

    def properties(
        self, model: Translated, quantised: Mapping[str, Node] | None
    ) -> dict[str, Property]:
        """Return the model's properties, then notes on its quantisation, and then the user's."""
        notes = {} if quantised is None else self._notes(quantised)
        own = {key: value for key, value in model.properties.items() if key not in notes} | notes
        return own | given_properties(self.choices.metadata or {}, own)

    def _new_types(self, model: Translated, chosen: Mapping[_Share, str]) -> dict[str, str]:
        """Return the new type of each tensor whose type changes. `chosen` has the user's."""

        def fitting(types: Mapping[str, str]) -> dict[str, str]:
            return {n: mixes.fitting(t, model.tensors[n].dimensions[-1]) for n, t in types.items()}

        given, free = self._given_types(model, chosen)
        wanted = given | self.choose(model, free, fitting(given))
        types = fitting(wanted)
        narrowed = [kind for name, kind in types.items() if kind != wanted[name]]
        if narrowed and self.choices.is_one_of_several:
            self.encoders.warn_once(
                "where rows are not whole blocks of a chosen type, tensors get a wider one; "
                "--dry-run shows which"
            )
        elif narrowed:
            warn(
                f"in {len(narrowed):,} of the tensors, rows are not whole blocks of the chosen "
                f"type; they become {', '.join(sorted(set(narrowed)))}"
            )
        for name in (name for name in free if name.endswith(model.overflowing)):
            if safe := mixes.WITH_WIDE_INPUTS.get(types[name]):
                self.encoders.warn_once(
                    f"this family's {', '.join(model.overflowing)} becomes {safe}, since with "
                    f"{types[name]} its inputs would overflow in llama.cpp"
                )
                types[name] = safe
        return {name: kind for name, kind in types.items() if kind != _type_of(model.tensors[name])}

    def _given_types(
        self, model: Translated, chosen: Mapping[_Share, str]
    ) -> tuple[dict[str, str], list[str]]:
        """Give the types that are settled, and the tensors whose types are left to choose."""
        types, free = {}, []
        is_plain = not self.choices.target_size and (self.mix or _DEQUANTISED) in PLAIN
        for name, tensor in model.tensors.items():
            keys = model.original_keys[name]
            given, *others = {chosen.get((name, key)) for key in keys} or {None}
            if others:
                raise InvalidValueError(
                    f"{brief(name)} is made of {listing(keys)}: give them one type"
                )
            is_restored = self.choices.dequantize and isinstance(tensor, Blocks)
            if given == _KEPT or not tensor.element_type.is_floating:
                continue
            if not mixes.is_quantisable(name, tensor.dimensions):
                if is_restored and is_plain:
                    types[name] = "f32"
            elif given:
                types[name] = given
            elif isinstance(tensor, Blocks) and not self._is_from_gguf:
                continue  # gpt-oss's experts were trained in these bits
            elif self.sets_every_type or is_restored:
                free.append(name)
        return types, free

    def _check_not_quantised(self, tensor: Node, kind: str) -> None:
        if isinstance(tensor, Blocks) and not self.choices.dequantize:
            options = "--dequantize" if self.sets_every_type else "--dequantize --keep '*'"
            raise InvalidValueError(
                f"it is {tensor.kind} already, and making {kind} of that gives a worse model than "
                f"starting from the original; {options} does it all the same"
            )

    def _check_importance(self, model: Translated, types: Mapping[str, str]) -> None:
        importance = self.encoders.importance
        encoded = {name for name, kind in types.items() if kind not in PLAIN}
        missing = {n for n in encoded if self.encoders.weights(n, model.tensors[n]) is None}
        # Whether these use it is not the user's choice, so it need only be for this model.
        if importance and (self.choices.is_one_of_several or self.choices.target_size):
            is_useless = importance.entries.keys().isdisjoint(model.tensors)
        else:
            is_useless = missing == encoded
        if importance and is_useless:
            raise InvalidValueError(
                f"{importance.file.label} has weights for none of the tensors that are quantised"
            )
        if needy := [
            name for name in missing if mixes.is_refused_unweighted(name, types[name], self.mix)
        ]:
            kinds = " and ".join(sorted({types[name] for name in needy}))
            if importance is None:
                raise InvalidValueError(
                    f"{self.mix.upper() if self.mix else 'this'} has tensors in {kinds}, which "
                    f"need an importance matrix; give what llama-imatrix writes as --imatrix"
                )
            raise InvalidValueError(
                f"{importance.file.label} has no weights for {listing(needy)}, which {kinds} "
                f"needs; --tensor-type gives them another type"
            )
        if importance and (missing := missing - {mixes.HEAD, *mixes.EMBEDDINGS}):
            label = importance.file.label
            self.encoders.warn_once(
                f"{label} has no weights for {listing(missing)}, which are quantised without"
            )

    def _notes(self, tensors: Mapping[str, Node]) -> dict[str, Property]:
        """Return the properties that say how the file was quantised."""
        notes: dict[str, object] = {Keys.General.QUANTIZATION_VERSION: GGML_QUANT_VERSION}
        if mix := self.mix or _mix_of_type(_commonest_type(tensors)):
            notes[_FILE_TYPE] = mixes.file_type(mix)
        if found := self.encoders.importance:
            facts = {
                "file": found.file.label[:_MOST_NOTE_CHARACTERS],
                "dataset": (found.dataset or "")[:_MOST_NOTE_CHARACTERS],
                "entries_count": len(found.entries),
                "chunks_count": found.chunks if 0 < found.chunks < 2**32 else 0,
            }
            notes |= {_IMPORTANCE_KEYS + key: fact for key, fact in facts.items() if fact}
        return {key: Property.of(value) for key, value in notes.items()}


def _chosen_mix(choices: Choices) -> str | None:
    kind, (block, scale_format) = choices.element_type, choices.scaling
    if scale_format is not None or (block and not choices.dequantize):
        raise InvalidValueError(
            "a block and a scale format are for fp8; GGUF's types have their own"
        )
    if kind and choices.quantize is not None:
        raise InvalidValueError(
            "a mix has a type for every tensor; --tensor-type changes that of some"
        )
    if kind and str(kind) not in PLAIN:
        raise InvalidValueError(f"a GGUF's plain types are {' '.join(PLAIN)}; got {kind}")
    given = str(kind) if kind else choices.quantize
    if given is not None and _mix_named(given) is None:
        raise InvalidValueError(
            f"a GGUF is quantised to one of {' '.join(sorted(MIXES))}; got {brief(given)}"
        )
    if choices.pure and given is None:
        raise InvalidValueError("--pure needs a type to quantise to")
    return _mix_named(given)


def _shares(model: Translated, glob: str, with_planes: bool) -> list[_Share]:
    """Find what a glob matches among the source's names or, failing that, among llama.cpp's."""
    original = model.original
    keys = {*original.source_keys, *original.tensors}
    if not matches_any(keys, glob) and matches_any(model.tensors, glob):
        return [(n, key) for n in matching(model.tensors, glob) for key in model.original_keys[n]]
    found = set(matching([*original.source_keys, *original.tensors], glob))
    if with_planes:
        found = set(original.made_of({name for key in found for name in original.sources_of(key)}))
    return [(name, key) for name, own in model.original_keys.items() for key in own if key in found]


def _kept_types(model: Translated, globs: Sequence[str]) -> dict[_Share, str]:
    """Return the types of kept tensors. One that a step computed in f32 gets its noted type."""
    shares = (share for glob in globs for share in _shares(model, glob, with_planes=True))
    noted = {share: str(model.original.types.get(share[1])) for share in shares}
    return {share: kind if kind in PLAIN else _KEPT for share, kind in noted.items()}


def _chosen_types(model: Translated, given: Mapping[str, str] | None) -> dict[_Share, str]:
    """Give the user's types. The first glob that matches counts."""
    if not isinstance(given, Mapping | None):
        raise InvalidTypeError(f"tensor_types must map globs to types; got {brief(given)}")
    types: dict[_Share, str] = {}
    for glob in listed(given or ()):
        kind, shares = _type_named((given or {})[glob]), _shares(model, glob, with_planes=False)
        if not any(mixes.is_quantisable(n, model.tensors[n].dimensions) for n, _ in shares):
            raise InvalidValueError(
                f"{brief(glob)} matches only tensors whose type llama.cpp needs as it is"
            )
        types = dict.fromkeys(shares, kind) | types
    return types


def _mix_named(name: object) -> str | None:
    lower = name.lower() if isinstance(name, str) else ""
    return ALIASES.get(lower, lower if lower in MIXES else None)


def _mix_of_type(kind: str | None) -> str | None:
    return _mix_named(kind) or _mix_named(f"{kind}_moe")


def _type_named(name: object) -> str:
    if not isinstance(name, str) or name.lower() not in (*PLAIN, *ENCODED):
        raise InvalidValueError(
            f"a tensor's type is one of {' '.join((*PLAIN, *ENCODED))}; got {brief(name)}"
        )
    return name.lower()


def _type_of(tensor: Node) -> str:
    return str(listed_shape(tensor).element_type)


def _commonest_type(tensors: Mapping[str, Node]) -> str | None:
    counts: Counter[str] = Counter()
    for tensor in tensors.values():
        counts[_type_of(tensor)] += tensor.shape.element_count
    return max(counts, key=counts.__getitem__, default=None)


def _without_leading_ones(tensor: Node) -> Node:
    if isinstance(tensor, Blocks):
        return Blocks(_without_leading_ones(tensor.records), tensor.kind)
    return reshaped(tensor, without_leading_ones(tensor.dimensions))
