"""The binary layouts of CPython's and Paddle's objects: every offset, and the probe that checks it.

Each probe is a `Capability`. Whoever uses an offset asks that first, and else takes the fallback
that it names. An offset is in bytes if it is written with `WORD`, and else in words.
"""

import collections
import ctypes
import functools
import gc
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import paddle
from paddle.base import core

from oarlock.graph import DType
from oarlock.host import eager

WORD = 8

word_at = ctypes.c_uint64.from_address
"""The word at an address. Its `value` reads and writes it."""


class Capability:
    """A probe that runs once. A call says whether the layout is the one that this module gives."""

    def __init__(self, subject: str, fallback: str, probe: Callable[[], bool]) -> None:
        self.subject, self.fallback, self.probe = subject, fallback, probe
        self.is_present: bool | None = None

    def __call__(self) -> bool:
        if self.is_present is None:
            try:
                self.is_present = self.probe()
            except (AttributeError, OSError, OverflowError, TypeError, ValueError):
                self.is_present = False
        return self.is_present

    def __str__(self) -> str:
        return f"{self.subject} have an unknown layout"


def _peek(address: int, word: int = 0) -> int:
    """Reads a word through a pipe, so that a wild address raises OSError and kills nothing."""
    place = word_at(address + word * WORD)
    try:
        reader, writer = os.pipe()
    except OSError:  # A shortage of descriptors says nothing of a layout.
        return place.value
    try:
        os.write(writer, place)
        return int.from_bytes(os.read(reader, WORD), sys.byteorder)
    finally:
        os.close(reader)
        os.close(writer)


TYPE = 1  # Of any object.
TUPLE_SIZE, TUPLE_ITEMS = 2, tuple.__basicsize__  # The second in bytes.
REFERENT = 2  # Of a weak reference.
BYTEARRAY_BYTES = 4


def _probe_objects() -> bool:
    reference, array = weakref.ref(Capability), bytearray((12345).to_bytes(WORD, sys.byteorder))
    items = (reference, array, None)
    return (
        _peek(id(items), TYPE) == id(tuple)
        and _peek(id(items), TUPLE_SIZE) == len(items)
        and _peek(id(items) + TUPLE_ITEMS, 1) == id(array)
        and _peek(id(reference), REFERENT) == id(Capability)
        and _peek(_peek(id(array), BYTEARRAY_BYTES)) == 12345
    )


DICT_VERSION, DICT_VALUES = 3, 5  # Only a split dict, as instances have, has the second.
SPLIT_DICTS_HAVE_VERSIONS = sys.version_info < (3, 13)


def _probe_dicts() -> bool:
    """Whether each write gives a dict a version that no dict has had. In CPython 3.14 none does."""
    instance, versions = type("Instance", (), {})(), []
    attributes = vars(instance)
    tables: list[dict[str, int]] = [{}, collections.OrderedDict()]
    for table in tables:
        for value in range(2):
            table["key"] = value
            versions.append(_peek(id(table), DICT_VERSION))
        del table["key"]
        versions.append(_peek(id(table), DICT_VERSION))
    for value in range(32):  # Until CPython specializes the store.
        instance.key = value
        if SPLIT_DICTS_HAVE_VERSIONS or not _peek(id(attributes), DICT_VALUES):
            versions.append(_peek(id(attributes), DICT_VERSION))
    return len(set(versions)) == len(versions)


