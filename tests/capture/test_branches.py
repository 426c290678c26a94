"""Branches and loops on tensors stay in one graph, and in one native call."""

import math
import os
import signal
import threading
import types

import numpy as np
import paddle
import pytest
from harness.twins import agrees, observed, ramp, tensor
from paddle import nn
from paddle.static import InputSpec
from paddle.static import nn as static

import oarlock
from oarlock.api.explaining.report import report_of

SIGNS = [(ramp(2, 3) * 0 + k,) for k in (1.5, -2.0, 0.25, 9.0)]
NATIVE = []


def native(function):
    NATIVE.append(function)
    return function


@native
def chained_comparison(x):
    return x * 2 if 0 < x.mean() < 2 and not x.max() > 5 else x - 1


@native
def comprehension_with_a_filter(x):
    return paddle.stack([x, *[row * 2 + x for row in x if row.sum() > 1]])


@native
def lambdas_and_closures(x):
    pick = lambda a, b: a if a.sum() > b.sum() else b  # noqa: E731
    return pick(pick(x, -x), x * x)


@native
def while_else(x):
    count = 0
    while x.abs().max() < 8:
        x, count = x * 2, count + 1
        if count == 3:
            break
    else:
        x = -x
    return x * count, count


@native
def numbers_from_tensors(x):
    total = 0
    for row in x:
        if (mean := row.mean().item()) > 0:
            total += mean / 2
    return x * total + int(x[0, 0]) % 3, total, x[0].tolist(), round(float(x.sum()))


@native
def none_or_tensor(x):
    best = None
    for scale in (1, -1, 3):
        if (x * scale).sum() > 4 and (best is None or best.sum() < 20):
            best = x * scale
    return x if best is None else best + 1


@native
def attributes_and_containers(x):
    state = types.SimpleNamespace(total=x, seen={"count": 0}, pair=[x, x])
    if x.sum() > 0:
        state.total = x * 3
        state.seen["count"] += 1
        state.seen["extra"] = x
        state.pair[1] = -x
    return state


@native
def different_things(x):
    function, label = (paddle.tanh, "tanh") if x.sum() > 0 else (paddle.exp, "exp")
    return function(x), label


@native
def growing_list_is_indexed_and_returned(x):
    steps, counts = [x], []
    while steps[-1].abs().sum() < 30:
        steps.append(steps[-1] * 2 + steps[0])
        counts.append(len(steps))
    return steps, counts, paddle.concat(steps, -1)


@native
def writes_in_place_in_a_loop(x):
    table = paddle.zeros([12, 3])
    position = 0
    while table.abs().sum() < 10 and position < 12:
        table[position] = x[0]
        position += 1
    return table[:position]


@native
def sizes_from_a_tensor(x):
    count = int(x.abs().max()) + 1
    return paddle.ones([count, 2]) * count, x.flatten()[:count], paddle.arange(count)


@native
def any_and_all(x):
    return x + any(row.sum() > 4 for row in x) + all([x.min() > 0, x.max() < 2])


@native
def static_cond_and_case(x):
    total = x.sum()
    first = static.cond(total > 0, lambda: x + 1, lambda: x - 1)
    return static.case([(total > 20, lambda: first), (total > 5, lambda: first * 2)], lambda: -x)


@native
def static_switch_case(x):
    index = x.abs().max().astype("int32")
    return static.switch_case(index, {1: lambda: x + 1, 2: lambda: x * 5}, lambda: -x)


@native
def static_while_loop_with_an_array(x):
    rows = paddle.tensor.create_array("float32")

    def body(i, y):
        paddle.tensor.array_write(y * 2, i, rows)
        return [i + 1, y * 2]

    i, y = static.while_loop(
        lambda i, y: y.abs().sum() < 99, body, [paddle.zeros([1], "int64"), x * 1]
    )
    return y, paddle.tensor.array_length(rows), paddle.tensor.array_read(rows, i - 1)


@native
def truth_of_numbers(x):
    value = x.sum().item() - 9
    return x + 1 if value and not math.isnan(value) else x, math.pow(2, int(value) >> 3)


@native
def growing_list_is_sliced_summed_and_popped(x):
    steps = [x, x]
    while steps[-1].abs().sum() < 30:
        steps.append(steps[-1] * 2)
    last = steps.pop()
    return sum(steps) + last, steps[::-1], steps[1:]


@native
def rows_are_kept_by_a_growing_list(x):
    keep = [0]
    for i in range(len(x)):
        if x[i].sum() > 1:
            keep.append(i)
    return x[keep], paddle.to_tensor(keep), [x, -x, x * 2][x[0].argmin()]


@pytest.mark.parametrize("backend", ["native", "paddle"])
@pytest.mark.parametrize("function", NATIVE, ids=lambda function: function.__name__)
def test_one_graph(function, backend):
    report = agrees(function, *SIGNS, full_graph=True, backend=backend)
    assert any(op in report.graphs[0].text for op in ("if(", "loop(", "bind_size"))
    assert backend == "paddle" or report.host_calls == []


def test_effects_on_outside_objects_follow_the_path():
    def f(x, state, log):
        if x.sum() > 0:
            state.last, state.count = x * 2, state.count + 1
            log.append(x)
            x[0] = 5.0
        while x.abs().sum() < 20:
            x = x * 2
            log.append(x + 1)
            print("doubled", len(log), x.shape, x[0])
        return x

    calls = [(x, types.SimpleNamespace(last=None, count=0), []) for (x,) in SIGNS]
    agrees(f, *calls, full_graph=True)


