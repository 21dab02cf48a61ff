"""Files of torch.save, against torch."""

import argparse
import collections
import os
import zipfile
from pathlib import Path

import numpy as np
import pytest

import xlarray as xl
from xlarray import checkpoint
from xlarray.engine import budgets

from support import run_python

torch = pytest.importorskip("torch")
safetensors = pytest.importorskip("safetensors.torch")
pytestmark = pytest.mark.usefixtures("in_empty_folder")

TYPES = """bool int8 int16 int32 int64 uint8 float16 bfloat16 float32 float64 complex64"""
NEWER_TYPES = """uint16 uint32 uint64 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz
    float8_e8m0fnu float4_e2m1fn_x2"""
FORMS = {
    "zipped": {},
    "legacy": {"_use_new_zipfile_serialization": False},
    "protocol 5": {"pickle_protocol": 5},
    "legacy protocol 4": {"_use_new_zipfile_serialization": False, "pickle_protocol": 4},
}


def bits(tensor):
    plain = tensor.detach().resolve_conj().resolve_neg()
    return plain.contiguous().reshape(-1).view(torch.uint8).tolist() if tensor.numel() else []


def assert_converts(source, expected):
    checkpoint.convert(source, "out.safetensors")
    found = safetensors.load_file("out.safetensors")
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        assert bits(found[name]) == bits(tensor), name
    assert dict(xl.load(source)) == dict(xl.load("out.safetensors"))


@pytest.mark.parametrize("form", FORMS)
def test_every_type(rng, form):
    tensors = {}
    for name in f"{TYPES} {NEWER_TYPES}".split():
        noise = rng.integers(0, 2 if name == "bool" else 256, (5, 48), np.uint8)
        tensors[name] = torch.from_numpy(noise).view(getattr(torch, name))[1:, 1:]
    torch.save(tensors, "in.pt", **FORMS[form])
    assert_converts(
        "in.pt", {name: x.view(torch.uint8).clone().view(x.dtype) for name, x in tensors.items()}
    )


@pytest.mark.usefixtures("as_if_large")
@pytest.mark.parametrize("form", ["zipped", "legacy", "deflated"])
def test_any_view_of_a_storage(rng, monkeypatch, form):
    monkeypatch.setattr(budgets, "BAND_BYTES", 400)
    monkeypatch.setattr(budgets, "WINDOW_BYTES", 300)
    storage, views = torch.from_numpy(rng.standard_normal(4000, np.float32)), {}
    for number in range(60):
        dimensions = rng.integers(0 if number % 9 == 0 else 1, 9, rng.integers(0, 5)).tolist()
        strides = rng.choice([0, 1, 1, 2, 8, 64, 99], len(dimensions)).tolist()
        views[str(number)] = storage.as_strided(dimensions, strides, int(rng.integers(500)))
    torch.save(views, "in.pt", **FORMS.get(form, {}))
    if form == "deflated":
        with (
            zipfile.ZipFile("in.pt") as old,
            zipfile.ZipFile("new", "w", zipfile.ZIP_DEFLATED) as new,
        ):
            for name in reversed(old.namelist()):
                new.writestr(name, old.read(name))
        os.replace("new", "in.pt")
    assert_converts(
        "in.pt", {name: x.clone(memory_format=torch.contiguous_format) for name, x in views.items()}
    )


def test_operations_that_torch_put_off_are_done():
    x = torch.complex(torch.arange(6.0), torch.ones(6))
    tensors = {"conjugate": x.conj(), "negative": x.clone()._neg_view()}
    torch.save(tensors, "in.pt")
    assert_converts("in.pt", tensors)


class Settings(dict):
    pass


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize("form", FORMS)
def test_nested_tensors_get_dotted_names(form):
    layer = torch.nn.Linear(4, 3)
    optimizer = torch.optim.Adam(layer.parameters())
    layer(torch.ones(4)).sum().backward()
    optimizer.step()
    layer.bias.note = "an attribute"
    one = torch.ones(1)
    state = {
        "model": dict(layer.named_parameters()),
        "optimizer": optimizer.state_dict(),
        "other": [3, np.float64(1), argparse.Namespace(rate=1), {1, 2}, b"x", (None, one)],
        7: Settings(a=one.as_subclass(Tagged), b=collections.defaultdict(list, c=[one])),
    }
    state["itself"] = state
    torch.save(state, "in.ckpt", **FORMS[form])
    moments = optimizer.state_dict()["state"]
    assert_converts(
        "in.ckpt",
        {"model.weight": layer.weight, "model.bias": layer.bias}
        | {f"optimizer.state.{n}.{key}": x for n in moments for key, x in moments[n].items()}
        | dict.fromkeys(["other.5.1", "7.a", "7.b.c.0"], one),
    )


@pytest.mark.filterwarnings("ignore:Couldn't retrieve source", "ignore:.*torch.jit")
@pytest.mark.parametrize("form", [*FORMS, "script"])
def test_a_whole_module_gives_its_state_dict(form):
    model = torch.nn.Sequential(torch.nn.Linear(2, 3, bias=False), torch.nn.BatchNorm1d(3))
    if form == "script":
        torch.jit.script(model).save("in.pt")
    else:
        model.register_buffer("cache", torch.ones(2), persistent=False)
        torch.save(model, "in.pt", **FORMS[form])
    assert_converts("in.pt", model.state_dict())


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_s_constants_are_not_skipped_silently():
    model = torch.nn.Linear(2, 2)
    offset = torch.ones(2)
    model.register_forward_hook(lambda module, inputs, output: output + offset)
    torch.jit.trace(model, torch.ones(2)).save("in.pt")
    with pytest.raises(xl.Error, match="'constants' cannot be read"):
        checkpoint.convert("in.pt", "out.safetensors")
    checkpoint.convert("in.pt", "out.safetensors", exclude="constants")
    assert list(xl.load("out.safetensors")) == ["bias", "weight"]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_no_weights_are_skipped_silently():
    w = torch.ones(2, 2)
    tagged = torch.nn.Parameter(torch.ones(2))
    tagged.scale = torch.ones(1)
    skipped = {
        "inside": argparse.Namespace(ema=torch.ones(2)),
        "masked": np.ma.array([1, 2], mask=[0, 1]),
        "meta": torch.ones(2, device="meta"),
        "narrow": torch.ones(2, dtype=torch.complex32),
        "quantised": torch.quantize_per_tensor(w, 0.5, 0, torch.qint8),
        "sparse": w.to_sparse(),
        "text": np.array(["a"]),
    }
    torch.save({"w": w, "again": argparse.Namespace(w=w), "tagged": tagged} | skipped, "in.pt")
    names = sorted([*skipped, "tagged.__dict__"])
    with pytest.raises(xl.Error, match=f"in.pt: {', '.join(map(repr, names))} cannot be read"):
        checkpoint.convert("in.pt", "out.safetensors")
    checkpoint.convert("in.pt", "out.safetensors", exclude=names)
    assert list(xl.load("out.safetensors")) == ["tagged", "w"]


def test_torch_is_not_needed_and_nothing_runs():
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(Path("ran").absolute()),)

    torch.save({"w": torch.ones(2), "hook": MakesAFolder()}, "in.pt")
    code = "import sys; print(list(xl.load('in.pt')), {'torch', 'argparse'} & set(sys.modules))"
    assert run_python(code) == "['w'] set()"
    assert os.listdir() == ["in.pt"]
