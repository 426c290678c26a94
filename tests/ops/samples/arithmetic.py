import operator

import numpy as np
import paddle
import paddle.nn.functional as F
from shadow import VaryingFloat, VaryingInt

from samples.kit import (
    ALL,
    BITS,
    NUMBERS,
    PAIR,
    PLAIN,
    M,
    Mask,
    N,
    each,
    named,
    sample,
)

ORDER = "lt le gt ge eq ne"


NUMBER_KINDS = (2, -3, 2.5, np.float32(1.5), np.int64(3))


def with_numbers(name, numbers=NUMBER_KINDS):
    combine = getattr(operator, name)

    def both_ways(x):
        plain = [number for number in numbers if type(number) in (int, float)]
        return [combine(x, number) for number in numbers] + [combine(n, x) for n in plain]

    both_ways.__name__ = f"{name} with numbers"
    return both_ways


def mixed_dtypes(name):
    combine = getattr(operator, name)

    def with_every_0d_dtype(x, y):
        others = [(y.abs() + 1.1).astype(dtype) for dtype in NUMBERS]
        return [[combine(x, other), combine(other, x), combine(other, x[0])] for other in others]

    with_every_0d_dtype.__name__ = f"{name} with 0-d tensors"
    return with_every_0d_dtype


def in_place(x, y):
    x = x.clone()
    x.add_(y).scale_(0.5, 1.0).clip_(-1, 2).tanh_().multiply_(y)
    return x, x.clone().zero_(), x.clone().fill_(3), paddle.assign(x, y * 1), F.relu_(x * 1)


SAMPLES = [
    *each(named(operator, f"add sub mul truediv {ORDER}"), *PAIR, dtypes=NUMBERS),
    *each(named(operator, "floordiv mod"), *PAIR, dtypes=NUMBERS, gradient=False),
    *each(named(paddle, "add subtract multiply divide"), (N, 1), (), dtypes=NUMBERS),
    *each(named(paddle, "maximum minimum fmax fmin"), *PAIR, dtypes=NUMBERS),
    *each(named(paddle, "logical_and logical_or logical_xor equal"), *PAIR, dtypes=ALL),
    *each(named(operator, "and_ or_ xor"), *PAIR, dtypes=BITS),
    *each([operator.invert, paddle.logical_not], dtypes=BITS),
    *each(map(with_numbers, f"add sub mul truediv {ORDER}".split()), dtypes=NUMBERS),
    *each(map(with_numbers, ["floordiv", "mod"]), dtypes=NUMBERS, gradient=False),
    *each([with_numbers(n, (2, 0.5)) for n in ("add", "mul", "gt", "eq")], dtypes=("bool",)),
    *each(
        map(mixed_dtypes, ["add", "mul", "truediv", "floordiv", "lt", "eq"]),
        *((N,), ()),
        dtypes=NUMBERS,
        tolerance=1e-5,
        gradient=False,
        empty=False,
        **PLAIN,
    ),
    sample(lambda x: [x**n for n in (0, 2, 2.0)], dtypes=NUMBERS),
    sample(lambda x: [x**1, x**3, paddle.pow(x, 3)], dtypes=NUMBERS, **PLAIN),
    sample(lambda x: [x**n for n in (0.5, -0.5, -1, -2, 1.5)] + [2**x]),
    sample(lambda x, y: x.abs() ** y, *PAIR),
    sample(lambda x: [1 / -x, 1 / (x * 2), 1 / (x / 2), 1 / (x + 0), 1 / (0 - x)]),
    sample(lambda x: [x * 1e-15 == 0, x * 1e-15 != x * 2e-15, (x * 99).exp() == 0]),
    sample(lambda x, y: 1 / (x // y), *PAIR, gradient=False),
    sample(lambda x: x + np.arange(3, dtype="float32"), (N, 3)),
    sample(lambda x, n: [x + n, x * n, x / n, x > n], (N,), VaryingInt(3), dtypes=NUMBERS),
    sample(lambda x, n: [x - n, x * n, x / n, x < n], (N,), VaryingFloat(0.1), dtypes=NUMBERS),
    sample(lambda x: [x.scale(2.5, 0.1), x.scale(3, 1, False), -x], dtypes=NUMBERS),
    sample(lambda x: [x.astype(dtype) for dtype in ALL], dtypes=ALL, tolerance=1e-6, **PLAIN),
    sample(lambda x: [x.clip(-1, 3), x.clip(min=0), x.clip(max=0.1)], dtypes=NUMBERS),
    sample(paddle.where, Mask((N, M)), (N, M), (N, M), dtypes=NUMBERS),
    sample(lambda x, mask: x.masked_fill(mask, -2), (N, M), Mask((M,)), dtypes=NUMBERS),
    sample(
        lambda x, y: [x.clip(y, y + 1), x.scale(y)],
        (N, M),
        (),
        **PLAIN,
    ),
    sample(paddle.lerp, *PAIR, (N, 1), **PLAIN),
    sample(lambda x, y: [x + y, x * y], (N, M), (M,), dtypes=("bool",), gradient=False),
    sample(paddle.heaviside, *PAIR, gradient=False),
    sample(lambda x, y: [paddle.isclose(x, y, equal_nan=True), x.allclose(x)], (N, M), (N, M)),
    sample(lambda x, y: paddle.add_n([x, y, x]), (N,), (N,), dtypes=NUMBERS, empty=False),
    sample(lambda x: paddle.increment(x * 1, 2.0), (1,), dtypes=NUMBERS, gradient=False),
    sample(in_place, (N, M), (N, M), gradient=False),
    sample(lambda x: paddle.exp(input=x, out=x * 1), gradient=False),
]
