"""What makes layouts legal, under both strategies, and the hook for back ends."""

import functools

import numpy as np
import pytest
from hlo.graphs import entry, layout, opcodes, tree

import xlarray as xl
from xlarray import hlo


@pytest.fixture(params=["minimize", "propagate"])
def assign(request):
    def assign(module, constraints=(), **options):
        before = str(module)
        assigned = hlo.assign_layouts(module, constraints, strategy=request.param, **options)
        hlo.verify(assigned, constraints, layouts=True)
        assert str(module) == before
        return assigned

    return assign


X = "x = f32[4,6]{0,1} parameter(0)\n"
DOT = X + "out = f32[4,4] dot(x, x), lhs_contracting_dims={1}, rhs_contracting_dims={1}"


def test_a_dot_takes_any_layout_until_a_back_end_objects(assign):
    assert tree(assign(entry(DOT)).entry.root) == "dot(x, x)"
    assert tree(assign(entry(DOT), [hlo.RowMajor({"sort"})]).entry.root) == "dot(x, x)"
    for constraint in hlo.RowMajor({"dot"}), hlo.RowMajor():
        module = assign(entry(DOT), [constraint])
        assert opcodes(module) == ["parameter", "copy", "dot"]


@pytest.mark.parametrize(
    ("free", "expected"),
    [([0], "(f32[4,6]{1,0})->f32[4,6]{1,0}"), (["result"], "(f32[4,6]{0,1})->f32[4,6]{0,1}")],
)
def test_a_free_entry_layout_is_chosen_and_written_in_the_header(assign, free, expected):
    module = assign(entry(X + "out = f32[4,6] negate(x)"), free=free)
    assert opcodes(module) == ["parameter", "negate"]
    assert module.attributes["entry_computation_layout"] == f"{{{expected}}}"


def test_a_free_result_follows_the_parameter_that_it_is_stored_over(assign):
    text = f"""HloModule m, input_output_alias={{ {{}}: (0, {{}}, may-alias) }}
        main {{ {X} out = f32[4,6] custom-call(x), custom_call_target="f" }}"""
    assert str(assign(hlo.parse(text), free=["result"]).entry_layout.result) == "f32[4,6]{0,1}"


def test_a_parameter_that_is_the_result_in_another_layout(assign):
    assert tree(assign(entry(X, "(f32[4,6]{0,1})->f32[4,6]{1,0}")).entry.root) == "copy(x)"


def test_a_tuple_is_copied_deeply_and_only_where_it_differs(assign):
    given, wanted = (f"(f32[2,3]{{1,0}}, (s8[], f32[2,3]{{{o}}}))" for o in ("0,1", "1,0"))
    module = assign(entry(f"x = {given} parameter(0)", f"({given})->{wanted}"))
    assert str(module.entry.root.shape) == wanted
    assert opcodes(module).count("copy") == 1


def test_a_custom_call_is_row_major_but_for_opaque_operands(assign):
    body = (
        'o = opaque[] parameter(1)  out = f32[4,6]{0,1} custom-call(x, o), custom_call_target="f"'
    )
    assert tree(assign(entry(X + body)).entry.root) == "copy(custom-call(copy(x), o))"


def test_a_custom_call_that_states_its_layouts(assign):
    body = """x = f32[4,6] parameter(0)
        call = f32[4,6]{0,1} custom-call(x), custom_call_target="f",
          operand_layout_constraints={f32[4,6]{0,1}}
        out = f32[4,6] negate(call)"""
    call = assign(entry(body), [hlo.RowMajor({"custom-call"})]).instruction("call")
    assert [str(op.shape) for op in (call, *call.operands)] == ["f32[4,6]{0,1}"] * 2


@pytest.mark.parametrize("operation", ["cholesky(x)", "all-gather(x)", "not-invented-yet(x)"])
def test_other_operations_are_row_major(operation):
    module = hlo.assign_layouts(entry(X + f"out = f32[4,6] {operation}"))
    assert module.entry.root.operands[0].opcode == "copy"


def test_feeds_keep_the_layouts_that_the_host_uses(assign):
    body = """
        token = token[] after-all()
        fed = (f32[4,6]{0,1}, token[]) infeed(token)
        data = f32[4,6] get-tuple-element(fed), index=0
        sent = token[] outfeed(data, token), outfeed_shape=f32[4,6]{1,0}"""
    module = assign(entry(body))
    assert layout(module, "data") == (0, 1)
    assert str(module.instruction("sent").operands[0].shape) == "f32[4,6]{1,0}"


def test_a_channel_whose_other_end_is_elsewhere_keeps_its_layout(assign):
    body = """
        token = token[] after-all()
        going = (f32[4,6]{1,0}, u32[], token[]) send(x, token), channel_id=3
        gone = token[] send-done(going), channel_id=3"""
    assert tree(assign(entry(X + body)).instruction("going")) == "send(copy(x), token)"


