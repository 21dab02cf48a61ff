"""Regular expressions from a config, such as an adapter's `rank_pattern`, matched in linear time.

peft tries the keys in turn, each as a regular expression for all of a module's name or for what
follows one of its dots. That backtracks, and takes the number of keys times that of modules. Here
all keys form one nondeterministic automaton, which reads a name once. Keys that start alike share
their states, as in a trie, so thousands of keys cost a name little more than one does.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from xlarray.errors import InvalidValueError
from xlarray.shape.arguments import MAX_NESTING, brief

MAX_STATES = 1_000_000
# The steps that are allowed: some at the start, and more for each character of a key or a name.
FIRST_STEPS, STEPS_PER_CHARACTER = 1_000_000, 32

_TOKEN = re.compile(
    r"""
      (?P<open>    \( (?: \?: | \?P<\w+> )? )
    | (?P<repeat>  (?: [*+?] | \{ (?!\}) [0-9]* (?:,[0-9]*)? \} ) \?? )
    | (?P<test>    [.^$] | \\[dDsSwWbBAZ] | \[ \^?+ \]?+ (?: \\. | [^\]\\] )*+ \] )
    | (?P<literal> \\[^0-9A-Za-z] | [^\\\[|)] )
    | (?P<other>   . )
    """,
    re.VERBOSE | re.DOTALL,
)
_COUNTS = {"*": (0, None), "+": (1, None), "?": (0, 1)}
_COUNT_DIGITS = 3
_STEPS_TO_COMPILE = 1000  # for each character of a class, since `re` walks through its ranges


# Terms are told apart by their source text, which is quick to hash.


@dataclass(frozen=True)
class _Test:
    """A test is a character class or an anchor. `re` matches it, as it cannot backtrack."""

    source: str


@dataclass(frozen=True)
class _Choice:
    source: str  # without the parentheses of its group
    alternatives: list[list[_Term]] = field(compare=False)


@dataclass(frozen=True)
class _Repeat:
    term: _Term
    least: int
    most: int | None


_Term: TypeAlias = str | _Test | _Choice | _Repeat  # a string is one character


class _State:
    __slots__ = "after", "free", "key", "tests"

    def __init__(self) -> None:
        self.after: dict[_Term, _State] = {}  # where each term ends that starts here
        self.tests: list[tuple[re.Pattern[str], _State]] = []
        self.free: list[_State] = []  # which are reached without reading
        self.key: int | None = None  # the position of the first key that ends here


class Patterns:
    def __init__(self, keys: Sequence[str]) -> None:
        self._keys, self._start = keys, _State()
        self._tests: dict[str, re.Pattern[str]] = {}
        self._steps_left, self._states_left = FIRST_STEPS, MAX_STATES
        for position, key in enumerate(keys):
            self._steps_left += STEPS_PER_CHARACTER * len(key)
            end = self._add(self._start, _parse(key))
            if end.key is None:
                end.key = position

    def first_match(self, name: str) -> str | None:
        """Find the key that peft would take for a module."""
        if not self._keys:
            return None
        self._steps_left += STEPS_PER_CHARACTER * len(name)
        waiting: list[_State] = []
        for at in range(len(name) + 1):
            if at == 0 or name[at - 1] == ".":
                waiting.append(self._start)
            reached, waiting = self._step(waiting, name, at)
        found = [state.key for state in reached if state.key is not None]
        return self._keys[min(found)] if found else None

    def _step(self, waiting: list[_State], name: str, at: int) -> tuple[set[_State], list[_State]]:
        """Return the states that are reachable before a character, and those that it leads to."""
        reached: set[_State] = set()
        following, character, steps = [], name[at : at + 1], 0
        while waiting:
            if (state := waiting.pop()) in reached:
                continue
            reached.add(state)
            steps += 1 + len(state.free) + len(state.tests)
            waiting += state.free
            if character in state.after:
                following.append(state.after[character])
            for pattern, end in state.tests:
                if match := pattern.match(name, at):
                    (following if match[0] else waiting).append(end)
        self._spend(steps)
        return reached, following

    def _add(self, start: _State, term: _Term) -> _State:
        """Add a term, and return its end state. No later term leads into a shared state."""
        if term in start.after:
            return start.after[term]
        end = start.after[term] = self._new_state()
        match term:
            case _Test(source):
                start.tests.append((self._compiled(source), end))
            case _Choice(_, alternatives):
                for terms in alternatives:
                    state = start
                    self._spend(1 + len(terms))
                    for one in terms:
                        state = self._add(state, one)
                    state.free.append(end)
            case _Repeat(repeated, least, most):
                state = start
                for count in range(least if most is None else most):
                    self._spend(1)
                    if count >= least:
                        state.free.append(end)
                    state = self._add(state, repeated)
                state.free.append(end)
                if most is None:
                    self._add(end, repeated).free.append(end)
        return end

    def _compiled(self, source: str) -> re.Pattern[str]:
        if source not in self._tests:
            self._spend(_STEPS_TO_COMPILE * len(source))
            try:
                self._tests[source] = re.compile(source)
            except re.error:
                raise _unsupported(source) from None
        return self._tests[source]

    def _new_state(self) -> _State:
        self._states_left -= 1
        if self._states_left < 0:
            raise _too_intricate(f"{MAX_STATES:,} states")
        return _State()

    def _spend(self, steps: int) -> None:
        self._steps_left -= steps
        if self._steps_left < 0:
            raise _too_intricate(f"{STEPS_PER_CHARACTER} steps for each character")


def _too_intricate(limit: str) -> InvalidValueError:
    return InvalidValueError(
        f"matching its keys takes more than the limit of {limit}; "
        f"write the names of the modules in their place"
    )


def _parse(key: str) -> _Choice:
    groups: list[list[list[_Term]]] = [[[]]]  # those that are open, each with its alternatives
    starts = []
    for token in _TOKEN.finditer(key):
        kind, text, terms = token.lastgroup, token[0], groups[-1][-1]
        if kind == "literal":
            terms.append(text[-1])
        elif kind == "test":
            terms.append(_Test(text))
        elif kind == "repeat" and terms and not isinstance(terms[-1], _Repeat):
            least, most = _counts(text[0] if text[0] in _COUNTS else text.rstrip("?"), key)
            terms.append(_Repeat(terms.pop(), least, most))
        elif kind == "open" and len(groups) <= MAX_NESTING:
            groups.append([[]])
            starts.append(token.end())
        elif text == "|":
            groups[-1].append([])
        elif text == ")" and len(groups) > 1:
            choice = _Choice(key[starts.pop() : token.start()], groups.pop())
            groups[-1][-1].append(choice)
        else:
            raise _unsupported(key)
    if len(groups) > 1:
        raise _unsupported(key)
    return _Choice(key, groups[0])


def _counts(repeat: str, key: str) -> tuple[int, int | None]:
    """Give the least and the most times that a repeat such as `+` or `{2,5}` allows."""
    if repeat in _COUNTS:
        return _COUNTS[repeat]
    first, comma, last = repeat.strip("{}").partition(",")
    if max(len(first), len(last)) > _COUNT_DIGITS:
        raise _unsupported(key)
    least = int(first or 0)
    if not last:
        return least, None if comma else least
    if int(last) < least:
        raise _unsupported(key)
    return least, int(last)


def _unsupported(key: str) -> InvalidValueError:
    return InvalidValueError(
        f"a key is a regular expression without flags, lookarounds, backreferences or counts above "
        f"999; got {brief(key)}. Write the names of the modules in its place"
    )
