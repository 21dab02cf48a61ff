"""Applying rules to the weights of a checkpoint: what each rank holds of each tensor."""

import itertools
import math
from collections.abc import Collection, Mapping, Sequence

from xlarray.checkpoint.checkpoint import CONFIG, Checkpoint
from xlarray.checkpoint.formats.folders.ranks import Cut
from xlarray.checkpoint.models import attention
from xlarray.checkpoint.models.model import Model
from xlarray.checkpoint.models.parallelism import Parallelism, Sizes
from xlarray.checkpoint.models.rules import Ranges, Rule, axis_of, ranges_of
from xlarray.checkpoint.quantized import planes_of
from xlarray.checkpoint.schemes.fp8 import Fp8
from xlarray.checkpoint.schemes.weights import Axes, Axis, Weight
from xlarray.checkpoint.steps.globs import matching
from xlarray.errors import InvalidValueError, RemediableError
from xlarray.graph.nodes import Node
from xlarray.naming import naming_tensor
from xlarray.shape.arguments import brief
from xlarray.shape.boxes import Box
from xlarray.shape.sharding.overlaps import Piece


def assign(checkpoint: Checkpoint, rules: Sequence[Rule]) -> dict[str, Rule]:
    """Return the first rule that matches each key or stored tensor."""
    by_glob, keys = {rule.glob: rule for rule in reversed(rules)}, checkpoint.source_keys
    matches = matching(keys, [rule.glob for rule in rules])
    return {key: by_glob[matches[key]] for key in keys if key in matches}


def recorded_rules(checkpoint: Checkpoint) -> dict[str, Rule]:
    """Return the rules by which a split folder was cut."""
    rules = {key: Rule.parse(f"={text}") for key, text in (checkpoint.origin.rules or {}).items()}
    return for_weights(checkpoint, rules, are_of_codes=True)


def automatic_rules(checkpoint: Checkpoint, ways: int, ruled: Collection[str]) -> dict[str, Rule]:
    """Return the rules of the model's family, except for the keys in `ruled`."""
    tensors = checkpoint.tensors
    sizes = Sizes(
        lambda key, axis: tensors[key].dimensions[axis],
        lambda key, axis: least_granule(tensors[key], axis),
    )
    blocks = Parallelism(checkpoint, ways, sizes).blocks(ruled)
    rules = {key: rule for block in blocks for key, rule in block.items() if key not in ruled}
    for key, rule in rules.items():
        size = tensors[key].dimensions[rule.axis]
        try:
            ranges_of(rule, size, ways, [None] * (len(rule.segments) or 1))
        except RemediableError as error:  # whose advice is for a rule of the user's
            has_groups = least_granule(tensors[key], rule.axis) > 1
            raise InvalidValueError(
                f"tensor {brief(key)}: {error.fault}; give other --ways"
                f"{', or split before quantising' if has_groups else ''}"
            ) from None
    return rules


def cuttable(checkpoint: Checkpoint) -> dict[str, Node]:
    """Return the tensors to cut. An fp8 weight with unknown blocks is cut as its planes."""
    tensors: dict[str, Node] = {}
    for key, tensor in checkpoint.tensors.items():
        tensors |= planes_of(tensor, key) if _has_unknown_blocks(tensor) else {key: tensor}
    return tensors


def _has_unknown_blocks(tensor: Node) -> bool:
    return isinstance(tensor, Fp8) and (
        tensor.block is None or not tensor.codes.element_type.is_floating
    )


