"""The titles and units that the dashboard shows.

`label` is a call after the method, and no decorator: asv drops a benchmark's history when its
source changes, and it counts decorators as source.
"""

from collections.abc import Callable

PEER_UNIT = "our time / time of "


def label(benchmark: Callable[..., object], title: str, unit: str = "seconds") -> None:
    """asv scales "seconds" and "bytes", and prints any other unit as it is."""
    vars(benchmark).update(pretty_name=title, unit=unit)


def over_peer(peer: str) -> str:
    """The unit of our time over a peer's. The front page lists every benchmark that has one."""
    return PEER_UNIT + peer
