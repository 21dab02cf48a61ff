"""The keys of an adapter's patterns, against the expression that peft makes of each."""

import re

import pytest

import xlarray as xl
from xlarray.checkpoint import patterns
from xlarray.checkpoint.patterns import Patterns

ATOMS = [*"ab1_.", r"\.", r"\d", r"\w", "[ab]", "[^.]", "[]a]", "{", "{}", "}"]
ANCHORS = "^", "$", r"\b"
REPEATS = *[""] * 8, "*", "+", "?", "*?", "{2}", "{0}", "{,2}", "{1,}", "{1,2}?", "{,}"


def as_peft(keys, name):
    return next((key for key in keys if re.match(rf"(.*\.)?({key})$", name)), None)


def draw_key(rng, depth=2):
    def term():
        if rng.random() < 0.1:
            return rng.choice(ANCHORS)
        is_group = depth and rng.random() < 0.25
        atom = f"({rng.choice(['', '?:'])}{draw_key(rng, depth - 1)})" if is_group else None
        return (atom or rng.choice(ATOMS)) + rng.choice(REPEATS)

    lengths = rng.integers(0, 4, rng.integers(1, 3))
    return "|".join("".join(term() for _ in range(length)) for length in lengths)


def test_the_first_key_that_matches_is_pefts(rng):
    found = set()
    for _ in range(300):
        keys = [draw_key(rng) for _ in range(4)]
        keys += [keys[0] + keys[1], keys[0] + keys[2]]  # which share states
        keys = [str(key) for key in rng.permutation(keys)]
        ours = Patterns(keys)
        for length in rng.integers(1, 6, 20):
            name = "".join(rng.choice(list("aab1._"), length))
            key = ours.first_match(name)
            assert key == as_peft(keys, name), (keys, name)
            found.add(key and keys.index(key))
    assert found >= {None, *range(6)}


@pytest.mark.parametrize(
    "form",
    [
        "model.layers.{}.experts.{}.up",
        r"^model\.layers\.{}\.experts\.{}\.up$",
        r".*\.layers\.{}\.\w+\.{}\.(up|down)",
        r"(layers.{0}.experts.{1}.up|layers.{0}.experts.{1}.down)",
    ],
)
def test_a_key_for_each_of_thousands_of_modules_stays_within_the_limit(form, monkeypatch):
    monkeypatch.setattr(patterns, "FIRST_STEPS", 10_000)
    places = [(layer, expert) for layer in range(40) for expert in range(50)]
    keys = [form.format(*place) for place in places]
    ours = Patterns(keys)
    names = ["model.layers.{}.experts.{}.up".format(*place) for place in places]
    assert list(map(ours.first_match, names)) == keys


@pytest.mark.parametrize("key", ["(a*)*!", ".*.*" + ".?" * 12 + "!", "(.|.|a)+!"])
def test_nothing_backtracks(key):
    name = "a." * 60 + "a" * 60
    assert Patterns([key]).first_match(name) is None
    assert Patterns([key]).first_match(name + "!") == key


@pytest.mark.parametrize(
    "keys",
    [
        ["((a{999}){999}){999}"],
        ["(((){999}){999}){999}"],
        [f"(.|{number})*!" for number in range(500)],
        [f"[\0-{chr(0xFFFF - number)}]" for number in range(500)],
    ],
)
def test_too_much_work_is_refused(keys, monkeypatch):
    monkeypatch.setattr(patterns, "FIRST_STEPS", 10_000)
    with pytest.raises(xl.Error, match="more than the limit"):
        list(map(Patterns(keys).first_match, ["model.layers.0.q_proj"] * 100))


@pytest.mark.parametrize(
    "key",
    ["(", ")", "[a", "[b-a]", "*", "a*+", "a{2,1}", "a{1000}", r"(a)\1", "(?!a)", "(?i)a", "\\"],
)
def test_other_expressions_are_refused(key):
    with pytest.raises(xl.Error, match="a key is a regular expression without"):
        Patterns([key])
