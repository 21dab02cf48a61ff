"""`xlarray shape`, on the kinds of text that people paste."""

import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

from xlarray.cli import xlarray

SHAPE = "f32[1000,3]{1,0:T(8,128)}"
REPORT = f"""\
Ran out of memory in memory space hbm. Used 17.1G of 16.00G hbm.
  1. Size: 500.0K
     Operator: op_type="add" op_name="jit(f)/add[ shape=(1000, 3) ]"
     Shape: {SHAPE}
     Unpadded size: 11.7K
     Extra memory due to padding: 488.3K (42.7x expansion)
     XLA label: %fusion.1 = {SHAPE} fusion(f32[]{{:T(256)}} %p.1, f32[10...
     ==========================
"""


def run(*words, given=None):
    result = CliRunner().invoke(xlarray, ["shape", *words], given, catch_exceptions=False)
    assert result.exit_code == 0
    return result.output


def test_it_names_the_axis_to_blame_and_a_better_order():
    assert run(SHAPE).splitlines() == [
        SHAPE,
        "  logical  11.72 KiB (12,000 bytes)",
        "  stored   500.00 KiB (512,000 bytes)",
        "  padding  488.28 KiB (500,000 bytes), 42.67x expansion",
        "    axis 0  1000",
        "    axis 1     3 -> 128  42.67x",
        "  Least padding with these tiles: f32[1000,3]{0,1:T(8,128)}, 32.00 KiB (32,768 bytes)",
    ]


@pytest.mark.parametrize(
    "text",
    [
        f"Shape: {SHAPE}",
        f"2020-05-04 09:05:40.7: E  1578 xla_util.cc:76]      Shape: {SHAPE}\r\n",
        f"\x1b[31mShape:\x1b[0m {SHAPE}\x1b[0m",
        f"ROOT %fusion.1 = {SHAPE} fusion(s8[2]{{0}} %a), kind=kLoop",
        f"Allocating {SHAPE}.",
        REPORT,
        REPORT.replace("\n", "\r\n") * 2,
        repr(REPORT),
    ],
    ids=range(8),
)
def test_pasted_text_gives_the_same_answer(text):
    assert (
        run(text) == run(*text.split()) == run("-", given=b"\xff\n" + text.encode()) == run(SHAPE)
    )


def test_braces_that_the_shell_expanded_are_put_back():
    assert run("f32[2,3,4]0", "f32[2,3,4]2", "f32[2,3,4]1:T(8)") == run("f32[2,3,4]{0,2,1:T(8)}")


def test_each_entry_of_a_report_is_explained():
    assert run(REPORT + "Shape: u8[4]{0}\n") == run(SHAPE) + "\n" + run("u8[4]")


def test_a_gpu_report_names_its_parameters_differently():
    report = "Buffer 1:\n  Entry Parameter Subshape: u8[4]\nBuffer 2:\n  Shape: u8[5]\n"
    assert run(report) == run("u8[4]") + "\n" + run("u8[5]")


def test_a_tuple_has_a_total_and_a_section_for_each_array():
    output = run(f"%t = ((), (token[], {SHAPE}), s8[0]) tuple(%a, %b)")
    total, first, second = output.split("\n\n")
    assert "stored   500.00 KiB" in total
    assert first + "\n" == "member {1,1}: " + run(SHAPE)
    assert second.startswith("member {2}: s8[0]")


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("pred[]{:T(256)E(32)}", "tile's extra axes 1 -> 256 256.00x bits, E(32) 8 -> 32 4.00x"),
        ("f32[3,5]{1,0:T(*,4)L(10)}", "axes 0,1 15 -> 16 1.07x tail, L(10) 16 -> 20 1.25x"),
        ("s4[7]{0:E(4)}", "logical 4 bytes stored 4 bytes The layout has no tiles"),
        ("f32[8,128]{1,0:T(8,128)}", "No order of the axes is smaller"),
    ],
)
def test_other_causes(text, expected):
    assert expected in " ".join(run(text).split())


def test_drawing():
    rows = run("--draw", "f32[3,3]{1,0:T(2,2)}").splitlines()[-3:]
    assert rows == ["     0  1  4", "     2  3  6", "     8  9 12"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["Size: 4.0K"], "not one of XLA's element types"),
        (["(float32[2], f32[3])"], "'float32' is not one"),
        (["Size: 1K\nShape: f32[2,3]{1,0:T(8,1..."], "line 2, column 26"),
        (["f32[2,3]:T(8,128)"], "expected the end of the shape"),
        (["f32[?]"], "unbounded"),
        (["--draw", SHAPE], "at most 1024 elements"),
    ],
)
def test_refusals_are_one_message_and_status_2(words, message):
    command = [Path(sys.executable).with_name("xlarray"), "shape", *words]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.startswith("xlarray: ")
    assert message in result.stderr


def test_every_shape_of_an_out_of_memory_report():
    report = """Shape: u8[1]
        #allocation7 [shape = 'u8[2]{0}', space=vmem, size = 0x400]
        allocation 0: size 3, parameter 0, shape |u8[3]| at ShapeIndex {}
           4.00GiB( 50%);    4.00GiB;     0;     3; u8[4], 2\u00d7u8[5]"""
    assert run(report) == "\n".join(run(f"u8[{size}]") for size in range(1, 6))
