"""Generates the actions on lists of tensors. A list's cell has its buffer and its length."""

from oarlock.codegen.host.frame_state import FrameState
from oarlock.graph import Node
from oarlock.rt.buffers import CELL
from oarlock.schedule.steps import Action
from oarlock.schedule.views import Buffer


def append(machine: FrameState, action: Action, spent: list[Buffer]) -> None:
    items, new = action.inputs
    machine.move_or_share([items], action.outputs, spent)
    words = [*machine.contents(new), *map(machine.size, new.shape)]
    machine.attempt(
        "append", machine.cell(action.outputs[0]), machine.function.array(words), len(words)
    )


def length(machine: FrameState, action: Action) -> None:
    (storage,) = action.outputs
    machine.ensure_allocated(storage)
    machine.cell(storage)[1][0] = machine.cell(action.inputs[0].storage)[1]


def item(machine: FrameState, node: Node, action: Action) -> None:
    items, position = machine.cell(action.inputs[0].storage), machine.scalar(action.inputs[1])
    machine.fail_if((position < 0) | (position >= items[1]), "list index out of range", node)
    entry, cell = machine.support("item", items, position), machine.cell(action.outputs[0])
    machine.support("retain", entry[0])
    cell[0], cell[1] = entry[0], entry[1]
    pairs = [(size, (entry + CELL)[axis]) for axis, size in enumerate(node.output.shape)]
    machine.bind_checked(node.binds, pairs, node)


def join(machine: FrameState, node: Node, action: Action) -> None:
    (storage,) = action.outputs
    items, axis = machine.cell(action.inputs[0].storage), node.attrs["axis"]
    rank = node.inputs[0].rank
    shape = machine.function.alloca(rank)
    misfit = machine.support("measure_join", items, -1 if node.attrs["stack"] else axis, shape)
    machine.fail_if(misfit.differs(0), "there are no tensors to join, or they differ", node)
    actual = [shape[index] for index in range(rank)]
    if node.attrs["stack"]:
        actual.insert(axis, items[1])
    machine.bind_checked(node.binds, list(zip(storage.shape, actual, strict=True)), node)
    machine.ensure_allocated(storage)
    machine.support("join", items, axis, storage.dtype.itemsize, machine.cell(storage)[1])
