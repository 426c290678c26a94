"""Primitives that compute each element on its own. Their operands have one shape and dtype."""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from oarlock.graph import DType, Node, Polynomial, TensorType, Value
from oarlock.ops.primitives import approximations
from oarlock.ops.primitives.base import Array, Primitive
from oarlock.ops.primitives.lanes import Lanes
from oarlock.ops.primitives.movement import broadcast, broadcast_shapes, zeros
from oarlock.ops.primitives.sources import constant, size_value

Operand: TypeAlias = Value | Polynomial | float

FLOATS = frozenset({DType.FLOAT32, DType.FLOAT64})
INTEGERS = frozenset({DType.INT32, DType.INT64})
NUMBERS = FLOATS | INTEGERS
BITS = INTEGERS | {DType.BOOL}
COMPUTABLE = NUMBERS | {DType.BOOL}
"""The dtypes that primitives compute with. Others only pass between host calls."""


def as_value(operand: Operand, dtype: DType) -> Value:
    if isinstance(operand, Value):
        return operand
    if isinstance(operand, Polynomial):
        return cast(size_value(operand), dtype)
    return constant(operand, dtype)


def _alike(operands: Sequence[Operand]) -> list[Value]:
    """The operands as values. Numbers take the dtype of the first value; nothing is promoted."""
    dtype = next(operand.dtype for operand in operands if isinstance(operand, Value))
    return [as_value(operand, dtype) for operand in operands]


def _broadcast_all(values: Sequence[Value]) -> list[Value]:
    shape = broadcast_shapes(*(value.shape for value in values))
    return [broadcast(value, shape) for value in values]


class Lanewise(Primitive):
    """A primitive whose native code computes a vector of results from vectors of operands."""

    cost = 1  # Roughly, in instructions.

    def generate(self, *operands: Any, **attrs: Any) -> Lanes:
        raise NotImplementedError


class Elementwise(Lanewise):
    def __init__(
        self,
        name: str,
        meaning: Callable[..., Any],
        dtypes: frozenset[DType],
        code: Callable[..., Lanes],
        result: DType | None = None,
        cost: int = 1,
        vjps: Sequence[Callable[..., Value]] = (),
        onnx: str | None = None,
    ) -> None:
        """`vjps` has each operand's VJP: a function of the cotangent, result and operands."""
        super().__init__(name)
        self.meaning, self.dtypes, self.result = meaning, dtypes, result
        self.code, self.cost, self.vjps = code, cost, vjps
        self.onnx = onnx  # ONNX's op, if one does the same.

    def __call__(self, *operands: Operand) -> Value:
        return self.emit(*_broadcast_all(_alike(operands)))

    def infer(self, x: TensorType, *others: TensorType) -> TensorType:
        self.expect(all(other == x for other in others), "{} and {} differ", x, others)
        self.expect(x.dtype in self.dtypes, "{} is not supported", x.dtype)
        return TensorType(self.result or x.dtype, x.shape)

    def evaluate(self, *operands: Array) -> Array:
        with np.errstate(all="ignore"):
            return np.asarray(self.meaning(*operands), self.result or operands[0].dtype)

    def generate(self, *operands: Lanes) -> Lanes:
        return self.code(*operands)

    def pull_back(self, node: Node, grad: Value, position: int) -> Value:
        return self.vjps[position](grad, node.output, *node.inputs)


class Cast(Lanewise):
    """A conversion as in C: floats round toward zero, and all but zero is true."""

    def __call__(self, x: Value, dtype: DType) -> Value:
        return x if x.dtype == dtype else self.emit(x, dtype=dtype)

    def infer(self, x: TensorType, *, dtype: DType) -> TensorType:
        self.expect({x.dtype, dtype} <= COMPUTABLE, "{} to {} is not supported", x.dtype, dtype)
        return TensorType(dtype, x.shape)

    def evaluate(self, x: Array, *, dtype: DType) -> Array:
        with np.errstate(all="ignore"):
            return x.astype(dtype.value)

    def generate(self, x: Lanes, *, dtype: DType) -> Lanes:
        if not (x.dtype.is_float and dtype.is_integer):
            return x.cast(dtype)
        lowest = -(2 ** (8 * dtype.itemsize - 1))  # What x86 gives for a float out of range.
        return (abs(x) < -lowest).select(x.cast(dtype), lowest)

    def pull_back(self, node: Node, grad: Value, position: int) -> Value:
        return self(grad, node.inputs[0].dtype)


