"""A weight as each scheme stores it, packed by the format's definition, with its exact values."""

import json
from typing import NamedTuple

import numpy as np

from support import dtype_of

ROWS, COLUMNS, GROUP = 48, 192, 32
FP4 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
FP8 = dtype_of("f8e4m3fn")


class Sample(NamedTuple):
    parts: dict  # by what follows the module's name
    section: dict
    values: np.ndarray

    def tensors(self, module):
        return {f"{module}.{part}": x for part, x in self.parts.items()}


def words(codes, bits, order=None):
    """Along the last axis. `order` says which code each place of a word holds, from the lowest."""
    count = 32 // bits
    padded = np.pad(codes, [(0, 0), (0, -codes.shape[1] % count)]).astype(np.uint32)
    grouped = padded.reshape(len(codes), -1, count)[:, :, order or slice(None)]
    return (grouped << np.arange(0, 32, bits, dtype=np.uint32)).sum(2, np.uint32).view(np.int32)


def pairs(codes):
    return (codes[..., ::2] | codes[..., 1::2] << 4).astype(np.uint8)


def grouped(rng, bits, index=None):
    codes, count = rng.integers(0, 1 << bits, (ROWS, COLUMNS)), COLUMNS // GROUP
    zeros = rng.integers(0, 1 << bits, (ROWS, count))
    scales = rng.standard_normal((ROWS, count)).astype(np.float16)
    index = np.arange(COLUMNS) // GROUP if index is None else index
    values = (codes - zeros[:, index]).astype(np.float32) * scales[:, index].astype(np.float32)
    return codes, zeros, scales, index.astype(np.int32), values


def gptq(rng, bits=4, form="gptq", is_reordered=False):
    index = rng.permutation(COLUMNS) // GROUP if is_reordered else None
    codes, zeros, scales, index, values = grouped(rng, bits, index)
    ones = words(np.full_like(zeros.T, form == "gptq"), bits)
    parts = {"qweight": words(codes, bits).T, "qzeros": words(zeros.T, bits) - ones}
    section = {"bits": bits, "group_size": GROUP, "desc_act": is_reordered}
    section |= {"quant_method": "gptq", "checkpoint_format": form}
    return Sample(parts | {"scales": scales.T, "g_idx": index}, section, values)


def awq(rng):
    codes, zeros, scales, _, values = grouped(rng, 4)
    packed = [words(x.T, 4, [0, 2, 4, 6, 1, 3, 5, 7]) for x in (codes, zeros)]
    section = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "version": "GEMM"}
    return Sample({"qweight": packed[0], "qzeros": packed[1], "scales": scales.T}, section, values)


def compressed(**weights):
    group = {"targets": ["Linear"], "weights": weights}
    return {"quant_method": "compressed-tensors", "config_groups": {"0": group}, "ignore": []}


def packed(rng, bits=4, is_reordered=False):
    index = rng.permutation(COLUMNS) // GROUP if is_reordered else None
    codes, zeros, scales, index, values = grouped(rng, bits, index)
    parts = {"weight_packed": words(codes, bits), "weight_scale": scales, "weight_g_idx": index}
    parts |= {"weight_zero_point": words(zeros.T, bits).T, "weight_shape": np.int64(values.shape)}
    return Sample(parts, compressed(num_bits=bits, group_size=GROUP, symmetric=False), values)


def packed_rows(rng):
    """A scale for each row, which does not end with a word."""
    codes, scales = rng.integers(-8, 8, (ROWS, COLUMNS - 3)), rng.random((ROWS, 1), np.float32)
    parts = {"weight_packed": words(codes + 8, 4), "weight_scale": scales}
    parts["weight_shape"] = np.int64(codes.shape)
    return Sample(parts, compressed(num_bits=4), codes.astype(np.float32) * scales)


def int8(rng):
    codes, zeros = (rng.integers(-128, 128, (ROWS, n), np.int8) for n in (COLUMNS, 1))
    scales = rng.random((ROWS, 1), np.float32)
    parts = {"weight": codes, "weight_scale": scales, "weight_zero_point": zeros}
    values = (codes.astype(np.float32) - zeros) * scales
    return Sample(parts | {"input_scale": np.float32([3])}, compressed(num_bits=8), values)


