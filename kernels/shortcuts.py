"""The kernel that repeats a small call without Python; see `xlarray.literal.shortcuts`.

It is itself a built-in function, `call(function, source, target, index, *constants)`, which does
what `function(source, target, index, *constants)` does. It describes the arguments in a *key*. If a
table has a `Shortcut` for that key, it runs its copy. Otherwise it calls the function, so that
every check and every error stays in Python.

A key holds all that the function's checks and plan depend on, and no address of data:

- of an ndarray, its dtype, dimensions and strides, and whether it is writable;
- of a Literal, its form, and whether it is writable;
- of the index, each slice's length and step. Where they start becomes an offset;
- of a constant, its identity, or the values of a tuple or list of integers.

It runs no Python code while it makes the key, so its arguments cannot change meanwhile. Objects are
addresses here, and a failed call gives 0.
"""

from collections.abc import Callable

from xlarray.kernels.compiler import kernel, primitive, subroutine
from xlarray.kernels.primitives.memory import call, read, to_boundary, write
from xlarray.kernels.primitives.records import WORD, Record
from xlarray.kernels.primitives.vectors import INT64, Builder, Value, call_intrinsic
from xlarray.kernels.program import LINE

_MOST_AXES = 8
_MOST_CONSTANTS = 8
# Two arrays, an index, and constants that are all lists.
KEY_WORDS = (3 + _MOST_CONSTANTS) * (4 + 2 * _MOST_AXES)

_HEADER = object.__basicsize__  # of every object. Its last word is the object's type
_WRITEABLE = 0x400  # among an ndarray's flags
_C_INT = 0xFFFFFFFF


def _python(name: str) -> Callable[..., int]:
    """Declare one of `loader.PYTHON_FUNCTIONS`."""
    return primitive(lambda builder, *values: call_intrinsic(builder, name, INT64, *values))


_adjust_slice, _unpack_slice = _python("PySlice_AdjustIndices"), _python("PySlice_Unpack")
_allocate, _call_function = _python("PyType_GenericAlloc"), _python("PyObject_Vectorcall")
_as_address, _new_address = _python("PyLong_AsVoidPtr"), _python("PyLong_FromVoidPtr")
_as_number, _clear_error = _python("PyNumber_AsSsize_t"), _python("PyErr_Clear")
_new_block, _block_start = _python("PyByteArray_FromStringAndSize"), _python("PyByteArray_AsString")
_new_bytes, _look_up = _python("PyBytes_FromStringAndSize"), _python("PyDict_GetItem")
_item, _length = _python("PySequence_GetItem"), _python("PySequence_Size")
_retain, _release = _python("Py_IncRef"), _python("Py_DecRef")


class Types(Record):
    ndarray: int
    integer: int
    numpy_integer: int
    tuple: int
    list: int
    slice: int
    literal: int
    stored: int


class Slots(Record):
    """Each field says which word of an object holds that attribute."""

    stored: int  # of a Literal
    form: int  # of a Stored
    buffer: int
    members: int
    axes: int  # of a Form
    address: int  # of a Buffer
    owner: int
    size: int
    writable: int
    skipped: int


class Context(Record):
    table: int  # a dict from key to Shortcut. Without one, the call gives its key or None
    key: int  # room to build a key
    types: Types
    slots: Slots
    none: int
    ellipsis: int
    no_members: int
    driver: int
    scratch: int


class Operand(Record):
    """An operand has byte offsets from an array's address: the program's start, and the bounds of
    its memory.
    """

    start: int
    low: int
    high: int


class Shortcut(Record):
    # A brief copy is a program. A longer one is a Python function, which may release the GIL. With
    # neither, the result shares the source's memory.
    program: int
    function: int  # it takes both addresses and both arrays, and gives the target or a new Buffer
    source: Operand
    target: Operand
    # The objects of a new result. Without a form, it writes to the target.
    form: int
    buffer_type: int
    size: int
    writable: int


class _Ndarray(Record):
    """NumPy's binary interface fixes what follows the header. `rank` and `flags` are C ints."""

    data: int
    rank: int
    dimensions: int
    strides: int
    base: int
    dtype: int
    flags: int


