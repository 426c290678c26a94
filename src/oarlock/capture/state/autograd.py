"""The state of autograd in a trace, and the backward guards.

Those guard what a PyLayer's backward or a hook reads, later in eager than in a trace. If the same
call goes on to change it, the PyLayer or the hook is left to Paddle. If it is changed after the
call, the backward pass raises.
"""

import collections
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from oarlock.capture.breaks import Break, Unsupported
from oarlock.capture.polyfills.markers import ABSENT
from oarlock.capture.state import kinds, layout
from oarlock.capture.state.speculation import Site
from oarlock.capture.state.values import SymbolicTensor
from oarlock.graph import Value
from oarlock.host import abi, tape
from oarlock.host import gradients as host
from oarlock.host.gradients import CLEARED, FILLED, KEPT, ZEROED
from oarlock.ops.operands import Operand
from oarlock.ops.taping import before_writes

if TYPE_CHECKING:
    from oarlock.capture.state.context import Context

MEMBERS: Any = object()
"""The key for all that a list, a set, a deque, an array or a storage holds."""

_ACCESSORS = ("__getattr__", "__getitem__", "saved_tensor")
_STALE = (
    "{} has changed since the forward pass, which is when a compiled PyLayer's backward or hook "
    "reads it. Set it before the call, keep it in a tensor that `set_value` changes, or apply the "
    "PyLayer or register the hook in a function marked `force_dynamic`"
)


class Read(NamedTuple):
    """One read. `key` is a dict's key, a class attribute's name, a descriptor or MEMBERS."""

    owner: Any
    key: Any
    value: Any
    words: str
    call: Hashable  # Whose backward it is.


class BackwardGuards:
    """One call's guards that those reads are unchanged when its backward pass runs."""

    def __init__(self) -> None:
        self.seen: list[tuple[Any, Any, str, Any]] = []  # The call itself may go backward.

    def run(self, run: Callable[..., Any], *inputs: Any) -> Any:
        token = tape.precondition.set(self._check)
        try:
            return run(*inputs)
        finally:
            tape.precondition.reset(token)

    def start(self, *places: tuple[Any, Any, str]) -> None:
        """Takes the owner, key and words of each read, once the call's own writes are done."""
        self.seen = [(owner, key, words, _look(owner, key)) for owner, key, words in places]

    def _check(self) -> None:
        for owner, key, words, before in self.seen:
            if (now := _look(owner, key)) is not before and not kinds.same_atom(now, before):
                raise RuntimeError(_STALE.format(words))


