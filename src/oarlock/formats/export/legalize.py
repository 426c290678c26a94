"""Legalization: rewrites the calls that only eager mode has as calls of ops that programs have.

What is left, and what a format lacks, goes by its formula. These are the cases in which a formula
would hide a pattern that engines fuse, or does not exist.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from oarlock.formats.export.calls import add_call, as_dtype, call_like, unless_declined
from oarlock.formats.export.squeezes import open_tests
from oarlock.formats.export.subscripts import read, subscript_of_another_dtype, windows, write
from oarlock.formats.files.program import INTERPOLATIONS
from oarlock.graph import DType, Node, Polynomial, TensorType, Value
from oarlock.host.eager import dtype_of
from oarlock.host.kernels import GETITEM, SETITEM
from oarlock.ops import primitives as p
from oarlock.ops.calls import Slot, call_of, called_name, fill_slots
from oarlock.ops.formulas.arithmetic import promoted
from oarlock.ops.operands import Scalar
from oarlock.ops.primitives.elementwise import COMPUTABLE
from oarlock.ops.registry import only_if
from oarlock.transforms.rewriting import Rewriter, cast_shape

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


class Legalization(Rewriter):
    def rewrite(self, node: Node) -> Sequence[Value]:
        name = called_name(node)
        rule = _RULES.get(name) or _RULES.get(name.removesuffix("_"))
        if name in (GETITEM, SETITEM) and node.inputs[0].dtype not in COMPUTABLE:
            rule = subscript_of_another_dtype
        rule = rule or (_function_of_integers if name and _widens_integers(node) else None)
        if rule is None or len(node.outputs) != 1:
            return self.copy(node)
        if any(
            key != "name" and (key, x) != ("out", None) for key, x in call_of(node).kwargs.items()
        ):
            return self.copy(node)
        args = fill_slots(call_of(node).args, self.mapped(node.inputs))
        if (value := unless_declined(rule, node, *args)) is None:
            return self.copy(node)
        return [value] if value.type == node.output.type else cast_shape([value], node)


def _binary(name: str, node: Node, x: Any, y: Any, *_: Any) -> Value:
    """A binary op with its operands cast, since a program's ops promote no dtypes."""
    dtype = node.output.dtype
    if dtype is DType.BOOL and name not in ("add", "multiply"):
        if isinstance(y, Value):
            x, y = (x, y) if x.dtype is y.dtype else promoted(x, y)
        else:
            only_if(x.dtype.is_float or (x.dtype.is_integer and isinstance(y, int | Polynomial)))
        dtype = x.dtype
    if dtype.is_integer and dtype.widened is not dtype and name in ("add", "subtract", "multiply"):
        # Eager takes a number for these, yet has no kernel for two such tensors.
        wide = TensorType(dtype.widened, node.output.shape)
        operands = as_dtype(wide.dtype, x), as_dtype(wide.dtype, y)
        return as_dtype(dtype, add_call(name, wide, *operands, binds=node.binds))
    x, y = as_dtype(dtype, x), as_dtype(dtype, y)
    if max(x.rank, y.rank) < node.output.rank:  # Eager's `//` makes a vector of a number.
        y = p.reshape(y, (1,))
    return call_like(node, name, x, y)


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
            return call_like(node, "scale", as_dtype(dtype, x), *scale_and_bias, True)
        if name == "elementwise_pow" and not is_reflected:
            return call_like(node, "pow", as_dtype(dtype, x), other)
    return _binary(name, node, *((other, x) if is_reflected else (x, other)))


def _linear(node: Node, x: Value, weight: Value, bias: Any, transposes: Any = False) -> Value:
    only_if(not node.binds)
    product = call_like(node, "matmul", x, weight, False, transposes)
    return product if bias is None else call_like(node, "add", product, bias)


def _depthwise_with_bias(node: Node, x: Value, weight: Value, bias: Any, *options: Any) -> Value:
    only_if(not node.binds)
    y = call_like(node, "depthwise_conv2d", x, weight, *options)
    if bias is None:
        return y
    shape = (1, 1, 1, *bias.shape) if options[-1].endswith("C") else (1, *bias.shape, 1, 1)
    return call_like(node, "add", y, p.reshape(bias, shape))