LOOP = """
    HloModule m, entry_computation_layout={{(f32[4,4]{layout})->f32[4,4]{layout}}}
    step {{
      state = (f32[4,4]) parameter(0)
      a = f32[4,4] get-tuple-element(state), index=0
      b = f32[4,4] {operation}
      ROOT next = (f32[4,4]) tuple(b)
    }}
    test {{ state = (f32[4,4]) parameter(0)  ROOT on = pred[] constant(false) }}
    ENTRY main {{
      x = f32[4,4] parameter(0)
      start = (f32[4,4]) tuple(x)
      loop = (f32[4,4]) while(start), condition=test, body=step
      ROOT out = f32[4,4] get-tuple-element(loop), index=0
    }}"""


def test_a_loop_has_one_layout_for_its_state(assign):
    text = LOOP.format(layout="{0,1}", operation="transpose(a), dimensions={1,0}")
    loop = assign(hlo.parse(text)).instruction("loop")
    body, condition = loop.callee("body"), loop.callee("condition")
    places = loop, *loop.operands, body.root, *body.parameters, *condition.parameters
    assert len({op.shape for op in places}) == 1


def test_only_the_search_carries_a_layout_into_a_loop():
    module = hlo.parse(LOOP.format(layout="{0,1}", operation="negate(a)"))
    assert opcodes(hlo.assign_layouts(module, strategy="propagate")).count("copy") == 2
    assert opcodes(hlo.assign_layouts(module)).count("copy") == 0


def test_tiles_pass_through_a_loop(assign):
    module = assign(hlo.parse(LOOP.format(layout="{1,0:T(2,2)}", operation="negate(a)")))
    assert all(op.opcode != "copy" for op in module.instructions())
    assert str(module.instruction("b").shape) == "f32[4,4]{1,0:T(2,2)}"


def test_tiles_cross_the_transposes_and_reshapes_that_they_leave_free(assign):
    body = """
        x = f32[16,8] parameter(0)
        turned = f32[8,16] transpose(x), dimensions={1,0}
        abs = f32[8,16] abs(turned)
        split = f32[2,4,16] reshape(abs)"""
    module = assign(entry(body, "(f32[16,8]{0,1:T(2,4)})->f32[2,4,16]{2,1,0:T(2,4)}"))
    assert opcodes(hlo.simplify(module)) == ["parameter", "bitcast", "abs", "bitcast"]


def test_callers_of_one_computation_share_its_layouts(assign):
    module = hlo.parse("""
        f { p = f32[4,6] parameter(0)  ROOT n = f32[4,6] negate(p) }
        ENTRY main {
          x = f32[4,6]{0,1} parameter(0)
          y = f32[4,6]{1,0} parameter(1)
          a = f32[4,6] call(x), to_apply=f
          b = f32[4,6] call(y), to_apply=f
          ROOT out = (f32[4,6], f32[4,6]) tuple(a, b)
        }""")
    root = assign(module).entry.root
    assert tree(root) == "tuple(call(copy(x)), call(y))"


@pytest.mark.parametrize("opcode", ["copy", "negate"])
def test_any_instruction_that_names_a_computation_gets_the_new_one(assign, opcode):
    text = f"f {{ p = f32[] parameter(0) }} main {{ {X} y = f32[4,6] {opcode}(x), to_apply=f }}"
    module = assign(hlo.parse(text))
    assert module.instruction("y").called == (module.computation("f"),)


def test_a_custom_fusion_is_left_as_it_is(assign):
    kernel = """k {
        p = f32[4,6]{0,1} parameter(0)
        q = f32[4,6]{1,0} negate(p)
        r = f32[4,6]{0,1} abs(q)
    }"""
    body = "x = f32[4,6] parameter(0)  out = f32[4,6] fusion(x), kind=kCustom, calls=k"
    module = hlo.parse(f"{kernel} ENTRY main {{ {body} }}")
    assigned = assign(module)
    assert str(assigned.computation("k")) == str(module.computation("k"))
    assert tree(assigned.entry.root) == "copy(fusion(copy(x)))"


def test_a_copy_has_the_sharding_and_the_source_of_what_it_copies(assign):
    attributes = {"sharding": "{devices=[2,1]<=[2]}", "metadata": '{op_name="x"}'}
    body = X + "".join(f", {key}={value}" for key, value in attributes.items())
    assert assign(entry(body, "(f32[4,6]{0,1})->f32[4,6]{1,0}")).entry.root.attributes == attributes


@pytest.mark.parametrize("sizes", ["<=4,6", "?,6", "0,6"])
def test_dynamic_and_empty_arrays(assign, sizes):
    module = assign(entry(f"x = f32[{sizes}]{{0,1}} parameter(0)  out = f32[{sizes}] negate(x)"))
    assert opcodes(module).count("copy") == 1
    assert len(hlo.explain(module).movements) == (sizes != "0,6")


def on(opcode, act):
    """A constraint on the instructions of one opcode."""
    return lambda demands: demands.instruction.opcode == opcode and act(demands)


IOTA = "i = f32[4,6] iota(), iota_dimension=0  out = f32[2,4,6] broadcast(i), dimensions={1,2}"


