"""Trees are saved and restored."""

import collections
import json
import math
import random
import sys

import numpy as np
import pytest
import safetensors.numpy

import xlarray as xl
from xlarray import checkpoint
from xlarray.checkpoint.formats import files
from xlarray.engine import budgets

from servers import serving
from support import assert_same, dtype_of, random_array, run_python

Moments = collections.namedtuple("Moments", "mean count")

# Saved trees, version 1. These bytes must open in every release.
STORED_RECORD = (
    '{"version":1,"tree":{"dict":[["model",{"ordered_dict":[["w",{"array":"model.w","library":'
    '"numpy"}]]}],["opt",{"tuple":[{"named_tuple":[["mean",{"array":"opt.0.mean","library":'
    '"numpy_scalar"}],["count",3]],"class":"gone:Moments"},null]}],[7,{"list":[true,-0.5,{"float":'
    '"-inf"},{"complex":[1.0,2.0]},"\\u00e9"]}],[{"tuple":[1,"a"]},{"counter":[[30,2]]}]]}}'
)
STORED_HEADER = (
    b'{"__metadata__":{"xlarray.tree":%s},"opt.0.mean":{"dtype":"F32","shape":[],"data_offsets":'
    b'[0,4]},"model.w":{"dtype":"I16","shape":[2],"data_offsets":[4,8]}}'
) % json.dumps(STORED_RECORD).encode()
STORED_HEADER += b" " * (-len(STORED_HEADER) % 8)
STORED = len(STORED_HEADER).to_bytes(8, "little") + STORED_HEADER + b"\0\0\xc0\x3f\1\0\xfe\xff"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.safetensors"


def with_record(path, tree, tensors=None, version=1):
    text = json.dumps({"version": version, "tree": tree})
    safetensors.numpy.save_file(tensors or {}, path, {"xlarray.tree": text})


def test_stored_bytes_open_and_are_written_again(path):
    path.write_bytes(STORED)
    tree = xl.restore(path)
    assert list(tree) == ["model", "opt", 7, (1, "a")]
    assert type(tree["model"]) is collections.OrderedDict
    assert_same(tree["model"]["w"], np.int16([1, -2]))
    assert repr(tree["opt"]) == "(Moments(mean=np.float32(1.5), count=3), None)"
    assert repr(tree[7]) == "[True, -0.5, -inf, (1+2j), 'é']"
    assert repr(tree[1, "a"]) == "Counter({30: 2})"
    type(tree["opt"][0]).__module__ = "gone"
    xl.save(path, tree)
    assert path.read_bytes() == STORED


def random_tree(rng, depth):
    values = [None, True, 0, -(2**100), 0.1, -0.0, math.inf, math.nan, 1j, "", "\ud800\n"]
    values += [np.int8(3), np.bool_(True), np.float64(2), rng.random((2, 3)).T, np.zeros((0, 2))]
    if not depth or rng.random() < 0.2:
        return values[rng.integers(len(values))]
    children = [random_tree(rng, depth - 1) for _ in range(rng.integers(4))]
    keyed = list(zip(["z", 5, ("a", None)], children, strict=False))
    made = [children, tuple(children), dict(keyed), collections.OrderedDict(keyed)]
    return [*made, Moments(children, None)][rng.integers(5)]


@pytest.mark.parametrize("name", ["a.safetensors", "folder/"])
def test_any_tree_comes_back_as_it_was(rng, tmp_path, name):
    for _ in range(40):
        tree = {0: random_tree(rng, 4)}
        xl.save(target := f"{tmp_path}/{name}", tree)
        assert repr(xl.restore(target)) == repr(xl.restore(target, tree)) == repr(tree)
    xl.save(target, [Moments(1, 2)])
    assert type(xl.restore(target)[0]) is Moments


def test_random_states_survive(path):
    python, numpy = random.Random(1), np.random.default_rng(1)
    xl.save(path, {"python": python.getstate(), "numpy": numpy.bit_generator.state})
    expected, found = (python.random(), numpy.random()), xl.restore(path)
    python.setstate(found["python"])
    numpy.bit_generator.state = found["numpy"]
    assert (python.random(), numpy.random()) == expected


