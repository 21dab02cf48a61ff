"""Find why XLA has made a copy that changes neither layout nor memory space.

Two buffers are needed where one would be written while its old contents still matter. So the cause
follows from where the source comes from, and from what happens to it and to the copy afterwards.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import count, islice, takewhile
from typing import Literal, NamedTuple, TypeAlias

from xlarray.hlo.analysis.dataflow import Flow
from xlarray.hlo.analysis.trees import leaves, subtree
from xlarray.hlo.ir import Computation, Instruction, Module
from xlarray.shape.shape import Shape

CauseName: TypeAlias = Literal["not donated", "still needed", "constant", "duplicate"]

_LONGEST_WALK = 512  # This bound keeps the analysis linear in the module's size.
_ARGUMENT = re.compile(r"(?!(?:kw)?args\b)[A-Za-z_]\w*(?=$|[.\[])")


class Cause(NamedTuple):
    name: CauseName | None
    reason: str
    advice: str = ""
    """What to change in a JAX program."""


CONSTANT = Cause(
    "constant",
    "a constant is read-only, and this one is updated or returned",
    "Make it once outside the jitted function. If it is updated, pass it in and donate it.",
)
DUPLICATE = Cause(
    "duplicate",
    "one value is returned twice, and each result needs a buffer of its own",
    "Return it once, and use that array twice afterwards.",
)
_IN_ORDER = (
    "JAX gives donated arrays to the first results of their shape, so return the updated ones "
    "first, in the order of the arguments."
)
_SAME_START = Cause(
    "duplicate",
    "several arrays of a loop's state start from one value, such as zeros, and each needs a buffer "
    "of its own; it would have to be filled anyway",
)


def argument_name(parameter: Instruction) -> str | None:
    """Return the name of the jitted function's argument that this parameter is a leaf of."""
    found = _ARGUMENT.match(parameter.metadata.get("op_name", ""))
    return found.group() if found else None


def parameter_text(parameter: Instruction) -> str:
    """Name a parameter by number and by JAX's name, since the number counts only used arrays."""
    known_as = parameter.metadata.get("op_name")
    return f"parameter {parameter.parameter_number}" + (f" ({known_as})" if known_as else "")


def hoisted_constants(entry: Computation) -> set[Instruction]:
    """Return the large constants that newer JAX passes as unnamed leading parameters."""
    unnamed = set(takewhile(lambda op: "op_name" not in op.metadata, entry.parameters))
    return unnamed if len(unnamed) < len(entry.parameters) else set()


