"""What `record` learns of a call, and what `write_through` does to a base."""

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from shadow import Shadow, VaryingInt, assert_same, host_calls

from oarlock.graph import Builder, DType, Graph, GraphFailure, Input, Symbol, TensorType
from oarlock.host import eager
from oarlock.host.kernels import kernel_named, kernel_of
from oarlock.ops import primitives as p
from oarlock.ops.calls import leaves
from oarlock.ops.inference.recording import record
from oarlock.ops.operands import Operand, Unrecordable, ViewCall
from oarlock.ops.write_back import write_through
from oarlock.runtime.replay import replay
from oarlock.transforms.lower import lower
from oarlock.transforms.simplify import simplify

GETITEM = "Tensor._getitem_dygraph"


def data(*shape, seed=0, grad=False):
    array = np.random.default_rng(seed).normal(size=shape).astype("float32")
    return paddle.to_tensor(array, stop_gradient=not grad)


@pytest.fixture
def graph():
    with Builder(Graph()) as builder:
        yield builder.graph


def operand(graph, *shape, dtype=DType.FLOAT32, grad=False):
    value = graph.add_input(TensorType(dtype, shape), Input(requires_grad=grad))
    return Operand(value, stop_gradient=not grad)


def run(name, *args, grad_enabled=True):
    return record(kernel_named(name), args, {}, grad_enabled)


def test_only_pure_functions_are_kernels():
    methods = vars(paddle.Tensor)
    assert kernel_of(paddle._C_ops.add) is kernel_named("add")
    assert kernel_of(methods["__radd__"]) is kernel_named("Tensor.__radd__")
    assert kernel_of(paddle._legacy_C_ops.roi_align).name == "legacy.roi_align"
    others = [methods["numpy"], methods["_zero_grads"], methods["_share_buffer_to"], len, []]
    others += [paddle._C_ops.all_reduce, paddle._C_ops.sparse_add, paddle._legacy_C_ops.adam]
    assert not any(map(kernel_of, others))


def test_aliasing_and_strides_are_eagers(graph):
    x = operand(graph, 3, 4)
    turned = run("transpose", x, [1, 0]).result
    assert (turned.view_of, turned.operand.strides) == (x, (1, 4))
    assert run("reshape", x, [12]).result.view_of is x
    assert run("reshape", turned.operand, [12]).result.view_of is None
    assert run("Tensor.contiguous", x).result.same_as is x
    recording = run("add_", x, x)
    assert recording.result.same_as is x and recording.result.operand is recording.writes[x]


def test_writes_that_a_name_does_not_show(graph):
    x, mean, variance = operand(graph, 3, 4), operand(graph, 4), operand(graph, 4)
    for is_test, written in [(False, [mean, variance]), (True, [])]:
        options = (is_test, 0.9, 1e-5, "NCHW", is_test, False)
        assert list(run("batch_norm", x, mean, variance, None, None, *options).writes) == written
    assert list(run("sgd_", mean, operand(graph, 1), variance, None, False).writes) == [mean]


@pytest.mark.parametrize(
    "name, extra",
    [("reshape", ([5],)), ("reshape_", ([12],)), ("as_strided", ([4, 4], [4, 1], 0))],
)
def test_refusal_adds_nothing(graph, name, extra):
    with pytest.raises(Unrecordable, match=name):
        run(name, operand(graph, 3, 4), *extra)
    assert not graph.body.nodes


def test_subscripts_that_would_kill_the_process_are_not_tried(graph):
    x = operand(graph, 3, 4)
    assert run(GETITEM, x, (np.array([10**9]),)).result.operand.value.shape == (1, 4)
    with pytest.raises(Unrecordable):
        run(GETITEM, x, (slice(None, None, -2), np.array([1])))


