"""The names by which stored pickles of an HloSharding find its grid."""

from xlarray.shape.sharding.grid import DeviceGrid, Digit

__all__ = ["DeviceGrid", "Digit"]
