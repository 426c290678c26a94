import numpy as np
import paddle
from shadow import VaryingFloat, VaryingInt

from samples.kit import ALL, NUMBERS, PAIR, PLAIN, Index, M, Mask, N, sample

S = np.s_


def written(x, subscript, value):
    x = x.clone()
    x[subscript] = value
    return x


SAMPLES = [
    sample(
        lambda x: [x[1], x[-1, 2], x[..., None, 1], x[1:], x[:-2, ::2]], dtypes=ALL, empty=False
    ),
    sample(lambda x: [x[::-1], x[5:1:-2, 3:99], x[4:2], x[-99:3], x[None, ...]]),
    sample(lambda x: [x[...], x[None]], ()),
    sample(
        lambda x, i, j: [x[i], x[:, j], x[i, j], x[i, :, j], x[0, :, j], x[:, j, 0, j]],
        *((4, 4, 4, 4), Index((N, 1), 4, -4), Index((3,), 4, -4)),
        strided=False,  # Eager misplaces the elements that it picks from a transposed tensor.
        empty=False,
    ),
    sample(lambda x: [x[[1, 1, 0]], x[1:, [2, 0]], x[[0, 1], [1, 2]]], strided=False, empty=False),
    sample(lambda x, i: [x[i], x[:, i], x[i, [0, 1]], x[i, i]], (4, 3, M), Index((), 3, -3)),
    sample(lambda x, i: [x[i], x[:, i], x[:i], x[i:, 1]], (N, M), VaryingInt(2), empty=False),
    sample(lambda x, i: [x[i], x[i:], x[:, :i]], (N, M), VaryingInt(-2), empty=False),
    sample(lambda x, i: [x[:i], x[i:] * 2], (N, M), Index((), 4, 1), empty=False),
    *(
        sample(written, (N, M), subscript, 2.1, dtypes=ALL, empty=False)
        for subscript in (1, S[1::2], S[::-2], [0, 2])
    ),
    sample(lambda x, y: [written(x, 0, y), written(x, S[1:], y[None, None])], *PAIR, empty=False),
    sample(lambda x, y: written(x, S[:, None, -1], y), (N, M), (N, 1), empty=False),
    sample(
        lambda x, y: written(x, 0, y.astype("int32")),
        *PAIR,
        **PLAIN,
        gradient=False,
        empty=False,
    ),
    sample(written, (4, M), Index((), 4, -4), (M,), dtypes=NUMBERS),
    sample(written, (4, M), VaryingInt(-1), (M,)),
    sample(written, (N, M), S[1:3], VaryingFloat(0.1), empty=False),
    sample(written, (5, M), Index((3,), 5, unique=True), (3, M), dtypes=NUMBERS),
    sample(
        lambda x, i, y: written(x, S[1:, i], y),
        (N, 5),
        Index((3,), 5, unique=True),
        (3,),
        empty=False,
    ),
    sample(written, (N, M), Mask((N, M)), 0.5, dtypes=NUMBERS),
    sample(written, (N, M), Mask((N,)), (M,), empty=False),
    sample(lambda x, mask: written(x, S[:, mask], 1), (N, M), Mask((M,)), empty=False),
    sample(lambda x, i, y: x.index_put([i], y, True), (4, M), Index((6,), 4, -4), (6, M), **PLAIN),
    sample(lambda x: paddle.slice(x, [0, 1], [1, -3], [2**31 - 1, -1]), empty=False),
    sample(lambda x: paddle.strided_slice(x, [1], [1], [9], [3]), empty=False),
]
SAMPLES += [
    sample(lambda x, y: paddle.slice_scatter(x, y, [0], [1], [4], [2]), (5, M), (2, M)),
    sample(lambda x, y: paddle.select_scatter(x, y, 1, -2), (N, 4), (N,), empty=False),
    sample(
        lambda x, mask: [x[mask], x[mask[:, 0]], x[:, mask[0], 1], x[1, mask[0], ::2]],
        *((N, M, 4), Mask((N, M))),
        dtypes=ALL,
        strided=False,
        empty=False,
    ),
    sample(
        lambda x, mask: [
            written(x, mask, x[mask] * 2),
            written(x, S[mask[:, 0], 1], 3.0),
            written(x, S[:, mask[0], 1], x[:, mask[0], 2]),
            x.index_put([mask], x[mask], True),
        ],
        *((N, M, 4), Mask((N, M))),
        strided=False,
        empty=False,
    ),
]
