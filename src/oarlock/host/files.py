"""What model files need of Paddle's core: its messages and programs, and the bytes of tensors."""

import ctypes
from collections.abc import Mapping, Sequence
from typing import Any

import paddle
from google.protobuf.message import DecodeError
from paddle.base import core, framework
from paddle.base.proto import framework_pb2

from oarlock.graph import DType
from oarlock.host import eager

LegacyProgram: Any = framework_pb2.ProgramDesc
TensorHeader: Any = framework_pb2.VarType.TensorDesc
NO_DTYPE: Any = core.DataType.UNDEFINED
"""What an op is given for a dtype that it is to work out itself."""


def parsed(message_type: Any, data: bytes) -> Any:
    """One of those Protocol Buffers messages, or None if the data is damaged."""
    try:
        return message_type.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        return None


def serialized_properties(values: Mapping[str, Any]) -> bytes:
    """The contents of a `.meta` file."""
    meta = core.Property()
    for name, value in values.items():
        is_list = isinstance(value, list)
        first = (value or [0])[0] if is_list else value
        kind = "string" if isinstance(first, str) else type(first + 0).__name__  # A bool is an int.
        getattr(meta, f"set_{kind}{'s' * is_list}")(name, value)
    return meta.serialize_to_string()


def paddle_program(path: str) -> Any:
    """A `paddle.static.Program` from a `.json` file."""
    program = paddle.static.Program()
    core.deserialize_pir_program(path, program)
    return program


def try_paddle_program(path: str) -> None:
    """Reads a program, prints it and frees it. Paddle may abort in each step on a bad one."""
    str(paddle_program(path))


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
