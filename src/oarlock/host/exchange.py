"""How native code reads a Paddle tensor, and makes one on memory of its own.

Reading goes straight to the fields of the `phi::DenseTensor`. Making goes through Paddle's DLPack C
exchange API, whose importer files deleters under the data's address, so that a later
`paddle.from_dlpack` of such a tensor deadlocks. We therefore give the deleter straight to the
tensor's `phi::Allocation`.
"""

import ctypes
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import paddle

from oarlock.graph import DType

_WORD = 8
_IMPORT_ENTRY = 4  # A word of `DLPackExchangeAPI`.

IMPLEMENTATION = object.__basicsize__
"""Where the Python object keeps the address of its `phi::TensorBase`."""

SHAPE, DTYPE, OFFSET, STRIDES, HOLDER, VERSION = (word * _WORD for word in (3, 13, 17, 18, 28, 31))
"""Fields of `phi::DenseTensor`. The last two are addresses: of its `phi::Allocation`, and of the
32 bits that count its writes in place."""

RANK = 9 * _WORD
"""Where a shape, or strides, keep their length in 32 bits."""

ALLOCATION_DATA, ALLOCATION_DELETER = _WORD, 3 * _WORD
ALLOCATION_DEVICE, CPU = 5 * _WORD + 1, 1
"""Fields of `phi::Allocation`, as in `paddle/phi/core/allocator.h`. The device's kind is a byte."""


class Exchange(NamedTuple):
    """Addresses within this process."""

    tensor_type: int
    dense_vtable: int
    import_tensor: int  # int (DLManagedTensorVersioned *, PyObject **)


def _word(address: int) -> int:
    return ctypes.c_uint64.from_address(address).value


def dtype_code(dtype: DType) -> int:
    """As a tensor has it at `DTYPE`, in 32 bits."""
    return int(getattr(paddle.base.core.DataType, dtype.name))


def _is_laid_out_as_expected(probe: Any) -> bool:
    """The probe is the second and third column of a float32[5, 3]."""
    dense = _word(id(probe) + IMPLEMENTATION)
    words = {SHAPE: 5, SHAPE + _WORD: 2, STRIDES: 3, STRIDES + _WORD: 1, OFFSET: 4}
    words |= {SHAPE + RANK: 2, STRIDES + RANK: 2, DTYPE: dtype_code(DType.FLOAT32)}
    if any(_word(dense + field) % 2**32 != word for field, word in words.items()):
        return False
    holder, version = _word(dense + HOLDER), _word(dense + VERSION)
    probe._bump_inplace_version()
    return (
        min(holder, version) >= 2**16
        and _word(holder + ALLOCATION_DATA) + 4 == probe.data_ptr()
        and _word(holder + ALLOCATION_DEVICE) % 256 == CPU
        and _word(version) % 2**32 == probe.inplace_version
    )


@cache
def exchange() -> Exchange:
    """Raises RuntimeError if this build of Paddle lays its tensors out in another way."""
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
        _word(_word(id(probe) + IMPLEMENTATION)),
        _word(core.dlpack_exchange_api_ptr() + _WORD * _IMPORT_ENTRY),
    )
