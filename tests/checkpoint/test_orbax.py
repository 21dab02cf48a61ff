"""Folders that Orbax saves, against the arrays that it was given."""

import json
import os
import shutil
import subprocess
import sys
import traceback
from pathlib import Path

import numpy as np
import pytest

import xlarray as xl
from xlarray import checkpoint
from xlarray.checkpoint.storage import relay, retries
from xlarray.engine import budgets

from clusters import local_cluster
from servers import BUCKET, REPOSITORY, serving
from support import assert_same, dtype_of, run_python, survives_mutations

pytestmark = pytest.mark.usefixtures("in_empty_folder")

SCRIPT = Path(__file__).with_name("save_with_orbax.py")
X = np.arange(-24, 24, dtype=np.float32).reshape(8, 6)
EXPECTED = {
    "fp8": X.astype(dtype_of("f8e4m3fn")),
    "large": np.sqrt(np.arange(5000.0)),
    "params.a/b": (X / 4).astype(dtype_of("s4")),
    "params.layers.0.w": X,
    "params.layers.1.w": X.astype(dtype_of("bf16")),
    "step": np.array(3),
    "zeros": np.zeros(5),
}


def write_tree(folder, arrays, use_ocdbt=True, use_zarr3=False, **others):
    """Write arrays as Orbax does. `others` has the kind of each leaf that is no array."""
    tensorstore = pytest.importorskip("tensorstore")
    files = {"driver": "file", "path": f"{folder}/"}
    if use_ocdbt:
        files = {"driver": "ocdbt", "base": files, "config": {"max_inline_value_bytes": 1024}}
        files["value_data_prefix"] = "ocdbt.process_0/d/"
    context = tensorstore.Context({"file_io_sync": False})
    for name, x in arrays.items():
        spec = {"driver": "zarr3" if use_zarr3 else "zarr", "kvstore": files, "path": name}
        spec["store_data_equal_to_fill_value"] = True
        layout = tensorstore.ChunkLayout(chunk_shape=(4, 3) if x.ndim == 2 else x.shape)
        options = {"dtype": x.dtype, "shape": x.shape, "chunk_layout": layout, "context": context}
        tensorstore.open(spec, create=True, **options).result().write(x).result()
    leaves = {}
    for name, kind in (dict.fromkeys(arrays, "jax.Array") | others).items():
        keys = tuple(name.split("."))
        leaves[str(keys)] = {
            "key_metadata": [{"key": key} for key in keys],
            "value_metadata": {"value_type": kind},
        }
    metadata = {"tree_metadata": leaves, "use_ocdbt": use_ocdbt, "use_zarr3": use_zarr3}
    metadata["store_array_data_equal_to_fill_value"] = True
    (folder / "_METADATA").write_text(json.dumps(metadata))


def imitate(folder):
    """Write the folders of `save_with_orbax.py` without Orbax."""
    others = {"s": "string", "later": "placeholder", "empty": "Dict", "none": "None"}
    write_tree(folder / "ocdbt", EXPECTED, **others)
    write_tree(folder / "zarr3", EXPECTED, use_zarr3=True, **others)
    write_tree(folder / "plain", EXPECTED, use_ocdbt=False, **others)
    shutil.copytree(folder / "ocdbt", folder / "one/5/default")
    for item in "several/5/state", "several/5/ema", "keyed/5/state":
        write_tree(folder / item, {"w": X})
    write_tree(folder / "keyed/5/rng/jax_random_key", {"checkpoint": np.array([0, 7], np.uint32)})
    for run in "one", "several", "keyed":
        (folder / run / "5/_CHECKPOINT_METADATA").write_text("{}")


