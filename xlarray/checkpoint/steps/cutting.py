"""Applying rules to the weights of a checkpoint: what each rank holds of each tensor."""

import itertools
from collections.abc import Mapping, Sequence

from xlarray.checkpoint.checkpoint import CONFIG, Checkpoint, Origin
from xlarray.checkpoint.formats.folders.ranks import Cut
from xlarray.checkpoint.models import attention
from xlarray.checkpoint.models.rules import Ranges, Rule, axis_of, ranges_of
from xlarray.checkpoint.naming import naming_tensor, warn
from xlarray.checkpoint.schemes import quantized_weights
from xlarray.checkpoint.steps.globs import matching
from xlarray.checkpoint.tensors.base import Tensor
from xlarray.checkpoint.tensors.quantized import Quantized
from xlarray.errors import InvalidValueError
from xlarray.shape.arguments import brief
from xlarray.shape.boxes import Box
from xlarray.shape.overlaps import Piece


def assign(checkpoint: Checkpoint, rules: Sequence[Rule]) -> dict[str, Rule]:
    """The first rule that matches each key. Scales in known blocks follow their weight's."""
    by_glob, keys = {rule.glob: rule for rule in reversed(rules)}, checkpoint.origin.tensors
    matches = matching(keys, [rule.glob for rule in rules])
    for key, weight in quantized_weights(checkpoint).items():
        for plane in weight.planes(key).keys() - {key}:
            if plane in matches and key not in matches:
                raise InvalidValueError(f"{brief(plane)} is cut only with its weight, {brief(key)}")
            if weight.has_known_blocks:
                matches.pop(plane, None)
    return {key: by_glob[matches[key]] for key in keys if key in matches}


def cut(checkpoint: Checkpoint, rules: Mapping[str, Rule], ways: int) -> dict[str, list[Cut]]:
    """Each rank's cut of every stored tensor that is not replicated, by its key."""
    stored = {output.key: output.tensor for output in checkpoint.all_outputs()}
    rules, cuts = {key: rules[key] for key in stored if key in rules}, {}
    for key, ranks in _ranges(checkpoint.origin, stored, rules, ways).items():
        dimensions, rule = stored[key].dimensions, rules[key]
        axis, text = axis_of(rule, dimensions), str(rule).removeprefix(f"{rule.glob}=")
        cuts[key] = [cut_along(axis, dimensions, own)._replace(rule=text) for own in ranks]
        with naming_tensor(key):
            cuts |= plane_cuts(checkpoint, key, rules, axis, dimensions[axis], ranks)
    return cuts


def plane_cuts(
    checkpoint: Checkpoint, key: str, rules: Mapping[str, Rule], axis: int, size: int, ranks: Ranges
) -> dict[str, list[Cut]]:
    """Those that follow from cutting a weight whose whole axis has this size."""
    weight, cuts = checkpoint.tensors.get(key), {}
    if not isinstance(weight, Quantized) or all(plane in rules for plane in weight.planes(key)):
        return {}
    for plane, extent in weight.block_extents(key, axis).items():
        counts = weight.planes(key)[plane].dimensions
        whole = *counts[:axis], -(-size // extent), *counts[axis + 1 :]
        held = _block_ranges(ranks, size, extent, plane)
        cuts[plane] = [cut_along(axis, whole, ranges) for ranges in held]
    return cuts


def _ranges(
    origin: Origin, tensors: Mapping[str, Tensor], rules: Mapping[str, Rule], ways: int
) -> dict[str, Ranges]:
    """What each rank holds of each tensor's axis."""
    cuts = {}
    for key, rule in rules.items():
        dimensions = tensors[key].dimensions
        with naming_tensor(key):
            size = dimensions[axis_of(rule, dimensions)]
            heads = attention.find_heads(origin.nearest_config, key, dimensions, rule)
            granules = attention.granules(heads, ways) if origin.is_folder else [None] * len(heads)
            cuts[key] = heads, ranges_of(rule, size, ways, granules)
    try:
        attention.check_heads(cuts)
    except InvalidValueError as error:
        if origin.is_folder:
            raise
        # The config beside a lone file need not be its own, so it decides nothing.
        warn(
            f"by the {CONFIG} beside {origin.location.name}, {str(error).partition('; ')[0]}; "
            f"split the folder instead to keep heads whole"
        )
    return {key: ranks for key, (_, ranks) in cuts.items()}


def cut_along(axis: int, dimensions: tuple[int, ...], ranges: Sequence[range]) -> Cut:
    """The ranges end to end."""

    def placed(number: int, others: tuple[int, ...]) -> tuple[int, ...]:
        return *others[:axis], number, *others[axis + 1 :]

    zeros, offsets = (0,) * len(dimensions), itertools.accumulate(map(len, ranges), initial=0)
    pieces = (
        Piece(Box(placed(held.start, zeros), placed(len(held), dimensions)), placed(offset, zeros))
        for held, offset in zip(ranges, offsets, strict=False)
    )
    return Cut(dimensions, tuple(pieces))


def _block_ranges(ranks: Ranges, size: int, extent: int, scales: str) -> Ranges:
    """The scales that belong to each rank's part of a weight, whose blocks must stay whole."""
    for held in itertools.chain(*ranks):
        for edge in held.start, held.stop:
            if edge % extent and edge != size:
                raise InvalidValueError(
                    f"a cut at {edge} falls inside a quantisation block of {extent}, which shares "
                    f"one of the scales in {brief(scales)}; segments and the granule must "
                    f"be multiples of it, as in granule={extent}"
                )
    return [[range(r.start // extent, -(-r.stop // extent)) for r in held] for held in ranks]
