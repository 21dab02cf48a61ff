"""What the tests share: random arrays, independent references and guarded memory."""

import ctypes
import mmap
import os
import subprocess
import sys
import textwrap

import numpy as np

import xlarray as xl

TYPES = [row for row in xl.PrimitiveType if row.is_array]
REAL = [row for row in TYPES if not row.is_complex]
FLOATS = [row for row in TYPES if row.is_floating]
WIDTHS = ["u8", "bf16", "f32", "f64", "c128"]


def dtype_of(name):
    return xl.PrimitiveType(name).dtype


def random_array(rng, name, dimensions):
    """Any valid bits, NaN payloads included."""
    row = xl.PrimitiveType(name)
    size = int(np.prod(dimensions, dtype=int)) * row.dtype.itemsize
    return (
        rng.integers(0, 1 << min(row.bits, 8), size, np.uint8).view(row.dtype).reshape(dimensions)
    )


def random_dimensions(rng, most_elements=20_000, most_rank=5):
    sizes = []
    for _ in range(rng.integers(0, most_rank + 1)):
        size = rng.choice([1, 2, 3, 4, 8, 16, 64, rng.integers(1, 20), rng.integers(1, 400)])
        sizes.append(int(min(size, most_elements)))
        most_elements //= sizes[-1]
    return tuple(rng.permutation(sizes).astype(int).tolist())


def permutation(rng, rank):
    return tuple(rng.permutation(rank).tolist())


def random_layout(rng, rank):
    """Up to three tiles of any rank, which may pad each other and combine dimensions."""
    tiles = []
    for _ in range(rng.integers(0, 4)):
        tile = rng.choice([1, 2, 2, 3, 4, 5, 8], rng.integers(1, 4)).tolist()
        combined = [rng.random() < 0.15 for _ in tile[:-1]] + [False]
        tiles.append([xl.Layout.COMBINED if c else t for c, t in zip(combined, tile, strict=True)])
    alignment = int(rng.choice([1, 1, 1, 7]))
    return xl.Layout(
        permutation(rng, rank), tiles=tiles, tail_padding_alignment_in_elements=alignment
    )


def stored_elements(x, layout):
    """The flat stored array, by the pads, reshapes and transpositions that define a layout."""
    x = x.transpose(layout.minor_to_major[::-1])
    for tile in layout.tiles:
        x = x.reshape((1,) * (len(tile) - x.ndim) + x.shape)
        lead = x.ndim - len(tile)
        shape, tile = list(x.shape), list(tile)
        while xl.Layout.COMBINED in tile:
            at = tile.index(xl.Layout.COMBINED)
            shape[lead + at : lead + at + 2] = [shape[lead + at] * shape[lead + at + 1]]
            del tile[at]
        tiled = list(zip(shape[lead:], tile, strict=True))
        x = _padded(x.reshape(shape), [0] * lead + [-n % t for n, t in tiled])
        x = x.reshape(*shape[:lead], *[size for n, t in tiled for size in (-(-n // t), t)])
        x = x.transpose(*range(lead), *range(lead, x.ndim, 2), *range(lead + 1, x.ndim, 2))
    return _padded(x.reshape(-1), [-x.size % layout.tail_padding_alignment_in_elements])


def stored_bytes(x, layout):
    """The same, as bytes: each element takes `E(n)` bits, the first from the low end."""
    elements = np.frombuffer(stored_elements(x, layout).tobytes(), np.uint8).reshape(-1, x.itemsize)
    bits = np.unpackbits(
        elements, axis=1, count=layout.element_size_in_bits or None, bitorder="little"
    )
    return np.packbits(bits, bitorder="little").tobytes()


def _padded(x, extra):
    result = np.zeros(np.add(x.shape, extra), f"V{x.itemsize}").view(x.dtype)
    result[tuple(map(slice, x.shape))] = x
    return result


def assert_same(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    wrong = np.frombuffer(actual.tobytes(), np.uint8) != np.frombuffer(expected.tobytes(), np.uint8)
    assert not wrong.any(), f"{wrong.sum()} bytes differ, from byte {wrong.argmax()} on"


def guarded(size, at_end):
    """Bytes that touch an inaccessible page on one side: reading past them ends the process."""
    page = mmap.PAGESIZE
    inside = -(-size // page) * page
    memory = np.frombuffer(mmap.mmap(-1, inside + 2 * page), np.uint8)
    for offset in 0, page + inside:
        assert (
            ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + offset), page, 0) == 0
        )
    start = page + (inside - size) * at_end
    return memory[start : start + size]


def start_python(code, **environment):
    command = [sys.executable, "-c", "import numpy as np, xlarray as xl\n" + textwrap.dedent(code)]
    variables = os.environ | {name: str(value) for name, value in environment.items()}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, env=variables, text=True, **pipes)


def output_of(process):
    try:
        output, errors = process.communicate(timeout=300)
    finally:
        process.kill()
    assert process.returncode == 0, errors
    assert "Traceback" not in errors, errors
    return output.strip()


def run_python(code, **environment):
    return output_of(start_python(code, **environment))


def mutations(rng, original, alphabet, count=1500):
    """Copies of some bytes, each with up to three bytes changed, added or removed."""
    for _ in range(count):
        data = bytearray(original)
        for _ in range(rng.integers(1, 4)):
            at, removed, added = rng.integers([len(data), 2, 2])
            data[at : at + removed] = [alphabet[rng.integers(len(alphabet))]] * added
        yield bytes(data)


def survives_mutations(rng, source, file, count=1500):
    """Read a checkpoint, one of whose files is damaged in many ways, in a process with 2 GB.

    Each time it must give tensors or refuse with an `xl.Error`, and some of each must happen.
    """
    code = f"""
        import pathlib, resource, sys, warnings
        sys.path.insert(0, {os.path.dirname(__file__)!r})
        from support import mutations
        from xlarray import checkpoint

        warnings.simplefilter("ignore")
        file, rng, refused = pathlib.Path({file!r}), np.random.default_rng({rng.integers(2**32)}), 0
        original = file.read_bytes()
        checkpoint.inspect({source!r}, hashes=True)
        resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
        alphabet = bytes(range(256)) + original[:256] + bytes([0, 1, 2, 127, 128, 255]) * 20
        for number, data in enumerate(mutations(rng, original, alphabet, {count})):
            if number % 2:  # most formats refuse any change of length at once
                data = bytearray(original)
                data[rng.integers(len(data))] = alphabet[rng.integers(len(alphabet))]
            file.unlink()
            file.write_bytes(data)
            try:
                tensors = checkpoint.inspect({source!r}).tensors
                if sum(tensor.byte_size for tensor in tensors) < 1 << 24:
                    dict(xl.load({source!r}))
            except xl.Error as error:
                assert not isinstance(error, MemoryError), error
                refused += 1
        print(refused)
    """
    assert 0 < int(run_python(code)) < count


def after(setup, command):
    """Return a command that first runs a line of Python in its own process.

    `preexec_fn` would fork the tests' process, which JAX warns of once an earlier test started it.
    """
    code = f"import os, resource, sys; {setup}; os.execv(sys.argv[1], sys.argv[1:])"
    return [sys.executable, "-c", code, *command]