@pytest.fixture(scope="module", params=["imitation", pytest.param("orbax", marks=pytest.mark.slow)])
def saved(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    if request.param == "imitation":
        imitate(folder)
        return folder
    pytest.importorskip("orbax")
    done = subprocess.run([sys.executable, SCRIPT], cwd=folder, capture_output=True, timeout=600)
    assert done.returncode == 0, done.stderr.decode()
    return folder


@pytest.mark.parametrize("form", ["ocdbt", "zarr3", "plain", "one/5"])
def test_arrays_get_dotted_names(saved, form, monkeypatch):
    monkeypatch.setattr(budgets, "BAND_BYTES", 80)
    found = xl.load(saved / form)
    assert list(found) == list(EXPECTED)
    for name, x in EXPECTED.items():
        assert_same(found[name], x)
    checkpoint.convert(saved / form, "out", only="*.w", transpose="*.w", element_type="f16")
    assert os.listdir("out") == ["model.safetensors"]
    assert_same(xl.load("out")["params.layers.1.w"], X.T.astype(np.float16))
    hashes = [tensor.hash for tensor in checkpoint.inspect(saved / form, hashes=True).tensors]
    assert hashes == [xl.asliteral(x).hash() for x in EXPECTED.values()]


def test_the_items_of_a_step(saved):
    assert list(xl.load(saved / "several/5")) == ["ema.w", "state.w"]
    with pytest.raises(xl.Error, match="if they are in one of '5', give that"):
        xl.load(saved / "several")


def test_a_random_key_is_read_and_renames_nothing(saved):
    found = xl.load(saved / "keyed/5")
    assert list(found) == ["rng.jax_random_key.checkpoint", "w"]
    assert_same(found["rng.jax_random_key.checkpoint"], np.array([0, 7], np.uint32))


def edit_metadata(change):
    fields = json.loads((path := Path("in/_METADATA")).read_text())
    change(fields)
    path.write_text(json.dumps(fields))


@pytest.mark.parametrize(
    ("leaf", "reason"),
    [
        ({"value_type": "Table"}, "the handler 'Table' stored it"),
        ({"value_type": "np.ndarray", "skip_deserialize": True}, "an early Orbax"),
    ],
)
@pytest.mark.parametrize("form", ["ocdbt", "plain"])
def test_values_that_cannot_be_read_are_not_dropped(saved, form, leaf, reason):
    def add(fields):
        entry = {"key_metadata": [{"key": "odd"}], "value_metadata": leaf}
        fields["tree_metadata"]["('odd',)"] = entry
        # A handler of the user's may also store an ordinary array.
        fields["tree_metadata"]["('zeros',)"]["value_metadata"]["value_type"] = "Table"

    shutil.copytree(saved / form, "in")
    edit_metadata(add)
    with pytest.raises(xl.Error, match=f"'odd' cannot be read .{reason}"):
        checkpoint.convert("in", "out", only=["odd", "zeros"])
    checkpoint.convert("in", "out", only=["odd", "zeros"], exclude="odd")
    assert_same(xl.load("out")["zeros"], EXPECTED["zeros"])


def test_an_early_folder_must_say_that_it_left_out_zeros(saved):
    shutil.copytree(saved / "plain", "in")
    os.remove("in/zeros/0")
    edit_metadata(lambda fields: fields.pop("store_array_data_equal_to_fill_value"))
    assert_same(xl.load("in")["large"], EXPECTED["large"])
    with pytest.raises(xl.Error, match='add "store_array_data_equal_to_fill_value": false'):
        xl.load("in")["zeros"]
    edit_metadata(lambda fields: fields.update(store_array_data_equal_to_fill_value=False))
    assert_same(xl.load("in")["zeros"], EXPECTED["zeros"])


@pytest.mark.slow
def test_workers_read_their_own_boxes(saved):
    with local_cluster(2) as dask, xl.Client.from_dask(dask) as client, serving(saved) as server:
        rows = xl.NamedSharding(xl.Mesh(client.devices, {"x": 2}), ["x"])
        for source in saved / "ocdbt", f"{server.url}/ocdbt/":
            arrays = checkpoint.load_sharded(source, {"*.w": rows})
            assert len(arrays) == 2
            for name, array in arrays.items():
                assert_same(array, EXPECTED[name])


@pytest.fixture
def server(saved, monkeypatch):
    monkeypatch.setattr(retries, "PAUSES_SECONDS", (0, 0, 0))
    with serving(saved) as server:
        yield server


@pytest.mark.parametrize("form", ["ocdbt", "zarr3", "plain"])
@pytest.mark.slow
def test_redirects_are_followed(saved, server, form, monkeypatch):
    def redirect(handler, path):
        if not path.endswith("/"):
            return handler.reply(302, headers={"Location": store.url + handler.path})

    monkeypatch.setattr(relay, "_BLOCK_BYTES", 5000)
    with serving(saved) as store:
        server.intercept = redirect
        assert checkpoint.diff(f"{server.url}/{form}/", saved / form) == []


@pytest.mark.parametrize(
    ("status", "headers", "message", "attempts"),
    [
        (503, {}, "answered with 503", 4),
        (429, {"Retry-After": 7200}, "wait 7200 seconds", 1),
        (403, {}, "access was denied", 1),
    ],
)
@pytest.mark.slow
def test_a_failing_server_is_treated_as_for_any_source(server, status, headers, message, attempts):
    url = server.url.replace("://", "://someone:hunter2@") + "/plain/?signature=hunter3"
    found = xl.load(url)
    server.intercept = lambda handler, path: (
        path.endswith("/0") and handler.reply(status, b"", headers)
    )
    server.requests.clear()
    with pytest.raises(xl.Error, match=f"^{server.url}/plain/large/0: .*{message}") as refusal:
        found["large"]
    assert "hunter" not in "".join(traceback.format_exception(refusal.value))
    assert server.requests == ["/plain/large/0?signature=hunter3"] * attempts
    server.intercept = lambda handler, path: False
    assert_same(found["large"], EXPECTED["large"])


@pytest.mark.slow
def test_a_lost_chunk_behind_a_url_is_named(server):
    server.intercept = lambda handler, path: path.endswith("large/0") and handler.reply(404)
    with pytest.raises(xl.Error, match=r"'large': .*NOT_FOUND.*large/0.? is missing"):
        xl.load(f"{server.url}/plain/")["large"]


@pytest.mark.slow
def test_a_server_without_validators_gives_only_the_listing(server):
    server.validators = lambda method, tag: {}
    assert len(checkpoint.inspect(f"{server.url}/ocdbt/").tensors) == len(EXPECTED)
    server.sent.clear()
    with pytest.raises(xl.Error, match="download the file first"):
        checkpoint.convert(f"{server.url}/ocdbt/", "out", only="large")
    assert os.listdir() == []
    assert max(stop - start for _, start, stop in server.sent) <= 4096


@pytest.mark.slow
def test_the_relay_is_not_asked_for_through_a_proxy(saved, server):
    url = server.url.replace("127.0.0.1", "localhost") + "/ocdbt/"
    code = f"print(xl.checkpoint.diff({url!r}, {str(saved / 'ocdbt')!r}))"
    with serving(".") as proxy:
        assert run_python(code, http_proxy=proxy.url, no_proxy="localhost") == "[]"
    assert proxy.requests == []


@pytest.mark.slow
def test_behind_a_url(saved):
    with serving(saved) as server:
        urls = [f"{server.url}/ocdbt/", f"s3://{BUCKET}/zarr3", f"hf://{REPOSITORY}/plain"]
        code = f"""
            from xlarray import checkpoint
            print([checkpoint.diff(url, {str(saved / "ocdbt")!r}) for url in {urls}])
        """
        assert run_python(code, **server.environment) == "[[], [], []]"


@pytest.mark.parametrize(
    ("form", "lost", "message"),
    [
        ("plain", "params.layers.0.w/1.0", "'params.layers.0.w': tensorstore cannot read it"),
        ("plain", "zeros/.zarray", "'zeros': tensorstore cannot read it"),
        ("ocdbt", "ocdbt.process_0/d/*", "tensorstore cannot read it"),
        ("ocdbt", "_METADATA", "_METADATA is missing"),
    ],
)
def test_nothing_that_is_lost_reads_as_zeros(saved, form, lost, message):
    shutil.copytree(saved / form, "in")
    for path in Path("in").glob(lost):
        path.unlink()
    with pytest.raises(xl.Error, match=f"^in: .*{message}"):
        dict(xl.load("in"))


def test_an_item_that_lost_its_metadata_is_missed(saved):
    shutil.copytree(saved / "several/5", "in")
    os.remove("in/ema/_METADATA")
    with pytest.raises(xl.Error, match="in/ema: _METADATA is missing"):
        xl.load("in")


def test_a_folder_that_is_replaced_meanwhile_is_an_error(saved):
    def replace(done, total):
        if not os.path.exists("old"):
            os.rename("in", "old")
            shutil.copytree("old", "in", copy_function=shutil.copy)

    shutil.copytree(saved / "plain", "in")
    with pytest.raises(xl.Error, match="changed while it was being read"):
        checkpoint.convert("in", "out", only="*.w", progress=replace)


def test_other_files_come_along(saved):
    shutil.copytree(saved / "plain", "in")
    Path("in/tokenizer.json").write_text("{}")
    checkpoint.convert("in", "out", only="*.w")
    assert sorted(os.listdir("out")) == ["model.safetensors", "tokenizer.json"]


def test_limits(saved):
    shutil.copytree(saved / "plain", "in")
    array = json.loads((path := Path("in/zeros/.zarray")).read_text())
    path.write_text(json.dumps(array | {"chunks": [2**40]}))
    with pytest.raises(xl.Error, match=r"a chunk of f64\[5\] would take"):
        xl.load("in")
    tree = Path("in/_METADATA")
    tree.write_text(tree.read_text().replace('"key": "zeros"', '"key": "../zeros"'))
    with pytest.raises(xl.Error, match="lies outside the folder"):
        xl.load("in")


def test_the_extra_is_named(monkeypatch):
    Path("_METADATA").write_text("{}")
    monkeypatch.setitem(sys.modules, "tensorstore", None)
    with pytest.raises(xl.Error, match=r"pip install 'xlarray\[orbax\]'"):
        xl.load(".")


@pytest.mark.parametrize(
    ("form", "file"),
    [
        ("plain", "_METADATA"),
        ("plain", "params.layers.0.w/.zarray"),
        ("plain", "params.layers.0.w/0.1"),
        ("zarr3", "manifest.ocdbt"),
    ],
)
@pytest.mark.slow
def test_mutations(rng, saved, form, file):
    shutil.copytree(saved / form, "in")
    survives_mutations(rng, "in", f"in/{file}", count=150)
