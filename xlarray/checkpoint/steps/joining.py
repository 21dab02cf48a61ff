"""Joining another tool's ranks, by the rules that the user says they were cut by."""

import functools
import glob
import itertools
import re
import shlex
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple

from xlarray.checkpoint.arrays import first_elements
from xlarray.checkpoint.checkpoint import CONFIG, Checkpoint, Origin
from xlarray.checkpoint.formats import with_config
from xlarray.checkpoint.formats.folders.filenames import numbered_count
from xlarray.checkpoint.formats.folders.ranks import Cut, Joiner, joined_origin, shards_of
from xlarray.checkpoint.joined import check_replicas
from xlarray.checkpoint.models import attention
from xlarray.checkpoint.models.model import Model
from xlarray.checkpoint.models.parallelism import Parallelism, Sizes, summarised
from xlarray.checkpoint.models.rules import Ranges, Rule, axis_of, ranges_of
from xlarray.checkpoint.schemes.recognition import recognise
from xlarray.checkpoint.schemes.weights import Weight
from xlarray.checkpoint.steps.cutting import (
    assign,
    cut_along,
    cuts_of,
    cuttable,
    for_weights,
    least_granule,
)
from xlarray.checkpoint.steps.globs import Globs
from xlarray.checkpoint.steps.selection import Selection, select
from xlarray.checkpoint.storage.files import Location
from xlarray.errors import InvalidValueError
from xlarray.graph.nodes import Node
from xlarray.naming import naming, naming_tensor, warn
from xlarray.paths import PathLike
from xlarray.shape.arguments import brief

_NEEDS_RULE = "; if it was cut, it needs a rule (--axis) that says how"
_SAMPLED_ELEMENTS = 4096


class Ranks(NamedTuple):
    folder: Location
    files: list[Origin]  # in order
    expected: int | None  # how many the user says there are
    config: PathLike | None


class Choice(NamedTuple):
    only: Globs
    exclude: Globs
    rename: Mapping[str, str] | None


def join_by_rules(
    ranks: Ranks, rules: list[Rule], is_automatic: bool, choice: Choice
) -> tuple[Origin, list[Rule]]:
    """Return the joined origin and the rules used, which include the family's if automatic."""
    folder, files, expected, config = ranks
    by_file = {file.location.name: file.tensors for file in files}
    # A tensor that is left out need not fit together, so its first shard stands for it.
    pairs = [pair for file in reversed(files) for pair in file.tensors.items()]
    tensors = dict(sorted(dict(pairs).items()))
    origin = with_config(joined_origin(folder, files, tensors.copy()), config)
    first = recognise(origin)
    with naming(folder):
        is_counted = _check_numbering(list(by_file), expected)
        shards, wanted = {}, select(first, Selection.of(first.source_keys, *choice))
        for output in wanted.all_outputs():
            with naming_tensor(output.key):
                shards[output.key] = shards_of(output.key, by_file)

        cuts: dict[str, list[Cut]] = {}
        chosen, samples = for_weights(wanted, assign(first, rules)), cuttable(wanted)
        model, given = Model(wanted), dict(chosen)
        if is_automatic:
            chosen = _automatic_rules(wanted, shards, len(files), chosen) | chosen
        shares = {key: _shares(key, samples[key], shards) for key in chosen}
        _check_shared_heads(model, chosen, shares)
        if len(files) > 1:
            _check_fused(model, attention.unsegmented(model, given, samples), shares)
        for key, rule in chosen.items():
            with naming_tensor(key):
                axis, size, held = _ranges(model, key, rule, list(shares[key].values()))
                cuts |= cuts_of(key, samples[key], axis, size, held)

        for key, own in shards.items():
            with naming_tensor(key):
                if key in cuts:
                    tensors[key] = Joiner(folder).join_cuts(key, own, cuts[key])
                else:
                    replicas = [Cut.whole(shard.dimensions) for shard in own.values()]
                    tensors[key] = Joiner(folder, _NEEDS_RULE).join_cuts(key, own, replicas)
        joined = replace(origin, tensors=tensors, may_lack_ranks=not is_counted)
        # Ranks that count their groups from the whole's first, not their own, do not add up.
        for_weights(recognise(joined), chosen)
    return joined, summarised(chosen, samples) if is_automatic else rules