def for_weights(
    checkpoint: Checkpoint, rules: Mapping[str, Rule], are_of_codes: bool = False
) -> dict[str, Rule]:
    """Return the rules by the keys of `cuttable`, with those for codes restated for their weights.

    Where the codes have the weight's name, the rule is taken as the weight's unless `are_of_codes`
    is set.
    """
    found: dict[str, Rule] = {}
    for key, tensor in checkpoint.tensors.items():
        codes, *others = planes = list(planes_of(tensor, key))
        ruled = [plane for plane in others if plane in rules]
        if ruled and key not in rules and codes not in rules:
            raise InvalidValueError(f"{brief(ruled[0])} is cut only with its weight, {brief(key)}")
        with naming_tensor(key):
            if _has_unknown_blocks(tensor) and all(plane in rules for plane in planes[:2]):
                found |= {plane: rules[plane] for plane in planes[:2]}
            elif key in rules and not (are_of_codes and isinstance(tensor, Weight)):
                found[key] = rules[key]
                _ = tensor.dimensions  # which refuses a weight that makes no sense
            elif codes in rules and isinstance(tensor, Weight):
                found[key] = _rule_of_weight(tensor, rules[codes])
    return found


def _rule_of_weight(weight: Weight, rule: Rule) -> Rule:
    stored = axis_of(rule, next(iter(weight.parts.values())).dimensions)
    for axis in range(len(weight.dimensions)):
        number, extent = _axis_of_codes(weight, axis)
        if number == stored:
            segments = [size * extent for size in rule.segments]
            granule = [size * extent for size in rule.granule]
            return Rule(
                rule.glob, axis, segments=segments, granule=granule, replicate=rule.replicate
            )
    raise InvalidValueError(f"axis {stored} of its codes lies within a group, and cannot be cut")


