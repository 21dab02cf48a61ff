"""Many globs at once, against trying each on every name."""

from fnmatch import fnmatchcase

from xlarray.checkpoint.steps.globs import matching


def test_the_index_finds_what_fnmatch_finds(rng):
    words = ["a", "b", "ab", "", "1", "[", "]", "*"]
    names = {".".join(rng.choice(words, rng.integers(1, 5))) for _ in range(400)}
    pieces = [*words, ".", ".", ".", "?", "[.a]", "[!.]", "[]]"]
    for _ in range(30):
        globs = ["".join(rng.choice(pieces, rng.integers(1, 7))) for _ in range(100)]
        globs = [glob for glob in globs if any(fnmatchcase(name, glob) for name in names)]
        expected = {n: g for g in reversed(globs) for n in names if fnmatchcase(n, g)}
        assert len(globs) > 8
        assert matching(names, globs) == expected
