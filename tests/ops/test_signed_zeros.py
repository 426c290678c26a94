"""Edge values at which only the sign of a zero, or an infinity, tells two formulas apart."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest

import oarlock


def edges(x):
    unary = [paddle.log1p, paddle.atanh, F.relu6, F.elu, F.celu, F.selu]
    return [*(f(x) for f in unary), F.leaky_relu(x, 0.0), x % 2.0, x % -2.0]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_zeros_and_infinities_have_eagers_signs(dtype):
    x = paddle.to_tensor([-0.0, 0.0, -4, 4, 1000, -np.inf], dtype)
    report = oarlock.explain(edges, x)
    assert (len(report.graphs), report.breaks, report.host_calls) == (1, [], [])
    for got, wanted in zip(report.result, edges(x), strict=True):
        got, wanted = got.numpy(), wanted.numpy()
        np.testing.assert_allclose(got, wanted, rtol=1e-5)
        assert np.signbit(got[wanted == 0]).tolist() == np.signbit(wanted[wanted == 0]).tolist()
