"""The tensors of model files: their bytes, without copies."""

import ctypes
from collections.abc import Sequence
from typing import Any

import paddle
from paddle.base import core, framework

from oarlock.graph import DType
from oarlock.host import eager

NO_DTYPE: Any = core.DataType.UNDEFINED
"""What an op is given for a dtype that it is to work out itself."""


def dense_on_cpu(tensor: Any) -> Any:
    """The tensor itself if `bytes_of` can show it, or else a copy."""
    tensor = tensor if tensor.place.is_cpu_place() else tensor.cpu()
    return tensor if tensor.is_contiguous() else tensor.detach().clone()


def bytes_of(tensor: Any) -> memoryview:
    """The memory of a dense tensor on the CPU. The view keeps the tensor alive."""
    count = int(tensor.size) * tensor.element_size()
    if count == 0:
        return memoryview(bytearray())
    memory: Any = (ctypes.c_char * count).from_address(tensor.data_ptr())
    memory.owner = tensor
    return memoryview(memory).cast("B")


def allocated(shape: Sequence[int], dtype: DType) -> Any:
    return core.eager.ops.empty(list(shape), eager.PADDLE_DTYPES[dtype], core.CPUPlace())


def as_parameter(tensor: Any, name: str, trainable: bool) -> Any:
    """A parameter on the current device. On the CPU it takes over the tensor's memory."""
    if paddle.get_device() != "cpu":
        tensor = tensor.to(paddle.get_device())
    parameter = framework.EagerParamBase(tensor.shape, tensor.dtype, name=name, trainable=trainable)
    parameter.get_tensor()._share_data_with(tensor.get_tensor())
    return parameter
