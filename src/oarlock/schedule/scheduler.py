"""The scheduler: turns each block of a graph of primitives into ordered steps."""

from __future__ import annotations

from oarlock.graph import Block, Graph, Node, TensorType, Value
from oarlock.ops import primitives as p
from oarlock.ops.calls import call, call_of, is_collective
from oarlock.schedule.fusion import Group
from oarlock.schedule.inplace import overwritten, sink_updates, store_in_place
from oarlock.schedule.operands import Packer
from oarlock.schedule.operations import Operations
from oarlock.schedule.steps import Action, OrderedBlock, StepCollector
from oarlock.schedule.target import Target
from oarlock.schedule.views import Buffer, BufferKind, View, dense_strides


def schedule(graph: Graph, target: Target, pack: Packer) -> OrderedBlock:
    views = _input_views(graph)
    params = [view.storage for view in views.values()]
    scheduler, ends = _Scheduler(views, target, pack), graph.body.results
    targets = overwritten(graph)
    early, late = sink_updates(graph.body, targets)
    steps = scheduler.steps_of(early)
    wholes = {i: steps.whole(views[x]) for i, x in enumerate(ends) if i not in targets}
    results = [
        steps.private(wholes[i]) if i in wholes else views[targets[i]] for i in range(len(ends))
    ]
    writes = {views[param].storage: ends[i] for i, param in targets.items()}
    first = steps.finish()
    return OrderedBlock(
        graph.body, params, first + scheduler.overwrite(late, writes, first), results
    )


def _input_views(graph: Graph) -> dict[Value, View]:
    views = {}
    for index, (value, passed) in enumerate(zip(graph.body.params, graph.inputs, strict=True)):
        strides = dense_strides(value.shape) if passed.strides is None else tuple(passed.strides)
        layout = None if passed.is_number else (value.shape, strides)
        storage = Buffer(value.dtype, value.shape, BufferKind.INPUT, index, layout)
        views[value] = View(storage, value.shape, strides)
    return views


def _shared(value: Value) -> Buffer:
    shape = value.shape if isinstance(value.type, TensorType) else ()
    return Buffer(value.dtype, shape, BufferKind.SHARED)


class _Scheduler:
    def __init__(self, views: dict[Value, View], target: Target, pack: Packer) -> None:
        self.views, self.target, self.pack = views, target, pack

    def steps_of(self, block: Block) -> StepCollector:
        views, steps = self.views, StepCollector()
        operations = Operations(block, steps, self.target, self.pack)
        for node in block.nodes:
            operands = [views[value] for value in node.inputs]
            if isinstance(node.op, p.Primitive):
                views[node.output] = operations.add(node, operands)
            elif node.op is p.undefined and isinstance(node.output.type, TensorType):
                views[node.output] = View.literal(node.output.dtype, 0, node.output.shape)
                if node.binds:
                    steps.act(Action(node, [], []))
            else:
                steps.act(self.action(node, operands, steps))
        return steps

    def action(self, node: Node, operands: list[View], steps: StepCollector) -> Action:
        if is_collective(node):  # It fills the very buffers that it is given.
            writes = call_of(node).writes
            operands = [steps.writable(x) if i in writes else x for i, x in enumerate(operands)]
        if node.op is call:
            operands = [view if view.is_tensor else steps.whole(view) for view in operands]
        elif node.op in (p.loop, p.list_append):
            operands = [steps.whole(view) for view in operands]
        outputs = [_shared(value) for value in node.outputs]
        for value, storage in zip(node.outputs, outputs, strict=True):
            self.views[value] = storage.whole()
            if node.op is call:
                storage.tensor_layout = (storage.shape, dense_strides(storage.shape))
        blocks = [self.nested(block, flags=int(node.op is p.loop)) for block in node.blocks]
        return Action(node, operands, outputs, blocks)

    def nested(self, block: Block, flags: int) -> OrderedBlock:
        params = [_shared(value) for value in block.params]
        self.views.update(zip(block.params, map(Buffer.whole, params), strict=True))
        steps = self.steps_of(block)
        results = [self.views[value] for value in block.results]
        results[flags:] = map(steps.whole, results[flags:])
        return OrderedBlock(block, params, steps.finish(), results)

    def overwrite(
        self, block: Block, writes: dict[Buffer, Value], earlier: list[Group | Action]
    ) -> list[Group | Action]:
        """The steps of a block that has only maps, and gives new contents to these inputs."""
        steps = self.steps_of(block)
        contents = {target: steps.copy(self.views[x]) for target, x in writes.items()}
        groups = steps.fuser.finish()
        temporaries = {target: view.storage for target, view in contents.items()}
        for target in store_in_place(groups, temporaries, earlier):
            steps.write(contents[target], target.whole())
        return [*groups, *steps.finish()]
