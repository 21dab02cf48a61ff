"""`hf://`, against a Hub that gives files only for one commit."""

import pickle
from pathlib import Path

import numpy as np
import pytest

import xlarray as xl
from xlarray import checkpoint
from xlarray.checkpoint.storage import locate

from model_files import contents, write_model
from servers import COMMIT, REPOSITORY, serving
from support import assert_same

pytestmark = pytest.mark.usefixtures("in_empty_folder", "without_advice")

URL = f"hf://{REPOSITORY}"
TENSORS = {f"h.{n}.weight": np.full((4, 4), n, np.float32) for n in range(20)}


@pytest.fixture
def hub(in_empty_folder, monkeypatch):
    constants = pytest.importorskip("huggingface_hub.constants")
    write_model("whole", TENSORS, dtype="float32")
    checkpoint.convert("whole", "far", max_size=100)
    with serving("far") as server:
        monkeypatch.setenv("HF_TOKEN", "hf_made_up")
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", False)
        yield server


def calls(hub):
    return [request for request in hub.requests if request.startswith("/api/")]


@pytest.mark.parametrize(
    ("url", "first_call"),
    [
        (URL, f"models/{REPOSITORY}"),
        (f"{URL}@v2/", f"models/{REPOSITORY}/revision/v2"),
        (f"{URL}@refs/pr/7", f"models/{REPOSITORY}/revision/refs%2Fpr%2F7"),
        (f"{URL}@a%2Fb", f"models/{REPOSITORY}/revision/a%2Fb"),
        (f"hf://datasets/{REPOSITORY}", f"datasets/{REPOSITORY}"),
    ],
)
def test_a_model_takes_two_calls(hub, url, first_call):
    Path("far/a/b c").mkdir(parents=True)
    Path("far/a/b c/notes #1.txt").write_text("notes")
    checkpoint.convert(url, "copy")
    assert contents("copy") == contents("far")
    assert calls(hub)[0] == f"/api/{first_call}"
    assert len(calls(hub)) == 2
    assert all(COMMIT in request for request in hub.requests[1:])
    assert hub.authorizations == {"Bearer hf_made_up"}


def test_a_subfolder_a_file_and_a_config(hub):
    checkpoint.convert("whole", "far/a", max_size=100)
    checkpoint.convert(f"{URL}/a", "copy")
    assert contents("copy") == contents("far/a")
    assert len(calls(hub)) == 3
    hub.requests.clear()
    Path("far/a/one.safetensors").write_bytes(Path("whole/model.safetensors").read_bytes())
    checkpoint.convert(f"{URL}/a/one.safetensors", "second", config=f"{URL}/config.json")
    assert contents("second")["config.json"] == contents("far")["config.json"]
    assert checkpoint.diff("second", "whole") == []
    assert len(calls(hub)) == 4


def test_a_listing_in_pages(hub):
    hub.page_size = 8
    assert checkpoint.diff(URL, "whole") == []
    assert len(calls(hub)) == 1 + 3


def test_neither_a_lookup_nor_a_worker_calls_again(hub):
    loaded = xl.load(URL)
    hub.requests.clear()
    for tensors in loaded, pickle.loads(pickle.dumps(loaded)):
        for name, x in TENSORS.items():
            assert_same(tensors[name], x)
    assert calls(hub) == []
    assert len(hub.requests) == 2 * len(TENSORS)


def test_a_reference_carries_neither_the_token_nor_the_listing(hub):
    (folder := locate(URL)).list()
    reference = pickle.dumps((folder / "config.json").open())
    assert b"made_up" not in reference
    assert b"safetensors" not in reference


def test_the_token_stays_with_the_hub(hub, monkeypatch):
    def redirect(handler, path):
        if path.startswith("/moved"):
            location = store.url + path.removeprefix("/moved") + "?signature=a%2Fb"
            return handler.reply(302, headers={"Location": location})
        return "/resolve/" in path and handler.reply(307, headers={"Location": f"/moved{path}"})

    Path("netrc").write_text("machine 127.0.0.1 login someone password other")
    with serving("far") as store:
        hub.intercept = redirect
        assert checkpoint.diff(URL, "whole") == []
        assert store.authorizations == {None}
        assert all(request.endswith("?signature=a%2Fb") for request in store.requests)
        monkeypatch.setenv("NETRC", "netrc")
        assert checkpoint.diff(URL, "whole") == []
    assert hub.authorizations == {"Bearer hf_made_up"}


def test_nor_does_it_follow_a_link_to_the_next_page(hub):
    with serving("far") as other:
        hub.page_size, hub.url = 8, other.url
        assert list(xl.load(URL)) == sorted(TENSORS)
    assert other.authorizations == {None}


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("hf://gpt2", "expected a repository"),
        ("hf://owner/other", "No such file"),
        (f"{URL}/gone.safetensors", "No such file"),
        (f"{URL}/gone/model.safetensors", "No such file"),
    ],
)
def test_what_is_not_there(hub, url, message):
    with pytest.raises(xl.Error, match=f"^{url}: {message}"):
        xl.load(url)


def test_a_gated_config_is_not_taken_for_missing(hub):
    hub.intercept = lambda handler, path: path.endswith("config.json") and handler.reply(403)
    with pytest.raises(xl.Error, match=r"config\.json: access was denied"):
        checkpoint.convert(URL, "out.safetensors", quantize="fp8")


def test_offline_mode_asks_nothing(hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(xl.Error, match="HF_HUB_OFFLINE"):
        xl.load(URL)
    assert hub.requests == []
