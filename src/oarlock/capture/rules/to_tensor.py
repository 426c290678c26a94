"""`paddle.to_tensor`: a constant, ops on what only the graph knows, or an input made each call."""

from typing import Any

import numpy as np
import paddle

from oarlock.capture.breaks import Unsupported, will_raise
from oarlock.capture.rules.elements import readable
from oarlock.capture.rules.folding import FoldArguments, fold
from oarlock.capture.rules.table import FOLLOW, rule
from oarlock.capture.state import dynamic_lists, lists, numbers, tensors
from oarlock.capture.state.context import Context
from oarlock.capture.state.values import SymbolicScalar, SymbolicTensor
from oarlock.graph import DType, Value
from oarlock.host import eager
from oarlock.host import tensors as host
from oarlock.ops import primitives as p
from oarlock.ops.primitives.elementwise import COMPUTABLE


def _nest(ctx: Context, data: Any, leaves: list[Any]) -> Any:
    """An example of the data with real leaves. The symbolic ones are added to `leaves`."""
    data = ctx.resolve(data)
    if issubclass(type(data), list | tuple):
        items = lists.contents(ctx, data) if issubclass(type(data), list) else data
        return [_nest(ctx, item, leaves) for item in items]
    leaves.append(data)
    if type(data) is SymbolicTensor:
        value = tensors.operand_of(data).value
        if value.dtype in COMPUTABLE and all(isinstance(size, int) for size in value.shape):
            return eager.filled(value.shape, 0, value.dtype)  # type: ignore[arg-type]
    elif kind := numbers.kind_of(data):
        return kind(0)
    raise Unsupported("tensor-to-python", "`to_tensor` is given a mixture that is not traced")


def needs_graph(ctx: Context, data: Any) -> bool:
    for value in ctx.heap.reachable([data]):
        is_size = type(value) is SymbolicScalar and any(
            s.low > 0 for s in numbers.symbols_of(value)
        )
        if is_size or type(value) is SymbolicTensor:
            return True
        if type(value) is SymbolicScalar and not numbers.is_early(ctx, value):
            return True
    return False


@rule(host.to_tensor_eagerly)
def to_tensor(
    ctx: Context, data: Any, dtype: Any = None, place: Any = None, stop_gradient: Any = True
) -> Any:
    if type(data) is SymbolicTensor:
        return FOLLOW
    ctx.builder.location = ctx.user_location()
    if id(host.DEFAULT_DTYPE_HOLDER) in ctx.heap.journalled:
        raise Unsupported("outside-state", "`to_tensor` is called after `set_default_dtype`")
    fold(ctx, paddle.get_default_dtype, (), {}, query=True)
    options = dtype, place, stop_gradient = FoldArguments(ctx, paddle.to_tensor).real(
        (dtype, place, stop_gradient)
    )
    is_on_cpu = place is None or "cpu" in str(place).lower()
    if is_on_cpu and stop_gradient and lists.is_growing(ctx, data):
        return _from_growing(ctx, data, options)
    if is_on_cpu and stop_gradient and needs_graph(ctx, data):
        return _from_leaves(ctx, data, options)
    reader = FoldArguments(ctx, paddle.to_tensor)
    real = reader.real(data)
    if is_on_cpu and stop_gradient and not (reader.has_varying or reader.has_outside):
        made = _example(real, options)
        if host.graph_dtype(made) in COMPUTABLE:
            return tensors.new_tensor(p.constant(made.numpy()))
    if ctx.heap.is_forked and not stop_gradient:
        raise Unsupported("autograd-state", "a tensor that needs a gradient is made in a branch")
    made = fold(ctx, host.to_tensor_eagerly, (data, *options), {}, query=True)
    # In a loop of the graph every trip must get a tensor of its own.
    return tensors.call_kernel(ctx, "Tensor.clone", made) if ctx.heap.is_forked else made


def _example(data: Any, options: tuple[Any, ...]) -> Any:
    try:
        return host.to_tensor_eagerly(data, *options)
    except Exception:
        raise will_raise("`to_tensor` refuses its data") from None


def _cast(ctx: Context, value: Value, example: Any) -> SymbolicTensor:
    dtype = host.graph_dtype(example)
    if dtype in COMPUTABLE:
        return tensors.new_tensor(p.cast(value, dtype))
    return tensors.call_kernel(ctx, "cast", tensors.new_tensor(value), example.dtype)


def _from_leaves(ctx: Context, data: Any, options: tuple[Any, ...]) -> SymbolicTensor:
    leaves: list[Any] = []
    example = _example(_nest(ctx, data, leaves), options)
    values = [
        readable(ctx, leaf) if type(leaf) is SymbolicTensor else numbers.as_value(ctx, leaf)
        for leaf in leaves
    ]
    common = DType(np.result_type(*(value.dtype.value for value in values)).name)
    rows = [p.reshape(p.cast(value, common), [value.type.size]) for value in values]  # type: ignore[union-attr]
    return _cast(ctx, p.reshape(p.concat(rows, 0), example.shape), example)


def _from_growing(ctx: Context, data: Any, options: tuple[Any, ...]) -> SymbolicTensor:
    packed = dynamic_lists.pack(ctx, list(lists.contents(ctx, data, growing=True)))
    if packed.columns:
        raise Unsupported("varying-value", "`to_tensor` is given a growing list of tuples")
    if packed.kind not in numbers.DTYPES:
        example = eager.filled((), 0, packed.items.dtype)
    else:
        example = packed.kind(0)
    joined = p.detach(p.list_join(packed.items, 0, True))
    return _cast(ctx, joined, _example([example], options))
