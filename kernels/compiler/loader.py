"""Link object code into this process."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from xlarray.kernels.llvm import binding, check_room
from xlarray.kernels.machine import IS_X86, TARGET

# What an object's entry for Python, and `shortcuts`, need from the interpreter's public interface.
PYTHON_FUNCTIONS = (
    "PyByteArray_AsString",
    "PyByteArray_FromStringAndSize",
    "PyBytes_FromStringAndSize",
    "PyDict_GetItem",
    "PyErr_BadArgument",
    "PyErr_Clear",
    "PyErr_Occurred",
    "PyEval_RestoreThread",
    "PyEval_SaveThread",
    "PyLong_AsUnsignedLongLongMask",
    "PyLong_AsVoidPtr",
    "PyLong_FromLongLong",
    "PyLong_FromVoidPtr",
    "PyNumber_AsSsize_t",
    "PyObject_Vectorcall",
    "PySequence_GetItem",
    "PySequence_Size",
    "PySlice_AdjustIndices",
    "PySlice_Unpack",
    "PyType_GenericAlloc",
    "Py_DecRef",
    "Py_IncRef",
)
_METH_FASTCALL = 0x80
_LINKER_BYTES = 4 << 20


class Kernel(NamedTuple):
    call: Callable[..., int]  # for Python; it releases the GIL
    address: int  # for other kernels, through `memory.call`
    # This keeps the GIL, for work far briefer than winning it back from a busy thread would be.
    call_with_gil: Callable[..., int]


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
    # The entry releases the GIL if its function has a `self`.
    releasing, keeping = built_in(name, entry, name), built_in(name, entry, ctypes.py_object())
    return Kernel(releasing, engine.get_function_address(name), keeping)


def built_in(name: str, address: int, own: object) -> Callable[..., Any]:
    """Wrap machine code as a Python built-in. It receives `own`, the arguments and their count."""
    definition = _MethodDefinition(name.encode(), address, _METH_FASTCALL)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(definition))  # it must outlive the function
    function: Callable[..., Any] = _make_builtin(definition, own, None)
    return function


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
