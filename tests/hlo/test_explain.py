"""The reasons given for copies, and whether the advice works."""

import json
import shutil
import subprocess
from dataclasses import replace
from xml.etree import ElementTree

import pytest
from hlo.graphs import CONSTRAINTS, bytes_moved, entry, module_of, random_steps

import xlarray as xl
from xlarray import hlo

BEFORE = """
    x = f32[4,6] parameter(0)
    w = f32[6,5] parameter(1)
    abs.2 = f32[4,6] abs(x), metadata={source_file="model.py" source_line=7}
    dot.3 = f32[4,5] dot(abs.2, w), lhs_contracting_dims={1}, rhs_contracting_dims={0}
"""
HEADER = "(f32[4,6]{0,1}, f32[6,5]{1,0})->f32[4,5]{1,0}"


def reasons(explanation):
    return [[demand.text for demand in movement.demands] for movement in explanation.movements]


def scheduled(body, callees=""):
    return hlo.parse(f"HloModule m, is_scheduled=true\n{callees}\nENTRY main {{ {body} }}")


def test_the_report_names_both_demands_the_source_and_the_remedy():
    assigned = hlo.assign_layouts(entry(BEFORE, HEADER), [hlo.RowMajor()], strategy="propagate")
    assert str(hlo.explain(assigned)).splitlines() == [
        "1 instruction changes a layout: 96 bytes",
        "",
        "  copy.1, 96 bytes, at model.py:7",
        "    copy of x: f32[4,6]{0,1} -> f32[4,6]{1,0}",
        "    because parameter 0 is {0,1} by the entry layout",
        "        but dot.3 needs {1,0} (through abs.2)",
        "    To remove it, lay out parameter 0 as {1,0}.",
        "    With jax.experimental.layout: "
        "x = jax.device_put(x, Format(Layout((0, 1)), x.sharding))",
    ]


@pytest.mark.parametrize(
    "module",
    [entry(BEFORE, HEADER), entry(BEFORE.replace("4,6] p", "4,6]{0,1} p"))],
    ids=["in the header", "on the parameter"],
)
def test_a_module_from_before_assignment_is_given_layouts_first(module):
    explanation = hlo.explain(module)
    assert explanation.is_reassigned
    assert reasons(explanation) == [
        ["parameter 0 is {0,1} by the entry layout", "dot.3 needs {1,0}"]
    ]
    assert hlo.explain(module, []).moved_bytes == 0
    assert hlo.explain(module, as_written=True).module is module


def test_layouts_that_were_assigned_are_never_assigned_again():
    module = hlo.assign_layouts(entry(BEFORE, HEADER))
    explanation = hlo.explain(module)
    assert (explanation.module, explanation.movements) == (module, ())
    assert str(explanation) == "No instruction changes a layout."


def test_a_constraint_is_named():
    explanation = hlo.explain(entry(BEFORE, HEADER), [hlo.RowMajor({"dot"})])
    assert reasons(explanation)[0][1] == "dot.3 needs {1,0} by RowMajor"


def test_an_array_that_meets_its_own_transpose():
    body = """
        x = f32[4,4] parameter(0)
        t = f32[4,4]{0,1} transpose(x), dimensions={1,0}
        sum = f32[4,4] add(x, t)"""
    (movement,) = hlo.explain(entry(body)).movements
    assert movement.demands[1].text.startswith("sum needs {0,1}, which is {1,0} on its own axes,")
    assert movement.remedies == ()


def test_two_demands_of_one_instruction_are_told_apart():
    body = """
        x = f32[4,4] iota(), iota_dimension=0
        t = f32[4,4] transpose(x), dimensions={1,0}
        d = f32[4,4] dot(x, t), lhs_contracting_dims={1}, rhs_contracting_dims={0}"""
    assert reasons(hlo.explain(entry(body))) == [
        [
            "d needs {1,0} for operand 0",
            "d needs {0,1}, which is {1,0} on its own axes, for operand 1",
        ]
    ]


