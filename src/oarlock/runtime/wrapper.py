"""The CPython wrapper of every program: it unwraps Paddle's tensors, runs, and wraps the results.

It is a CPython function whose `self` is a tuple: the program's state as a bytearray, a callable
that raises the exception for a status, and then one for each host call. It returns a tuple of
tensors, or None if the program refuses the arguments.
"""

from oarlock.graph import DType
from oarlock.host import abi
from oarlock.host.abi import TUPLE_ITEMS, TYPE
from oarlock.llvm.builder import WORD, Function, Index, Int
from oarlock.rt import interface
from oarlock.rt.buffers import HEADER, TOO_LARGE
from oarlock.rt.interface import BUFFER, DATA, HANDLE, KIND, SHAPE, STRIDES, Status, tensor_at
from oarlock.runtime.platform import THREAD, take_gil

RUN, INPUT_COUNT, OUTPUT_COUNT, STATE_WORDS = (interface.CONTEXT_WORDS + i for i in range(4))
"""A program's state is a context, which has the idle workspace, and then these words."""

_BOUND = THREAD + 1  # A further word of a call's context: the items of `self`.
_STATE, _RAISER, _HOST_FUNCTIONS = range(3)
_DLPACK_CPU = 1


def call_program(f: Function, bound: Int, arguments: Int, count: Int) -> None:
    items = bound + TUPLE_ITEMS
    state = items[_STATE][abi.BYTEARRAY_BYTES]
    with f.when(count.equals(state[INPUT_COUNT])):
        inputs = f.alloca((count + state[OUTPUT_COUNT]) * interface.TENSOR_WORDS)
        outputs, results = tensor_at(inputs, count), f.alloca(1)
        f.call("oarlock_unwrap_all", arguments, count, inputs)
        # The GIL guards the idle workspace. A call that finds it taken makes another.
        shared = (interface.PLATFORM, interface.CONSTANTS, interface.WORKSPACE)
        context = f.array([*(state[word] for word in shared), 0, 0, items])
        state[interface.WORKSPACE] = 0
        status = state[RUN].call(context, inputs, outputs)
        take_gil(f, context)
        with f.when(state[interface.WORKSPACE].differs(0)):
            f.call("oarlock_close", state)
        state[interface.WORKSPACE] = context[interface.WORKSPACE]
        wrapping = (outputs, state[OUTPUT_COUNT], results)
        status = f.replace_if(
            status.equals(Status.DONE), status, lambda: f.call("oarlock_wrap_all", *wrapping)
        )
        f.ret_if(status.equals(Status.DONE), results[0])
        f.ret_if(status.equals(Status.ABORTED), 0)
        with f.when(status.differs(Status.REFUSED)):
            f.ret_if((number := f.call("PyLong_FromLongLong", status)).equals(0), 0)
            outcome = f.call("PyObject_CallOneArg", items[_RAISER], number)
            f.call("Py_DecRef", number)
            f.ret(outcome)
    f.call("Py_IncRef", none := f.address_of("_Py_NoneStruct"))
    f.ret(none)


def call_python(
    f: Function, context: Int, site: Int, arguments: Int, count: Int, results: Int, wanted: Int
) -> None:
    """Makes a host call. Its function returns a tuple of as many tensors as are wanted."""
    take_gil(f, context)
    status = f.call("oarlock_wrap_all", arguments, count, passed := f.alloca(1))
    f.ret_if(status.differs(Status.DONE), status)
    returned = f.call("PyObject_Call", context[_BOUND][site + _HOST_FUNCTIONS], passed[0], 0)
    f.call("Py_DecRef", passed[0])
    f.ret_if(returned.equals(0), Status.ABORTED)
    f.call("oarlock_unwrap_all", returned + TUPLE_ITEMS, wanted, results)

    def adopt(position: Index) -> None:
        tensor, drop = tensor_at(results, position), f.address_of("oarlock_drop_object")
        with f.when(f.call("oarlock_adopt", tensor, tensor[HANDLE], tensor[DATA], drop).differs(0)):
            _clear_all(f, results, position)
            f.call("Py_DecRef", returned)
            f.ret(Status.NO_MEMORY)
        f.call("Py_IncRef", tensor[HANDLE])

    f.for_range(0, wanted, 1, adopt)
    f.call("Py_DecRef", returned)


def drop_object(f: Function, owner: Int) -> None:
    lock = f.call_int("PyGILState_Ensure")
    f.call("Py_DecRef", owner)
    f.call("PyGILState_Release", lock)


def unwrap_all(f: Function, objects: Int, count: Int, tensors: Int) -> None:
    """Describes each object. One that is no dense CPU tensor and no number gets no dtype."""

    def unwrap(position: Index) -> None:
        item, tensor = objects[position], tensor_at(tensors, position)
        tensor[KIND], tensor[HANDLE] = 0, item
        tensor_type, done = f.address_of("tensor_type"), f.label()
        with f.when(item[TYPE].differs(tensor_type)):
            is_tensor = f.call_int("PyType_IsSubtype", item[TYPE], tensor_type).differs(0)
            with f.when(~is_tensor):
                _read_number(f, item, tensor)
            f.jump_if(~is_tensor, done)
        _read_tensor(f, item, tensor, done)
        f.jump(done)
        f.begin(done)

    f.for_range(0, count, 1, unwrap)


