"""Python reads the elements of a tensor: `item`, truth, `int`, `float` and `tolist`."""

import math
from typing import Any

import numpy as np
import paddle

from oarlock.capture.breaks import Unsupported, will_raise
from oarlock.capture.rules.folding import fold
from oarlock.capture.rules.table import rule
from oarlock.capture.state import arithmetic, kinds, numbers, tensors
from oarlock.capture.state.context import Context
from oarlock.capture.state.values import SymbolicScalar, SymbolicTensor
from oarlock.graph import Condition, DType, Polynomial, Value, sizes
from oarlock.host import eager
from oarlock.host import tensors as host
from oarlock.ops import primitives as p
from oarlock.ops.constant_values import known_elements, known_flag
from oarlock.ops.primitives.elementwise import COMPUTABLE

_LONGEST_LIST = 256


def readable(ctx: Context, tensor: Any) -> Value:
    """The tensor's value, off the tape, in a dtype that primitives compute with."""
    if type(tensor) is not SymbolicTensor or tensor.operand.value.dtype.is_complex:
        raise Unsupported("tensor-to-python", "Python reads a tensor that is complex or not dense")
    ctx.builder.location = ctx.user_location()
    dtype = tensor.operand.value.dtype
    if dtype not in COMPUTABLE:
        wider = DType.FLOAT32 if dtype.is_float else DType.INT64
        tensor = tensors.call_kernel(ctx, "cast", tensor, eager.PADDLE_DTYPES[wider])
    operand = tensors.operand_of(tensor)
    return operand.value if operand.stop_gradient else p.detach(operand.value)


def _only_element(ctx: Context, tensor: Any) -> Value:
    value = readable(ctx, tensor)
    if not ctx.builder.holds(sizes.equal(sizes.product(value.shape), 1)):
        raise will_raise("a tensor that has not exactly one element is used as a number")
    return p.reshape(value, ())


def _number(ctx: Context, value: Value) -> Any:
    if value.dtype is DType.BOOL and isinstance(test := known_flag(value), Condition):
        return SymbolicScalar(bool, test.evaluate(), condition=test, prefers_branch=True)
    known = known_elements(value)
    if known is None or (type(known[0]) is Polynomial and value.dtype.is_float):
        return numbers.from_data(ctx, value)
    return numbers.integer(known[0]) if type(known[0]) is Polynomial else known[0]


def _is_complex_input(ctx: Context, tensor: Any) -> bool:
    if type(tensor) is not SymbolicTensor or not tensor.origin or ctx.request.sizes_are_free:
        return False
    value = tensor.operand.value
    is_unchanged = tensor.storage not in ctx.effects.written_inputs and not ctx.heap.is_forked
    return is_unchanged and value.dtype.is_complex and all(size == 1 for size in value.shape)


@rule(host.Tensor.item)
def item(ctx: Context, tensor: Any, /, *index: Any) -> Any:
    if not index and _is_complex_input(ctx, tensor):  # No graph has such a number, but guards do.
        origin = ctx.guards.method_result(tensor.origin, "item")
        return ctx.inputs.lift(origin, ctx.inputs.real_tensors[tensor].item(), varies=True)
    if not index:
        return _number(ctx, _only_element(ctx, tensor))
    value = readable(ctx, tensor)
    value = p.reshape(value, [sizes.product(value.shape)]) if len(index) == 1 else value
    if len(index) != value.rank or any(kinds.type_of(i) is not int for i in index):
        raise will_raise("`item` is given the wrong indices")
    if all(type(i) is int for i in index):
        pairs = zip(index, value.shape, strict=True)
        if not all(i >= 0 and ctx.builder.holds(sizes.at_least(n, i + 1)) for i, n in pairs):
            raise will_raise("`item` is given an index out of range")
        return _number(
            ctx, p.reshape(p.strided_slice(value, index, [1] * len(index), [1] * len(index)), ())
        )
    return _number(ctx, p.gather(value, [numbers.as_value(ctx, i) for i in index]))


@rule(host.Tensor.__bool__, host.Tensor.__nonzero__)
def _truth(ctx: Context, tensor: Any) -> Any:
    """The truth of a tensor. In Paddle a number is true only above zero."""
    key = type(tensor) is SymbolicTensor and ("truth", tensors.operand_of(tensor).value)
    if (known := ctx.facts.get(key)) is None:
        value = _only_element(ctx, tensor)
        known = _number(ctx, value if value.dtype == DType.BOOL else value > 0)
        ctx.facts[key] = known  # So that a second test of the tensor finds the path's answer.
    return known


def _refuse_axes(tensor: Any) -> None:
    """Refuses a tensor with axes as a number, as NumPy 2.4 does, which Paddle converts by."""
    is_strict = np.lib.NumpyVersion(np.__version__) >= "2.4.0"
    if is_strict and type(tensor) is SymbolicTensor and tensor.operand.value.rank:
        raise will_raise("a tensor with axes is converted to a number")


@rule(host.Tensor.__int__, host.Tensor.__index__)
def _as_int(ctx: Context, tensor: Any) -> Any:
    _refuse_axes(tensor)
    number = item(ctx, tensor)
    if type(number) is not SymbolicScalar:
        return fold(ctx, int, (number,), {})
    if number.kind is float:
        return arithmetic.truncate(ctx, number)
    return numbers.integer(numbers.size_of(ctx, number))


@rule(host.Tensor.__float__)
def _as_float(ctx: Context, tensor: Any) -> Any:
    _refuse_axes(tensor)
    return _number(ctx, p.cast(_only_element(ctx, tensor), DType.FLOAT64))


@rule(paddle.tolist, host.Tensor.tolist)
def to_list(ctx: Context, x: Any) -> Any:
    value = readable(ctx, x)
    shape = [size for size in value.shape if isinstance(size, int)]
    if len(shape) != value.rank or math.prod(shape) > _LONGEST_LIST:
        raise Unsupported("tensor-to-python", "`tolist` reads many elements, or an unknown number")
    flat = p.reshape(value, [math.prod(shape)])
    elements = np.empty(math.prod(shape), object)
    for i in range(len(elements)):
        elements[i] = _number(ctx, p.reshape(p.strided_slice(flat, [i], [1], [1]), ()))
    return elements.reshape(shape).tolist()
