import paddle
import paddle.nn.functional as F

from samples.kit import FIXED, NUMBERS, PLAIN, Index, M, N, sample

SAMPLES = [
    sample(lambda i, w: [F.embedding(i, w), F.embedding(i, w, 1)], Index((N, 2), 4), (4, M)),
    sample(
        lambda x, i: [x.gather(i), x.gather(i, 1), x.index_select(i, -1)],
        *((4, 4, 4), Index((N,), 4)),
        dtypes=NUMBERS,
        empty=False,
    ),
    sample(
        lambda x, i: [x.gather(i), x.gather(i[0], 1), x.index_select(i)],
        (4, 4),
        Index((N,), 4, -4),
        gradient=False,
        empty=False,
    ),
    sample(paddle.gather_nd, (4, 4, M), Index((N, 2), 4, -4), dtypes=NUMBERS),
    sample(paddle.scatter_nd_add, (4, M), Index((N, 1), 4, -4), (N, M), **PLAIN, empty=False),
    sample(lambda x, i: x.take_along_axis(i, 1), (N, 4), Index((N, 2), 4, -4), **FIXED),
    sample(paddle.index_sample, (N, 4), Index((N, 2), 4)),
    sample(lambda x, i, y: x.put_along_axis(i, y, 1), (N, 4), Index((N, 1), 4), (N, 1), **FIXED),
    sample(
        lambda x, i, y: x.put_along_axis(i, y, 0, "add"),
        *((4, M), Index((N, M), 4), (N, M)),
        **PLAIN,
        **FIXED,
    ),
    sample(paddle.scatter, (5, M), Index((3,), 5, unique=True), (3, M), dtypes=NUMBERS),
    sample(paddle.scatter, (4, M), Index((N,), 4), (N, M), False, **PLAIN),
    sample(lambda x, i, y: x.index_add(i, 1, y), (M, 4), Index((N,), 4), (M, N), **PLAIN),
]
