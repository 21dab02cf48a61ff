"""XLA's data model in Python, on kernels that move tensors at the speed of memory."""

from xlarray.checkpoint.commands.load import load
from xlarray.checkpoint.commands.save import save
from xlarray.engine.buffers import set_pool_limit
from xlarray.engine.threads import set_num_threads
from xlarray.errors import Error
from xlarray.literal.literal import Literal, asliteral, concatenate
from xlarray.literal.quantization import dequantize, quantize
from xlarray.runtime.array import Array, CopySemantics, device_put
from xlarray.runtime.client import Client
from xlarray.runtime.concrete import ConcreteSharding
from xlarray.runtime.devices import Device, Memory
from xlarray.runtime.mesh import Mesh
from xlarray.runtime.plans import ReshardPlan, plan_reshard
from xlarray.runtime.shardings import GspmdSharding, NamedSharding, Sharding, SingleDeviceSharding
from xlarray.shape.element_types import PrimitiveType
from xlarray.shape.hlo_sharding import HloSharding
from xlarray.shape.layout import Layout
from xlarray.shape.program_shape import ProgramShape
from xlarray.shape.shape import Shape

__all__ = [
    "Array",
    "Client",
    "ConcreteSharding",
    "CopySemantics",
    "Device",
    "Error",
    "GspmdSharding",
    "HloSharding",
    "Layout",
    "Literal",
    "Memory",
    "Mesh",
    "NamedSharding",
    "PrimitiveType",
    "ProgramShape",
    "ReshardPlan",
    "Shape",
    "Sharding",
    "SingleDeviceSharding",
    "asliteral",
    "concatenate",
    "dequantize",
    "device_put",
    "load",
    "plan_reshard",
    "quantize",
    "save",
    "set_num_threads",
    "set_pool_limit",
]
