import paddle
import paddle.nn.functional as F

from samples.kit import ALL, NUMBERS, Index, M, N, sample

SAMPLES = [
    sample(lambda x: [paddle.full([2, 3], 0.1, x.dtype), paddle.ones([], x.dtype)], dtypes=ALL),
    sample(lambda x: [paddle.zeros_like(x), paddle.full_like(x, 2, "int32")], dtypes=ALL),
    sample(lambda x: paddle.full([2], x.sum(), x.dtype), gradient=False),
    sample(lambda x: [paddle.shape(x), paddle.numel(x), x.clone(), x.T.contiguous()]),
    sample(lambda x: paddle.arange(2, 11, 2, x.dtype), dtypes=NUMBERS),
    sample(lambda x: [paddle.arange(5, -4, -2), paddle.arange(0, 2, 0.25), paddle.arange(0)]),
    sample(lambda x: paddle.arange(paddle.shape(x)[0], dtype=x.dtype), dtypes=NUMBERS),
    sample(lambda x: paddle.arange(1.3, -4, -0.01, x.dtype), tolerance=1e-30),
    sample(lambda n: [paddle.arange(n), paddle.arange(1, n, 3)], Index((), 9, 2)),
    sample(lambda x: [paddle.linspace(-3, 3, n, x.dtype) for n in (1, 2, 10)]),
    sample(lambda x: paddle.linspace(2, float("inf"), 1, x.dtype)),
    sample(lambda x: [paddle.eye(3, dtype=x.dtype), paddle.eye(2, 4)], dtypes=NUMBERS),
    sample(lambda x: [x.tril(), x.triu(1), x.tril(-2)], (2, N, M), dtypes=ALL),
    sample(lambda labels: F.one_hot(labels, 5), Index((N, 2), 5)),
]