def test_copies_are_ranked_and_told_apart():
    explanation = hlo.explain(
        scheduled("""
            x = f32[8,8] parameter(0)
            y = f32[16,16] parameter(1)
            z = f32[8,1] parameter(2)
            small = f32[8,8]{0,1} copy(x)
            again = f32[8,8]{0,1} copy(x)
            large = f32[16,16]{0,1} copy(y)
            tiled = f32[8,8]{1,0:T(4,4)} copy(x)
            same = f32[8,8] copy(x)
            unit = f32[8,1]{0,1} copy(z)
            free = f32[64] reshape(x)
            start = (f32[8,8]{1,0:S(1)}, f32[8,8], u32[]) copy-start(x)
            done = f32[8,8]{1,0:S(1)} copy-done(start)""")
    )
    found = {m.instruction.name: (m.kind, m.byte_size) for m in explanation.movements}
    assert list(found.items()) == [
        ("large", ("layout", 1024)),
        *((name, ("layout", 256)) for name in ("small", "again", "tiled")),
        ("same", ("plain", 256)),
        ("start", ("memory", 256)),
        ("unit", ("plain", 32)),
    ]
    assert explanation.moved_bytes == 1024 + 3 * 256
    assert explanation.movements[2].repeats.name == "small"
    report = explanation.to_string(limit=1)
    assert "and 3 more" in report
    assert "2 copies keep their layout: 288 bytes" in report


def test_padding_is_ranked_and_each_buffer_counted_once():
    narrow, wide = "f32[1000,3]{1,0:T(8,128)}", "f32[100,100]{1,0:T(8,128)}"
    module = scheduled(f"""
        a = {wide} parameter(0)
        b = {narrow} parameter(1)
        full = f32[8,128]{{1,0:T(8,128)}} parameter(2)
        view = f32[1,1000,3]{{2,1,0:T(8,128)}} bitcast(b)
        both = ({wide}, {narrow}) tuple(a, b)""")
    explanation = hlo.explain(module)
    assert [(p.instruction.name, p.byte_size, str(p.tightest)) for p in explanation.paddings] == [
        ("b", 4 * 1000 * (128 - 3), "f32[1000,3]{0,1:T(8,128)}"),
        ("a", 4 * (104 * 128 - 100 * 100), "None"),
    ]
    assert "takes 42.67x its values" in str(explanation)


def test_a_copy_inside_a_fusion_inside_a_loop():
    callees = """
        fused {
          p = f32[4,4] parameter(0)
          t = f32[4,4]{0,1} transpose(p), dimensions={1,0}
          ROOT c = f32[4,4] copy(t)
        }
        step {
          s = f32[4,4] parameter(0)
          ROOT f = f32[4,4] fusion(s), kind=kLoop, calls=fused, metadata={source_file="a.py"}
        }
        test { s = f32[4,4] parameter(0)  ROOT on = pred[] constant(true) }"""
    body = """x = f32[4,4] parameter(0)
        y = f32[8,8] parameter(1)
        larger_but_once = f32[8,8]{0,1} copy(y)
        loop = f32[4,4] while(x), body=step, condition=test,
          backend_config={"known_trip_count":{"n":"12"}}"""
    explanation = hlo.explain(scheduled(body, callees))
    assert str(explanation).splitlines()[2] == "  c, 64 bytes, fused into f, at a.py, runs 12 times"


def test_a_fusion_without_inner_layouts_moves_nothing_after_a_round_trip():
    module = hlo.parse("""
        fused {
          i = f32[4,6] iota(), iota_dimension=0
          p = f32[4,6] parameter(0)
          e = f32[4,6] add(i, p)
          t = f32[6,4] transpose(e), dimensions={1,0}
          ROOT n = f32[6,4] negate(t)
        }
        ENTRY main {
          x = f32[4,6]{0,1} parameter(0)
          f = f32[6,4] fusion(x), kind=kLoop, calls=fused
          ROOT y = f32[4,6]{0,1} transpose(f), dimensions={1,0}
        }""")
    text = str(hlo.simplify(hlo.assign_layouts(module)))
    assert "bitcast" in text
    assert str(hlo.parse(text)) == text
    assert hlo.explain(hlo.parse(text)).movements == ()


