"""Paddle's tape passes a gradient through integers and bools, cast to their dtype."""

import paddle
import paddle.nn.functional as F
import pytest
from harness.comparing import same
from harness.twins import agree, check_native, data, leaf
from paddle import nn

import oarlock

X = data(2, 4) * 4


def whole(x):
    return x.astype("int64")


def real(x):
    return x.astype("float32") * 9.5


def arithmetic(x):
    """Each integer is used once, since eager cannot add their gradients."""
    j = (whole(x) * whole(x) - 2 * whole(x) + 1).clip(0, 9).reshape([4, 2]).T
    return real(paddle.concat([j, -whole(x).abs()])[1:].sum(0)) + whole(x) * 7.5


def indices_and_masks(x):
    i, mask = whole(x.abs()).clip(0, 3), x.astype("bool")
    picked = x[0][i] + paddle.gather(x[1], i[0] // 2) + F.one_hot(i, 4).sum(-1)
    return paddle.where(mask, picked, x) + real(i.detach()) + real(x.argmax())


def in_blocks(x, count):
    i = whole(x)
    for _ in range(count):
        i = i * 2 if x.sum() > 0 else i + 1
        x = -x + real(whole(x * 3)) / 20
    return real(i) + x


def detached_on_one_path(x, count):
    i = whole(x)
    return real(i if count else i.detach()) + x


def mask_in_a_loop(x, count):
    mask = x.astype("bool")
    for _ in range(count):
        x = paddle.where(mask, x.sin(), x)
    return x


def mask_from_a_branch(x, count):
    mask = F.relu(x).astype("bool") if count else x > 1
    return real(mask) * x


def mask_from_trip_to_trip(x, count):
    mask = x.astype("bool")
    while count > 0:
        x, count = x.sin() * real(mask), count - 1
        mask = F.relu(x).astype("bool")
    return real(mask) * x


class Quantise(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx, x):
        return x.round().astype("int32")

    @staticmethod
    def backward(ctx, grad):
        return grad.astype("float32") / 2


def written_off_the_tape(x):
    i = whole(x)
    with paddle.no_grad():
        i.add_(paddle.ones_like(i))
    return real(i)


def written(x):
    i = whole(x)
    i[0] = 3
    return real(i)


@pytest.mark.parametrize(
    "f",
    [
        arithmetic,
        indices_and_masks,
        lambda x: real(x.astype("bool")) + real(paddle.count_nonzero(x)),
        lambda x: real(Quantise.apply(x)),
    ],
)
def test_natively(f):
    agree(lambda: f, [X])


@pytest.mark.parametrize(
    "f",
    [in_blocks, detached_on_one_path, mask_in_a_loop, mask_from_a_branch, mask_from_trip_to_trip],
)
def test_through_branches_and_loops(f):
    agree(lambda: f, *([X, paddle.to_tensor(count)] for count in (0, 3)))


@pytest.mark.parametrize(
    ("f", "host_calls"),
    [
        (lambda x: real(x.abs().astype("uint8")), ["cast"]),
        (lambda x: real(whole(x) % 3), ["Tensor.__mod___grad"]),
        (written_off_the_tape, ["overwritten_grad"]),
        (written, ["Tensor._setitem_dygraph_grad"]),
    ],
)
def test_through_host_calls(f, host_calls):
    agree(lambda: f, [X], host_calls=host_calls)


def test_at_second_order():
    agree(lambda: lambda x: real(whole(x)) * x * x, [X], order=2)


@pytest.mark.parametrize("backend", ["native", "paddle"])
def test_an_integer_result_and_an_integer_argument_are_on_the_tape(backend):
    def story(wrap):
        x = leaf(4)
        i, half = wrap(lambda x: (whole(x * 5), whole(x) // 2))(x)
        wrap(lambda i: real(i + 1))(i).sum().backward()
        return i.stop_gradient, half.stop_gradient, x.grad

    same(story(lambda f: oarlock.to_static(f, backend=backend)), story(lambda f: f))


def test_within_a_whole_step():
    def story(wrap):
        paddle.seed(0)
        first, unused, table = nn.Linear(4, 4), nn.Linear(4, 4), leaf(9)

        @wrap
        def step(x):
            index = whole(unused(x).abs()).clip(0, 8)
            (real(whole(first(x) * 16)) + table[index]).sum().backward()

        step(paddle.to_tensor(X))
        return step, [first.weight.grad, unused.weight.grad, table.grad]

    step, grads = story(oarlock.to_static(full_graph=True))
    same(grads, story(lambda f: f)[1])
    check_native(step)
