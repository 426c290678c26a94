"""Fixtures that hold `to_static` against eager Paddle.

Each test of this folder runs in a forked process, so a crash or a hang fails that test alone.
"""

import gc
from pathlib import Path

import numpy as np
import paddle
import pytest
from _pytest.runner import runtestprotocol
from harness.forks import Child, Died
from harness.twins import compare_twins
from support import same

import oarlock

SECONDS_PER_TEST = 300  # Ends a hang. Generous, so that a busy machine fails no test.


def pytest_runtest_protocol(item):
    if item.path.parent != Path(__file__).parent:
        return None
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    with Child(lambda: [x._to_json() for x in runtestprotocol(item, log=False)]) as child:
        try:
            reports = list(map(pytest.TestReport._from_json, child.ask(seconds=SECONDS_PER_TEST)))
        except Died as death:
            why = f"the process died: {death}"
            reports = [pytest.TestReport(item.nodeid, item.location, {}, "failed", why, "call")]
    for report in reports:
        item.ihook.pytest_runtest_logreport(report=report)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    return True


@pytest.fixture
def jit():
    """The module under test."""
    return oarlock


@pytest.fixture(params=[False, True], ids=["bytecode", "source"])
def full_graph(request):
    """Runs a test once for each capture mode."""
    return request.param


@pytest.fixture
def agree():
    """`agree(make, call, ..., full_graph=...)` compares a compiled program with its eager twin.

    `make()` returns a fresh function or Layer. Each call is a tuple of arguments, in which
    NumPy arrays stand for tensors; all calls go to the same callable, in order. Compared after
    each call: the result or the exception's type, what was printed, the arguments, a Layer's
    state_dict and, with `grad=True`, the gradients of float inputs and parameters.
    """

    def check(make, *calls, full_graph, grad=False, may_raise=False, tol=1e-5, **options):
        assert calls, "give at least one call"
        options["full_graph"] = full_graph
        _, expected = compare_twins(make, calls, tol, int(grad), may_raise, **options)
        has_leaves = not grad or all(seen.content["gradients"].content for seen in expected)
        assert has_leaves, "no input or parameter can take a gradient"

    return check


@pytest.fixture
def replay(jit):
    """Runs `story(wrap)` eagerly, then compiled, and compares the tensors that it yields."""

    def check(story, *, full_graph, tol=1e-5):
        def run(wrap):
            paddle.seed(0)
            return [paddle.to_tensor(np.array(t.numpy())) for t in story(wrap)]

        expected = run(lambda f: f)
        actual = run(lambda f: jit.to_static(f, full_graph=full_graph))
        assert expected
        for got, want in zip(actual, expected, strict=True):
            same(got, want, tol)

    return check


@pytest.fixture
def survives_export(jit, tmp_path):
    """Saves `make()` once, loads it, and compares it with the eager layer on every call."""

    def check(make, input_spec, *calls):
        paddle.seed(0)
        layer = make()
        layer.eval()
        expected = [layer(*map(paddle.to_tensor, call)) for call in calls]
        jit.save(layer, str(tmp_path / "model"), input_spec=input_spec)
        loaded = jit.load(str(tmp_path / "model"))
        for call, want in zip(calls, expected, strict=True):
            same(loaded(*map(paddle.to_tensor, call)), want)

    return check


@pytest.fixture
def no_gc():
    """Leaves reference counting as the only way to free an object."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()
