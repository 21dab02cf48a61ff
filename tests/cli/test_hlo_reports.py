"""`xlarray hlo memory`, `collectives`, `diff` and `report`."""

import base64
import gzip
import hashlib
import json
import re
import shutil
import subprocess
import sys
import textwrap
from html.parser import HTMLParser
from pathlib import Path

import pytest
from click.testing import CliRunner

import xlarray as xl
from xlarray.cli import xlarray

STEM = "dump/module_0003.jit_f.cpu_after_optimizations"
ASSIGNMENT = """BufferAssignment:
allocation 0: size 1024, parameter 0, shape |f32[256]| at ShapeIndex {}:
allocation 1: size 5000, page 0, preallocated-temp:
allocation 2: size 70000, color 5, preallocated-temp:
"""


def module(size=256, first_line=1, file="model.py"):
    def at(line):
        return f'metadata={{source_file="{file}" source_line={first_line + line}}}'

    return f"""HloModule jit_f, is_scheduled=true, replica_count=2
    ENTRY main {{
      x = f32[256] parameter(0), metadata={{op_name="state['w']"}}
      all = f32[512] all-gather(x), dimensions={{0}}, replica_groups=mesh['d'=2] {{'d'}}, {at(0)}
      wide = f32[{size}] custom-call(all), custom_call_target="__cudnn$fmha", {at(1)}
      y = f32[256] copy(x), {at(2)}
      ROOT r = (f32[256], f32[{size}]) tuple(y, wide)
    }}"""


@pytest.fixture(autouse=True)
def dump(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("dump").mkdir()
    Path(f"{STEM}.txt.gz").write_bytes(gzip.compress(module().encode()))
    Path(f"{STEM}-buffer-assignment.txt").write_text(ASSIGNMENT)


def run(words, given=None, status=0):
    result = CliRunner().invoke(xlarray, ["hlo", *words.split()], given, catch_exceptions=False)
    assert result.exit_code == status
    return result


def test_memory_says_which_figure_is_whose():
    result = run("memory dump --module jit_f")
    assert "by our estimate: 4.00 KiB (4,096 bytes), at wide (model.py:2)" in result.stdout
    assert "XLA's own buffer assignment: 5.88 KiB (6,024 bytes)" in result.stdout
    assert "(argument state)" in result.stdout
    assert result.stderr == f"xlarray: reading {Path(STEM).name}.txt.gz\n"
    assert json.loads(run("memory - --json", module()).stdout)["assigned_bytes"] is None


def test_memory_does_not_wait_for_numpy():
    Path("m.txt").write_text("e { x = f32[2] constant({1, 2})  y = f32[2] negate(x) }")
    code = """
        import sys
        from xlarray.cli import xlarray
        xlarray(["hlo", "memory", "m.txt"], standalone_mode=False)
        print("numpy" in sys.modules)
    """
    output = subprocess.check_output([sys.executable, "-c", textwrap.dedent(code)], text=True)
    assert output.endswith("False\n")


def test_collectives():
    assert re.search(
        r"2.00 KiB +1 +1 +all-gather +d +1 of 2: \{0,1\} +all +model.py:1",
        run("collectives dump").stdout,
    )
    (found,) = json.loads(run("collectives dump --json").stdout)["collectives"]
    assert (found["groups"], found["axes"], found["byte_size"]) == ([[0, 1]], ["d"], 2048)


def test_diff_passes_over_lines_that_have_only_moved():
    Path("moved.txt").write_text(module(first_line=11, file="other/model.py"))
    assert json.loads(run("diff dump moved.txt --json --module jit_f").stdout)["lines"] == []
    Path("larger.txt").write_text(module(512))
    result = run("diff dump larger.txt", status=1).stdout
    assert re.search(r"peak memory +4.00 KiB +5.00 KiB +\+25.0%", result)
    assert re.search(r"model.py:2 +peak memory +1.00 KiB +2.00 KiB", result)
    assert "flops leave out 1 call of __cudnn$fmha" in result


@pytest.mark.parametrize(
    ("words", "status"),
    [
        ("dump larger.txt --max-growth 24", 1),
        ("dump larger.txt --max-growth 25", 0),
        ("larger.txt dump --max-growth 0", 0),
        ("larger.txt dump", 1),
        ("dump dump --max-growth nan", 2),
    ],
)
def test_the_status_of_diff(words, status):
    Path("larger.txt").write_text(module(512))
    run(f"diff {words}", status=status)


def test_diff_fails_when_only_xlas_own_total_grows():
    shutil.copytree("dump", "later")
    (assignment,) = Path("later").glob("*buffer-assignment.txt")
    assignment.write_text(ASSIGNMENT.replace("5000", "5600"))
    result = run("diff dump later --max-growth 9", status=1).stdout
    assert re.search(r"XLA allocates +5.88 KiB +6.47 KiB +\+10.0%", result)
    run("diff dump later --max-growth 10")


def test_a_module_that_is_yet_to_be_partitioned():
    early = Path("dump/module_0003.jit_f.before_optimizations.txt")
    early.write_text("e { x = f32[8] parameter(0), sharding={devices=[2]<=[2]} }")
    for words in f"collectives {early}", f"diff {early} {early} --max-growth 2":
        with pytest.raises(xl.Error, match=f"yet to partition.*use {Path(STEM).name}"):
            run(words)
    assert json.loads(run(f"report {early} --json").stdout)["sent_bytes"] is None
    assert "No instruction sends" not in run(f"report {early} -o -").stdout


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)


