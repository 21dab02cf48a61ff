"""Combines many traces of a model into one tree of formulas, which holds for any config.

1. Each question of the default trace is answered the other way. A trace that shows something new
   has the questions around that flipped in turn. This finds the *causes* of each module and tensor:
   the questions that can change it.
2. All combinations of a node's causes are traced, which gives its decision tree.
3. Each trace that shows something new is repeated with other sizes and more trips. A formula that
   then differs took a number from the config behind the symbols' back, and becomes unknown.
"""

import ast
import collections
import copy
import itertools
import re
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from transformers import PreTrainedConfig

from .tracing import MODULE, OPEN, Path, Trace, agreed

_MOST_LEAVES = 96  # of a decision tree
_MOST_NODES = 100_000  # in all traces together
# A constructor raises these for a config that it does not take, which no checkpoint can have.
_REFUSALS = ValueError, NotImplementedError, AssertionError, ImportError
_RATIO = re.compile(r"ratio|factor|mult|expan|scale|width")
_ABSENT = "None"

Answers = Mapping[str, bool]


class Exploration:
    def __init__(self, kind: type, config: PreTrainedConfig) -> None:
        self._kind, self._config = kind, config
        self._others = [
            resized(config, *way) for way in (((2, 3, 5), 2), ((2, 3, 5), 1), ((2,), 1))
        ]
        self._traces: dict[frozenset[tuple[str, bool]], Trace] = {}
        self._doubts: dict[Path, dict[str, str]] = collections.defaultdict(dict)
        # For each of a node's causes, the answers under which it had an effect.
        self._causes: dict[Path, dict[str, Answers]] = collections.defaultdict(dict)
        self._children: dict[Path, dict[str, None]] = collections.defaultdict(dict)
        self._seen: dict[tuple[Path, str], str] = {}  # with what may be believed of each formula
        self.models: dict[Path, list[Any]] = collections.defaultdict(list)  # one for each trace
        self.f32: set[Path] = set()
        self._nodes = self._leaves = 0
        if (first := self._trace({})).error:
            raise first.error
        self._note(first)
        self._explore(first)

    def _trace(self, forced: Answers) -> Trace:
        """Trace the model under these answers, once.

        A branch may need settings that are None by default, so a failure is retried with those set.
        """
        if (key := frozenset(forced.items())) not in self._traces:
            trace = Trace(self._kind, self._config, forced)
            while isinstance(trace.error, TypeError | AttributeError):
                unset = [q for q in trace.scopes if q.endswith(" is None") and trace.answers[q]]
                unset = [question for question in unset if question not in trace.forced]
                if not unset or len(trace.forced) > len(forced) + 6:
                    break
                trace = Trace(self._kind, self._config, trace.forced | {unset[-1]: False})
            self._traces[key] = trace
            self._nodes += len(trace.outline) or 100
            if self._nodes > _MOST_NODES:
                raise NotImplementedError("it has too many branches")
        return self._traces[key]

    def _explore(self, first: Trace) -> None:
        queue = collections.deque((first, first, question) for question in first.scopes)
        followed = set()
        # Two questions of one module may have an effect only together.
        for one, other in itertools.combinations(first.scopes, 2):
            if first.scopes[one] & first.scopes[other]:
                trace = self._trace({one: not first.answers[one]})
                if not trace.error and other in trace.scopes:
                    queue.append((trace, trace, other))
        while queue:
            whole, last, question = queue.popleft()
            trace = self._trace(last.forced | {question: not last.answers[question]})
            further = [one for one in trace.scopes if one not in last.scopes]
            further = [one for one in further if (question, one) not in followed]
            followed.update((question, one) for one in further)
            if trace.error:
                queue += [(whole, trace, one) for one in further]
                if not _is_refusal(trace):
                    for path in whole.scopes.get(question) or [()]:
                        self._doubts[path].setdefault(question, _all_of(trace.forced))
                continue
            for path, _ in trace.outline.items() ^ whole.outline.items():
                if path[:-1] in trace.outline and path[:-1] in whole.outline:
                    self._causes[path].setdefault(question, trace.forced)
            news = self._note(trace, whole.outline.keys() - trace.outline.keys())
            around = {path[:end] for path in news for end in range(len(path) + 1)}
            further += [one for one, paths in trace.scopes.items() if paths & around]
            queue += [(trace, trace, one) for one in further if one not in trace.forced]

    def _note(self, trace: Trace, gone: Sequence[Path] = ()) -> list[Path]:
        """Record what a trace shows for the first time, and return the paths of that."""
        shown = trace.outline | dict.fromkeys(gone, _ABSENT)
        news = [pair for pair in shown.items() if pair not in self._seen]
        believed = self._believed(trace) if any(kind != _ABSENT for _, kind in news) else {}
        for path, kind in news:
            self._seen[path, kind] = believed.get(path, kind)
            if path and kind != _ABSENT:
                self._children[path[:-1]][path[-1]] = None
                self._causes[path].setdefault("", trace.forced)
        for path, model in trace.models.items():
            self.models[path].append(model)
        self.f32 |= trace.f32
        for condition, paths in trace.assumptions.items():
            for path in paths:
                self._doubts[path][condition] = f"not ({condition})"
        return [path for path, _ in news]

    def _believed(self, trace: Trace) -> dict[Path, str]:
        others = (Trace(self._kind, other, trace.answers, trips=3) for other in self._others)
        outline = next((other.outline for other in others if not other.error), None)
        if outline is None:  # then no large number can be trusted
            outline = {path: re.sub(r"\b\d\d+\b", "0", one) for path, one in trace.outline.items()}
        found = agreed(trace.outline, outline)
        return found | {path[:-1]: OPEN for path in found if path not in trace.outline}

    def tree(self, path: Path = ()) -> Any:
        """Return a formula for a tensor, and a dictionary for a module, with its own under ""."""
        # These answers bring a node about. They decide nothing, unless they are its causes.
        causes = self._causes[path]
        questions = {q for cause, answers in causes.items() if cause for q in answers}
        start = {q: answer for q, answer in causes.get("", {}).items() if q not in questions}
        self._leaves = 0
        formula = self._decision(path, questions, start)
        formula = OPEN if self._leaves > _MOST_LEAVES else formula or _ABSENT
        parts = {name: self.tree((*path, name)) for name in list(self._children[path])}
        parts = {name: part for name, part in parts.items() if part is not None}
        kinds = {kind for (own, _), kind in self._seen.items() if own == path}
        if not parts and all(one in (MODULE, _ABSENT) or one.startswith("each") for one in kinds):
            return None  # it never has a tensor
        if doubts := sorted(self._doubts[path].values()):
            formula = f"{OPEN} if {' or '.join(f'({one})' for one in doubts)} else ({formula})"
        formula = ast.unparse(ast.parse(formula))
        if not parts:
            return formula
        return parts if formula == MODULE else {"": formula} | parts

    def _decision(self, path: Path, questions: set[str], forced: Answers) -> str | None:
        """Return a node's decision tree as a formula.

        It is None where it does not matter, since there is no such model or no such parent.
        """
        trace = self._trace(forced)
        question = next((q for q in trace.scopes if q in questions and q not in forced), None)
        if trace.error and not question:  # it may have come to the end of a chain of cases
            further = (q for q in trace.scopes if q not in self._trace({}).scopes and " == '" in q)
            question = next((q for q in further if q not in trace.forced), None)
        if self._leaves > _MOST_LEAVES:
            return OPEN
        if question is None:
            self._leaves += 1
            if trace.error:
                return None if _is_refusal(trace) else OPEN
            self._note(trace)
            if path and trace.outline.get(path[:-1], OPEN) == OPEN:
                return None
            return self._seen[path, trace.outline[path]] if path in trace.outline else _ABSENT
        yes, no = (self._decision(path, questions, {**forced, question: a}) for a in (True, False))
        if None in (yes, no) or yes == no:
            return yes or no
        return f"({yes}) if ({question}) else ({no})"


