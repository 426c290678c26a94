"""Parts of Paddle's API whose own code reaches for raw memory, or for tensors with no elements."""

import paddle
import pytest
from harness.twins import agrees, ramp, tensor

PROGRAMS = {
    "narrow": lambda x: (x * 2).narrow(1, -3, 2),
    "narrow of a transposed input": lambda x: x.T.narrow(0, 1, 2) + 1,
    "narrow from a tensor": lambda x: x.narrow(1, (x[0] > 0.5).sum(), 2) + 1,
    "strides": lambda x: (y := x + 1, y.strides, y.T.stride(), y.stride(-2)),
    "data": lambda x: (x + 1).data * 2,
    "device": lambda x: (paddle.ones([2], device=x.device), x.device.type, x.device == "cpu"),
    "accuracy": lambda x: paddle.metric.accuracy(x, (x[:, :1] > 0).astype("int32"), k=2),
    "distribution of numbers": lambda x: paddle.distribution.Normal(0.5, [2.0]).log_prob(x),
}


@pytest.mark.parametrize("name", PROGRAMS)
def test_is_one_graph(name):
    agrees(PROGRAMS[name], (ramp(3, 4),), (ramp(3, 4) * 0.9,), full_graph=True)


def test_narrow_out_of_range_raises():
    agrees(lambda x: x.narrow(0, 2, 2), (tensor(1, 2, 3),), graphs=None, breaks=["raises"])
