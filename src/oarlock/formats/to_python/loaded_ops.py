"""What a loaded program calls where an op is not simply its eager function. It is all traced."""

from collections.abc import Callable
from typing import Any

import paddle

from oarlock.host.files import NO_DTYPE
from oarlock.host.kernels import kernel_named

_embedding_kernel = kernel_named("embedding").function
_rnn_kernel = kernel_named("rnn").function


class _Subscripts:
    def __getitem__(self, subscript: Any) -> Any:
        return subscript


AT = _Subscripts()


def listed(shape: list[int], dtype: Any, values: list[Any]) -> Any:
    return paddle.to_tensor(values, dtype).reshape(shape)


def store(weight: Any, value: Any) -> None:
    with paddle.no_grad():
        paddle.assign(value, weight)


def with_part(x: Any, subscript: Any, value: Any) -> Any:
    result = x.clone()
    result[subscript] = value
    return result


def write_item(items: list[Any], position: int, item: Any) -> None:
    if position == len(items):
        items.append(item)
    else:
        items[position] = item


def scaled_product(x: Any, y: Any, transpose_x: bool, transpose_y: bool, alpha: float) -> Any:
    product = paddle.matmul(x, y, transpose_x, transpose_y)
    return product if alpha == 1 else product * alpha


def flat_product(x: Any, y: Any, x_axes: int, y_axes: int) -> Any:
    product = paddle.matmul(x.flatten(x_axes), y.flatten(y_axes).flatten(0, y_axes - 1))
    return product.reshape([*x.shape[:x_axes], *y.shape[y_axes:]])


def lookup(table: Any, ids: Any, padding: int) -> Any:
    return _embedding_kernel(ids.squeeze(-1), table, padding, False)


def _position_of(find: Callable[..., Any]) -> Callable[..., Any]:
    def position(x: Any, axis: Any, keepdims: bool, flatten: bool, dtype: Any) -> Any:
        dtype = paddle.int64 if dtype == NO_DTYPE else dtype
        axis = axis.item() if isinstance(axis, paddle.Tensor) else axis
        return find(x, None if flatten else int(axis), keepdims, dtype)

    return position


def _sum(x: Any, axis: Any, dtype: Any, keepdim: bool) -> Any:
    return paddle.sum(x, axis, None if dtype == NO_DTYPE else dtype, keepdim)


def _rnn(x: Any, state: Any, weights: Any, lengths: Any, _: Any, *options: Any) -> Any:
    """`rnn`, in test mode only if no gradient is needed: the kernel then keeps no residuals."""
    rate, *sizes, is_test = options
    is_taped = paddle.is_grad_enabled()
    scratch = paddle.zeros([0], "uint8")
    rate = 0.0 if is_test else rate
    return _rnn_kernel(x, state, weights, lengths, scratch, rate, *sizes, is_test and not is_taped)


ADAPTERS: dict[str, Callable[..., Any]] = {
    "argmax": _position_of(paddle.argmax),
    "argmin": _position_of(paddle.argmin),
    "sum": _sum,
    "rnn": _rnn,
}


def check_apart(name: str, written: Any, others: list[Any]) -> None:
    """A program's other inputs would not see the write."""
    for other in others:
        if other is written:
            raise ValueError(f"the model writes to `{name}`, so no other input may be that tensor")
