"""Simplification and the removal of dead code, and replay of what they are given."""

import numpy as np
import paddle
import pytest
from native.graphs import branch, loop
from shadow import assert_same

from oarlock.graph import (
    Block,
    Builder,
    DType,
    Graph,
    GraphFailure,
    Input,
    ListType,
    Symbol,
    TensorType,
    Value,
    check_graph,
    format_graph,
    sizes,
)
from oarlock.host.kernels import PaddleOp
from oarlock.ops import primitives as p
from oarlock.ops.calls import PaddleCall, Slot, call
from oarlock.runtime.replay import replay
from oarlock.transforms.dead_code import remove_dead_code
from oarlock.transforms.simplify import simplify

X = paddle.to_tensor(np.float32([[1, -2, np.nan], [np.inf, -0.0, 3]]))


@pytest.fixture
def builder():
    with Builder(Graph()) as builder:
        yield builder


def given(builder, *shape, dtype=DType.FLOAT32, **passed):
    return builder.graph.add_input(TensorType(dtype, shape), Input(**passed))


def flag_input(builder):
    return given(builder, dtype=DType.BOOL, is_number=True)


def simplified(builder, results, *calls):
    """The simplified graph, once it is seen to be valid and to agree with the untouched source."""
    graph = builder.graph
    graph.body.results = list(results)
    before = format_graph(graph)
    after = simplify(graph)
    check_graph(after)
    assert format_graph(graph) == before
    for inputs in calls:
        assert_same(replay(after)(*inputs), replay(graph)(*inputs))
    return after


def names(block):
    return [node.op.name for node in block.walk()]


def test_equal_values_are_computed_once_and_unused_ones_never(builder):
    x = given(builder, 2, 3)
    p.log(x)
    graph = simplified(builder, [p.exp(x) + p.exp(x)], [X])
    assert names(graph.body) == ["exp", "add"]


def test_nan_infinity_and_the_sign_of_zero_survive(builder):
    x = given(builder, 2, 3)
    simplified(builder, [x * 0, x - x, x / x, p.equal(x, x), 1 / (x + 0.0), 1 / (x + -0.0)], [X])


def test_constants_fold_unless_they_fail(builder):
    folded = p.exp(p.broadcast(p.constant(2.0), [100, 100]) * 3)
    assert names(simplified(builder, [folded], []).body) == ["constant", "broadcast"]
    with pytest.raises(GraphFailure):
        replay(simplified(builder, [p.floor_divide(p.constant(1), 0)]))()


def test_chains_of_views_collapse(builder):
    x = given(builder, 2, 3)
    turned = p.transpose(p.transpose(p.reshape(p.reshape(x, [6]), [2, 3]), [1, 0]), [1, 0])
    part = p.strided_slice(p.concat([x * 2, turned], 0), [2, 0], [1, 1], [2, 3])
    reverse = p.strided_slice(part, [1, 2], [-1, -1], [2, 3])
    graph = simplified(builder, [p.strided_slice(reverse, [0, 1], [1, 1], [2, 2])], [X])
    assert names(graph.body) == ["slice"]


def test_batch_by_one_matrix_is_one_product(builder):
    x, weight = given(builder, Symbol(4, low=1).size, 5, 2), given(builder, 2, 3)
    graph = simplified(
        builder, [p.matmul(x, weight)], [paddle.rand([3, 5, 2]), paddle.rand([2, 3])]
    )
    assert [node.output.rank for node in graph.body.nodes if node.op is p.matmul] == [2]


def test_long_chain_needs_no_deep_stack(builder):
    x = given(builder, 2, 3)
    for _ in range(3000):
        x = p.transpose(p.tanh(x), [1, 0])
    assert len(simplified(builder, [x]).body.nodes) == 6000


def test_branch_on_a_constant_is_its_arm(builder):
    x, rows = given(builder, 2, 3), Symbol(3)
    arms = (lambda: [p.concat([x, x], 0)], lambda: [x])
    types = [TensorType(x.dtype, (rows.size, 3))]
    (y,) = branch(p.constant(2) > 1, *arms, types=types, binds=[rows])
    assert "if" not in names(simplified(builder, [y + rows.size], [X]).body)


