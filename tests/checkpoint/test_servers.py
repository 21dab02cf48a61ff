"""Servers that tell no versions apart, ask us to wait, send too much, or deny a file."""

import json
import os
import threading
from pathlib import Path

import numpy as np
import pytest

import xlarray as xl
from xlarray import checkpoint
from xlarray.checkpoint.storage import locate, remote, replies, retries

from model_files import assert_holds, contents, write_model
from servers import BUCKET, REPOSITORY, serving
from support import run_python

pytestmark = pytest.mark.usefixtures("in_empty_folder", "without_advice")

OUT, TENSORS = "out.safetensors", {"h.0.weight": np.arange(8192, dtype="f").reshape(64, 128)}
NOON, LATER = "Mon, 05 Jan 2026 12:00:00 GMT", "Mon, 05 Jan 2026 12:00:42 GMT"


class Pauses(list):
    """Stands in for the event that a request waits on, and takes no time."""

    def wait(self, seconds):
        self.append(seconds)


@pytest.fixture
def pauses(monkeypatch):
    pauses = Pauses()
    monkeypatch.setattr(retries, "next_interrupt", lambda: pauses)
    monkeypatch.setattr(remote.time, "sleep", pauses.wait)
    return pauses


@pytest.fixture
def server(in_empty_folder, pauses):
    write_model("far", TENSORS, dtype="float32")
    with serving("far") as server:
        server.file = f"{server.url}/model.safetensors"
        yield server


# Versions.

UNVERSIONED = {
    "nothing": lambda method, tag: {},
    "a weak tag": lambda method, tag: {"ETag": f"W/{tag}"},
    "only for HEAD": lambda method, tag: {"ETag": tag} if method == "HEAD" else {},
    "always now": lambda method, tag: {"Last-Modified": NOON, "Date": NOON},
}
VERSIONED = {
    "only for GET": lambda method, tag: {"ETag": tag} if method == "GET" else {},
    "a weak tag and a date": lambda method, tag: {"ETag": f"W/{tag}", "Last-Modified": NOON},
}
READS = {
    "convert": lambda url: checkpoint.convert(url, OUT),
    "split": lambda url: checkpoint.split(url, "out", ways=2, rules="*=0"),
    "diff": lambda url: checkpoint.diff(url, "far"),
    "hashes": lambda url: checkpoint.inspect(url, hashes=True),
    "load": lambda url: dict(xl.load(url)),
}


@pytest.mark.parametrize("read", READS)
@pytest.mark.parametrize("validators", UNVERSIONED)
def test_values_are_not_read_where_versions_could_be_mixed(server, validators, read):
    server.validators = UNVERSIONED[validators]
    assert [tensor.name for tensor in checkpoint.inspect(server.file).tensors] == list(TENSORS)
    with pytest.raises(xl.Error, match=r"model\.safetensors: .*download the file first"):
        READS[read](server.file)
    assert os.listdir() == ["far"]
    assert max(stop for _, _, stop in server.sent) <= 4096


def test_nor_are_compressed_ones(server):
    np.savez_compressed("far/a.npz", **TENSORS)
    server.validators = UNVERSIONED["nothing"]
    with pytest.raises(xl.Error, match="download the file first"):
        dict(xl.load(f"{server.url}/a.npz"))


def test_a_side_file_that_comes_in_one_reply_needs_no_validator(server):
    server.validators = UNVERSIONED["nothing"]
    Path("far/notes.txt").write_text("notes" * 2000)
    Path("far/empty.txt").touch()
    checkpoint.convert("far/model.safetensors", "out", config=f"{server.url}/")
    assert contents("out") == contents("far")


@pytest.mark.parametrize("validators", VERSIONED)
def test_one_strong_validator_is_enough(server, validators):
    server.validators = VERSIONED[validators]
    checkpoint.convert(server.file, OUT)
    assert_holds(OUT, TENSORS)


