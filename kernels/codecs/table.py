"""The table of codecs, by ggml's names for them. The facts are those of llama.cpp b9222.

`xl.encode` and `xl.decode` know every row of `CODECS`. For GGUF files, a row's name must be the one
that the `gguf` package gives the type.

A recipe runs once and writes instructions. Each of its numbers is a vector with one record in each
lane, so choose with `lanes.where`, and not with `if`. It must put every field, and keep ggml's
order of floating-point operations.

`direct` has the simple recipes, which also guard against a reciprocal that overflows, and `recipes`
has those that search. If a code stands for several values, give the row a `Grid`, and a recipe from
`signed` or `ternary`.
"""

from dataclasses import replace

from xlarray.kernels.codecs import direct
from xlarray.kernels.codecs.codec import Codec
from xlarray.kernels.codecs.fields import Bits, Section, plane, woven
from xlarray.kernels.codecs.grids import Grid
from xlarray.kernels.codecs.recipes import (
    Grouped,
    ScaledImportance,
    Searched,
    Spilling,
    by_largest,
    by_peak,
    by_peak_step,
    by_search,
    clamping,
    importance,
    magnitudes,
    magnitudes_and_spread,
    squares,
    squares_and_spread,
)
from xlarray.kernels.codecs.searches import NEGLIGIBLE, Affine, Uneven, symmetric, symmetric_refined
from xlarray.kernels.codecs.signed import Signed
from xlarray.kernels.codecs.ternary import Ternary, with_one_shift, with_two_shifts
from xlarray.kernels.formats import FLOAT32


def _six_bit_scales() -> Section:
    """Lay out eight scales and eight minima of six bits each.

    The first four of each kind have a byte, whose top two bits hold part of a later one.
    """
    bits = []
    for half in 0, 1:
        for index in range(4):
            element, byte = 8 * half + index, 4 * half + index
            bits.append(Bits("scales", element, 0, 6, byte, 0))
            bits.append(Bits("scales", element + 4, 4, 2, byte, 6))
            bits.append(Bits("scales", element + 4, 0, 4, 8 + index, 4 * half))
    return tuple(bits)


