"""The C interface of a program, as positions of words. `oarlock.h` says what each means."""

import enum

from oarlock.graph import DType
from oarlock.llvm.builder import WORD, Index, Int

ENTRY = "oarlock_run"

PLATFORM, CONSTANTS, WORKSPACE, NEXT_POLL, CONTEXT_WORDS = range(5)
"""The words of a context."""

BUFFER, DATA, KIND, STRIDES, HANDLE, SHAPE = range(6)
"""The words of a tensor. The first two are a cell, and `KIND` is the rank and the dtype."""

MOST_RANK = 9
TENSOR_WORDS = SHAPE + MOST_RANK

ONE_LANE = 1 << 48
"""In a kind, what tells a tensor from a plain number."""


class Status(enum.IntEnum):
    """What a routine returns. Positive numbers stand for the failures of a graph."""

    DONE = 0
    NO_MEMORY = -1
    ABORTED = -2  # By the client, which knows why.
    REFUSED = -3  # The inputs do not fit the signature.


class Service(enum.IntEnum):
    """A word of the platform table. All but the first are functions."""

    THREADS, START_THREAD, NEW_LOCK, FREE_LOCK, ACQUIRE, RELEASE, YIELD = range(7)
    CLOCK, IS_INTERRUPTED, BEFORE_LONG_WORK, HOST_CALL = range(7, 11)


def kind_of(dtype: DType, rank: int = 0, is_number: bool = False) -> int:
    """The rank and the dtype, as one word of a DLTensor."""
    codes = {"uint": 1, "bfloat": 4, "int": 0, "float": 2, "complex": 5, "bool": 6}
    code = codes[dtype.value.rstrip("0123456789")]
    return rank | code << 32 | 8 * dtype.itemsize << 40 | (0 if is_number else ONE_LANE)


def tensor_at(tensors: Int, position: Index) -> Int:
    return tensors + position * (TENSOR_WORDS * WORD)