def test_a_date_counts_once_its_second_is_over(server, pauses):
    server.validators = lambda *_: {"Last-Modified": NOON, "Date": LATER if pauses else NOON}
    checkpoint.convert(server.file, OUT)
    assert_holds(OUT, TENSORS)
    assert pauses == [1]


def test_a_range_that_lacks_the_validator_is_refused(server):
    loaded = xl.load(server.file)
    server.validators = UNVERSIONED["nothing"]
    with pytest.raises(xl.Error, match="download the file first"):
        dict(loaded)


# Waiting.


def limit(server, status, headers, times=1):
    left = [None] * times

    def answer(handler, path):
        return left and left.pop() is None and handler.reply(status, headers=headers)

    server.intercept = answer


@pytest.mark.parametrize(
    ("status", "headers", "seconds"),
    [
        (429, {"Retry-After": 42}, 42),
        (503, {"Retry-After": LATER, "Date": NOON}, 42),
        (503, {"Retry-After": NOON}, 0.25),
        (503, {"Retry-After": "soon"}, 0.25),
        (429, {"RateLimit": '"api";r=0;t=41'}, 42),
    ],
)
def test_a_request_waits_as_long_as_it_is_asked_to(server, pauses, status, headers, seconds):
    limit(server, status, headers)
    assert list(xl.load(server.file)) == list(TENSORS)
    assert pauses == [seconds]


@pytest.mark.parametrize(("seconds", "waits"), [(86400, 0), (200, 1), (5, 5)])
def test_waiting_is_bounded(server, pauses, seconds, waits):
    limit(server, 429, {"Retry-After": seconds}, times=100)
    with pytest.raises(xl.Error, match=f"429 and asks us to wait {seconds} seconds"):
        xl.load(server.file)
    assert pauses == [seconds] * waits


def test_an_interrupt_ends_the_waits_of_other_threads():
    asked, errors = threading.Event(), []

    def refused():
        asked.set()
        raise retries.StatusError(429, {"retry-after": "300"})

    def interrupted():
        raise KeyboardInterrupt

    def wait():
        with pytest.raises(retries.StatusError) as error:
            retries.patiently(refused)
        errors.append(error.value.status)

    (thread := threading.Thread(target=wait, daemon=True)).start()
    asked.wait()
    with pytest.raises(KeyboardInterrupt):
        retries.patiently(interrupted)
    thread.join(60)
    assert errors == [429]


