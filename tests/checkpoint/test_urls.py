"""Checkpoints behind a URL, from a server that counts what it sends and can misbehave."""

import os
import sys
import threading
from pathlib import Path

import numpy as np
import pytest

import xlarray as xl
from xlarray import checkpoint
from xlarray.checkpoint.storage import retries
from xlarray.engine import budgets

from model_files import assert_holds, contents, write, write_model
from servers import BUCKET, serving
from support import assert_same, run_python
from torch_files import dense, save_torch, torch_bytes

pytestmark = pytest.mark.usefixtures("in_empty_folder", "without_advice")

OUT, HEADER_BYTES = "out.safetensors", 16 << 10


@pytest.fixture
def tensors(rng):
    tensors = {f"h.{n}.weight": rng.standard_normal((256, 384), np.float32) for n in range(3)}
    return tensors | {"zeros": np.zeros((256, 384), np.float32)}


@pytest.fixture
def server(in_empty_folder, tensors, monkeypatch):
    monkeypatch.setattr(retries, "PAUSES_SECONDS", (0, 0, 0))
    monkeypatch.setattr(budgets, "BAND_BYTES", 256 << 10)
    write_model("far", tensors, dtype="float32")
    with serving("far") as server:
        server.file = f"{server.url}/model.safetensors"
        yield server


def times_sent(server, name):
    counts = np.zeros(Path("far", name).stat().st_size, int)
    for file, start, stop in server.sent:
        counts[start:stop] += file == name
    server.sent.clear()
    return counts


@pytest.mark.parametrize("name", ["a b.safetensors", "zipped.pt", "legacy.pt", "a.npz"])
def test_only_what_is_needed_is_fetched(server, tensors, name):
    write("far/a b.safetensors", tensors)
    save_torch("far/zipped.pt", tensors)
    save_torch("far/legacy.pt", tensors, legacy=True)
    np.savez("far/a.npz", **tensors)
    headers = 5 * HEADER_BYTES if name == "legacy.pt" else 2 * HEADER_BYTES
    assert len(checkpoint.inspect(f"{server.url}/{name}").tensors) == len(tensors)
    assert (times_sent(server, name) > 0).sum() < headers
    checkpoint.convert(f"{server.url}/{name}", OUT, only="h.1.*")
    assert (times_sent(server, name) > 0).sum() < headers + tensors["h.1.weight"].nbytes
    assert_holds(OUT, {"h.1.weight": tensors["h.1.weight"]})


COMMANDS = {
    "cast": lambda *paths: checkpoint.convert(*paths, element_type="bf16"),
    "transpose": lambda *paths: checkpoint.convert(*paths, transpose="*", element_type="f16"),
    "quantise": lambda *paths: checkpoint.convert(*paths, quantize="fp8", transpose="h.0.*"),
    "split": lambda *paths: checkpoint.split(*paths, ways=3, rules=["h.0.*=0", "h.1.*=1"]),
}


@pytest.mark.parametrize("command", COMMANDS)
def test_each_byte_is_fetched_once(server, tensors, command):
    COMMANDS[command](f"{server.url}/", "ours")
    # A split also samples 4,096 elements of each tensor, to mark its ranks.
    samples = 4 * 4096 * len(tensors) if command == "split" else 0
    assert (times_sent(server, "model.safetensors") - 1).sum() <= HEADER_BYTES + samples
    COMMANDS[command]("far", "local")
    assert contents("ours") == contents("local")


def test_tied_weights_are_fetched_once(server, tensors):
    x = tensors["h.0.weight"]
    Path("far/tied.pt").write_bytes(torch_bytes({"a": dense("0", x), "b": dense("0", x)}, {"0": x}))
    checkpoint.convert(f"{server.url}/tied.pt", OUT, element_type="f64")
    assert (times_sent(server, "tied.pt") - 1).sum() <= HEADER_BYTES
    assert_holds(OUT, dict.fromkeys("ab", x.astype(np.float64)))


def test_several_ranges_are_in_flight(server, tensors):
    meeting, waiting = threading.Barrier(4, timeout=60), [None] * 4

    def meet(file, span):
        if len(span) > HEADER_BYTES and waiting and waiting.pop() is None:
            meeting.wait()

    server.before = meet
    checkpoint.convert(server.file, OUT)
    assert not waiting
    assert not meeting.broken


@pytest.mark.parametrize("fault", ["cut", "other range", 503, 429])
def test_a_bad_reply_is_tried_again_a_few_times(server, tensors, fault):
    attempts = []

    def spoil(file, span):
        if span.stop == file.stat().st_size:
            attempts.append(span)
            return fault if len(attempts) <= faults else None

    server.before, faults = spoil, 3
    checkpoint.convert(server.file, OUT)
    assert_holds(OUT, tensors)
    attempts.clear()
    faults = 1000
    with pytest.raises(OSError, match=f"^{server.file}: ") as refusal:
        checkpoint.convert(server.file, "second")
    assert isinstance(refusal.value, xl.Error)
    assert (len(attempts), sorted(os.listdir())) == (4, ["far", OUT])


