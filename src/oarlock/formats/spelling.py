"""Rewrites the calls that only eager mode has as calls of ops that programs have.

What is left, and what a format lacks, goes by its formula. These are the cases in which a formula
would hide a pattern that engines fuse, or does not exist.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from oarlock.graph import DType, Node, Polynomial, Symbol, TensorType, Value, current_builder
from oarlock.graph.sizes import at_least, bounds
from oarlock.host.eager import dtype_of
from oarlock.host.kernels import kernel_named
from oarlock.ops import primitives as p
from oarlock.ops import traits
from oarlock.ops.calls import Slot, call, fill_slots, map_nest
from oarlock.ops.formula_table import Declined, only_if
from oarlock.ops.formulas.arithmetic import promoted
from oarlock.ops.operands import Scalar
from oarlock.ops.primitives.elementwise import COMPUTABLE
from oarlock.ops.primitives.lists import UNKNOWN_SIZE_HINT
from oarlock.ops.subscripts import addressed_axes, is_mask
from oarlock.transforms.rewriting import Rewriter, respelled

ENDLESS = 2**31 - 1  # The end of a slice that has none.
INTERPOLATIONS = ("nearest", "linear", "bilinear", "trilinear", "bicubic")

_OPERATORS = {
    "add": "add",
    "sub": "subtract",
    "mul": "multiply",
    "div": "divide",
    "truediv": "divide",
    "floordiv": "floor_divide",
    "mod": "remainder",
    "pow": "elementwise_pow",
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less_than",
    "le": "less_equal",
    "gt": "greater_than",
    "ge": "greater_equal",
}
_PROMOTING = {
    *_OPERATORS.values(),
    *("maximum", "minimum", "fmax", "fmin", "atan2", "copysign", "nextafter", "heaviside"),
    *("logical_and", "logical_or", "logical_xor", "bitwise_and", "bitwise_or", "bitwise_xor"),
}


class Spelling(Rewriter):
    def rewrite(self, node: Node) -> Sequence[Value]:
        name = node.attrs["kernel"].name if node.op is call else ""
        rule = _RULES.get(name) or _RULES.get(name.removesuffix("_"))
        if name in (traits.GETITEM, traits.SETITEM) and node.inputs[0].dtype not in COMPUTABLE:
            rule = _subscript_of_another_dtype
        rule = rule or (_function_of_integers if name and _widens_integers(node) else None)
        if rule is None or node.attrs["kwargs"] or len(node.outputs) != 1:
            return self.copy(node)
        args = fill_slots(node.attrs["args"], self.mapped(node.inputs))
        if (value := _unless_declined(rule, node, *args)) is None:
            return self.copy(node)
        return [value] if value.type == node.output.type else respelled([value], node)


def _unless_declined(rule: Callable[..., Value], *args: Any) -> Value | None:
    nodes = current_builder().block.nodes
    start = len(nodes)
    try:
        return rule(*args)
    except Declined:
        del nodes[start:]
        return None


def _call(name: str, type: Any, *args: Any, binds: Sequence[Symbol] = ()) -> Value:
    inputs: list[Value] = []

    def slot(leaf: Any) -> Any:
        if not isinstance(leaf, Value | Scalar):
            return leaf
        inputs.append(leaf.value if isinstance(leaf, Scalar) else leaf)
        return Slot(len(inputs) - 1)

    attrs = {"kernel": kernel_named(name), "args": map_nest(slot, args), "kwargs": {}}
    attrs |= {"results": (0,), "writes": ()}
    return current_builder().add(call, inputs, [type], attrs, binds=binds).output


def _like(node: Node, name: str, *args: Any) -> Value:
    return _call(name, node.output.type, *args, binds=node.binds)


def _as(dtype: DType, x: Any) -> Value:
    """A tensor or a number of any kind, with the given dtype."""
    if isinstance(x, Polynomial | Scalar):
        x = p.size_value(x) if isinstance(x, Polynomial) else x.value
    if isinstance(x, Value):
        return x if x.dtype is dtype else _call("cast", TensorType(dtype, x.shape), x, dtype)
    is_number = isinstance(x, int | float | np.generic | np.ndarray)
    only_if(is_number or (isinstance(x, complex) and dtype.is_complex))
    if dtype is DType.BFLOAT16:
        return _as(dtype, p.constant(x, DType.FLOAT32))
    return p.constant(np.asarray(x).astype(dtype.value))


def _binary(name: str, node: Node, x: Any, y: Any, *_: Any) -> Value:
    """A program's ops promote no dtypes."""
    dtype = node.output.dtype
    if dtype is DType.BOOL and name not in ("add", "multiply"):
        if isinstance(y, Value):
            x, y = (x, y) if x.dtype is y.dtype else promoted(x, y)
        else:
            only_if(x.dtype.is_float or (x.dtype.is_integer and isinstance(y, int | Polynomial)))
        dtype = x.dtype
    return _like(node, name, _as(dtype, x), _as(dtype, y))


