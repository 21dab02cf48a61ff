"""llama.cpp b9222 as an oracle, where LLAMA_CPP names its prefix, and inputs for it."""

import ctypes
import hashlib
import os
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest

PREFIX = Path(os.environ.get("LLAMA_CPP", ""))
needed = pytest.mark.skipif(not os.environ.get("LLAMA_CPP"), reason="LLAMA_CPP is not set")


def kind(name):
    return gguf.GGMLQuantizationType[name.upper()]


def encode(x, name, importance=None):
    quantize = ctypes.CDLL(str(PREFIX / "lib/libggml-base.so")).ggml_quantize_chunk
    address, count = ctypes.c_void_p, ctypes.c_int64
    quantize.argtypes = ctypes.c_int, address, address, count, count, count, address
    blocks = np.zeros(gguf.quant_shape_to_byte_shape(x.shape, kind(name)), np.uint8)
    weights = None if importance is None else importance.ctypes.data
    quantize(kind(name), x.ctypes.data, blocks.ctypes.data, 0, *x.shape, weights)
    return blocks


def run(program, *arguments):
    words = [PREFIX / "bin" / f"llama-{program}", *map(str, arguments)]
    done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True)
    assert done.returncode == 0, done.stderr[-2000:].decode(errors="replace")
    return done.stdout.decode(errors="replace")


def digest(*parts):
    return hashlib.sha256(b"".join(map(bytes, parts))).hexdigest()[:16]


def noise(seed, *dimensions):
    """Heavy tails, from integers and exact operations, so the same with any NumPy."""
    draw = np.random.RandomState(seed).randint
    bell = draw(-(2**20), 2**20, (3, *dimensions), np.int64).sum(0)
    return np.ldexp(bell, -26 + draw(0, 40, dimensions, np.int64) // 38 * 2).astype(np.float32)


def write(path, tensors, architecture="llama", prepare=lambda writer: None, **options):
    """Through the gguf package. A tensor is an array, or bytes and the name of their type."""
    writer = gguf.GGUFWriter(path, architecture, **options)
    prepare(writer)
    for name, value in tensors.items():
        array, own = (value[0], kind(value[1])) if isinstance(value, tuple) else (value, None)
        writer.add_tensor(name, array, raw_dtype=own)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def read(path):
    """A file's properties and tensors, through the gguf package."""
    file = gguf.GGUFReader(path)
    fields = {key: one.contents() for key, one in file.fields.items() if not key.startswith("GGUF")}
    return fields, {tensor.name: tensor for tensor in file.tensors}


def write_model(path, architecture="llama", layers=9, heads=(8, 2), width=256, **options):
    """An f16 file with a model's names, and few rows. That is all that quantising needs."""
    experts = options.get("experts", 0)

    def prepare(writer):
        writer.add_block_count(layers)
        writer.add_context_length(64)
        writer.add_embedding_length(width)
        writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)
        writer.add_head_count(heads[0])
        writer.add_head_count_kv(heads[1])
        writer.add_layer_norm_eps(1e-5)
        writer.add_layer_norm_rms_eps(1e-5)
        if experts:
            writer.add_expert_count(experts)
            writer.add_expert_used_count(2)

    attention = ["attn_qkv"] if architecture == "falcon" else ["attn_q", "attn_k", "attn_v"]
    layer = dict.fromkeys([*attention, "attn_output", "ffn_up", "ffn_down"], (2, width))
    if experts:
        layer |= {"ffn_down_exps": (experts, 3, width), "ffn_gate_inp": (experts, width)}
    shapes = {f"blk.{n}.{name}": shape for n in range(layers) for name, shape in layer.items()}
    shapes |= {"token_embd": (19, width), "output_norm": (width,), "cls": (1, width)}
    shapes |= {} if options.get("tied") else {"output": (19, width)}
    tensors = {
        f"{name}.weight": noise(seed, *shape).astype(np.float16)
        for seed, (name, shape) in enumerate(shapes.items())
    }
    return write(path, tensors, architecture, prepare)


def sums_for(path):
    """By name: a row of sums for each expert, and how many tokens each has seen."""
    found = {}
    for seed, (name, tensor) in enumerate(read(path)[1].items()):
        if name.startswith("blk."):
            columns, _, experts, *_ = *map(int, tensor.shape), 1
            counts = np.arange(7, 7 - experts, -1, dtype=np.float32)[:, None]
            found[name] = noise(seed, experts, columns) ** 2, counts
    return found


def write_matrix(path, sums):
    def prepare(writer):
        writer.add_array("imatrix.datasets", ["text.txt"])
        writer.add_uint32("imatrix.chunk_count", 3)
        writer.add_uint32("imatrix.chunk_size", 64)

    tensors = {f"{name}.in_sum2": pair[0] for name, pair in sums.items()}
    return write(
        path, tensors | {f"{name}.counts": pair[1] for name, pair in sums.items()}, prepare=prepare
    )


def types_in(path):
    return {name: tensor.tensor_type.name.lower() for name, tensor in read(path)[1].items()}
