"""Generates the parts of an entry point that handle Python objects: inputs, results, host calls."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from oarlock.codegen.host.frame_state import FrameState
from oarlock.codegen.llvm.builder import WORD, Int
from oarlock.graph import DType, Graph, Node, Size, Symbol, sizes
from oarlock.host.abi import TUPLE_ITEMS
from oarlock.rt import boundary
from oarlock.rt.buffers import OWNER, Status
from oarlock.schedule.steps import Action
from oarlock.schedule.views import Buffer, BufferKind, View


class HostCallSite(NamedTuple):
    node: Node
    symbols: list[Symbol]


class Objects:
    def __init__(self, machine: FrameState) -> None:
        self.machine, self.function = machine, machine.function
        self.callables, self.arguments, self.count = self.function.integers()
        self.host_calls: list[HostCallSite] = []

    def callable(self, position: int) -> Int:
        return (self.callables + TUPLE_ITEMS)[position]

    def read_objects(
        self, objects: Int, patterns: list[list[int]], node: Node | None
    ) -> tuple[Int, list[int]]:
        """The address of the objects' records, and the word at which each starts."""
        function, starts = self.function, [0]
        for pattern in patterns:
            starts.append(starts[-1] + boundary.record_words(pattern))
        records = function.alloca(starts.pop())
        table = function.module.table(*(word for pattern in patterns for word in pattern))
        arguments = (objects, len(patterns), function.address_of(table), records)
        wrong = self.machine.support("read_all", *arguments).differs(0)
        self.machine.fail_if(wrong, "a result is not of the declared type", node)
        return records, starts

    def check_inputs(self, graph: Graph) -> None:
        machine = self.machine
        machine.leave_if(self.count.differs(len(graph.inputs)), Status.DONE)
        patterns = []
        declared: list[Sequence[Size]] = []
        for value, passed in zip(graph.body.params, graph.inputs, strict=True):
            if passed.is_number:
                patterns.append(boundary.number_pattern(value.dtype))
                declared.append((passed.symbol.size,) if passed.symbol else ())
            else:
                patterns.append(boundary.tensor_pattern(value.dtype, value.shape, passed.strides))
                declared.append((*value.shape, *(passed.strides or ())))
        records, starts = self.read_objects(self.arguments, patterns, None)
        machine.input_records = [(records, start) for start in starts]
        machine.bind_checked(graph.body.binds, _unknown_sizes(declared, records, starts), None)
        for condition in graph.conditions:
            machine.require(condition)

    def hold(self, new: Int) -> Buffer:
        """Gives a new Python object to a cell, so that a failure frees it."""
        machine, holder = self.machine, Buffer(DType.BOOL, (), BufferKind.SHARED)
        machine.leave_if(new.equals(0), Status.RAISED)
        status = machine.support("adopt", machine.cell(holder), new, 0)
        self.function.call("Py_DecRef", new)
        machine.leave_if(status.differs(Status.DONE), status)
        return holder

    def new_tuple(self, views: Sequence[View], symbols: Sequence[Symbol]) -> tuple[Buffer, Int]:
        """The storage that holds a tuple of these tensors and sizes, and the tuple."""
        function, machine = self.function, self.machine
        new = function.call("PyTuple_New", len(views) + len(symbols))
        holder, items = self.hold(new), new + TUPLE_ITEMS
        for position, view in enumerate(views):
            self.write_tensor(view, items + position * WORD)
        for position, symbol in enumerate(symbols, len(views)):
            items[position] = number = function.call(
                "PyLong_FromLongLong", machine.size(symbol.size)
            )
            machine.leave_if(number.equals(0), Status.RAISED)
        return holder, new

    def write_tensor(self, view: View, place: Int) -> None:
        function, machine, storage = self.function, self.machine, view.storage
        if view.is_tensor:
            is_input = storage.kind is BufferKind.INPUT
            tensor = self.arguments[storage.origin] if is_input else machine.cell(storage)[0][OWNER]
            function.call("Py_IncRef", tensor)
            place[0] = tensor
            return
        twin = Buffer(storage.dtype, view.shape, BufferKind.SHARED)
        machine.move_or_share([view], [twin], ())
        kind = boundary.dlpack_kind(storage.dtype, len(view.shape))
        shape = function.array([machine.size(size) for size in view.shape])
        machine.attempt("wrap", machine.cell(twin), kind, shape, machine.bytes(twin), place)
        machine.clear(twin)
        machine.forget(twin)

    def host_call(self, node: Node, action: Action) -> None:
        function, machine = self.function, self.machine
        symbols = sorted(sizes.symbols_in(node.attrs) - set(node.binds), key=lambda s: s.serial)
        self.host_calls.append(HostCallSite(node, symbols))
        machine.support("take_gil", machine.call_state)
        first, arguments = self.new_tuple(action.inputs, symbols)
        results = function.call("PyObject_Call", self.callable(len(self.host_calls)), arguments, 0)
        second, tensors = self.hold(results), results + TUPLE_ITEMS
        shapes = [storage.shape for storage in action.outputs]
        patterns = [boundary.tensor_pattern(s.dtype, s.shape, None) for s in action.outputs]
        records, starts = self.read_objects(tensors, patterns, node)
        machine.bind_checked(node.binds, _unknown_sizes(shapes, records, starts), node)
        for position, (storage, start) in enumerate(zip(action.outputs, starts, strict=True)):
            machine.attempt("adopt", machine.cell(storage), tensors[position], records[start])
        for holder in (first, second):
            machine.clear(holder)
            machine.forget(holder)


def _unknown_sizes(
    declared: Sequence[Sequence[Size]], records: Int, starts: list[int]
) -> list[tuple[Size, Int]]:
    return [
        (size, records[word])
        for shape, start in zip(declared, starts, strict=True)
        for word, size in enumerate(shape, start + 1)
        if not isinstance(size, int)
    ]
