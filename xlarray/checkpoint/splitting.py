"""`split`."""

import contextlib
import hashlib
import warnings
from collections.abc import Iterable, Mapping
from typing import TypeAlias

import numpy as np

from xlarray.checkpoint import attention
from xlarray.checkpoint.conversion import renamed_section
from xlarray.checkpoint.cutting import assign, cut_along, scale_cuts
from xlarray.checkpoint.folders import CONFIG
from xlarray.checkpoint.jobs import Job
from xlarray.checkpoint.paths import PathLike, as_path, naming, naming_file, naming_tensor
from xlarray.checkpoint.ranks import MAX_WAYS, RECORD, Cut, Record, rank_name
from xlarray.checkpoint.rules import Ranges, Rule, as_rules, axis_of, ranges_of
from xlarray.checkpoint.scales import SECTION, find_quantization
from xlarray.checkpoint.selection import Globs, Step, Weight, choose, steps
from xlarray.checkpoint.sources import Checkpoint, open_checkpoint
from xlarray.checkpoint.targets import Draft, Folder
from xlarray.checkpoint.tensors import Tensor
from xlarray.checkpoint.writer import Meter, Progress
from xlarray.engine.blocks import read_box
from xlarray.errors import InvalidValueError
from xlarray.shape.arguments import integer
from xlarray.shape.boxes import Box

Rules: TypeAlias = Rule | str | Iterable[Rule | str] | Mapping[str, int]

_SAMPLED_ELEMENTS = 4096
_SHOWN_RANKS = 16


def split(
    source: PathLike,
    target: PathLike,
    *,
    ways: int,
    rules: Rules = (),
    only: Globs = (),
    exclude: Globs = (),
    rename: Mapping[str, str] | None = None,
    dry_run: bool = False,
    progress: Progress | None = None,
) -> list[Step]:
    """Make a folder with a file for each of `ways` ranks, and return what happened to each tensor.

    The first rule that matches a tensor cuts it. Without one, it is cut as it was if the source
    is a split folder, and otherwise every rank gets all of it.
    """
    if (ways := integer(ways, "the number of ways", 1)) > MAX_WAYS:
        raise InvalidValueError(f"a split has at most {MAX_WAYS:,} ways; got {ways:,}")
    given, opened = as_rules(rules), open_checkpoint(source)
    found = find_quantization(opened)
    with naming(opened.path):
        weights = choose(opened.tensors, found.scales, only, exclude, rename)
        fresh = assign(opened.tensors, found.scales, given)
        chosen = {name: Rule.parse(f"={text}") for name, text in opened.rules.items()} | fresh
        cuts = _cuts(opened, weights, chosen, ways)
    axes = {name: len(opened.tensors[name].dimensions) for name in cuts if ways > 1}
    attention.warn_if_fused({name: rule for name, rule in fresh.items() if name in axes}, axes)

    folder = Folder(as_path(target), opened, renamed_section(found.section, weights))
    names = {old: new for weight in weights for old, new in weight.names.items()}
    opened.check_replicas(names)
    drafts = _drafts(opened, names, cuts, ways, folder)
    if not dry_run:
        meter = Meter(sum(draft.tensor_bytes for draft in drafts), progress)
        with folder.creating() as place, contextlib.ExitStack() as stack:
            files = [
                stack.enter_context(d.opened(place / d.path.name, meter, False)) for d in drafts
            ]
            # All ranks take their share of one tensor before the next, so that it is read once.
            for position in range(len(names)):
                for draft, file in zip(drafts, files, strict=True):
                    with naming_file(draft.path):
                        draft.jobs[position].run(file, draft.entries)
    return steps(opened.tensors, weights, {name: [_describe(cuts.get(name))] for name in names})


def _ranges(source: Checkpoint, rules: Mapping[str, Rule], ways: int) -> dict[str, Ranges]:
    """What each rank holds of each tensor's axis."""
    cuts = {}
    for name, rule in rules.items():
        dimensions = source.tensors[name].dimensions
        with naming_tensor(name):
            size = dimensions[axis_of(rule, dimensions)]
            heads = attention.find_heads(source.nearest_config, name, dimensions, rule)
            granules = attention.granules(heads, ways) if source.folder else [None] * len(heads)
            cuts[name] = heads, ranges_of(rule, size, ways, granules)
    try:
        attention.check_heads(cuts)
    except InvalidValueError as error:
        if source.folder:
            raise
        # The config beside a lone file need not be its own, so it decides nothing.
        warnings.warn(
            f"by the {CONFIG} beside {source.path.name}, {str(error).partition('; ')[0]}; "
            f"split the folder instead to keep heads whole",
            RuntimeWarning,
            stacklevel=1,
        )
    return {name: ranks for name, (_, ranks) in cuts.items()}


def _cuts(
    source: Checkpoint, weights: list[Weight], rules: Mapping[str, Rule], ways: int
) -> dict[str, list[Cut]]:
    """Each rank's cut of every tensor that is not replicated."""
    rules = {name: rules[name] for weight in weights for name in weight.names if name in rules}
    scales, cuts = {weight.name: weight.scales for weight in weights}, {}
    for name, ranks in _ranges(source, rules, ways).items():
        tensor, rule = source.tensors[name], rules[name]
        axis, text = axis_of(rule, tensor.dimensions), str(rule).removeprefix(f"{rule.glob}=")
        cuts[name] = [cut_along(axis, tensor.dimensions, own)._replace(rule=text) for own in ranks]
        if (own_scales := scales.get(name)) and own_scales.name not in rules:
            with naming_tensor(name):
                cuts |= scale_cuts(tensor, own_scales, axis, tensor.dimensions[axis], ranks)
    return cuts


def _drafts(
    source: Checkpoint, names: dict[str, str], cuts: dict[str, list[Cut]], ways: int, folder: Folder
) -> list[Draft]:
    mark = fingerprint({new: source.tensors[old] for old, new in names.items()})
    metadata = {key: value for key, value in source.metadata.items() if key != SECTION}
    shards = {
        name: source.tensors[name].shards([(cut.pieces, cut.shard_dimensions) for cut in own])
        for name, own in cuts.items()
    }
    drafts = []
    for rank in range(ways):
        jobs = [
            Job.copying({new: shards[old][rank] if old in shards else source.tensors[old]})
            for old, new in names.items()
        ]
        held = {names[old]: own[rank] for old, own in cuts.items()}
        record = Record(rank, ways, mark, held, source.stem)
        path = folder.path / rank_name(rank, ways)
        drafts.append(Draft(path, jobs, metadata | {RECORD: record.to_text()}))
    return drafts


def fingerprint(tensors: Mapping[str, Tensor]) -> str:
    """Tells checkpoints apart by their names, shapes and the first elements of each tensor."""
    digest = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        digest.update(ascii((name, str(tensor.shape))).encode())
        sizes, budget = [], _SAMPLED_ELEMENTS
        for size in reversed(tensor.dimensions):
            sizes.append(min(size, budget))
            budget //= max(sizes[-1], 1)
        if (corner := Box.whole(tuple(sizes[::-1]))).size:
            digest.update(np.asarray(read_box(tensor.read_as(), corner)).data)
    return digest.hexdigest()[:16]


def _describe(cuts: list[Cut] | None) -> str:
    if not cuts:
        return "replicate"
    shown = [str(list(cut.shard_dimensions)).replace(" ", "") for cut in cuts]
    if len(set(shown)) == 1:
        return f"cut into {len(shown)} x {shown[0]}"
    return "cut into " + " ".join(shown[:_SHOWN_RANKS] + ["..."] * (len(shown) > _SHOWN_RANKS))
