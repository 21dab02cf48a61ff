"""Small texts whose work doubles with each line, and files that are too large."""

import numpy as np
import pytest

import xlarray as xl
from xlarray import hlo
from xlarray.hlo.formats import files

PAIR = "a = f32[] parameter(0)  b = f32[] parameter(1)"


def chain(count, first, line, last):
    """In `line` and `last`, OLD is the number of the previous link, and NEW that of this one."""
    lines = [line.replace("NEW", str(n + 1)).replace("OLD", str(n)) for n in range(count)]
    return "\n".join([first, *lines, last.replace("OLD", str(count))])


def tuples(count, last="}"):
    return chain(count, "ENTRY e { t0 = f32[] parameter(0)", "tNEW = tuple(tOLD, tOLD)", last)


def calls(count, body):
    first = """no { x = f32[] parameter(0)  ROOT k = pred[] constant(false) }
    c0 { x = f32[] parameter(0)  one = f32[] constant(1)  ROOT y = f32[] add(x, one) }"""
    last = "ENTRY e { x = f32[] parameter(0)  ROOT y = f32[] call(x), to_apply=cOLD }"
    return hlo.parse(chain(count, first, f"cNEW {{ x = f32[] parameter(0)  {body} }}", last))


def twice(count, operation):
    one, other = operation.replace("X", "x"), operation.replace("X", "y")
    return calls(count, f"y = f32[] {one}  ROOT z = f32[] {other}")


def test_tuples_that_double():
    assert hlo.memory(hlo.parse(tuples(8))).output_bytes == 4 * 2**8
    with pytest.raises(xl.Error, match="50,000 members"):
        hlo.parse(tuples(40))


@pytest.mark.parametrize("job", [hlo.memory, hlo.explain, hlo.assign_layouts, hlo.verify])
def test_a_large_tuple_that_is_used_over_and_over(job):
    use = f'y = f32[] custom-call({", ".join(["tOLD"] * 100)}), custom_call_target="f" }}'
    with pytest.raises(xl.Error, match="wherever they are used"):
        job(hlo.parse(tuples(12, use)))


@pytest.mark.parametrize(
    "operation", ["call(X), to_apply=cOLD", "while(X), body=cOLD, condition=no"]
)
@pytest.mark.parametrize("job", [hlo.memory, lambda module: hlo.evaluate(module, 0.0)])
def test_calls_that_double(operation, job):
    with pytest.raises(xl.Error, match="1,000 times as large"):
        job(twice(18, operation))


def test_calls_that_double_a_few_times_still_run():
    assert hlo.evaluate(twice(8, "call(X), to_apply=cOLD"), 0.0)[()] == 2**8


@pytest.mark.parametrize(
    ("trips", "depth", "message"), [(2, 40, "16 deep"), (100, 5, "1,000,000,000 instructions")]
)
def test_loops_in_loops(trips, depth, message):
    config = f'backend_config={{"known_trip_count":{{"n":"{trips}"}}}}'
    module = calls(depth, f"ROOT y = f32[] while(x), body=cOLD, condition=no, {config}")
    with pytest.raises(xl.Error, match=message):
        hlo.evaluate(module, 0.0)


def test_reducers_in_reducers():
    reduction = """v = f32[2] broadcast(a), dimensions={}
    ROOT r = f32[] reduce(v, b), dimensions={0}, to_apply=cOLD }"""
    first = f"c0 {{ {PAIR}  ROOT r = f32[] add(a, b) }}"
    text = chain(40, first, f"cNEW {{ {PAIR}  {reduction}", f"ENTRY e {{ {PAIR}  {reduction}")
    with pytest.raises(xl.Error, match="4 deep"):
        hlo.evaluate(hlo.parse(text), 1.0, 0.0)


def test_an_array_that_doubles():
    line = "tNEW = concatenate(tOLD, tOLD), dimensions={0}"
    module = hlo.parse(chain(40, "ENTRY e { t0 = f32[1] parameter(0)", line, "}"))
    with pytest.raises(xl.Error, match="64 GiB"):
        hlo.evaluate(module, np.float32([1]))


def test_a_huge_text_is_refused_unread(tmp_path):
    with (tmp_path / "m.txt").open("wb") as file:
        file.truncate(files.MOST_TEXT_BYTES + 1)
    with pytest.raises(xl.Error, match=r"m\.txt: .* 1 GiB"):
        hlo.load(tmp_path / "m.txt")
