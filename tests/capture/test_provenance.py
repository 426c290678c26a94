"""What leaves a branch or a loop on a tensor has eager's memory, strides and identity."""

import itertools
import types

import paddle
import pytest
from harness.comparing import Snapshot
from harness.twins import agrees, ramp
from paddle.static import InputSpec

import oarlock
from oarlock.api.explaining.report import report_of


def flattened(value):
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in flattened(item)]
    return [value] if isinstance(value, paddle.Tensor) else []


def sharing_of(run, x, count):
    """The results, which of them and `x` are one object, and what a write to each reaches."""
    x = x.clone()
    result = run(x, paddle.to_tensor(count))
    tensors = [x, *flattened(result)]
    seen = [Snapshot(result), [a is b for a, b in itertools.combinations(tensors, 2)]]
    seen.append([None if t.is_contiguous() else t.strides for t in tensors])
    for number, written in enumerate(tensors):
        written.detach()[...] = number + 10.0
        seen.append(Snapshot(tensors))
    return seen


def shares_as_eager(function, shapes=((4, 3),), graphs=1, breaks=(), **options):
    compiled = oarlock.to_static(function, **options)
    for shape, count in itertools.product(shapes, range(4)):
        x = ramp(*shape)
        assert sharing_of(compiled, x, count) == sharing_of(function, x, count), (shape, count)
    report = report_of(compiled._engine)
    assert {cause.name for cause in report.breaks} == set(breaks), report
    assert graphs is None or len(report.graphs) == graphs, report


def halves(x, n):
    return x[:2] if n > 0 else x[2:]


def views_of_all_kinds(x, n):
    if n == 0:
        return x.T
    if n == 1:
        return x.reshape([2, 6])[:, ::2]
    return x.detach() if n == 2 else x * 2


def view_of_a_merged_tensor(x, n):
    picked = x[::-1] if n > 1 else x + 1
    return picked[1:], picked.T.reshape([-1]), (x if n > 0 else x * 2)[n]


def view_of_another_result(x, n):
    whole = x + 1
    kept = whole[1]
    return whole, kept, kept if n == 0 else whole[1] if n == 1 else whole[n]


def made_in_an_arm(x, n):
    if n > 1:
        whole = x * 2
        first, second, third = whole[1:], whole[:2], whole
    else:
        first = second = x * 3
        third = x * 4
    return first, second, third


def base_is_gone(x, n):
    first, second = x[1:] + 1, x[:2] + 1
    for _ in range(n):
        whole = paddle.concat([first, second]).T[:, :4].T * 2
        first, second = whole[1:], whole[:2]
    return first, second


def strided_alone(x, n):
    return (x * 2).T if n > 1 else (x * 3)[:, 1:] if n > 0 else x * 4


def view_or_none(x, n):
    return x[n] if n > 1 else None, x[:n] if n > 0 else x[0]


def one_more_view_each_trip(x, n):
    for _ in range(n):
        x = x[1:]
    return x


def best_row(x, n):
    best = x[0]
    for i in range(n):
        if x[i + 1].sum() > best.sum():
            best = x[i + 1]
    return best


def best_and_last(x, n):
    best = last = x + 1
    for i in range(n):
        last = last * 2
        if i != 1:
            best = last
    return best, last


def delayed(x, n):
    a, b, c, d = x, x + 1, x + 2, x + 3
    for _ in range(n):
        a, b, c, d = a * 2, a, b, c
    return d


def nested_loops(x, n):
    kept = last = x
    for i in range(n):
        for _ in range(n):
            last = last + 1
        if i == 0:
            kept = last
    return kept, last


def views_pile_up_in_nested_loops(x, n):
    kept, fresh = x, x + 1
    for _ in range(n):
        last = fresh + 1
        for _ in range(n):
            kept = last = last.detach()
            fresh = kept + 1
    return kept, fresh, x


def history(x, n):
    states = [x]
    for _ in range(n):
        x = x * 2
        states.append(x)
    return states, x, states[-1][0]


def rows_and_repeats(x, n):
    pairs, best = [], x[0] + 1
    for i in range(n):
        if i == 2:
            best = best * 2
        pairs.append((x[:, i], best))
    return pairs


def written_after_the_branch(x, n):
    part = (x * 2)[:, 1:] if n > 0 else x * 3
    part.scale_(2.0)
    return part, part[1]


PROGRAMS = [
    halves,
    views_of_all_kinds,
    view_of_a_merged_tensor,
    view_of_another_result,
    made_in_an_arm,
    base_is_gone,
    strided_alone,
    view_or_none,
    one_more_view_each_trip,
    best_row,
    best_and_last,
    delayed,
    nested_loops,
    views_pile_up_in_nested_loops,
    history,
    rows_and_repeats,
    written_after_the_branch,
]


@pytest.mark.parametrize("function", PROGRAMS)
def test_one_graph_shares_as_eager_does(function):
    shares_as_eager(function, backend="paddle")


@pytest.mark.parametrize("function", [halves, one_more_view_each_trip, history])
def test_native_code_does_too(function):
    shares_as_eager(function)


@pytest.mark.parametrize("function", [made_in_an_arm, strided_alone, one_more_view_each_trip])
def test_with_free_sizes(function):
    specs = [InputSpec([None, None]), InputSpec([], "int64")]
    shares_as_eager(function, [(5, 3), (6, 4)], input_spec=specs, backend="paddle")


