"""What a result may replace, who may read it, and when it is on the disk."""

import errno
import json
import os
import shutil
import stat
import sys
from pathlib import Path

import numpy as np
import pytest

import xlarray as xl
from xlarray import checkpoint

from model_files import assert_holds, contents, numbered, write, write_model
from torch_files import save_torch

pytestmark = pytest.mark.usefixtures("in_empty_folder")
on_posix = pytest.mark.skipif(os.name == "nt", reason="it needs modes and owners")

LINEAR = "model.layers.0.mlp.up_proj.weight"
TENSORS = {LINEAR: numbered(4, 4), "model.norm.weight": np.ones(4, np.float32)}
WEIGHTS = "model/model.safetensors"


@pytest.fixture(autouse=True)
def model(in_empty_folder):
    before = os.umask(0o022)
    write_model("model", TENSORS, model_type="llama", dtype="float32")
    write("lone.safetensors", TENSORS)
    yield
    os.umask(before)


def assert_refused(message, source, target, command=checkpoint.convert, **options):
    before = contents(".")
    for dry_run in True, False:
        with pytest.raises(xl.Error, match=message):
            command(source, target, **{"overwrite": True, "dry_run": dry_run} | options)
    assert contents(".") == before


def mode_of(path):
    return stat.S_IMODE(os.stat(path).st_mode)


@pytest.mark.parametrize("command", [checkpoint.convert, checkpoint.merge])
def test_a_file_is_replaced_only_on_request(command):
    Path("out.safetensors").write_text("precious")
    assert_refused("--overwrite replaces", "model", "out.safetensors", command, overwrite=False)
    command("model", "out.safetensors", overwrite=True)
    assert_holds("out.safetensors", TENSORS)


def test_a_file_that_appears_meanwhile_is_not_replaced():
    with pytest.raises(xl.Error, match="exists"):
        checkpoint.convert(
            "model", "out.safetensors", progress=lambda *_: write("out.safetensors", {})
        )
    assert_holds("out.safetensors", {})


def test_nothing_that_is_read_is_replaced():
    checkpoint.convert("model", "cut", max_size=20)
    checkpoint.split("model", "ranks", ways=2, rules={LINEAR: 0})
    for folder in "model", "cut", "ranks":
        for path in Path(folder).iterdir():
            assert_refused("one of the files that are read", folder, path)
    Path("link").symlink_to("model/config.json")
    assert_refused("files that are read", WEIGHTS, "link")
    assert_refused(
        "files that are read",
        "lone.safetensors",
        "model/config.json",
        config="model",
        by_names=True,
    )


def test_a_shard_or_a_rank_is_not_replaced_by_its_neighbour():
    checkpoint.convert("model", "cut", max_size=20)
    checkpoint.split("model", "ranks", ways=2, rules={LINEAR: 0})
    for folder in "cut", "ranks":
        first, second = sorted(Path(folder).glob("*.safetensors"))
        assert_refused("one of a model's several files", first, second)
        assert_refused("would be untrue|several files", first, first, element_type="f16")


