"""One model in each format, converted to bf16 safetensors, beside torch's own way.

`python -m benchmarks.sources [GIGABYTES]` prints a table. It needs 8 times that much room in the
temporary folder.
"""

import importlib.util
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from tabulate import tabulate

from xlarray import checkpoint

from .checkpoints import GIGABYTES, has_peer, make_checkpoint
from .labels import label, over_peer
from .processes import COMMAND, run_measured

LOAD = """
import os, sys, torch
from safetensors.torch import load_file, save_file
source, target = sys.argv[1:]
"""
SAVE = """
save_file({name: x.to(torch.bfloat16) for name, x in tensors.items()}, target)
"""
FROM_TORCH = "tensors = torch.load(source, mmap=True)"
FROM_DCP = """
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
dcp_to_torch_save(source, target + ".pt")
tensors = torch.load(target + ".pt", mmap=True)
os.remove(target + ".pt")
"""

TO_TORCH = "torch.save({name: x.clone() for name, x in load_file(source).items()}, target)"
TO_DCP = """
import torch.distributed as distributed, torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

def save(rank):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    distributed.init_process_group("gloo", f"file://{target}.meeting", rank=rank, world_size=4)
    mesh = init_device_mesh("cpu", (4,))
    cut = lambda x: distribute_tensor(x, mesh, [Shard(0)], src_data_rank=None)
    dcp.save({name: cut(x) for name, x in load_file(source).items()}, checkpoint_id=target)
    distributed.destroy_process_group()

torch.multiprocessing.start_processes(save, nprocs=4, start_method="fork")
"""
TO_NPZ = """
import numpy as np
with open(target, "wb") as file:
    np.savez_compressed(file, **{name: x.numpy() for name, x in load_file(source).items()})
"""
FROM_NPZ = """
import numpy as np
tensors = {name: torch.from_numpy(x) for name, x in np.load(source).items()}
"""
TO_ORBAX = """
import orbax.checkpoint as ocp
tree = {name: x.numpy() for name, x in load_file(source).items()}
ocp.PyTreeCheckpointer().save(target, tree)
"""
FROM_ORBAX = """
import orbax.checkpoint as ocp
tree = ocp.PyTreeCheckpointer().restore(source)
tensors = {name: torch.from_numpy(x) for name, x in tree.items()}
"""


class Source(NamedTuple):
    make: str  # from safetensors
    read: str  # as the peer does
    needs: str = "torch"


SOURCES = {
    "torch file": Source(TO_TORCH, FROM_TORCH),
    "distcp, 4 ranks": Source(TO_DCP, FROM_DCP),
    "Orbax": Source(TO_ORBAX, FROM_ORBAX, "orbax"),
    "compressed npz": Source(TO_NPZ, FROM_NPZ),
}


class Trial:
    """The model in safetensors and in one other format, both in the page cache."""

    def __init__(self, name, gigabytes):
        self._source, self._folder = SOURCES[name], Path(tempfile.mkdtemp())
        self.plain, self.other = self._folder / "plain.safetensors", self._folder / "other"
        make_checkpoint(self.plain, "f32", gigabytes)
        script = LOAD + self._source.make
        subprocess.run([sys.executable, "-c", script, self.plain, self.other], check=True)

    def close(self):
        shutil.rmtree(self._folder)

    def race(self, rounds=3):
        """The best run of ours, of ours from safetensors, and of the peer's script."""
        ours, theirs = self._folder / "ours.safetensors", self._folder / "theirs.safetensors"
        script = LOAD + self._source.read + SAVE
        contenders = [
            (ours, [*COMMAND, "convert", self.plain, ours, "--type", "bf16"]),
            (theirs, [sys.executable, "-c", script, self.other, theirs]),
            (ours, [*COMMAND, "convert", self.other, ours, "--type", "bf16"]),
        ]
        runs = [[_run(*contender) for contender in contenders] for _ in range(rounds)]
        assert not checkpoint.diff(ours, theirs)
        plain, peer, own = (min(one) for one in zip(*runs, strict=True))
        return own, plain, peer


def _run(target, command):
    target.unlink(missing_ok=True)
    os.sync()
    return run_measured(command)


def can_run(name):
    return sys.platform == "linux" and has_peer() and importlib.util.find_spec(SOURCES[name].needs)


class FromEachFormat:
    params = (list(SOURCES),)
    param_names = ("source",)
    timeout = 1800

    def setup(self, source):
        if not can_run(source):
            raise NotImplementedError
        self.trial = Trial(source, GIGABYTES)

    def teardown(self, source):
        self.trial.close()

    def track_over_safetensors(self, source):
        ours, plain, _ = self.trial.race()
        return ours.seconds / plain.seconds

    label(
        track_over_safetensors,
        "Convert from each format, beside safetensors",
        "times our time from safetensors",
    )

    def track_over_peer(self, source):
        ours, _, peer = self.trial.race()
        return ours.seconds / peer.seconds

    label(
        track_over_peer,
        "Convert from each format, beside its library",
        over_peer("the format's library"),
    )


HEADINGS = "source", "xlarray", "of safetensors' time", "peer", "speed-up", "memory", "the peer's"


def row(name, gigabytes):
    trial = Trial(name, gigabytes)
    try:
        ours, plain, peer = trial.race()
    finally:
        trial.close()
    return (
        name,
        f"{ours.seconds:.2f} s",
        f"{ours.seconds / plain.seconds:.2f}",
        f"{peer.seconds:.2f} s",
        f"{peer.seconds / ours.seconds:.1f}x",
        *(f"{run.peak_bytes / 1e6:,.0f} MB" for run in (ours, peer)),
    )


if __name__ == "__main__":
    size = float(sys.argv[1]) if sys.argv[1:] else GIGABYTES
    rows = [row(name, size) for name in SOURCES if can_run(name)]
    print(tabulate(rows, HEADINGS, "github", disable_numparse=True))
