"""Each primitive's gradient against finite differences, and each formula's against eager."""

from functools import partial

import numpy as np
import paddle
import paddle.nn.functional as F
import pytest
from harness.comparing import same
from harness.twins import agree, check_native, data, tensors_in, weighted

import oarlock
from oarlock.codegen.cpu.expand.convolve_3x3 import (
    convolve_3x3,
    filter_gradient,
    transformed_filters,
)
from oarlock.graph import Builder, DType, Graph, Input, TensorType
from oarlock.graph.ir import OPS
from oarlock.ops import primitives as p
from oarlock.ops.primitives.elementwise import straight_through
from oarlock.runtime import compile_graph

M, CUBE, IMAGE, PICTURE = (2, 3), (2, 3, 4), (1, 5, 2), (1, 3, 3, 1)
POSITIVE = (p.sqrt, p.log, p.power)
UNARY = (p.negate, p.absolute, p.floor, p.rint, p.sqrt, p.exp, p.log, p.tanh, p.erf, p.sin, p.cos)
BINARY = (p.add, p.subtract, p.multiply, p.divide, p.remainder, p.power, p.maximum, p.minimum)
FOLDS = (p.reduce_sum, p.reduce_prod, p.reduce_max, p.reduce_min, p.first_maximum)
WITHOUT_GRADIENT = {
    *(p.constant, p.iota, p.size_value, p.detach, p.unpack_bits, p.floor_divide),
    *(p.equal, p.less, p.less_equal, p.bit_and, p.bit_or, p.bit_xor, p.bit_not),
    *(p.argsort, p.nonzero, p.winograd_transform, p.convolve, p.convolve_transposed),
}


def convolved(x, weight, is_flipped):
    operands = x, weight, transformed_filters(weight, 2)
    return convolve_3x3.emit(*operands, before=(2, 0), counts=(3, 2), is_flipped=is_flipped)


def rows(*positions):
    return [p.constant(positions, DType.INT64)]


CASES = [
    *((op, op, [M]) for op in (*UNARY, p.sigmoid, p.contiguous)),
    *((op, op, [M, M]) for op in BINARY),
    *((op, lambda x, op=op: op(x, [0, 2]), [CUBE]) for op in FOLDS),
    (p.cast, lambda x: p.cast(p.cast(x, DType.FLOAT32), DType.FLOAT64), [M]),
    (p.select, lambda x, y: p.select(x > 0, x, y), [M, M]),
    (straight_through, lambda x: straight_through(p.detach(x), x), [M]),
    (p.reshape, lambda x: p.reshape(x, [4, 6]), [CUBE]),
    (p.transpose, lambda x: p.transpose(x, [1, 2, 0]), [CUBE]),
    (p.broadcast, lambda x: p.broadcast(x, CUBE), [(3, 1)]),
    (p.strided_slice, lambda x: p.strided_slice(x, [1, 2, 0], [1, -1, 2], [1, 2, 2]), [CUBE]),
    (p.update_slice, lambda x, y: p.update_slice(x, y, [0, 2], [1, -2]), [M, (2, 2)]),
    (p.concat, lambda x, y: p.concat([x, y, x], 1), [M, (2, 1)]),
    (p.gather, lambda x: p.gather(x, rows(1, 1, 0)), [M]),
    (p.scatter, lambda x, y: p.scatter(x, y, rows(2, 0)), [(4, 3), M]),
    (p.scatter, lambda x, y: p.scatter(x, y, rows(2, 2), accumulate=True), [(4, 3), M]),
    (p.scatter, lambda x, y: p.scatter(x, y, rows(2, 2), credits_all=False), [(4, 3), M]),
    (p.running_sum, lambda x: p.running_sum(x, axis=1), [CUBE]),
    (p.running_prod, lambda x: p.running_prod(x, axis=1), [M]),
    (p.recurrence, lambda x, y: p.recurrence(x, y, axis=1), [M, M]),
    (p.matmul, p.matmul, [CUBE, (2, 4, 5)]),
    (p.pad, lambda x: p.pad(x, [1, 0], (4, 4), 0.5), [M]),
    (p.windows, lambda x: p.windows(x, (2,), (3,), (2,), (1,)), [IMAGE]),
    (p.overlap_add, lambda x: p.overlap_add(x, IMAGE, (2,), (1,)), [(1, 2, 3, 2)]),
    (p.drop, lambda x: p.drop(x, p.constant([[1.0, 0, 1], [0, 0, 1]], x.dtype)), [M]),
    (convolve_3x3, partial(convolved, is_flipped=False), [PICTURE, (2, 1, 3, 3)]),
    (convolve_3x3, partial(convolved, is_flipped=True), [PICTURE, (1, 2, 3, 3)]),
    (
        filter_gradient,
        partial(filter_gradient.emit, before=(0, 1), side=2),
        [PICTURE, (1, 2, 3, 2)],
    ),
]


def test_every_primitive_is_covered():
    primitives = {op for op in OPS.values() if isinstance(op, p.Primitive)}
    assert primitives - WITHOUT_GRADIENT == {op for op, _, _ in CASES}