def test_a_flat_mapping_is_a_plain_safetensors_file(path):
    tensors = {"w": np.ones((2, 3), np.float32), "step": 7, "betas": (0.5, 0.25)}
    plain = {name: np.array(value) for name, value in tensors.items()}
    for save in xl.save, lambda *given: xl.save_async(*given).result():
        save(path, tensors)
        assert b"xlarray" not in path.read_bytes()
        assert repr(sorted(safetensors.numpy.load_file(path).items())) == repr(
            sorted(plain.items())
        )
    assert repr(xl.restore(path)) == repr(dict(sorted(plain.items())))
    assert repr(xl.restore(path, {"step": 0, "betas": []})) == "{'step': 7, 'betas': [0.5, 0.25]}"


def test_a_list_of_arrays_is_not_stacked(path):
    xl.save(path, {"layers": [np.ones(2), np.ones(2)]})
    assert list(xl.load(path)) == ["layers.0", "layers.1"]


def test_what_cannot_be_saved_is_named(path):
    cycle = []
    cycle.append(cycle)
    deep = 0
    for _ in range(65):
        deep = {"a": deep}
    for tree, message in [
        ({"a": {"b": 1}, "a.b": np.ones(2)}, r"\['a'\]\['b'\] and \['a.b'\] would both be named"),
        ({1: None, "1": None}, "would both be named '1'"),
        ({"a": {"f": print}}, "'a.f': expected an array"),
        ({"a": {b"key": 1}}, "a key is text"),
        ({"a": [np.zeros(2, np.complex128)]}, "'a.0': safetensors cannot hold c128"),
        ({"a": [None, cycle]}, "nests at most 64"),
        (deep, "nests at most 64"),
        (np.ones(2), "expected a mapping"),
    ]:
        for save in xl.save, xl.save_async:
            with pytest.raises(xl.Error, match=message):
                save(path, tree)
    with pytest.raises(xl.Error, match="cannot hold a tree"):
        xl.save(path.with_suffix(".npy"), {"a": {"b": np.ones(2)}})
    assert not any(path.parent.iterdir())


@pytest.mark.parametrize(
    "tree",
    [
        [],
        {"set": []},
        {"dict": [["a"]]},
        {"dict": [[{"list": []}, 1]]},
        {"dict": [["a", 1], ["a", 2]]},
        {"float": "1"},
        {"complex": ["a", 1.0]},
        {"named_tuple": [["a", 1]], "class": "os:a; b"},
        {"array": 1, "library": "numpy"},
        json.loads('{"list":[' * 200 + "]}" * 200),
    ],
)
def test_a_damaged_record_is_refused(path, tree):
    with_record(path, tree)
    with pytest.raises(xl.Error, match="damaged"):
        xl.restore(path)


def test_a_record_runs_nothing_and_has_a_version(path):
    with_record(path, {"named_tuple": [["command", "exit 1"]], "class": "os:system"})
    assert repr(xl.restore(path)) == "system(command='exit 1')"
    with_record(path, {"list": [{"array": "w", "library": "this"}]}, {"w": np.ones(1)})
    assert type(xl.restore(path)[0]) is np.ndarray
    assert "this" not in sys.modules
    with_record(path, None, version=2)
    with pytest.raises(xl.Error, match="version 2"):
        xl.restore(path)


def test_a_record_that_no_longer_fits_its_tensors_loses_none(path):
    with_record(path, {"dict": [["a", {"dict": []}]]}, {"a.scale": np.ones(1)})
    for like in None, {"a": {}}:
        with pytest.raises(xl.Error, match=r"'a\.scale', but no record"):
            xl.restore(path, like)
    assert xl.restore(path, {"a": {"scale": np.zeros(1)}})["a"]["scale"] == 1


