import paddle

from samples.kit import NUMBERS, Index, M, N, sample

SAMPLES = [
    sample(lambda x: [x.sort(), x.sort(0, True), x.argsort(), x.argsort(0, True)], dtypes=NUMBERS),
    sample(lambda x: [x.argsort(1, down, True) for down in (False, True)], (N, 40, 2)),
    sample(
        lambda x: [*x.topk(3), *x.topk(1, 0), *x.topk(6, 1, False, False)],
        dtypes=NUMBERS,
        empty=False,
    ),
    sample(
        lambda x: [*x.topk(2), *x.topk(40), x.kthvalue(2), x.kthvalue(9, 1, True)],
        (N, 150),
        empty=False,
    ),
    sample(lambda x, k: [*x.topk(k)], (N, M), Index((), 5, 1), empty=False, gradient=False),
    sample(lambda x: [*x.topk(1), x.sort()], (N, 1), empty=False),
    sample(
        lambda x, y: [
            paddle.searchsorted(x.sort(), y),
            paddle.searchsorted(x, y, True, True),
            paddle.bucketize(y, x[0].sort()),
        ],
        *((N, 6), (N, M)),
        dtypes=NUMBERS,
        empty=False,
    ),
]