def nvfp4(rng, is_modelopt=False):
    codes, factor = rng.integers(0, 16, (ROWS, COLUMNS)), np.float32(3.7)
    scales = rng.uniform(1, 400, (ROWS, COLUMNS // 16)).astype(FP8)
    steps = scales.astype(np.float32).repeat(16, 1)
    if is_modelopt:
        parts = {"weight": pairs(codes), "weight_scale": scales, "weight_scale_2": factor}
        section = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
        return Sample(parts | {"input_scale": factor}, section, FP4[codes] * (steps * factor))
    parts = {"weight_packed": pairs(codes), "weight_scale": scales}
    parts["weight_global_scale"] = factor[None]
    return Sample(parts, compressed(num_bits=4, group_size=16), FP4[codes] * (steps / factor))


def mxfp4(rng):
    codes, fields = (
        rng.integers(0, 16, (ROWS, COLUMNS)),
        rng.integers(110, 130, (ROWS, COLUMNS // 32)),
    )
    parts = {"weight_packed": pairs(codes), "weight_scale": fields.astype(np.uint8)}
    values = np.ldexp(FP4[codes], fields.repeat(32, 1) - 127)
    return Sample(parts, compressed(num_bits=4, group_size=32), values)


def modelopt_fp8(rng, dimensions):
    codes = rng.standard_normal((ROWS, COLUMNS)).astype(FP8)
    scales = np.asarray(rng.random(dimensions), np.float32)
    steps = scales.reshape(-1, 1) if scales.ndim < 4 else scales.ravel().repeat(128)[:COLUMNS]
    parts = {"weight": codes, "weight_scale": scales}
    return Sample(parts, {"quant_method": "modelopt"}, codes.astype(np.float32) * steps)


def nf4(rng, is_nested=False, dimensions=(ROWS, COLUMNS)):
    count, levels = np.prod(dimensions), rng.standard_normal(16, np.float32)
    codes, blocks = rng.integers(0, 16, count + count % 2), -(-count // 64)
    state = {"quant_type": "nf4", "blocksize": 64, "shape": dimensions}
    parts = {"weight.absmax": (scales := rng.random(blocks, np.float32))}
    if is_nested:
        small, table = rng.integers(0, 256, blocks, np.uint8), rng.random(256, np.float32)
        outer = rng.random(-(-blocks // 50), np.float32)
        scales = table[small] * outer.repeat(50)[:blocks] + np.float32(0.25)
        parts = {"weight.absmax": small, "weight.nested_absmax": outer}
        parts["weight.nested_quant_map"] = table
        state |= {"nested_blocksize": 50, "nested_offset": 0.25}
    parts |= {"weight": pairs(codes[::-1])[::-1, None], "weight.quant_map": levels}
    parts["weight.quant_state.bitsandbytes__nf4"] = np.frombuffer(json.dumps(state).encode(), "u1")
    values = levels[codes[:count]] * scales.repeat(64)[:count]
    return Sample(parts, {"quant_method": "bitsandbytes"}, values.reshape(dimensions))


SAMPLES = {
    "gptq": gptq,
    "gptq of 8 bits": lambda rng: gptq(rng, 8),
    "gptq_v2": lambda rng: gptq(rng, form="gptq_v2"),
    "gptq reordered": lambda rng: gptq(rng, is_reordered=True),
    "awq": awq,
    "packed": packed,
    "packed of 8 bits": lambda rng: packed(rng, 8),
    "packed reordered": lambda rng: packed(rng, is_reordered=True),
    "packed rows": packed_rows,
    "int8": int8,
    "nvfp4": nvfp4,
    "mxfp4": mxfp4,
    "modelopt nvfp4": lambda rng: nvfp4(rng, is_modelopt=True),
    "modelopt fp8": lambda rng: modelopt_fp8(rng, ()),
    "modelopt fp8 rows": lambda rng: modelopt_fp8(rng, (ROWS,)),
    "modelopt fp8 blocks": lambda rng: modelopt_fp8(rng, (1, 1, 2, 1)),
    "nf4": nf4,
    "nf4 nested": lambda rng: nf4(rng, is_nested=True),
    "nf4 odd": lambda rng: nf4(rng, dimensions=(37, 45)),
}
