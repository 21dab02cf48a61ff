"""The regression gate: `python -m benchmarks.gate [BASE]` exits with 1 if a job has got slower.

The working tree and a base commit each run in a process of their own, and take turns at every job.
A job that takes 30% longer is measured again, in new processes, since one process can be unlucky
in where its memory lies. It fails if it does so every time. Without a base, `ceilings` judges.
"""

import contextlib
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from . import ceilings
from .calls import CALLS
from .cases import BLOCKS, BOARD, SWEEP
from .chains import CHAINS
from .contender import START_UPS

ROOT = Path(__file__).parents[1]
LIMIT = 1.3
ATTEMPTS = 4
JOBS = [
    *BOARD,
    *CALLS,
    *(name for name in SWEEP if name.endswith("cache") and "f64" not in name),
    *BLOCKS,
    *CHAINS,
    *START_UPS,
]


def git(*words):
    """Its output, or None if it fails."""
    with contextlib.suppress(OSError, subprocess.CalledProcessError):
        return subprocess.check_output(["git", *words], cwd=ROOT, stderr=subprocess.DEVNULL)


def commit_of(revision):
    found = git("rev-parse", "--verify", f"{revision}^{{commit}}")
    return found and found.decode().strip()


def default_base():
    """Where this branch left the main one. On that, the last commit before any change."""
    head, fork = commit_of("HEAD"), git("merge-base", "HEAD", "origin/HEAD")
    if fork and fork.decode().strip() != head:
        return fork.decode().strip()
    return head if git("status", "--porcelain") else commit_of("HEAD~1")


def check_out(commit, folder):
    """Its library, with today's benchmarks."""
    archive = git("archive", commit, "xlarray", "kernels")
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    shutil.copytree(ROOT / "benchmarks", folder / "benchmarks")


class Contender(subprocess.Popen):
    def __init__(self, tree, environment):
        command, pipe = [sys.executable, "-m", "benchmarks.contender"], subprocess.PIPE
        super().__init__(command, cwd=tree, env=environment, stdin=pipe, stdout=pipe, text=True)

    def seconds(self, job):
        time.sleep(0.005)  # the other one's threads may still be spinning
        print(job, file=self.stdin, flush=True)
        reply = self.stdout.readline()
        try:
            return float(reply)
        except ValueError:
            raise RuntimeError(reply.strip() or "its process has ended") from None


def slowdown(job, ours, base, rounds):
    """The ratio of the best times. None if the base cannot do the job."""
    best_ours = best_base = math.inf
    for _ in range(rounds):
        best_ours = min(best_ours, ours.seconds(job))
        try:
            best_base = min(best_base, base.seconds(job))
        except RuntimeError as error:
            if base.poll() is not None:
                raise
            print(f"{job:32}the base cannot do it: {error}")
            return None
    return best_ours / best_base


def compare(folder):
    """The jobs that are too slow."""
    environment = os.environ | {"PYTHONPYCACHEPREFIX": str(folder / "bytecode")}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    # The base is always compiled for this processor, so these variables plant a slowdown.
    native = {key: value for key, value in environment.items() if "NUMBA_CPU" not in key}
    native["XLARRAY_CACHE_DIR"] = str(folder / "cache")
    pending = JOBS
    for attempt in range(1, ATTEMPTS + 1):
        jobs, pending = pending, []
        with Contender(ROOT, environment) as ours, Contender(folder, native) as base:
            for job in jobs:
                rounds = 3 * attempt if job in START_UPS else 6 * attempt
                if (found := slowdown(job, ours, base, rounds)) is None:
                    continue
                verdict = "ok" if found < LIMIT else "again" if attempt < ATTEMPTS else "TOO SLOW"
                print(f"{job:32}{found:5.2f} of the base's time  {verdict}", flush=True)
                if found >= LIMIT:
                    pending.append(job)
        if not pending:
            break
    return pending


def main(revision=None):
    base = commit_of(revision) if revision else default_base()
    if revision and not base:
        sys.exit(f"there is no commit {revision}")
    if not base:
        print("There is no commit to compare with, so only ceilings are checked.")
        return ceilings.main()
    print(f"The base is {base[:12]}.", flush=True)
    with tempfile.TemporaryDirectory() as name:
        check_out(base, Path(name))
        return int(bool(compare(Path(name))))


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
