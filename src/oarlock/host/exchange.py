"""How native code reads a Paddle tensor, and makes one on memory of its own.

Reading goes straight to the fields of the `phi::DenseTensor`. Making goes through Paddle's DLPack C
exchange API, whose importer files deleters under the data's address, so that a later
`paddle.from_dlpack` of such a tensor deadlocks. We therefore give the deleter straight to the
tensor's `phi::Allocation`.
"""

from functools import cache
from typing import Any, NamedTuple

import numpy as np
import paddle

from oarlock.graph import DType
from oarlock.host.memory import WORD, word_at

_IMPORT_ENTRY = 4  # A word of `DLPackExchangeAPI`.

IMPLEMENTATION = object.__basicsize__
"""Where the Python object keeps the address of its `phi::TensorBase`."""

SHAPE, DTYPE, OFFSET, STRIDES, HOLDER, VERSION = (word * WORD for word in (3, 13, 17, 18, 28, 31))
"""Fields of `phi::DenseTensor`. The last two are addresses: of its `phi::Allocation`, and of the
32 bits that count its writes in place."""

RANK = 9 * WORD
"""Where a shape, or strides, keep their length in 32 bits."""

ALLOCATION_DATA, ALLOCATION_DELETER = WORD, 3 * WORD
ALLOCATION_DEVICE, CPU = 5 * WORD + 1, 1
"""Fields of `phi::Allocation`, as in `paddle/phi/core/allocator.h`. The device's kind is a byte."""


class Exchange(NamedTuple):
    """The addresses in this process that native code needs to read and make tensors."""

    tensor_type: int
    dense_vtable: int
    import_tensor: int  # int (DLManagedTensorVersioned *, PyObject **)


def dtype_code(dtype: DType) -> int:
    """The 32-bit code of a dtype, as a tensor has it at `DTYPE`."""
    return int(getattr(paddle.base.core.DataType, dtype.name))


def _is_laid_out_as_expected(probe: Any) -> bool:
    """Whether the offsets fit `probe`, the second and third column of a float32[5, 3]."""
    dense = word_at(id(probe) + IMPLEMENTATION).value
    words = {SHAPE: 5, SHAPE + WORD: 2, STRIDES: 3, STRIDES + WORD: 1, OFFSET: 4}
    words |= {SHAPE + RANK: 2, STRIDES + RANK: 2, DTYPE: dtype_code(DType.FLOAT32)}
    if any(word_at(dense + field).value % 2**32 != word for field, word in words.items()):
        return False
    holder, version = word_at(dense + HOLDER).value, word_at(dense + VERSION).value
    probe._bump_inplace_version()
    return (
        min(holder, version) >= 2**16
        and word_at(holder + ALLOCATION_DATA).value + 4 == probe.data_ptr()
        and word_at(holder + ALLOCATION_DEVICE).value % 256 == CPU
        and word_at(version).value % 2**32 == probe.inplace_version
    )


@cache
def exchange() -> Exchange:
    """The addresses. Raises RuntimeError if this build of Paddle lays tensors out otherwise."""
    core = paddle.base.core
    whole = core.eager.Tensor(np.zeros((5, 3), "float32"), core.CPUPlace())
    probe = core.eager.ops.as_strided(whole, [5, 2], [3, 1], 4)
    if not _is_laid_out_as_expected(probe):
        raise RuntimeError(
            f"the native back end does not know the tensors of Paddle {paddle.__version__};"
            ' use backend="paddle"'
        )
    return Exchange(
        id(core.eager.Tensor),
        word_at(word_at(id(probe) + IMPLEMENTATION).value).value,
        word_at(core.dlpack_exchange_api_ptr() + WORD * _IMPORT_ENTRY).value,
    )
