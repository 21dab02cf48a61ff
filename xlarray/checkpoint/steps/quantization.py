"""Choosing the weights that a preset quantises, such that every loader in question reads them.

Where one would not, the refusal names the options that do work, which are found by trying them.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from xlarray.checkpoint.checkpoint import Checkpoint
from xlarray.checkpoint.models.loaders import LOADERS, Loader
from xlarray.checkpoint.models.loading import Form, Loading, served_together, spared_names
from xlarray.checkpoint.models.model import Model
from xlarray.checkpoint.models.roles import Role
from xlarray.checkpoint.schemes import PRESETS
from xlarray.checkpoint.schemes.declarations import NO_NOTES
from xlarray.checkpoint.schemes.presets import Options, Preset, Request
from xlarray.checkpoint.schemes.recognition import is_wide_float
from xlarray.checkpoint.steps import experts
from xlarray.checkpoint.steps.dequantization import is_quantized
from xlarray.errors import InvalidValueError
from xlarray.naming import warn
from xlarray.shape.arguments import brief

# Why loaders would not take a weight quantised, or might not.
_REASONS = {
    Role.TRANSPOSED: "modules that are not nn.Linear, whose codes loaders would take for weights",
    Role.CUSTOM: "modules that are not plain nn.Linear, whose codes loaders may take for weights",
    Role.EXPERTS: "stacked experts, which not every loader takes in this scheme",
    Role.STRANGE: "modules that this family is not known to have",
}


class Wishes(NamedTuple):
    preset: Preset
    options: Options
    loaders: Sequence[Loader]
    by_names: bool


def quantize(checkpoint: Checkpoint, wishes: Wishes, kept: Collection[str]) -> Checkpoint:
    """Quantise the linear weights, except those made of a stored tensor that `kept` names."""
    if is_quantized(checkpoint):
        raise InvalidValueError("this checkpoint is quantised already; add --dequantize")
    wishes.preset.block_for(wishes.options)  # which refuses bad options first
    source = _Source(checkpoint, kept)
    _check_known(source.model, checkpoint, wishes.by_names)
    choice = _Choice(source, wishes)
    if not choice.keys:
        raise InvalidValueError(choice.why_empty())
    fault = choice.fault()
    # Without a config no loader takes the result as it is, so its user may have other plans.
    is_for_loaders = source.model.is_described or len(wishes.loaders) == 1
    if fault and (is_for_loaders or choice.misfit()):
        raise InvalidValueError(f"{fault}; {_advice(source, wishes)}")
    if source.model.doubt and not wishes.by_names:
        warn(
            f"{source.model.doubt}, so the weights to quantise are chosen by their names alone; "
            f"--dry-run lists them{f'; {fault}' if fault else ''}"
        )
    elif fault:
        warn(fault)
    if not wishes.preset.is_for_stacked_experts:
        for words in choice.left_out():
            warn(f"not quantised: {words}")
    return choice.quantized()


def _check_known(model: Model, checkpoint: Checkpoint, by_names: bool) -> None:
    # A file on its own may be for another program than the config beside it is.
    if model.is_of_diffusers and (checkpoint.config or not by_names):
        raise InvalidValueError(
            "this is a component of diffusers, which loads none of these schemes; --type casts "
            "it, and its file on its own can be quantised for other programs with --by-names"
        )
    if model.doubt and model.is_described and not by_names:
        raise InvalidValueError(
            f"{model.doubt}, so nothing tells which weights loaders take quantised; --by-names "
            f"chooses them by their names, and with --dry-run lists them"
        )


class _Source:
    """A source holds a model, and caches its form with separate experts."""

    def __init__(self, checkpoint: Checkpoint, kept: Collection[str]) -> None:
        self.checkpoint, self.model, self.kept = checkpoint, Model(checkpoint), kept
        self._separated: tuple[Checkpoint, Model] | None = None

    def can_separate(self, preset: Preset, loaders: Sequence[Loader]) -> bool:
        takers = (Loading(self.model, one).takes_separate_experts(preset.method) for one in loaders)
        return not preset.is_for_stacked_experts and all(takers)

    def arranged(self, wishes: Wishes) -> tuple[Checkpoint, Model]:
        checkpoint, model = self.checkpoint, self.model
        if not self.can_separate(wishes.preset, wishes.loaders):
            return checkpoint, model
        if self._separated is None:
            needs_all = model.family.experts.only_for is not None  # then it takes none stacked
            spared = set() if needs_all or not self.kept else set(checkpoint.made_of(self.kept))
            layers = (own for own in model.stacked_experts.values() if not spared.issuperset(own))
            if stacks := [key for own in layers for key in own]:
                checkpoint = experts.separate(checkpoint, model, stacks)
                model = Model(checkpoint)
            self._separated = checkpoint, model
        return self._separated


class _Choice:
    """A choice holds the weights that one set of wishes would quantise."""

    def __init__(self, source: _Source, wishes: Wishes) -> None:
        self._source, self._wishes = source, wishes
        self._checkpoint, self._model = checkpoint, model = source.arranged(wishes)
        self._loadings = [Loading(model, loader) for loader in wishes.loaders]
        kept = set(checkpoint.made_of(source.kept)) if source.kept else set()
        self._by_role: dict[Role, list[str]] = defaultdict(list)
        for key, role in model.roles.items():
            tensor = checkpoint.tensors[key]
            if key not in kept and is_wide_float(tensor) and all(tensor.dimensions):
                self._by_role[role].append(key)

        # For each weight that stays plain for a loader's sake, the first such loader.
        self._plain = {
            key: loading.loader
            for loading in reversed(self._loadings)
            for key in loading.needed_plain(wishes.preset.name) - kept
        }
        keys = [key for key in self._by_role[Role.LINEAR] if key not in self._plain]
        if wishes.preset.is_for_stacked_experts:
            stacks = self._by_role[Role.EXPERTS] if model.family.experts.interleaved else []
            keys = [key for key in stacks if model.stack_of(key)]
        self.keys = dict.fromkeys(keys)

    def misfit(self) -> str | None:
        tensors = {key: self._checkpoint.tensors[key] for key in self.keys}
        return self._wishes.preset.misfit(tensors, self._wishes.options)

    def fault(self) -> str | None:
        preset = self._wishes.preset
        form = Form(preset.name, preset.block_for(self._wishes.options))
        faults = (fault for one in self._loadings for fault in one.faults(self.keys, form))
        return self.misfit() or next(faults, None)

    def why_empty(self) -> str:
        if (preset := self._wishes.preset).is_for_stacked_experts:
            return (
                f"{preset.name} is for the stacked experts of gpt-oss; other models take mxfp4a16"
            )
        found = "no floating matrix named *.weight is a linear module of a layer"
        if left := "; and ".join(self.left_out()):
            found = f"it has only {left}"
        return f"there is nothing to quantise: {found}"

    def left_out(self) -> Iterator[str]:
        """Describe the weights that one might expect to be quantised, and that are not."""
        for role, reason in _REASONS.items():
            if keys := self._by_role[role]:
                advice = self._advice_on_stacks() if role is Role.EXPERTS else ""
                yield f"{reason}, {_examples(keys)}{advice}"
        for loader in self._wishes.loaders:
            if keys := [k for k in self._by_role[Role.LINEAR] if self._plain.get(k) is loader]:
                yield f"modules that {loader.title} needs unquantised, {_examples(keys)}"

    def _advice_on_stacks(self) -> str:
        if self._model.family.experts.interleaved:
            return "; --quantize mxfp4 is for them"
        takers = [
            f"--for {name}"
            for name, loader in LOADERS.items()
            if self._source.can_separate(self._wishes.preset, [loader])
            and _works(self._source, self._wishes._replace(loaders=[loader]))
        ]
        return f"; {' or '.join(takers)} quantises them, for that loader alone" if takers else ""

    def quantized(self) -> Checkpoint:
        checkpoint, model, keys = self._checkpoint, self._model, self.keys
        tensors = {key: checkpoint.tensors[key] for key in keys}
        types = {key: checkpoint.type_of(key) for key in keys}
        fused, (modules, subtrees) = served_together(model, keys), spared_names(model, keys)
        weights, section = self._wishes.preset.quantize(
            Request(tensors, types, fused, modules, subtrees, self._wishes.options)
        )
        actions = {}
        for key, weight in weights.items():
            codes, scales, *_ = weight.parts.values()
            actions[key] = f"quantise to {codes.shape} with scales {scales.shape}"
        return replace(
            checkpoint.changed(weights, actions),
            types={key: kind for key, kind in checkpoint.types.items() if key not in weights},
            quantization=section,
            notes=NO_NOTES,
            is_rearranged=True,
        )


def _examples(keys: Sequence[str]) -> str:
    return f"such as {brief(keys[0])} ({len(keys):,} in all)"


def _works(source: _Source, wishes: Wishes) -> bool:
    try:
        choice = _Choice(source, wishes)
        return bool(choice.keys) and choice.fault() is None
    except InvalidValueError:
        return False


def _advice(source: _Source, wishes: Wishes) -> str:
    """Name the smallest changes of the options that work."""
    blocks = {
        f"--block {rows}x{columns}": wishes._replace(
            options=wishes.options._replace(block=(rows, columns))
        )
        for rows, columns in wishes.preset.other_blocks
    }

    def for_each_loader(start: str, others: Wishes) -> list[str]:
        named = {f"{start}--for {n}": others._replace(loaders=[one]) for n, one in LOADERS.items()}
        return [words for words, own in named.items() if _works(source, own)]

    fitting = (words for words, own in blocks.items() if _works(source, own))
    block = list(itertools.islice(fitting, 1))
    found = block + for_each_loader("", wishes)
    if not found:
        pairs = (for_each_loader(f"{words} ", own) for words, own in blocks.items())
        found = next(filter(None, pairs), [])
    if not block:
        others = (one for one in PRESETS.values() if not one.is_for_stacked_experts)
        names = [one.name for one in others if _works(source, wishes._replace(preset=one))]
        found += [f"--quantize {name}" for name in names]
    if not found:
        return "--keep spares weights from quantising"
    return f"what works: {', or '.join(found)}"
