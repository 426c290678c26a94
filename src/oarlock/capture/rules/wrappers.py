"""Functions of Paddle's whose own code is not followed.

It would fix a symbolic size, or go by way of raw memory or of a tensor without elements.
"""

from typing import Any

import numpy as np
import paddle

from oarlock.capture.breaks import Unsupported
from oarlock.capture.polyfills import tensors as polyfills
from oarlock.capture.rules.folding import fold_constants
from oarlock.capture.rules.metadata import stops_gradient
from oarlock.capture.rules.table import FOLLOW, add_rule, method, replace, rule
from oarlock.capture.state import numbers, tensors
from oarlock.capture.state.context import Context, tail
from oarlock.capture.state.values import SymbolicScalar, SymbolicTensor
from oarlock.graph import DType
from oarlock.host import tensors as host
from oarlock.host.kernels import kernel_named
from oarlock.host.names import COPY_TO, assign_value_

replace(paddle.narrow, polyfills.narrow)
replace(paddle.nn.utils.parameters_to_vector, polyfills.parameters_to_vector)


@rule(paddle.metric.accuracy)
def _accuracy(
    ctx: Context,
    input: Any,
    label: Any,
    k: Any = 1,
    correct: Any = None,
    total: Any = None,
    name: Any = None,
) -> Any:
    return tail(polyfills.accuracy, input, label, k) if correct is total is None else FOLLOW


@rule(assign_value_, kernel_named("assign_value_").function)
def _assign_value(ctx: Context, tensor: Any, shape: Any, dtype: Any, _: Any, place: Any) -> Any:
    """`assign_value_`, by which an empty tensor takes the shape of what is assigned to it."""
    is_new = type(tensor) is SymbolicTensor and not (tensor.storage.origin or ctx.heap.is_forked)
    if is_new and tensor.operand.value.shape == (0,) and tensor.operand.stop_gradient:
        tensor.become(tensors.call_kernel(ctx, "empty", shape, dtype, place))
    return FOLLOW


@rule(paddle.broadcast_shape)
def _broadcast_shape(ctx: Context, x_shape: Any, y_shape: Any) -> Any:
    result = fold_constants(ctx, paddle.broadcast_shape, x_shape, y_shape)
    return tail(polyfills.broadcast_shape, x_shape, y_shape) if result is NotImplemented else result


add_rule(polyfills.is_surely, lambda ctx, flag: flag is True)


@rule(paddle.where)
def _where(ctx: Context, /, *args: Any, **kwargs: Any) -> Any:
    is_usual = len(args) == 3 and not kwargs and type(args[0]) is SymbolicTensor
    if not is_usual or any(x is None for x in args):
        return FOLLOW
    return tail(polyfills.where, *args) if args[0].operand.value.dtype is DType.BOOL else FOLLOW


@rule(host.Tensor.set_value)
def _set_value(ctx: Context, tensor: Any, value: Any) -> Any:
    given = [x for x in (tensor, value) if type(x) is not np.ndarray]
    is_plain = all(type(x) is SymbolicTensor and x.operand.strides is None for x in given)
    return tail(polyfills.set_value, tensor, value) if is_plain else FOLLOW


@rule(paddle.nn.LayerList.__getitem__, paddle.nn.Sequential.__getitem__)
def _layer_at(ctx: Context, layers: Any, index: Any) -> Any:
    """Indexes layers as a list. Paddle makes a key of the index, which a graph's int cannot be."""
    is_late = type(index) is SymbolicScalar and not numbers.is_early(ctx, index)
    return tail(polyfills.item_of_listed, layers, index) if is_late else FOLLOW


@rule(host.Tensor.__deepcopy__)
def _copy_deeply(ctx: Context, tensor: Any, memo: Any) -> Any:
    if type(tensor) is not SymbolicTensor or not stops_gradient(ctx, tensor):
        return FOLLOW
    return tensors.call_kernel(ctx, "Tensor.clone", tensor)


@rule(method(host.Tensor, COPY_TO))
def _copy_to(ctx: Context, tensor: Any, place: Any, blocking: Any) -> Any:
    is_symbolic = type(tensor) is SymbolicTensor and type(place) in host.PLACE_TYPES
    if not is_symbolic or str(place) != str(host.place_of_tensors(tensor.operand.device)):
        raise Unsupported("unsupported-op", "a tensor is copied to another device")
    detached = tensors.call_kernel(ctx, "Tensor.detach", tensor)
    return tensors.call_kernel(ctx, "Tensor.clone", detached)
