"""Branches, loops, lists, host calls and failures inside one native call."""

import signal
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
from graphs import agree, branch, compare, loop, native, sample, tensor, trace

from oarlock.graph import DType, GraphFailure, ListType, Symbol, TensorType, current_builder, sizes
from oarlock.ops import primitives as p
from oarlock.ops.calls import PaddleCall, Slot, call

F32, I64 = DType.FLOAT32, DType.INT64


def number(value):
    return np.array(value, "int64")


def host(function, inputs, types, *more, binds=()):
    kernel = SimpleNamespace(name="mock", function=function, is_ordered=False)
    args = (*map(Slot, range(len(inputs))), *more)
    attrs = PaddleCall(kernel, args, {}, tuple(range(len(types)))).attrs
    return current_builder().add(call, inputs, types, attrs, binds=binds).outputs


def test_branches_of_different_shapes():
    def choose(x, flag):
        n, doubled = Symbol(3), x * 2
        types = [TensorType(F32, (n.size, 5)), x.type, x.type]
        a, b, c = branch(
            flag,
            lambda: [p.concat([x, doubled], 0), doubled, doubled],
            lambda: [x, p.undefined(x.type), p.update_slice(doubled, x, [0, 0], [1, 1])],
            types,
            [n],
        )
        return [p.reduce_sum(a, [0]), a, p.select(flag, b, c), p.size_value(n.size)]

    for flag in (True, False):
        agree(choose, sample((3, 5)), np.array(flag))


def test_loop_swaps_what_it_carries_and_gives_extras():
    def swap(a, b, count):
        def body(i, a, b):
            return [i + 1 < count, i + 1, b, a, a + b, a]

        return loop(body, [p.constant(0, I64), a, b * 2])

    for count in (1, 2, 5):
        agree(swap, sample((9,)), sample((9,), seed=1), number(count))


def test_carried_tensor_grows():
    def grow(x, count):
        inside, final = Symbol(2), Symbol(2)

        def body(cache):
            row = p.tanh(p.reduce_sum(cache * cache, [0]) / inside.size)
            return [p.size_value(inside.size) < count, p.concat([cache, row], 0)]

        carried, types = ([TensorType(F32, (n.size, 11))] for n in (inside, final))
        return loop(body, [x], carried, [inside], types, [final])

    agree(grow, sample((1, 11)), number(40))


def test_updates_in_a_loop_leave_other_holders_alone():
    def fill(x):
        start = x + 1

        def body(i, table, previous):
            row = p.gather(table, [i]) + p.gather(start, [i])
            (changed,) = branch(
                i < 3, lambda: [p.scatter(table, row, [i + 1])], lambda: [table * 2]
            )
            return [i < 4, i + 1, changed, table]

        return [*loop(body, [p.constant(0, I64), start, x]), start]

    agree(fill, sample((6, 3)))


def test_lists_grow_and_are_values():
    def collect(x, count):
        empty = p.empty_list(ListType(F32, x.shape))

        def body(i, h, items):
            return [i + 1 < count, i + 1, p.tanh(h + 1), p.list_append(items, h)]

        _, last, items = loop(body, [p.constant(0, I64), x, empty])
        first, second = p.list_append(items, last), p.list_append(items, x)
        ragged = p.list_append(first, p.concat([x, x], 1))
        joins = [p.list_join(first, axis, stack) for axis in (0, 1) for stack in (False, True)]
        picks = [p.list_item(items, count) for items in (first, second, ragged)]
        others = [p.list_join(second, 2, True), p.list_join(ragged, 1, False)]
        return [*joins, *picks, *others, p.list_length(empty), p.list_length(ragged)]

    for count in (1, 30):
        agree(collect, sample((2, 3)), number(count))


def test_a_size_from_data():
    def head(x, count):
        n = Symbol(2, 0, 9)
        p.bind_size(count, n)
        return p.exp(p.strided_slice(x, [0], [1], [n.size]))

    graph = agree(head, sample((9,)), number(4))
    for count in (-1, 10):
        with pytest.raises(GraphFailure, match="out of range"):
            native(graph)(tensor(sample((9,))), tensor(number(count)))


