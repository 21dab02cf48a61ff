"""Checks of the devices that users name."""

from collections.abc import Iterable
from itertools import islice

from xlarray.errors import InvalidTypeError, InvalidValueError
from xlarray.runtime.client import MAX_DEVICES, Client, Device
from xlarray.shape.arguments import brief, numbers


def checked_devices(devices: Iterable[Device]) -> tuple[Device, ...]:
    """One or more distinct devices of one client."""
    if not isinstance(devices, Iterable):
        raise InvalidTypeError(f"expected a sequence of devices; got {brief(devices)}")
    listed = tuple(islice(devices, MAX_DEVICES + 1))
    if not listed:
        raise InvalidValueError("one device or more is needed; got none")
    seen: set[Device] = set()
    for device in listed:
        if not isinstance(device, Device):
            raise InvalidTypeError(f"expected one of an xl.Client's devices; got {brief(device)}")
        check_client(listed[0].client, device)
        if device in seen:
            raise InvalidValueError(f"a device may be named only once; {device} is named twice")
        seen.add(device)
    return listed


def check_client(client: Client, device: Device, advice: str = "") -> None:
    if device.client is not client:
        raise InvalidValueError(
            f"{device} belongs to another client; this one has devices "
            f"{numbers(own.id for own in client.devices)}{advice}"
        )
