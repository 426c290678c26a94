"""The ONNX forms of Paddle's ops. Any other goes by its formula.

A rule takes the writer, the node and the op's arguments, and gives a name for each of the op's
results. Its `options` are as for a formula. It raises Declined for what it does not cover.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np
from onnx import helper

from oarlock.formats.to_onnx.nodes import ELEMENT_TYPES, NodeWriter, may_be_empty
from oarlock.graph import DType, Node, Value, sizes
from oarlock.ops import primitives as p
from oarlock.ops.calls import call_of, called_name, leaves
from oarlock.ops.registry import Options, only_if

Rule = TypeVar("Rule", bound=Callable[..., Any])

RULES: dict[str, Callable[..., Any]] = {}

_BY_FORMULA_IN_FLOAT64 = ("Tan", "Sinh", "Cosh", "Atanh", "Softsign")  # ONNX Runtime lacks them.


def rule(*names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names, function))
        return function

    return register


def fixed(*arguments: Any) -> None:
    """Declines unless these are constants, since ONNX takes them as attributes."""
    only_if(all(isinstance(leaf, int | float | str) for leaf in leaves(arguments)))


def _named(kind: str, *attributes: str) -> Callable[..., str]:
    def form(w: NodeWriter, node: Node, x: Value, *values: Any) -> str:
        # An attribute is a float32, which is too coarse for a float64.
        only_if(x.dtype.is_float and not (attributes and x.dtype is DType.FLOAT64))
        only_if(x.dtype is not DType.FLOAT64 or kind not in _BY_FORMULA_IN_FLOAT64)
        fixed(values)
        return w.op(kind, x, **dict(zip(attributes, map(float, values), strict=True)))

    return form


def _binary(kind: str) -> Callable[..., str]:
    def form(w: NodeWriter, node: Node, x: Value, y: Value) -> str:
        only_if(x.dtype is y.dtype and x.dtype is not DType.BOOL and not x.dtype.is_complex)
        # To eager, floats that are closer than 1e-15 are equal.
        only_if(kind != "Equal" or x.dtype not in (DType.FLOAT32, DType.FLOAT64))
        dtype = node.output.dtype
        is_promoted = dtype not in (x.dtype, DType.BOOL)  # As a quotient of integers is.
        return w.op(kind, *(w.cast(given, dtype) if is_promoted else given for given in (x, y)))

    return form


for _kind in (
    *("Relu", "Sigmoid", "Tanh", "Exp", "Log", "Sqrt", "Abs", "Floor", "Ceil", "Erf", "Reciprocal"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Asinh", "Acosh", "Atanh"),
    *("Softsign", "IsNaN"),
):
    RULES[_kind.lower()] = _named(_kind)
RULES.update(
    leaky_relu=_named("LeakyRelu", "alpha"),
    elu=_named("Elu", "alpha"),
    selu=_named("Selu", "gamma", "alpha"),
    hardsigmoid=_named("HardSigmoid", "alpha", "beta"),
    add=_binary("Add"),
    subtract=_binary("Sub"),
    multiply=_binary("Mul"),
    divide=_binary("Div"),
    maximum=_binary("Max"),
    minimum=_binary("Min"),
    equal=_binary("Equal"),
    less_than=_binary("Less"),
    less_equal=_binary("LessOrEqual"),
    greater_than=_binary("Greater"),
    greater_equal=_binary("GreaterOrEqual"),
    cast=lambda w, node, x, dtype: w.cast(x, dtype),
    transpose=lambda w, node, x, order: w.transpose(x, [axis % x.rank for axis in order]),
    relu6=lambda w, node, x: w.op("Clip", x, w.number(0, x.dtype), w.number(6, x.dtype)),
    silu=lambda w, node, x: w.op("Mul", x, w.op("Sigmoid", x)),
    nonzero=lambda w, node, x: w.transpose(w.op("NonZero", w.cast(x, DType.BOOL)), [1, 0]),
)


@rule("pow", "elementwise_pow")
def power(w: NodeWriter, node: Node, x: Value, y: Any) -> str:
    only_if(x.dtype is node.output.dtype and (not isinstance(y, Value) or y.dtype is x.dtype))
    exponent = y if isinstance(y, Value) else w.number(y, x.dtype)
    if not x.dtype.is_integer:
        return w.op("Pow", x, exponent)
    if isinstance(y, Value) and y.rank == 0 and y.node and y.node.op is p.constant:
        y = y.node.attrs["value"].item()
    if isinstance(y, int | float) and 1 <= y < 2**63:
        result = w.name_of(x)  # By squaring, since `Pow` rounds to float64.
        for bit in f"{int(y):b}"[1:]:
            result = w.op("Mul", result, result)
            result = w.op("Mul", result, x) if bit == "1" else result
        return result
    zero = w.number(0, x.dtype)
    is_infinite = w.op("And", w.op("Equal", x, zero), w.op("Less", exponent, zero))
    return w.op("Where", is_infinite, zero, w.op("Pow", x, exponent))


@rule("scale")
def scale(w: NodeWriter, node: Node, x: Value, factor: Any, bias: Any, is_after: bool) -> str:
    only_if(x.dtype is not DType.BOOL)
    steps, y = [("Mul", factor, 1), ("Add", bias, 0)], w.name_of(x)
    for kind, number, neutral in steps if is_after else steps[::-1]:
        y = y if number == neutral else w.op(kind, y, w.number(number, x.dtype))
    return y


@rule("clip")
def clip(w: NodeWriter, node: Node, x: Value, low: Any, high: Any) -> str:
    return w.op("Clip", x, w.number(low, x.dtype), w.number(high, x.dtype))


@rule("hardswish")
def hardswish(w: NodeWriter, node: Node, x: Value) -> str:
    return w.op("Mul", x, RULES["hardsigmoid"](w, node, x, 1 / 6, 0.5))


@rule("gelu")
def gelu(w: NodeWriter, node: Node, x: Value, approximate: bool) -> str:
    if w.opset >= 20:
        return w.op("Gelu", x, approximate="tanh" if approximate else "none")
    only_if(not approximate)
    erf = w.op("Erf", w.op("Div", x, w.number(2**0.5, x.dtype)))  # As engines look for it.
    doubled = w.op("Mul", x, w.op("Add", erf, w.number(1, x.dtype)))
    return w.op("Mul", doubled, w.number(0.5, x.dtype))


@rule("softmax")
def softmax(w: NodeWriter, node: Node, x: Value, axis: Any) -> str:
    fixed(axis)
    only_if(x.rank > 0)
    return w.op("Softmax", x, axis=axis)


@rule("matmul")
def matmul(w: NodeWriter, node: Node, x: Value, y: Value, *transposes: bool) -> str:
    operands = [
        w.transpose(v, [*range(v.rank - 2), v.rank - 1, v.rank - 2])
        if is_transposed and v.rank > 1
        else v
        for v, is_transposed in zip((x, y), transposes, strict=True)
    ]
    return w.op("MatMul", *operands)


@rule("einsum")
def einsum(w: NodeWriter, node: Node, operands: list[Value], equation: str) -> str:
    only_if(equation.islower())
    if not any(may_be_empty(*x.shape) for x in operands):
        return w.op("Einsum", *operands, equation=equation)
    # ONNX Runtime dies of an empty operand.
    only_if(not node.binds)
    dtype, shape = node.output.dtype, node.output.shape
    count = sizes.product(sizes.minimum(size, 1) for x in operands for size in x.shape)
    has_elements = w.cast(w.size(count), DType.BOOL)
    zeros = w.number(0, dtype), w.integers(shape)

    def arm(kind: str, *inputs: Any, **attributes: Any) -> Any:
        name = w.op(kind, *inputs, **attributes)
        result = helper.make_tensor_value_info(name, ELEMENT_TYPES[dtype], [None] * len(shape))
        return helper.make_graph([w.nodes.pop()], next(w.names), [], [result])

    product = arm("Einsum", *operands, equation=equation)
    return w.op("If", has_elements, then_branch=product, else_branch=arm("Expand", *zeros))


@rule("mean")
def mean(w: NodeWriter, node: Node, x: Value, axis: Any, keepdim: bool) -> str:
    fixed(axis)
    only_if(x.rank > 0 and x.dtype.is_float)
    axes = [at % x.rank for at in leaves(axis) or range(x.rank)]
    result = w.reduce("ReduceMean", x, axes, keepdim)
    count = sizes.product(x.shape[at] for at in axes)
    if not may_be_empty(count):
        return result
    # The mean of nothing is NaN, and ONNX Runtime's is 0.
    return w.op("Div", result, w.number(sizes.minimum(count, 1), x.dtype))


@rule("layer_norm")
def layer_norm(w: NodeWriter, node: Node, x: Value, *arguments: Any) -> str:
    scale, bias, epsilon, axis = arguments
    w.since(17)
    # `LayerNormalization` sums in float32, and needs an element.
    only_if(x.dtype is not DType.FLOAT64 and not may_be_empty(*x.shape[axis:]))
    shape = w.integers(x.shape[axis:])
    operands = [w.op("Expand", w.number(1, x.dtype), shape) if scale is None else scale]
    operands += [] if bias is None else [bias]
    if axis < x.rank - 1:
        operands = [w.op("Reshape", operand, shape) for operand in operands]
    return w.op("LayerNormalization", x, *operands, axis=axis, epsilon=float(epsilon))


@rule("batch_norm")
def batch_norm(w: NodeWriter, node: Node, x: Value, mean: Value, *arguments: Any) -> str:
    variance, scale, bias, _, _, epsilon, layout, _, _ = arguments
    only_if(not call_of(node).writes and layout.startswith("NC") and None not in (scale, bias))
    return w.op("BatchNormalization", x, scale, bias, mean, variance, epsilon=float(epsilon))


@rule("embedding")
def embedding(w: NodeWriter, node: Node, x: Value, table: Value, padding: int, _: bool) -> str:
    only_if(padding == -1)
    return w.op("Gather", table, x)


@rule("gather")
def gather(w: NodeWriter, node: Node, x: Value, index: Value, axis: Any) -> str:
    fixed(axis)
    only_if(index.rank <= 1)
    return w.op("Gather", x, index, axis=axis)


@rule("gather_nd")
def gather_nd(w: NodeWriter, node: Node, x: Value, index: Value) -> str:
    only_if(index.rank > 0 and index.shape[-1] != 0)
    return w.op("GatherND", x, w.cast(index, DType.INT64))


@rule("index_put")
def index_put(w: NodeWriter, node: Node, x: Value, indices: Any, value: Value, adds: bool) -> str:
    shapes = {index.shape for index in indices}
    only_if(len(shapes) == 1 and all(index.dtype is DType.INT64 for index in indices) and not adds)
    updates = w.op("Expand", value, w.integers((*shapes.pop(), *x.shape[len(indices) :])))
    return w.scatter(x, indices, updates)


@rule("masked_select")
def masked_select(w: NodeWriter, node: Node, x: Value, mask: Value) -> str:
    whole = w.op("Expand", x, w.op("Shape", mask))
    picks = w.op("Reshape", w.op("Expand", mask, w.op("Shape", whole)), w.integers([-1]))
    return w.op("Compress", whole, picks)


@rule("slice")
def slice_(w: NodeWriter, node: Node, x: Value, axes: Any, *arguments: Any) -> str:
    starts, ends, _, dropped = arguments
    return w.squeeze(w.slice(x, axes, starts, ends), *dropped)


@rule("argmax", "argmin")
def position_of(w: NodeWriter, node: Node, x: Value, axis: Any, options: Options) -> str:
    fixed(axis)
    only_if(not options.flatten and x.rank > 0 and x.dtype is DType.FLOAT32)
    kind = "ArgMax" if called_name(node) == "argmax" else "ArgMin"
    worst = np.float32(-np.inf if kind == "ArgMax" else np.inf)
    numbers = w.op("Where", w.op("IsNaN", x), worst, x)  # Eager passes over NaN.
    return w.cast(w.op(kind, numbers, axis=axis, keepdims=int(options.keepdims)), options.dtype)


@rule("topk")
def topk(w: NodeWriter, node: Node, x: Value, k: Any, axis: Any, largest: Any, _: Any) -> Any:
    fixed(axis, largest)
    only_if(x.rank > 0)
    return w.several("TopK", 2, x, w.vector(k), axis=axis, largest=int(largest))


@rule("argsort")
def argsort(w: NodeWriter, node: Node, x: Value, axis: int, descending: bool, _: bool) -> Any:
    only_if(x.rank > 0)
    return topk(w, node, x, x.shape[axis], axis, descending, True)


@rule("cumsum")
def cumsum(w: NodeWriter, node: Node, x: Value, axis: Any, options: Options) -> str:
    line = w.op("Reshape", x, w.integers([-1])) if options.flatten or not x.rank else x
    operands = w.cast(line, node.output.dtype), w.number(axis, DType.INT64)
    flags = {"exclusive": int(options.exclusive), "reverse": int(options.reverse)}
    total = w.op("CumSum", *operands, **flags)
    return total if node.output.rank else w.squeeze(total, 0)


@rule("unique")
def unique(w: NodeWriter, node: Node, x: Value, options: Options) -> list[str]:
    axis, dtype = options.axis, options.dtype
    if x.dtype.is_float:  # A NaN would make ONNX Runtime lose other elements.
        w.check_none(w.op("IsNaN", x), "the model needs a tensor without NaN for `unique`")
    wide = x.dtype if x.dtype.is_float else DType.INT64
    table = w.cast(x, wide)
    if axis:
        others = [1 if at == axis[0] % x.rank else size for at, size in enumerate(x.shape)]
        table = w.nonempty(table, tuple(others))
        w.require(sizes.at_least(sizes.product(others), 1))
    values, *rest = w.several("Unique", 4, table, axis=axis[0] if axis else None)
    return [w.cast(values, x.dtype), *(w.cast(indices, dtype) for indices in rest)]


@rule("arange")
def arange(w: NodeWriter, node: Node, *arguments: Any) -> str:
    dtype = node.output.dtype
    only_if(dtype in (DType.FLOAT32, DType.FLOAT64, DType.INT32, DType.INT64))
    start, end, step = (w.number(limit, dtype) for limit in arguments[:3])
    if dtype.is_integer:
        return w.op("Range", start, end, step)
    # Eager counts in the numbers' own precision, and adds the step again and again.
    count = w.cast(w.op("Ceil", w.op("Div", w.op("Sub", end, start), step)), DType.INT64)
    count = count if node.binds else w.size(node.output.shape[0])
    is_later = w.cast(w.op("Range", w.size(0), count, w.size(1)), DType.BOOL)
    return w.op("CumSum", w.op("Where", is_later, step, start), w.size(0))


@rule("atan2")
def atan2(w: NodeWriter, node: Node, y: Value, x: Value) -> str:
    only_if(x.dtype.is_float and x.dtype is y.dtype)
    zero, half_turn = w.number(0, x.dtype), w.number(np.pi, x.dtype)

    def is_negative(v: Value) -> str:
        """Whether `v` is negative, as -0.0 is."""
        return w.op("Less", w.op("Add", v, w.op("Reciprocal", v)), zero)

    is_diagonal = w.op("Equal", w.op("Abs", x), w.op("Abs", y))  # Or both are zero, or infinite.
    signs = w.op("Mul", w.op("Sign", y), w.op("Sign", x))
    angle = w.op("Atan", w.op("Where", is_diagonal, signs, w.op("Div", y, x)))
    turn = w.op("Where", is_negative(y), w.op("Neg", half_turn), half_turn)
    return w.op("Where", is_negative(x), w.op("Add", angle, turn), angle)


def _random(w: NodeWriter, node: Node, kind: str, shape: Any, seed: Any, **attributes: Any) -> str:
    fixed(attributes)
    only_if(seed == 0)  # With any other, eager draws the same numbers at each call.
    like = w.op("Expand", np.float32(0), w.vector(shape))
    floats = {key: float(value) for key, value in attributes.items()}
    return w.op(kind, like, dtype=ELEMENT_TYPES[node.output.dtype], **floats)


@rule("uniform")
def uniform(w: NodeWriter, node: Node, shape: Any, options: Options) -> str:
    low, high, seed = options.min, options.max, options.seed
    return _random(w, node, "RandomUniformLike", shape, seed, low=low, high=high)


@rule("randint")
def randint(w: NodeWriter, node: Node, low: int, high: int, shape: Any, *_: Any) -> str:
    fixed(low, high)
    only_if(high - low < 2**63)
    like = w.op("Expand", np.float64(0), w.vector(shape))
    # The bounds of `RandomUniformLike` are float32, which is too coarse.
    steps = w.op("Mul", w.op("RandomUniformLike", like), np.float64(high - low))
    offsets = w.op("Min", w.cast(steps, DType.INT64), np.int64(high - low - 1))
    return w.cast(w.op("Add", offsets, np.int64(low)), node.output.dtype)


@rule("gaussian")
def gaussian(w: NodeWriter, node: Node, shape: Any, options: Options) -> str:
    mean, deviation, seed = options.mean, options.std, options.seed
    return _random(w, node, "RandomNormalLike", shape, seed, mean=mean, scale=deviation)