def test_random_ops_are_ordered_and_probing_draws_nothing(graph):
    def draw():
        return run("gaussian", [37], 0.0, 1.0, 0, paddle.float32, paddle.CPUPlace()).result.operand

    paddle.seed(5)
    expected = [paddle.randn([37]) for _ in range(3)]
    paddle.seed(5)
    graph.body.results = [draw().value for _ in range(3)][1:]
    assert_same(replay(simplify(lower(graph)))(), expected[1:])
    x = operand(graph, 3)
    for is_test in (False, True):
        node = run(
            "dropout", x, None, 0.5, is_test, "upscale_in_train", 0, False
        ).result.operand.value.node
        assert node.op.is_ordered(node) != is_test


def test_gradients_are_cut_only_where_they_could_flow(graph):
    x, weight = operand(graph, 3), operand(graph, 3, grad=True)
    run("multiply", x, x, grad_enabled=False)
    run("Tensor.detach", x)
    run("Tensor.__gt__", weight, 0)
    assert not run("multiply", x, weight).result.operand.stop_gradient
    assert p.detach not in [node.op for node in graph.body.nodes]
    product = run("multiply", x, weight, grad_enabled=False).result.operand
    assert product.stop_gradient and product.value.node.inputs[1].node.op is p.detach


def test_write_under_no_grad_keeps_the_place_on_the_tape():
    def function(x):
        y = x * 2
        with paddle.no_grad():
            y.scale_(10.0)
        return y + x

    x, shadow = data(4, grad=True), Shadow()
    expected = shadow.trace(function, x)
    actual = replay(shadow.graph)(*shadow.inputs)
    assert_same(actual, expected)
    assert_same(paddle.grad(actual[0], shadow.inputs), paddle.grad(expected, x))
    assert_same(replay(lower(shadow.graph))(*shadow.inputs), expected)


def masked_update(x):
    x = x.clone()
    x[x > 0] = (x[x > 0] * 2).asinh()
    return x


HOST_CALLS = {
    "pooling by a norm": lambda x: F.lp_pool2d(x, 2.0, 2, ceil_mode=True),
    "interpolation": lambda x: F.interpolate(x.astype("uint8"), scale_factor=1.5),
    "sizes that follow the operand": lambda x: [x.logcumsumexp(2), *x.mode(), x.argsort(-1)],
    "singular on ones": lambda x: paddle.linalg.inv(x[0, 0] @ x[0, 0].T + 9 * x[0, 0, :, :1] ** 2),
    "sizes that follow data": lambda x: [x[x > 0], (x > 1).nonzero(), x.round().unique()],
    "arithmetic on such sizes": masked_update,
    "a dtype without primitives": lambda x: (x.abs().astype("uint8") * 2).flatten(1),
}


@pytest.mark.parametrize("name", HOST_CALLS)
def test_host_call_serves_other_sizes(name):
    shadow, other = Shadow(symbolic=(5, 7, 11)), Shadow()
    shadow.trace(HOST_CALLS[name], data(5, 2, 7, 11))
    expected = other.trace(HOST_CALLS[name], data(3, 2, 10, 16, seed=1))
    for graph in (shadow.graph, simplify(lower(shadow.graph))):
        assert host_calls(graph)
        assert_same(replay(graph)(*other.inputs), expected, 1e-3)
    if not any(word in name for word in ("data", "such", "dtype")):
        assert not any(node.binds for node in shadow.graph.body.nodes)


def test_probes_at_other_sizes_stay_near_the_size_of_the_call(graph, monkeypatch):
    counts, filled = [], eager.filled

    def counted(shape, *rest):
        counts.append(np.prod(shape))
        return filled(shape, *rest)

    monkeypatch.setattr(eager, "filled", counted)
    monkeypatch.setattr("oarlock.ops.inference.result_shapes.MOST_ELEMENTS", 10_000)
    shapes = [[Symbol(hint, low=1).size for hint in (36, 40, 44)] for _ in range(2)]
    found = run("nextafter", *(operand(graph, *shape) for shape in shapes)).result.operand
    assert found.value.rank == 3
    assert min(counts) < 36 * 40 * 44 == max(counts)


