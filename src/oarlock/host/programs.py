"""The parts of a model's files that only Paddle's core can read or write."""

from collections.abc import Mapping
from typing import Any

import paddle
from google.protobuf.message import DecodeError
from paddle.base import core
from paddle.base.proto import framework_pb2

LegacyProgram: Any = framework_pb2.ProgramDesc
TensorHeader: Any = framework_pb2.VarType.TensorDesc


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
