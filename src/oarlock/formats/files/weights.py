"""Paddle's `.pdiparams` files: tensors one after another, with no names."""

import hashlib
import math
import os
import struct
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

from oarlock.formats.errors import Malformed
from oarlock.graph import MOST_AXES, DType
from oarlock.host import files as host
from oarlock.host.files import TensorHeader, parsed

DTYPE_CODES = {
    DType.BOOL: 0,
    DType.INT16: 1,
    DType.INT32: 2,
    DType.INT64: 3,
    DType.FLOAT16: 4,
    DType.FLOAT32: 5,
    DType.FLOAT64: 6,
    DType.UINT8: 20,
    DType.INT8: 21,
    DType.BFLOAT16: 22,
    DType.COMPLEX64: 23,
    DType.COMPLEX128: 24,
}
_DTYPES = {code: dtype for dtype, code in DTYPE_CODES.items()}
_LONGEST_DESCRIPTION = 256
_MOST_LOD_LEVELS = 8
_CHUNK = 2**22  # Small enough to be hashed while it is in the cache.


def encoded(tensors: Iterable[tuple[DType, Any]]) -> Iterator[bytes | memoryview]:
    """The contents of a file, in pieces that are not copies."""
    for dtype, tensor in tensors:
        header = TensorHeader(data_type=DTYPE_CODES[dtype], dims=list(tensor.shape))
        description = header.SerializeToString()
        yield struct.pack("<IQIi", 0, 0, 0, len(description)) + description
        memory = host.bytes_of(host.dense_on_cpu(tensor))
        for start in range(0, len(memory), _CHUNK):
            yield memory[start : start + _CHUNK]


@dataclass(frozen=True)
class Entry:
    dtype: DType
    shape: tuple[int, ...]
    start: int
    end: int


class WeightsFile:
    """An open weights file. Opening checks that its tensors fill it exactly, and allocates none."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self.length = os.fstat(file.fileno()).st_size
        self.entries: list[Entry] = []
        while file.tell() < self.length:
            self.entries.append(self._entry())

    def _skip(self, count: int) -> None:
        if not 0 <= count <= self.length - self._file.tell():
            raise Malformed(f"it is cut short or damaged in tensor {len(self.entries) + 1}")
        self._file.seek(count, os.SEEK_CUR)

    def _take(self, count: int) -> bytes:
        self._skip(count)
        self._file.seek(-count, os.SEEK_CUR)
        return self._file.read(count)

    def _entry(self) -> Entry:
        damaged = Malformed(f"tensor {len(self.entries) + 1} has no valid header")
        version, levels = struct.unpack("<IQ", self._take(12))
        if version != 0 or levels > _MOST_LOD_LEVELS:
            raise damaged
        for _ in range(levels):
            self._skip(*struct.unpack("<Q", self._take(8)))
        version, length = struct.unpack("<Ii", self._take(8))
        if version != 0 or length > _LONGEST_DESCRIPTION:
            raise damaged
        header = parsed(TensorHeader, self._take(length))
        if header is None or not header.HasField("data_type"):
            raise damaged
        dtype, shape = _DTYPES.get(header.data_type), tuple(header.dims)
        if dtype is None or len(shape) > MOST_AXES or min(shape, default=0) < 0:
            raise damaged
        start = self._file.tell()
        self._skip(math.prod(shape) * dtype.itemsize)
        if math.prod(filter(None, shape)) * dtype.itemsize >= 2**63:  # Beside a size of 0.
            raise damaged
        return Entry(dtype, shape, start, self._file.tell())

    def read(self) -> tuple[list[Any], str]:
        """The tensors, and the SHA-256 of the bytes that they came from."""
        file, digest, tensors = self._file, hashlib.sha256(), []
        file.seek(0)
        for entry in self.entries:
            digest.update(file.read(entry.start - file.tell()))
            tensors.append(host.allocated(entry.shape, entry.dtype))
            memory = host.bytes_of(tensors[-1])
            for start in range(0, len(memory), _CHUNK):
                piece = memory[start : start + _CHUNK]
                if file.readinto(piece) != len(piece):  # type: ignore[attr-defined]
                    raise Malformed("it was cut short while it was read")
                digest.update(piece)
        return tensors, digest.hexdigest()