@pytest.mark.parametrize(
    ("options", "change"),
    [
        ({"quantize": "fp8_dynamic"}, "would gain"),
        ({"element_type": "bf16"}, "no weight would be f32"),
        ({"element_type": "f8e4m3fn"}, "would become f8e4m3fn"),
        ({"rename": {"model.*": "*"}}, "would gain"),
        ({"transpose": LINEAR}, "rearranged"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*by their names alone")
def test_a_folder_s_config_stays_true(options, change):
    assert_refused(
        f"config.json beside this would be untrue.*{change}", WEIGHTS, WEIGHTS, **options
    )
    # A loader would read the new file in place of the old one.
    os.remove(WEIGHTS)
    save_torch(old := "model/pytorch_model.bin", TENSORS)
    assert_refused(change, old, WEIGHTS, **options)
    checkpoint.convert(old, "model/other.safetensors", **options)
    checkpoint.convert(old, WEIGHTS)
    assert_holds(WEIGHTS, TENSORS)


def test_a_config_is_found_beside_a_link_and_before_there_are_weights():
    Path(WEIGHTS).rename("blob")
    Path(WEIGHTS).symlink_to("../blob")
    assert_refused("would be untrue", WEIGHTS, WEIGHTS, element_type="f16")
    shutil.copytree("model", "new", ignore=shutil.ignore_patterns("*.safetensors"))
    assert_refused("scheme", "model", "new/model.safetensors", quantize="fp8_dynamic")
    assert_refused("not be f32", "model", "new/model.safetensors", element_type="f8e4m3fn")


def test_weights_in_another_scheme_do_not_fit():
    checkpoint.convert("model", "int8", quantize="w8a8")
    assert_refused(
        "would become f8e4m3fn", "model", "int8/model.safetensors", quantize="fp8_dynamic"
    )
    os.remove("int8/model.safetensors")
    assert_refused("scheme", "model", "int8/model.safetensors", quantize="fp8_dynamic")
    checkpoint.convert("model", "int8/model.safetensors", quantize="w8a8")


def test_a_shard_that_is_yet_to_come_must_fit_its_index():
    checkpoint.convert("model", "cut", max_size=20)
    shard = min(Path("cut").glob("*.safetensors"))
    shard.rename("shard.safetensors")
    with pytest.warns(RuntimeWarning, match="by their names"):
        assert_refused("would gain", "shard.safetensors", shard, quantize="fp8_dynamic")
    checkpoint.convert("shard.safetensors", shard)
    assert checkpoint.diff("model", "cut") == []


def test_no_part_of_another_model_is_replaced():
    checkpoint.convert("model", "other/", max_size=20)
    for path in Path("other").iterdir():
        assert_refused("several files", "lone.safetensors", path)
    for path in Path("other").glob("*.json"):
        path.unlink()
    assert_refused("several files", *Path("other").iterdir())


@pytest.mark.parametrize("config", ['{"learning_rate": 0.1}', "{"])
def test_a_config_that_describes_no_model_forbids_nothing(config):
    Path("config.json").write_text(config)
    checkpoint.convert("model", "lone.safetensors", only=LINEAR, overwrite=True)
    assert list(xl.load("lone.safetensors")) == [LINEAR]


def test_a_tied_head_may_be_left_out():
    write_model("tied", TENSORS | {"lm_head.weight": numbered(4)}, tie_word_embeddings=True)
    checkpoint.convert("lone.safetensors", "tied/model.safetensors", overwrite=True)
    assert_holds("tied/model.safetensors", TENSORS)


def test_weights_that_fit_may_replace_a_folder_s():
    write("trained.safetensors", trained := {name: 2 * x for name, x in TENSORS.items()})
    checkpoint.convert("trained.safetensors", WEIGHTS, overwrite=True)
    assert_holds(WEIGHTS, trained)


def test_a_lone_file_is_its_own_target_only_if_nothing_is_lost():
    path = "lone.safetensors"
    assert_refused("would lose 'model.norm.weight'", path, path, only=LINEAR)
    save_torch("checkpoint.tar", TENSORS)
    assert_refused("another format", "checkpoint.tar", "checkpoint.tar")
    checkpoint.convert(path, path, element_type="f16")
    assert_holds(path, {name: x.astype(np.float16) for name, x in TENSORS.items()})


def test_a_folder_is_replaced_only_if_it_holds_nothing_but_a_result():
    options = {"ways": 2, "rules": {LINEAR: 0}}
    checkpoint.split("model", "out", **options | {"ways": 4})
    assert_refused("--overwrite", "model", "out", checkpoint.split, overwrite=False, **options)
    assert_refused("holds what is read", "out", "out", checkpoint.split, **options)
    checkpoint.split("model", "out", overwrite=True, **options)
    assert len(list(Path("out").glob("rank-*"))) == checkpoint.inspect("out").ways == 2
    assert sorted(os.listdir()) == ["lone.safetensors", "model", "out"]
    write("out/mine/model.safetensors", {})
    assert_refused("nothing in place of its 'mine/model.safetensors'", "model", "out")


def test_a_folder_that_cannot_be_put_in_place_leaves_the_old_one(monkeypatch):
    def rename(path, target):
        if path.suffix == ".partial":
            raise KeyboardInterrupt
        os.rename(path, target)

    checkpoint.convert("model", "out")
    before = contents(".")
    monkeypatch.setattr(Path, "rename", rename)
    monkeypatch.setattr("xlarray.checkpoint.storage.atomic._exchange", lambda *_: False)
    with pytest.raises(KeyboardInterrupt):
        checkpoint.convert("model", "out", element_type="f16", overwrite=True)
    assert contents(".") == before


def test_an_interrupt_does_not_stop_the_clean_up(monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    def unlink(*arguments, **options):
        remove(*arguments, **options)
        interrupt()

    remove = os.unlink
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(os, "unlink", unlink)
        checkpoint.split("model", "out", ways=4, rules={LINEAR: 0}, progress=interrupt)
    assert sorted(os.listdir()) == ["lone.safetensors", "model"]


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "modules.json"])
def test_a_broken_link_is_not_a_missing_file(name):
    Path("model", name).unlink(missing_ok=True)
    Path("model", name).symlink_to("gone")
    assert_refused(f"{name}: this link leads to no file", "model", "out")


def test_a_linked_folder_comes_along_if_the_model_declares_it():
    write("shared/vocab.json", {})
    for name in "1_Tokens", "logs":
        Path("model", name).symlink_to("../shared")
    Path("model/modules.json").write_text(json.dumps([{"path": "1_Tokens"}]))
    with pytest.warns(RuntimeWarning, match="left out 'logs/'"):
        checkpoint.convert("model", "out")
    assert contents("out/1_Tokens") == contents("shared")


@on_posix
def test_no_mode_is_widened_in_the_result_or_its_draft():
    write("model/notes/private.txt", {})
    modes = {"": 0o750, "config.json": 0o640, "model.safetensors": 0o600, "notes": 0o700}
    modes["notes/private.txt"] = 0o600
    for name, mode in modes.items():
        Path("model", name).chmod(mode)

    def check(folder):
        assert {name: mode_of(Path(folder, name)) for name in modes} == modes

    def look(*_):
        check(*Path().glob(".xlarray-*"))

    checkpoint.convert("model", "out", element_type="f16", progress=look)
    check("out")
    checkpoint.convert("model", "new.safetensors")
    checkpoint.convert("model", "lone.safetensors", overwrite=True)
    assert mode_of("new.safetensors") == mode_of("lone.safetensors") == 0o600


@on_posix
def test_a_group_s_permissions_do_not_pass_to_another_group():
    if os.geteuid():
        pytest.skip("only root can give a file away")
    for path in Path("model").iterdir():
        os.chown(path, -1, 5678)
        path.chmod(0o640)
    os.mkdir("team")
    os.chown("team", -1, 5678)
    os.chmod("team", 0o2770)
    for target, mode in ("out", 0o600), ("team/out", 0o640):
        checkpoint.convert("model", target)
        assert set(map(mode_of, Path(target).iterdir())) == {mode}


@on_posix
def test_what_a_private_folder_supplies_stays_private():
    os.chmod("model", 0o700)
    checkpoint.convert("lone.safetensors", "out", config="model", by_names=True)
    assert mode_of("out/config.json") == 0o600


@on_posix
@pytest.mark.parametrize("target", ["lone.safetensors", "empty"])
def test_the_owner_stays_or_nothing_is_replaced(monkeypatch, target):
    def forbid(*_):
        raise PermissionError(errno.EPERM, "no")

    if os.geteuid():
        pytest.skip("only root can give a file away")
    os.mkdir("empty")
    os.chown(target, 1234, 5678)
    os.chmod(target, 0o700)
    with monkeypatch.context() as patch:
        patch.setattr(os, "chown", forbid)
        with pytest.raises(xl.Error, match="would change its owner"):
            checkpoint.convert("model", target, overwrite=True)
    checkpoint.convert("model", target, overwrite=True)
    assert (os.stat(target).st_uid, os.stat(target).st_gid, mode_of(target)) == (1234, 5678, 0o700)


@pytest.mark.skipif(sys.platform != "linux", reason="others sync in other ways")
@pytest.mark.parametrize("target", ["out", "out.safetensors"])
def test_a_result_is_synced_before_it_appears_and_its_folder_after(monkeypatch, target):
    synced = []
    monkeypatch.setattr(
        os, "fsync", lambda file: synced.append((os.fstat(file).st_ino, os.path.exists(target)))
    )
    checkpoint.convert("model", target)
    parts = [Path(target), *Path(target).glob("*")]
    assert sorted(synced[:-1]) == sorted((path.stat().st_ino, False) for path in parts)
    assert synced[-1] == (os.stat(".").st_ino, True)


@pytest.mark.skipif(sys.platform == "darwin", reason="it syncs in another way")
def test_an_error_of_the_disk_leaves_no_result(monkeypatch):
    def fail(file):
        raise OSError(errno.ENOSPC, "No space left")

    monkeypatch.setattr(os, "fsync", fail)
    for target in "out", "out.safetensors":
        with pytest.raises(xl.Error, match="No space left"):
            checkpoint.convert("model", target)
    assert sorted(os.listdir()) == ["lone.safetensors", "model"]
