"""The ranks of real torch programs save and restore DTensors."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="needs fork")]


def run(folder, *arguments):
    pytest.importorskip("torch")
    folder.mkdir(exist_ok=True)
    command = [sys.executable, Path(__file__).with_name("save_on_ranks.py"), *map(str, arguments)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    options = {"capture_output": True, "text": True, "timeout": 300}
    done = subprocess.run(command, cwd=folder, env=environment, **options)
    assert done.returncode == 0, done.stderr[-4000:]


def test_fsdp_resumes_on_any_number_of_ranks_as_if_it_had_never_stopped(tmp_path):
    def losses(ways, first):
        run(folder := tmp_path / f"{ways}-{first}", "train", ways, first, 20)
        return json.loads((folder / "losses.json").read_text())

    unbroken = losses(2, 0)
    assert unbroken[-1] < unbroken[0] / 10
    assert losses(2, 8) == unbroken[8:]
    # Three ranks add up the gradients in another order.
    assert losses(3, 8) == pytest.approx(unbroken[8:], rel=1e-5)


def test_any_placement_is_saved_and_restored_as_any_other(tmp_path):
    run(tmp_path, "meshes", 4)


def test_ranks_fail_together(tmp_path):
    run(tmp_path, "refusals", 2)


@pytest.mark.parametrize(("victim", "moment"), [(1, "before"), (1, "sync_file"), (0, "fill")])
def test_a_rank_that_dies_hangs_no_other(tmp_path, victim, moment):
    run(tmp_path, "death", 2, victim, moment)
    assert (tmp_path / "survived").exists()
