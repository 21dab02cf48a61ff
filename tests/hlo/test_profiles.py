"""A folder from `jax.profiler`, and StableHLO, as the source of a module."""

import json
import shutil

import jax
import jax.numpy as jnp
import pytest
from click.testing import CliRunner

import xlarray as xl
from xlarray import hlo
from xlarray.cli import xlarray

from training import allocated


def run(*words, status=0):
    result = CliRunner().invoke(xlarray, ["hlo", *map(str, words)], catch_exceptions=False)
    assert result.exit_code == status
    return result


def profiled(folder, name, size):
    def step(x):
        return jnp.tanh(x @ x.T)

    step.__name__, x = name, jnp.ones((size, 8))
    compiled = jax.jit(step).lower(x).compile()
    with jax.profiler.trace(folder):
        compiled(x).block_until_ready()
    return compiled


@pytest.fixture(scope="module")
def profile(tmp_path_factory):
    folder = tmp_path_factory.mktemp("profile")
    return folder, profiled(folder, "profiled_step", 64)


def test_a_profile_has_the_module_and_what_xla_allocates(profile):
    folder, compiled = profile
    for path in folder, next(folder.rglob("*.xplane.pb")):
        fields = json.loads(run("memory", path, "--module", "jit_profiled_step", "--json").stdout)
        assert fields["peak_bytes"] == hlo.memory(hlo.parse(compiled)).peak_bytes
        assert fields["assigned_bytes"] == allocated(compiled)
        assert "test_profiles.py:" in fields["buffers"][0]["source"]


@pytest.mark.parametrize("words", ["collectives", "explain", "report -o -", "run --seed 0"])
def test_every_command_takes_a_profile(profile, words):
    result = run(*words.split(), profile[0], "--module", "jit_profiled_step")
    assert "reading jit_profiled_step from plugins" in result.stderr
    assert result.stdout


def test_a_module_that_did_not_run_is_taken_only_by_its_name(tmp_path):
    def idle(x):
        return jnp.outer(x, x)

    kept = jax.jit(idle).lower(jnp.ones(4096)).compile()
    profiled(tmp_path, "small_step", 16)
    assert hlo.load(tmp_path).name == "jit_small_step"
    result = run("memory", tmp_path, "--module", "jit_idle", "--json")
    assert "it did not run" in result.stderr
    assert json.loads(result.stdout)["assigned_bytes"] == allocated(kept)


def test_only_the_latest_run_counts(tmp_path):
    for day, size in (1, 128), (2, 32):
        profiled(tmp_path / str(day), "shrinking_step", size)
        (run_folder,) = (tmp_path / str(day)).glob("plugins/profile/*")
        shutil.copytree(run_folder, tmp_path / f"both/plugins/profile/2026_01_0{day}_00_00_00")
        jax.clear_caches()
    module = hlo.load(tmp_path / "both", module="jit_shrinking_step")
    assert module.entry.root.shape.dimensions == (32, 32)
    run("diff", tmp_path / "2", tmp_path / "1", "--module=*shrinking*", "--max-growth=9", status=1)


@pytest.mark.parametrize(
    ("data", "message"), [(b"", "holds no module"), (b"\n\x7f\x12", "not a whole XSpace")]
)
def test_a_profile_that_is_empty_or_cut_short(tmp_path, data, message):
    (tmp_path / "host.xplane.pb").write_bytes(data)
    with pytest.raises(xl.Error, match=message):
        hlo.load(tmp_path)


@pytest.mark.parametrize("name", ["f.mlir", "f.mlirbc", "f.pb", "folder/f.mlir"])
def test_stablehlo_gets_the_line_that_compiles_it(tmp_path, name):
    exported = jax.export.export(jax.jit(jnp.sin))(jnp.ones(2))
    data = exported.mlir_module().encode() if name.endswith(".mlir") else None
    (tmp_path / "folder").mkdir()
    (tmp_path / name).write_bytes(data or exported.mlir_module_serialized)
    with pytest.raises(xl.Error, match=r"StableHLO.*\.compile\(\)\.as_text\(\)"):
        hlo.load(tmp_path / name.partition("/")[0])
