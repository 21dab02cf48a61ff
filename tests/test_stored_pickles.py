"""A pickle names the modules of its classes, so moving one of those must not lose it."""

import base64
import pickle
import zlib

import xlarray as xl

STORED = (
    "eNp1Uk1v00AQ9Rc0bUoRQoAEHDjGlwihqgcuSLRSkbayUOCGIms3GccrOXa0XqMUVIkcYi57Y/i/zK7rqoGyB3tm/N6b"
    "N7P+Ef32Q8+dKY7M83XBleKX4zrnKxjnRZVSpOayXKAZfiiqT332C+MNTtG83GX06DSr1LJGE10Az3rwKL9vIibLORVY"
    "uMUJJubFf/gLJedoDs7gq5zBuU16ERawoMU4f2juncmF1FYsYH6LG8yfdh832CKIOAHBRR46Wj64tnCU5I9uhHwW/KTA"
    "Y6ENNcYg8kMWWWtbvJN+yDxnPLHqt6q+rTI/iWnGA7elc1U1KzJnBm6olNfYeQPRIhfmST+5akotlzBeFbyklQ0n4Agf"
    "Ke2GvqKb2UvrqlEzQPPsbx710e6C9okygyWUbiee3Yl5vLtfUa2BeoTvq7XDbMnTFt3uTm3UZ617UlfN1QI05u86vV0U"
    "Zd4/nAcpFM5EWstvgCxqhBmIRhZkklrvkRzXWtnN3IxSSA2KF/2bUBfXEaGGmaqWqWiyDBS1mOBtuX1xqcGJEPT0ld/9"
    "y17g3X3QXpM5qk+Ov7yZfn/99vPoOL5yojD+AzXbIDY="
)


def test_values_that_an_earlier_version_pickled():
    *shardings, plan, literal = pickle.loads(zlib.decompress(base64.b64decode(STORED)))
    texts = [
        "{devices=[2,2]<=[2,2]T(1,0)}",
        "{devices=[2,1,2]0,3,1,2 last_tile_dims={manual}}",
        "{{replicated}, {maximal device=1 shard_as 2}}",
    ]
    assert shardings == [*map(xl.HloSharding.parse, texts)]
    assert [*map(str, shardings)] == texts
    assert str(plan) == str(xl.plan_reshard("f32[4]", "{devices=[2]<=[2]}", "{devices=[2]1,0}"))
    assert (literal, str(literal.shape)) == (xl.asliteral([1, 2]), "s64[2]{0:T(4)}")
