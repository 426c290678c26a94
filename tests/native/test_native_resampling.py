"""Interpolation, padding and indexing between convolutions, where images have channels last."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from paddle.static import InputSpec

import oarlock

CHANNELS = 5

MIDDLES = {
    "bilinear": lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"),
    "bilinear to a skip": lambda x: x + F.interpolate(x[:, :, ::2], x.shape[2:], mode="bilinear"),
    "nearest": lambda x: F.interpolate(x, scale_factor=(1.5, 3)),
    "reflection": lambda x: F.pad(x, [1, 2, 2, 0], "reflect"),
    "uneven bins": lambda x: F.adaptive_avg_pool2d(x, [4, 5]) + F.adaptive_max_pool2d(x, [4, 5]),
    "picked columns": lambda x: x.index_select(paddle.to_tensor([3, 0, 0, 2]), 3),
    "added rows": lambda x: x.index_add(paddle.to_tensor([1, 1]), 2, x[:, :, :2]),
}


def transposed_copies(graph):
    """A buffer that has the user's layout shows as a result with its channels second."""
    lines = (line for line in graph.lowered_text.splitlines() if " = " in line)
    free = ("transpose(", "reshape(", "broadcast(")
    computed = (line.split(" = ")[0] for line in lines if not any(op in line for op in free))
    return [text for text in computed if f"[2, {CHANNELS}, " in text and text.count(",") == 3]


@pytest.mark.parametrize("name", MIDDLES)
def test_channels_stay_last_and_answers_are_eagers(name):
    paddle.seed(0)
    first, last = nn.Conv2D(3, CHANNELS, 1), nn.Conv2D(CHANNELS, 2, 1)

    def network(x):
        return last(MIDDLES[name](first(x)))

    spec = [InputSpec([2, 3, None, None])]
    compiled = oarlock.to_static(network, input_spec=spec, full_graph=True)
    for size in ((7, 9), (10, 11)):
        x = paddle.randn([2, 3, *size])
        outcomes = [[y, *paddle.grad(y.sin(), first.weight)] for y in (compiled(x), network(x))]
        for got, wanted in zip(*outcomes, strict=True):
            np.testing.assert_allclose(got.numpy(), wanted.numpy(), 1e-3, 1e-3)
    report = oarlock.explain(compiled, x)
    (graph,) = report.graphs
    assert not report.host_calls
    assert not transposed_copies(graph)
