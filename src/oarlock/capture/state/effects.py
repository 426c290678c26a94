"""The effects of a trace that the heap's journal does not hold. They follow the graph's run."""

import threading
from typing import Any

import numpy as np

from oarlock.capture.breaks import Unsupported
from oarlock.capture.state.inputs import Inputs
from oarlock.capture.state.values import Storage, SymbolicTensor
from oarlock.graph import sizes
from oarlock.host import tensors as host
from oarlock.ops.operands import Operand

UNCHANGED = "unchanged"
_log = threading.local()


class Effects:
    """Writes to input tensors, changes of global settings, and deferred calls."""

    def __init__(self, inputs: Inputs) -> None:
        self.inputs, self.heap = inputs, inputs.heap
        self.written_inputs: dict[Storage, Operand] = {}  # With their first contents.
        self.versioned_inputs: set[Storage] = set()  # Written in a way that the tape notices.
        self.started_inputs: list[Storage] = []  # Those given `stop_gradient = False`.
        self.made_contiguous: list[Storage] = []  # The inputs that `contiguous` moves.
        self.modes: dict[str, Any] = {"grad": UNCHANGED}  # Global settings.
        self.heap.anchors.append(self.modes)
        self.events: list[Any] = []  # Calls to make once the graph has run: prints and warnings.
        self.logs_in_graph = False
        self.finalizable: list[Any] = []  # See `state.lifetimes`.

    def defer(self, function: Any, /, *args: Any, **kwargs: Any) -> None:
        """Defers a call whose caller does not matter until the graph has run."""
        self.events.append((_call, function, args, kwargs))

    def write(self, storage: Storage, contents: Operand) -> None:
        if storage.origin and storage not in self.written_inputs:
            self.written_inputs[storage] = storage.contents
            self.heap.anchors.append(storage)
        self.heap.touch(storage).contents = contents

    def check_write(self, storage: Storage, is_taped: bool) -> None:
        if not storage.origin:
            return
        if is_taped and self.inputs.request.least_size:  # A file has no tape around it.
            reason = f"an op in place puts `{storage.origin.path}` on the tape"
            raise Unsupported("autograd-state", reason)
        if storage in self.made_contiguous:
            reason = f"`{storage.origin.path}` is written after `contiguous` has moved it"
            raise Unsupported("aliased-write", reason)
        if self.inputs.speculation_log.has("inputs-overlap"):
            reason = f"`{storage.origin.path}` is written, and shares memory with another input"
            raise Unsupported("overlapping-inputs", reason)

    def move_input(self, storage: Storage, others: set[SymbolicTensor]) -> None:
        """Defers `contiguous` of an input past the graph. Only a write or a view could tell."""
        is_shared = any(storage in x.storage.aliases for x in others)
        if is_shared or self.heap.is_forked or storage in self.written_inputs:
            raise Unsupported("aliased-write", "`contiguous` moves an argument to new memory")
        self.made_contiguous.append(storage)

    def guard_written_inputs(self) -> None:
        """Guards that no written input overlaps an input or an array, which would miss writes."""
        if not self.written_inputs:
            return
        inputs = [x for _, x in self.inputs.tensors.values()]
        facts = [(_fixed_bytes(x), x.storage in self.written_inputs) for x in inputs]
        arrays = [entry for entry in self.heap.outside.values() if type(entry.value) is np.ndarray]
        reals = [real for real, _ in self.inputs.tensors.values()]
        if host.overlap(reals, facts, [entry.value for entry in arrays]):
            self.inputs.speculation_log.restart("inputs-overlap")
        constant = self.inputs.guards.constant
        codes = ", ".join(x.origin.code for x in inputs if x.origin)
        array_codes = ", ".join(entry.origin.code for entry in arrays)
        test = f"not {constant(host.overlap)}([{codes}], {constant(facts)}, [{array_codes}])"
        self.inputs.guards.require(test, "no input that is written shares memory with another")


def log_event(*event: Any) -> None:
    """Logs, as a graph runs, a deferred call that only some of its paths make."""
    vars(_log).setdefault("events", []).append(event)


def take_log() -> list[Any]:
    """The events that the graph which just ran on this thread came across."""
    return vars(_log).pop("events", [])


def _call(function: Any, args: Any, kwargs: Any) -> None:
    function(*args, **kwargs)


def _fixed_bytes(tensor: SymbolicTensor) -> int | None:
    """The byte count of a contiguous input, if the graph accepts no other."""
    value = tensor.first_value
    count = sizes.product(value.shape)
    if tensor.operand.strides is None and isinstance(count, int):
        return count * value.dtype.itemsize
    return None
