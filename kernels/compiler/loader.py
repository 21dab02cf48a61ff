"""Linking object code into this process."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from xlarray.kernels.llvm import binding, check_room
from xlarray.kernels.machine import IS_X86, TARGET

# What an object's entry for Python needs from the interpreter. All are in its stable ABI.
PYTHON_FUNCTIONS = (
    "PyErr_BadArgument",
    "PyErr_Occurred",
    "PyEval_RestoreThread",
    "PyEval_SaveThread",
    "PyLong_AsUnsignedLongLongMask",
    "PyLong_FromLongLong",
)
_METH_FASTCALL = 0x80
_LINKER_BYTES = 4 << 20


class Kernel(NamedTuple):
    call: Callable[..., int]  # for Python; it releases the GIL
    address: int  # for other kernels, through `memory.call`


class _MethodDefinition(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("documentation", ctypes.c_char_p),
    )


_make_builtin = ctypes.PYFUNCTYPE(
    ctypes.py_object, ctypes.POINTER(_MethodDefinition), ctypes.py_object, ctypes.c_void_p
)(("PyCFunction_NewEx", ctypes.pythonapi))


def load(name: str, code: bytes) -> Kernel:
    check_room(_LINKER_BYTES, "load a kernel")
    engine = _engine()
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    entry = engine.get_function_address(entry_name(name))
    definition = _MethodDefinition(name.encode(), entry, _METH_FASTCALL)
    # As the function's `self`, the definition lives as long as it is needed.
    return Kernel(_make_builtin(definition, definition, None), engine.get_function_address(name))


def entry_name(name: str) -> str:
    return f"{name}_for_python"


def target_machine() -> Any:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.Target.from_triple(TARGET.triple).create_target_machine(
        cpu=TARGET.processor,
        features=TARGET.features,
        opt=3,
        reloc="static" if IS_X86 else "default",
        jit=True,
    )


@functools.cache
def _engine() -> Any:
    for name in PYTHON_FUNCTIONS:
        binding.add_symbol(name, ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value)
    machine = target_machine()
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
    # It is never freed: a helper thread may still be in a kernel while the interpreter exits.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(engine))
    return engine