def change_midway(server, tensors, has_other_size=False):
    changed = {name: -x for name, x in tensors.items()}
    write("new", changed, {"format": "pt" * (50 if has_other_size else 1)})
    lock = threading.Lock()

    def change(file, span):
        with lock:
            if span.start > 500_000 and os.path.exists("new"):
                os.replace("new", file)

    server.before = change


@pytest.mark.parametrize("header", ["ETag", "Last-Modified", "Repr-Digest", "size"])
@pytest.mark.parametrize(
    "read",
    [
        lambda url: checkpoint.convert(url, OUT),
        lambda url: checkpoint.inspect(url, hashes=True),
        lambda url: dict(xl.load(url)),
    ],
)
def test_a_file_that_changes_midway_is_an_error(server, tensors, read, header):
    server.validators = lambda method, tag: (
        {"ETag": '"same"'} if header == "size" else {header: tag}
    )
    change_midway(server, tensors, has_other_size=header == "size")
    with pytest.raises(xl.Error, match=r"model\.safetensors: the file changed"):
        read(server.file)
    assert os.listdir() == ["far"]


def whole_chain(error):
    """With the errors that `from None` hides, since loggers and debuggers still find them."""
    if error is None:
        return ""
    return f"{error} {error!r} {whole_chain(error.__cause__)} {whole_chain(error.__context__)}"


@pytest.mark.parametrize(
    "answer",
    [
        lambda handler: handler.reply(302, headers={"Location": handler.path}),
        lambda handler: handler.reply(302, headers={"Location": f"ftp:{handler.path}"}),
        lambda handler: handler.wfile.write(f"not HTTP {handler.path}\r\n\r\n".encode()),
    ],
)
def test_a_librarys_message_shows_no_credentials(server, answer):
    server.intercept = lambda handler, path: answer(handler)
    with pytest.raises(xl.Error, match=f"^{server.file}: ") as refusal:
        xl.load(server.file.replace("://", "://someone:hunter2@") + "?a='b'&signature=hunter3")
    assert "hunter" not in whole_chain(refusal.value)


@pytest.mark.parametrize(
    ("fault", "message"),
    [("whole", "does not send ranges"), (403, "access was denied"), (404, "No such"), (500, "500")],
)
def test_refusals_name_the_file_but_no_credentials(server, fault, message):
    server.before = lambda file, span: fault
    url = server.file.replace("://", "://someone:" + "hunter2@") + "?signature=" + "hunter3"
    with pytest.raises(xl.Error, match=f"^{server.file}: .*{message}") as refusal:
        xl.load(url)
    assert "hunter" not in whole_chain(refusal.value)
    assert "Basic c29tZW9uZTpodW50ZXIy" in server.authorizations


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("ftp://127.0.0.1/a", "does not read ftp://; it reads hf://"),
        ("s3://key:hunter2/x@bucket/a", "does not start with a valid name"),
        (Path("http://someone:hunter2@127.0.0.1/a"), "must be given as text"),
        (" http://someone:a hunter2@127.0.0.1:0/a", "does not start with a valid name"),
        ("http://", "does not start with a valid name"),
    ],
)
def test_urls_that_are_not_read(url, message):
    with pytest.raises(xl.Error, match=message) as refusal:
        xl.load(url)
    assert "hunter" not in whole_chain(refusal.value)


def test_a_password_with_a_space_is_not_shown(server):
    with pytest.raises(xl.Error, match=f"^{server.url}/gone: No such file"):
        xl.load(server.url.replace("://", "://someone:two words@") + "/gone")


def test_a_url_is_not_written(server):
    with pytest.raises(xl.Error, match="URLs can only be read"):
        checkpoint.convert("far", f"{server.url}/out")


@pytest.mark.parametrize(
    ("url", "module", "extra"),
    [("hf://a/b", "huggingface_hub", "remote"), ("s3://a/b", "s3fs", "s3")],
)
def test_a_missing_extra_is_named(monkeypatch, url, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf"needs {module}.*pip install 'xlarray\[{extra}\]'"):
        xl.load(url)


@pytest.mark.slow
def test_a_bucket(server, tensors):
    url = f"s3://{BUCKET}"
    checkpoint.convert("far", "far/cut", max_size=500_000)
    Path("far/cut/more").mkdir()
    Path("far/cut/more/notes.txt").write_text("notes")
    change_midway(server, tensors)
    code = f"""
        from xlarray import checkpoint
        checkpoint.convert("{url}/cut", "copy")
        for source in "model.safetensors", "missing":
            try:
                checkpoint.convert("{url}/" + source, "out.safetensors")
            except xl.Error as error:
                print(error)
    """
    changed, missing = run_python(code, **server.environment).splitlines()
    assert contents("copy") == contents("far/cut")
    assert changed.startswith(f"{url}/model.safetensors: the file changed")
    assert missing.startswith(f"{url}/missing: No such file")
    assert not Path(OUT).exists()
    assert all("made" in str(header) for header in server.authorizations)


def test_a_tensor_is_fetched_when_it_is_looked_up(server, tensors):
    loaded = xl.load(server.file)
    assert times_sent(server, "model.safetensors").sum() <= HEADER_BYTES
    assert_same(loaded["h.2.weight"], tensors["h.2.weight"])
    assert checkpoint.diff(server.file, "far") == []
