"""A slice of everything shares the state of autograd with its base."""

from functools import partial

import paddle
import pytest

import oarlock
from oarlock.api.explaining.report import report_of


def of_a_new_leaf(x):
    leaf = x.detach() * 2
    leaf.stop_gradient = False
    return leaf[...], leaf * 3


def of_a_result(x):
    doubled = x * 2
    whole = doubled[:2, :]
    return whole, doubled, whole * doubled


def of_a_view(x):
    row = (x * 2)[1]
    whole = row[:]
    return whole, row, whole * 3


def of_an_input(x):
    whole = x[:]
    return whole, whole * 2


def from_a_branch(x):
    return x[:] if x.sum() > 0 else x * 2, x * 3


def written_through(x):
    total = paddle.zeros([2, 3])
    total[:].add_(x)
    return total * 2, total


def flag_is_set_through_it(x):
    doubled = x * 2
    doubled[...].stop_gradient = True
    return x * 3, doubled * x


def watched(run):
    x, seen = paddle.ones([2, 3]), []
    x.stop_gradient = False
    first, *others = run(x)
    first.register_hook(lambda gradient: seen.append(gradient.tolist()))
    (first * 5 + sum(others)).sum().backward()
    return (
        first.is_leaf,
        seen,
        [t.grad.tolist() for t in (x, first) if t.is_leaf and t.grad is not None],
    )


@pytest.mark.parametrize("backend", ["native", "paddle"])
@pytest.mark.parametrize(
    "function", [of_a_new_leaf, of_a_result, of_a_view, of_an_input, from_a_branch, written_through]
)
def test_a_hook_sees_all_the_gradient_of_the_base(function, backend):
    compiled = oarlock.to_static(function, backend=backend)
    assert watched(compiled) == watched(function)
    report = report_of(compiled._engine)
    assert (len(report.graphs), report.breaks) == (1, [])


@pytest.mark.parametrize("backend", ["native", "paddle"])
@pytest.mark.parametrize("makes_the_leaf", [False, True])
def test_a_bound_from_data_may_take_everything(makes_the_leaf, backend):
    def function(x, stop):
        if makes_the_leaf:
            x = x.detach() * 2
            x.stop_gradient = False
        part = x[:stop]
        return part, part * 2

    compiled = oarlock.to_static(function, backend=backend)
    for stop in map(paddle.to_tensor, (1, 2)):
        assert watched(partial(compiled, stop=stop)) == watched(partial(function, stop=stop))
    report = report_of(compiled._engine)
    assert (len(report.graphs), report.breaks) == (1, [])


def test_a_flag_that_is_set_through_it_reaches_the_base():
    compiled = oarlock.to_static(flag_is_set_through_it, backend="paddle")
    assert watched(compiled) == watched(flag_is_set_through_it)
    assert [cause.name for cause in report_of(compiled._engine).breaks] == ["aliased-write"]