class CacheView:
    """The table of a function under `lru_cache`, with keys as in `_functoolsmodule.c`."""

    def __init__(self, function: Any) -> None:
        parts = gc.get_referents(function)
        position = max(i for i, part in enumerate(parts) if type(part) is object)
        self.table, self.wrapped, self.separator = parts[position - 2 : position + 1]
        options = function.cache_parameters()
        self.is_typed, self.is_bounded = options["typed"], options["maxsize"] is not None

    def key(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not (self.is_typed or kwargs) and len(args) == 1 and type(args[0]) in (int, str):
            return args[0]
        key = (*args, self.separator, *sum(kwargs.items(), ())) if kwargs else args
        return (*key, *map(type, (*args, *kwargs.values()))) if self.is_typed else key


LINK_RESULT = -1  # Of an entry of a bounded cache, from its end.


def cached_result(link: Any) -> Any:
    address = id(link) + type(link).__basicsize__ + LINK_RESULT * WORD
    return ctypes.py_object.from_address(address).value


def _probe_caches() -> bool:
    function: Any = functools.lru_cache(2, typed=True)(dict)
    result, view = function((), key=1), CacheView(function)
    link = view.table.get(view.key(((),), {"key": 1}))
    end = id(link) + type(link).__basicsize__
    return view.wrapped is dict and _peek(end, LINK_RESULT) == id(result)


IMPLEMENTATION = object.__basicsize__
"""The byte at which a Python tensor keeps the address of its `phi::TensorBase`."""

SHAPE, DTYPE, OFFSET, STRIDES, HOLDER, VERSION = (word * WORD for word in (3, 13, 17, 18, 28, 31))
"""Fields of `phi::DenseTensor`. The last two are addresses: of its `phi::Allocation`, and of the
32 bits that count its writes in place."""

RANK = 9 * WORD
"""Where a shape, or strides, keep their length in 32 bits."""

ALLOCATION_DATA, ALLOCATION_DELETER = WORD, 3 * WORD
ALLOCATION_DEVICE, CPU = 5 * WORD + 1, 1
"""Fields of `phi::Allocation`, as in `paddle/phi/core/allocator.h`. The device's kind is a byte."""

_IMPORT_ENTRY = 4  # Of `DLPackExchangeAPI`.


class Exchange(NamedTuple):
    """The addresses that native code needs to read a tensor, and to make one on its own memory.

    Paddle's DLPack importer files deleters under the data's address, so that a later
    `paddle.from_dlpack` of such a tensor deadlocks. So the deleter goes to `ALLOCATION_DELETER`.
    """

    tensor_type: int
    dense_vtable: int
    import_tensor: int  # int (DLManagedTensorVersioned *, PyObject **)


def exchange() -> Exchange:
    tensor = eager.filled([1], 0, DType.FLOAT32)
    vtable = _peek(_peek(id(tensor) + IMPLEMENTATION))
    return Exchange(id(eager.Tensor), vtable, _peek(core.dlpack_exchange_api_ptr(), _IMPORT_ENTRY))


def dtype_code(dtype: DType) -> int:
    """The 32-bit code of a dtype, as a tensor has it at `DTYPE`."""
    return int(getattr(core.DataType, dtype.name))


def _probe_tensors() -> bool:
    whole = eager.from_array(np.zeros((5, 3), "float32"))
    rows = whole._slice(1, 5)  # A view even if `FLAGS_use_stride_kernel` is off.
    rows._bump_inplace_version()
    dense = _peek(id(rows) + IMPLEMENTATION)
    words = {SHAPE: 4, SHAPE + WORD: 3, STRIDES: 3, STRIDES + WORD: 1, OFFSET: 12}
    words |= {SHAPE + RANK: 2, STRIDES + RANK: 2, DTYPE: dtype_code(DType.FLOAT32)}
    holder = _peek(dense + HOLDER)
    imported = eager.Tensor(core.from_dlpack(np.zeros(1).__dlpack__()), core.CPUPlace())
    deleter = _peek(_peek(_peek(id(imported) + IMPLEMENTATION) + HOLDER) + ALLOCATION_DELETER)
    return (
        all(_peek(dense + field) % 2**32 == word for field, word in words.items())
        and _peek(holder + ALLOCATION_DATA) + 12 == rows.data_ptr()
        and _peek(holder + ALLOCATION_DEVICE) % 256 == CPU
        and _peek(_peek(dense + VERSION)) % 2**32 == rows.inplace_version
        and _peek(holder + ALLOCATION_DELETER) == 0  # Only an imported tensor has one.
        and _peek(deleter) != 0
        and all(exchange())
    )


CONTEXT_NODE = 19 * WORD  # Where a PyLayer's context keeps the address of its `GradNodePyLayer`.
NODE_CONTEXT = 115 * WORD  # Where that keeps the address of the context.


def _new_leaf() -> Any:
    leaf = eager.filled([1], 0, DType.FLOAT32)
    leaf.stop_gradient = False
    return leaf


def _probe_pylayers() -> bool:
    class ContextAddress(paddle.autograd.PyLayer):
        @staticmethod
        def forward(ctx: Any, x: Any) -> Any:
            return x.clone(), id(ctx)

    with eager.grad_mode(True):
        output, ctx = ContextAddress.apply(_new_leaf())
    node = output.grad_fn.node_ptr()
    return _peek(ctx + CONTEXT_NODE) == node and _peek(node + NODE_CONTEXT) == ctx


AUTOGRAD_META = IMPLEMENTATION // WORD + 2  # Of a Python tensor.
META_NODE = 3  # Of an `AutogradMeta`.
HOOK_COUNT, REDUCE_HOOKS = 100, 117  # Of a `GradNodeAccumulation`: a size, and a vector's start.
IS_CLEARED = 114 * WORD + 1  # A byte of that node.


def _probe_leaves() -> bool:
    leaf = _new_leaf()
    with eager.grad_mode(True):
        copy = leaf.clone()
    node = _peek(_peek(id(leaf), AUTOGRAD_META), META_NODE)
    if node != copy.grad_fn.next_functions[0].node_ptr():
        return False

    def state() -> tuple[int, int, bool]:
        has_reduce_hooks = _peek(node, REDUCE_HOOKS) < _peek(node, REDUCE_HOOKS + 1)
        return _peek(node + IS_CLEARED) % 256, _peek(node, HOOK_COUNT), has_reduce_hooks

    core.eager.run_backward([copy], [], False, None)
    states = [state()]
    leaf.clear_gradient()
    hook = leaf._register_grad_hook(id)
    states.append(state())
    leaf._remove_grad_hook(hook)
    leaf._register_backward_hook(tuple)
    return [*states, state()] == [(0, 0, False), (1, 1, False), (1, 0, True)]


ENGINE_WORDS = 312
"""The state words of a `std::mt19937_64`. In GNU's library the next one's position follows."""

CURRENT_INDEX, STATES = 0, 1  # Of a `phi::Generator`, which has a vector of states.
STATE_WORDS, SEED, ENGINE = 5, 1, 3  # Of a state.
_WRAPPED = 2  # Where pybind11's object points to the C++ one.


def generator_address() -> int:
    return _peek(id(eager.CPU_GENERATOR), _WRAPPED)


def _probe_generator() -> bool:
    generator, address = eager.CPU_GENERATOR, generator_address()
    index = _peek(address, CURRENT_INDEX)
    state = _peek(address, STATES) + index * STATE_WORDS * WORD
    engine, printed = _peek(state, ENGINE), bytes(generator.get_state().__getstate__()[3]).split()
    return (
        index == generator.get_state_index()
        and state + STATE_WORDS * WORD <= _peek(address, STATES + 1)
        and _peek(state, SEED) == generator.initial_seed()
        and [_peek(engine, i) for i in range(ENGINE_WORDS + 1)] == [*map(int, printed)]
    )


_NOT_NATIVE = "guards run in Python, and graphs on Paddle's kernels"
_UNTAPED = "graphs that need gradients run on Paddle's kernels"

CAPABILITIES = (
    OBJECTS := Capability("CPython's objects", _NOT_NATIVE, _probe_objects),
    DICTS := Capability("CPython's dicts", "guards run in Python", _probe_dicts),
    CACHES := Capability("the tables of `lru_cache`", "their calls are breaks", _probe_caches),
    TENSORS := Capability("Paddle's tensors", _NOT_NATIVE, _probe_tensors),
    PYLAYERS := Capability("Paddle's PyLayer nodes", _UNTAPED, _probe_pylayers),
    LEAVES := Capability("Paddle's leaf nodes", _UNTAPED, _probe_leaves),
    GENERATOR := Capability("Paddle's generators", "Paddle draws dropout masks", _probe_generator),
)


def first_missing(*needed: Capability) -> Capability | None:
    return next((capability for capability in needed if not capability()), None)
