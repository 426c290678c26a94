"""A break costs only itself, says what it is, and changes no result."""

import contextlib
import dataclasses
import logging
import operator
import random
import traceback
import types

import numpy as np
import paddle
import pytest
from harness.twins import agrees, ramp

import oarlock


def median(x):
    y = x * 2
    middle = float(np.median(y.numpy()))
    return y - middle


def test_break_in_a_callee_in_a_loop_in_a_with_leaves_the_rest_compiled():
    @contextlib.contextmanager
    def scaled(log):
        log.append("in")
        yield 3
        log.append("out")

    def f(x, log):
        with scaled(log) as scale, paddle.no_grad():
            for step in range(40):
                x = paddle.tanh(median(x + step)) * scale
        return x + paddle.is_grad_enabled()

    calls = [(ramp(2, 3) * k, []) for k in (1, 2, 3)]
    report = agrees(f, *calls, graphs=None, breaks=["tensor-to-python"])
    assert 3 <= len(report.graphs) <= 6
    (cause,) = report.breaks
    assert cause.location[:2] == (__file__, median.__code__.co_firstlineno + 2)
    assert "numpy" in cause.reason and cause.remedy


def test_break_inside_a_generator():
    def medians(x):
        for _ in range(2):
            x = median(x)
            yield x

    agrees(lambda x: sum(medians(x)), (ramp(4),), graphs=None, breaks=["tensor-to-python"])


def test_exception_of_a_real_call_reaches_a_compiled_handler():
    def f(x, path):
        y = x + 1
        try:
            open(path).close()
        except FileNotFoundError as error:
            return y * error.errno
        finally:
            print("done")

    agrees(f, (ramp(2), "/no/such/file"), graphs=2, breaks=["unknown-function"])


def test_real_call_sees_the_exception_being_handled_and_the_users_line(caplog):
    def f(x):
        try:
            raise KeyError("lost")
        except KeyError:
            logging.getLogger("user").exception("noted")
        return x + 1

    oarlock.to_static(f)(ramp(2))
    (record,) = caplog.records
    assert record.exc_info[0] is KeyError
    assert (record.pathname, record.lineno) == (__file__, f.__code__.co_firstlineno + 4)


@pytest.mark.parametrize("has_break", [False, True])
def test_error_has_eagers_type_and_the_users_lines(has_break):
    def inner(x):
        return x + paddle.ones([5])

    def f(x):
        return inner(median(x) if has_break else x)

    with pytest.raises(ValueError, match="Broadcast") as caught:
        oarlock.to_static(f, full_graph=not has_break)(ramp(2, 3))
    lines = [(e.name, e.lineno) for e in traceback.extract_tb(caught.tb) if e.filename == __file__]
    assert lines[-2:] == [(g.__name__, g.__code__.co_firstlineno + 1) for g in (f, inner)]


def test_full_graph_refuses_a_break_before_anything_has_happened():
    log = []

    def f(x):
        log.append(1)
        return x * random.random()

    with pytest.raises(
        oarlock.ConversionError, match=r"\[unknown-function\].*test_breaks.py.*random"
    ):
        oarlock.to_static(f, full_graph=True)(ramp(2))
    assert log == []


def test_values_from_a_break_become_inputs():
    def f(x):
        text = f"{float(x.numpy().sum()):.3f}"
        return x * len(text) + float(text), "sum=" + text

    calls = [(ramp(3) * k,) for k in range(1, 60)]
    agrees(f, *calls, graphs=2, breaks=["tensor-to-python"])


def test_a_generator_that_is_returned_is_a_real_one():
    def f(x):
        return (row * 2 for row in x + 1)

    rows = oarlock.to_static(f)(ramp(2, 3))
    assert rows.gi_frame is not None
    np.testing.assert_allclose(next(rows).numpy(), (ramp(2, 3)[0].numpy() + 1) * 2)


def test_a_dropped_generator_runs_its_finally():
    def rows(x, log):
        try:
            yield from x
        finally:
            log.append("closed")

    def f(x, log):
        return next(rows(x, log)) * 2

    agrees(f, (ramp(2, 3), []), breaks=["unsupported-code", "outside-state"])