def test_a_custom_kernel_is_blamed_by_its_callers_name():
    body = """x = f32[4,6]{0,1} parameter(0)
        c = f32[4,6] copy(x)
        gemm = f32[4,6] fusion(c), kind=kCustom, calls=kernel"""
    module = scheduled(body, "kernel { p = f32[4,6] parameter(0)  n = f32[4,6] negate(p) }")
    assert reasons(hlo.explain(module))[0][1] == "gemm needs {1,0} as a custom kernel"


def following(module, remedy):
    """The module with the entry layouts that a remedy names. Its result is a flat tuple."""
    parameters = list(module.entry_layout.parameters)
    results = list(module.entry_layout.result.elements)
    for number, path, layout in remedy:
        shapes, at = (results, *path) if number is None else (parameters, number)
        shapes[at] = shapes[at].replace(layout=layout)
    header = f"{{({', '.join(map(str, parameters))})->{xl.Shape.from_elements(results)}}}"
    return replace(module, attributes={"entry_computation_layout": header})


def test_every_remedy_saves_what_it_promises(rng):
    tried = 0
    for _ in range(40):
        module = module_of(random_steps(rng, 5), rng)
        explanation = hlo.explain(hlo.assign_layouts(module, CONSTRAINTS), CONSTRAINTS)
        for movement in explanation.movements:
            assert len(movement.demands) == 2 * (movement.kind == "layout")
            for remedy in movement.remedies:
                better = hlo.assign_layouts(following(module, remedy), CONSTRAINTS)
                assert bytes_moved(better) <= explanation.moved_bytes - movement.byte_size
                tried += 1
    assert tried > 10


def test_a_remedy_may_be_other_tiles():
    module = scheduled("""
        x = f32[8,8]{1,0} parameter(0)
        c = f32[8,8]{1,0:T(4,4)} copy(x)
        d = f32[8,8]{1,0:T(4,4)} dot(c, c), lhs_contracting_dims={1}, rhs_contracting_dims={0}""")
    assert "lay out parameter 0 as {1,0:T(4,4)}." in str(hlo.explain(module))


def test_plain_data():
    fields = json.loads(json.dumps(hlo.explain(entry(BEFORE, HEADER)).to_dict()))
    (movement,) = fields.pop("movements")
    assert fields == {
        "module": "m",
        "is_reassigned": True,
        "moved_bytes": 96,
        "total_bytes": 96,
        "paddings": [],
    }
    assert movement["demands"][0]["origin"] == "x"
    assert movement["remedies"] == [[{"parameter": 0, "path": [], "layout": "{1,0}"}]]
    assert (movement["before"], movement["source"]) == ("f32[4,6]{0,1}", "model.py:7")


ODD_SOURCE = BEFORE.replace("model.py", r"a\"]\\N<b>&lt;\033[2J.py")


def test_a_source_stays_text():
    explanation = hlo.explain(entry(ODD_SOURCE, HEADER))
    assert r'at a"]\N<b>&lt;\x1b[2J.py:7' in str(explanation)
    assert r'a\"]\\N<b>&amp;lt;\\x1b[2J.py:7"' in explanation.to_dot()


@pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")
def test_graphviz_draws_it():
    drawing = hlo.explain(entry(ODD_SOURCE, HEADER)).to_dot()
    picture = subprocess.run(["dot", "-Tsvg"], input=drawing.encode(), capture_output=True)
    assert (picture.returncode, picture.stderr) == (0, b"")
    assert r'a"]\N<b>&lt;\x1b[2J.py:7' in ElementTree.fromstring(picture.stdout).itertext()


def test_the_drawing_marks_copies_and_their_origins():
    lines = hlo.explain(entry(BEFORE, HEADER)).to_dot().splitlines()
    marked = [line.split('"')[1].split()[0] for line in lines if 'fillcolor="#' in line]
    assert sorted(marked) == ["copy.1", "dot.3", "x"]
    assert sum("->" in line for line in lines) == 4


def test_a_large_module_is_drawn_around_its_copies():
    lines = [f"v{n + 1} = f32[4,6] abs(v{n})" for n in range(500)]
    module = entry("\n".join(["v0 = f32[4,6]{0,1} parameter(0)", *lines]))
    drawing = hlo.explain(module).to_dot()
    assert "= copy" in drawing
    assert "of 502 instructions are shown" in drawing
    assert len(drawing.splitlines()) < 50
