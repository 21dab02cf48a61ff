"""Compile LLVM's IR to an object with two functions: the kernel, and its entry for Python."""

import functools
from collections.abc import Iterable
from typing import Any

from llvmlite import ir

from xlarray.kernels.compiler.loader import entry_name, target_machine
from xlarray.kernels.llvm import binding
from xlarray.kernels.machine import TARGET
from xlarray.kernels.primitives.vectors import INT32, INT64, call_intrinsic

_OBJECT = ir.IntType(8).as_pointer()
_machine = functools.cache(target_machine)


def object_code(name: str, parameters: int, modules: Iterable[str]) -> bytes:
    return bytes(_machine().emit_object(optimised(name, parameters, modules)))


def optimised(name: str, parameters: int, modules: Iterable[str]) -> Any:
    whole = binding.parse_assembly(str(_python_entry(name, parameters)))
    whole.triple, whole.data_layout = TARGET.triple, str(_machine().target_data)
    for text in modules:
        module = binding.parse_assembly(text)
        module.triple, module.data_layout = whole.triple, whole.data_layout
        whole.link_in(module)
    for symbol in *whole.functions, *whole.global_variables:
        if not symbol.is_declaration and symbol.name not in (name, entry_name(name)):
            symbol.linkage = "internal"
    whole.verify()
    options = binding.create_pipeline_tuning_options(speed_level=3)
    # Kernels bring their own vectors, and these passes would only take time.
    options.loop_vectorization = options.slp_vectorization = False
    passes = binding.create_pass_builder(_machine(), options)
    passes.getModulePassManager().run(whole, passes)
    return whole


def _python_entry(name: str, parameters: int) -> Any:
    """Emit a Python built-in that calls the kernel. A ctypes call takes ten times as long."""
    module = ir.Module()
    signature = ir.FunctionType(_OBJECT, [_OBJECT, _OBJECT.as_pointer(), INT64])
    entry = ir.Function(module, signature, entry_name(name))
    builder, (own, objects, count) = ir.IRBuilder(entry.append_basic_block()), entry.args
    with builder.if_then(builder.icmp_signed("!=", count, INT64(parameters))):
        call_intrinsic(builder, "PyErr_BadArgument", INT32)
        builder.ret(_OBJECT(None))
    numbers = []
    for index in range(parameters):
        argument = builder.load(builder.gep(objects, [INT64(index)]))
        numbers.append(call_intrinsic(builder, "PyLong_AsUnsignedLongLongMask", INT64, argument))
    error = call_intrinsic(builder, "PyErr_Occurred", _OBJECT)
    with builder.if_then(builder.icmp_unsigned("!=", error, _OBJECT(None))):
        builder.ret(_OBJECT(None))

    with builder.if_then(builder.icmp_unsigned("==", own, _OBJECT(None))):
        result = call_intrinsic(builder, name, INT64, *numbers)
        builder.ret(call_intrinsic(builder, "PyLong_FromLongLong", _OBJECT, result))
    thread = call_intrinsic(builder, "PyEval_SaveThread", _OBJECT)
    result = call_intrinsic(builder, name, INT64, *numbers)
    call_intrinsic(builder, "PyEval_RestoreThread", ir.VoidType(), thread)
    builder.ret(call_intrinsic(builder, "PyLong_FromLongLong", _OBJECT, result))
    return module
