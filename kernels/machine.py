"""Choose the processor that kernels are compiled for. They are correct on any.

The target is a level of the instruction set and not a model, so one cache serves many machines.
Numba's `NUMBA_CPU_NAME` and `NUMBA_CPU_FEATURES` choose another. LLVM ends the process if a kernel
needs an instruction that these turn off, so what kernels may rely on is decided here.
"""

import os
from typing import NamedTuple

from xlarray.kernels.llvm import binding


class TargetMachine(NamedTuple):
    triple: str
    processor: str
    features: str


class Level(NamedTuple):
    processor: str
    features: str  # those beyond the processor's own
    needs: str  # features that the host must have, beyond those of the level below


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

# LLVM cannot do without these, and every processor of the kind has them.
_X86_BASELINE = "64bit", "64bit-mode", "cmov", "x87", "sse", "sse2"
_BASELINE = _X86_BASELINE if IS_X86 else ("fp-armv8", "neon") if IS_ARM else ()
# Each builds on those before it, and so is turned off with any of them.
_X86_STEPS = "sse3", "ssse3", "sse4.1", "sse4.2", "avx"


def _target() -> TargetMachine:
    name, features = os.environ.get("NUMBA_CPU_NAME"), os.environ.get("NUMBA_CPU_FEATURES")
    if not name:
        level = _host_level()
        name, features = level.processor, f"{level.features},{features or ''}"
    elif features is None:
        features = "" if name == "generic" else binding.get_host_cpu_features().flatten()
    flags = [flag for flag in features.split(",") if flag and flag.lstrip("+-") not in _BASELINE]
    return TargetMachine(_TRIPLE, name, ",".join([*flags, *(f"+{one}" for one in _BASELINE)]))


def _host_level() -> Level:
    *higher, chosen = LEVELS
    for level in reversed(higher):
        if not all(map(binding.get_host_cpu_features().get, level.needs.split())):
            break
        chosen = level
    return chosen


TARGET = _target()
_FLAGS = TARGET.features.split(",")


def _is_off(feature: str) -> bool:
    """Return whether the flags turn off this AVX extension, or anything that it builds on."""
    off = {flag.removeprefix("-") for flag in _FLAGS if not flag.startswith("+")}
    return not off.isdisjoint({feature, *_X86_STEPS})


def _has(feature: str, levels: tuple[str, ...] = ("x86-64-v3", "x86-64-v4")) -> bool:
    """Return whether the target surely has this AVX extension, which `levels` all include."""
    is_named = f"+{feature}" in _FLAGS or TARGET.processor in levels
    return IS_X86 and is_named and not _is_off(feature)


def _vector_bytes() -> int:
    if not IS_X86 or _is_off("avx2"):
        return 16
    if _has("avx512bw", ("x86-64-v4",)) and not any(map(_is_off, ("avx512f", "f16c", "fma"))):
        return 64
    is_old = TARGET.processor in ("generic", "x86-64", "x86-64-v2") and not _has("avx2")
    return 16 if is_old else 32


VECTOR_BYTES = _vector_bytes()
# Without these instructions LLVM would call a runtime library that is not linked.
HAS_HALF_CONVERSION = IS_ARM or _has("f16c")
HAS_AVX2 = _has("avx2")
HAS_ROUNDING = HAS_BYTE_SHUFFLE = IS_ARM or HAS_AVX2
