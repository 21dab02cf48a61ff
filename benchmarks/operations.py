"""Operations on literals and arrays. To asv larger is worse, so a ratio is our time over another.

A case is raced once, when asv first asks for one of its figures, so all come from the same run.
"""

import json
import math
from pathlib import Path

import xlarray as xl

from . import calls, chains, measure
from .cases import BOARD, OPERATIONS, SIZES, TYPES
from .labels import label, over_peer


def _tracker(contender, reference=None):
    def track(self, *words):
        divisor = self.seconds.get(reference, math.nan) if reference else 1
        return self.seconds.get(contender, math.nan) / divisor

    return track


# Each benchmark of a race: the end of its title, its unit, and whose time is divided by whose.
_FIGURES = {
    "track_pooled_memory": ("on pooled memory", "seconds", "ours", None),
    "track_fresh_memory": ("on fresh memory", "seconds", "fresh", None),
    "track_existing_memory": ("into existing memory", "seconds", "into", None),
    "track_over_memcpy": ("beside memcpy", "times memcpy's time", "ours", "memcpy"),
    "track_over_numpy": ("beside NumPy", over_peer("NumPy"), "ours", "NumPy"),
    "track_over_torch": ("beside torch", over_peer("torch"), "ours", "torch"),
    "track_over_jax": ("beside JAX", over_peer("JAX"), "ours", "JAX"),
}
_BOARD_FIGURES = _FIGURES | {
    "track_over_default_malloc": (
        "with malloc's defaults",
        over_peer("the fastest, page faults included"),
        "ours with defaults",
        "peer with defaults",
    ),
}
_CALL_FIGURES = {
    "track_seconds": ("one call", "seconds", "ours", None),
    "track_over_library": (
        "beside the caller's library",
        over_peer("the caller's library"),
        "ours",
        "library",
    ),
}
_CHAIN_FIGURES = {
    "track_existing_memory": ("into existing memory", "seconds", "ours", None),
    "track_over_memcpy": _FIGURES["track_over_memcpy"],
    "track_over_numpy": _FIGURES["track_over_numpy"],
    "track_over_torch": _FIGURES["track_over_torch"],
    "track_over_torch_compile": (
        "beside torch.compile",
        over_peer("torch.compile"),
        "ours",
        "torch.compile",
    ),
    "track_over_jax": ("beside jax.jit", over_peer("JAX"), "ours", "jax.jit"),
}


class _Races:
    timeout = 300

    def __init_subclass__(cls, title, figures=_FIGURES):
        """asv reads a title from the function, so each subclass needs functions of its own."""
        for name, (ending, unit, contender, reference) in figures.items():
            track = _tracker(contender, reference)
            label(track, f"{title}, {ending}", unit)
            if reference:  # asv keeps a history for each version, and the method is part of it
                track.version = "peers keep their pages"
            setattr(cls, name, track)

    def setup_cache(self):
        """With this, asv gives the processes of one run a working folder in common."""

    def setup(self, *words):
        name = " ".join(words)
        if not (path := Path(f"{name}.json")).exists():
            path.write_text(json.dumps(self.race(name)))
        self.seconds = json.loads(path.read_text())

    def race(self, name):
        return measure.races(measure.race_case, [name], 3)[name]


class Board(_Races, title="Large arrays", figures=_BOARD_FIGURES):
    """Large arrays, in the shapes that users have."""

    params = (list(BOARD),)
    param_names = ("case",)

    def race(self, name):
        faulting = measure.races(measure.race_case, [name], 3, keeps_pages=False)[name]
        peer = measure.fastest_peer(faulting) or math.nan
        return super().race(name) | {
            "ours with defaults": faulting["ours"],
            "peer with defaults": peer,
        }


class Sweep(_Races, title="Each type and size"):
    params = list(OPERATIONS), list(TYPES), list(SIZES)
    param_names = "operation", "type", "size"


class Chains(_Races, title="Whole jobs on lazy arrays", figures=_CHAIN_FIGURES):
    params = (list(chains.CHAINS),)
    param_names = ("job",)

    def race(self, name):
        if not hasattr(xl, "copyto"):  # a commit from before the lazy array
            raise NotImplementedError
        return measure.races(measure.race_chain, [name], 3)[name]


class Calls(_Races, title="Small calls", figures=_CALL_FIGURES):
    params = (list(calls.CALLS),)
    param_names = ("call",)

    def race(self, name):
        return measure.race_call(name)


class Threads:
    params = (
        ["convert bf16 to f8e4m3fn", "transpose f32", "hash f32", "reshard f32 rows to columns"],
        [1, 2, 4, 8, 16, 32],
    )
    param_names = "case", "threads"

    def setup(self, name, threads):
        if threads > measure.THREADS:
            raise NotImplementedError
        self.call = measure.on_threads(threads, BOARD[name].call(BOARD[name].literal()))

    def track_seconds(self, name, threads):
        return measure.best_seconds({"ours": self.call})["ours"]

    label(track_seconds, "Large arrays, by number of threads")
