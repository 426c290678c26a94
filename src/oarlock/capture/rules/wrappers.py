"""Functions of Paddle's that compute plain results by way of raw memory or unborn tensors."""

from typing import Any

import paddle

from oarlock.capture.polyfills import wrappers
from oarlock.capture.rules.table import FOLLOW, is_called_by, replace, rule
from oarlock.capture.state import tensors
from oarlock.capture.state.context import Context, tail
from oarlock.capture.state.values import SymbolicTensor
from oarlock.host.kernels import kernel_named

replace(paddle.narrow, wrappers.narrow)
replace(paddle.nn.utils.parameters_to_vector, wrappers.parameters_to_vector)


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
    return tail(wrappers.accuracy, input, label, k) if correct is total is None else FOLLOW


@rule(paddle.tensor.create_tensor)
def _create_tensor(ctx: Context, /, *args: Any, **kwargs: Any) -> Any:
    """A distribution makes its parameters of numbers by assigning to tensors with no elements."""
    is_filled_next = is_called_by(ctx, "Distribution._to_tensor")
    return tail(paddle.empty, [0], **kwargs) if is_filled_next else FOLLOW


@rule(paddle._C_ops.assign_value_, kernel_named("assign_value_").function)
def _assign_value(ctx: Context, tensor: Any, shape: Any, dtype: Any, _: Any, place: Any) -> Any:
    """An empty tensor takes the shape of what is assigned to it."""
    is_own = type(tensor) is SymbolicTensor and not (tensor.storage.origin or ctx.heap.is_forked)
    if is_own and tensor.operand.value.shape == (0,) and tensor.operand.stop_gradient:
        tensor.become(tensors.call_kernel(ctx, "empty", shape, dtype, place))
    return FOLLOW