def test_branch_that_computes_nothing_is_a_select(builder):
    flag, x = flag_input(builder), given(builder, 2, 3)
    y = -x
    results = branch(flag, lambda: [p.constant(True), x], lambda: [p.constant(False), y])
    graph = simplified(builder, results, [True, X], [False, X])
    assert "if" not in names(graph.body) and graph.body.results[0] is graph.body.params[0]


def test_branch_keeps_its_effects_and_loses_unused_results(builder):
    flag, x, seen = flag_input(builder), given(builder, 2, 3), []

    def noisy():
        kernel = PaddleOp("print", seen.append, is_ordered=True)
        builder.add(call, [x], [], PaddleCall(kernel, (Slot(0),), {}).attrs)
        return [p.exp(x)]

    branch(flag, noisy, lambda: [p.log(x)])
    graph = remove_dead_code(builder.graph)
    assert names(graph.body) == ["if", "call"]
    replay(graph)(False, X), replay(graph)(True, X)
    assert len(seen) == 1


def test_loop_loses_invariants_and_what_it_carries_in_vain(builder):
    x, divisor = given(builder, 2, 3), given(builder, dtype=DType.INT64, is_number=True)

    def body(count, total, unused):
        step = p.floor_divide(divisor, divisor)
        return [count < 3, count + step, total + p.tanh(x), p.exp(unused), p.sin(total)]

    outputs = loop(body, [p.constant(0), x, x])
    graph = simplified(builder, [outputs[1]], [X, 2])
    (body,) = graph.body.nodes[-1].blocks
    assert names(body) == ["floor_divide", "less", "add", "add"] and len(body.params) == 2


def test_list_and_size_that_grow_in_a_loop(builder):
    x, inner, outer = given(builder, 2, 3), Symbol(2), Symbol(2)
    items = p.empty_list(ListType(x.dtype, (None, 3)))
    grown = Value(TensorType(x.dtype, (inner.size, 3)))
    with builder.inside(Block([grown, Value(items.type)], binds=(inner,))) as block:
        longer = p.list_append(block.params[1], grown)
        block.results = [p.list_length(longer) < 3, p.concat([grown, x], 0), longer]
    types = [TensorType(x.dtype, (outer.size, 3)), items.type]
    _, items = builder.add(p.loop, [x, items], types, blocks=[block], binds=[outer]).outputs
    results = [p.list_join(items, 0, False), p.list_item(items, p.constant(1)), p.iota(outer.size)]
    actual = replay(simplified(builder, results, [X]))(X)
    assert_same(actual, [X.tile([6, 1]), X.tile([2, 1]), paddle.arange(8)])


def test_checks_stay_and_fail_the_graph(builder):
    flag, count = flag_input(builder), given(builder, dtype=DType.INT64, is_number=True)
    p.check(flag, "it is false")
    p.bind_size(count, symbol := Symbol(3))
    builder.require(sizes.at_least(5, symbol.size))
    run = replay(simplified(builder, []))
    assert run(True, 5) == ()
    for inputs in [(False, 1), (True, -1), (True, 6)]:
        with pytest.raises(GraphFailure):
            run(*inputs)


def test_replay_refuses_inputs_that_are_not_as_declared(builder):
    size = Symbol(2, low=1, high=4).size
    x, number = given(builder, size, size), given(builder, dtype=DType.FLOAT64, is_number=True)
    builder.require(sizes.at_least(size, 2))
    builder.graph.body.results = [x, x, number]
    run, good = replay(builder.graph), paddle.ones([3, 3])
    bad = [paddle.ones(shape) for shape in ([3, 2], [5, 5], [1, 1], [3])]
    bad += [good.T, good.astype("float64"), good.numpy(), paddle.Tensor(), good.to_sparse_coo(2)]
    assert all(run(each, 1.0) is None for each in bad) and run(good, 1) is None
    first, second, _ = run(good, 1.0)
    assert len({first.data_ptr(), second.data_ptr(), good.data_ptr()}) == 3
