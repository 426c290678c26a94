"""Native sorting leaves equal elements, and NaNs, just where eager does."""

import numpy as np
import paddle
import pytest

import oarlock


def rankings(x, k):
    orders = [x.argsort(-1, down, stable) for down in (False, True) for stable in (False, True)]
    tops = [x.topk(k, -1, down, sort)[1] for down in (False, True) for sort in (False, True)]
    return [*orders, *tops, x.kthvalue(k)[1]]


@pytest.fixture(scope="module", params=["float32", "int64"])
def agrees(request):
    spec = [
        paddle.static.InputSpec([None, None], request.param),
        paddle.static.InputSpec([], "int64"),
    ]
    compiled = oarlock.to_static(lambda x, k: rankings(x, int(k)), input_spec=spec, full_graph=True)

    def check(rows, k):
        with np.errstate(invalid="ignore"):
            x = paddle.to_tensor(rows.astype(request.param))
        for got, wanted in zip(compiled(x, paddle.to_tensor(k)), rankings(x, k), strict=True):
            np.testing.assert_array_equal(got.numpy(), wanted.numpy())

    yield check
    report = oarlock.explain(compiled, paddle.ones([2, 9], request.param), paddle.to_tensor(2))
    assert (len(report.graphs), len(report.host_calls)) == (1, 0)


def test_rows_full_of_ties(agrees):
    random = np.random.default_rng(0)
    for longest in (20, 100, 3000):
        for distinct in (2, 20, 10_000):
            for share in (1, 1, 0.02, 0.02):
                shape = (3, int(random.integers(2, longest)))
                odd = random.choice([np.nan, -np.nan, np.inf, -np.inf, -0.0], shape)
                rows = random.integers(-distinct, distinct, shape)
                k = int(random.integers(1, shape[1] * share + 1, endpoint=share < 1))
                agrees(np.where(random.random(shape) < 0.03, odd, rows), k)


def test_rows_that_exhaust_the_depth_of_quicksort(agrees):
    """Each median of three is the second least element, so a heap has to finish the job."""
    size = 200
    row, places = np.random.default_rng(0).integers(100, 105, size), list(range(size))
    for first in range(0, 40, 2):
        middle = first + (size - first) // 2
        row[places[first + 1]], row[places[middle]] = first, first + 1
        places[first], places[middle] = places[middle], places[first]
    for k in (60, 150, size):
        agrees(np.stack([row, -row]), k)
