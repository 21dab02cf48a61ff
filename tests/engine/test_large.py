import numpy as np
import pytest

import xlarray as xl

pytestmark = pytest.mark.slow


def test_more_than_two_to_the_31_elements():
    # The source is untouched zero pages but for a few marks, so only results take memory.
    rows, columns = 46_349, 46_351
    assert rows * columns > 2**31
    source = xl.Literal(f"u8[{rows},{columns}]")
    marks = {(0, 1): 1, (rows // 2, 7): 2, (rows - 1, 3): 3, (rows - 2, columns - 1): 4}
    for place, value in marks.items():
        np.asarray(source)[place] = value

    result = source.transpose((1, 0))
    assert [np.asarray(result)[j, i] for i, j in marks] == list(marks.values())
    assert np.count_nonzero(np.asarray(result)) == len(marks)
    back = xl.asliteral(np.asarray(result).T)
    assert back.hash() == source.hash()
    np.asarray(result)[-1, -1] = 9
    assert back.hash() != source.hash()
    assert back != source

    flags = source.convert(
        "pred", out=xl.Literal.from_buffer(result.data, f"pred[{rows},{columns}]")
    )
    assert np.flatnonzero(np.asarray(flags)).tolist() == sorted(i * columns + j for i, j in marks)
    corner = source.slice((rows - 2, 3), (rows, columns), (1, columns - 4))
    assert np.asarray(corner).tolist() == [[0, 4], [3, 0]]