def _rule_of_codes(weight: Weight, axis: int, rule: Rule) -> Rule:
    number, extent = _axis_of_codes(weight, axis)
    if (number, extent) == (axis, 1):
        return rule
    segments = [-(-size // extent) for size in rule.segments]
    granule = [math.lcm(size, extent) // extent for size in rule.granule]
    return Rule(rule.glob, number, segments=segments, granule=granule, replicate=rule.replicate)


def _axis_of_codes(weight: Weight, axis: int) -> Axis:
    axes = weight.structure.axes.get(next(iter(weight.parts)))
    if not (axes and (found := axes[axis])):
        raise InvalidValueError(
            "its scheme stores it flattened, so it cannot be cut; dequantise it first"
        )
    return found


def least_granule(tensor: Node, axis: int) -> int:
    """Return the least granule along an axis that keeps quantisation blocks whole."""
    along = (axes[axis] for axes in _axes_of_parts(tensor).values())
    return math.lcm(*(own.extent for own in along if own))


def _axes_of_parts(tensor: Node) -> dict[str, Axes]:
    if not isinstance(tensor, Weight):
        return {}
    return {part: axes for part, axes in tensor.structure.axes.items() if part in tensor.parts}


def cut(checkpoint: Checkpoint, rules: Mapping[str, Rule], ways: int) -> dict[str, list[Cut]]:
    """Return each rank's cut of every stored tensor that is not replicated, by its key."""
    tensors, cuts = cuttable(checkpoint), dict[str, list[Cut]]()
    for key, ranks in _ranges(Model(checkpoint), tensors, rules, ways).items():
        tensor, rule = tensors[key], rules[key]
        axis = axis_of(rule, tensor.dimensions)
        with naming_tensor(key):
            own = cuts_of(key, tensor, axis, tensor.dimensions[axis], ranks)
        # The record has the rule with the first stored tensor, in the terms of that.
        rule = _rule_of_codes(tensor, axis, rule) if isinstance(tensor, Weight) else rule
        first, text = next(iter(own)), str(rule).removeprefix(f"{rule.glob}=")
        cuts |= own | {first: [one._replace(rule=text) for one in own[first]]}
    return cuts


def cuts_of(key: str, tensor: Node, axis: int, size: int, ranks: Ranges) -> dict[str, list[Cut]]:
    """Return each rank's cut of each plane of a tensor.

    The tensor may be the whole or a shard. `size` is that of the whole axis.
    """
    if not isinstance(tensor, Weight):
        whole = _with(tensor.dimensions, axis, size)
        return {key: [cut_along(axis, whole, ranges) for ranges in ranks]}
    _axis_of_codes(tensor, axis)  # which refuses a flattened weight
    cuts, names = {}, dict(zip(tensor.parts, planes_of(tensor, key), strict=True))
    _check_edges(ranks, size, least_granule(tensor, axis))
    for part, axes in _axes_of_parts(tensor).items():
        if along := axes[axis]:
            whole = _with(tensor.parts[part].dimensions, along.number, -(-size // along.extent))
            held = (_in_units(ranges, along.extent) for ranges in ranks)
            cuts[names[part]] = [cut_along(along.number, whole, ranges) for ranges in held]

    _, _, sizes, numbering = tensor.structure
    if sizes:
        shares = (sum(map(len, ranges)) for ranges in ranks)
        cuts[names[sizes]] = [_cut_of_sizes(len(tensor.dimensions), axis, size - n) for n in shares]
    if numbering and (name := names[numbering[0]]) in cuts:
        cuts[name] = [_renumbered(one, numbering[1]) for one in cuts[name]]
    return cuts


def _cut_of_sizes(rank: int, axis: int, missing: int) -> Cut:
    """Cut the plane that lists a weight's dimensions, so that a rank lists its own share's."""
    pieces = tuple(Piece(Box((at,), (1,)), (at,)) for at in range(rank))
    return Cut((rank,), pieces, shifts=_with((0,) * rank, axis, missing))


def _renumbered(columns: Cut, width: int) -> Cut:
    """Shift the columns' group numbers, so that a rank counts only its own groups."""
    shifts = tuple((piece.box.start[0] - piece.offset[0]) // width for piece in columns.pieces)
    return columns._replace(shifts=shifts)


def _with(numbers: tuple[int, ...], axis: int, number: int) -> tuple[int, ...]:
    return *numbers[:axis], number, *numbers[axis + 1 :]


def _ranges(
    model: Model, tensors: Mapping[str, Node], rules: Mapping[str, Rule], ways: int
) -> dict[str, Ranges]:
    """Return the ranges that each rank holds of each tensor's axis."""
    cuts, origin = {}, model.checkpoint.origin
    for key, rule in rules.items():
        dimensions = tensors[key].dimensions
        with naming_tensor(key):
            size = dimensions[axis_of(rule, dimensions)]
            heads = attention.find_heads(model, key, dimensions, rule)
            granules = attention.granules(heads, ways) if origin.has_folder else [None] * len(heads)
            cuts[key] = heads, ranges_of(rule, size, ways, granules)
    try:
        attention.check_heads(cuts)
    except RemediableError as error:
        if origin.has_folder:
            raise
        raise InvalidValueError(
            f"by the {CONFIG} beside it, {error.fault}; split the folder to keep "
            f"heads whole, or move the file if that is another model's config"
        ) from None
    return {key: ranks for key, (_, ranks) in cuts.items()}


def cut_along(axis: int, dimensions: tuple[int, ...], ranges: Sequence[range]) -> Cut:
    """Return the cut that puts these ranges of an axis end to end."""
    zeros, offsets = (0,) * len(dimensions), itertools.accumulate(map(len, ranges), initial=0)
    pieces = []
    for held, offset in zip(ranges, offsets, strict=False):
        box = Box(_with(zeros, axis, held.start), _with(dimensions, axis, len(held)))
        pieces.append(Piece(box, _with(zeros, axis, offset)))
    return Cut(dimensions, tuple(pieces))


def _check_edges(ranks: Ranges, size: int, extent: int) -> None:
    for held in itertools.chain(*ranks):
        for edge in held.start, held.stop:
            if edge % extent and edge != size:
                raise InvalidValueError(
                    f"a cut at {edge} falls inside a quantisation block of {extent}, which shares "
                    f"a scale or a word; segments and the granule must be multiples of it, as in "
                    f"granule={extent}"
                )


def _in_units(ranges: Sequence[range], extent: int) -> list[range]:
    return [range(held.start // extent, -(-held.stop // extent)) for held in ranges]
