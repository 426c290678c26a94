"""Gradients through branches, loops, lists, writes and host calls."""

import re

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from harness.comparing import same
from harness.twins import agree, check_native, data, leaf, report
from paddle import nn

import oarlock

UP, DOWN = np.abs(data(2, 3)) + 0.1, -np.abs(data(2, 3, seed=1)) - 0.1
W = data(3, 3, seed=2) * 0.5
orders = pytest.mark.parametrize("order", [1, 2])


def trips(*counts):
    return [(UP, W, np.array(count)) for count in counts]


def test_a_parameter_that_the_path_does_not_use_gets_no_gradient():
    class Gated(nn.Layer):
        def __init__(self):
            super().__init__()
            self.left, self.right = nn.Linear(3, 3), nn.Linear(3, 3)

        def forward(self, x):
            early = self.right(x)
            return paddle.tanh(self.left(x) if x.sum() > 0 else early)

    agree(Gated, (UP,), (DOWN,))


def test_nan_in_a_value_that_the_path_does_not_use_stays_out():
    def f(x):
        root = paddle.sqrt(x)
        return x * (root if x.min() > 0 else x)

    agree(lambda: f, (UP,), (DOWN,))


def test_a_result_is_off_the_tape_on_a_path_that_uses_no_input():
    agree(lambda: lambda x: x * x if x.sum() > 0 else paddle.ones_like(x), (UP,), (DOWN,))


@orders
def test_a_loop_runs_zero_one_and_many_times(order):
    def f(x, w, count):
        step = paddle.zeros_like(count)
        while step < count:
            x, step = paddle.tanh(x @ w), step + 1
        return x * x

    agree(lambda: f, *trips(0, 1, 6), order=order)


@orders
def test_nested_loops_with_early_exits(order):
    def f(x, w, count):
        total = x * 0.5
        for step in range(count):
            if step == 1:
                continue
            while x.abs().max() > 0.8:
                x = paddle.sin(x) * 0.9
            x = x @ w + total
            total = total + paddle.tanh(x)
            if step > 3:
                return total * x
        return total * total

    agree(lambda: f, *trips(1, 3, 9), order=order, tolerance=1e-3)


@orders
def test_lists_that_grow_on_some_trips_and_are_read(order):
    def f(x, w, count):
        states = [x]
        for step in range(count):
            following = paddle.tanh(states[-1] @ w + states[0])
            if step != 2:
                states.append(following)
        return paddle.stack(states, 1) * x.unsqueeze(1), paddle.concat(states, 1).sin()

    agree(lambda: f, *trips(0, 1, 5), order=order)


def test_a_tensor_that_grows_on_every_trip():
    def f(x, w, count):
        for _ in range(count):
            x = paddle.concat([x, F.softmax(x @ w, 0).square().sum(0, keepdim=True)])
        return x

    agree(lambda: f, *trips(0, 1, 4))


def test_a_list_of_unlike_tensors_stays_on_paddles_tape():
    def f(x, w, count):
        pieces = []
        for _ in range(count):
            x = paddle.concat([x, x[:1] @ w])
            pieces.append(x)
        return paddle.concat(pieces)

    agree(lambda: f, *trips(1, 3), replayed=True)


def test_writes_views_and_indices():
    def f(x, w, count):
        table = paddle.zeros([4, 3])
        for step in range(count):
            table[step] = x[step % 2] @ w
        y = table * 2
        y[:, 1:] = y[:, :2].exp()
        y.scale_(0.5)
        return y[paddle.to_tensor([0, 0, 3])] * table[::-1][:3]

    agree(lambda: f, *trips(1, 4))


def test_reading_a_row_on_each_trip_costs_a_row_and_not_the_table():
    def unrolled(x):
        return sum(paddle.tanh(row * n) for n, row in enumerate(x.unbind()))

    for compiled in (
        agree(lambda: unrolled, (data(7, 3),)),
        agree(lambda: nn.GRU(2, 1), (data(1, 7, 2),)),
    ):
        backward = report(compiled).graphs[0].backward[0]
        assert not re.search(r"\[7, (1, )?3\] = add", backward.text)


def test_host_calls_at_the_top_and_within_blocks():
    def f(x, w, count):
        for _ in range(count):
            x = paddle.atan(x @ w)
            if x.sum() > 0:
                x = paddle.logcumsumexp(x, 1)
        return paddle.mode(x)[0], x[x[:, 0] > -9, x[0] == x[0].max()].sum()

    names = ["atan", "logcumsumexp", "mode", "Tensor._getitem_dygraph"]
    agree(lambda: f, *trips(1, 3), host_calls=[*names, *(f"{name}_grad" for name in names)])


def test_second_order_through_a_host_call():
    def f(x):
        return paddle.acos(x * 0.1) * x

    agree(lambda: f, (UP,), order=2, host_calls=["acos", "acos_grad"])


def test_a_random_host_call_reuses_its_draw():
    def f(x, count):
        y = x * paddle.rand(x.shape)
        for _ in range(count):
            y = y * paddle.rand(x.shape)
        return y

    compiled, x = oarlock.to_static(f, full_graph=True), leaf(2, 3)
    y = compiled(x, paddle.to_tensor(3))
    y.backward()
    same(x.grad, y / x)
    check_native(compiled, host_calls=["uniform"])


def test_a_draw_within_two_loops_stays_on_paddles_tape():
    def f(x, w, count):
        for _ in range(count):
            for _ in range(count):
                x = x * (paddle.rand(x.shape) * 0 + 2)
        return x @ w

    agree(lambda: f, *trips(3), replayed=True)


def test_gradients_across_a_break():
    def f(x):
        part = x[:, :2]
        y = (part * part).sum()
        y.numpy()
        return paddle.grad(y, part, create_graph=True)[0] * x[:, 1:]

    agree(lambda: f, (UP,), graphs=2, breaks=2)