def test_a_required_layout_may_have_tiles(assign):
    tiled = on("dot", lambda demands: demands.require(0, "{1,0:T(2,2)}"))
    first, second = assign(entry(DOT), [tiled]).entry.root.operands
    assert (str(first.shape), second.name) == ("f32[4,6]{1,0:T(2,2)}", "x")


def test_a_requirement_replaces_the_assumption_of_row_major(assign):
    body = X + 'out = f32[4,6] custom-call(x), custom_call_target="f"'
    columns = on("custom-call", lambda demands: demands.require(0, "F"))
    assert tree(assign(entry(body), [columns]).entry.root) == "custom-call(x)"


def test_a_requirement_on_one_member_of_a_tuple(assign):
    body = "x = f32[4,6] parameter(0)  top = (f32[4,2], s32[4,2]) topk(x), k=2"
    indices = on("topk", lambda demands: demands.require(("result", 1), "F"))
    top = assign(entry(body), [indices], free=["result"]).entry.root
    assert str(top.shape) == "(f32[4,2]{1,0}, s32[4,2]{0,1})"


@pytest.mark.parametrize("number", [np.int64, np.uint8, np.array])
def test_numpy_integers_name_parameters_operands_and_members(assign, number):
    module = entry("x = f32[4,6] parameter(0)  top = (f32[4,2], s32[4,2]) topk(x), k=2")
    operand = on("topk", lambda demands: demands.require(number(0), "F"))
    member = on("topk", lambda demands: demands.require(("result", number(1)), "F"))
    assigned = assign(module, [operand, member], free=[number(0), "result"])
    assert [str(op.shape) for op in assigned.instructions()] == [
        "f32[4,6]{0,1}",
        "(f32[4,2]{1,0}, s32[4,2]{0,1})",
    ]
    assert opcodes(assign(module, [operand], free=np.arange(1))) == ["parameter", "topk"]


def test_a_preference_is_met_unless_something_is_required(assign):
    wish = on("iota", lambda demands: demands.prefer("result", "F"))
    assert layout(assign(entry(IOTA), [wish]), "i") == (0, 1)
    assert layout(assign(entry(IOTA), [wish, hlo.RowMajor({"iota"})]), "i") == (1, 0)


def test_the_search_gives_up_a_preference_to_save_a_copy():
    module = entry("x = f32[4,6] parameter(0)  out = f32[4,6] negate(x)")
    wish = [on("negate", lambda demands: demands.prefer("result", "F"))]
    assert opcodes(hlo.assign_layouts(module, wish, strategy="propagate")).count("copy") == 2
    assert opcodes(hlo.assign_layouts(module, wish)).count("copy") == 0


def test_a_propagation_rule():
    def inner_axes(layout):
        return xl.Layout([axis - 1 for axis in layout.minor_to_major if axis])

    rule = on("broadcast", lambda demands: demands.propagate("result", 0, inner_axes))
    propagate = functools.partial(hlo.assign_layouts, strategy="propagate")
    module = entry(IOTA, "()->f32[2,4,6]{1,0,2}")
    assert layout(propagate(module), "i") == (1, 0)
    assert layout(propagate(module, [rule]), "i") == (0, 1)


def test_demands_that_no_copy_can_reconcile_are_both_named(assign):
    def columns(demands):
        if demands.instruction.name == "out":
            demands.require(0, "F")

    with pytest.raises(xl.Error, match=r"out must be \{0,1\} by columns.*\{1,0\} by RowMajor"):
        assign(entry(DOT), [columns, hlo.RowMajor()])


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda demands: demands.require(2, "C"), "one of 2 operands; got 2"),
        (lambda demands: demands.require((0, 1), "C"), "no member of a tuple"),
        (lambda demands: demands.require(0, "{0}"), "operand 0 of out"),
        (lambda demands: demands.prefer(0, (1, 0)), "operand 0 of out"),
        (lambda demands: demands.propagate(0, 1, "C"), "rule must be callable"),
    ],
)
def test_a_constraint_that_asks_for_nonsense(act, message):
    with pytest.raises(xl.Error, match=message):
        hlo.assign_layouts(entry(DOT), [on("dot", act)])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda module: hlo.assign_layouts(str(module)), "hlo.parse"),
        (lambda module: hlo.assign_layouts(module, strategy="best"), "'minimize' or 'propagate'"),
        (lambda module: hlo.assign_layouts(module, hlo.RowMajor()), "must be a list"),
        (lambda module: hlo.assign_layouts(module, ["dot"]), "must be callable"),
        (lambda module: hlo.assign_layouts(module, free="result"), "free is a list"),
        (lambda module: hlo.assign_layouts(module, free=[1]), "got 1"),
        (lambda module: hlo.assign_layouts(module, free=np.array(0)), "free is a list"),
        (lambda module: hlo.assign_layouts(module, free=[0.0]), "must be an integer"),
        (lambda module: hlo.verify(module, [lambda d: d.tie(np.arange(2))]), "must be an integer"),
        (lambda module: hlo.RowMajor("dot"), "such as {'dot'}"),
        (lambda module: hlo.RowMajor({"convolutions"}), "is it convolution"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(xl.Error, match=message):
        call(entry(DOT))