def _is_refusal(trace: Trace) -> bool:
    is_unset = any(answer and q.endswith(" is None") for q, answer in trace.forced.items())
    return isinstance(trace.error, _REFUSALS) or is_unset


def _all_of(answers: Mapping[str, bool]) -> str:
    return " and ".join(f"({q})" if answer else f"not ({q})" for q, answer in answers.items())


def resized(config: PreTrainedConfig, factors: Sequence[int], repeats: int) -> PreTrainedConfig:
    """Copy a config with each number multiplied by one of the factors, and each list repeated."""

    def scaled(key: str, value: Any) -> Any:
        if isinstance(value, PreTrainedConfig):
            return resized(value, factors, repeats)
        if key.startswith(("_", "rope")) or key.endswith(("_id", "_ids", "_idx", "_index")):
            return value
        if type(value) in (list, tuple):
            return type(value)(scaled(key, one) for one in value) * repeats
        if type(value) is dict:
            more = {len(value): "more"} if key == "id2label" else {}
            return {name: scaled(str(name), one) for name, one in value.items()} | more
        if type(value) is int or (type(value) is float and _RATIO.search(key)):
            return value * factors[zlib.crc32(key.encode()) % len(factors)]
        return value

    other = copy.deepcopy(config)
    vars(other).update({key: scaled(key, value) for key, value in vars(other).items()})
    return other
