"""Builds one model with a config of symbols, and with some of its questions answered by force.

The result is an *outline*: for the path of each module and tensor, a formula that says what it is.
`xlarray/checkpoint/models/architectures.py` lists the kinds.
"""

import ast
import copy
import sys
from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel

from .reading import is_model_code, with_paths
from .symbols import UNKNOWN, Run, formula_of

Path = tuple[str, ...]
MODULE, OPEN = "module", "..."

_MOST_QUESTIONS = 20_000
# What attention modules call their number of query heads, of KV heads, and a head's width.
_HEADS = (
    ("num_heads", "num_attention_heads", "n_heads", "n_head"),
    ("num_key_value_heads", "num_kv_heads", "kv_heads", "n_kv_heads"),
    ("head_dim", "head_size", "attention_head_size", "key_value_proj_dim", "d_head"),
)


class Trace(Run):
    def __init__(
        self, kind: type, config: PreTrainedConfig, forced: Mapping[str, bool], trips: int = 2
    ) -> None:
        self.forced, self._trips, self.loops = dict(forced), trips, []
        self.answers: dict[str, bool] = {}  # to all questions, those of torch's own code too
        self.outline: dict[Path, str] = {}
        self.models: dict[Path, PreTrainedModel] = {}
        self.f32: set[Path] = set()  # the tensors that are so although the model is bf16
        self.error: Exception | None = None
        self._askers: dict[str, list[nn.Module]] = {}
        self._assumers: dict[str, list[nn.Module]] = {}
        self._questions = 0
        self._paths: dict[int, Path] = {}
        Run.current = self
        try:
            with torch.device("meta"):
                model = kind(with_paths(copy.deepcopy(config), ""))
            self.outline = self._outline(model, ())
        except Exception as error:
            self.error = error
        # For each of the model's own questions and assumptions, the modules that it may affect.
        self.scopes, self.assumptions = map(self._to_paths, (self._askers, self._assumers))
        self._askers = self._assumers = {}

    @property
    def trips(self) -> int:
        return self._trips if _constructing(sys._getframe(1)) else 1

    def ask(self, question: str, natural: bool) -> bool:
        frame = sys._getframe(1)
        while frame.f_back and frame.f_globals.get("__package__") == __package__:
            frame = frame.f_back
        self._questions += 1
        if self._questions > _MOST_QUESTIONS:
            raise OverflowError("a forced answer has made a loop endless")
        if question not in self.answers:
            subject, is_text, _ = question.partition(" == '")
            others = (other for other, answer in self.forced.items() if answer)
            if is_text and any(other.startswith(subject + is_text) for other in others):
                natural = False
            self.answers[question] = self.forced.get(question, natural)
        is_bias = " " not in question and frame.f_locals.get("bias") is not None
        if (is_model_code(frame) or is_bias) and (module := _constructing(frame)) is not None:
            self._askers.setdefault(question, []).append(module)
        return self.answers[question]

    def assume(self, condition: str) -> None:
        if (module := _constructing(sys._getframe(1))) is not None:
            self._assumers.setdefault(condition, []).append(module)

    def _to_paths(self, modules: Mapping[str, list[nn.Module]]) -> dict[str, set[Path]]:
        return {
            text: {self._paths[id(module)] for module in own if id(module) in self._paths}
            for text, own in modules.items()
        }

    def _outline(self, module: nn.Module, path: Path, depth: int = 0) -> dict[Path, str]:
        self._paths.setdefault(id(module), path)
        if mount := vars(module).get("_mount"):
            return {path: mount}
        found = {path: MODULE, **_heads(module, path)}
        if isinstance(module, PreTrainedModel):
            self.models[path] = module
        tensors = module._parameters | module._buffers
        for name, tensor in tensors.items():
            if tensor is not None and name not in module._non_persistent_buffers_set:
                formulas = getattr(tensor, "_formulas", [UNKNOWN] * tensor.ndim)
                found[*path, name] = f"[{', '.join(formulas)}]"
                if tensor.dtype == torch.float32:
                    self.f32.add((*path, name))
        children = {name: one for name, one in module._modules.items() if one is not None}
        loops = [vars(child).get("_loops", ())[depth:] for child in children.values()]
        if any(loops) or any(getattr(one, "_loops", ())[depth:] for one in tensors.values()):
            trips = [(own[0][2] if len(own) == 1 else None) for own in loops]
            is_list = list(children) == [str(trip) for trip in trips] and trips == sorted(trips)
            if not is_list or len(trips) != self._trips or len({own[0][0] for own in loops}) > 1:
                return {path: OPEN}
            first, second = (self._outline(children[n], (*path, "*"), depth + 1) for n in "01")
            return {path: f"each({loops[0][0][1]})", **agreed(first, second)}
        for name, child in children.items():
            found |= self._outline(child, (*path, name), depth)
        return found


def agreed(first: Mapping[Path, str], second: Mapping[Path, str]) -> dict[Path, str]:
    """Leave unknown whatever differs between two outlines."""
    found = {}
    for path in {**first, **second}:
        if any(found.get(path[:end]) == OPEN for end in range(len(path))):
            continue
        one, other = first.get(path, OPEN), second.get(path, OPEN)
        sizes = [_sizes(one), _sizes(other)]
        if one == other:
            found[path] = one
        elif all(sizes) and len(sizes[0]) == len(sizes[1]):
            found[path] = (
                f"[{', '.join(a if a == b else UNKNOWN for a, b in zip(*sizes, strict=True))}]"
            )
        else:
            found[path] = OPEN
    return found


def _sizes(formula: str) -> list[str]:
    if not formula.startswith("["):
        return []
    return [ast.unparse(size) for size in ast.parse(formula, mode="eval").body.elts]


def _heads(module: nn.Module, path: Path) -> dict[Path, str]:
    fields = vars(module)
    found = [next((fields[name] for name in names if name in fields), None) for names in _HEADS]
    if not isinstance(found[2], int) or "Att" not in type(module).__name__:
        return {}
    return {(*path, "#heads"): f"[{', '.join(map(formula_of, found))}]"}


def constructors(frame: FrameType | None) -> Iterator[tuple[FrameType, Any]]:
    while frame:
        if frame.f_code.co_name == "__init__":
            yield frame, frame.f_locals.get("self")
        frame = frame.f_back


def _constructing(frame: FrameType) -> nn.Module | None:
    """Return the innermost module under construction, unless it is part of a mounted model."""
    modules = [one for _, one in constructors(frame) if isinstance(one, nn.Module)]
    if any("_mount" in vars(one) or "Rotary" in type(one).__name__ for one in modules):
        return None
    return next(iter(modules), None)