def _where(node: Node, condition: Value, x: Value, y: Value, *_: Any) -> Value:
    only_if(not node.binds)
    dtype, shape = node.output.dtype, node.output.shape
    operands = condition, as_dtype(dtype, x), as_dtype(dtype, y)
    return call_like(node, "where", *(p.broadcast(operand, shape) for operand in operands))


def _filled(node: Node, value: Any) -> Value:
    only_if(not node.binds)
    number = as_dtype(node.output.dtype, value)
    return p.broadcast(p.reshape(number, ()), node.output.shape)


def _reshape(node: Node, x: Value, shape: Any = None, *_: Any) -> Value:
    """A reshape to the traced shape. A request with 0 stays, as it spares computing free sizes."""
    only_if(not node.binds and not open_tests(node))
    if called_name(node) == "reshape" and isinstance(shape, list | tuple):
        free = sum(not isinstance(size, int) for size in node.output.shape)
        only_if(free < 2 or any(type(size) is not int for size in shape))
    return x if x.type == node.output.type else p.reshape.emit(x, shape=node.output.shape)


def _expand_as(node: Node, x: Value, *_: Any) -> Value:
    only_if(not node.binds)
    return p.broadcast(x, node.output.shape)


def _interpolation(node: Node, x: Value, *options: Any) -> Value:
    """Makes operands of sizes that vary, and widens narrow pixels for the formula to pick them."""
    size, sizes, scale, layout, *wanted = options[:7]
    if size is None and not sizes and any(isinstance(n, Polynomial | Scalar) for n in wanted):
        sizes = [p.reshape(as_dtype(DType.INT32, n), [1]) for n in wanted[5 - x.rank :]]
        options = (None, sizes, scale, layout, -1, -1, -1, *options[7:])
    name = called_name(node)
    dtype = x.dtype.widened if name == "nearest_interp" else x.dtype
    wide = TensorType(dtype, node.output.shape)
    return as_dtype(x.dtype, add_call(name, wide, as_dtype(dtype, x), *options, binds=node.binds))


def _widens_integers(node: Node) -> bool:
    """Whether eager casts an integer argument first, as for `sqrt`. A program does not."""
    is_unary = call_of(node).args == (Slot(0),) and len(node.outputs) == 1
    return is_unary and node.output.dtype.is_float and node.inputs[0].dtype.is_integer


def _function_of_integers(node: Node, x: Value) -> Value:
    return call_like(node, called_name(node), as_dtype(node.output.dtype, x))


def _cast(node: Node, x: Value, dtype: Any) -> Value:
    only_if(dtype_of(dtype) is x.dtype)
    return x


def _dropout(node: Node, x: Value, _: Any, rate: Any, is_test: Any, mode: str, *__: Any) -> Value:
    only_if(is_test is True and mode == "upscale_in_train")
    return x


def _assign_value(node: Node, _: Any, shape: Any, dtype: Any, values: Any, *__: Any) -> Value:
    only_if(all(isinstance(value, int | float) for value in values))
    return as_dtype(node.output.dtype, np.reshape(values, shape))


def _exponential(node: Node, x: Value, rate: Any) -> Value:
    """An exponential draw made from a uniform one. A program has the op only in place."""
    only_if(x.dtype in COMPUTABLE and isinstance(rate, int | float))
    drawn = call_like(node, "uniform", list(x.shape), x.dtype, 0.0, 1.0, 0, None)
    return p.log(1 - drawn) / -rate


_RULES: dict[str, Callable[..., Value]] = {
    **{name: partial(_binary, name) for name in _PROMOTING},
    **{f"Tensor.__{op}__": partial(_operator, name, False) for op, name in _OPERATORS.items()},
    **{f"Tensor.__r{op}__": partial(_operator, name, True) for op, name in _OPERATORS.items()},
    "Tensor.__matmul__": lambda node, x, y: call_like(
        node, "matmul", x, as_dtype(x.dtype, y), False, False
    ),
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
    **dict.fromkeys(INTERPOLATIONS, _interpolation),
    "cast": _cast,
    "tensor_unfold": windows,
    "exponential_": _exponential,
    "dropout": _dropout,
    "assign_value_": _assign_value,
    GETITEM: read,
    SETITEM: write,
}
