"""Check the results that are stored over parameters or operands, as XLA's verifier does."""

from collections.abc import Iterator, Sequence

from xlarray.errors import Error, InvalidValueError
from xlarray.hlo.attributes.readers import Alias
from xlarray.hlo.ir import Instruction, Module, Path
from xlarray.shape.algebra.comparisons import compatible
from xlarray.shape.shape import Shape


def check_operand_aliases(op: Instruction) -> None:
    aliases, operands = op.aliases, [operand.shape for operand in op.operands]
    try:
        for alias, given, stored in _ends(aliases, "operand", operands, op.shape):
            if not compatible(given, stored):
                raise _mismatch("shape", alias, "operand", given, stored)
    except Error as error:
        raise op._error(f"in output_to_operand_aliasing, {error}") from None


def check_donations(module: Module, *, layouts: bool = False) -> None:
    """Check the header's aliases and donors. Without `layouts`, sizes may differ by padding."""
    aliases, entry = module.aliases, module.entry_layout
    donated: set[tuple[int, Path]] = set()

    def donate(number: int, path: Path) -> None:
        name = _name(f"parameter {number}", path)
        _check_array(name, _input("parameter", entry.parameters, number, path))
        if (number, path) in donated:
            raise InvalidValueError(f"{name} is donated twice")
        donated.add((number, path))

    key = "input_output_alias"
    try:
        for alias, given, stored in _ends(aliases, "parameter", entry.parameters, entry.result):
            donate(alias.number, alias.path)
            _check_array(_name("the result", alias.result_path), stored)
            bare = given.without_layout(), stored.without_layout()
            if _sizes_differ(given, stored) and (layouts or _sizes_differ(*bare)):
                raise _mismatch("size in bytes", alias, "parameter", given, stored)
        key = "buffer_donor"
        for donor in dict.fromkeys(module._donors):
            donate(*donor)
    except Error as error:
        raise InvalidValueError(f"in {key}, {error}") from None


def _ends(
    aliases: Sequence[Alias], kind: str, inputs: Sequence[Shape], result: Shape
) -> Iterator[tuple[Alias, Shape, Shape]]:
    """Yield each alias with the shapes of its input and its result."""
    seen: set[Path] = set()
    for alias in aliases:
        if alias.result_path in seen:
            raise InvalidValueError(f"{_name('the result', alias.result_path)} has two aliases")
        seen.add(alias.result_path)
        given = _input(kind, inputs, alias.number, alias.path)
        yield alias, given, _member("the result", result, alias.result_path)


def _input(kind: str, inputs: Sequence[Shape], number: int, path: Path) -> Shape:
    if number >= len(inputs):
        raise InvalidValueError(f"there is no {kind} {number}; the {kind} count is {len(inputs)}")
    return _member(f"{kind} {number}", inputs[number], path)


def _member(name: str, whole: Shape, path: Path) -> Shape:
    shape = whole
    for index in path:
        if not 0 <= index < len(shape.elements):
            raise InvalidValueError(f"there is no {_name(name, path)}, which is {whole}")
        shape = shape.elements[index]
    return shape


def _name(whole: str, path: Path) -> str:
    return f"member {{{','.join(map(str, path))}}} of {whole}" if path else whole


def _check_array(name: str, shape: Shape) -> None:
    if not shape.is_array:
        raise InvalidValueError(f"{name} must be an array; got {shape}")


def _sizes_differ(one: Shape, other: Shape) -> bool:
    has_sizes = Shape.UNBOUNDED not in one.dimensions + other.dimensions
    return has_sizes and one.byte_size != other.byte_size


def _mismatch(what: str, alias: Alias, kind: str, given: Shape, stored: Shape) -> Error:
    result, source = _name("the result", alias.result_path), f"{kind} {alias.number}"
    return InvalidValueError(
        f"{result} and {_name(source, alias.path)} must have one {what}; got {stored} and {given}"
    )