def _automatic_rules(
    sample: Checkpoint,
    shards: Mapping[str, Mapping[str, Node]],
    ways: int,
    ruled: Collection[str],
) -> dict[str, Rule]:
    """Return the family's rules, except for blocks that the other tool left whole.

    `sample` has the first rank's tensors.
    """

    @functools.cache
    def shares(key: str) -> list[Node]:
        return list(_shares(key, sample.tensors[key], shards).values())

    def whole(key: str, axis: int) -> int:
        return sum(sum(share.dimensions[axis : axis + 1]) for share in shares(key))

    def is_replicated(key: str) -> bool:
        first_and_last = shares(key)[:: max(ways - 1, 1)]
        return len({first_elements(share, _SAMPLED_ELEMENTS) for share in first_and_last}) == 1

    sizes = Sizes(whole, lambda key, axis: least_granule(sample.tensors[key], axis), are_cut=True)
    found: dict[str, Rule] = {}
    for block in Parallelism(sample, ways, sizes).blocks(ruled):
        if not all(map(is_replicated, block)):
            found |= block
    return found


def _shares(key: str, sample: Node, shards: Mapping[str, Mapping[str, Node]]) -> Mapping[str, Node]:
    """Return what each file holds of a tensor, or of a quantised weight."""
    if not isinstance(sample, Weight):
        return shards[key]
    names = dict(zip(sample.parts, sample.planes(key), strict=True))
    return {
        file: replace(sample, parts={part: shards[name][file] for part, name in names.items()})
        for file in shards[next(iter(names.values()))]
    }


def _cuts(shard: tuple[int, ...], axis: int, size: int, held: Ranges) -> list[Cut]:
    whole = *shard[:axis], size, *shard[axis + 1 :]
    return [cut_along(axis, whole, ranges) for ranges in held]


def _check_fused(
    model: Model, rules: Mapping[str, Rule], shards: Mapping[str, Mapping[str, Node]]
) -> None:
    """Refuse these rules for fused weights, which have no segments.

    Shapes cannot tell whether a weight was cut part by part or as one matrix, since the shards fit
    end to end either way.
    """
    in_parts, whole = dict[str, Rule](), dict[str, Rule]()
    for key, rule in rules.items():
        size = sum(shard.dimensions[rule.axis] for shard in shards[key].values())
        whole[key] = Rule(glob.escape(key), rule.axis, segments=[size])
        if segments := attention.fused_segments(model, key, size):
            in_parts[key] = Rule(glob.escape(key), rule.axis, segments=segments)

    def options(rules: Mapping[str, Rule]) -> str:
        found = summarised(rules, model.checkpoint.tensors)
        return " ".join(f"--axis {shlex.quote(str(rule))}" for rule in found)

    if rules:
        name, rule = next(iter(rules.items()))
        parts = (
            options(in_parts) if len(in_parts) == len(rules) else "their sizes, as segments=A+B+C"
        )
        raise InvalidValueError(
            f"{brief(name)} is named like a fused weight, and {brief(str(rule))} does not say how "
            f"it was cut. Before other rules, give {parts} if each rank holds a share of each "
            f"part, or {options(whole)} if it was cut as one matrix"
        )


