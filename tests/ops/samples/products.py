import operator

import paddle
import paddle.nn.functional as F

from samples.kit import (
    FIXED,
    NUMBERS,
    PAIR,
    PLAIN,
    M,
    N,
    sample,
)

SAMPLES = [
    *(
        sample(operator.matmul, *shapes, **PLAIN)
        for shapes in [
            ((N, M), (M, 3)),
            ((M,), (M,)),
            ((2, N, M), (M,)),
            ((M,), (2, M, N)),
            ((2, 3, N, M), (M, 5)),
        ]
    ),
    sample(operator.matmul, (2, 1, N, M), (3, M, 5), **PLAIN, gradient=False),
    sample(lambda x, y: paddle.matmul(x, y, True, transpose_y=True), (M, N), (3, M), **PLAIN),
    sample(lambda x, w, b: [F.linear(x, w, b), F.linear(x, w)], (N, 2, M), (M, 3), (3,), **PLAIN),
    sample(paddle.bmm, (2, N, M), (2, M, 3), **PLAIN),
    sample(lambda x: paddle.bmm(x, x, "a name"), (N, 3, 3), **PLAIN),
    sample(paddle.mv, *PAIR, **PLAIN),
    sample(paddle.dot, (M,), (M,), dtypes=NUMBERS),
    sample(lambda a, x, y: paddle.addmm(a, x, y, 0.5, 2.0), (N, 3), (N, M), (M, 3), **PLAIN),
    *(
        sample(paddle.einsum, equation, *shapes, **PLAIN, empty=False)
        for equation, *shapes in [
            ("bqhd,bkhd->bhqk", (2, N, 3, 4), (2, M, 3, 4)),
            ("i,j->ij", (N,), (M,)),
            ("...ij,j", (2, N, M), (M,)),
            ("ijk->ki", (N, 2, M)),
            ("ij,jk,kl->li", (N, 2), (2, 3), (3, M)),
            ("iji->ji", (N, 2, N)),
            ("ii,ij", (N, N), (N, M)),
            ("bij,bjk->bik", (1, N, M), (3, M, 2)),
            ("ij,kj->", (N, 2), (M, 2)),
        ]
    ),
    sample(paddle.einsum, "ij,ij->i", (N, 1), (1, M), **PLAIN, empty=False, gradient=False),
    sample(
        lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True),
        *[(2, N, 3, 4)] * 3,
        **PLAIN,
        **FIXED,
    ),
]
