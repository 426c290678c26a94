import paddle
import paddle.nn.functional as F

from samples.kit import INTEGERS, NUMBERS, PLAIN, each, named, sample

SAMPLES = [
    *each(named(paddle, "exp expm1 log log1p rsqrt reciprocal"), dtypes=NUMBERS),
    sample(paddle.sqrt, dtypes=("float64", "float32", *INTEGERS)),
    *each(named(paddle, "sin cos tan sinh cosh tanh erf sigmoid"), dtypes=NUMBERS),
    *each(named(paddle, "floor ceil trunc round sign abs square"), dtypes=NUMBERS),
    *each(named(paddle, "isnan isinf isfinite"), dtypes=NUMBERS),
    *each(named(paddle, "log2 log10"), dtypes=("float32",)),
    *each([paddle.stanh, paddle.exp], ()),
    sample(lambda x: paddle.atanh(x / 8)),
    sample(lambda x: [f(x * 1e-9) * 1e9 for f in named(paddle, "expm1 log1p sinh atanh")]),
    sample(lambda x: paddle.log2(2 ** x.floor()).floor(), dtypes=("float32",), **PLAIN),
    sample(lambda x: [paddle.logit(F.sigmoid(x / 4)), paddle.logit(x, 0.1)], **PLAIN),
]
