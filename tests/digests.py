"""Prints a digest of what each kind of kernel makes. Every processor and Numba must agree.

`.ci/run` compares this machine's with those at the oldest dependencies, and on ARM.
"""

import hashlib
import tempfile
from pathlib import Path

import numpy as np

import xlarray as xl
from xlarray import checkpoint

ROWS, COLUMNS = 192, 512
# One block type for each recipe and layout of bits, and one scheme for each kind of scale.
BLOCK_TYPES = "q4_0", "q5_1", "q8_0", "mxfp4", "q2_k", "q3_k", "q4_k", "q6_k", "iq4_xs"
GRID_TYPES = "iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"
SCHEMES = "fp8", "w4a16_asym", "nvfp4a16", "mxfp8"


def arrays(x):
    a = xl.asliteral(x)
    half = a.convert("bf16")
    special = np.resize(np.float32([np.nan, np.inf, -0.0, 1e-42, 65520, -448.5, 2.5]), 99)
    for name in "f16", "bf16", "f8e4m3fn", "s8":
        yield f"convert to {name}", xl.asliteral(np.append(special, x)).convert(name)
    yield "transpose", a.transpose((1, 0))
    yield "transpose and convert", half.transpose((1, 0), element_type="f8e5m2")
    yield "interleave", a.convert("s8").reshape((3, x.size // 3)).transpose((1, 0))
    octets = a.convert("s8")
    yield "small matrices", octets[:, :429].reshape((-1, 11, 13)).transpose((0, 2, 1))
    yield "pixels", octets.reshape((128, -1, 3)).transpose((1, 0, 2))
    yield "repeated calls", np.stack([a[n : n + 4, n].convert("f16") for n in range(100)])
    yield "slice", half[1::2, 3::3]
    yield "broadcast", a[:, 0].broadcast((ROWS, 77), (0,))
    yield "tile", half.relayout("{1,0:T(8,128)(2,1)}")
    yield "pack", (packed := a.convert("s4", layout="{1,0:E(4)}"))
    yield "unpack", packed.convert("s8")
    yield "concatenate", xl.concatenate([a, a[:, :5]], 1)
    yield "hash", np.uint64([a.hash(), xl.asliteral(x.T).hash(), half[:3, :5].hash()])
    yield "compare", np.array([a == a.relayout("F"), a == half.convert("f32")])
    proto = xl.asliteral(x.view(np.int32)).to_proto()
    yield "to a proto", np.frombuffer(proto, np.uint8)
    yield "from a proto", xl.Literal.from_proto(proto)
    for name in BLOCK_TYPES:
        yield f"encode {name}", (blocks := xl.encode(half, name))
        yield f"decode {name}", xl.decode(blocks, name)
    yield "encode with importance", xl.encode(half, "q4_k", importance=np.abs(x[0]))
    for name in GRID_TYPES:
        yield f"encode {name}", (blocks := xl.encode(half[:40], name, importance=np.abs(x[0])))
        yield f"decode {name}", xl.decode(blocks, name, element_type="bf16")


def files(x, folder):
    name, plain = "model.layers.0.mlp.up_proj.weight", folder / "plain"
    for place in plain, folder / "adapter":
        place.mkdir()
    xl.save(plain / "model.safetensors", {name: xl.asliteral(x[:128]).convert("bf16")})
    (plain / "config.json").write_text('{"model_type": "llama"}')
    for scheme in SCHEMES:
        checkpoint.convert(plain, small := folder / scheme, quantize=scheme)
        checkpoint.convert(small, back := folder / f"{scheme}.safetensors", dequantize=True)
        yield f"quantise to {scheme}", np.fromfile(small / "model.safetensors", np.uint8)
        yield f"dequantise {scheme}", np.fromfile(back, np.uint8)

    factors = {"lora_A.weight": x[:8], "lora_B.weight": x[:128, :8]}
    tensors = {name.replace("weight", part): factor for part, factor in factors.items()}
    xl.save(folder / "adapter/adapter_model.safetensors", tensors)
    (folder / "adapter/adapter_config.json").write_text('{"peft_type": "LORA"}')
    checkpoint.convert(plain, merged := folder / "merged.safetensors", lora=folder / "adapter")
    yield "merge an adapter", np.fromfile(merged, np.uint8)


if __name__ == "__main__":
    # From integers, since NumPy's own arithmetic may differ between processors.
    counts = np.random.PCG64(0).random_raw(ROWS * COLUMNS) % 60_001
    values = ((counts.astype(np.float32) - 30_000) / np.float32(4099)).reshape(ROWS, COLUMNS)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
        for title, result in *arrays(values), *files(values, Path(temporary)):
            print(hashlib.sha256(xl.asliteral(result).data).hexdigest()[:16], title)