def test_classes_and_eval_inside_the_function():
    def f(x):
        class Local:
            scale = 3

        y = x * Local.scale
        return eval("y + 1") * 2

    agrees(f, (ramp(2),), (ramp(2),), graphs=None, breaks=["unknown-function"])


def test_force_dynamic_runs_a_function_or_a_layer_eagerly():
    seen = []

    @oarlock.marker.force_dynamic
    def note(x):
        seen.append(x.numpy().sum())
        return x * 2

    @oarlock.marker.force_dynamic
    class Eager(paddle.nn.Layer):
        def forward(self, x):
            return x - 1

    layer = Eager()
    agrees(lambda x: layer(note(x + 1) * 3) * 5, (ramp(2),), graphs=3, breaks=["force-dynamic"])
    assert len(seen) == 2


def test_a_callee_that_keeps_recompiling_leaves_its_caller_compiled():
    def label(x):
        table = {str(x.numpy().sum()): 1}
        return x * len(table)

    def f(x):
        return paddle.tanh(label(x + 1))

    calls = [(ramp(2) * k,) for k in range(40)]
    with pytest.warns(oarlock.RecompileLimitWarning) as caught:
        report = agrees(f, *calls, graphs=None, breaks=["tensor-to-python", "recompile-limit"])
    assert len(caught) == 1
    assert "paddle.tanh" in report.graphs[-1].text
    assert "__mul__" not in report.graphs[-1].text


def test_too_long_a_loop_runs_eagerly(monkeypatch):
    monkeypatch.setattr("oarlock.capture.limits.MOST_OPS", 50)

    def f(x):
        for _ in range(60):
            x = x + 1
        return x

    agrees(f, (ramp(2),), graphs=0, breaks=["too-large"])


def test_a_loop_of_a_million_trips_is_refused_near_its_start():
    def f(x):
        total = 0
        for i in range(1_000_000):
            total += i % 3
        return x * total

    with pytest.raises(oarlock.ConversionError, match=r"a loop with 9\d{5} trips to go"):
        oarlock.to_static(f, full_graph=True)(ramp(2))


@dataclasses.dataclass(frozen=True)
class Key:
    name: str


def test_a_break_within_a_view_or_a_range_goes_on_with_the_real_one():
    def f(x, table):
        for _, scale in table.items():
            x = x * scale
        found = Key("a") in table.keys(), Key("a") in types.MappingProxyType(table)  # noqa: SIM118
        return x, found, {1: [2]}.items() == {1: [2]}.items(), Key("a") in range(len(x))

    calls = [(ramp(rows), {Key("a"): 2.0}) for rows in (2, 3)]
    agrees(f, *calls, graphs=None, breaks=["unknown-function", "outside-state"])


def test_a_view_of_tensors_as_text():
    agrees(lambda x: repr({1: x + 1}.values()), (ramp(2),), breaks=["tensor-to-python"])


def test_a_function_that_changes_its_list_is_not_folded():
    def f(x):
        items = [1]
        operator.iconcat(items, [2])
        return x + 1, items

    agrees(f, (ramp(2),), breaks=["unknown-function"])


@pytest.mark.parametrize("test", [np.isfinite, lambda number: np.sqrt(2.0) > number])
def test_a_flag_of_numpy_is_inverted_as_numpy_does(test):
    def f(x):
        return -x if ~test(x.sum().item()) else x + 1

    agrees(f, (ramp(2),), (ramp(2) + np.inf,))


def test_a_builtin_that_lacks_an_argument_raises():
    agrees(lambda x: (x + 1, bool({}.setdefault())), (ramp(2),), breaks=["raises"])


def writes_through_a_view(mask, n):
    mask[n][0] = 1


def writes_through_an_older_view(mask, n):
    first = mask[0]
    first[0] = n


def writes_behind_a_view(mask, n):
    rows = mask[:n]
    mask[0] = 1
    return rows


@pytest.mark.parametrize(
    "write", [writes_through_a_view, writes_through_an_older_view, writes_behind_a_view]
)
def test_views_of_an_array_share_its_memory_when_a_size_varies(write):
    def f(x):
        mask = np.zeros((5, 2))
        return x + 1, write(mask, len(x)), mask

    agrees(f, (ramp(2),), (ramp(3),), (ramp(4),), graphs=None, breaks=["outside-state"])
