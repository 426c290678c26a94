"""Numbers that a graph computes are Python's and NumPy's: no int wraps, and no class changes."""

import math
import sys

import numpy as np
import paddle
import pytest
from harness.twins import agrees, ramp, tensor
from paddle.static import InputSpec

import oarlock
from oarlock.api.explaining.report import report_of

LARGEST, LEAST = 2**63 - 1, -(2**63)
FAILS = ["graph-failed"]


def ints(*values):
    return tensor(list(values), dtype="int64")


def doubling(x):
    count = 1
    while x.sum() > 0:
        x, count = x - 1, count * 2**15
    return count


def counting_from(x):
    count = int(x[0])
    while x[1] > 0:
        x, count = x - 1, count + 1
    return count


def least_plus_one(x):
    best = sys.maxsize
    for item in x:
        if item > 0:
            best = 5
    return best + 1


@pytest.mark.parametrize(
    ("function", "small", "large"),
    [
        (lambda x: int(x[0]) + 1, (1, 2), (LARGEST, 0)),
        (lambda x: int(x[0]) - int(x[1]), (1, 2), (2**62, -(2**62))),
        (lambda x: x[0].item() * x[1].item() % 1000, (2**31, -(2**31)), (2**32, 2**31)),
        (lambda x: (-int(x[0]), abs(int(x[0]))), (1, 2), (LEAST, 0)),
        (lambda x: int(x[0]) // int(x[1]), (7, -2), (LEAST, -1)),
        (lambda x: (int(x[0]) ** 3, int(x[1]) << 40), (2**20, 2), (2**21, 1)),
        (lambda x: sum(x.tolist()), (1, 2), (2**62, 2**62)),
        (lambda x: int(x[0]) == 2.0**53, (1, 2), (2**53 + 1, 0)),
        (doubling, (1, 0), (5, 5)),
        (counting_from, (1, 2), (LARGEST - 1, 3)),
        (least_plus_one, (1, 2), (0, 0)),
    ],
)
def test_an_int_from_a_tensor_grows(function, small, large):
    compiled = oarlock.to_static(function, full_graph=True)
    assert compiled(ints(*small)) == function(ints(*small))
    assert not report_of(compiled._engine).breaks
    assert compiled(ints(*large)) == function(ints(*large))
    assert [cause.name for cause in report_of(compiled._engine).breaks] == FAILS


@pytest.mark.parametrize("backend", ["native", "paddle"])
def test_large_ints_that_fit_stay_in_the_graph(backend):
    def f(x):
        a, b = x.tolist()
        tests = a < b, a > 0, not a >= b, a == b, b < sys.maxsize
        return tests, a % 1000, b // 7, min(a, b), (a & 0xFFFF) * 2**40, a % (2**61 - 1)

    pairs = (LEAST, LARGEST), (LARGEST, -5), (3, 3)
    agrees(f, *[(ints(*pair),) for pair in pairs], backend=backend)


def test_a_hash_with_a_small_modulus_is_one_graph():
    def f(tokens):
        value = 0
        for token in tokens:
            value = (value * 1000003 + int(token)) % (10**9 + 7)
        return value

    agrees(f, (ints(*range(100, 112)),), (ints(*range(-12, 0)),))


def test_an_int_from_a_size_grows():
    def f(x):
        return x[0] + x.shape[0] ** 5 % 1000, x.shape[0] * 2**50 > 2**53

    calls = [(ramp(size),) for size in (2, 3, 10_000, 4)]
    agrees(f, *calls, graphs=2, fallbacks=FAILS)


def test_counters_and_sizes_need_no_check(tmp_path):
    def f(x):
        steps, (batch, height, width) = 0, x.shape
        while x.sum() > 1:
            x, steps = x / 2, steps + 1
        return x.reshape([batch * height * width]) * (steps % 2 * 3) + height // 2 * width * 64

    spec = [InputSpec([None, None, None])]
    report = agrees(f, (paddle.ones([2, 3, 4]),), input_spec=spec)
    assert "check" not in report.graphs[0].text
    oarlock.save(f, tmp_path / "m", spec)
    assert "64 bits" not in (tmp_path / "m.json").read_text()


def test_a_saved_model_refuses_an_int_that_would_wrap(tmp_path):
    def f(x):
        return x + int(x[0]) * 1000003 % 97

    oarlock.save(f, tmp_path / "m", [InputSpec([1], "int64")])
    loaded = oarlock.load(tmp_path / "m")
    assert loaded(ints(2**40)).tolist() == f(ints(2**40)).tolist()
    with pytest.raises(Exception, match="64 bits"):
        loaded(ints(2**50))


@pytest.mark.parametrize(
    ("function", "bad"),
    [
        (int, math.nan),
        (round, math.inf),
        (math.floor, 1e30),
        (lambda v: 1 / v, 0.0),
        (lambda v: 1 // v, 0.0),
        (lambda v: v**-1.0, 0.0),
        (lambda v: v**0.5, -4.0),
        (lambda v: v**10.0, 1e38),
        (lambda v: (math.log2(v), 1)[1], 0.0),
    ],
)
def test_a_float_from_a_tensor_raises_as_pythons(function, bad):
    calls = (tensor(2.5),), (tensor(bad),)
    agrees(lambda x: function(x.item()), *calls, graphs=None, fallbacks=FAILS)


def test_a_size_in_a_tensor_becomes_a_float():
    def f(x):
        return float(paddle.shape(x)[0]), paddle.shape(x).astype("float32")[0].item()

    agrees(f, (ramp(2),), (ramp(3),), input_spec=[InputSpec([None])])


def test_numpy_scalars_from_a_tensor_stay_numpys():
    def f(x):
        value, count = x.item(), int(x > 0)
        scaled, is_bad = np.float64(2) * value, np.isnan(value)
        print(scaled, [is_bad], f"{scaled!r}")
        flags = ~is_bad, is_bad | (scaled > 1), is_bad is False, not is_bad, -scaled < value
        sums = count + np.int64(3), np.int64(3) / (count + 1), is_bad + 1, round(scaled, 1)
        return scaled, flags, sums, float(scaled), scaled.item(), x * scaled, 1 if is_bad else 2

    agrees(f, (tensor(1.5),), (tensor(-0.25),), (tensor(math.nan),))


def test_numpy_scalars_pass_through_loops_and_lists():
    def f(x):
        total, seen = 0.0, []
        while x > 1:
            x = x / 2
            total += np.float64(0.5) * x.item()
            seen.append(np.isinf(x.item()))
            print(repr(np.float64(x.item())), [total])
        return total, seen, seen[-1]

    agrees(f, (tensor(8.0),), (tensor(2.0),))


def test_a_narrow_numpy_scalar_keeps_its_precision():
    calls = [(tensor(0.1), np.float32(factor)) for factor in (3, 5, 7)]
    agrees(lambda x, factor: factor * x.item(), *calls, graphs=None, breaks=["varying-value"])


def test_a_product_of_sizes_is_numpys(tmp_path):
    def f(x):
        count = np.prod(x.shape[1:])
        rows = x.reshape([-1, count]) / count + paddle.arange(int(count // 2 * 2))[0]
        return rows, count, count > 6, count / 2, isinstance(count, int), len(range(count))

    spec = [InputSpec([2, None, None])]
    agrees(f, (ramp(2, 2, 3),), (ramp(2, 4, 5),), input_spec=spec)
    oarlock.save(lambda x: f(x)[0], tmp_path / "m", spec)
    x = ramp(2, 3, 3)
    np.testing.assert_allclose(oarlock.load(tmp_path / "m")(x), f(x)[0], rtol=1e-6)
