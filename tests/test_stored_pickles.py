"""A pickled Literal names the modules of its classes, so those may not move."""

import base64
import pickle
import zlib

import xlarray as xl

STORED = (
    "eNprYJmqysgABrFTNHo4kkozc0oy84qn9LCnp5YklpQUTZk8pUe8IiexqCixUi8nsyS1KDEHRgNV+UBZQFXcaUX5ufFJ"
    "pWlpqUVT2qYETUE2jjOpsiQVbAhQqbMC1E4GJgbsYEorSD9fsZlJtFFstYFViIaJZi3Y0AzmDLYeXrBVqTmpual5JcVw"
    "8Qx2MIvHmYXBnuEAxAyupDRDM7AhtZjqeNgx7OQuNjaKtrE1hmvwZmydktQGlkzVAwCMS2Jy"
)


def test_literals_that_the_first_release_pickled():
    tiled, pair = pickle.loads(zlib.decompress(base64.b64decode(STORED)))
    assert (tiled, str(tiled.shape)) == (xl.asliteral([1, 2]), "s64[2]{0:T(4)}")
    assert pair == xl.Literal.parse("(bf16[2], s32[<=3]) ({0.5, -2}, {7})")