def _read_number(f: Function, number: Int, tensor: Int) -> None:
    tensor[DATA], tensor[STRIDES] = tensor + SHAPE * WORD, 0
    with f.when(number[TYPE].equals(f.address_of("PyBool_Type"))):
        tensor[SHAPE] = f.call_int("PyObject_IsTrue", number)
        tensor[KIND] = interface.kind_of(DType.BOOL, is_number=True)
    with f.when(number[TYPE].equals(f.address_of("PyLong_Type"))):
        tensor[SHAPE] = f.call("PyLong_AsLongLongAndOverflow", number, overflow := f.alloca(1))
        with f.when(overflow.read(32).equals(0)):
            tensor[KIND] = interface.kind_of(DType.INT64, is_number=True)
    with f.when(number[TYPE].equals(f.address_of("PyFloat_Type"))):
        tensor[SHAPE] = f.call_double("PyFloat_AsDouble", number)
        tensor[KIND] = interface.kind_of(DType.FLOAT64, is_number=True)


def _read_tensor(f: Function, item: Int, tensor: Int, unfit: str) -> None:
    kinds = {abi.dtype_code(dtype): interface.kind_of(dtype) for dtype in DType}
    by_code = f.module.table(*(kinds.get(code, 0) for code in range(max(kinds) + 1)))
    dense = (item + abi.IMPLEMENTATION)[0]
    f.jump_if(dense.equals(0), unfit)
    f.jump_if(dense[0].differs(f.address_of("dense_vtable")), unfit)
    shape, allocation = dense + abi.SHAPE, (dense + abi.HOLDER)[0]
    rank, code = (shape + abi.RANK).read(32), (dense + abi.DTYPE).read(32)
    f.jump_if(allocation.equals(0) | (rank > interface.MOST_RANK) | (code > max(kinds)), unfit)
    f.jump_if((allocation + abi.ALLOCATION_DEVICE).read(8).differs(abi.CPU), unfit)
    data = (allocation + abi.ALLOCATION_DATA)[0]
    tensor[DATA] = data.equals(0).select(0, data + (dense + abi.OFFSET)[0])
    tensor[KIND], tensor[STRIDES] = f.address_of(by_code)[code] + rank, dense + abi.STRIDES

    def copy(axis: Index) -> None:
        tensor[axis + SHAPE] = shape[axis]

    f.for_range(0, rank, 1, copy)


def wrap_all(f: Function, tensors: Int, count: Int, place: Int) -> None:
    """Writes a new tuple of the tensors' objects to `place`. It clears them even if it fails."""
    place[0] = made = f.call("PyTuple_New", count)

    def leave_if_failed(status: Int) -> None:
        with f.when(status.differs(Status.DONE)):
            f.call("Py_DecRef", made)
            _clear_all(f, tensors, count)
            f.ret(status)

    def wrap_one(position: Index) -> None:
        item = made + TUPLE_ITEMS + position * WORD
        leave_if_failed(f.call("oarlock_wrap", tensor_at(tensors, position), item))

    leave_if_failed(made.equals(0).select(Status.ABORTED, Status.DONE))
    f.for_range(0, count, 1, wrap_one)


def _clear_all(f: Function, tensors: Int, count: Index) -> None:
    f.for_range(0, count, 1, lambda i: f.call("oarlock_clear", tensor_at(tensors, i)))


def wrap(f: Function, tensor: Int, place: Int) -> None:
    """Writes a tensor's object to `place`. A new one takes over the reference to the buffer."""
    with f.when(tensor[HANDLE].differs(0)):
        f.call("Py_IncRef", tensor[HANDLE])
        place[0] = tensor[HANDLE]
        f.call("oarlock_clear", tensor)
        f.ret(Status.DONE)
    kind, shape, dense = tensor[KIND], tensor + SHAPE * WORD, f.alloca(interface.MOST_RANK)
    with f.when((kind & interface.ONE_LANE).equals(0)):
        place[0] = f.call("PyLong_FromLongLong", tensor[DATA][0])
        f.ret(place[0].equals(0).select(Status.ABORTED, Status.DONE))

    def stride(count: Index, step: list[Int]) -> list[Int]:
        axis = (kind & 0xFF) - 1 - count
        dense[axis] = step[0]
        return [step[0] * shape[axis]]

    (elements,) = f.for_carried(0, kind & 0xFF, 1, [f.integer(1)], stride)
    size = elements * (kind // 2**43 & 0x1F)  # The dtype's bits, as bytes.
    f.ret_if(f.call("oarlock_make_unique", tensor, size, TOO_LARGE).differs(0), Status.NO_MEMORY)
    strides = size.equals(0).select(shape, dense)  # What Paddle calls contiguous when empty.
    # A DLManagedTensorVersioned of version 1.0 with no deleter.
    managed = f.array([1, 0, 0, 0, tensor[DATA], _DLPACK_CPU, kind, shape, strides, 0])
    f.ret_if(f.call_int("import_tensor", managed, place).differs(0), Status.ABORTED)
    allocation = ((place[0] + abi.IMPLEMENTATION)[0] + abi.HOLDER)[0]
    deleter = allocation + abi.ALLOCATION_DELETER
    with f.when(deleter[0].differs(0)):  # Paddle's own, which takes the address off its file.
        deleter[0].call(allocation)
    deleter[0], tensor[BUFFER] = f.address_of("oarlock_delete_allocation"), 0


def delete_allocation(f: Function, allocation: Int) -> None:
    f.call("oarlock_release", (allocation + abi.ALLOCATION_DATA)[0] - HEADER)


ROUTINES = (call_program, call_python, drop_object, unwrap_all, wrap_all, wrap, delete_allocation)
