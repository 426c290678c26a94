"""A tensor that leaves a branch or a loop shares memory as eager's does, also past a break."""

import paddle
import pytest
from harness.twins import agrees, ramp

import oarlock


@oarlock.marker.force_dynamic
def wipe(x):
    x.zero_()


def view_of_an_input(x, c):
    part = x[1:]
    if c:
        part = part * 2
    wipe(x)
    return part


def view_of_a_result(x, c):
    whole = x + 1
    part = whole[1:]
    for _ in range(c.astype("int64")):
        part = part * 2
    wipe(whole)
    return part


def base_of_a_view(x, c):
    whole = x + 1
    part = whole[1:]
    if c:
        whole = whole * 2
    wipe(part)
    return whole


def view_taken_afterwards(x, c):
    if c:
        x = x * 2
    part = x[1:]
    wipe(part)
    return x


def only_a_view_is_left(x, c):
    part = (x * 2 if c else x)[1:]
    wipe(part)
    return x


def two_from_one(x, c):
    first = second = x + 1
    for _ in range(c.astype("int64")):
        first, second = first * 2, second * 3
    wipe(first)
    return second


def one_in_an_arm(x, c):
    first, second = x + 1, x + 2
    if c:
        first = second = x * 2
    wipe(first)
    return second


def view_from_an_outer_arm(x, c):
    part = x * 3
    if c:
        part = x[::-1]
        if x[0, 0] > 5:
            part = part * 2
    wipe(x)
    return part


def merged_twice(x, c):
    first = x + 1
    if c:
        first = first * 2
    second = first
    if x[0, 0] > 5:
        second = second * 2
    wipe(first)
    return second


def through_a_loop(x, c):
    first = second = x + 1
    for _ in range(c.astype("int64")):
        second = paddle.concat([second, second])
    wipe(first)
    return second


def of_another_shape(x, c):
    part = (x.sum(0, keepdim=True) if c else x)[:1]
    wipe(part)
    return x


def written_before(x, c):
    whole = x + 1
    part = whole[1:]
    if c:
        whole = whole * 2
    else:
        whole.scale_(3.0)
    wipe(part)
    return whole


def view_of_a_kept_view(x, c):
    kept = x[:, 0]
    part = (kept * 2 if c else kept)[1:]
    wipe(x)
    return part, kept


def views_of_what_is_gone(x, c):
    whole = x + 1
    first, second = whole[1:], whole[:2]
    del whole
    if c:
        first, second = first * 2, second * 3
    wipe(first)
    return second


def item_of_a_list(x, c):
    rows = []
    for _ in range(c.astype("int64") + 1):
        x = x * 2
        rows.append(x)
    wipe(x)
    return rows


CALLS = [(ramp(3, 2), paddle.to_tensor(flag)) for flag in (False, True)]


@pytest.mark.parametrize(
    "function",
    [
        base_of_a_view,
        view_taken_afterwards,
        only_a_view_is_left,
        two_from_one,
        one_in_an_arm,
        merged_twice,
        through_a_loop,
        of_another_shape,
        written_before,
        view_of_a_kept_view,
        view_of_an_input,
        view_of_a_result,
        view_from_an_outer_arm,
        views_of_what_is_gone,
        item_of_a_list,
    ],
)
def test_a_write_after_a_break_reaches_what_it_does_in_eager(function):
    agrees(function, *CALLS, breaks=["force-dynamic"])


def test_lists_that_share_nothing_keep_their_loop():
    def function(x, c):
        pairs, sums = [], []
        for _ in range(c.astype("int64") + 1):
            x = x * 2
            pairs.append((x + 1, x + 2))
            sums.append(x.sum())
        wipe(x)
        return pairs, sums

    agrees(function, *CALLS, breaks=["force-dynamic"])
