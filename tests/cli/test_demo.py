"""`xlarray demo`."""

import re
import subprocess
import sys

import numpy as np
import pytest

import xlarray as xl
from xlarray.demo import timing

WITHOUT_EXTRAS = """
import sys
sys.modules.update(dict.fromkeys(["dask", "jax", "safetensors", "torch", "transformers"]))
from xlarray.cli import main
main()
"""


def test_the_demo_shows_each_job_without_extras_and_leaves_no_file(tmp_path):
    command = [sys.executable, "-c", WITHOUT_EXTRAS, "demo"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "Wrote report.html.\n")
    shown = re.findall(r"^\$ xlarray (\w+)", done.stdout, re.MULTILINE)
    assert shown == ["convert", "diff", "hlo"]
    assert done.stdout.index("that chain") < done.stdout.index("$ xlarray")
    assert 0.05 < float(re.search(r"Relative error: (0\.\d+)", done.stdout)[1]) < 0.15
    for words in "Memory peaks", "all-reduce", "is not donated", "matches NumPy", "vs NumPy":
        assert words in done.stdout
    assert not list(tmp_path.iterdir())


def test_the_demo_notices_a_result_that_differs():
    def steps(x):
        return x if isinstance(x, np.ndarray) else x.transpose((1, 0))

    with pytest.raises(xl.Error, match="differs from NumPy"):
        timing.time_job("a job", steps, np.float32([[1, 2], [3, 4]]))
