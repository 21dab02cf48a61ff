"""The benchmarks' jobs, at a small size. No time is judged."""

import io
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import xlarray as xl

from support import run_python

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(Path(__file__).parents[1])
    from benchmarks import calls, chains, contender, gate


def small_trial(name):
    make, _ = chains.CHAINS[name]
    return make(4)


@pytest.mark.parametrize("name", chains.CHAINS)
def test_a_chain_gives_numpys_bits(name):
    trial = small_trial(name)
    for ours, expected in zip(trial.ours(), trial.peers["NumPy"]()(), strict=True):
        assert np.asarray(ours).shape == expected.shape
        assert np.asarray(ours).tobytes() == expected.tobytes()


@pytest.mark.parametrize(
    ("name", "peer"),
    [
        (name, peer)
        for name in chains.CHAINS
        for peer in ("torch", "jax.jit")
        if (name, peer) != ("changed weights", "jax.jit")
    ],
)
def test_a_peer_does_the_same_job(name, peer):
    pytest.importorskip(peer.split(".")[0])
    trial = small_trial(name)
    call = trial.peers[peer]()
    call()  # the second call writes over the first one's result
    for theirs, expected in zip(call(), trial.peers["NumPy"]()(), strict=True):
        # A compiler may fuse a multiplication and an addition, which moves the last bit of bf16.
        values = np.asarray(xl.asliteral(theirs).convert("f64"))
        np.testing.assert_allclose(values, expected.astype(np.float64), rtol=2**-7, atol=1e-6)


@pytest.mark.parametrize(
    "name", [name for name in calls.CALLS if not name.startswith(("hash", "copyto"))]
)
def test_a_small_call_is_gated_and_does_what_its_library_does(name):
    ours, theirs = calls.CALLS[name]()[0](), calls.CALLS[name]()[1]()
    assert xl.asliteral(ours) == xl.asliteral(theirs)
    assert set(calls.CALLS) <= set(gate.JOBS)


def test_each_way_of_a_peer_gives_our_result():
    code = """
    import sys
    sys.path.insert(0, sys.argv[1])
    from benchmarks import cases, measure
    size = 256, 384
    for case in (
        cases.transpose("f32", size, target="bf16"),
        cases.broadcast("bf16", size),
        cases.quantise("bf16", size),
        cases.dequantise("bf16", size),
    ):
        result = case.call(literal := case.literal())()
        for way, call in measure.peers(case, literal, result).items():
            if way != "torch compile":  # which needs a C++ compiler, and minutes
                pair = [one[0] if isinstance(one, tuple) else one for one in (result, call())]
                ours, theirs = (np.asarray(xl.asliteral(one).convert("f32")) for one in pair)
                # A compiler may multiply by a reciprocal, which moves a rare code.
                same = np.mean(ours.ravel() == theirs.ravel())
                assert same > 0.99, (case.source, way, same)
    """
    run_python(code.replace("sys.argv[1]", repr(str(Path(__file__).parents[1]))))


def test_the_gate_goes_on_if_the_base_has_no_lazy_array(monkeypatch, capsys):
    name = "scatter fp8 pages"
    monkeypatch.setitem(chains.CHAINS, name, (chains.scatter_pages, 4))
    monkeypatch.setattr(xl, "lazy", None)
    monkeypatch.setattr("sys.stdin", io.StringIO(f"{name}\n"))
    contender.main()
    reply = io.StringIO(capsys.readouterr().out)
    base = SimpleNamespace(stdin=io.StringIO(), stdout=reply, poll=lambda: None)
    base.seconds = lambda job: gate.Contender.seconds(base, job)

    assert name in gate.JOBS
    assert gate.slowdown(name, SimpleNamespace(seconds=lambda job: 1), base, rounds=2) is None
    assert "the base cannot do it: TypeError" in capsys.readouterr().out
