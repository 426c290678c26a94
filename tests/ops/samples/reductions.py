import numpy as np
import paddle
import paddle.nn.functional as F

from samples.kit import ALL, FLOATS, NUMBERS, PLAIN, M, N, sample

SAMPLES = [
    *(
        sample(
            lambda x, f: [f(x), f(x, 1), f(x, [0, -1], keepdim=True), f(x[0, 0, 0])],
            *((2, N, M), getattr(paddle, name)),
            dtypes=dtypes,
            empty=False,
        )
        for names, dtypes in [
            ("sum", ALL),
            ("max min amax amin", NUMBERS),
            ("mean logsumexp", FLOATS),
            ("all any", ("bool", "float32")),
        ]
        for name in names.split()
    ),
    sample(lambda x: [x.sum(0), x.sum(1), x.mean(), x.prod(0), (x > 0).all(), (x > 0).any(0)]),
    sample(lambda x: [x.prod(), x.prod(1, keepdim=True)], (2, 3), dtypes=NUMBERS, **PLAIN),
    sample(lambda x: [x.sum(dim=1, dtype="float64"), x.sum(1, True)], tolerance=1e-5),
    *(
        sample(
            lambda x, f: [
                f(x),
                f(x, 0),
                f(x, -1, True),
                f(x, keepdim=True, dtype="int32"),
                f(x.T),
            ],
            *((N, M), f),
            dtypes=NUMBERS,
            empty=False,
        )
        for f in (paddle.argmax, paddle.argmin)
    ),
    sample(
        lambda x: [x.norm(), *(x.norm(n, 1) for n in (0, 1, 2, 3, np.inf))],
        **PLAIN,
        empty=False,
    ),
    sample(
        lambda x: [F.normalize(x), (x * 0).norm(2, 1), x.norm("fro", [0, 1])],
        **PLAIN,
        empty=False,
    ),
    sample(lambda x: [x.var(), x.var(1), x.std(0, unbiased=False)], empty=False),
]
