"""Random subscripts, read and written, against eager."""

import random

import numpy as np
import paddle
import pytest
from samples.subscripting import written
from shadow import Shadow, assert_same, host_calls

from oarlock.graph import GraphFailure
from oarlock.ops.subscripts import picks_after_new_axis, picks_from_reversed
from oarlock.runtime.replay import replay
from oarlock.transforms.lower import lower
from oarlock.transforms.simplify import simplify

SIZE = 3


def random_item(choose):
    bounds = [None, *range(-SIZE - 2, SIZE + 3)]
    return choose.choice(
        [
            choose.randrange(-SIZE, SIZE),
            slice(None),
            slice(choose.choice(bounds), choose.choice(bounds), choose.choice([None, 2, -1, -2])),
            paddle.to_tensor(choose.randrange(-SIZE, SIZE)),
            paddle.to_tensor(choose.sample(range(-SIZE, 0), SIZE)),
            paddle.to_tensor(choose.sample(range(SIZE), SIZE)).unsqueeze(1),
        ]
    )


def random_subscript(seed):
    choose = random.Random(seed)
    items = [random_item(choose) for _ in range(choose.randint(1, 4))]
    for extra in (None, ...):
        if choose.random() < 0.3:
            items.insert(choose.randint(0, len(items)), extra)
    return tuple(items)


def numbered(shape):
    return paddle.to_tensor(np.arange(np.prod(shape), dtype="float32").reshape(shape))


@pytest.mark.parametrize("writes", [False, True], ids=["read", "write"])
def test_random_subscripts(writes):
    """Every axis has one size, so a formula that misplaces an axis still gets the shape right."""
    x = numbered([SIZE] * 4)
    for seed in range(400):
        subscript, shadow = random_subscript(seed), Shadow()
        if picks_from_reversed(subscript) or picks_after_new_axis(subscript):
            continue
        value = -numbered(x[subscript].shape)
        if 0 in value.shape:
            continue
        if writes:
            expected = shadow.trace(written, x, subscript, value)
        else:
            expected = shadow.trace(paddle.Tensor.__getitem__, x, subscript)
        graph = simplify(lower(shadow.graph))
        assert not host_calls(graph)
        assert_same(replay(graph)(*shadow.inputs), expected)


@pytest.mark.parametrize("transform", [lambda graph: graph, lower], ids=["host", "lowered"])
@pytest.mark.parametrize(
    "function",
    [lambda x, i: x[i], lambda x, i: written(x, (..., i), 1), lambda x, i: x.index_put([i], x[0])],
)
def test_index_that_would_kill_the_process_fails_the_graph(function, transform):
    shadow = Shadow()
    shadow.trace(function, numbered([3, 3]), paddle.to_tensor([1]))
    with pytest.raises(GraphFailure) as caught:
        replay(transform(shadow.graph))(shadow.inputs[0], paddle.to_tensor([10**9]))
    assert isinstance(caught.value.error, IndexError)
