"""Generates a plan's entry point, `oarlock_run(context, inputs, outputs)` of `rt/oarlock.h`."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from oarlock.artifact.format import FailureSite
from oarlock.codegen.cpu.frame import KernelRoutine
from oarlock.codegen.cpu.schedules import routine_for
from oarlock.codegen.host import lists, tensors
from oarlock.codegen.host.frame_state import FrameState
from oarlock.graph import DType, Graph, ListType, Node, Shape, Size, Value, sizes
from oarlock.llvm.builder import Index, Module
from oarlock.ops import calls
from oarlock.ops import primitives as p
from oarlock.rt.interface import ENTRY, NEXT_POLL, Service, Status
from oarlock.schedule.kernel import STORE, Launch
from oarlock.schedule.plan import Plan
from oarlock.schedule.steps import Action
from oarlock.schedule.target import CACHE_LINE
from oarlock.schedule.views import Buffer, BufferKind, View

LONG_WORK = 100_000
"""Roughly in arithmetic operations. Less is over before another thread could have woken."""

_SCRATCH_GAP = 6 * CACHE_LINE - 1  # Streams that are whole pages apart contend for cache sets.


class HostCodegen:
    def __init__(self, module: Module, kernels: Module) -> None:
        self.kernels = kernels
        self.function = module.function(ENTRY, ["i64"] * 3)
        self.machine = FrameState(self.function)
        self.work = 0  # Since the client was last told of long work.
        self.has_written_input = False  # From then on, Ctrl-C would leave an update half made.

    def generate(self, graph: Graph, plan: Plan) -> None:
        function, machine = self.function, self.machine
        tensors.check_inputs(machine, graph)
        machine.is_checking_inputs = False
        context, layout = machine.context, function.address_of("layout")
        context[NEXT_POLL] = 0
        machine.workspace = machine.support("open_workspace", context, layout)
        machine.leave_if(machine.workspace.equals(0), Status.NO_MEMORY)
        spent = self.block(plan)
        tensors.hand_out(machine, plan.schedule.results, machine.outputs)
        for storage in spent:
            machine.clear(storage)
        function.ret(Status.DONE)
        arena_bytes = machine.arena.size if machine.uses_arena else 0
        function.module.define_table("layout", machine.cells.count, arena_bytes)

        function.begin("failed")
        machine.support("close", context)
        function.ret(machine.status[0])

        function.begin("refused")
        function.ret(Status.REFUSED)

    def block(self, plan: Plan, inherited: Collection[Buffer] = ()) -> list[Buffer]:
        """Emits a block's steps, and returns the storages of results that it must clear.

        Nothing after the block uses the `inherited` storages, so it may overwrite them.
        """
        machine, owned = self.machine, plan.made.union(plan.schedule.params, inherited)
        for storage in (*plan.schedule.params, *inherited):
            if storage not in plan.used:
                machine.clear(storage)
        for step in plan.steps:
            spent = [storage for storage in step.last_uses if storage in owned]
            if isinstance(step.work, Launch):
                self.launch(step.work)
            else:
                self.act(step.work, step.blocks, spent)
            for storage in spent:
                machine.clear(storage)
                if storage in plan.made:
                    machine.forget(storage)
        return list(dict.fromkeys(v.storage for v in plan.schedule.results if v.storage in owned))

    def launch(self, launch: Launch) -> None:
        function, machine = self.function, self.machine
        routine = routine_for(self.kernels, launch)
        scratch, offsets = _lay_out_scratch(routine, launch.folded)
        for view in launch.places:
            machine.ensure_allocated(view.storage)
        if offsets:
            machine.ensure_allocated(scratch)
        self.work += launch.work if isinstance(launch.work, int) else LONG_WORK
        if self.work >= LONG_WORK:
            if self.has_written_input:
                machine.ask(Service.BEFORE_LONG_WORK)
            else:
                machine.attempt("poll", machine.context)
            self.work = 0
        self.has_written_input |= _writes_input(launch)
        start = machine.address(scratch.whole()) if offsets else 0
        words = [*map(machine.address, launch.places), *map(machine.size, launch.parameters)]
        if routine.task:
            passed = machine.pass_words([*words, *map(machine.size, offsets)])
            work, room = machine.size(launch.work), machine.bytes(scratch)
            task = function.address_of(routine.task)
            status = machine.support(
                "parallel_for", machine.context, task, passed, work, start, room
            )
        else:
            words += [start + machine.size(offset) for offset in offsets]
            if routine.is_parallel:
                words += [0, 1]  # The first part of one.
            status = function.call(routine.name, *words)
        if routine.failures:
            machine.leave_if(status.differs(0), status + len(machine.failures))
        for current_instruction, message in routine.failures:
            node = launch.nodes[current_instruction]
            assert node is not None
            machine.failures.append(
                FailureSite(message, node.location, node.attrs.get("fatal", False))
            )
        machine.forget(scratch)

    def act(self, action: Action, blocks: list[Plan], spent: list[Buffer]) -> None:
        """Emits a step that is no kernel. The `spent` storages are dead after it."""
        machine, node = self.machine, action.node
        if node is None:
            (private,) = action.outputs
            machine.move_or_share(action.inputs, action.outputs, spent)
            machine.attempt("make_unique", machine.cell(private), machine.bytes(private), 1)
            return
        match node.op:
            case calls.call:
                tensors.host_call(machine, node, action)
                self.work = 0
            case p.branch:
                self.branch(node, action, blocks, spent)
            case p.loop:
                self.loop(node, action, blocks, spent)
            case p.check:
                broken = machine.scalar(action.inputs[0]).equals(0)
                machine.fail_if(broken, node.attrs["message"], node)
            case p.require:
                machine.require(node.attrs["condition"], node)
            case p.bind_size:
                pairs = [(node.binds[0].size, machine.scalar(action.inputs[0]))]
                machine.bind_checked(node.binds, pairs, node)
            case p.undefined | p.empty_list:
                for symbol in node.binds:
                    machine.assign(symbol, int(min(max(0, symbol.low), symbol.high)))
                for storage in action.outputs:
                    machine.cell(storage)[1] = 0
            case p.list_append:
                lists.append(machine, action, spent)
            case p.list_length:
                lists.length(machine, action)
            case p.list_item:
                lists.item(machine, node, action)
            case p.list_join:
                lists.join(machine, node, action)
            case _:
                raise NotImplementedError(f"{node.op} has no native code")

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
        self, plan: Plan, results: Sequence[View], outputs: list[Buffer], spent: list[Buffer]
    ) -> None:
        """Moves the results of a block to the outputs of its node."""
        machine = self.machine
        machine.move_or_share(results, outputs, spent)
        for storage in spent:
            if all(storage is not view.storage for view in results):
                machine.clear(storage)
            if storage in plan.made:
                machine.forget(storage)

    def branch(self, node: Node, action: Action, blocks: list[Plan], spent: list[Buffer]) -> None:
        function, machine = self.function, self.machine
        inherited = [s for s in spent if s.kind is BufferKind.SHARED and s not in action.outputs]
        for storage in action.outputs:
            machine.cell(storage)
        labels, after = (function.label(), function.label()), function.label()
        function.branch(machine.scalar(action.inputs[0]).differs(0), *labels)
        for label, plan in zip(labels, blocks, strict=True):
            function.begin(label)
            self.leave(plan, plan.schedule.results, action.outputs, self.block(plan, inherited))
            machine.bind(node.binds, self.sizes_across(plan.schedule.block.results, node.outputs))
            function.jump(after)
        function.begin(after)

    def loop(self, node: Node, action: Action, blocks: list[Plan], spent: list[Buffer]) -> None:
        function, machine = self.function, self.machine
        (plan,), (body,) = blocks, node.blocks
        params, (flag, *results) = plan.schedule.params, plan.schedule.results
        machine.move_or_share(action.inputs, params, {s for s in spent if s not in plan.used})
        machine.bind(body.binds, self.sizes_across(node.inputs, body.params))
        for storage in action.outputs:
            machine.cell(storage)
        head, again, after = function.label(), function.label(), function.label()
        function.jump(head)
        function.begin(head)
        with machine.arena.repeating():
            finished = self.block(plan)
            goes_on = machine.scalar(flag).differs(0)
            self.leave(plan, results, action.outputs, finished)
        function.branch(goes_on, again, after)

        function.begin(again)
        count = len(params)
        carried = [storage.whole() for storage in action.outputs[:count]]
        machine.move_or_share(carried, params, action.outputs)
        for storage in action.outputs[count:]:
            machine.clear(storage)
        machine.bind(body.binds, self.sizes_across(body.results[1 : 1 + count], body.params))
        machine.attempt("poll", machine.context)
        function.jump(head)

        function.begin(after)
        machine.bind(node.binds, self.sizes_across(body.results[1:], node.outputs))
        for storage in params:
            machine.forget(storage)


def _writes_input(launch: Launch) -> bool:
    stores = (x for x in launch.kernel.instructions if x.op == STORE)
    return any(launch.places[x.places[0]].storage.kind is BufferKind.INPUT for x in stores)


def _lay_out_scratch(routine: KernelRoutine, folded: Shape) -> tuple[Buffer, list[Size]]:
    """One storage for all the scratch buffers of a launch, and where each starts in it."""
    offsets: list[Size] = [0]
    for dtype, count in routine.scratch:
        size = sizes.product((dtype.itemsize, count, *folded))
        offsets.append(offsets[-1] + (size + _SCRATCH_GAP) // CACHE_LINE * CACHE_LINE)
    return Buffer(DType.INT8, (offsets[-1],)), offsets[:-1]


def _is_sized(value: Value) -> bool:
    is_undefined = value.node is not None and value.node.op is p.undefined
    return not (is_undefined or isinstance(value.type, ListType))
