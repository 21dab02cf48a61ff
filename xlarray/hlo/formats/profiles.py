"""Read the modules in a profile from `jax.profiler`.

    FOLDER/plugins/profile/2026_01_31_12_00_00/HOST.xplane.pb

Each run adds a subfolder. One plane of the file describes every module that was compiled, and holds
it after optimizations, with XLA's buffer assignment.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from xlarray.hlo.formats.protos import read_proto
from xlarray.naming import naming
from xlarray.shape.layout import HOST_MEMORY

_PLANE_OF_MODULES = "/host:metadata"


class ProfiledProto(NamedTuple):
    name: str
    number: int
    data: bytes
    """A serialized HloProto."""
    has_run: bool
    """Whether it ran while the profile was taken."""


def is_profile(path: Path) -> bool:
    return path.name.removesuffix(".gz").endswith(".xplane.pb") and not path.name.startswith(".")


def latest_profiles(files: Iterable[Path]) -> list[Path]:
    """Return the profiles of the latest run, since earlier runs are of an outdated program."""
    profiles = list(filter(is_profile, files))
    runs = sorted({path.parent for path in profiles if path.parent.parent.name == "profile"})
    latest_by_folder = {run.parent: run for run in runs}  # A run is named after its time.
    earlier = set(runs) - set(latest_by_folder.values())
    return [path for path in profiles if path.parent not in earlier]


def protos_in(profile: Path) -> Iterator[ProfiledProto]:
    from xlarray.shape.proto import messages

    with naming(profile):
        planes = messages.parse("XSpace", read_proto(profile)).planes
    events = [
        entry.value
        for plane in planes
        if plane.name == _PLANE_OF_MODULES
        for entry in plane.event_metadata
    ]
    ran = _modules_that_ran(planes, {event.name for event in events})
    for event in events:
        for stat in event.stats:
            if data := stat.bytes_value:
                name = event.name.rpartition("(")[0] or event.name
                yield ProfiledProto(name, event.id, data, event.name in ran)


def _modules_that_ran(planes: Iterable[Any], titles: set[str]) -> set[str]:
    """Return the titles of the modules that ran. A title such as `jit_step(12)` ends in its id.

    A TPU has an event of that title for each run. Other back ends note the id with each operation.
    """
    traces = [plane for plane in planes if plane.name != _PLANE_OF_MODULES]
    if named := titles & {entry.value.name for plane in traces for entry in plane.event_metadata}:
        return named
    programs = set()
    for plane in traces:
        keys = {each.value.id for each in plane.stat_metadata if each.value.name == "program_id"}
        if not keys:
            continue
        for line in plane.lines:
            stats = (s for event in line.events for s in event.stats if s.metadata_id in keys)
            programs |= {stat.int64_value or stat.uint64_value for stat in stats}
    endings = {f"{each})" for each in programs}
    return {title for title in titles if title.rpartition("(")[2] in endings}


def allocated_bytes(hlo_proto: bytes) -> int | None:
    """Add up what XLA allocates on a device, if the proto has its buffer assignment."""
    from xlarray.shape.proto import messages

    allocations = messages.parse("HloProto", hlo_proto).buffer_assignment.buffer_allocations
    if not allocations:
        return None
    return sum(each.size for each in allocations if each.color != HOST_MEMORY)
