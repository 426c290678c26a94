"""Caches in memory are bounded, and keep nothing large of a function that has gone."""

import gc
import tracemalloc

import numpy as np
import paddle

import oarlock
from oarlock.ops.inference import probing
from oarlock.runtime import training


def test_a_dropped_function_leaves_none_of_its_arrays():
    def cycle(index):
        spec = [paddle.static.InputSpec([None, 9])]
        picks = np.full([2**17], index)
        function = oarlock.to_static(lambda x: x[:, picks], spec, full_graph=True)
        assert function(paddle.ones([2, 9])).shape == [2, 2**17]

    cycle(0)
    tracemalloc.start()
    try:
        cycle(1)
        while gc.collect():
            pass
        assert tracemalloc.get_traced_memory()[0] < 2**19
    finally:
        tracemalloc.stop()


def test_what_is_known_of_kernels_is_bounded(monkeypatch):
    monkeypatch.setattr(probing, "MOST_CACHED", 4)
    monkeypatch.setattr(probing, "outcomes", {})
    function = oarlock.to_static(lambda x: sum(x[:n].sum() for n in range(1, 9)), full_graph=True)
    assert function(paddle.ones([8])) == 36
    assert 0 < len(probing.outcomes) <= 4


def test_the_oldest_backward_graph_makes_way(monkeypatch):
    monkeypatch.setattr(training, "MOST_PULLBACKS", 2)
    function = oarlock.to_static(lambda x: [x * 1.5, x * 2, x * 3], full_graph=True)
    x = paddle.to_tensor(1.0, stop_gradient=False)
    assert [paddle.grad(function(x)[i], x)[0].item() for i in (0, 1, 2, 0)] == [1.5, 2, 3, 1.5]
    (compilation,) = function._engine.compilations
    assert len(compilation.program.run.__self__._pullbacks) == 2