def _operator(name: str, is_reflected: bool, node: Node, x: Value, other: Any) -> Value:
    dtype = node.output.dtype
    if type(other) in (int, float) and dtype.is_float:
        # Only the inverse of a power of two is exact.
        is_exact = not is_reflected and abs(math.frexp(other)[0]) == 0.5 and abs(other) > 1e-30
        scale_and_bias = {
            "add": (1, other),
            "subtract": (-1, other) if is_reflected else (1, -other),
            "multiply": (other, 0),
            "divide": (1 / other, 0) if is_exact else None,
        }.get(name)
        if scale_and_bias:
            return _like(node, "scale", _as(dtype, x), *scale_and_bias, True)
        if name == "elementwise_pow" and not is_reflected:
            return _like(node, "pow", _as(dtype, x), other)
    return _binary(name, node, *((other, x) if is_reflected else (x, other)))


def _linear(node: Node, x: Value, weight: Value, bias: Any, transposes: Any = False) -> Value:
    only_if(not node.binds)
    product = _like(node, "matmul", x, weight, False, transposes)
    return product if bias is None else _like(node, "add", product, bias)


def _depthwise_with_bias(node: Node, x: Value, weight: Value, bias: Any, *options: Any) -> Value:
    only_if(not node.binds)
    y = _like(node, "depthwise_conv2d", x, weight, *options)
    if bias is None:
        return y
    shape = (1, 1, 1, *bias.shape) if options[-1].endswith("C") else (1, *bias.shape, 1, 1)
    return _like(node, "add", y, p.reshape(bias, shape))


def _where(node: Node, condition: Value, x: Value, y: Value, *_: Any) -> Value:
    only_if(not node.binds)
    dtype, shape = node.output.dtype, node.output.shape
    operands = condition, _as(dtype, x), _as(dtype, y)
    return _like(node, "where", *(p.broadcast(operand, shape) for operand in operands))


def _filled(node: Node, value: Any) -> Value:
    only_if(not node.binds)
    number = _as(node.output.dtype, value)
    return p.broadcast(p.reshape(number, ()), node.output.shape)


def _reshape(node: Node, x: Value, *_: Any) -> Value:
    only_if(not node.binds)
    return x if x.type == node.output.type else p.reshape.emit(x, shape=node.output.shape)


def _expand_as(node: Node, x: Value, *_: Any) -> Value:
    only_if(not node.binds)
    return p.broadcast(x, node.output.shape)


def _interpolation(node: Node, x: Value, *options: Any) -> Value:
    """Sizes that vary must be operands."""
    size, sizes, scale, layout, *wanted = options[:7]
    only_if(any(isinstance(own, Polynomial | Scalar) for own in wanted))
    only_if(size is None and not sizes)
    sizes = [p.reshape(_as(DType.INT32, own), [1]) for own in wanted[5 - x.rank :]]
    name = node.attrs["kernel"].name
    return _like(node, name, x, None, sizes, scale, layout, -1, -1, -1, *options[7:])


def _widens_integers(node: Node) -> bool:
    """Eager casts an integer argument of `sqrt` and its like first. A program does not."""
    is_unary = node.attrs["args"] == (Slot(0),) and len(node.outputs) == 1
    return is_unary and node.output.dtype.is_float and node.inputs[0].dtype.is_integer


def _function_of_integers(node: Node, x: Value) -> Value:
    return _like(node, node.attrs["kernel"].name, _as(node.output.dtype, x))


def _cast(node: Node, x: Value, dtype: Any) -> Value:
    only_if(dtype_of(dtype) is x.dtype)
    return x