def strides_are_read(x, n):
    y = (x * 2).T if n > 1 else x * 3
    return x * y.is_contiguous() + x + x  # From 3.12 on, CPython copies a short tail into each arm.


def reshape_is_written(x, n):
    picked = (x * 2).T if n > 1 else x * 3
    picked.reshape([-1]).scale_(2.0)
    return picked


@pytest.mark.parametrize(
    ("function", "cause"),
    [(strides_are_read, "unsupported-op"), (reshape_is_written, "aliased-write")],
)
def test_strides_that_depend_on_the_path_are_left_to_eager(function, cause):
    shares_as_eager(function, graphs=None, breaks=[cause], backend="paddle")


def reshape_of_a_slice_from_data(x, n):
    return x[:, n % 3 :].reshape([-1]), x[:, : n + 1].flatten()


def contiguous_of_a_slice_from_data(x, n):
    part = x[:, : n + 1]
    return part.contiguous(), part


def contiguous_after_a_branch(x, n):
    return (x[:, 1:] if n > 1 else x).contiguous(), x[0]


def contiguous_moves_its_tensor(x, n):
    turned = x.T
    row = turned[0]
    moved = turned.contiguous()
    turned.scale_(2.0)
    return turned, moved, row


def leaf_on_the_memory_of_an_input(x, n):
    leaf = x.detach()
    leaf.stop_gradient = False
    return leaf


@pytest.mark.parametrize(
    "function",
    [
        reshape_of_a_slice_from_data,
        contiguous_of_a_slice_from_data,
        contiguous_after_a_branch,
        contiguous_moves_its_tensor,
        leaf_on_the_memory_of_an_input,
    ],
)
def test_a_view_or_a_copy_as_in_eager(function):
    shares_as_eager(function, backend="paddle")


@pytest.mark.parametrize(
    ("function", "breaks"),
    [
        (lambda x: (x.contiguous(), x[0], x.is_contiguous()), []),
        (lambda x: (x[0], x.contiguous()), ["aliased-write"]),
        (lambda x: x.contiguous().scale_(2.0), ["aliased-write"]),
    ],
)
def test_contiguous_moves_a_strided_argument(function, breaks):
    compiled = oarlock.to_static(function, backend="paddle")

    def with_view(run):
        return lambda x, _: (view := x.T, run(view))

    for _ in range(2):
        seen = [sharing_of(with_view(run), ramp(4, 3), 0) for run in (compiled, function)]
        assert seen[0] == seen[1]
    assert [cause.name for cause in report_of(compiled._engine).breaks] == breaks


def test_stop_gradient_follows_the_path():
    weight = paddle.create_parameter([3], "float32")

    def varies(x, n):
        for _ in range(n):
            x = x * weight
        return x * (x + 1).stop_gradient

    def is_cleared(x, n):
        picked = x * weight if n > 1 else x * 2
        picked.stop_gradient = False
        return x * (picked + 1).stop_gradient

    def is_sure(x, n):
        picked = x * weight if n > 1 else x * 2
        flag = (picked * weight).stop_gradient
        picked.stop_gradient = True
        return picked + flag

    shares_as_eager(varies, backend="paddle")
    shares_as_eager(is_cleared, graphs=None, breaks=["autograd-state"], backend="paddle")
    shares_as_eager(is_sure, backend="paddle")


def with_a_constant_item(x, n, weight):
    states = [x * 2]
    for _ in range(n):
        states += [states[-1] + 1, states[-1] * weight]
    return states


def from_a_leaf_on_one_path(x, n, weight):
    leaf = x * 2
    leaf.stop_gradient = False
    return [leaf * 2 if n > 0 else x * 3]


def descends(x, n, weight):
    x = x * 2
    for _ in range(n):
        x = x.detach()
        x.stop_gradient = False
        x = x - 0.1 * paddle.grad((x * x).sum(), x)[0]
    return [x]


@pytest.mark.parametrize("function", [with_a_constant_item, descends, from_a_leaf_on_one_path])
def test_a_result_is_on_the_tape_where_it_is_in_eager(function):
    compiled, weight = oarlock.to_static(function), paddle.create_parameter([3], "float32")
    for n in map(paddle.to_tensor, (0, 2)):
        ours, theirs = (
            [x.stop_gradient for x in f(ramp(3), n, weight)] for f in (compiled, function)
        )
        assert ours == theirs
    assert not report_of(compiled._engine).breaks


def test_a_gradient_by_a_view_counts_its_uses_before_contiguous():
    def function(x):
        x.stop_gradient = False
        turned = (x * 2).T
        loss = (turned * 3).sum() + turned.contiguous().square().sum()
        return paddle.grad(loss, turned)

    agrees(function, (ramp(2, 3),), backend="paddle")


def test_attributes_that_the_arms_first_set_in_different_orders_are_a_break():
    def function(owner, n):
        if n > 0:
            owner.first, owner.second = 1, 2
        else:
            owner.second, owner.first = 3, 4

    calls = [(types.SimpleNamespace(), paddle.to_tensor(n)) for n in (0, 1)]
    agrees(function, *calls, graphs=None, breaks=["paths-disagree"], backend="paddle")


def test_a_graph_of_which_nobody_can_tell_has_no_more_results():
    def function(x, n):
        return (x * 2)[0] if n > 0 else (x * 3)[1]

    compiled = oarlock.to_static(function, backend="paddle")
    compiled(ramp(4, 3), paddle.to_tensor(1))
    assert "int64[2]" not in report_of(compiled._engine).graphs[0].text
