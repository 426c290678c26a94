"""Sizes and axes that come from the elements of tensors, where a guess would be wrong."""

import paddle
import paddle.nn.functional as F
import pytest
from harness.twins import agrees, ramp, tensor


def ints(*values):
    return tensor(*values, dtype="int64")


def test_reshape_of_what_a_mask_picked():
    def boxes(x, keep):
        return paddle.masked_select(x, keep.unsqueeze(1).tile([1, 4]) > 0).reshape([-1, 4]).sum(1)

    agrees(boxes, (ramp(3, 4), ints(1, 0, 1)), (ramp(3, 4), ints(1, 1, 1)), full_graph=True)


def test_write_of_as_many_values_as_a_mask_picks():
    def fill(x, values):
        y = x.clone()
        y[x > 0] = values
        return y

    agrees(fill, (tensor(1, -1, 2, 3, 4, 5), ramp(5)), (tensor(1, 1, 2, -3, 4, 5), ramp(5)))


@pytest.mark.parametrize(
    ("function", "first", "second"),
    [
        (lambda x, shape: x.reshape(shape) + 1, ints(8, 3), ints(4, 6)),
        (lambda x, rows: x.reshape([rows[0], -1]) + 1, ints([4]), ints([8])),
        (lambda x, axis: paddle.concat([x, x], axis) + 1, ints([0]), ints([1])),
    ],
)
def test_tensors_as_sizes_and_axes(function, first, second):
    agrees(function, (ramp(4, 6), first), (ramp(4, 6), second))


def test_softmax_over_an_empty_selection():
    agrees(lambda x: F.softmax(x[x > 0]), (tensor(1, 2, -3),), (tensor(-1, -2, -3),))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: paddle.nonzero(x > 0).squeeze() + 1,
        lambda x: x[x > 0] + x[x > -2],
        lambda x: x[(x > 0).sum().item() - 2 :] * 2,
    ],
)
def test_a_wrong_guess_gets_a_graph_of_its_own(function):
    many, one = (tensor(1, 2, -3, 4),), (tensor(1, -1, -3, -1),)
    agrees(function, many, one, many, one, graphs=2)


def test_each_way_to_broadcast_gets_a_graph():
    many, one = tensor(1, 2, 3), tensor(1, -2, -3)
    calls = (many, many + 1), (one, many), (many, one)
    agrees(lambda a, b: a[a > 0] + b[b > 0], *calls, graphs=3)


def test_an_arm_for_many_picked_elements():
    def rows(x):
        picked = x[x > 0]
        return picked.reshape([-1, 6]).max(1).sum() if len(picked) > 100 else picked.sum()

    x = paddle.arange(120.0)
    agrees(rows, (5 - x,), (x + 1,), full_graph=True)


def test_sizes_that_really_disagree_raise_eagers_error():
    calls = (tensor(1, 2, -3, 4),), (tensor(1, 2, -1, 4),), (tensor(3, 2, -3, 4),)
    agrees(lambda x: x[x > 0] + x[x > -2], *calls, graphs=2, breaks=["raises"])


def test_a_rehearsal_neither_prints_nor_draws():
    def noisy(x, shape):
        paddle.seed(1)
        if x.sum() > -100:
            print("once")
        return (x + paddle.rand(x.shape)).reshape(shape)

    agrees(noisy, (ramp(4, 6), ints(8, 3)), breaks=["unknown-function"])


def test_kernels_that_would_die_of_made_up_zeros():
    def solve(a, b):
        return paddle.linalg.lu_solve(b, *paddle.linalg.lu(a))

    def decode(scores, transitions, lengths):
        return paddle.text.viterbi_decode(scores, transitions, lengths, False)

    agrees(solve, (tensor([1, 3], [2, 1]), ramp(2, 2)), full_graph=True)
    agrees(decode, (ramp(2, 4, 3), ramp(3, 3), ints(3, 4)), full_graph=True)