def _dropout(node: Node, x: Value, _: Any, rate: Any, is_test: Any, mode: str, *__: Any) -> Value:
    only_if(is_test is True and mode == "upscale_in_train")
    return x


def _assign_value(node: Node, _: Any, shape: Any, dtype: Any, values: Any, *__: Any) -> Value:
    only_if(all(isinstance(value, int | float) for value in values))
    return _as(node.output.dtype, np.reshape(values, shape))


def _windows(node: Node, x: Value, axis: Any, size: Any, step: Any) -> Value:
    only_if(type(axis) is type(size) is type(step) is int and x.rank > 0 and not node.binds)
    axis, count = axis % x.rank, node.output.shape[axis % x.rank]
    index = p.reshape(p.iota(count), [count, 1]) * step + p.iota(size)
    picked = p.gather(p.transpose(x, _masked_first(x, axis, 1)), [index])
    return p.transpose(picked, [*range(2, axis + 2), 0, *range(axis + 2, picked.rank), 1])


def _exponential(node: Node, x: Value, rate: Any) -> Value:
    """A program has this op only in place."""
    only_if(x.dtype in COMPUTABLE and isinstance(rate, int | float))
    drawn = _like(node, "uniform", list(x.shape), x.dtype, 0.0, 1.0, 0, None)
    return p.log(1 - drawn) / -rate


def _is_everything(item: Any) -> bool:
    return isinstance(item, slice) and item.start is item.stop is item.step is None


def _positions(mask: Value, binds: Sequence[Symbol]) -> Value:
    (count,) = binds or [Symbol(UNKNOWN_SIZE_HINT)]
    return _call("nonzero", TensorType(DType.INT64, (count.size, mask.rank)), mask, binds=[count])


def _lone_mask(x: Value, subscript: Any) -> tuple[int, Value] | None:
    picks = [pair for pair in addressed_axes(subscript, x.rank) if not _is_everything(pair[1])]
    if len(picks) != 1 or not is_mask(picks[0][1]) or not picks[0][1].shape:
        return None
    return picks[0][0], _as(DType.BOOL, picks[0][1])


def _columns(table: Value) -> list[Value]:
    count, width = table.shape
    assert isinstance(width, int)
    parts = (p.strided_slice(table, [0, i], [1, 1], [count, 1]) for i in range(width))
    return [p.reshape(part, [count]) for part in parts]


def _masked_first(x: Value, axis: int, count: int) -> list[int]:
    return [*range(axis, axis + count), *range(axis), *range(axis + count, x.rank)]


def _read_mask(node: Node, x: Value, axis: int, mask: Value) -> Value:
    positions = _positions(mask, node.binds[:1])
    table = p.transpose(x, _masked_first(x, axis, mask.rank))
    type = TensorType(x.dtype, (positions.shape[0], *table.shape[mask.rank :]))
    picked = _call("gather_nd", type, table, positions)
    picked = p.transpose(picked, [*range(1, axis + 1), 0, *range(axis + 1, picked.rank)])
    only_if(picked.type == node.output.type or not node.binds)
    return picked


def _read(node: Node, x: Value, subscript: Any) -> Value:
    if masked := _lone_mask(x, subscript):
        return _read_mask(node, x, *masked)
    axes, starts, ends, dropped, kept, in_range = [], [], [], [], [], []
    sizes = iter(node.output.shape)
    for axis, item in addressed_axes(subscript, x.rank):
        if item is None:
            next(sizes)
            continue
        if isinstance(item, slice):
            only_if(item.step is None or (type(item.step) is int and item.step == 1))
            kept.append(next(sizes))
            if _is_everything(item):
                continue
            start = 0 if item.start is None else item.start
            end = ENDLESS if item.stop is None else item.stop
        else:
            only_if(type(item) is int or (type(item) is Polynomial and bounds(item)[0] >= 0))
            start, end = item, ENDLESS if item == -1 else item + 1
            in_range.append(at_least(x.shape[axis] - 1, item))
            dropped.append(axis)
        axes.append(axis)
        starts.append(_bound(start))
        ends.append(_bound(end))
    if axes:
        type_, flags = TensorType(x.dtype, tuple(kept)), [1] * len(axes)
        x = _call("slice", type_, x, axes, starts, ends, flags, dropped, binds=node.binds)
    only_if(not node.binds or x.type == node.output.type)
    nodes = current_builder().block.nodes  # The op itself fails on an index out of range.
    nodes[:] = [
        own for own in nodes if own.op is not p.require or own.attrs["condition"] not in in_range
    ]
    return x if x.type == node.output.type else p.reshape.emit(x, shape=node.output.shape)


