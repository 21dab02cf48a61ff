"""The processor that kernels are compiled for. They are correct on any; this makes them fast.

It is a level of the instruction set rather than a model, so that one cache serves many machines.
Numba's `NUMBA_CPU_NAME` and `NUMBA_CPU_FEATURES` choose another.
"""

import os
from typing import NamedTuple

from llvmlite import binding


class TargetMachine(NamedTuple):
    triple: str
    processor: str
    features: str


class Level(NamedTuple):
    processor: str
    features: str  # those beyond the processor's own
    needs: str  # beyond the next level's


_TRIPLE: str = binding.get_process_triple()
IS_X86 = _TRIPLE.startswith("x86_64")
IS_ARM = _TRIPLE.startswith(("aarch64", "arm64"))

_X86_LEVELS = (
    Level("x86-64-v4", "+avx512vbmi,+avx512vbmi2,+gfni", "avx512vbmi avx512vbmi2 gfni"),
    Level("x86-64-v4", "", "avx512f avx512bw avx512cd avx512dq avx512vl"),
    Level("x86-64-v3", "", "avx avx2 bmi bmi2 f16c fma lzcnt movbe xsave"),
    Level("x86-64-v2", "", "cx16 popcnt sahf sse3 sse4.1 sse4.2 ssse3"),
)
LEVELS = (*(_X86_LEVELS if IS_X86 else ()), Level("generic", "", ""))


def _target() -> TargetMachine:
    if name := os.environ.get("NUMBA_CPU_NAME"):
        features = os.environ.get("NUMBA_CPU_FEATURES")
        if features is None:
            features = "" if name == "generic" else binding.get_host_cpu_features().flatten()
        return TargetMachine(_TRIPLE, name, features)
    *higher, chosen = LEVELS
    for level in reversed(higher):
        if not all(map(binding.get_host_cpu_features().get, level.needs.split())):
            break
        chosen = level
    return TargetMachine(_TRIPLE, chosen.processor, chosen.features)


def _vector_bytes() -> int:
    features = TARGET.features.split(",")
    if not IS_X86 or "-avx2" in features:
        return 16
    if "+avx512bw" in features or TARGET.processor == "x86-64-v4":
        return 64
    is_old = TARGET.processor in ("generic", "x86-64", "x86-64-v2") and "+avx2" not in features
    return 16 if is_old else 32


TARGET = _target()
VECTOR_BYTES = _vector_bytes()
# Without these instructions LLVM would call a runtime library that is not linked.
HAS_HALF_CONVERSION = (
    IS_ARM or "+f16c" in TARGET.features or TARGET.processor in ("x86-64-v3", "x86-64-v4")
)
HAS_AVX2 = "+avx2" in TARGET.features or TARGET.processor in ("x86-64-v3", "x86-64-v4")
HAS_ROUNDING = IS_ARM or HAS_AVX2
