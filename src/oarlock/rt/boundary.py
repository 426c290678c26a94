"""Support routines where native code meets Python: arguments, results, the GIL and signals."""

from collections.abc import Sequence

from oarlock.codegen.llvm.builder import WORD, Function, Index, Int
from oarlock.graph import DType, Shape
from oarlock.host import abi
from oarlock.host.abi import TYPE
from oarlock.rt.buffers import HEADER, TOO_LARGE, Status

ANY = -(2**63)
"""In a pattern, a size or a stride that the caller checks itself."""

THREAD, DEADLINE = range(2)
"""The words of a call's state: Python's thread while the GIL is released, and the next poll."""

_NUMBERS = {DType.BOOL: -1, DType.INT64: -2, DType.FLOAT64: -3}
_DLPACK_CPU = 1
_COARSE_CLOCK = 6  # Monotonic and cheap, on Linux and macOS alike.
_POLL_MILLISECONDS = 50


def dlpack_kind(dtype: DType, rank: int) -> int:
    """The rank and the dtype, as one word of a DLTensor."""
    codes = {"uint": 1, "bfloat": 4, "int": 0, "float": 2, "complex": 5, "bool": 6}
    code = codes[dtype.value.rstrip("0123456789")]
    return rank | code << 32 | 8 * dtype.itemsize << 40 | 1 << 48


def number_pattern(dtype: DType) -> list[int]:
    """The pattern of a number. Its record is the address of the number, and the number."""
    return [_NUMBERS[dtype], 1, 0]


def tensor_pattern(dtype: DType, shape: Shape, strides: Shape | None) -> list[int]:
    """The pattern of a tensor. Its record is the data's address, the sizes and any strides."""
    words = [size if isinstance(size, int) else ANY for size in (*shape, *(strides or ()))]
    kind = len(shape) | abi.dtype_code(dtype) << 32
    return [kind, len(words), int(strides is None), *words]


def record_words(pattern: Sequence[int]) -> int:
    return 1 + pattern[1]


def read_all(f: Function, objects: Int, count: Int, patterns: Int, records: Int) -> None:
    """Fills a record for each object. Returns 1 if an object does not match its pattern."""

    def read(position: Index, places: list[Int]) -> list[Int]:
        pattern, record = places
        is_number = pattern[0] < 0
        arguments = (objects[position], pattern, record)
        with f.when(is_number):
            f.ret_if(f.call("oarlock.read_number", *arguments).differs(0), 1)
        with f.when(~is_number):
            f.ret_if(f.call("oarlock.read_tensor", *arguments).differs(0), 1)
        listed = is_number.select(0, pattern[1])
        return [pattern + (listed + 3) * WORD, record + (pattern[1] + 1) * WORD]

    f.for_carried(0, count, 1, [patterns, records], read)


def read_number(f: Function, number: Int, pattern: Int, record: Int) -> None:
    record[0] = record + WORD
    with f.when(pattern[0].equals(_NUMBERS[DType.BOOL])):
        f.ret_if(number[TYPE].differs(f.address_of("PyBool_Type")), 1)
        record[1] = f.call_int("PyObject_IsTrue", number)
    with f.when(pattern[0].equals(_NUMBERS[DType.INT64])):
        f.ret_if(number[TYPE].differs(f.address_of("PyLong_Type")), 1)
        overflow = f.alloca(1)
        record[1] = f.call("PyLong_AsLongLongAndOverflow", number, overflow)
        f.ret_if(overflow.read(32).differs(0), 1)
    with f.when(pattern[0].equals(_NUMBERS[DType.FLOAT64])):
        f.ret_if(number[TYPE].differs(f.address_of("PyFloat_Type")), 1)
        real = f.invoke("double", "PyFloat_AsDouble", [number])
        f.do(f"store double {real}, ptr {(record + WORD).pointer()}")