def test_the_page_needs_nothing_else_and_keeps_names_as_text():
    odd = r"</td></title><script>alert(1)</script><img src=x>&amp;\033[2J"
    output = run("report - -o out.html", module(file=odd).replace("jit_f", "<b>")).stdout
    assert output.startswith("- Memory peaks at 4.00 KiB")
    assert "\x1b" not in output
    text = Path("out.html").read_text("utf-8")
    page = Page(text)
    names = [tag for tag, _ in page.tags]
    assert names.count("script") == 1
    assert not {"b", "img", "link"} & set(names)
    assert all("src" not in found and found.get("href", "#")[0] == "#" for _, found in page.tags)
    assert odd.replace(r"\033", r"\x1b") + ":2" in page.texts
    script = re.search("<script>(.*)</script>", text, re.DOTALL)[1]
    assert base64.b64encode(hashlib.sha256(script.encode()).digest()).decode() in text


def test_where_the_report_goes():
    fields = json.loads(run("report dump --json").stdout)
    assert (fields["peak_bytes"], fields["copied_bytes"], fields["collective_bytes"]) == (
        4096,
        1024,
        2048,
    )
    assert 'donate_argnames="state"' in fields["findings"][-1]["advice"]
    assert not Path("report.html").exists()
    run("report dump")
    assert run("report dump -o -").stdout == Path("report.html").read_text("utf-8")
    with pytest.raises(xl.Error, match=r"gone/report\.html: No such"):
        run("report dump -o gone/report.html")


def test_layout_takes_a_folders_unoptimized_module():
    Path("dump/module_0003.jit_f.before_optimizations.txt").write_text(
        "early { x = f32[] parameter(0) }"
    )
    assert "%early" in run("layout dump").stdout


def test_diff_sees_the_hosts_memory():
    for size in 256, 512:
        root = f'y = f32[{size}]{{0:S(5)}} custom-call(), custom_call_target="f"'
        Path(f"{size}.txt").write_text(f"HloModule m, is_scheduled=true ENTRY main {{ {root} }}")
    result = run("diff 256.txt 512.txt --max-growth 50", status=1).stdout
    assert re.search(r"other memory spaces +1.00 KiB +2.00 KiB", result)


def test_a_buffer_assignment_that_is_cut_short():
    (assignment,) = Path("dump").glob("*buffer-assignment.txt")
    assignment.write_text("allocation 0: size 16, parameter 0\n")
    with pytest.raises(xl.Error, match="cut short"):
        run("memory dump")
