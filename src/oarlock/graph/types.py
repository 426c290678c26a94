"""The types of values in a graph."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from oarlock.graph.sizes import Shape, Size, product

MOST_AXES = 9
"""The highest rank of a Paddle tensor."""


class DType(enum.StrEnum):
    """Element types, under the names that Paddle and NumPy give them."""

    BOOL = "bool"
    UINT8 = "uint8"
    INT8 = "int8"
    INT16 = "int16"
    INT32 = "int32"
    INT64 = "int64"
    FLOAT16 = "float16"
    BFLOAT16 = "bfloat16"
    FLOAT32 = "float32"
    FLOAT64 = "float64"
    COMPLEX64 = "complex64"
    COMPLEX128 = "complex128"

    @cached_property
    def is_float(self) -> bool:
        return "float" in self.value

    @cached_property
    def is_integer(self) -> bool:
        return "int" in self.value

    @cached_property
    def is_complex(self) -> bool:
        return "complex" in self.value

    @cached_property
    def itemsize(self) -> int:
        return int("".join(filter(str.isdigit, self.value)) or 8) // 8

    @cached_property
    def widened(self) -> DType:
        """For a number of under 32 bits, the type that holds it in 32. Otherwise itself."""
        if self.itemsize >= 4 or self is DType.BOOL:
            return self
        return DType.FLOAT32 if self.is_float else DType.INT32

    def __repr__(self) -> str:
        return self.value


@dataclass(frozen=True)
class TensorType:
    dtype: DType
    shape: Shape

    @property
    def size(self) -> Size:
        return product(self.shape)

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


@dataclass(frozen=True)
class ListType:
    """Any number of tensors of one dtype and rank. `None` is a size that differs among them."""

    dtype: DType
    shape: tuple[Size | None, ...]

    def __repr__(self) -> str:
        return f"list of {self.dtype}{list(self.shape)}"


Type: TypeAlias = TensorType | ListType
