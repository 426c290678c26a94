"""Generates a program's entry point: a CPython function that checks its arguments and runs it.

The function's `self` is a tuple: a callable that raises the exception for a status, and then one
for each host call, which takes the node's inputs and symbols and returns a tuple of dense tensors.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from oarlock.graph import DType, Graph, ListType, Node, Size, Symbol, Value, sizes
from oarlock.native.assembly import WORD, Index, Int, Module
from oarlock.native.entry.machine import Failure, Machine
from oarlock.native.kernels.loops import generate_loops
from oarlock.native.kernels.matmul import generate_product
from oarlock.native.kernels.sequences import generate_sequential
from oarlock.native.kernels.squares import generate_sandwich
from oarlock.native.kernels.stencils import find_stencil, generate_stencil
from oarlock.native.kernels.tiles import CACHE_LINE
from oarlock.native.planning.launches import Kernel, Launch, Routine
from oarlock.native.planning.lifetimes import Plan, Step
from oarlock.native.planning.schedule import Action
from oarlock.native.planning.views import Kind, Storage, View
from oarlock.native.support import boundary
from oarlock.native.support.buffers import CELL, OWNER, Status
from oarlock.ops import primitives as p
from oarlock.ops.calls import call

ENTRY, STATE = "entry", "state"

WORK_UNDER_GIL = 100_000
"""Roughly in arithmetic operations. Less is over before another thread could have woken."""

_SCRATCH_GAP = 6 * CACHE_LINE - 1  # Streams that are whole pages apart contend for cache sets.


class HostCall(NamedTuple):
    node: Node
    symbols: list[Symbol]


class Driver:
    def __init__(self, module: Module, kernels: Module) -> None:
        self.kernels = kernels
        self.function = module.function(ENTRY, ["i64"] * 3)
        self.callables, self.arguments, self.count = self.function.integers()
        self.machine = Machine(self.function)
        self.host_calls: list[HostCall] = []
        self.work = 0  # Since the GIL was last released.

    def generate(self, graph: Graph, plan: Plan) -> None:
        function, machine = self.function, self.machine
        self.check_inputs(graph)
        state = function.address_of(STATE)
        machine.is_checking_inputs = False
        machine.workspace = machine.support("open_workspace", state)
        machine.leave_if(machine.workspace.equals(0), Status.NO_MEMORY)
        spent = self.block(plan)
        machine.support("take_gil", machine.call_state)
        holder, results = self.new_tuple(plan.schedule.results, [])
        function.call("Py_IncRef", results)
        for storage in (holder, *spent):
            machine.clear(storage)
        machine.support("close_workspace", state, machine.workspace)
        function.give(results)

        function.begin("failed")
        machine.support("take_gil", machine.call_state)
        machine.support("destroy_workspace", state, machine.workspace)
        function.give_if(machine.status[0].equals(Status.RAISED), 0)
        status = function.call("PyLong_FromLongLong", machine.status[0])
        function.give_if(status.equals(0), 0)
        outcome = function.call("PyObject_CallOneArg", self.callable(0), status)
        function.call("Py_DecRef", status)
        function.give(outcome)

        function.begin("refused")
        none = function.address_of("_Py_NoneStruct")
        function.call("Py_IncRef", none)
        function.give(none)

    def callable(self, position: int) -> Int:
        return (self.callables + boundary.TUPLE_ITEMS)[position]

    def read_objects(
        self, objects: Int, patterns: list[list[int]], node: Node | None
    ) -> tuple[Int, list[int]]:
        """The address of the objects' records, and the word at which each starts."""
        function, starts = self.function, [0]
        for pattern in patterns:
            starts.append(starts[-1] + boundary.record_words(pattern))
        records = function.reserve(starts.pop())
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

    def block(self, plan: Plan, inherited: Collection[Storage] = ()) -> list[Storage]:
        """Runs the steps, and returns the storages of results that are this block's to clear.

        Nothing after the block uses the `inherited` storages, so it may overwrite them.
        """
        machine, own = self.machine, plan.made.union(plan.schedule.params, inherited)
        for storage in (*plan.schedule.params, *inherited):
            if storage not in plan.used:
                machine.clear(storage)
        for step in plan.steps:
            spent = [storage for storage in step.last_uses if storage in own]
            if isinstance(step.work, Launch):
                self.launch(step.work)
            else:
                node = step.work.node
                _ACTIONS[node.op if node else None](self, step.work, step, spent)
            for storage in spent:
                machine.clear(storage)
                if storage in plan.made:
                    machine.forget(storage)
        return list(dict.fromkeys(v.storage for v in plan.schedule.results if v.storage in own))

    def launch(self, launch: Launch) -> None:
        function, machine, kernel = self.function, self.machine, launch.kernel
        routine: Routine = self.kernels.once(_generate, kernel)
        offsets: list[Size] = [0]
        for dtype, count in routine.scratch:
            size = sizes.product((dtype.itemsize, count, *launch.folded))
            offsets.append(offsets[-1] + (size + _SCRATCH_GAP) // CACHE_LINE * CACHE_LINE)
        scratch = Storage(DType.INT8, (offsets.pop(),))
        for storage in (*(view.storage for view in launch.places), *[scratch] * bool(offsets)):
            machine.provide(storage)
        self.work += launch.work if isinstance(launch.work, int) else WORK_UNDER_GIL
        if self.work >= WORK_UNDER_GIL:
            machine.support("drop_gil", machine.call_state)
            self.work = 0
        start = machine.address(scratch.whole()) if offsets else 0
        words = [*map(machine.address, launch.places), *map(machine.size, launch.parameters)]
        if routine.task:
            passed = machine.pass_words([*words, *map(machine.size, offsets)])
            work, room = machine.size(launch.work), machine.bytes(scratch)
            task = function.address_of(routine.task)
            status = machine.support("share", task, passed, work, start, room)
        else:
            words += [start + machine.size(offset) for offset in offsets]
            status = function.call(routine.name, *words, *[0, 1] * kernel.is_large)
        if routine.failures:
            machine.leave_if(status.differs(0), status + len(machine.failures))
        for culprit, message in routine.failures:
            node = launch.nodes[culprit]
            assert node is not None
            machine.failures.append(Failure(message, node.location, node.attrs.get("fatal", False)))
        machine.forget(scratch)

    # Actions

    def private(self, action: Action, step: Step, spent: list[Storage]) -> None:
        (storage,), machine = action.outputs, self.machine
        machine.hand_over(action.inputs, action.outputs, spent)
        machine.attempt("own", machine.cell(storage), machine.bytes(storage), 1)

    def sizes_across(
        self, given: Sequence[Value], declared: Sequence[Value]
    ) -> list[tuple[Size | None, Index]]:
        """Pairs the sizes on both sides of a block's edge. Those that may be anything go first."""
        edges = sorted(zip(given, declared, strict=True), key=lambda edge: _is_sized(edge[0]))
        return [
            (size, self.machine.size(actual))
            for source, target in edges
            for actual, size in zip(source.type.shape, target.type.shape, strict=True)
            if actual is not None and not isinstance(size, int)
        ]

    def leave(
        self, plan: Plan, results: Sequence[View], outputs: list[Storage], spent: list[Storage]
    ) -> None:
        machine = self.machine
        machine.hand_over(results, outputs, spent)
        for storage in spent:
            if all(storage is not view.storage for view in results):
                machine.clear(storage)
            if storage in plan.made:
                machine.forget(storage)

    def branch(self, action: Action, step: Step, spent: list[Storage]) -> None:
        function, machine, node = self.function, self.machine, _node(action)
        inherited = [s for s in spent if s.kind is Kind.SHARED and s not in action.outputs]
        for storage in action.outputs:
            machine.cell(storage)
        labels, after = (function.label(), function.label()), function.label()
        function.branch(machine.scalar(action.inputs[0]).differs(0), *labels)
        for label, plan in zip(labels, step.blocks, strict=True):
            function.begin(label)
            self.leave(plan, plan.schedule.results, action.outputs, self.block(plan, inherited))
            machine.bind(node.binds, self.sizes_across(plan.schedule.block.results, node.outputs))
            function.jump(after)
        function.begin(after)

    def loop(self, action: Action, step: Step, spent: list[Storage]) -> None:
        function, machine, node = self.function, self.machine, _node(action)
        (plan,), (body,) = step.blocks, node.blocks
        params, (flag, *results) = plan.schedule.params, plan.schedule.results
        machine.hand_over(action.inputs, params, {s for s in spent if s not in plan.used})
        machine.bind(body.binds, self.sizes_across(node.inputs, body.params))
        for storage in action.outputs:
            machine.cell(storage)
        head, again, after = function.label(), function.label(), function.label()
        function.jump(head)
        function.begin(head)
        finished = self.block(plan)
        goes_on = machine.scalar(flag).differs(0)
        self.leave(plan, results, action.outputs, finished)
        function.branch(goes_on, again, after)

        function.begin(again)
        count = len(params)
        carried = [storage.whole() for storage in action.outputs[:count]]
        machine.hand_over(carried, params, action.outputs)
        for storage in action.outputs[count:]:
            machine.clear(storage)
        machine.bind(body.binds, self.sizes_across(body.results[1 : 1 + count], body.params))
        machine.attempt("poll", machine.call_state)
        function.jump(head)

        function.begin(after)
        machine.bind(node.binds, self.sizes_across(body.results[1:], node.outputs))
        for storage in params:
            machine.forget(storage)

    def check(self, action: Action, step: Step, spent: list[Storage]) -> None:
        node = _node(action)
        broken = self.machine.scalar(action.inputs[0]).equals(0)
        self.machine.fail_if(broken, node.attrs["message"], node)

    def require(self, action: Action, step: Step, spent: list[Storage]) -> None:
        self.machine.require(_node(action).attrs["condition"], action.node)

    def bind_size(self, action: Action, step: Step, spent: list[Storage]) -> None:
        node = _node(action)
        pairs = [(node.binds[0].size, self.machine.scalar(action.inputs[0]))]
        self.machine.bind_checked(node.binds, pairs, node)

    def nothing(self, action: Action, step: Step, spent: list[Storage]) -> None:
        """An empty list, or the symbols of an undefined value."""
        for symbol in _node(action).binds:
            self.machine.assign(symbol, int(min(max(0, symbol.low), symbol.high)))
        for storage in action.outputs:
            self.machine.cell(storage)[1] = 0

    def list_append(self, action: Action, step: Step, spent: list[Storage]) -> None:
        machine, (items, new) = self.machine, action.inputs
        machine.hand_over([items], action.outputs, spent)
        words = [*machine.contents(new), *map(machine.size, new.shape)]
        machine.attempt(
            "append", machine.cell(action.outputs[0]), self.function.array(words), len(words)
        )

    def list_length(self, action: Action, step: Step, spent: list[Storage]) -> None:
        machine, (storage,) = self.machine, action.outputs
        machine.provide(storage)
        machine.cell(storage)[1][0] = machine.cell(action.inputs[0].storage)[1]

    def list_item(self, action: Action, step: Step, spent: list[Storage]) -> None:
        machine, node = self.machine, _node(action)
        items, position = machine.cell(action.inputs[0].storage), machine.scalar(action.inputs[1])
        machine.fail_if((position < 0) | (position >= items[1]), "list index out of range", node)
        item, cell = machine.support("item", items, position), machine.cell(action.outputs[0])
        machine.support("retain", item[0])
        cell[0], cell[1] = item[0], item[1]
        pairs = [(size, (item + CELL)[axis]) for axis, size in enumerate(node.output.shape)]
        machine.bind_checked(node.binds, pairs, node)

    def list_join(self, action: Action, step: Step, spent: list[Storage]) -> None:
        machine, node, (storage,) = self.machine, _node(action), action.outputs
        items, axis = machine.cell(action.inputs[0].storage), node.attrs["axis"]
        rank = node.inputs[0].rank
        shape = self.function.reserve(rank)
        misfit = machine.support("measure_join", items, -1 if node.attrs["stack"] else axis, shape)
        machine.fail_if(misfit.differs(0), "there are no tensors to join, or they differ", node)
        actual = [shape[own] for own in range(rank)]
        if node.attrs["stack"]:
            actual.insert(axis, items[1])
        machine.bind_checked(node.binds, list(zip(storage.shape, actual, strict=True)), node)
        machine.provide(storage)
        machine.support("join", items, axis, storage.dtype.itemsize, machine.cell(storage)[1])

    def hold(self, new: Int) -> Storage:
        """Gives a new Python object to a cell, so that a failure frees it."""
        machine, holder = self.machine, Storage(p.control.FLAG.dtype, (), Kind.SHARED)
        machine.leave_if(new.equals(0), Status.RAISED)
        status = machine.support("adopt", machine.cell(holder), new, 0)
        self.function.call("Py_DecRef", new)
        machine.leave_if(status.differs(Status.DONE), status)
        return holder

    def new_tuple(self, views: Sequence[View], symbols: Sequence[Symbol]) -> tuple[Storage, Int]:
        function, machine = self.function, self.machine
        new = function.call("PyTuple_New", len(views) + len(symbols))
        holder, items = self.hold(new), new + boundary.TUPLE_ITEMS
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
            is_input = storage.kind is Kind.INPUT
            tensor = self.arguments[storage.origin] if is_input else machine.cell(storage)[0][OWNER]
            function.call("Py_IncRef", tensor)
            place[0] = tensor
            return
        twin = Storage(storage.dtype, view.shape, Kind.SHARED)
        machine.hand_over([view], [twin], ())
        kind = boundary.dlpack_kind(storage.dtype, len(view.shape))
        shape = function.array([machine.size(size) for size in view.shape])
        machine.attempt("wrap", machine.cell(twin), kind, shape, machine.bytes(twin), place)
        machine.clear(twin)
        machine.forget(twin)

    def host_call(self, action: Action, step: Step, spent: list[Storage]) -> None:
        function, machine, node = self.function, self.machine, _node(action)
        symbols = sorted(sizes.symbols_in(node.attrs) - set(node.binds), key=lambda s: s.serial)
        self.host_calls.append(HostCall(node, symbols))
        machine.support("take_gil", machine.call_state)
        self.work = 0
        first, arguments = self.new_tuple(action.inputs, symbols)
        results = function.call("PyObject_Call", self.callable(len(self.host_calls)), arguments, 0)
        second, tensors = self.hold(results), results + boundary.TUPLE_ITEMS
        shapes = [storage.shape for storage in action.outputs]
        patterns = [boundary.tensor_pattern(s.dtype, s.shape, None) for s in action.outputs]
        records, starts = self.read_objects(tensors, patterns, node)
        machine.bind_checked(node.binds, _unknown_sizes(shapes, records, starts), node)
        for position, (storage, start) in enumerate(zip(action.outputs, starts, strict=True)):
            machine.attempt("adopt", machine.cell(storage), tensors[position], records[start])
        for holder in (first, second):
            machine.clear(holder)
            machine.forget(holder)


def _generate(module: Module, kernel: Kernel) -> Routine:
    ops = {instruction.op for instruction in kernel.instructions}
    if p.matmul in ops:
        return generate_product(module, kernel)
    if any(isinstance(op, p.Sequential) for op in ops):
        return generate_sequential(module, kernel)
    if p.sandwich in ops:
        return generate_sandwich(module, kernel)
    stencil = find_stencil(kernel)
    return generate_stencil(module, kernel, stencil) if stencil else generate_loops(module, kernel)


def _node(action: Action) -> Node:
    assert action.node is not None
    return action.node


def _is_sized(value: Value) -> bool:
    is_undefined = value.node is not None and value.node.op is p.undefined
    return not (is_undefined or isinstance(value.type, ListType))


def _unknown_sizes(
    declared: Sequence[Sequence[Size]], records: Int, starts: list[int]
) -> list[tuple[Size, Int]]:
    return [
        (size, records[word])
        for own, start in zip(declared, starts, strict=True)
        for word, size in enumerate(own, start + 1)
        if not isinstance(size, int)
    ]


_ACTIONS: dict[object, Callable[[Driver, Action, Step, list[Storage]], None]] = {
    None: Driver.private,
    call: Driver.host_call,
    p.branch: Driver.branch,
    p.loop: Driver.loop,
    p.check: Driver.check,
    p.require: Driver.require,
    p.bind_size: Driver.bind_size,
    p.undefined: Driver.nothing,
    p.empty_list: Driver.nothing,
    p.list_append: Driver.list_append,
    p.list_length: Driver.list_length,
    p.list_item: Driver.list_item,
    p.list_join: Driver.list_join,
}