class AutogradState:
    """The leaves of a trace, the slots of their gradients, and the backward passes it traces."""

    def __init__(self, ctx: "Context") -> None:
        self.ctx = ctx
        self.leaves: list[SymbolicTensor] = []  # Not inputs, and given `stop_gradient = False`.
        self.leaf_sites: dict[Value, Site] = {}  # Where each of those became a leaf.
        self.gradients: dict[SymbolicTensor, list[Any]] = {}  # See `state.gradients`.
        self.original_gradients: dict[SymbolicTensor, SymbolicTensor] = {}
        self.gradient_values: set[Value] = set()  # What has been the `grad` of a leaf.
        self.has_run_backward = False
        self.freed_values: set[Value] = set()  # What `backward` has gone through, on any path.
        self.handles: list[Any] = []  # What rules hand to polyfills, which know it by position.
        self.partial_backward: Hashable = None  # A backward being traced without some gradients.
        self.open_backwards: list[tuple[int, Hashable]] = []  # The depth and the call of each.
        self.backward_reads: dict[tuple[int, Any], Read] = {}

    def slot(self, tensor: SymbolicTensor) -> list[Any]:
        """The arguments `old`, `new` and `mark` of `leave`."""
        ctx = self.ctx
        if tensor not in self.gradients:
            if ctx.request.sizes_are_free:
                raise Unsupported("autograd-state", "a saved program has no gradients")
            if not abi.LEAVES() or (ctx.heap.is_forked and not tensor.origin):
                reason = "the gradient of this tensor cannot be followed"
                raise Unsupported("autograd-state", reason)
            ctx.heap.identify(tensor)
            self.gradients[tensor] = [KEPT, KEPT if tensor.origin else None, KEPT]
            ctx.heap.anchors.append(self.gradients[tensor])
        return self.gradients[tensor]

    def settled(self, tensor: SymbolicTensor) -> list[Any]:
        """What the slot holds on this path. It forks, so it has to come before any change."""
        return [self.ctx.resolve(item) for item in self.slot(tensor)]

    def store(self, tensor: SymbolicTensor, *items: Any) -> None:
        self.ctx.heap.touch(self.gradients[tensor])[:] = items

    def original_gradient(self, tensor: SymbolicTensor) -> Any:
        grad = self.ctx.inputs.ask(host.gradient_of, tensor, "{}.grad")
        if type(grad) is SymbolicTensor:
            self.original_gradients[tensor] = grad
            self.gradient_values.add(grad.first_value)
        elif grad is not None:
            raise Unsupported("autograd-state", "a gradient is not dense")
        return grad

    def accumulates(self, tensor: SymbolicTensor) -> bool:
        old, new, mark = self.settled(tensor)
        if new is None or new is ZEROED or mark is CLEARED or (new is KEPT and old is ZEROED):
            return False
        if mark is FILLED or not tensor.origin:
            return True
        ask = self.ctx.inputs.ask
        if new is KEPT:
            return ask(host.accumulates, tensor, "whether {} has a gradient to add to")
        return ask(host.is_unmarked, tensor, "whether {}.grad is not cleared")

    def is_leaf_lost(self, old: Operand, new: Operand) -> bool:
        place = before_writes(old.value)
        is_leaf = place in self.leaf_sites and not old.stop_gradient
        return is_leaf and before_writes(new.value) is not place

    def note_read(self, owner: Any, key: Any, value: Any, words: str = "") -> Any:
        """Records a read if a backward is being traced, and returns the value."""
        if not self.open_backwards or not self._is_users():
            return value
        name = key if type(key) is str else getattr(key, "__name__", "an item")
        if name == "container" and self.ctx.frames[-1].routine.is_library:
            name = "saved_tensor()"
        words, call = words or f"`{name}`", self.open_backwards[0][1]
        self.backward_reads.setdefault((id(owner), key), Read(owner, key, value, words, call))
        if issubclass(type(value), list | set | collections.deque | np.ndarray):
            self.note_read(value, MEMBERS, None, words)
        for item in value if type(value) in (tuple, list) else [value]:
            if type(item) is SymbolicTensor:
                self.note_read(item.storage, MEMBERS, None, words)
        return value

    def _is_users(self) -> bool:
        """Whether the user's code reads. Paddle's state, such as `auto_cast`, differs by design."""
        for frame in reversed(self.ctx.frames[self.open_backwards[0][0] :]):
            routine = frame.routine
            if not (routine.is_polyfill or routine.code.co_name in _ACCESSORS):
                return not routine.is_library
        return False

    def before_write(self, owner: Any, key: Any, value: Any = MEMBERS) -> None:
        read = self.backward_reads.get((id(owner), key)) if self.backward_reads else None
        if read and not self.open_backwards and not kinds.same_atom(read.value, value):
            reason = f"a backward or a hook reads {read.words}, which the call then changes"
            cause = Break("autograd-state", reason, self.ctx.user_location())
            self.ctx.speculation_log.restart("real-call", read.call, reason=cause)


def _look(owner: Any, key: Any) -> Any:
    if key is MEMBERS:
        return owner.tobytes() if isinstance(owner, np.ndarray) else tuple(layout.items_of(owner))
    if issubclass(type(owner), dict):
        return dict.get(owner, key, ABSENT)
    if type(key) is str:
        return kinds.class_dict(owner).get(key, ABSENT)
    return layout.get_field(owner, key)