def _scales_around_d() -> Section:
    """Lay out four pairs of bytes, each with four scales and then four bits of `d`."""
    section = woven(4, ("scales", 4, 3), ("d", 1, 4))
    return tuple(
        bits._replace(element=bits.element // 2, low=bits.element % 2 * 4)
        if bits.field == "d"
        else bits
        for bits in section
    )


_D, _MIN = plane("d", 2), plane("min", 2)
_NIBBLES, _FIFTH_BITS = plane("codes", 32, 4, run=16), plane("codes", 32, 1, low=4)
_K_NIBBLES, _K_PAIRS = plane("codes", 256, 4, run=32), plane("codes", 256, 2, run=32)
_IQ4_LEVELS = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
_E2M1_LEVELS = 0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12  # twice their values

_ONCE, _TWICE = ScaledImportance(1), ScaledImportance(2)
_THOROUGH, _IQ4 = Affine(-0.9, 0.05, 37), Uneven(_IQ4_LEVELS)
_INTO_MINIMA = Spilling(tuple(range(16)), distance=16, shift=0)
_INTO_LENT_BITS = Spilling((0, 1, 2, 3, 8, 9, 10, 11), distance=4, shift=4)

_IQ1 = Grid("IQ1_S", (-8, 0, 8), width=8, unit=1 / 8, distances=3)
_IQ2_LEVELS = 8, 25, 43
_IQ1_M = Ternary(_TWICE, with_two_shifts, negligible=1e-7, stretch=1.1125, refits=True)
_IQ2_S = Signed(_TWICE, tries=9, step=0.1, negligible=1e-8, stretch=0.9875)
_IQ3_XXS = Signed(_TWICE, tries=15, step=0.2, negligible=1e-8, stretch=1.0125)
_IQ3_S = Signed(_TWICE, tries=9, step=0.2, negligible=2**-149, stretch=1.033, revisits="any")

CODECS = {
    "q4_0": Codec(
        32,
        (_D, _NIBBLES),
        zero=8,
        plain=direct.by_peak,
        weighted=Searched(_ONCE, symmetric),
        weighs_by_row=True,
    ),
    "q4_1": Codec(
        32,
        (_D, _MIN, _NIBBLES),
        plain=direct.by_range,
        weighted=Searched(_ONCE, _THOROUGH),
        weighs_by_row=True,
    ),
    "q5_0": Codec(
        32,
        (_D, _FIFTH_BITS, _NIBBLES),
        zero=16,
        plain=direct.by_peak,
        weighted=Searched(_ONCE, symmetric),
        weighs_by_row=True,
    ),
    "q5_1": Codec(
        32,
        (_D, _MIN, _FIFTH_BITS, _NIBBLES),
        plain=direct.by_range,
        weighted=Searched(_ONCE, _THOROUGH),
        weighs_by_row=True,
    ),
    "q8_0": Codec(32, (_D, plane("codes", 32)), plain=direct.by_magnitude),
    "q2_k": Codec(
        256,
        (plane("scales", 32, 4, run=16), _K_PAIRS, _D, _MIN),
        groups=16,
        plain=Grouped(
            magnitudes, Affine(-0.5, 0.1, 16, is_absolute=True), by_largest, _INTO_MINIMA
        ),
        weighted=Grouped(_ONCE, _THOROUGH, by_search, _INTO_MINIMA),
    ),
    "q3_k": Codec(
        256,
        (
            plane("codes", 256, 1, low=2, run=32),
            _K_PAIRS,
            plane("scales", 16, 4, run=8),
            plane("scales", 16, 2, low=4, run=4),
            _D,
        ),
        groups=16,
        zero=4,
        scale_zero=32,
        plain=Grouped(squares, symmetric_refined, by_peak),
        weighted=Grouped(_TWICE, symmetric, by_search),
    ),
    "q4_k": Codec(
        256,
        (_D, _MIN, _six_bit_scales(), _K_NIBBLES),
        groups=8,
        plain=Grouped(magnitudes_and_spread, Affine(-1, 0.1, 21), by_largest, clamping),
        weighted=Grouped(_TWICE, _THOROUGH, by_search, _INTO_LENT_BITS),
    ),
    "q5_k": Codec(
        256,
        (_D, _MIN, _six_bit_scales(), plane("codes", 256, 1, low=4, run=32), _K_NIBBLES),
        groups=8,
        plain=Grouped(magnitudes_and_spread, Affine(-0.5, 0.1, 16), by_largest, clamping),
        weighted=Grouped(_TWICE, _THOROUGH, by_search, clamping),
    ),
    "q6_k": Codec(
        256,
        (
            plane("codes", 256, 4, run=64),
            plane("codes", 256, 2, low=4, run=32),
            plane("scales", 16),
            _D,
        ),
        groups=16,
        zero=32,
        plain=Grouped(squares, symmetric, by_peak, clears_negligible=True),
        weighted=Grouped(importance, symmetric, by_peak, clears_negligible=True),
    ),
    "iq4_nl": Codec(
        32,
        (_D, _NIBBLES),
        levels=_IQ4_LEVELS,
        plain=Searched(squares, _IQ4),
        weighted=Searched(_TWICE, _IQ4),
    ),
    "iq4_xs": Codec(
        256,
        (_D, plane("scales", 8, 2, low=4), plane("scales", 8, 4), plane("codes", 256, 4, run=16)),
        groups=8,
        scale_zero=32,
        levels=_IQ4_LEVELS,
        plain=Grouped(squares, _IQ4, by_peak_step),
        weighted=Grouped(_TWICE, _IQ4, by_peak_step),
    ),
    "iq1_s": Codec(
        256,
        (
            _D,
            plane("codes", 32),
            woven(8, ("high_codes", 4, 3), ("scales", 1, 3), ("shifts", 1, 1)),
        ),
        groups=8,
        grid=_IQ1,
        weighted=Ternary(_TWICE, with_one_shift, negligible=1e-12, stretch=1.125),
    ),
    "iq1_m": Codec(
        256,
        (plane("codes", 32), woven(32, ("high_codes", 1, 3), ("shifts", 1, 1)), _scales_around_d()),
        groups=16,
        grid=_IQ1,
        plain=replace(_IQ1_M, weights=squares),
        weighted=_IQ1_M,
    ),
    "iq2_xxs": Codec(
        256,
        (_D, woven(8, ("codes", 4, 8), ("signs", 4, 7), ("scales", 1, 4))),
        groups=8,
        grid=Grid("IQ2_XXS", _IQ2_LEVELS, width=8, unit=1 / 8, distances=2),
        weighted=Signed(_ONCE, 6, 0.1, NEGLIGIBLE, starts_fitted=True, revisits="all"),
    ),
    "iq2_xs": Codec(
        256,
        (
            _D,
            woven(32, ("codes", 1, 8), ("high_codes", 1, 1), ("signs", 1, 7)),
            plane("scales", 16, 4),
        ),
        groups=16,
        grid=Grid("IQ2_XS", _IQ2_LEVELS, width=8, unit=1 / 8, distances=2),
        weighted=Signed(_ONCE, tries=9, step=0.1, negligible=NEGLIGIBLE),
    ),
    "iq2_s": Codec(
        256,
        (
            _D,
            plane("codes", 32),
            plane("signs", 32),
            plane("high_codes", 32, 2),
            plane("scales", 16, 4),
        ),
        groups=16,
        grid=Grid("IQ2_S", _IQ2_LEVELS, width=8, unit=1 / 8, distances=1),
        plain=replace(_IQ2_S, weights=squares_and_spread),
        weighted=_IQ2_S,
    ),
    "iq3_xxs": Codec(
        256,
        (_D, plane("codes", 64), woven(8, ("signs", 4, 7), ("scales", 1, 4))),
        groups=8,
        grid=Grid("IQ3_XXS", (4, 12, 20, 28, 36, 44, 52, 62), width=4, unit=1 / 4, distances=2),
        plain=replace(_IQ3_XXS, weights=squares),
        weighted=_IQ3_XXS,
    ),
    "iq3_s": Codec(
        256,
        (
            _D,
            plane("codes", 64),
            plane("high_codes", 64, 1),
            plane("signs", 32),
            plane("scales", 8, 4),
        ),
        groups=8,
        grid=Grid("IQ3_S", (1, 3, 5, 7, 9, 11, 13, 15), width=4, unit=1, distances=3),
        plain=replace(_IQ3_S, weights=squares),
        weighted=_IQ3_S,
        has_flaw=True,
    ),
    "mxfp4": Codec(
        32, (plane("d", 1), _NIBBLES), levels=_E2M1_LEVELS, d_format=None, plain=direct.by_exponent
    ),
    # These are only decoded. The last two end in sums of their codes, which nothing here needs.
    "q1_0": Codec(128, (_D, plane("codes", 128, 1)), levels=(-1, 1)),
    "q8_1": Codec(32, (_D, plane("sums", 2), plane("codes", 32))),
    "q8_k": Codec(256, (plane("d", 4), plane("codes", 256), plane("sums", 32)), d_format=FLOAT32),
}