class CopyCauses:
    """These causes explain one computation's copies. An array is given by its number in the
    flow.
    """

    def __init__(self, module: Module, flow: Flow, is_branch: bool) -> None:
        self.flow, self.is_branch = flow, is_branch
        self.is_entry = flow.computation is module.entry
        self.hoisted = hoisted_constants(module.entry) if self.is_entry else set()
        self.position = {op: at for at, op in enumerate(flow.computation.instructions)}
        self.updaters: dict[int, list[Instruction]] = defaultdict(list)
        for new, old in flow.updates.items():
            self.updaters[old].append(flow.arrays[new].instruction)
        self.returned = Counter(flow.results)
        self.replaced = {new: old for old, new in flow.successors.items() if new != old}
        """For a result, the parameter over which it is stored."""
        self.donated = set(flow.successors)
        if self.is_entry:
            for number, path in module._donors:
                parameter = flow.trees[module.entry.parameters[number]]
                self.donated.update(leaves(subtree(parameter, path)))
        self.result_kinds = {self._kind(each) for each in flow.results if each not in self.replaced}
        self.copies: dict[int, list[int]] = defaultdict(list)

    @cached_property
    def final(self) -> dict[int, int]:
        """Map an array to the result that it becomes through updates and perhaps a last copy."""
        flow = self.flow
        found = {flow.oldest[result]: result for result in flow.results}
        for source, copies in self.copies.items():
            if source in flow.updates and copies[0] in self.returned:
                found.setdefault(flow.oldest[source], copies[0])
        return found

    @cached_property
    def result_ranks(self) -> dict[int, int]:
        """Count, for each result, how many before it have its shape and no donor."""
        free = [result for result in self.flow.results if result not in self.replaced]
        return defaultdict(int, _ranks(free, self._kind))

    @cached_property
    def leaf_ranks(self) -> dict[int, int]:
        """Count, for each parameter, how many arrays before it in its pytree have its shape."""
        arrays = self.flow.arrays
        return _ranks(
            self.flow.parameters, lambda at: (argument_name(arrays[at].instruction), self._kind(at))
        )

    def _kind(self, array: int) -> Shape:
        return self.flow.arrays[array].shape.without_layout()

    def note(self, source: int, copy: int) -> None:
        """Record a copy. Every copy must be recorded before `cause` is called."""
        self.copies[source].append(copy)

    def cause(self, source: int, copy: int) -> Cause | None:
        maker = self.flow.arrays[source].instruction
        if maker.opcode == "constant" or maker in self.hoisted:
            return CONSTANT
        is_kept = self.is_entry and maker.opcode == "parameter" and source not in self.donated
        is_claimed = copy in self.updaters or copy in self.returned
        if is_kept:
            if reader := self._reader_after_update(source, copy):
                return _still_needed(reader, self.updaters[copy][0])
            return self._not_donated(source, copy) if is_claimed else None
        is_misplaced = copy in self.updaters and copy in self.final and self.is_entry
        if is_misplaced and self.flow.successors.get(source) not in (None, self.final[copy]):
            reason = f"{parameter_text(maker)} is donated to another result than its own update"
            return Cause("still needed", reason, _IN_ORDER)
        if shared := self._shared_places(source, copy):
            return DUPLICATE if None in shared else _SAME_START
        if cause := self._conflict(source, copy):
            return cause
        if self.is_branch and maker.opcode == "parameter" and copy in self.returned:
            return Cause(
                None,
                "a branch returns its operand, and XLA gives the result a buffer of its own",
                "If the other branch is cheap, use jnp.where in place of lax.cond.",
            )
        return None

    def _not_donated(self, source: int, copy: int) -> Cause:
        parameter = self.flow.arrays[source].instruction
        name, subject = argument_name(parameter), parameter_text(parameter)
        how = f'jax.jit(f, donate_argnames="{name}")' if name else "jax.jit's donate_argnums"
        advice = f"Donate it with {how}."
        if self._kind(source) not in self.result_kinds:
            advice = f"Return its updated value too, and donate it with {how}."
        elif copy in self.final and self.result_ranks[self.final[copy]] != self.leaf_ranks[source]:
            advice += f" {_IN_ORDER}"
        return Cause("not donated", f"{subject} is not donated, so it must stay as it is", advice)

    def _shared_places(self, source: int, copy: int) -> set[Instruction | None]:
        """Return the copy's destinations that also get the source or another copy of it.

        A destination is a loop, or None for the computation's result.
        """
        twins = [source, *islice(self.copies[source], 8)]
        if source in self.flow.successors:  # the loop's state: two names for it are no duplicate
            twins = twins[1:]
        others = (self._places(twin) for twin in twins if twin != copy)
        return self._places(copy) & set().union(*others)

    def _places(self, array: int) -> set[Instruction | None]:
        loops: set[Instruction | None] = {
            op for op in self.updaters.get(array, ()) if op.opcode == "while"
        }
        return loops | {None} if array in self.returned else loops

    def _conflict(self, source: int, copy: int) -> Cause | None:
        """Return a cause if the source or the copy is overwritten before its last read."""
        flow = self.flow
        own = flow.arrays[copy].instruction
        if copy in self.updaters:
            reader = self._last_reader(source, besides=own)
            if reader or source in self.returned:
                return _still_needed(reader, self.updaters[copy][0])
        if writer := self._overwriter(source):
            return _still_needed(self._last_reader(copy), writer)
        if (old := self.replaced.get(copy)) is not None:
            maker = flow.arrays[flow.oldest[source]].instruction
            if (reader := self._last_reader(old)) and self.position[reader] >= self.position[maker]:
                return _still_needed(reader, flow.arrays[source].instruction)
        return None

    def _overwriter(self, array: int) -> Instruction | None:
        if array in self.updaters:
            return self.updaters[array][0]
        successor = self.flow.successors.get(array, array)
        return None if successor == array else self.flow.arrays[successor].instruction

    def _last_reader(self, array: int, besides: Instruction | None = None) -> Instruction | None:
        return next((op for op in reversed(self.flow.readers[array]) if op is not besides), None)

    def _reader_after_update(self, source: int, copy: int) -> Instruction | None:
        """Find a reader of the source that depends on the copy's update, in any schedule."""
        users, queue = self.flow.computation.users, list(self.updaters.get(copy, ()))
        seen = set(queue)
        for op in islice(queue, _LONGEST_WALK):
            if source in self.flow.reads.get(op, ()):
                return op
            fresh = [user for user in islice(users[op], _LONGEST_WALK) if user not in seen]
            seen.update(fresh)
            queue += fresh
        return None


def _ranks(arrays: list[int], key: Callable[[int], object]) -> dict[int, int]:
    counters: dict[object, Iterator[int]] = defaultdict(count)
    return {array: next(counters[key(array)]) for array in arrays}


def _still_needed(reader: Instruction | None, writer: Instruction) -> Cause:
    if reader is writer:
        return Cause(
            "still needed",
            f"{writer.name} reads the old value while it makes the new one, which takes its place",
            "Only an elementwise update, or one of a slice, can work in place.",
        )
    use = f"by {reader.name}" if reader else "as a result"
    return Cause(
        "still needed",
        f"the old value is still needed {use}, but {writer.name} makes one that takes its place",
        "Finish with the old value before the update, or use the new one in its place.",
    )
