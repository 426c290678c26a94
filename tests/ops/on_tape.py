"""Runs a graph of primitives on Paddle's own ops, whose tape then differentiates the formulas."""

import operator

import numpy as np
import paddle

from oarlock.graph import Polynomial, sizes
from oarlock.ops import primitives as p
from oarlock.ops.calls import map_nest
from oarlock.ops.primitives.elementwise import straight_through


def _moved(op):
    """Any movement is a gather: the primitive itself says where each element comes from."""

    def move(*operands, **attrs):
        count = 2 if op in (p.scatter, p.update_slice) else len(operands) if op is p.concat else 1
        pool = paddle.concat([x.flatten() for x in operands[:count]])
        ends = np.cumsum([x.size for x in operands[:count]])
        places = [
            np.arange(end - x.size, end).reshape(x.shape)
            for x, end in zip(operands, ends, strict=False)
        ]
        indices = [x.numpy() for x in operands[count:]]
        if attrs.get("accumulate"):
            targets = p.gather.evaluate(places[0], *indices, fatal=False).ravel()
            flat = (
                operands[0].flatten().index_add(paddle.to_tensor(targets), 0, operands[1].flatten())
            )
            return flat.reshape(operands[0].shape)
        source = np.asarray(op.evaluate(*places, *indices, **attrs))
        if source.size == 0:
            return paddle.zeros(source.shape, pool.dtype)
        return pool.index_select(paddle.to_tensor(source.ravel())).reshape(source.shape)

    return move


def _linear(op):
    """The op's matrix, found by applying it to each unit vector."""

    def apply(x, **attrs):
        units = np.eye(x.size, dtype=x.numpy().dtype).reshape(-1, *x.shape)
        rows = np.stack([op.evaluate(unit, **attrs) for unit in units])
        return paddle.tensordot(x.flatten(), paddle.to_tensor(rows), 1)

    return apply


def _folding(fold):
    return lambda x, axes: fold(x, list(axes), keepdim=True)


def _first_maximum(x, axes):
    is_largest = x == x.max(list(axes), keepdim=True)
    places = paddle.where(is_largest, paddle.arange(x.size).reshape(x.shape), x.size)
    first = places.min(list(axes), keepdim=True)
    return x.flatten().index_select(first.flatten()).reshape(first.shape)


def _straight_through(value, carrier):
    result = carrier.clone()
    result.get_tensor().set(value.numpy(), paddle.CPUPlace())
    return result


MOVEMENTS = (p.reshape, p.transpose, p.broadcast, p.strided_slice, p.update_slice, p.concat)
NAMESAKES = [
    *("add", "subtract", "multiply", "divide", "maximum", "minimum", "matmul", "remainder"),
    *("floor", "sqrt", "exp", "log", "tanh", "erf", "sin", "cos", "sigmoid"),
]
ON_TAPE = {
    **{op: _moved(op) for op in (*MOVEMENTS, p.gather, p.scatter)},
    **{getattr(p, name): getattr(paddle, name) for name in NAMESAKES},
    p.power: operator.pow,
    p.negate: operator.neg,
    p.absolute: paddle.abs,
    p.rint: paddle.round,
    p.select: paddle.where,
    p.detach: paddle.Tensor.detach,
    straight_through: _straight_through,
    p.contiguous: lambda x: x,
    **{op: _linear(op) for op in (p.pad, p.windows, p.overlap_add)},
    p.running_sum: paddle.cumsum,
    p.running_prod: lambda x, axis: x.cumprod(axis),
    p.cast: lambda x, dtype: x.astype(dtype.value),
    p.reduce_sum: _folding(paddle.sum),
    p.reduce_prod: _folding(paddle.prod),
    p.reduce_max: _folding(paddle.max),
    p.first_maximum: _first_maximum,
    p.reduce_min: _folding(paddle.min),
}


def run_on_tape(graph, inputs):
    values = {
        param: x if isinstance(x, paddle.Tensor) else paddle.to_tensor(np.array(x))
        for param, x in zip(graph.body.params, inputs, strict=True)
    }
    symbols = {}
    for node in graph.body.nodes:
        operands = [values[x] for x in node.inputs]
        if node.op is p.bind_size:
            symbols[node.binds[0]] = operands[0].item()
        if not node.outputs:
            continue
        attrs = map_nest(
            lambda x: sizes.evaluate(x, symbols) if isinstance(x, Polynomial) else x, node.attrs
        )
        if node.output.dtype.is_float and any(not x.stop_gradient for x in operands):
            values[node.output] = ON_TAPE[node.op](*operands, **attrs)
        else:
            array = node.op.evaluate(*(x.numpy() for x in operands), **attrs)
            values[node.output] = paddle.to_tensor(np.array(array, order="C"))
    return [values[x] for x in graph.body.results]