class Select(Lanewise):
    def __call__(self, condition: Value, chosen: Operand, other: Operand) -> Value:
        return self.emit(*_broadcast_all([condition, *_alike([chosen, other])]))

    def infer(self, condition: TensorType, chosen: TensorType, other: TensorType) -> TensorType:
        self.expect(condition == TensorType(DType.BOOL, chosen.shape), "bad condition")
        self.expect(chosen == other and chosen.dtype in COMPUTABLE, "{} or {}", chosen, other)
        return chosen

    def evaluate(self, condition: Array, chosen: Array, other: Array) -> Array:
        return np.where(condition, chosen, other)

    def generate(self, condition: Lanes, chosen: Lanes, other: Lanes) -> Lanes:
        return condition.select(chosen, other)

    def pull_back(self, node: Node, grad: Value, position: int) -> Value:
        return self(node.inputs[0], grad, 0) if position == 1 else self(node.inputs[0], 0, grad)


class StraightThrough(Lanewise):
    """The first operand, whose gradient goes to the second. The simplifier leaves the first."""

    def __call__(self, value: Value, carrier: Value) -> Value:
        return self.emit(*_broadcast_all([value, carrier]))

    def infer(self, value: TensorType, carrier: TensorType) -> TensorType:
        self.expect(value == carrier and value.dtype in FLOATS, "{} for {}", value, carrier)
        return value

    def evaluate(self, value: Array, carrier: Array) -> Array:
        return value

    def pull_back(self, node: Node, grad: Value, position: int) -> Value:
        return grad if position else zeros(grad.type)


