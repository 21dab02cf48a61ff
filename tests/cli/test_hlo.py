"""`xlarray hlo layout` and `xlarray hlo explain`."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from click.testing import CliRunner

import xlarray as xl
from xlarray import hlo
from xlarray.cli import xlarray

TEXT = """HloModule m, entry_computation_layout={(f32[8,8]{0,1})->f32[8,8]{0,1}}
ENTRY main {
  x = f32[8,8] parameter(0), metadata={op_name="é"}
  t = f32[8,8] transpose(x), dimensions={1,0}
  ROOT d = f32[8,8] dot(t, t), lhs_contracting_dims={1}, rhs_contracting_dims={0}
}
"""


@pytest.fixture(autouse=True)
def dump(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("m.txt").write_text(TEXT, encoding="utf-8")


def run(words, given=None, status=0):
    result = CliRunner().invoke(xlarray, ["hlo", *words.split()], given, catch_exceptions=False)
    assert result.exit_code == status
    return result


def test_layout_prints_the_module_alone_on_standard_output():
    result = run("layout m.txt")
    assert result.stdout == str(hlo.assign_layouts(hlo.parse(TEXT), [hlo.RowMajor()]))
    assert result.stderr == "Changes of layout move 256 bytes.\n"


@pytest.mark.parametrize(
    ("options", "moved", "result"),
    [
        ("--row-major none", 0, "{0,1}"),
        ("--row-major sort,gather", 0, "{0,1}"),
        ("--row-major dot --row-major transpose", 3 * 256, "{0,1}"),
        ("--free 0", 256, "{0,1}"),
        ("--free 0,result", 0, "{1,0}"),
        ("--free all --strategy propagate", 0, "{1,0}"),
    ],
)
def test_options_of_layout(options, moved, result):
    fields = json.loads(run(f"layout m.txt --json {options}").stdout)
    assert fields["moved_bytes"] == moved
    assert fields["entry_layout"].endswith(f"f32[8,8]{result}")
    hlo.verify(hlo.parse(fields["text"]), layouts=True)


def test_simplify_makes_bitcasts():
    assert "bitcast(%x)" in run("layout m.txt --simplify").stdout


def test_layout_can_be_piped_into_explain():
    report = run("explain -", run("layout -", "\ufeff" + TEXT.replace("\n", "\r\n")).stdout).stdout
    assert report.startswith("1 instruction changes a layout: 256 bytes")
    assert "To remove it, lay out the result as {1,0}." in report


def test_the_forms_of_an_explanation():
    explanation = hlo.explain(hlo.parse(TEXT))
    assert run("explain m.txt").stdout == f"{explanation}\n"
    assert "and 1 more" in run("explain m.txt --top 0").stdout
    assert json.loads(run("explain m.txt --json").stdout) == explanation.to_dict()
    assert run("explain m.txt --dot").stdout == f"{explanation.to_dot()}\n"
    assert "= copy" in run("layout m.txt --dot").stdout
    assert "transpose of x" in run("explain m.txt --as-written").stdout
    assert "not both" in run("explain m.txt --json --dot", status=2).stderr


@pytest.mark.parametrize(
    ("words", "given", "message"),
    [
        ("explain gone.txt", None, "^gone.txt: No such file"),
        ("explain .", None, r"^\.: this folder has no"),
        ("explain -", "module @jit_f {", "^standard input: line 1.*StableHLO"),
        ("layout -", TEXT.replace("{1,0}\n", "{1,1}\n"), "^standard input: %t"),
        ("layout m.txt --free 1", None, "^m.txt: free takes"),
        ("layout m.txt --row-major dots", None, "is it dot"),
    ],
)
def test_refusals(words, given, message):
    with pytest.raises(xl.Error, match=message):
        run(words, given)


def test_the_command_reports_bad_text_without_a_traceback():
    Path("m.txt").write_text("main {\n  x = f32[2] abs(y)\n}")
    command = [Path(sys.executable).with_name("xlarray"), "hlo", "layout", "m.txt"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.splitlines() == [
        "xlarray: m.txt: line 2, column 18: no instruction named %y comes before this",
        "    x = f32[2] abs(y)",
        "                   ^",
    ]
