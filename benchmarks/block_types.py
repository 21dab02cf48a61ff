"""GGUF's block types beside ggml, and whole files beside llama-quantize, all on every core.

`python -m benchmarks.block_types` prints the tables. LLAMA_CPP names the prefix in which llama.cpp
is installed. Without it the ratios are NaN.
"""

import ctypes
import functools
import math
import os
import subprocess
import tempfile
from pathlib import Path

import gguf
import numpy as np
from tabulate import tabulate

import xlarray as xl

from . import measure
from .cases import GRID_TYPES
from .labels import label, over_peer
from .processes import COMMAND, run_measured

PREFIX = os.environ.get("LLAMA_CPP")
DIRECT = "q4_0", "q4_1", "q5_0", "q5_1", "q8_0", "mxfp4"
TYPES = *DIRECT, "q2_k", "q3_k", "q4_k", "q5_k", "q6_k", "iq4_nl", "iq4_xs", *GRID_TYPES
NEEDY = "iq1_s", "iq2_xxs", "iq2_xs"  # of importance
MIXES = "q8_0", "q6_k", "q4_k_m", "q2_k"
LADDER = "iq2_xxs,iq2_m,q2_k,iq3_xxs,iq3_m,q3_k_m,iq4_xs,q4_k_s,q4_k_m,q5_k_m,q6_k,q8_0"
COLUMNS = 4096


def matrix(rows, columns=COLUMNS, dtype=np.float32):
    noise = np.random.default_rng(0).standard_t(5, 1_000_003) * 0.02
    return np.resize(noise.astype(dtype), (rows, columns))


def ggml_encoder(x, name, importance):
    quantize = ctypes.CDLL(f"{PREFIX}/lib/libggml-base.so").ggml_quantize_chunk
    address, count = ctypes.c_void_p, ctypes.c_int64
    quantize.argtypes = ctypes.c_int, address, address, count, count, count, address
    kind = gguf.GGMLQuantizationType[name.upper()]

    def encode(rows, blocks):
        given = None if importance is None else importance.ctypes.data
        quantize(kind, rows.ctypes.data, blocks.ctypes.data, 0, *rows.shape, given)

    blocks = np.zeros(gguf.quant_shape_to_byte_shape(x.shape, kind), np.uint8)
    parts = (np.array_split(whole, measure.THREADS) for whole in (x, blocks))
    return measure.side_by_side(
        [functools.partial(encode, *pair) for pair in zip(*parts, strict=True)]
    )


def race_encoding(name, is_weighted):
    """Our nanoseconds a weight, and ggml's time over ours."""
    x = matrix(8192 if name in DIRECT and not is_weighted else 256 if name in GRID_TYPES else 1024)
    importance = np.random.default_rng(1).gamma(1, 1, COLUMNS).astype("f") if is_weighted else None
    calls = {"ours": lambda: xl.encode(x, name, importance=importance)}
    if PREFIX:
        calls["ggml"] = ggml_encoder(x, name, importance)
    seconds = measure.best_seconds(calls, rounds=3)
    return seconds["ours"] / x.size * 1e9, seconds.get("ggml", math.nan) / seconds["ours"]


def race_decoding(name):
    """Our speed to bf16, as a share of memcpy's."""
    blocks = np.tile(xl.encode(matrix(64), name, importance=np.ones(COLUMNS)), (200, 1))
    moved = blocks.nbytes + len(blocks) * COLUMNS * 2
    calls = {
        "ours": lambda: xl.decode(blocks, name, element_type="bf16"),
        "memcpy": measure.memcpy(moved),
    }
    seconds = measure.best_seconds(calls)
    return seconds["memcpy"] / seconds["ours"]