def _refusing_zero(divide: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a division so that an integer divisor of zero fails the graph."""

    def checked(a: Array, b: Array) -> Any:
        if b.dtype.kind == "i" and not b.all():
            raise ZeroDivisionError("integer division by zero")
        return divide(a, b)

    return checked


def _safe_divisor(b: Lanes) -> Lanes:
    """The divisor, with 1 for 0 and -1: hardware traps on 0, and on the lowest integer over -1."""
    b.equals(0).fail("integer division by zero")
    return (b.equals(0) | b.equals(-1)).select(b.full(1), b)


def _rounded_up(rest: Lanes, b: Lanes) -> Lanes:
    """Whether a division toward zero that left `rest` went past the floor."""
    return ~rest.equals(0) & ((rest < 0) ^ (b < 0))


def _floor_divide(a: Lanes, b: Lanes) -> Lanes:
    divisor = _safe_divisor(b)
    quotient = a / divisor
    quotient = quotient - _rounded_up(a - quotient * divisor, divisor).cast(a.dtype)
    return b.equals(-1).select(-a, quotient)


def _remainder(a: Lanes, b: Lanes) -> Lanes:
    if a.dtype.is_integer:
        b = _safe_divisor(b)
    rest = a % b
    rest = _rounded_up(rest, b).select(rest + b, rest)
    return rest.apply("copysign", b) if a.dtype.is_float else rest


def _extreme(beats: Callable[[Lanes, Lanes], Lanes]) -> Callable[[Lanes, Lanes], Lanes]:
    """The code of a maximum or minimum. NaN wins, which takes one comparison against a literal."""

    def code(a: Lanes, b: Lanes) -> Lanes:
        if b.is_literal:
            a, b = b, a
        winner = beats(a, b).select(a, b)
        return a.equals(a).select(winner, a) if a.dtype.is_float else winner

    return code


def _intrinsic(name: str) -> Callable[[Lanes], Lanes]:
    return lambda x: x.apply(name)


def _passed(grad: Value, *_: Value) -> Value:
    return grad


def _negated(grad: Value, *_: Value) -> Value:
    return -grad


def _flat(grad: Value, *_: Value) -> Value:
    return zeros(grad.type)


def _share(grad: Value, winner: Value, loser: Value) -> Value:
    """An operand's gradient of a maximum or minimum. Operands that tie get half each."""
    return select(loser < winner, grad, select(equal(winner, loser), grad * 0.5, 0))


def _by_base(grad: Value, out: Value, x: Value, y: Value) -> Value:
    return grad * y * power(x, select(equal(y, 0), 0, y - 1))


def _by_exponent(grad: Value, out: Value, x: Value, y: Value) -> Value:
    return grad * log(select(equal(x, 0) & (y >= 0), 1, x)) * power(x, y)


cast = Cast("cast")
select = Select("select")
straight_through = StraightThrough("straight_through")

add = Elementwise("add", np.add, NUMBERS, operator.add, vjps=(_passed, _passed), onnx="Add")
subtract = Elementwise(
    "subtract", np.subtract, NUMBERS, operator.sub, vjps=(_passed, _negated), onnx="Sub"
)
multiply = Elementwise(
    "multiply",
    np.multiply,
    NUMBERS,
    operator.mul,
    vjps=(lambda g, out, x, y: g * y, lambda g, out, x, y: g * x),
    onnx="Mul",
)
divide = Elementwise(
    "divide",
    np.divide,
    FLOATS,
    operator.truediv,
    cost=4,
    vjps=(lambda g, out, x, y: g / y, lambda g, out, x, y: -g * (out / y)),
    onnx="Div",
)
floor_divide = Elementwise(
    "floor_divide", _refusing_zero(np.floor_divide), INTEGERS, _floor_divide, cost=60
)
remainder = Elementwise(
    "remainder",
    _refusing_zero(np.remainder),
    NUMBERS,
    _remainder,
    cost=60,
    vjps=(_passed, lambda g, out, x, y: -g * floor(x / y)),
)
power = Elementwise(
    "power",
    np.power,
    FLOATS,
    approximations.power,
    cost=100,
    vjps=(_by_base, _by_exponent),
    onnx="Pow",
)
maximum = Elementwise(
    "maximum",
    np.maximum,
    COMPUTABLE,
    _extreme(operator.gt),
    cost=2,
    vjps=(lambda g, out, x, y: _share(g, x, y), lambda g, out, x, y: _share(g, y, x)),
    onnx="Max",
)
minimum = Elementwise(
    "minimum",
    np.minimum,
    COMPUTABLE,
    _extreme(operator.lt),
    cost=2,
    vjps=(lambda g, out, x, y: _share(g, y, x), lambda g, out, x, y: _share(g, x, y)),
    onnx="Min",
)

negate = Elementwise("negate", np.negative, NUMBERS, operator.neg, vjps=[_negated], onnx="Neg")
absolute = Elementwise(
    "absolute",
    np.abs,
    NUMBERS,
    abs,
    vjps=[lambda g, out, x: select(x > 0, g, select(x < 0, -g, 0))],
    onnx="Abs",
)
floor: Elementwise = Elementwise(
    "floor", np.floor, FLOATS, _intrinsic("floor"), vjps=[_flat], onnx="Floor"
)
rint = Elementwise("rint", np.rint, FLOATS, _intrinsic("rint"), vjps=[_flat], onnx="Round")


def _real(
    name: str, meaning: Any, code: Callable[..., Lanes], cost: int, slope: Callable[..., Value]
) -> Elementwise:
    return Elementwise(name, meaning, FLOATS, code, cost=cost, vjps=[slope], onnx=name.title())


sqrt = _real("sqrt", np.sqrt, _intrinsic("sqrt"), 4, lambda g, out, x: g * 0.5 / out)
exp = _real("exp", np.exp, approximations.exp, 18, lambda g, out, x: g * out)
log = _real("log", np.log, approximations.log, 28, lambda g, out, x: g / x)
tanh = _real("tanh", np.tanh, approximations.tanh, 22, lambda g, out, x: g * (1 - out * out))
erf = _real(
    "erf",
    np.vectorize(math.erf, otypes=[float]),
    approximations.erf,
    32,
    lambda g, out, x: g * (exp(-(x * x)) * (2 / math.sqrt(math.pi))),
)
sin = _real("sin", np.sin, approximations.sin, 30, lambda g, out, x: g * cos(x))
cos: Elementwise = _real("cos", np.cos, approximations.cos, 30, lambda g, out, x: -g * sin(x))
sigmoid = _real(
    "sigmoid",
    lambda x: 1 / (1 + np.exp(-x)),
    approximations.sigmoid,
    24,
    lambda g, out, x: g * (out * (1 - out)),
)

equal = Elementwise(
    "equal", np.equal, COMPUTABLE, lambda a, b: a.equals(b), DType.BOOL, onnx="Equal"
)
less = Elementwise("less", np.less, COMPUTABLE, operator.lt, DType.BOOL, onnx="Less")
less_equal = Elementwise(
    "less_equal", np.less_equal, COMPUTABLE, operator.le, DType.BOOL, onnx="LessOrEqual"
)

bit_and = Elementwise("bit_and", np.bitwise_and, BITS, operator.and_, onnx="BitwiseAnd")
bit_or = Elementwise("bit_or", np.bitwise_or, BITS, operator.or_, onnx="BitwiseOr")
bit_xor = Elementwise("bit_xor", np.bitwise_xor, BITS, operator.xor, onnx="BitwiseXor")
bit_not = Elementwise("bit_not", np.invert, BITS, operator.invert, onnx="BitwiseNot")
