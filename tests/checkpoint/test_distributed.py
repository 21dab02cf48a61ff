"""What four torch ranks save, against the whole tensors that they started from."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import xlarray as xl
from xlarray import checkpoint
from xlarray.engine import budgets

from model_files import assert_holds, read, write
from servers import serving
from support import assert_same, dtype_of, survives_mutations
from torch_files import tensor, torch_bytes
from torch_ranks import imitate, save_dcp

pytestmark = [
    pytest.mark.usefixtures("in_empty_folder"),
    pytest.mark.filterwarnings("ignore:.*do not record how many ranks"),
]

SCRIPT = Path(__file__).with_name("save_with_torch.py")
FORMS = "dcp", "apart", "inner", "shards", "fsdp"


@pytest.fixture(scope="module", params=["imitation", pytest.param("torch", marks=pytest.mark.slow)])
def saved(request, tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("saved"), np.random.default_rng(0)
    names = "rows", "grid", "twice", "same", "submesh"
    tensors = {name: rng.standard_normal((7, 11), np.float32) for name in names}
    tensors["strided"] = rng.standard_normal((8, 3), np.float32)
    tensors["few"] = rng.standard_normal((1, 5)).astype(dtype_of("bf16"))
    write(folder / "whole", tensors | {"step": np.int64(3)})
    if request.param == "imitation":
        imitate(folder, read(folder / "whole"))
        return folder
    pytest.importorskip("torch")
    done = subprocess.run([sys.executable, SCRIPT], cwd=folder, capture_output=True, timeout=600)
    assert done.returncode == 0, done.stderr.decode()
    return folder


@pytest.mark.usefixtures("either_size")
@pytest.mark.parametrize("form", FORMS)
def test_ranks_open_as_whole_tensors(saved, form, monkeypatch):
    monkeypatch.setattr(budgets, "BAND_BYTES", 200)
    whole = read(saved / "whole")
    is_counted = form not in ("apart", "shards")
    if not is_counted:
        with pytest.raises(xl.Error, match=r"do not record how many ranks.*--ways 4"):
            checkpoint.convert(saved / form, "out")
        with pytest.raises(xl.Error, match="5 ranks were expected"):
            checkpoint.convert(saved / form, "out", ways=5)
    checkpoint.convert(saved / form, "out", ways=None if is_counted else 4)
    assert os.listdir("out") == ["model.safetensors"]
    assert_holds("out/model.safetensors", whole)
    assert xl.load("out").metadata == {"format": "pt"}
    checkpoint.split(saved / form if is_counted else "out", "ranks", ways=3, rules="grid=1")
    assert checkpoint.diff("ranks", saved / form) == []
    assert checkpoint.inspect(saved / form).ways == 4


@pytest.mark.slow
@pytest.mark.usefixtures("either_size")
@pytest.mark.parametrize("form", FORMS)
def test_devices_read_their_own_boxes(saved, form):
    whole = read(saved / "whole")
    with xl.Client(2) as client, serving(saved) as server:
        columns = xl.NamedSharding(xl.Mesh(client.devices, {"x": 2}), [None, "x"])
        for source in saved / form, f"{server.url}/{form}/":
            assert_same(
                checkpoint.load_sharded(source, {"twice": columns})["twice"], whole["twice"]
            )


def test_chunks_of_one_length_are_each_read_in_their_own_order():
    x = np.arange(8, dtype=np.float32).reshape(4, 2)
    save_dcp(Path("in"), {"w": x}, {0: {"w": (x[:2], (0, 0))}, 1: {"w": (x[2:], (2, 0))}})
    turned = torch_bytes(tensor("0", 4, (2, 2), (1, 2)), {"0": x[2:].T})
    Path("in/__1_0.distcp").write_bytes(turned)
    assert_same(xl.load("in")["w"], x)


@pytest.mark.parametrize("rank", [1, 3])
@pytest.mark.parametrize("form", FORMS)
def test_a_missing_rank_is_named_with_its_hole(saved, form, rank):
    shutil.copytree(saved / form, "in")
    files = sorted(path for path in Path("in").iterdir() if "metadata" not in path.name)
    files[rank].unlink()
    with pytest.raises(xl.Error, match=r"tensor '\w+': .*\[\d+:\d+, \d+:\d+\]"):
        checkpoint.inspect("in")


def test_a_rank_that_holds_only_replicas_is_missed_too(saved):
    shutil.copytree(saved / "own", "in")
    os.remove("in/model_world_size_4_rank_3.pt")
    with pytest.raises(xl.Error, match="the file of rank 3 is missing"):
        xl.load("in")


@pytest.mark.parametrize(
    ("form", "lost", "message"),
    [
        ("stages", "__1[._]*", "the file of rank 1 is missing"),
        ("stages", "__3.metadata", "the file of rank 3 is missing"),
        ("files", "*-00002-of-*", "only 1 of the 2 files"),
    ],
)
def test_a_lost_file_of_whole_tensors_is_missed(saved, form, lost, message):
    shutil.copytree(saved / form, "in")
    assert len(xl.load("in")) > 1
    for path in Path("in").glob(lost):
        path.unlink()
    with pytest.raises(xl.Error, match=message):
        xl.load("in")


@pytest.mark.parametrize("name", ["ckpt_{}_of_4.pt", "rank_{}.pkl", "{}.pt"])
def test_ranks_may_have_any_names(saved, name):
    os.mkdir("in")
    for rank, path in enumerate(sorted((saved / "fsdp").iterdir())):
        shutil.copy(path, Path("in", name.format(rank)))
    assert checkpoint.diff("in", saved / "whole") == []


def test_arrays_inside_other_values_are_refused_unless_left_out(saved, tmp_path):
    result = tmp_path / "out.safetensors"
    with pytest.raises(xl.Error, match="'array', 'pair' cannot be read"):
        checkpoint.convert(saved / "odd", result)
    checkpoint.convert(saved / "odd", result, exclude=["array", "pair"])
    assert list(xl.load(result)) == ["w"]


def test_safetensors_shards_cannot_vouch_for_their_last_rank(saved):
    with pytest.warns(RuntimeWarning, match="a lost last one can go unnoticed; there are 4"):
        xl.load(saved / "shards")


def test_sharded_tensors_and_shards_in_several_pieces(saved):
    for name, literal in (found := xl.load(saved / "older")).items():
        assert_same(literal, read(saved / "whole")[name])
    assert len(found) == 2


def test_the_optimiser_s_ranks_stay_behind(saved):
    checkpoint.convert(saved / "trainer", "out")
    assert not list(Path("out").glob("optim*"))
    assert checkpoint.diff("out", saved / "whole") == []


def test_what_cannot_be_joined_is_refused(saved):
    with pytest.raises(xl.Error, match="'w': it is placed as 'Partial'"):
        xl.load(saved / "partial")
    with pytest.raises(xl.Error, match=r"one rank's shard, without \[.*give the folder"):
        xl.load(saved / "fsdp/model_world_size_4_rank_0.pt")
    with pytest.raises(xl.Error, match=r"'seed': its replicas .* disagree; .*--except"):
        checkpoint.convert(saved / "own", "out", exclude="queue")
    with pytest.raises(xl.Error, match=r"'queue': it is f32\[1\] in .*--except"):
        checkpoint.convert(saved / "own", "out", exclude="seed")
    checkpoint.convert(saved / "own", "out", exclude=["seed", "queue"])


def test_an_unfinished_or_mixed_up_folder_is_refused(saved):
    shutil.copytree(saved / "dcp", "in")
    data = Path("in/__0_0.distcp").read_bytes()
    Path("in/__0_0.distcp").write_bytes(data[:-100])
    with pytest.raises(xl.Error, match=r"__0_0\.distcp: the file is cut short"):
        xl.load("in")
    Path("in/__0_0.distcp").write_bytes(bytes(len(data)))
    with pytest.raises(xl.Error, match=r"__0_0\.distcp: tensor"):
        checkpoint.convert("in", "out")
    os.remove("in/.metadata")
    with pytest.raises(xl.Error, match=r"\.metadata is missing"):
        xl.load("in")


@pytest.mark.parametrize(
    ("form", "file"),
    [
        ("dcp", ".metadata"),
        ("dcp", "__1_0.distcp"),
        ("shards", "shard-00002-model-00001-of-00001.safetensors"),
        ("fsdp", "model_world_size_4_rank_1.pt"),
        ("older", "model_world_size_4_rank_1.pt"),
    ],
)
@pytest.mark.slow
def test_mutations(rng, saved, form, file):
    shutil.copytree(saved / form, "in")
    survives_mutations(rng, "in", f"in/{file}", count=300)