@pytest.mark.parametrize("length", [1, 2, 3, 4])
def test_short_mask_picks_any_number_of_rows(length):
    shadow, x = Shadow(), data(length, 2)
    shadow.trace(lambda x, mask: x[mask], x, paddle.ones([length], "bool"))
    for count in range(length + 1):
        mask = paddle.arange(length) < count
        assert_same(replay(shadow.graph)(x, mask), [x[mask]])


@pytest.mark.parametrize("name", ["roi_align", "roi_pool", "psroi_pool"])
def test_probe_makes_up_counts_that_fit_the_boxes(name):
    boxes, counts = paddle.to_tensor([[0.0, 1, 3, 4]] * 5), paddle.to_tensor([2, 3], "int32")
    shadow = Shadow(symbolic=[5])
    expected = shadow.trace(getattr(paddle.vision.ops, name), data(2, 8, 6, 6), boxes, counts, 2)
    assert_same(replay(shadow.graph)(*shadow.inputs), expected)


def test_size_at_the_end_of_a_long_chain_of_indices():
    def chase(x):
        table, at = paddle.arange(3, -1, -1), paddle.zeros([], "int64")
        for _ in range(301):
            at = table[at]
        return x[:at]

    shadow = Shadow()
    expected = shadow.trace(chase, data(9))
    assert_same(replay(simplify(lower(shadow.graph)))(*shadow.inputs), expected)


def test_size_given_by_a_varying_number_is_a_symbol():
    shadow, x = Shadow(), data(9)
    shadow.trace(lambda x, k: list(paddle._C_ops.topk(x, k, 0, True, True)), x, VaryingInt(2))
    assert_same(replay(shadow.graph)(x, 5), x.topk(5))


def test_symbolic_count_of_results(graph):
    rows = Symbol(4, low=1).size
    assert len(run("unbind", operand(graph, rows, 2), 0).result) == 4
    assert replay(graph)(data(5, 2)) is None
    found = run("nonzero", operand(graph, 6)).result.operand
    with pytest.raises(Unrecordable):
        run("unbind", found, 0)


def test_host_result_of_another_type_fails_the_graph(graph):
    result = run("cumsum", operand(graph, 3), 0, False, False, False).result.operand.value
    result.type = TensorType(DType.FLOAT32, (4,))
    with pytest.raises(GraphFailure):
        replay(graph)(data(3))


VIEWS = [
    (GETITEM, ((1, None, slice(None, None, -2)),), 0),
    ("reshape", ([4, -1],), 0),
    ("transpose", ([2, 0, -2],), 0),
    ("unsqueeze", ([0],), 0),
    ("Tensor.detach", (), 0),
    ("unbind", (1,), 2),
    ("diagonal", (1, 1, 2), 0),
    ("slice", ([2], [1], [3], [1], []), 0),
    ("as_strided", ([2, 3], [1, 5], 8), 0),
    ("view_dtype", (paddle.int32,), 0),
]


@pytest.mark.parametrize("name, extra, position", VIEWS, ids=[view[0] for view in VIEWS])
def test_write_through_a_view(graph, name, extra, position):
    base, kernel = operand(graph, 2, 3, 4), kernel_named(name)
    viewed = leaves(run(name, base, *extra).result)[position]
    assert viewed.view_of is base
    part = run("scale_", viewed.operand, 3.0, 1.0, True).result.operand
    view = ViewCall(kernel, (base, *extra), {}, base, position)
    graph.body.results = [write_through(view, base, part).value]

    x, expected = data(2, 3, 4), data(2, 3, 4)
    leaves(kernel.function(expected, *extra))[position].scale_(3.0, 1.0)
    for each in (graph, simplify(lower(graph))):
        np.testing.assert_allclose(replay(each)(x)[0], expected, rtol=1e-6)
    assert_same([x], [data(2, 3, 4)])