@subroutine
def _type_of(value: int) -> int:
    return read(value + _HEADER, -1)


@subroutine
def _put(end: int, first: int, second: int) -> int:
    """Add two words to the key. Each function that adds some gives its new end, or 0 to give up."""
    if not end:
        return 0
    write(end, 0, first)
    write(end, 1, second)
    return end + 2 * WORD


@subroutine
def _put_array(context: Context, end: int, value: int) -> tuple[int, int]:
    """Add an array to the key. Return the key's new end, and the array's address."""
    kind, slots = _type_of(value), context.slots
    if kind == context.types.ndarray:
        array = _Ndarray(value + _HEADER)
        rank = array.rank & _C_INT
        if rank > _MOST_AXES:
            return 0, 0
        end = _put(_put(end, kind, rank), array.dtype, array.flags & _WRITEABLE)
        for axis in range(rank):
            end = _put(end, read(array.dimensions, axis), read(array.strides, axis))
        return end, array.data
    if kind == context.types.literal and read(value, slots.stored):
        stored = read(value, slots.stored)
        buffer = read(stored, slots.buffer)
        end = _put(end, read(stored, slots.form), read(buffer, slots.writable))
        return end, _as_address(read(buffer, slots.address))
    return (_put(end, value, 0) if value == context.none else 0), 0


@subroutine
def _is_integer(context: Context, value: int) -> int:
    kind = _type_of(value)
    return kind == context.types.integer or kind == context.types.numpy_integer


@subroutine
def _put_entry(context: Context, end: int, entry: int, size: int) -> tuple[int, int]:
    """Add an integer or a slice to the key. Return the key's new end, and the first index."""
    if _is_integer(context, entry):
        index = _as_number(entry, 0)
        if not -size <= index < size:
            return 0, 0
        return _put(end, 1, 0), index + size if index < 0 else index
    if _type_of(entry) != context.types.slice:
        return 0, 0
    for field in range(3):
        bound = read(entry + _HEADER, field)
        if bound != context.none and not _is_integer(context, bound):
            return 0, 0
    start, stop, step = end, end + WORD, end + 2 * WORD  # the key has room for them
    if _unpack_slice(entry, start, stop, step) & _C_INT:
        _clear_error()
        return 0, 0
    length = _adjust_slice(size, start, stop, read(step, 0))
    first = read(start, 0)
    return _put(end, length, read(step, 0)), first


@subroutine
def _put_index(context: Context, end: int, source: int, index: int) -> tuple[int, int]:
    """Add an index to the key.

    Return the key's new end, and the first selected element's offset.
    """
    slots, is_tuple = context.slots, _type_of(index) == context.types.tuple
    count = _length(index) if is_tuple else 1
    if not count:
        return _put(end, 0, 0), 0
    if count > _MOST_AXES or _type_of(source) != context.types.literal:
        return 0, 0
    axes = read(read(read(source, slots.stored), slots.form), slots.axes)
    if axes == context.none:
        return 0, 0
    axes = _as_address(axes)  # the rank, and then each axis's size and stride
    end, rank, axis, offset = _put(end, count, 0), read(axes, 0), 0, 0
    for position in range(count):
        entry = index
        if is_tuple:
            entry = _item(index, position)
            _release(entry)  # the tuple keeps it
        if entry == context.ellipsis:
            end, axis = _put(end, -1, 0), rank - (count - 1 - position)
        elif end and 0 <= axis < rank:
            end, first = _put_entry(context, end, entry, read(axes, 2 * axis + 1))
            offset, axis = offset + first * read(axes, 2 * axis + 2), axis + 1
        else:
            return 0, 0
    return end, offset


@subroutine
def _put_constant(context: Context, end: int, value: int) -> int:
    kind = _type_of(value)
    if kind != context.types.tuple and kind != context.types.list:
        return _put(end, value, 0)
    count = _length(value)
    if count > _MOST_AXES:
        return 0
    end = _put(end, count, 1)
    for position in range(count):
        item = _item(value, position)
        end = _put(end, _as_number(item, 0), 0) if _is_integer(context, item) else 0
        _release(item)
    return end