@pytest.mark.parametrize("batch", [64, 1000, 1 << 20])
@pytest.mark.parametrize("source", ["file", "url", "ranks"])
def test_targets_are_filled_in_any_layout(rng, path, monkeypatch, batch, source):
    monkeypatch.setattr(budgets, "BATCH_BYTES", batch)
    kinds = ["f32", "bf16", "s8", "pred", "f4e2m1fn"] * 3
    shapes = [(4 * int(rng.integers(1, 5)), int(rng.integers(12))) for _ in kinds]
    saved = [random_array(rng, *pair) for pair in zip(kinds, shapes, strict=True)]
    xl.save(path, saved)
    targets = [
        lambda shape: np.zeros(shape),
        lambda shape: np.zeros(shape[::-1], np.float32).T,
        lambda shape: np.zeros((2 * shape[0], shape[1]), np.float32)[::-2],
        lambda shape: np.zeros(shape, ">f8"),
        lambda shape: xl.Literal(f"f32[{shape[0]},{shape[1]}]{{0,1:T(2,4)}}"),
    ]
    like = [targets[rng.integers(len(targets))](shape) for shape in shapes]
    if source == "ranks":
        checkpoint.split(path, path := path.parent / "ranks", ways=2, rules="*=0")
    with serving(path.parent) as server:
        found = xl.restore(f"{server.url}/{path.name}" if source == "url" else path, like)
    for ours, target, expected in zip(found, like, saved, strict=True):
        assert ours is target
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(np.asarray(ours, float), expected.astype(float))


def test_nothing_changes_unless_all_fits(path):
    xl.save(path, {"a": {"w": np.ones(3), "n": np.int64([1])}, "z": np.ones(2), "step": 1})
    frozen = np.zeros(2)
    frozen.flags.writeable = False
    for wrong, message in [
        ({"z": np.zeros(3)}, r"'z': it is f64\[2\], but `like` has dimensions \[3\]"),
        ({"z": 0.0}, r"`like` has dimensions \[\]"),
        ({"y": np.zeros(2)}, r"it lacks 'y'; it has 'a\.n', 'z'"),
        ({"epoch": 0}, "it lacks 'epoch'"),
        ({"loses": [], "optimiser": {}, "n": None}, "it lacks 'loses', 'n', 'optimiser'"),
        ({"z": frozen}, "'z': the target is read-only"),
        ({"z": np.zeros(2, int)}, "fractions"),
        ({"z": print}, "'z': expected an array"),
        ({"a.w": np.zeros(3)}, r"two leaves have the name 'a\.w'"),
    ]:
        like = {"a": {"w": np.zeros(3)}} | wrong
        with pytest.raises(xl.Error, match=message):
            xl.restore(path, like)
        assert not like["a"]["w"].any()


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (np.float32([1, 7e4]), "f16"),
        (np.int64([1, 2**31]), "s32"),
        (np.int8([1, -1]), "u64"),
        (np.float64([1, 1e300]), "c64"),
    ],
)
def test_a_cast_that_overflows_is_an_error(path, values, kind):
    xl.save(path, {"w": values, "fits": values[:1]})
    device = xl.Client().devices[0]
    for like in (
        lambda size: np.zeros(size, dtype_of(kind)),
        lambda size: xl.device_put(np.zeros(size, dtype_of(kind)), device),
    ):
        assert np.asarray(xl.restore(path, {"fits": like(1)})["fits"]) == 1
        with pytest.raises(xl.Error, match=f"'w': some of its .* do not fit {kind}"):
            xl.restore(path, {"w": like(2)})


def test_other_leaves_become_what_was_saved_there(path):
    optimizer = {"state": {0: {"mean": np.ones(2)}}, "groups": [{"rate": 0.1, "params": [0, 1]}]}
    xl.save(path, {"optimizer": optimizer, "losses": [3.0, 2.0], "step": 9, "n": np.int32(4)})
    fresh = {"state": {}, "groups": [{"rate": 1.0, "params": []}]}
    like = {"optimizer": fresh, "losses": [], "step": np.zeros((), np.int32), "n": 0}
    expected = {"optimizer": optimizer, "losses": [3.0, 2.0], "step": np.array(9, np.int32), "n": 4}
    assert repr(xl.restore(path, like)) == repr(expected)


