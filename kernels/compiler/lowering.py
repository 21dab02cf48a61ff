"""Lower a Python function to LLVM's IR with Numba, which no other module imports.

Kernels use integers, records and `range`. So Numba gets a context that knows no more than these,
and a pipeline without the passes for arrays and closures, which together halves a first run.
Before Numba sees a function, it is told of the primitives, subroutines and records that this names.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from llvmlite import ir
from numba import extending
from numba.core import codegen, compiler, cpu, typed_passes, types, typing, untyped_passes
from numba.core.compiler_lock import global_compiler_lock
from numba.core.compiler_machinery import PassManager
from numba.core.typing import builtins as builtin_rules
from numba.core.typing import templates
from numba.cpython import builtins, iterators, numbers, rangeobj, tupleobj  # noqa: F401

from xlarray.kernels.compiler.functions import Primitive, Subroutine
from xlarray.kernels.machine import TARGET
from xlarray.kernels.primitives.records import Record
from xlarray.kernels.primitives.vectors import INT64, Builder, Value, pointer
from xlarray.kernels.program import LINE


class _Lowered(NamedTuple):
    descriptor: Any
    modules: tuple[str, ...]  # its own, and those of the subroutines that it calls


def lower_kernel(name: str, function: Callable[..., int]) -> tuple[str, ...]:
    """Return LLVM modules that together define `name`, with C's calling convention."""
    with global_compiler_lock:
        lowered, module = _lower(function), ir.Module()
        signature = ir.FunctionType(INT64, [INT64] * function.__code__.co_argcount)
        entry = ir.Function(module, signature, name)
        entry.attributes.add("noinline")
        entry.attributes.alignstack = LINE  # or each spilled vector would straddle two lines
        builder = ir.IRBuilder(entry.append_basic_block())
        builder.ret(_call(builder, lowered.descriptor, entry.args))
    return str(module), *lowered.modules


def _python_operators() -> Any:
    """Collect Numba's typing rules for integers, tuples and `range`.

    Using any other rule would load all the rest.
    """

    def is_basic(rule: type) -> bool:
        return any(base.__module__ == builtin_rules.__name__ for base in rule.__mro__)

    registry = templates.Registry()
    for rule in filter(is_basic, templates.builtin_registry.functions):
        registry.register(rule)
    for value, kind in templates.builtin_registry.globals:
        if isinstance(kind, types.Function) and all(map(is_basic, kind.templates)):
            registry.register_global(value, kind)
    return registry


_rules = _python_operators()


class _TypingContext(typing.BaseContext):  # type: ignore[misc]
    def refresh(self) -> None:
        self.install_registry(_rules)


class _Library(codegen.JITCodeLibrary):  # type: ignore[misc]
    def _optimize_functions(self, module: Any) -> None:
        """Skip this pass: a kernel is optimised once, when it is whole."""


class _Codegen(codegen.JITCPUCodegen):  # type: ignore[misc]
    """Use `TARGET`'s features. Numba would pass on even those that make LLVM end the process."""

    _library_class = _Library

    def _customize_tm_features(self) -> str:
        return TARGET.features


class _TargetContext(cpu.CPUContext):  # type: ignore[misc]
    enable_nrt = False

    def init(self) -> None:
        super().init()
        self._internal_codegen = _Codegen("xlarray")

    def post_lowering(self, module: Any, library: Any) -> None:
        """Skip linking Numba's runtime, which kernels do not use."""

    def load_additional_registries(self) -> None:
        """Load nothing, since kernels use only the basic rules."""


class _Pipeline(compiler.CompilerBase):  # type: ignore[misc]
    def define_pipelines(self) -> list[Any]:
        passes = PassManager("kernel")
        for step in (
            untyped_passes.TranslateByteCode,
            untyped_passes.IRProcessing,
            untyped_passes.ReconstructSSA,
            typed_passes.NopythonTypeInference,
            typed_passes.PreLowerStripPhis,
            typed_passes.NativeLowering,
            typed_passes.NoPythonBackend,
        ):
            passes.add_pass(step)
        passes.finalize()
        return [passes]


_context = _TargetContext(_TypingContext())