@primitive
def _four_words(builder: Builder, *values: Value) -> Value:
    """Store the values in an array on the stack, and return its address."""
    with builder.goto_entry_block():
        words = builder.alloca(INT64, len(values))
    for index, value in enumerate(values):
        builder.store(value, builder.gep(words, [INT64(index)]))
    return builder.ptrtoint(words, INT64)


@subroutine
def _run_function(
    shortcut: Shortcut, origin: int, destination: int, source: int, target: int
) -> int:
    first, second, result = _new_address(origin), _new_address(destination), 0
    if first and second:
        result = _call_function(shortcut.function, _four_words(first, second, source, target), 4, 0)
    _release(first)
    _release(second)
    return result


@subroutine
def _holding(kind: int, slot: int, member: int) -> int:
    """Allocate an object with one member, and steal the reference to that member."""
    made = _allocate(kind, 0) if member else 0
    if made:
        write(made, slot, member)
    else:
        _release(member)
    return made


@subroutine
def _share(holder: int, slot: int, member: int) -> None:
    if holder:
        _retain(member)
        write(holder, slot, member)


@subroutine
def _new_buffer(context: Context, shortcut: Shortcut, source: int, origin: int) -> int:
    """Make a Buffer for the result of a brief copy, or else for the source's own memory."""
    slots, owner, address, skipped = context.slots, source, origin, 0
    if shortcut.program:
        owner = _new_block(0, shortcut.target.high + LINE)
        if not owner:
            return 0
        skipped = to_boundary(_block_start(owner), LINE)
        address = _block_start(owner) + skipped
        call(context.driver, shortcut.program, origin, address, context.scratch, 0, 0)
    buffer = _holding(shortcut.buffer_type, slots.address, _new_address(address))
    _share(buffer, slots.owner, owner)
    _share(buffer, slots.size, shortcut.size)
    _share(buffer, slots.writable, shortcut.writable)
    if shortcut.program:
        _release(owner)
        if buffer:
            write(buffer, slots.skipped, _new_address(skipped))  # a small int, which cannot fail
    return buffer


@subroutine
def _take(
    context: Context, shortcut: Shortcut, origin: int, destination: int, source: int, target: int
) -> int:
    """Run a shortcut, and return the new Literal or the target."""
    slots, made = context.slots, target
    if shortcut.function:
        made = _run_function(shortcut, origin, destination, source, target)
    elif shortcut.form:
        made = _new_buffer(context, shortcut, source, origin)
    else:
        call(context.driver, shortcut.program, origin, destination, context.scratch, 0, 0)
        _retain(target)
    if not shortcut.form:
        return made
    stored = _holding(context.types.stored, slots.buffer, made)
    _share(stored, slots.form, shortcut.form)
    _share(stored, slots.members, context.no_members)
    return _holding(context.types.literal, slots.stored, stored)


@kernel
def caller() -> Callable[..., int]:
    def repeat(own: int, arguments: int, count: int) -> int:
        context = Context(_as_address(own))
        source, target = read(arguments, 1), read(arguments, 2)
        end = _put(context.key, read(arguments, 0), count) if count <= 4 + _MOST_CONSTANTS else 0
        end, origin = _put_array(context, end, source)
        end, destination = _put_array(context, end, target)
        offset = 0
        if end:
            end, offset = _put_index(context, end, source, read(arguments, 3))
        for position in range(4, count):
            end = _put_constant(context, end, read(arguments, position))

        found = 0
        if end:
            key = _new_bytes(context.key, end - context.key)
            if not (key and context.table):
                return key
            found = _look_up(context.table, key)
            _release(key)
        elif not context.table:
            _retain(context.none)
            return context.none

        if found:
            shortcut = Shortcut(_as_address(found))
            reads, writes = shortcut.source, shortcut.target
            low, high = destination + writes.low, destination + writes.high
            if shortcut.form or high <= origin + reads.low or origin + reads.high <= low:
                _retain(found)  # from here on any code may run, and empty the table
                origin, destination = origin + offset + reads.start, destination + writes.start
                result = _take(context, shortcut, origin, destination, source, target)
                _release(found)
                return result
        return _call_function(read(arguments, 0), arguments + WORD, count - 1, 0)

    return repeat
