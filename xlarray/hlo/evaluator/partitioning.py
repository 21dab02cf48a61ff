"""Cut whole arrays into the shards that a partitioned module takes, and join those it gives.

Where the module does not say, the whole array has a first axis that counts the devices, as it does
for `jax.pmap`.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from xlarray.errors import Error, InvalidValueError
from xlarray.hlo import attributes
from xlarray.hlo.devices import device_counts, has_passed_partitioner
from xlarray.hlo.evaluator.machine.arrays import Array, assign, empty, part_of, reshaped, type_of
from xlarray.hlo.evaluator.machine.teams import merged, on_device
from xlarray.hlo.evaluator.machine.values import Value, accept, grouped, leaves
from xlarray.hlo.evaluator.support import Needs
from xlarray.hlo.ir import Instruction, Module
from xlarray.shape.algebra.trees import subshapes
from xlarray.shape.boxes import Box
from xlarray.shape.shape import Shape
from xlarray.shape.sharding.hlo_sharding import HloSharding, device_tiles, tile_boxes

REPLICATED = HloSharding.parse("{replicated}")
UNKNOWN_SHARDINGS = (
    "the module does not say how some of its arrays are sharded, so those have a first axis for "
    "the devices. XLA's text drops shardings that its protos keep: dump with "
    "--xla_dump_hlo_as_proto, or give JAX's Compiled to hlo.parse"
)


class Split(NamedTuple):
    """A split describes one array of a parameter or of the result."""

    shard: Shape
    whole: Shape
    sharding: HloSharding
    boxes: tuple[Box, ...]
    """Each device's box of the whole array."""
    is_stacked: bool
    """Whether the sharding is unknown, so that `whole` has a first axis for the devices."""

    def cut(self, whole: Array) -> Value:
        parts = {
            box: reshaped(part_of(whole, box.slices), self.shard.dimensions)
            for box in {*self.boxes}
        }
        return merged({device: parts[box] for device, box in enumerate(self.boxes)})

    def join(self, value: Value) -> Array:
        """Assemble the whole array. If several devices hold a box, the first one supplies it."""
        holders = {box: device for device, box in reversed(list(enumerate(self.boxes)))}
        whole = empty(type_of(on_device(value, 0)), self.whole.dimensions)
        for box, device in holders.items():
            assign(part_of(whole, box.slices), on_device(value, device))
        return whole


def is_partitioned(module: Module, needs: Needs) -> bool:
    """Tell whether a module's arrays are those of one device among several.

    This is not the negation of `awaits_partitioning`, which asks whether collectives are still to
    come. For example, both are false for a module that runs on one device.
    """
    if device_counts(module).total == 1 or needs.has_shard_maps:
        return False
    if needs.other_devices or has_passed_partitioner(module):
        return True
    return not any("sharding" in op.attributes for op in module.instructions())


def shardings_of(op: Instruction) -> list[HloSharding | None]:
    """Return the sharding of each of an instruction's arrays, or None where it has none."""
    shapes = [shape for _, shape in subshapes(op.shape, leaves_only=True) if not shape.is_tuple]
    found: Sequence[HloSharding | None] = [None] * len(shapes)
    if "sharding" in op.attributes:
        sharding = op._get(attributes.SHARDING)
        found = sharding.elements if sharding.is_tuple else [sharding] * len(shapes)
        if shapes and len(found) != len(shapes):
            raise op._error(f"its sharding is for {len(found)} arrays, not {len(shapes)}")
    elif op.opcode == "tuple":
        return [sharding for operand in op.operands for sharding in shardings_of(operand)]
    return [each for each, shape in zip(found, shapes, strict=False) if shape.is_array]


class Partitioning:
    def __init__(self, module: Module, earlier: Module | None = None) -> None:
        """`earlier` is the module before optimizations, whose parameters may have shardings."""
        self.module, self.counts = module, device_counts(module)
        parameters = module.entry.parameters
        is_same = earlier and len(earlier.entry.parameters) == len(parameters)
        originals = earlier.entry.parameters if earlier and is_same else parameters
        self.parameters = [
            list(self._splits(op, shardings_of(op if "sharding" in op.attributes else original)))
            for op, original in zip(parameters, originals, strict=True)
        ]
        self.result = list(self._splits(module.entry.root, shardings_of(module.entry.root)))

    def _splits(self, op: Instruction, shardings: list[HloSharding | None]) -> Iterator[Split]:
        count = self.counts.total
        shapes = [shape for _, shape in subshapes(op.shape, leaves_only=True) if shape.is_array]
        for shard, sharding in zip(shapes, shardings, strict=False):
            if self.counts.replicas > 1:
                sharding = None
            elif count == 1:
                sharding = REPLICATED
            try:
                tiles = device_tiles(sharding, count, shard.rank) if sharding else None
            except Error as error:
                raise op._error(str(error)) from None
            if tiles and sharding:
                sizes = tuple(size * n for size, n in zip(shard.dimensions, tiles[0], strict=True))
            else:
                sizes = (count, *shard.dimensions)
                grid = ",".join(map(str, [count, *[1] * shard.rank]))
                sharding = HloSharding.parse(f"{{devices=[{grid}]<=[{count}]}}")
            boxes = tile_boxes(sharding, count, sizes)
            assert boxes is not None
            yield Split(shard, Shape(shard.element_type, sizes), sharding, boxes, not tiles)

    def whole_parameters(self) -> list[Shape]:
        pairs = zip(self.module.entry.parameters, self.parameters, strict=True)
        return [_whole_shape(op.shape, iter(splits)) for op, splits in pairs]

    def whole_result(self) -> Shape:
        return _whole_shape(self.module.entry.root.shape, iter(self.result))

    def accept(self, number: int, given: Any) -> Value:
        """Accept an argument: a list with one array for each device, or else the whole array."""
        op, splits = self.module.entry.parameters[number], self.parameters[number]
        what, count = f"the argument for parameter {number} (%{op.name})", self.counts.total
        if isinstance(given, list):
            return accept_shards(given, op.shape, what, count)
        try:
            whole = accept(given, _whole_shape(op.shape, iter(splits)), f"{what}, as a whole,")
        except InvalidValueError as error:
            if self.counts.replicas > 1 or not any(split.is_stacked for split in splits):
                raise
            raise InvalidValueError(f"{error}; {UNKNOWN_SHARDINGS}") from None
        return grouped(map(Split.cut, splits, leaves(whole)), op.shape)

    def joined(self, result: Value) -> Value:
        return grouped(map(Split.join, self.result, leaves(result)), self.module.entry.root.shape)


def accept_shards(given: list[Any], shape: Shape, what: str, count: int) -> Value:
    if len(given) != count:
        raise InvalidValueError(
            f"{what} must have an array for each of {count} devices; got a list of {len(given)}"
        )
    accepted: dict[int, Value] = {}
    for device, shard in enumerate(given):
        if id(shard) not in accepted:
            accepted[id(shard)] = accept(shard, shape, f"on device {device}, {what}")
    return merged({device: accepted[id(shard)] for device, shard in enumerate(given)})


def _whole_shape(shape: Shape, splits: Iterator[Split]) -> Shape:
    if shape.is_tuple:
        return Shape.from_elements([_whole_shape(member, splits) for member in shape.elements])
    return next(splits).whole if shape.is_array else shape
