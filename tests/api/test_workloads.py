"""The inference workloads of the race are each one graph, and match eager."""

import numpy as np
import paddle
import pytest
from workloads import WORKLOADS

import oarlock

WITH_CONVOLUTIONS = ("mobilenet", "resnet")


@pytest.mark.optimised
@pytest.mark.parametrize("name", [name for name in WORKLOADS if not name.startswith("train_")])
def test_one_graph_that_matches_eager(name):
    paddle.seed(0)
    net, args = WORKLOADS[name]()
    net.eval()
    with paddle.no_grad():
        want, report = net(*args).numpy(), oarlock.explain(net, *args)
    assert (len(report.graphs), report.breaks) == (1, [])
    assert name in WITH_CONVOLUTIONS or report.host_calls == []
    np.testing.assert_allclose(report.result.numpy(), want, atol=1e-4 * np.abs(want).max())