def _lower(function: Callable[..., Any]) -> _Lowered:
    named = [function.__globals__.get(name) for name in function.__code__.co_names]
    named += [cell.cell_contents for cell in function.__closure__ or ()]
    for value in named:
        is_record = isinstance(value, type) and issubclass(value, Record)
        if is_record or isinstance(value, Primitive | Subroutine):
            _declare(value)
    flags = compiler.Flags()
    flags.error_model, flags.forceinline = "numpy", True
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    signature = inspect.signature(function)
    annotations = [parameter.annotation for parameter in signature.parameters.values()]
    if signature.empty in (*annotations, signature.return_annotation):
        raise TypeError(f"{function.__name__} needs a type for each parameter and for its result")
    result = compiler.compile_extra(
        _context.typing_context,
        _context,
        function,
        tuple(map(_type_of, annotations)),
        types.int64 if signature.return_annotation is int else None,
        flags,
        locals={},
        pipeline_class=_Pipeline,
    )
    called = (value for value in named if isinstance(value, Subroutine))
    needed = (text for subroutine in called for text in _lower_subroutine(subroutine).modules)
    return _Lowered(result.fndesc, (result.library.get_llvm_str(), *dict.fromkeys(needed)))


@functools.cache
def _lower_subroutine(subroutine: Subroutine) -> _Lowered:
    return _lower(subroutine.function)


def _call(builder: Builder, descriptor: Any, values: Any) -> Value:
    """Call a lowered function. Kernels never raise, so Numba's status code is dropped."""
    function = _context.declare_function(builder.module, descriptor)
    signature = descriptor.restype, descriptor.argtypes
    return _context.call_conv.call_function(builder, function, *signature, values)[1]


@functools.cache
def _declare(callee: Primitive | Subroutine | type[Record]) -> None:
    """Register the callee with Numba, as taking any number of integers."""
    emit: Callable[..., Value]
    if isinstance(callee, Primitive):
        result_type, emit = types.int64, callee.emit
    elif isinstance(callee, Subroutine):
        descriptor = _lower_subroutine(callee).descriptor
        result_type, emit = descriptor.restype, lambda at, *values: _call(at, descriptor, values)
    else:
        result_type, emit = _RecordType(callee), lambda at, address: address

    class Template(templates.AbstractTemplate):  # type: ignore[misc]
        key = callee

        def generic(self, arguments: Any, keywords: Any) -> Any:
            return None if keywords else result_type(*arguments)

    def generate(context: Any, builder: Builder, signature: Any, arguments: Any) -> Value:
        pairs = zip(arguments, signature.args, strict=True)
        result = emit(builder, *(_as_int64(builder, value, kind) for value, kind in pairs))
        return INT64(0) if result is None else result

    _rules.register_global(callee, types.Function(Template))
    extending.lower_builtin(callee, types.VarArg(types.Any))(generate)


def _as_int64(builder: Builder, value: Value, kind: Any) -> Value:
    if isinstance(kind, _RecordType):
        return value
    return _context.cast(builder, value, kind, types.int64)


# A record is its address, and an attribute is a word there.


class _RecordType(types.Type):  # type: ignore[misc]
    def __init__(self, record: type[Record]) -> None:
        self.record = record
        super().__init__(f"{record.__module__}.{record.__name__}")

    def field(self, builder: Builder, address: Value, name: str) -> Value:
        return pointer(builder, address, INT64, self.record.offset_of(name))


def _type_of(annotation: type[int]) -> Any:
    return _RecordType(annotation) if issubclass(annotation, Record) else types.int64


extending.register_model(_RecordType)(
    lambda manager, kind: extending.models.PrimitiveModel(manager, kind, INT64)
)


@_rules.register_attr
class _RecordFields(templates.AttributeTemplate):  # type: ignore[misc]
    key = _RecordType

    def generic_resolve(self, kind: _RecordType, name: str) -> Any:
        return _type_of(kind.record.fields[name])


def _read_field(context: Any, builder: Builder, kind: Any, address: Value, name: str) -> Value:
    return builder.load(kind.field(builder, address, name))


def _write_field(context: Any, builder: Builder, signature: Any, values: Any, name: str) -> None:
    (kind, value_kind), (address, value) = signature.args, values
    builder.store(_as_int64(builder, value, value_kind), kind.field(builder, address, name))


extending.lower_getattr_generic(_RecordType)(_read_field)
extending.lower_setattr_generic(_RecordType)(_write_field)