def make_model(path, layers=8, width=2048, inner=8192):
    """Half a billion weights in f16."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(layers)
    writer.add_context_length(128)
    writer.add_embedding_length(width)
    writer.add_head_count(32)
    writer.add_head_count_kv(8)
    writer.add_layer_norm_rms_eps(1e-5)
    rows = {"attn_q": width, "attn_k": width // 4, "attn_v": width // 4, "attn_output": width}
    shapes = {
        name: (count, width)
        for name, count in (rows | {"ffn_gate": inner, "ffn_up": inner}).items()
    }
    for name, shape in (shapes | {"ffn_down": (width, inner)}).items():
        values = matrix(*shape, np.float16)
        for layer in range(layers):
            writer.add_tensor(f"blk.{layer}.{name}.weight", values)
    finish(writer)


def make_importance(path, model):
    writer, rng = gguf.GGUFWriter(path, ""), np.random.default_rng(1)
    writer.add_array("imatrix.datasets", ["noise"])
    writer.add_uint32("imatrix.chunk_count", 1)
    writer.add_uint32("imatrix.chunk_size", 512)
    for tensor in gguf.GGUFReader(model).tensors:
        sums = rng.gamma(1, 1, (1, tensor.data.shape[-1])).astype("f")
        writer.add_tensor(f"{tensor.name}.in_sum2", sums)
        writer.add_tensor(f"{tensor.name}.counts", np.ones((1, 1), "f"))
    finish(writer)


def finish(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def race_ladder(folder):
    """Print one command's time for twelve mixes, and how long a size budget takes to choose."""
    make_model(source := folder / "small.gguf", layers=2)
    make_importance(importance := folder / "importance.gguf", source)
    given, quiet = ["--imatrix", importance], {"stdout": subprocess.DEVNULL}
    convert = [*COMMAND, "convert", source, folder / "{}.gguf", *given, "--overwrite"]
    ours = min(run_measured([*convert, "--quantize", LADDER]) for _ in range(2))
    print(f"\n12 mixes: {ours.seconds:.1f} s, {ours.peak_bytes / 1e6:.0f} MB")
    if PREFIX:
        quantize = [f"{PREFIX}/bin/llama-quantize", *given, source, folder / "theirs.gguf"]
        commands = ([*quantize, mix, str(measure.THREADS)] for mix in LADDER.split(","))
        seconds = sum(run_measured(c, **quiet, stderr=subprocess.DEVNULL).seconds for c in commands)
        print(f"  {seconds / ours.seconds:.1f} times as fast as 12 runs of llama-quantize")
    for mix in "iq2_m", "q4_k_m", "q6_k":
        budget = [*convert, "--target-size", str((folder / f"{mix}.gguf").stat().st_size)]
        planned, chosen, written = (
            min(run_measured(command, **quiet) for _ in range(2)).seconds
            for command in (
                [*convert, "--quantize", mix, "--dry-run"],
                [*budget, "--dry-run"],
                budget,
            )
        )
        print(
            f"{mix}'s size: {chosen - planned:.2f} s to choose, {written - chosen:.2f} s to write"
        )


def race_file(source, mix):
    """Our run and llama-quantize's, or None: the better of two."""

    def best(command):
        runs = []
        for _ in range(2):
            runs.append(run_measured(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL))
            target.unlink()
        return min(runs)

    target = source.with_name("out.gguf")
    theirs = [f"{PREFIX}/bin/llama-quantize", source, target, mix, str(measure.THREADS)]
    return best([*COMMAND, "convert", source, target, "--quantize", mix]), best(
        theirs
    ) if PREFIX else None


class Encode:
    params = list(TYPES), [False, True]
    param_names = "type", "importance"

    def setup(self, name, is_weighted):
        if name in NEEDY and not is_weighted:
            raise NotImplementedError  # asv skips it
        self.nanoseconds, self.speed_up = race_encoding(name, is_weighted)

    def track_nanoseconds_a_weight(self, *_):
        return self.nanoseconds

    def track_over_ggml(self, *_):
        return 1 / self.speed_up

    label(track_nanoseconds_a_weight, "Encode GGUF blocks", "nanoseconds a weight")
    label(track_over_ggml, "Encode GGUF blocks, beside ggml", over_peer("ggml"))


class Decode:
    params, param_names = (list(TYPES),), ("type",)

    def track_over_memcpy(self, name):
        return 1 / race_decoding(name)

    label(track_over_memcpy, "Decode GGUF blocks, beside memcpy", "times memcpy's time")


def main():
    rows = []
    for name in TYPES:
        cells = ["", ""]
        for is_weighted in [False] * (name not in NEEDY) + [True] * (name not in ("q8_0", "mxfp4")):
            cells[is_weighted] = "{:.2g} ns, {:.1f}x".format(*race_encoding(name, is_weighted))
        rows.append([name, *cells, f"{race_decoding(name):.0%}"])
    print(
        tabulate(rows, ["type", "encode", "with importance", "decode, of memcpy"], "github"),
        end="\n\n",
    )

    rows = []
    with tempfile.TemporaryDirectory() as folder:
        make_model(source := Path(folder, "f16.gguf"))
        for mix in MIXES:
            ours, theirs = race_file(source, mix)
            rows.append([mix, f"{ours.seconds:.1f} s", f"{ours.peak_bytes / 1e6:.0f} MB"])
            if theirs:
                rows[-1] += (
                    f"{theirs.seconds / ours.seconds:.1f}x",
                    f"{theirs.peak_bytes / 1e6:,.0f} MB",
                )
    print(
        tabulate(rows, ["mix", "time", "memory", "speed-up", "llama-quantize's memory"], "github")
    )
    with tempfile.TemporaryDirectory() as folder:
        race_ladder(Path(folder))


if __name__ == "__main__":
    main()
