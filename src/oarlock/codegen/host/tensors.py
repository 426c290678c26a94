"""Generates the parts of an entry point where tensors cross: inputs, results and host calls."""

from collections.abc import Sequence

from oarlock.artifact.format import HostCallSite
from oarlock.codegen.host.frame_state import FrameState
from oarlock.graph import DType, Graph, Node, Size, sizes
from oarlock.llvm.builder import WORD, Int
from oarlock.rt import interface
from oarlock.rt.buffers import OWNER
from oarlock.rt.checks import pattern_of
from oarlock.rt.interface import BUFFER, DATA, HANDLE, KIND, SHAPE, STRIDES, Service, tensor_at
from oarlock.schedule.steps import Action
from oarlock.schedule.views import BufferKind, View


def check_inputs(machine: FrameState, graph: Graph) -> None:
    declared = list(zip(graph.body.params, graph.inputs, strict=True))
    patterns = [pattern_of(x.dtype, x.shape, how.strides, how.is_number) for x, how in declared]
    _check(machine, machine.inputs, patterns, None)
    pairs: list[tuple[Size, Int]] = []
    for position, (value, passed) in enumerate(declared):
        tensor = tensor_at(machine.inputs, position)
        pairs += _unknown_sizes(value.shape, tensor + SHAPE * WORD)
        if passed.strides:
            pairs += _unknown_sizes(passed.strides, tensor[STRIDES])
        if passed.is_number and passed.symbol:
            pairs += _unknown_sizes([passed.symbol.size], tensor[DATA])
    machine.bind_checked(graph.body.binds, pairs, None)
    for condition in graph.conditions:
        machine.require(condition)


def hand_out(machine: FrameState, views: Sequence[View], tensors: Int) -> None:
    """Describes whole views to the client, each with a reference to its buffer."""
    for position, view in enumerate(views):
        tensor, storage = tensor_at(tensors, position), view.storage
        if len(view.shape) > interface.MOST_RANK:
            raise NotImplementedError(f"a tensor of {len(view.shape)} axes cannot leave a graph")
        tensor[BUFFER], tensor[DATA] = machine.contents(view)
        tensor[KIND] = interface.kind_of(storage.dtype, len(view.shape))
        for word, size in enumerate(view.shape, SHAPE):
            tensor[word] = machine.size(size)
        if view.is_tensor and storage.kind is BufferKind.INPUT:
            given = tensor_at(machine.inputs, storage.origin)
            tensor[STRIDES], tensor[HANDLE] = given[STRIDES], given[HANDLE]
        else:
            tensor[STRIDES] = 0
            tensor[HANDLE] = machine.cell(storage)[0][OWNER] if view.is_tensor else 0
    for view in views:  # Last, since computing a size may fail.
        if view.storage.kind is BufferKind.SHARED:
            machine.support("retain", machine.cell(view.storage)[0])


def host_call(machine: FrameState, node: Node, action: Action) -> None:
    symbols = sorted(sizes.symbols_in(node.attrs) - set(node.binds), key=lambda s: s.serial)
    site, outputs, count = (
        len(machine.host_calls),
        action.outputs,
        len(action.inputs) + len(symbols),
    )
    machine.host_calls.append(HostCallSite(node, symbols))
    arguments = machine.stack_room((count + len(outputs)) * interface.TENSOR_WORDS)
    results = tensor_at(arguments, count)
    for position, symbol in enumerate(symbols, len(action.inputs)):
        number = tensor_at(arguments, position)
        number[BUFFER] = number[STRIDES] = number[HANDLE] = 0
        number[KIND] = interface.kind_of(DType.INT64, is_number=True)
        number[DATA], number[SHAPE] = number + SHAPE * WORD, machine.size(symbol.size)
    hand_out(machine, action.inputs, arguments)
    status = machine.ask(Service.HOST_CALL, site, arguments, count, results, len(outputs))
    machine.leave_if(status.differs(interface.Status.DONE), status)
    pairs: list[tuple[Size, Int]] = []
    for position, storage in enumerate(outputs):
        tensor, cell = tensor_at(results, position), machine.cell(storage)
        cell[0], cell[1] = tensor[BUFFER], tensor[DATA]
        pairs += _unknown_sizes(storage.shape, tensor + SHAPE * WORD)
    _check(machine, results, [pattern_of(x.dtype, x.shape, None, False) for x in outputs], node)
    machine.bind_checked(node.binds, pairs, node)


def _check(machine: FrameState, tensors: Int, patterns: list[list[int]], node: Node | None) -> None:
    function = machine.function
    table = function.module.table(*(word for pattern in patterns for word in pattern))
    wrong = machine.support("check_tensors", tensors, len(patterns), function.address_of(table))
    machine.fail_if(wrong.differs(0), "a result is not of the declared type", node)


def _unknown_sizes(declared: Sequence[Size], words: Int) -> list[tuple[Size, Int]]:
    return [(size, words[axis]) for axis, size in enumerate(declared) if not isinstance(size, int)]
