import paddle
import paddle.nn.functional as F

from samples.kit import FIXED, NUMBERS, Index, M, Mask, N, sample

SAMPLES = [
    sample(
        lambda x: [paddle.nonzero(x), paddle.where(x[0, 0] > 0)],
        (2, N, M),
        dtypes=NUMBERS,
        empty=False,
    ),
    sample(lambda mask: paddle.nonzero(mask), Mask((1,))),
    sample(
        lambda x, mask: [x.masked_select(mask), x.masked_select(mask[0])],
        (N, M),
        Mask((N, M)),
        dtypes=NUMBERS,
        empty=False,
    ),
    sample(lambda x, mask: x.masked_scatter(mask, x * 2), (N, M), Mask((N, M)), **FIXED),
    sample(
        lambda n: [F.sequence_mask(n), F.sequence_mask(n, 3, "float32")],
        Index((N, 2), 6),
        empty=False,
    ),
    sample(lambda x, n: x.repeat_interleave(n, 1), (N, M), Index((M,), 3), empty=False),
]