def test_no_container_is_cut_short(path):
    deque, counter = collections.deque, collections.Counter
    saved = {
        "window": deque([1.0, 2.0], 5),
        "seen": counter(a=2, b=1),
        "means": [np.float64(1)] * 2,
    }
    xl.save(path, saved | {"layers": [np.ones(1)] * 3})
    for like in (
        {"window": deque(maxlen=5), "seen": counter(), "means": []},
        {"window": deque([0.0], 5), "seen": counter(a=1), "means": [np.float64(0)]},
    ):
        assert repr(xl.restore(path, like)) == repr(saved)
    with pytest.raises(xl.Error, match="'layers' has 3 members, but `like` has 2"):
        xl.restore(path, {"layers": [np.zeros(1), np.zeros(1)]})
    assert len(xl.restore(path, {"layers": []})["layers"]) == 3
    xl.save(path, flat := {"window": saved["window"], "narrow": [dtype_of("bf16").type(1)] * 2})
    assert list(xl.load(path)) == ["narrow", "window"]
    assert xl.restore(path, flat | {"bias": None}) == flat | {"bias": None}


def test_a_conversion_keeps_the_record_only_while_it_is_true(path):
    xl.save(path, {"model": {"w": np.ones(2)}, "moment": np.ones(2), "step": 3})
    checkpoint.convert(path, cast := path.with_name("b.safetensors"), element_type="f16")
    assert xl.restore(cast)["step"] == 3
    checkpoint.convert(path, part := path.with_name("c.safetensors"), only="model.*")
    assert list(xl.restore(part)) == ["model.w"]


def test_a_folder_that_is_replaced_meanwhile_is_opened_again(tmp_path, monkeypatch):
    def save(value):
        xl.save(f"{tmp_path}/state/", [xl.device_put([value] * 2, halves)])

    def open_and_replace(location):
        found = open_file(location)
        if waiting:
            save(waiting.pop())
        return found

    halves = xl.GspmdSharding(xl.Client(2).devices, "{devices=[2]<=[2]}")
    save(1)
    waiting, open_file = [2], files.open_file
    monkeypatch.setattr(files, "open_file", open_and_replace)
    assert xl.restore(tmp_path / "state") == [xl.asliteral([2, 2])]


def test_tied_targets_need_one_tensor_or_equal_ones(path):
    xl.save(path, {"embed": np.ones(3), "twin": np.ones(3), "other": np.zeros(3)})
    tied = np.zeros(3, np.float32)
    assert xl.restore(path, {"head": tied[:], "embed": tied, "twin": tied})["head"].all()
    with pytest.raises(xl.Error, match="'embed' and 'other' differ"):
        xl.restore(path, {"embed": tied, "other": tied})


@pytest.mark.parametrize("scheme", ["fp8", "w4a16"])
def test_a_quantised_weight_gives_its_values_or_its_planes(rng, tmp_path, scheme):
    name, weight = "model.layers.0.mlp.up_proj.weight", rng.standard_normal((128, 128), np.float32)
    (tmp_path / "model").mkdir()
    (tmp_path / "model/config.json").write_text('{"model_type": "unheard_of"}')
    xl.save(tmp_path / "model/model.safetensors", {name: weight})
    checkpoint.convert(tmp_path / "model", small := tmp_path / "q", quantize=scheme, by_names=True)
    checkpoint.convert(small, tmp_path / "back.safetensors", dequantize=True, element_type="f32")
    found = xl.restore(small, {name: np.zeros_like(weight)})[name]
    assert_same(found, np.asarray(xl.load(tmp_path / "back.safetensors")[name]))
    assert np.abs(found - weight).max() < 0.5
    narrow = xl.restore(small, {name: np.zeros(weight.shape, dtype_of("f8e4m3fn"))})[name]
    assert_same(narrow, found.astype(narrow.dtype))
    planes = {key: np.asarray(one) for key, one in xl.load(small).items()}
    for key, plane in xl.restore(small, {k: np.zeros_like(v) for k, v in planes.items()}).items():
        assert_same(plane, planes[key])


def test_a_folder_replaces_only_an_earlier_one(tmp_path):
    for step in 1, 2:
        xl.save(f"{tmp_path}/state/", {"w": [np.ones(2)], "step": step})
    assert xl.restore(tmp_path / "state")["step"] == 2
    (tmp_path / "state/notes.txt").write_text("mine")
    with pytest.raises(xl.Error, match=r"notes\.txt"):
        xl.save(tmp_path / "state", {"step": 3})
    assert [one.name for one in tmp_path.iterdir()] == ["state"]


