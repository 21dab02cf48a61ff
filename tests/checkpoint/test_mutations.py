"""Damaged files of each format: the only outcomes are a result and a refusal."""

import json
import zipfile
from pathlib import Path

import numpy as np
import pytest

from model_files import numbered, write
from support import survives_mutations
from torch_files import call, dense, tensor, torch_bytes

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_empty_folder")]

X = numbered(2, 3)
STATE = {"a": [dense("0", X), tensor("0", 6, (3,), (2,))], 5: call("m.Thing", 1, state={"x": 2.5})}


@pytest.mark.parametrize("options", [{}, {"legacy": True}, {"compression": zipfile.ZIP_DEFLATED}])
def test_torch_files(rng, options):
    Path("in.pt").write_bytes(torch_bytes(STATE, {"0": X}, **options))
    survives_mutations(rng, "in.pt", "in.pt")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_npz(rng, save):
    save("in.npz", a=X, b=X.T.astype(">i2"))
    survives_mutations(rng, "in.npz", "in.npz")


@pytest.mark.parametrize("file", ["model_index.json", "model.safetensors.index.json"])
def test_what_a_folder_declares(rng, file):
    for name in "part.safetensors", "dense/model.safetensors":
        Path("in").mkdir(exist_ok=True)
        write(Path("in", name), {"w": X})
    Path("in/model_index.json").write_text(json.dumps({"dense": ["library", "Class"]}))
    Path("in/modules.json").write_text(json.dumps([{"path": ""}, {"path": "dense"}]))
    index = {"metadata": {"total_size": 24}, "weight_map": {"w": "part.safetensors"}}
    Path("in/model.safetensors.index.json").write_text(json.dumps(index))
    survives_mutations(rng, "in", f"in/{file}", count=400)
