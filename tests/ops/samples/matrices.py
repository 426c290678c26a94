import paddle.nn.functional as F

from samples.kit import NUMBERS, PLAIN, M, N, sample

SAMPLES = [
    sample(lambda x: [x.diagonal(), x.diagonal(2, 2, 0), x.diagonal(-1)], (N, M, 4), empty=False),
    sample(lambda x: [x.trace(), x.trace(1, 2, 0), x[0].diag(-1)], (N, M, 4), empty=False),
    sample(lambda x: [x[0].diag(), x[0].diag(-2, 0.1), x.diag_embed(1, 2, 0)], empty=False),
    sample(lambda x, y: [x.kron(y), y.kron(x)], (N, M), (3,), dtypes=NUMBERS, empty=False),
    sample(lambda x, y: [x.cross(y), x.cross(y, -1)], (N, 3, 3), (N, 3, 3), **PLAIN, empty=False),
    sample(F.bilinear, (N, 4), (N, 5), (3, 4, 5), (1, 3), **PLAIN, empty=False),
]