def test_host_calls_in_a_loop_with_views_and_new_sizes():
    def mix(x):
        def body(i, h):
            (turned,) = host(lambda t: t.T, [h * 2], [TensorType(F32, (4, 3))])
            (same,) = host(lambda t: t, [p.transpose(turned, [1, 0])], [h.type])
            return [i < 3, i + 1, p.update_slice(same, p.constant([[1.0]], F32), [0, 0], [1, 1])]

        _, h = loop(body, [p.constant(0, I64), x])
        n = Symbol(3)
        (found,) = host(lambda t: t[t > 0], [h], [TensorType(F32, (n.size,))], binds=[n])
        (filled,) = host(lambda k: paddle.ones([k]), [], [found.type], n.size)
        (half,) = host(lambda t: t.astype("float16"), [x], [TensorType(DType.FLOAT16, x.shape)])
        return [h, found + filled, half, p.detach(half)]

    agree(mix, sample((3, 4)))


def test_an_operand_that_the_host_keeps_stays_valid():
    kept = []

    def keep(x):
        kept.append(x)
        return x

    x = sample((100,))
    run = native(trace(lambda x: host(keep, [x + 1], [x.type])[0] * 2, x))
    run(tensor(x)), run(tensor(x + 5))
    del run
    np.testing.assert_array_equal(kept[0].numpy(), x + 1)


def test_a_host_call_may_run_the_program_again():
    def again(x):
        return run(x)[0] if float(x[0]) < 3 else x

    run = native(trace(lambda x: host(again, [x + 1], [x.type])[0] + p.exp(x), sample((20,))))
    (y,) = run(paddle.zeros([20]))
    np.testing.assert_allclose(y.numpy(), 3 + np.exp([0, 1, 2]).sum(), 1e-6)


def refuse(x):
    raise ValueError("no")


def mismatched_list(x, i):
    items = p.list_append(p.empty_list(ListType(F32, x.shape)), x)
    return p.list_join(p.list_append(items, p.concat([x, x], 0)), 0, True)


def unmet_requirement(x, i):
    n = Symbol(1)
    p.bind_size(i, n)
    current_builder().require(sizes.at_least(2, n.size))
    return x


FAILURES = {
    "check": (lambda x, i: p.check(i < 0, "my message") or x, "my message"),
    "require": (unmet_requirement, "do not meet"),
    "gather": (lambda x, i: p.gather(x, [p.iota(20) + i]), "index is out of range"),
    "negative": (lambda x, i: p.gather(x, [-i]), "index is out of range"),
    "scatter": (lambda x, i: p.scatter(x, p.constant(1, F32), [i * 100]), "out of range"),
    "divide": (lambda x, i: p.floor_divide(i, p.iota(11) - 10), "division by zero"),
    "item": (lambda x, i: p.list_item(p.empty_list(ListType(F32, ())), i), "list index"),
    "empty": (lambda x, i: p.list_join(p.empty_list(ListType(F32, ())), 0, True), "no tensors"),
    "ragged": (mismatched_list, "differ"),
    "raises": (lambda x, i: host(refuse, [x * 2], [x.type]), "ValueError: no"),
    "dtype": (lambda x, i: host(lambda t: t > 0, [x], [x.type]), "declared type"),
    "shape": (lambda x, i: host(lambda t: t[1:], [x], [x.type]), "declared type"),
}


@pytest.mark.parametrize("name", FAILURES)
def test_failures(name):
    function, message = FAILURES[name]
    inputs = [tensor(sample((20,))), tensor(number(3))]
    run = native(trace(function, *inputs))
    for _ in range(2):
        with pytest.raises(GraphFailure, match=message) as caught:
            run(*inputs)
        assert caught.value.error is None


def test_a_fatal_index_carries_an_index_error():
    x = sample((4,))
    graph = trace(lambda x, i: p.gather(x, [i], fatal=True), x, number(0))
    run = native(graph)
    with pytest.raises(GraphFailure) as caught:
        run(tensor(x), tensor(number(10**9)))
    assert isinstance(caught.value.error, IndexError)
    compare(run, graph, x, number(3))


@pytest.mark.parametrize("size", [2**29, 2**32, 2**62])
def test_a_failed_allocation_is_a_memory_error(size):
    def square(count):
        n = Symbol(2)
        p.bind_size(count, n)
        return p.broadcast(count, [n.size, n.size])

    with pytest.raises(MemoryError):
        native(trace(square, number(0)))(tensor(number(size)))


def test_a_signal_stops_an_endless_loop():
    x = sample((4,))
    run = native(trace(lambda x: loop(lambda h: [p.constant(True), h + 1], [x]), x))
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
        with pytest.raises(KeyboardInterrupt):
            run(tensor(x))
    finally:
        signal.signal(signal.SIGVTALRM, before)
