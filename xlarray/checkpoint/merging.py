"""`merge`. A split folder opens as whole tensors, so only other tools' shards need work here."""

import itertools
import re
import warnings
from collections.abc import Mapping
from pathlib import Path

from xlarray.checkpoint import attention, folders
from xlarray.checkpoint.conversion import Conversion
from xlarray.checkpoint.cutting import assign, cut_along, scale_cuts
from xlarray.checkpoint.paths import PathLike, as_path, naming, naming_file, naming_tensor
from xlarray.checkpoint.ranks import Cut, joined, shards_of
from xlarray.checkpoint.rules import Ranges, Rule, as_rules, axis_of, ranges_of
from xlarray.checkpoint.scales import find_quantization
from xlarray.checkpoint.selection import Globs, Step, choose, listed
from xlarray.checkpoint.sources import Checkpoint, common_metadata, open_checkpoint, open_folder
from xlarray.checkpoint.splitting import Rules
from xlarray.checkpoint.targets import Target
from xlarray.checkpoint.tensors import Tensor
from xlarray.checkpoint.writer import Progress
from xlarray.errors import InvalidValueError
from xlarray.shape.arguments import brief, integer

_NEEDS_RULE = "; if it was cut, it needs a rule (--axis) that says how"


def merge(
    source: PathLike,
    target: PathLike,
    *,
    rules: Rules = (),
    ways: int | None = None,
    only: Globs = (),
    exclude: Globs = (),
    rename: Mapping[str, str] | None = None,
    max_size: int | str | None = None,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> list[Step]:
    """Join the ranks in a folder, and return what happened to each tensor.

    What `split` wrote needs no rules. For another tool's files, the rules say how they were cut,
    the numbers in their names give their order, and `ways` is how many there should be.
    """
    path, given, only, exclude = as_path(source), as_rules(rules), listed(only), listed(exclude)
    ways = None if ways is None else integer(ways, "the number of ways", 1)
    with naming_file(path):
        found = open_folder(path) if path.is_dir() else open_checkpoint(path)
    if isinstance(found, Checkpoint):
        with naming(path):
            _check_agreement(found, given, ways)
        opened = found
    else:
        opened = _join_by_rules(path, found, given, ways, only, exclude)

    plan = Conversion(opened, only, exclude, rename)
    for name in (name for weight in plan.weights for name in weight.names):
        tensor = opened.tensors[name]
        if not tensor.stored:
            plan.actions[name].append(f"join {len({part.file for part in tensor.parts})} shards")
        elif len(tensor.parts) > 1:
            plan.actions[name].append(f"take one of {len(tensor.parts)} equal replicas")
    output = Target(target, opened, max_size)
    return plan.finish(output, dry_run, progress, "" if opened is found else _NEEDS_RULE)


def _check_agreement(opened: Checkpoint, rules: list[Rule], ways: int | None) -> None:
    """Rules are not needed here, but those that contradict the files point to a mistake."""
    if ways not in (None, opened.ways or 1):
        raise InvalidValueError(f"{ways} ranks were expected, but there are {opened.ways or 1}")
    if rules and not opened.ways:
        raise InvalidValueError("there are rules to join ranks by, but this is not several ranks")
    scales = find_quantization(opened).scales
    for name, rule in assign(opened.tensors, scales, rules).items():
        dimensions, text = opened.tensors[name].dimensions, opened.rules.get(name)
        with naming_tensor(name):
            if not text or axis_of(Rule.parse(f"={text}"), dimensions) != axis_of(rule, dimensions):
                raise InvalidValueError(
                    f"the files record that it was not cut by {brief(str(rule))}; "
                    f"they need no rules"
                )


def _join_by_rules(
    folder: Path,
    files: list[Checkpoint],
    rules: list[Rule],
    ways: int | None,
    only: Globs,
    exclude: Globs,
) -> Checkpoint:
    ranks, paths = {file.path.name: file.tensors for file in files}, tuple(f.path for f in files)
    # A tensor that is left out need not fit together, so its first shard stands for it.
    pairs = [pair for file in reversed(files) for pair in file.tensors.items()]
    tensors = dict(sorted(dict(pairs).items()))
    first = Checkpoint(folder, tensors.copy(), common_metadata(files), paths)
    scales = find_quantization(first).scales
    with naming(folder):
        _check_numbering(list(ranks), ways)
        shards = {}
        for weight in choose(tensors, scales, only, exclude, None):
            for name in weight.names:
                with naming_tensor(name):
                    shards[name] = shards_of(name, ranks)

        cuts: dict[str, list[Cut]] = {}
        chosen = {name: r for name, r in assign(tensors, scales, rules).items() if name in shards}
        _check_shared_heads(first, chosen, shards)
        for name, rule in chosen.items():
            with naming_tensor(name):
                axis, size, held = _ranges(first, name, rule, shards[name])
                sizes = shards[name][0].dimensions
                whole = *sizes[:axis], size, *sizes[axis + 1 :]
                cuts[name] = [cut_along(axis, whole, ranges) for ranges in held]
                if (own := scales.get(name)) and own.name not in chosen:
                    cuts |= scale_cuts(shards[name][0], own, axis, size, held)

        for name, parts in shards.items():
            with naming_tensor(name):
                replicas = [Cut.whole(shard.dimensions) for shard in parts]
                tensors[name] = joined(
                    parts, cuts.get(name, replicas), _NEEDS_RULE * (name not in cuts)
                )
    attention.warn_if_fused(chosen, {name: len(tensors[name].dimensions) for name in chosen})
    return Checkpoint(folder, tensors, first.metadata, paths, ways=len(files))


def _check_shared_heads(
    source: Checkpoint, rules: Mapping[str, Rule], shards: Mapping[str, list[Tensor]]
) -> None:
    """Copies of a KV head fit end to end as well as different heads do, so the config must tell.

    It may not describe every layer or tower, so only copies that agree are proof.
    """
    proven: dict[Rule, str] = {}
    suspected: dict[Rule, str] = {}
    for name, rule in rules.items():
        parts, sizes = shards[name], shards[name][0].dimensions
        with naming_tensor(name):
            axis, ways = axis_of(rule, sizes), len(parts)
        right = attention.sharing_rule(source.config, name, sizes, axis, ways)
        if not right or any(part.shape != parts[0].shape for part in parts):
            continue
        if rule.replicate and sum(rule.segments) == sum(right.segments):
            continue
        stacked = *sizes[:axis], sizes[axis] * ways, *sizes[axis + 1 :]
        heads = attention.find_heads(source.config, name, stacked, rule)
        fits_config = all(heads) and sum(rule.segments) in (0, stacked[axis])
        # The shards of another tower's bias may agree by being all zeros.
        if not (fits_config and len(sizes) == 1) and _replicas_agree(source, name, right, parts):
            proven.setdefault(right, name)
        elif not fits_config:
            suspected.setdefault(right, name)
    if not (found := proven or suspected):
        return
    name, options = next(iter(found.values())), " ".join(f"--axis {str(r)!r}" for r in found)
    subject = f"by the KV heads in {folders.CONFIG}, ranks share those of {brief(name)}"
    fault, remedy = f"{brief(str(rules[name]))} does not say so", f"before other rules: {options}"
    if proven:
        raise InvalidValueError(f"{subject}, but {fault}; give this {remedy}")
    warnings.warn(
        f"{subject}, but {fault} and their values differ; if they should agree, give this {remedy}",
        RuntimeWarning,
        stacklevel=1,
    )


def _replicas_agree(source: Checkpoint, name: str, rule: Rule, shards: list[Tensor]) -> bool:
    axis, size, held = _ranges(source, name, rule, shards)
    whole = *shards[0].dimensions[:axis], size, *shards[0].dimensions[axis + 1 :]
    try:
        joined(shards, [cut_along(axis, whole, ranges) for ranges in held]).check_replicas()
    except InvalidValueError:
        return False
    return True


def _ranges(
    source: Checkpoint, name: str, rule: Rule, shards: list[Tensor]
) -> tuple[int, int, Ranges]:
    """The axis, its whole size, and what each rank holds of it."""
    axes = [axis_of(rule, shard.dimensions) for shard in shards]
    if rule.segments:
        size, ways = sum(rule.segments), len(shards)
        heads = attention.find_heads(source.config, name, shards[0].dimensions, rule)
        return axes[0], size, ranges_of(rule, size, ways, attention.granules(heads, ways))
    if rule.replicate:
        raise InvalidValueError("replicas hide its whole size; give that as the rule's one segment")
    sizes = [shard.dimensions[axis] for shard, axis in zip(shards, axes, strict=True)]
    edges = list(itertools.accumulate(sizes, initial=0))
    return axes[0], edges[-1], [[range(*pair)] for pair in itertools.pairwise(edges)]


def _check_numbering(names: list[str], ways: int | None) -> None:
    """Nothing but the files' names can tell that a rank is missing."""
    words = [re.split(r"([0-9]+)", name) for name in names]
    varying = [at for at, column in enumerate(zip(*words, strict=False)) if len(set(column)) > 1]
    expected = ways or folders.numbered_count(names[0])
    if len(names) > 1:
        if len(varying) != 1 or varying[0] % 2 == 0 or len(set(map(len, words))) > 1:
            raise InvalidValueError(
                f"the names of ranks must differ in one number and nothing else; got {brief(names)}"
            )
        numbers = [int(word[varying[0]]) for word in words]
        start = int(numbers[0] > 0 and numbers[-1] == expected)
        for rank, number in enumerate(numbers, start):
            if rank != number:
                advice = f"; if they count from 1, say --ways {len(names)}" * (
                    number == 1 and not expected
                )
                raise InvalidValueError(
                    f"rank {rank} is missing, before {names[rank - start]}{advice}"
                )
    if expected not in (None, len(names)):
        raise InvalidValueError(
            f"there should be {expected} ranks, but there are {len(names)}, up to {names[-1]}"
        )