def _check_shared_heads(
    model: Model, rules: Mapping[str, Rule], shards: Mapping[str, Mapping[str, Node]]
) -> None:
    """Refuse or warn of rules that would join copies of a KV head as different heads.

    Copies fit end to end as well as different heads do, so the config must tell. It may not
    describe every layer or tower, so only copies that agree are proof.
    """
    proven: dict[Rule, str] = {}
    suspected: dict[Rule, str] = {}
    for name, rule in rules.items():
        parts = list(shards[name].values())
        sizes = parts[0].dimensions
        with naming_tensor(name):
            axis, ways = axis_of(rule, sizes), len(parts)
        right = attention.sharing_rule(model, name, sizes, axis, ways)
        if not right or any(part.shape != parts[0].shape for part in parts):
            continue
        if rule.replicate and sum(rule.segments) == sum(right.segments):
            continue
        stacked = *sizes[:axis], sizes[axis] * ways, *sizes[axis + 1 :]
        heads = attention.find_heads(model, name, stacked, rule)
        fits_config = all(heads) and sum(rule.segments) in (0, stacked[axis])
        # The shards of another tower's bias may agree by being all zeros.
        may_agree_by_chance = fits_config and len(sizes) == 1
        if not may_agree_by_chance and _replicas_agree(model, name, right, shards[name]):
            proven.setdefault(right, name)
        elif not fits_config:
            suspected.setdefault(right, name)
    if not (found := proven or suspected):
        return
    name, options = next(iter(found.values())), " ".join(f"--axis {str(r)!r}" for r in found)
    subject = f"by the KV heads in {CONFIG}, ranks share those of {brief(name)}"
    fault, remedy = f"{brief(str(rules[name]))} does not say so", f"before other rules: {options}"
    if proven:
        raise InvalidValueError(f"{subject}, but {fault}; give this {remedy}")
    warn(
        f"{subject}, but {fault} and their values differ; if they should agree, give this {remedy}"
    )


def _replicas_agree(model: Model, name: str, rule: Rule, shards: Mapping[str, Node]) -> bool:
    parts = list(shards.values())
    cuts = _cuts(parts[0].dimensions, *_ranges(model, name, rule, parts))
    try:
        check_replicas([Joiner(model.checkpoint.origin.location).join_cuts(name, shards, cuts)])
    except InvalidValueError:
        return False
    return True


def _ranges(model: Model, name: str, rule: Rule, shards: list[Node]) -> tuple[int, int, Ranges]:
    """Return the axis, its whole size, and what each rank holds of it."""
    axes = [axis_of(rule, shard.dimensions) for shard in shards]
    if rule.segments:
        size, ways = sum(rule.segments), len(shards)
        heads = attention.find_heads(model, name, shards[0].dimensions, rule)
        return axes[0], size, ranges_of(rule, size, ways, attention.granules(heads, ways))
    if rule.replicate:
        raise InvalidValueError("replicas hide its whole size; give that as the rule's one segment")
    sizes = [shard.dimensions[axis] for shard, axis in zip(shards, axes, strict=True)]
    edges = list(itertools.accumulate(sizes, initial=0))
    return axes[0], edges[-1], [[range(*pair)] for pair in itertools.pairwise(edges)]


def _check_numbering(names: list[str], ways: int | None) -> bool:
    """Refuse a gap in the files' numbers, and tell whether their count is known."""
    words = [re.split(r"([0-9]+)", name) for name in names]
    varying = [at for at, column in enumerate(zip(*words, strict=False)) if len(set(column)) > 1]
    expected = ways or numbered_count(names[0])
    if len(names) > 1:
        if len(varying) != 1 or varying[0] % 2 == 0 or len(set(map(len, words))) > 1:
            raise InvalidValueError(
                f"the names of ranks must differ in one number and nothing else; got {brief(names)}"
            )
        numbers = [int(word[varying[0]]) for word in words]
        counts_from_one = numbers[0] > 0 and numbers[-1] == expected
        start = 1 if counts_from_one else 0
        for rank, number in enumerate(numbers, start):
            if rank != number:
                may_count_from_one = number == 1 and not expected
                advice = (
                    f"; if they count from 1, say --ways {len(names)}" if may_count_from_one else ""
                )
                raise InvalidValueError(
                    f"rank {rank} is missing, before {names[rank - start]}{advice}"
                )
    if expected not in (None, len(names)):
        raise InvalidValueError(
            f"there should be {expected} ranks, but there are {len(names)}, up to {names[-1]}"
        )
    return expected is not None
