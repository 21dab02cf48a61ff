"""XLA's data model in Python, on kernels that move tensors at the speed of memory."""

import os
import threading  # noqa: F401  A save can tell that Python is exiting only if this was loaded.
from typing import TYPE_CHECKING

from xlarray.names import lazy_names

__version__ = "0.2.0"  # pyproject.toml reads it from here

# In a clone, `kernels` lies beside this package. Its link in here may have become a plain file.
if not os.path.isdir(os.path.join(__path__[0], "kernels")):
    __path__ = [*__path__, os.path.dirname(__path__[0])]

_MODULES = {
    "Array": "runtime.array",
    "Client": "runtime.client",
    "ConcreteSharding": "runtime.sharding.concrete",
    "CopySemantics": "runtime.array",
    "Device": "runtime.client",
    "Error": "errors",
    "GspmdSharding": "runtime.sharding.shardings",
    "HloSharding": "shape.sharding.hlo_sharding",
    "Layout": "shape.layout",
    "Lazy": "literal.lazy",
    "Literal": "literal.literal",
    "Memory": "runtime.client",
    "Mesh": "runtime.sharding.mesh",
    "NamedSharding": "runtime.sharding.shardings",
    "PrimitiveType": "shape.element_types",
    "ProgramShape": "shape.program_shape",
    "ReshardPlan": "runtime.plans",
    "Shape": "shape.shape",
    "Sharding": "runtime.sharding.shardings",
    "SingleDeviceSharding": "runtime.sharding.shardings",
    "asliteral": "literal.literal",
    "changes": "literal.functions",
    "concatenate": "literal.functions",
    "copyto": "literal.functions",
    "decode": "literal.coding",
    "dequantize": "literal.quantization",
    "device_put": "runtime.array",
    "encode": "literal.coding",
    "lazy": "literal.lazy",
    "load": "checkpoint.commands.load",
    "open": "checkpoint.commands.load",
    "plan_reshard": "runtime.plans",
    "quantize": "literal.quantization",
    "restore": "checkpoint.commands.restore",
    "save": "checkpoint.commands.save",
    "save_async": "checkpoint.commands.save",
    "set_num_threads": "engine.threads",
    "set_pool_limit": "engine.buffers",
}
__all__ = list(_MODULES)

if TYPE_CHECKING:
    from xlarray.checkpoint.commands.load import load as load
    from xlarray.checkpoint.commands.load import open as open
    from xlarray.checkpoint.commands.restore import restore as restore
    from xlarray.checkpoint.commands.save import save as save
    from xlarray.checkpoint.commands.save import save_async as save_async
    from xlarray.engine.buffers import set_pool_limit as set_pool_limit
    from xlarray.engine.threads import set_num_threads as set_num_threads
    from xlarray.errors import Error as Error
    from xlarray.literal.coding import decode as decode
    from xlarray.literal.coding import encode as encode
    from xlarray.literal.functions import changes as changes
    from xlarray.literal.functions import concatenate as concatenate
    from xlarray.literal.functions import copyto as copyto
    from xlarray.literal.lazy import Lazy as Lazy
    from xlarray.literal.lazy import lazy as lazy
    from xlarray.literal.literal import Literal as Literal
    from xlarray.literal.literal import asliteral as asliteral
    from xlarray.literal.quantization import dequantize as dequantize
    from xlarray.literal.quantization import quantize as quantize
    from xlarray.runtime.array import Array as Array
    from xlarray.runtime.array import CopySemantics as CopySemantics
    from xlarray.runtime.array import device_put as device_put
    from xlarray.runtime.client import Client as Client
    from xlarray.runtime.client import Device as Device
    from xlarray.runtime.client import Memory as Memory
    from xlarray.runtime.plans import ReshardPlan as ReshardPlan
    from xlarray.runtime.plans import plan_reshard as plan_reshard
    from xlarray.runtime.sharding.concrete import ConcreteSharding as ConcreteSharding
    from xlarray.runtime.sharding.mesh import Mesh as Mesh
    from xlarray.runtime.sharding.shardings import GspmdSharding as GspmdSharding
    from xlarray.runtime.sharding.shardings import NamedSharding as NamedSharding
    from xlarray.runtime.sharding.shardings import Sharding as Sharding
    from xlarray.runtime.sharding.shardings import SingleDeviceSharding as SingleDeviceSharding
    from xlarray.shape.element_types import PrimitiveType as PrimitiveType
    from xlarray.shape.layout import Layout as Layout
    from xlarray.shape.program_shape import ProgramShape as ProgramShape
    from xlarray.shape.shape import Shape as Shape
    from xlarray.shape.sharding.hlo_sharding import HloSharding as HloSharding
else:
    __getattr__, __dir__ = lazy_names(__name__, _MODULES)