def test_assert_and_raise_under_a_tensor():
    def f(x):
        assert x.min() > 0, f"negative: {x.min().item()}"
        try:
            if x.max() > 5:
                raise OverflowError
            x = x * 2
        except OverflowError:
            x = x - 5
        return x

    agrees(f, *SIGNS, full_graph=True, fallbacks=["graph-failed"])


def test_layer_chosen_by_a_tensor():
    experts = [nn.Linear(3, 3) for _ in range(3)]

    def f(x):
        return experts[int(x.abs().max()) % 3](x)

    agrees(f, *SIGNS, full_graph=True)


def test_sizes_that_depend_on_data_stay_in_the_graph():
    def f(x):
        kept = x[x > 0]
        if len(kept) == 0:
            return paddle.zeros([1])
        return paddle.unique(kept) / kept.shape[0] + paddle.nonzero(x > 0).shape[0]

    agrees(f, *SIGNS, (ramp(2, 3),), full_graph=True)


def test_loop_over_a_size_that_varies_is_one_loop():
    def f(x):
        total = paddle.zeros([3])
        for i, row in enumerate(x):
            total = total * 0.5 + row * i
        for t in reversed(range(1, x.shape[0], 2)):
            total = total + x[t]
        return total, paddle.stack([row * 2 for row in x.unbind()])

    report = agrees(f, *[(ramp(n, 3),) for n in (2, 1, 7, 40)], input_spec=[InputSpec([None, 3])])
    assert "loop(" in report.graphs[0].text


def grows_a_tuple(x):
    history = ()
    while x.abs().sum() < 30:
        x = x * 2
        history += (x,)
    return history


def test_what_cannot_merge_is_a_break_and_stays_right():
    agrees(grows_a_tuple, *SIGNS, graphs=None, breaks=["paths-disagree"])


def test_what_cannot_merge_is_an_error_with_line_name_and_remedy():
    line = grows_a_tuple.__code__.co_firstlineno
    pattern = (
        rf"test_branches.py:({line + 2}|{line + 3}) in grows_a_tuple: `history`.*same structure"
    )
    with pytest.raises(oarlock.ConversionError, match=pattern):
        oarlock.to_static(grows_a_tuple, full_graph=True)(*SIGNS[0])


def test_break_under_a_tensor_branch():
    def f(x):
        if x.sum() > 0:
            x = x + float(np.median(x.numpy()))
        return x * 2

    agrees(f, *SIGNS, graphs=None, breaks=["tensor-to-python"])


def test_write_to_a_tensor_that_may_be_another():
    def f(x):
        other = x * 2
        chosen = x if x.sum() > 0 else other
        chosen.add_(paddle.ones_like(x))
        return x + other

    agrees(f, *SIGNS, graphs=None, breaks=["aliased-write"])


def written_after_a_list_grew(x):
    kept = []
    if x.sum() > 0:
        kept.append(x)
    x.scale_(2)
    return kept


def view_written_after_a_break(x):
    row = x[0] if x.sum() > 0 else x[-1]
    row.numpy()
    row[0] = 7
    return x


def recursion(x):
    return x if x.abs().max() < 2 else recursion(x / 2) + 1


def many_optional_keys(x):
    table = {}
    for key in range(12):
        if x.sum() > key:
            table[key] = x
    return x * len(table)


def text_of_a_position(x):
    for i in range(int(x.abs().max())):
        if x.sum() < i * 9:
            return f"row {i}".upper()


@pytest.mark.parametrize(
    "function",
    [
        *(written_after_a_list_grew, view_written_after_a_break, recursion),
        *(many_optional_keys, text_of_a_position),
    ],
    ids=lambda function: function.__name__,
)
def test_what_no_one_graph_can_hold_is_reported_and_stays_right(function):
    compiled = oarlock.to_static(function, backend="paddle")
    for args in SIGNS:
        assert observed(compiled, args) == observed(function, args)
    assert report_of(compiled._engine).breaks


def test_shape_follows_an_axis_that_comes_from_data():
    agrees(lambda x: x.sum(int(x[0, 0] > 0)).shape, *SIGNS, full_graph=True)


def test_unpacking_a_free_size_tests_it_once():
    def f(x):
        a, b = x
        return a - b

    agrees(f, *SIGNS[:2], input_spec=[InputSpec([None, 3])], full_graph=True)


def test_thirty_branches_in_a_row_give_a_graph_that_grows_linearly():
    def ops(count):
        def f(x):
            for step in range(count):
                if x.sum() > step and x.max() < 50:
                    x = x * 0.5
                elif x.min() < 0:
                    x = -x
            return x

        return agrees(f, *SIGNS[:2], full_graph=True, backend="paddle").graphs[0].op_count

    assert ops(30) - ops(20) == ops(20) - ops(10)


def test_ctrl_c_stops_an_endless_loop():
    def f(x):
        while x.sum() > 0:
            x = x.abs()
        return x

    compiled = oarlock.to_static(f, full_graph=True)
    compiled(tensor([-1.0]))
    timer = threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT))
    # A shell starts its background jobs with the signal ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        timer.start()
        with pytest.raises(KeyboardInterrupt):
            compiled(tensor([1.0]))
        timer.join()
    finally:
        signal.signal(signal.SIGINT, before)


def test_two_errors_pass_through_one_handler():
    def checked(x):
        with paddle.no_grad():
            if x.sum() > 20:
                raise ValueError("large")
            if x.sum() < 0:
                raise KeyError("negative")
        return x * 2

    agrees(checked, *SIGNS, fallbacks=["graph-failed"], full_graph=True)
