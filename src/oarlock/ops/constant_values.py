"""Constant evaluation of small tensors, such as shapes and bounds, at compile time."""

import math
import operator
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np

from oarlock.graph import Condition, Polynomial, TensorType, Value, current_builder, sizes
from oarlock.ops import primitives as p
from oarlock.ops.calls import call, call_of
from oarlock.ops.registry import expand

_MOST_ELEMENTS = 16
_MOST_STEPS = 200
_STEPS_OF_A_CALL = 5
_MOVEMENTS = (p.reshape, p.transpose, p.broadcast, p.strided_slice, p.concat, p.detach)
_ON_SIZES: dict[Any, Callable[..., Any]] = {
    **{p.add: operator.add, p.subtract: operator.sub, p.multiply: operator.mul},
    **{p.negate: operator.neg, p.floor_divide: operator.floordiv, p.remainder: operator.mod},
    **{p.minimum: sizes.minimum, p.maximum: sizes.maximum, p.equal: sizes.equal},
    p.absolute: lambda a: sizes.maximum(a, -a),
    p.less: lambda a, b: sizes.at_least(b, a + 1),
    p.less_equal: lambda a, b: sizes.at_least(b, a),
}


def known_elements(value: Value) -> list[Any] | None:
    """The elements in row-major order, as numbers and sizes, unless they depend on data."""
    return _elements(value, int | float | Polynomial)


def known_flag(value: Value) -> bool | Condition | None:
    """A single bool, which may be a test on sizes."""
    return (_elements(value, bool | Condition) or [None])[0]


def _elements(value: Value, kinds: Any) -> list[Any] | None:
    conditions = current_builder().graph.conditions
    assumed = len(conditions)
    # Formulas ask too, while a search expands them, and all must share its budget.
    search = _search.get() or _ConstantEvaluator()
    token = _search.set(search)
    try:
        array = search.contents(value)
    finally:
        _search.reset(token)
    if array is None or (
        array.dtype == object and not all(isinstance(x, kinds) for x in array.flat)
    ):
        del conditions[assumed:]
        return None
    return array.ravel().tolist()


class _ConstantEvaluator:
    def __init__(self) -> None:
        self.steps = 0

    def contents(self, value: Value) -> p.Array | None:
        """The elements as an array, of objects if some are sizes. None if they are unknown."""
        node, self.steps = value.node, self.steps + 1
        if node is None or self.steps > _MOST_STEPS or not _is_small(value):
            return None
        if node.op is p.size_value:
            return np.array(node.attrs["size"], object)
        if node.op is call:
            self.steps += _STEPS_OF_A_CALL
            expansion = expand(call_of(node), node.inputs)
            return expansion and self.contents(expansion[1][node.outputs.index(value)])
        if not isinstance(node.op, p.Primitive) or sizes.symbols_in(node.attrs):
            return None
        operands = []
        for operand in node.inputs:
            if (array := self.contents(operand)) is None:
                return None
            operands.append(array)
        try:
            if node.op in _MOVEMENTS or all(array.dtype != object for array in operands):
                return _settled(node.op.evaluate(*operands, **node.attrs), value)
            return _computed_on_sizes(node.op, operands, value)
        except (ArithmeticError, IndexError):  # It fails when it runs, and in its own place.
            return None


_search: ContextVar[_ConstantEvaluator | None] = ContextVar("search", default=None)


def _is_small(value: Value) -> bool:
    size = value.type.size if isinstance(value.type, TensorType) else None
    return isinstance(size, int) and size <= _MOST_ELEMENTS


def _computed_on_sizes(op: p.Primitive, operands: list[p.Array], result: Value) -> p.Array | None:
    if operands[0].dtype == object and any(isinstance(x, Condition) for x in operands[0].flat):
        return _each(_negated, operands, result) if op is p.bit_not else None
    if op is p.cast and (result.dtype.is_integer or result.dtype.is_float):
        return operands[0]
    numbers = [x for array in operands for x in array.flat if not isinstance(x, Polynomial)]
    if op is p.less and numbers == [math.inf] and operands[0].dtype == object:
        return _each(lambda *_: True, operands, result)
    if not all(type(x) is not Condition and math.isfinite(x) and x == int(x) for x in numbers):
        return None
    is_exact = result.dtype.is_integer or op not in (p.floor_divide, p.remainder)
    return _each(_ON_SIZES[op], operands, result) if op in _ON_SIZES and is_exact else None


def _negated(flag: Any) -> Any:
    return flag.negated() if isinstance(flag, Condition) else not flag


def _each(function: Callable[..., Any], operands: list[p.Array], result: Value) -> p.Array:
    def on_items(*items: Any) -> Any:
        answer = function(*(int(x) if type(x) is float and math.isfinite(x) else x for x in items))
        is_settled = isinstance(answer, Condition) and answer.decided() is not None
        return answer.decided() if is_settled else answer

    return _settled(np.frompyfunc(on_items, len(operands), 1)(*operands), result)


def _settled(elements: Any, value: Value) -> p.Array:
    array = np.asarray(elements)
    if array.dtype == object and any(isinstance(x, Polynomial | Condition) for x in array.flat):
        return array
    return array.astype(value.dtype.value)