@pytest.mark.parametrize(("op", "function", "shapes"), CASES, ids=[op.name for op, *_ in CASES])
def test_first_and_second_derivatives_by_finite_differences(op, function, shapes):
    graph = Graph()
    with Builder(graph):
        inputs = [graph.add_input(TensorType(DType.FLOAT64, s), Input(None, True)) for s in shapes]
        # The sine gives a linear op a second derivative, by way of its rule's own gradient.
        graph.body.results = [p.sin(function(*inputs))]
    run = compile_graph(graph).run
    point = [data(*shape, seed=seed, dtype="float64") for seed, shape in enumerate(shapes)]
    point = [np.abs(x) + 0.5 for x in point] if op in POSITIVE else point
    direction = [data(*x.shape, seed=9 + seed, dtype="float64") for seed, x in enumerate(point)]
    step, tolerance = (1e-3, 1e-3) if op is p.cast else (1e-6, 1e-6)

    def along(grads):
        pairs = zip(grads, direction, strict=True)
        return sum((grad * paddle.to_tensor(d)).sum() for grad, d in pairs if grad is not None)

    def derivatives(distance):
        pairs = zip(point, direction, strict=True)
        xs = [paddle.to_tensor(x + distance * d, stop_gradient=False) for x, d in pairs]
        value = weighted(run(*xs))
        first = along(paddle.grad(value, xs, create_graph=True))
        second = along(paddle.grad(first, xs, allow_unused=True))
        return np.array([float(value), float(first), float(second)])

    differences = (derivatives(step) - derivatives(-step))[:2] / (2 * step)
    np.testing.assert_allclose(derivatives(0)[1:], differences, tolerance, tolerance)


def test_ties_and_kinks_are_eagers():
    def f(x, y):
        return [
            *(paddle.maximum(x, y), paddle.minimum(x, y), x.max(), x.amin(), x.abs(), F.relu(x)),
            *(x.abs() ** y, x.floor(), paddle.remainder(x, y + 5), paddle.fmax(x, y)),
        ]

    found = []
    for run in (f, compiled := oarlock.to_static(f, full_graph=True)):
        x, y = (paddle.to_tensor(v, stop_gradient=False) for v in ([0.0, 2, 2, -1], [1.0, 2, 0, 1]))
        found.append(
            [paddle.grad(weighted([z]), [x, y], allow_unused=True) for z in tensors_in(run(x, y))]
        )
    same(found[1], found[0])
    check_native(compiled)


def test_an_operand_that_the_result_does_not_show_gets_zeros_rather_than_none():
    def f(x, a, b, c, d, e, f, g):
        return (
            paddle.where(paddle.arange(3) < 5, x, a)
            + paddle.stack([x, b])[0]
            + paddle.concat([x, c[:0]])
            + paddle.slice_scatter(d, x, [0], [0], [3], [1])
            + e**0
            + paddle.triu(f.reshape([3, 1]), 4).sum()
            + paddle.concat([x, paddle.sqrt(g - 9)])[:3]  # Zero times NaN.
        )

    agree(lambda: f, [data(3, seed=seed) for seed in range(8)])


def test_put_along_axis_gives_an_overwritten_value_no_gradient():
    def f(x, y):
        return x.put_along_axis(paddle.to_tensor([[0, 2, 0], [1, 1, 1]]), y, 1)

    agree(lambda: f, [data(2, 3), data(2, 3, seed=1)])


@pytest.mark.parametrize("reduce", ["assign", "add"])
def test_put_along_axis_takes_a_corner_of_values_that_are_larger_than_the_indices(reduce):
    def f(x, y):
        return x.put_along_axis(paddle.to_tensor([[0, 2], [3, 1]]), y, 1, reduce, broadcast=False)

    compiled = oarlock.to_static(f, full_graph=True)
    x, y = paddle.to_tensor(data(3, 4)), paddle.to_tensor(data(3, 3, seed=1), stop_gradient=False)
    result = compiled(x, y)
    same(result, f(x, y))
    # Eager's has the shape of the indices.
    same(paddle.grad(result.square().sum(), y), paddle.grad(f(x, y[:2, :2]).square().sum(), y))
    check_native(compiled)


def test_a_result_that_goes_to_out_keeps_its_gradient():
    def f(x):
        return paddle.exp(x, out=paddle.ones([2])) * 2

    x = paddle.to_tensor([1.0, 2.0], stop_gradient=False)
    same(paddle.grad(oarlock.to_static(f)(x), x), paddle.grad(f(x), x))
    with pytest.raises(oarlock.ConversionError, match="`out`"):
        oarlock.to_static(f, full_graph=True)(x)


def test_a_loop_keeps_a_tensor_with_all_the_axes_that_paddle_allows():
    def f(x, trips):
        for _ in range(trips):
            x = (x * x).tanh()
        return x

    agree(lambda: f, (data(2, 1, 2, 1, 2, 2, 1, 2, 3), np.array(3)), order=2)


def test_gradients_at_values_that_are_not_finite():
    def f(x, y):
        return [F.softmax(x), F.log_softmax(x[1]), y.floor(), y.ceil(), y.round(), y.sign()]

    def story(run):
        rows = np.array([[-np.inf] * 8, [-np.inf, *range(7)]], "float32")
        x, y = (paddle.to_tensor(a, stop_gradient=False) for a in (rows, data(2)))
        softmax, logs, *steps = run(x, y)
        seeds = [data(2, 8), data(8), *[np.array([np.nan, 1], "float32")] * 4]
        return [
            paddle.grad(result, source, paddle.to_tensor(seed), retain_graph=True)
            for result, source, seed in zip(
                [softmax, logs, *steps], [x, x, y, y, y, y], seeds, strict=True
            )
        ]

    same(story(compiled := oarlock.to_static(f, full_graph=True)), story(f))
    check_native(compiled)