@pytest.mark.slow
@pytest.mark.parametrize("url", [f"s3://{BUCKET}", f"hf://{REPOSITORY}"])
def test_a_bucket_and_the_hub_are_waited_for_from_the_first_request(server, url):
    def answer(handler, path):
        if len(server.requests) % 2:
            return handler.reply(503, headers={"Retry-After": 42})

    server.intercept = answer
    code = f"""
        from xlarray.checkpoint.storage import retries
        pauses = []
        retries.next_interrupt().wait = pauses.append
        print(xl.load("{url}/model.safetensors")["h.0.weight"].hash(), *pauses)
    """
    found, *waited = map(float, run_python(code, **server.environment).split())
    assert found == float(xl.asliteral(TENSORS["h.0.weight"]).hash())
    assert waited == [42] * (len(server.requests) // 2)


# Replies without an end.


def flood_ranges(handler, path):
    if (asked := handler.headers.get("Range", "bytes=0-0")) != "bytes=0-0":
        return handler.flood(206, {"Content-Range": asked.replace("=", " ") + "/*", "ETag": '"1"'})


FLOODS = {
    "range": (flood_ranges, "does not have the 4,096 bytes"),
    "error": (lambda handler, path: handler.command == "GET" and handler.flood(400), "400"),
    "listing": (lambda handler, path: handler.command == "GET" and handler.flood(200), "limit"),
}


@pytest.mark.parametrize("flood", FLOODS)
def test_no_reply_is_read_without_a_bound(server, monkeypatch, flood):
    monkeypatch.setattr(replies, "MAX_HEADER_BYTES", 1 << 20)
    monkeypatch.setattr(retries, "PAUSES_SECONDS", ())
    server.validators = lambda method, tag: {"ETag": '"1"'}
    server.intercept, message = FLOODS[flood]
    with pytest.raises(xl.Error, match=message):
        xl.load(f"{server.url}/")
    assert server.flooded_megabytes < 64


@pytest.mark.slow
@pytest.mark.parametrize("flood", FLOODS)
@pytest.mark.parametrize("url", [f"s3://{BUCKET}", f"hf://{REPOSITORY}"])
def test_nor_one_of_a_bucket_or_the_hub(server, url, flood):
    server.validators = lambda method, tag: {"ETag": '"1"'}
    server.intercept, message = FLOODS[flood]
    code = f"""
        from xlarray.checkpoint.storage import replies, retries
        replies.MAX_HEADER_BYTES, retries.PAUSES_SECONDS = 1 << 20, ()
        try:
            xl.load("{url}")
        except xl.Error as error:
            print(error)
    """
    assert message in run_python(code, **server.environment)
    assert server.flooded_megabytes < 64


# Side files.


@pytest.mark.parametrize(
    "answer",
    [
        lambda handler: handler.reply(403),
        lambda handler: handler.reply(400),
        lambda handler: handler.reply(404),
        lambda handler: handler.flood(200),
    ],
)
@pytest.mark.parametrize("source", ["", "model.safetensors"])
def test_a_listed_config_that_cannot_be_read_is_an_error(server, answer, source):
    server.intercept = lambda handler, path: path == "/config.json" and answer(handler)
    with pytest.raises(xl.Error, match=f"{server.url}/config.json: "):
        checkpoint.split(f"{server.url}/{source}", "out", ways=2, rules="*=0")
    assert os.listdir() == ["far"]


def deny_all_but(server, *paths):
    server.intercept = lambda handler, path: path not in paths and handler.reply(403)


def test_a_listing_tells_what_a_server_does_not_admit(server):
    deny_all_but(server, "/", "/model.safetensors")
    for folder in locate(f"{server.url}/"), locate(server.file).parent:
        assert (folder / "config.json").exists()
        assert not (folder / "tokenizer.json").exists()


def test_a_denied_file_exists_if_the_server_admits_what_it_lacks(server):
    server.intercept = lambda handler, path: path in ("/", "/config.json") and handler.reply(403)
    folder = locate(f"{server.file}?signature=1").parent
    assert (folder / "config.json").exists()
    assert not (folder / "tokenizer.json").exists()


@pytest.mark.parametrize("query", ["", "?signature=1"])
@pytest.mark.parametrize("page", [None, b"<a href='about.html'>Welcome</a>"])
def test_a_file_that_may_exist_is_not_taken_for_missing(server, query, page):
    def answer(handler, path):
        if path == "/" and page:
            return handler.reply(200, page)
        return path not in ("/model.safetensors", "/config.json") and handler.reply(403)

    server.intercept = answer
    folder = locate(server.file + query).parent
    assert (folder / "config.json").exists()
    with pytest.raises(xl.Error, match=r"chat_template\.jinja: .*may exist; download"):
        (folder / "chat_template.jinja").exists()


def test_a_lone_file_needs_nothing_beside_it(server):
    deny_all_but(server, "/model.safetensors")
    checkpoint.convert(server.file, OUT)
    assert_holds(OUT, TENSORS)
    checkpoint.split(f"{server.file}?signature=a%2Fb", "ranks", ways=2, rules="*=0")
    assert checkpoint.diff("ranks", OUT) == []
    assert "/model.safetensors?signature=a%2Fb" in server.requests
    assert b"signature" not in b"".join(path.read_bytes() for path in Path("ranks").iterdir())


def test_the_query_of_a_folder_goes_with_each_request(server):
    checkpoint.convert(f"{server.url}/?token=1", "out")
    assert json.loads(Path("out/config.json").read_text()) == {"dtype": "float32"}
    assert all(request.endswith("?token=1") for request in server.requests)