def read_tensor(f: Function, tensor: Int, pattern: Int, record: Int) -> None:
    tensor_type = f.address_of("tensor_type")
    with f.when(tensor[TYPE].differs(tensor_type)):
        f.ret_if(f.call_int("PyType_IsSubtype", tensor[TYPE], tensor_type).equals(0), 1)
    dense = (tensor + abi.IMPLEMENTATION)[0]
    f.ret_if(dense.equals(0), 1)
    f.ret_if(dense[0].differs(f.address_of("dense_vtable")), 1)
    shape, strides, holder = (
        dense + abi.SHAPE,
        dense + abi.STRIDES,
        dense + abi.HOLDER,
    )
    rank, allocation = (shape + abi.RANK).read(32), holder[0]
    f.ret_if(((dense + abi.DTYPE).read(32) * 2**32 + rank).differs(pattern[0]), 1)
    f.ret_if(allocation.equals(0), 1)
    f.ret_if((allocation + abi.ALLOCATION_DEVICE).read(8).differs(abi.CPU), 1)
    data = (allocation + abi.ALLOCATION_DATA)[0]
    record[0] = data + (dense + abi.OFFSET)[0]

    def compare(position: Index) -> None:
        word = (rank > position).select(shape, strides - rank * WORD)[position]
        expected = pattern[position + 3]
        f.ret_if(expected.differs(ANY) & expected.differs(word), 1)
        record[position + 1] = word

    def density(count: Index, state: list[Int]) -> list[Int]:
        axis, (step, gaps) = rank - 1 - count, state
        has_gap = shape[axis].differs(1) & strides[axis].differs(step)
        return [step * shape[axis], has_gap.select(1, gaps)]

    f.for_range(0, pattern[1], 1, compare)
    size, gaps = f.for_carried(0, rank, 1, [f.integer(1), f.integer(0)], density)
    f.ret_if(size.differs(0) & (data.equals(0) | (gaps & pattern[2]).differs(0)), 1)


def wrap(f: Function, cell: Int, kind: Int, shape: Int, size: Int, place: Int) -> None:
    """Writes a new tensor to `place`, which shares the cell's buffer of `size` bytes."""
    f.ret_if(f.call("oarlock.make_unique", cell, size, TOO_LARGE).differs(0), Status.NO_MEMORY)
    rank, dense = kind & 0xFF, f.alloca(256)

    def stride(count: Index, step: list[Int]) -> list[Int]:
        axis = rank - 1 - count
        dense[axis] = step[0]
        return [step[0] * shape[axis]]

    f.for_carried(0, rank, 1, [f.integer(1)], stride)
    strides = size.equals(0).select(shape, dense)  # What Paddle calls contiguous when empty.
    # A DLManagedTensorVersioned of version 1.0 with no deleter.
    managed = f.array([1, 0, 0, 0, cell[1], _DLPACK_CPU, kind, shape, strides, 0])
    f.ret_if(f.call_int("import_tensor", managed, place).differs(0), Status.RAISED)
    allocation = ((place[0] + abi.IMPLEMENTATION)[0] + abi.HOLDER)[0]
    deleter = allocation + abi.ALLOCATION_DELETER
    with f.when(deleter[0].differs(0)):  # Paddle's own, which takes the address off its file.
        f.do(f"call void {deleter[0].pointer()}(i64 {allocation.name})")
    f.call("oarlock.retain", cell[0])
    deleter[0] = f.address_of("oarlock.delete_allocation")


def delete_allocation(f: Function, allocation: Int) -> None:
    f.call("oarlock.release", (allocation + abi.ALLOCATION_DATA)[0] - HEADER)


def drop_gil(f: Function, call: Int) -> None:
    with f.when(call[THREAD].equals(0)):
        call[THREAD] = f.call("PyEval_SaveThread")


def take_gil(f: Function, call: Int) -> None:
    with f.when(call[THREAD].differs(0)):
        f.call("PyEval_RestoreThread", call[THREAD])
        call[THREAD] = 0


def poll(f: Function, call: Int) -> None:
    """Lets Python handle signals now and then, and leaves the GIL released."""
    time, deadline = f.alloca(2), call[DEADLINE]
    f.call_int("clock_gettime", _COARSE_CLOCK, time)
    now = time[0] * 1000 + time[1] // 1_000_000
    with f.when(now >= deadline):
        call[DEADLINE] = now + _POLL_MILLISECONDS
        with f.when(deadline.differs(0)):
            f.call("oarlock.take_gil", call)
            f.ret_if(f.call_int("PyErr_CheckSignals").differs(0), Status.RAISED)
    f.call("oarlock.drop_gil", call)


ROUTINES = (read_all, read_number, read_tensor, wrap, delete_allocation, drop_gil, take_gil, poll)
