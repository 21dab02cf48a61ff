"""The processor's floating-point mode.

Other libraries switch subnormals off (`torch.set_flush_denormal`, anything linked with
`-ffast-math`), which would change our results. A copy runs in IEEE mode and then restores the
caller's.
"""

from llvmlite import ir

from xlarray.kernels.compiler import primitive
from xlarray.kernels.machine import IS_ARM, IS_X86
from xlarray.kernels.primitives.vectors import (
    INT32,
    INT64,
    Builder,
    Value,
    call_intrinsic,
    variable,
)

IEEE_MODE = 0x1F80 if IS_X86 else 0


@primitive
def swap_float_mode(builder: Builder, mode: Value) -> Value:
    """Set the mode, and return the previous one."""
    if IS_X86:
        slot = variable(builder, INT32(0))
        call_intrinsic(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), slot)
        previous = builder.zext(builder.load(slot), INT64)
        builder.store(builder.trunc(mode, INT32), slot)
        call_intrinsic(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), slot)
        return previous
    if IS_ARM:
        previous = call_intrinsic(builder, "llvm.aarch64.get.fpcr", INT64)
        call_intrinsic(builder, "llvm.aarch64.set.fpcr", ir.VoidType(), mode)
        return previous
    return mode
