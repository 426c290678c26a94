"""What running a kernel needs from eager Paddle: dtypes, memory, grad mode and the generator."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import paddle
from paddle.base import core

from oarlock.graph import DType, GraphFailure

Tensor: Any = core.eager.Tensor
CPU_GENERATOR: Any = core.default_cpu_generator()
is_grad_enabled, set_grad_enabled = core._has_grad, core._set_has_grad

PADDLE_DTYPES: dict[DType, Any] = {dtype: getattr(paddle, dtype.value) for dtype in DType}
_DTYPES = {paddle_dtype: dtype for dtype, paddle_dtype in PADDLE_DTYPES.items()}
_LEGACY_NAMES = {"FP16": "FLOAT16", "BF16": "BFLOAT16", "FP32": "FLOAT32", "FP64": "FLOAT64"}


def dtype_of(dtype: Any) -> DType | None:
    """Our name for a dtype as a kernel accepts it, or None if graphs have no such dtype."""
    if isinstance(dtype, core.DataType):
        return _DTYPES.get(dtype)
    if isinstance(dtype, core.VarDesc.VarType):
        return DType.__members__.get(_LEGACY_NAMES.get(dtype.name, dtype.name))
    return DType.__members__.get(dtype.upper()) if isinstance(dtype, str) else None


def device_of(tensor: Any) -> str:
    """A tensor's device: `"cpu"`, `"gpu:0"` and so on."""
    return tensor._place_str[len("Place(") : -1]


@cache
def place_of(device: str) -> Any:
    return paddle.base.framework._get_paddle_place(device)


def is_plain(tensor: Any) -> bool:
    """Whether this is a dense tensor on one device that has its elements."""
    if not isinstance(tensor, Tensor) or not tensor.is_dense():
        return False
    try:
        return tensor._is_initialized() or (0 in tensor.shape and bool(tensor._place_str))
    except RuntimeError:  # An empty tensor has a place, unless it was never given memory.
        return False


def memory_of(tensor: Any) -> int:
    """An address that all views of one allocation share."""
    return tensor.data_ptr() - tensor._offset() if tensor._is_initialized() else 0


def from_array(array: Any, device: str = "cpu") -> Any:
    """A new tensor with a copy of the array."""
    return Tensor(np.array(array, order="C"), place_of(device), False, False)


def filled(shape: Sequence[int], value: float, dtype: DType, device: str = "cpu") -> Any:
    return core.eager.ops.full(list(shape), value, PADDLE_DTYPES[dtype], place_of(device))


def with_strides(tensor: Any, strides: Sequence[int]) -> Any:
    """A copy of a tensor that is laid out with the given strides."""
    reach = [(size - 1) * stride for size, stride in zip(tensor.shape, strides, strict=True)]
    memory = core.eager.ops.full([sum(map(abs, reach)) + 1], 0, tensor.dtype, tensor.place)
    first = -sum(step for step in reach if step < 0) * tensor.element_size()
    view = core.eager.ops.as_strided(memory, tensor.shape, list(strides), first)
    view._setitem_dygraph((...,), tensor)
    return view


@contextmanager
def grad_mode(enabled: bool) -> Iterator[None]:
    before = is_grad_enabled()
    try:
        set_grad_enabled(enabled)
        yield
    finally:
        set_grad_enabled(before)


def generator_restorer() -> Callable[[], None]:
    """A function that puts the random generators back in their present states."""
    device, on_cpu = paddle.get_device(), CPU_GENERATOR.get_state()
    on_device = None if device == "cpu" else paddle.get_rng_state(device)

    def restore() -> None:
        CPU_GENERATOR.set_state(on_cpu)
        if on_device is not None:
            paddle.set_rng_state(on_device, device)

    return restore


@contextmanager
def generators_restored() -> Iterator[None]:
    """Restores the random generators afterwards, so the numbers drawn inside come again."""
    restore = generator_restorer()
    try:
        yield
    finally:
        restore()


def rewinding_on_failure(run: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a graph so that a failure undoes its draws, which the eager run then makes."""

    def run_or_rewind(*inputs: Any) -> Any:
        restore = generator_restorer()
        try:
            return run(*inputs)
        except GraphFailure:
            restore()
            raise

    return run_or_rewind


def dropout_mask(count: int, rate: float) -> Any:
    """The flags of the elements that Paddle's dropout keeps, as an array."""
    ones = filled([count], 1, DType.FLOAT32)
    kept = core.eager.ops.dropout(ones, None, rate, False, "downgrade_in_infer", 0, False)
    return np.asarray(kept.numpy(), bool)