def test_torch_gets_its_own_tensors_back(path):
    torch = pytest.importorskip("torch")
    kinds = torch.bfloat16, torch.bool, torch.float8_e4m3fn, torch.int64
    saved = [torch.arange(6).reshape(2, 3).to(kind).T for kind in kinds]
    saved += [torch.nn.Parameter(torch.ones(2)), torch.tensor(3.0), torch.zeros(0, 2)]
    xl.save(path, {"all": saved, "size": saved[0].shape})
    found = xl.restore(path)
    assert found["size"] == (3, 2)
    for ours, theirs in zip(found["all"], saved, strict=True):
        assert (ours.dtype, ours.tolist()) == (theirs.dtype, theirs.tolist())
        ours.zero_()
    torch.save({"w": torch.ones(2)}, path.with_suffix(".pt"))
    assert torch.equal(xl.restore(path.with_suffix(".pt"))["w"], torch.ones(2))
    without = f"import sys; sys.modules['torch'] = None; print(xl.restore({str(path)!r})['all'][4])"
    assert run_python(without) == "[1. 1.]"


def test_autograd_hears_of_a_restored_weight(path):
    torch = pytest.importorskip("torch")
    layer = torch.nn.Linear(2, 2)
    xl.save(path, layer.state_dict())
    loss = layer(torch.ones(2, requires_grad=True)).sum()
    xl.restore(path, layer.state_dict())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with pytest.raises(xl.Error, match=r"'weight'.*no values"):
        xl.restore(path, layer.to("meta").state_dict())


def test_jax_nodes_keys_and_shardings(path):
    pytest.importorskip("jax")
    code = f"""
        import dataclasses, os
        os.environ["JAX_NUM_CPU_DEVICES"] = "4"
        import jax, jax.numpy as jnp

        @jax.tree_util.register_dataclass
        @dataclasses.dataclass
        class State:
            w: object
            key: object
            step: object
            apply: object = dataclasses.field(metadata={{"static": True}})

        mesh = jax.make_mesh((2, 2), ("x", "y"))
        on = lambda *spec: jax.NamedSharding(mesh, jax.P(*spec))
        w, key = np.arange(32.0, dtype="f4").reshape(4, 8), jax.random.key(3, impl="rbg")
        xl.save(path := {str(path)!r}, State(jax.device_put(w, on("x", "y")), key, 5, print))
        assert list(xl.load(path)) == ["key", "w"]
        plain = xl.restore(path)
        assert isinstance(plain["w"], jax.Array) and plain["key"] == key and plain["step"] == 5

        abstract = jax.ShapeDtypeStruct((4, 8), jnp.bfloat16, sharding=on(None, "y"))
        for like in abstract, jax.device_put(jnp.zeros((4, 8), jnp.bfloat16), on(("y", "x"))):
            keys = jax.eval_shape(lambda: key) if like is abstract else jax.random.fold_in(key, 1)
            found = xl.restore(path, State(like, keys, jnp.int32(0), len))
            assert found.apply is len and found.key == key
            assert (found.w.sharding, found.w.dtype) == (like.sharding, like.dtype)
            assert np.array_equal(jax.jit(jnp.add)(found.w, found.step), w + 5)

        assert xl.restore(path, State(like, key, jnp.asarray(0), len)).step.weak_type
        nowhere = jax.NamedSharding(mesh.abstract_mesh, jax.P())
        odd = jax.ShapeDtypeStruct((4, 8), "f4", sharding=nowhere)
        for wrong in {{"key": jax.random.key(0, impl="unsafe_rbg")}}, {{"w": odd}}:
            try:
                xl.restore(path, wrong)
            except xl.Error:
                continue
            raise AssertionError(wrong)

        with jax.enable_x64():
            xl.save(path, [jnp.ones(2, jnp.float64)])
        try:
            xl.restore(path)
        except xl.Error as error:
            print(error)
    """
    assert run_python(code).endswith("enable jax_enable_x64")
