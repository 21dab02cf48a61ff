"""A trainer's state of 1 GB in 600 tensors: the pause to save it, and the time to restore it.

`python -m benchmarks.state FOLDER` prints the figures for files in that folder.
"""

import contextlib
import math
import shutil
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import xlarray as xl

from . import measure
from .labels import label, over_peer

ROUNDS = 5


def state(count=600):
    """Two of five tensors are matrices of about 4 MB, and the others are vectors."""
    rng = np.random.default_rng(0)
    shapes = [(rng.integers(870, 1170), 1024) if n % 5 < 2 else (1024,) for n in range(count)]
    return {f"w{n}": np.full(shape, n, np.float32) for n, shape in enumerate(shapes)}


# A contender gives a call that starts a save and returns one that waits for it, and then a call
# that restores.


def ours(arrays, folder):
    path, targets = folder / "state.safetensors", {n: x + 1 for n, x in arrays.items()}
    return lambda: xl.save_async(path, arrays).result, lambda: xl.restore(path, targets)


def _tensors(arrays):
    import torch

    tensors = {name: torch.from_numpy(x) for name, x in arrays.items()}
    return tensors, {name: x + 1 for name, x in tensors.items()}


def torch_dcp(arrays, folder):
    import torch.distributed.checkpoint as dcp

    (tensors, targets), options = _tensors(arrays), {"no_dist": True}

    def restore():
        dcp.load(targets, checkpoint_id=folder, **options)
        return targets

    return lambda: dcp.async_save(tensors, checkpoint_id=folder, **options).result, restore


def safetensors(arrays, folder):
    """It has no save in the background, so its pause is the whole write, without a sync."""
    from safetensors.torch import load_file, save_file

    (tensors, targets), path = _tensors(arrays), folder / "state.safetensors"

    def save():
        save_file(tensors, path)
        return lambda: None

    return save, lambda: {name: targets[name].copy_(x) for name, x in load_file(path).items()}


def orbax(arrays, folder):
    """It saves JAX's arrays without compression, and restores into new ones."""
    import jax
    import orbax.checkpoint as ocp

    tree = jax.block_until_ready(jax.tree.map(jax.numpy.array, arrays))
    checkpointer = ocp.AsyncCheckpointer(ocp.PyTreeCheckpointHandler(use_compression=False))
    wanted = ocp.args.PyTreeRestore(tree, ocp.checkpoint_utils.construct_restore_args(tree))

    def save():
        checkpointer.save(folder / "state", args=ocp.args.PyTreeSave(tree))
        return checkpointer.wait_until_finished

    return save, lambda: jax.block_until_ready(checkpointer.restore(folder / "state", args=wanted))


def ours_with_jax(arrays, folder):
    import jax

    path = folder / "state.safetensors"
    tree = jax.block_until_ready(jax.tree.map(jax.numpy.array, arrays))
    return (
        lambda: xl.save_async(path, tree).result,
        lambda: jax.block_until_ready(xl.restore(path, tree)),
    )


CONTENDERS = {
    "ours": ours,
    "torch's DCP": torch_dcp,
    "safetensors": safetensors,
    "ours, with JAX": ours_with_jax,
    "Orbax": orbax,
}


def turn(arrays, folder, save, restore):
    """Time one save and one restore, and measure the growth in memory of another."""
    folder.mkdir()
    start = time.perf_counter()
    wait = save()
    paused = time.perf_counter()
    wait()
    saved = time.perf_counter()
    found = restore()
    seconds = {"pause": paused - start, "save": saved - start}
    seconds["restore"] = time.perf_counter() - saved
    assert all(np.array_equal(found[name], x) for name, x in arrays.items())
    del found
    growth = measure.peak_growth(restore)
    shutil.rmtree(folder)
    return seconds | {"growth": growth}


def figures(place, rounds):
    """Give each contender's best figures, and memcpy's seconds. They take turns."""
    arrays, contenders = state(), {}
    with tempfile.TemporaryDirectory(dir=place) as temporary:
        folder = Path(temporary, "saved")
        for name, contender in CONTENDERS.items():
            with contextlib.suppress(ImportError):
                contenders[name] = contender(arrays, folder)
        turns = [
            {name: turn(arrays, folder, *calls) for name, calls in contenders.items()}
            for _ in range(rounds)
        ]
    best = {
        name: {job: min(one[name][job] for one in turns) for job in turns[0][name]}
        for name in contenders
    }
    copy = measure.memcpy(2 * sum(x.nbytes for x in arrays.values()))
    return best, measure.best_seconds({"memcpy": copy})["memcpy"]


class State:
    timeout = 900
    params = (["pause", "restore"],)
    param_names = ("job",)

    def setup_cache(self):
        if sys.platform != "linux":
            return None
        return measure.races(figures, ["/dev/shm"], ROUNDS)["/dev/shm"]

    def setup(self, figures, job):
        if figures is None:
            raise NotImplementedError

    def track_over_memcpy(self, figures, job):
        return figures[0]["ours"][job] / figures[1]

    def track_over_dcp(self, figures, job):
        return figures[0]["ours"][job] / figures[0].get("torch's DCP", {}).get(job, math.nan)

    def track_over_orbax(self, figures, job):
        ours, theirs = (figures[0].get(name, {}) for name in ("ours, with JAX", "Orbax"))
        return ours.get(job, math.nan) / theirs.get(job, math.nan)

    label(track_over_memcpy, "A trainer's state, beside memcpy", "our time / memcpy's")
    label(track_over_dcp, "A trainer's state, beside torch", over_peer("torch's DCP"))
    label(track_over_orbax, "A trainer's state, beside Orbax", over_peer("Orbax"))


if __name__ == "__main__":
    from tabulate import tabulate

    from .state import figures as importable

    for place, (found, memcpy) in measure.races(importable, sys.argv[1:], ROUNDS).items():
        jobs = "pause", "save", "restore"
        rows = [
            [name, *(f"{own[job] / memcpy:.1f}" for job in jobs), f"{own['growth'] / 1e6:,.0f} MB"]
            for name, own in found.items()
        ]
        print(f"In {place}, as multiples of memcpy's {memcpy * 1e3:.0f} ms:")
        print(tabulate(rows, ["", *jobs, "growth in restoring"], "github"))
