"""The modules in a profile from `jax.profiler`.

    FOLDER/plugins/profile/2026_01_31_12_00_00/HOST.xplane.pb

Each run adds a subfolder. One plane of the file describes every module that was compiled, and holds
it after optimizations, with XLA's buffer assignment.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from xlarray.hlo.formats.files import blaming
from xlarray.hlo.formats.protos import read_proto
from xlarray.shape.layout import HOST_MEMORY

_PLANE_OF_MODULES = "/host:metadata"


class ProfiledProto(NamedTuple):
    name: str
    number: int
    data: bytes
    """A serialized HloProto."""


def is_profile(path: Path) -> bool:
    return path.name.removesuffix(".gz").endswith(".xplane.pb") and not path.name.startswith(".")


def latest_profiles(files: Iterable[Path]) -> list[Path]:
    """Leave out the profiles of earlier runs, which are of a program as it no longer is."""
    profiles = list(filter(is_profile, files))
    runs = sorted({path.parent for path in profiles if path.parent.parent.name == "profile"})
    earlier = set(runs) - set({run.parent: run for run in runs}.values())
    return [path for path in profiles if path.parent not in earlier]


def protos_in(profile: Path) -> Iterator[ProfiledProto]:
    from xlarray.shape.proto import messages

    with blaming(profile):
        planes = messages.parse("XSpace", read_proto(profile)).planes
    for plane in planes:
        for entry in plane.event_metadata if plane.name == _PLANE_OF_MODULES else ():
            name = entry.value.name.rpartition("(")[0] or entry.value.name  # as in jit_step(12)
            for stat in entry.value.stats:
                if data := stat.bytes_value:
                    yield ProfiledProto(name, entry.value.id, data)


def allocated_bytes(hlo_proto: bytes) -> int | None:
    """Add up what XLA allocates on a device, if the proto has its buffer assignment."""
    from xlarray.shape.proto import messages

    allocations = messages.parse("HloProto", hlo_proto).buffer_assignment.buffer_allocations
    if not allocations:
        return None
    return sum(each.size for each in allocations if each.color != HOST_MEMORY)