def _bound(given: Any) -> Any:
    if isinstance(given, Value | Scalar):
        return p.reshape(_as(DType.INT64, given), ())
    only_if(isinstance(given, int | np.integer | Polynomial))
    return given if isinstance(given, Polynomial) else max(-ENDLESS, min(int(given), ENDLESS))


def _write(node: Node, x: Value, subscript: Any, value: Any) -> Value:
    """Only a write of many values through a mask has no formula."""
    masked = _lone_mask(x, subscript)
    if masked is None or not isinstance(value, Value):
        raise Declined
    axis, mask = masked
    varying = value.shape[: max(value.rank - (x.rank - mask.rank), 0)]
    only_if(axis == 0 and any(size != 1 for size in varying))
    indices = _columns(_positions(mask, ()))
    return _like(node, "index_put", x, indices, _as(x.dtype, value), False)


def _subscript_of_another_dtype(node: Node, x: Value, subscript: Any, *written: Any) -> Value:
    """It only moves elements, and may as well do that in a dtype that has a formula."""
    name, dtype, shape = node.attrs["kernel"].name, x.dtype, node.output.shape
    if not written and (read := _unless_declined(_read, node, x, subscript)) is not None:
        return read
    only_if(not node.binds)
    operands = [x, *(_as(dtype, value) for value in written)]

    def moved(parts: list[Value]) -> Value:
        first, *others = parts
        made = _call(name, TensorType(first.dtype, shape), first, subscript, *others)
        assert made.node is not None
        if written:
            made.node.attrs |= {"results": (), "writes": (0,)}
        spelled = _unless_declined(_RULES[name], made.node, first, subscript, *others)
        return made if spelled is None else spelled

    if not dtype.is_complex:
        wider = DType.FLOAT32 if dtype.is_float else DType.INT32
        return _as(dtype, moved([_as(wider, own) for own in operands]))
    real = DType.FLOAT32 if dtype is DType.COMPLEX64 else DType.FLOAT64
    halves = [
        moved([_call(half, TensorType(real, own.shape), own) for own in operands])
        for half in ("real", "imag")
    ]
    return _like(node, "complex", *halves)


_RULES: dict[str, Callable[..., Value]] = {
    **{name: partial(_binary, name) for name in _PROMOTING},
    **{f"Tensor.__{own}__": partial(_operator, name, False) for own, name in _OPERATORS.items()},
    **{f"Tensor.__r{own}__": partial(_operator, name, True) for own, name in _OPERATORS.items()},
    "Tensor.__matmul__": lambda node, x, y: _like(node, "matmul", x, _as(x.dtype, y), False, False),
    **dict.fromkeys(["linear", "linear_v2"], _linear),
    "depthwise_conv2d_bias": _depthwise_with_bias,
    "where": _where,
    **dict.fromkeys(["zeros", "zeros_like", "empty", "empty_like"], lambda n, *_: _filled(n, 0)),
    **dict.fromkeys(["ones", "ones_like"], lambda node, *_: _filled(node, 1)),
    **dict.fromkeys(["full", "full_like", "fill"], lambda node, _, x, *__: _filled(node, x)),
    "full_": lambda node, _, shape, value, *__: _filled(node, value),
    **dict.fromkeys(["reshape", "view_shape", "squeeze"], _reshape),
    **dict.fromkeys(["assign", "assign_out_"], lambda node, x, *_: x),
    **dict.fromkeys(["Tensor.clone", "Tensor.contiguous"], lambda node, x: x),
    "Tensor.copy_": lambda node, _, source, *__: source,
    "expand_as": _expand_as,
    **{f"{kind}_interp": _interpolation for kind in INTERPOLATIONS},
    "cast": _cast,
    "tensor_unfold": _windows,
    "exponential_": _exponential,
    "dropout": _dropout,
    "assign_value_": _assign_value,
    traits.GETITEM: _read,
    traits.SETITEM: _write,
}
