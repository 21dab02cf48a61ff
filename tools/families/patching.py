"""Patches torch and transformers so that models can be traced."""

import contextlib
import inspect
import re
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any
from unittest import mock

import torch
from torch import nn
from transformers import PreTrainedConfig, PreTrainedModel
from transformers.models.auto.auto_factory import _BaseAutoModelClass

from . import symbols
from .reading import assigned, read, without_paths
from .symbols import Run, formula_of
from .tracing import OPEN, constructors

MOUNTED: dict[type, PreTrainedConfig] = {}  # the models met within models, with their configs

_FACTORIES = {torch.empty, torch.zeros, torch.ones, torch.rand, torch.randn, torch.full}


def _mount(model: PreTrainedModel, config: PreTrainedConfig) -> str | None:
    """Return the formula that refers to an inner model's own row.

    A model within a model has one if it is made of nothing but a plain config.
    """
    frames = list(constructors(sys._getframe(2)))
    outermost = [frame for frame, one in frames if one is model][-1:]
    is_within = any(isinstance(one, PreTrainedModel) and one is not model for _, one in frames)
    if not (is_within and outermost and "_path" in vars(config)):
        return None
    frame, name = outermost[0], type(model).__name__
    path = vars(config)["_path"].removesuffix(".") or "config"
    caller: FrameType | None = frame
    while (caller := caller.f_back) and caller.f_code.co_name != "__init__":
        if caller.f_code.co_filename.endswith("auto_factory.py"):
            name = caller.f_locals["cls"].__name__
    is_plain = not assigned(config) and frame.f_locals.get("config") is config
    for key, parameter in inspect.signature(type(model).__init__).parameters.items():
        if parameter.default is not parameter.empty and key != "config":
            is_plain = is_plain and frame.f_locals.get(key) is parameter.default
    if not is_plain and name.startswith("Auto"):
        Run.current.assume(f"{vars(config)['_path']}model_type == {config.model_type!r}")
    if is_plain and type(model) not in MOUNTED:
        MOUNTED[type(model)] = without_paths(config)
    return f"model({name!r}, {path})" if is_plain else None


class _Dimensions(torch.overrides.TorchFunctionMode):
    """Notes on each new tensor the formulas of its dimensions."""

    def __torch_function__(
        self, function: Any, types: Any, given: Any = (), named: Any = None
    ) -> Any:
        named = named or {}
        if function is torch.normal and "size" in named:
            function, given, named = torch.empty, (named["size"],), {}
        if function in _FACTORIES and given:
            is_one = isinstance(given[0], list | tuple)
            sizes, rest = (list(given[0]), given[1:]) if is_one else (given, ())
            made = function([abs(int(size)) for size in sizes], *rest, **named)
            made._formulas = [formula_of(size) for size in sizes]
            return made
        made = function(*given, **named)
        for one in given if isinstance(made, torch.Tensor) and made.ndim else ():
            if hasattr(one, "_formulas") and one.shape == made.shape and _keeps_shape(function):
                made._formulas = one._formulas
        return made


def _keeps_shape(function: Any) -> bool:
    name = function.__name__.strip("_")
    return name in ("mul", "rmul", "add", "sub", "div", "log", "clone", "to", "float", "detach")


@contextlib.contextmanager
def instrumented() -> Iterator[None]:
    """Patch torch and transformers. The modules that define the models must be imported by now."""
    new_parameter, new_module = nn.Parameter.__new__, nn.Module.__init__
    build = _BaseAutoModelClass.from_config.__func__

    def parameter(cls: type, data: Any = None, requires_grad: bool = True) -> Any:
        made = new_parameter(cls, data, requires_grad)
        made._loops = tuple(Run.current.loops)
        if hasattr(data, "_formulas"):
            made._formulas = data._formulas
        return made

    def module(self: nn.Module, *given: Any, **named: Any) -> None:
        new_module(self, *given, **named)
        vars(self)["_loops"] = tuple(Run.current.loops)

    def model(self: PreTrainedModel, config: PreTrainedConfig, *given: Any, **named: Any) -> None:
        mount = _mount(self, config)
        module(self)
        vars(self).update(config=config, **{"_mount": mount} if mount else {})
        vars(config)["_attn_implementation_internal"] = "eager"

    def from_config(auto: type, config: PreTrainedConfig, **named: Any) -> Any:
        """Build a tower, or a stand-in if that fails: it may need a library that is absent."""
        try:
            return build(auto, config, **named)
        except Exception:
            tower = nn.Module()
            vars(tower).update(config=config, _mount=OPEN)
            if "_path" in vars(config) and not assigned(config):
                tower._mount = f"model({auto.__name__!r}, {config._path[:-1] or 'config'})"
            return tower

    patches = [
        mock.patch.object(torch, "FloatTensor", torch.empty),
        mock.patch.object(nn.Parameter, "__new__", parameter),
        mock.patch.object(nn.Module, "__init__", module),
        mock.patch.object(PreTrainedModel, "__init__", model),
        mock.patch.object(PreTrainedModel, "post_init", _skip),
        mock.patch.object(PreTrainedConfig, "__getattribute__", read),
    ]
    for auto in _BaseAutoModelClass.__subclasses__():
        patches.append(mock.patch.object(auto, "from_config", classmethod(from_config)))
    for kind in nn.Linear, nn.Embedding, nn.LayerNorm, nn.modules.conv._ConvNd:
        patches.append(mock.patch.object(kind, "reset_parameters", _skip))
    for name, code in list(sys.modules.items()):
        if re.fullmatch(r"transformers\.models\.(?!auto)\w+\.(modeling|configuration)_\w+", name):
            tables = {k: symbols.Table(v) for k, v in vars(code).items() if _is_table(v)}
            searches = {
                k: symbols.on_plain_values(v)
                for k, v in vars(code).items()
                if "prime" in k and callable(v)
            }
            patches.append(mock.patch.dict(vars(code), symbols.BUILTINS | tables | searches))
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        stack.enter_context(_Dimensions())
        stack.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.bfloat16)
        yield


def _is_table(value: Any) -> bool:
    return type(value) is dict and bool(value) and all(isinstance(v, type) for v in value.values())


def _skip(module: nn.Module) -> None:
    """Do nothing, in place of the methods that fill tensors with values."""
