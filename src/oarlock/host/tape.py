"""A node on Paddle's tape whose backward is a Python function, and which is as safe as an op's.

Paddle's one such node is that of `PyLayer`, and it has five faults that are mended here.

- After `backward()` the node forgets its context, and whatever touches it next kills the process.
  So the node has one more input, whose hook runs right after it and puts the context back.
- It ignores what the hooks of its outputs return. So each output goes through a `reshape`.
- An absent gradient kills the process if an op is to take it. So an op gets negative zeros, which
  add to nothing, and which a node of this kind behind a `reshape` takes for no gradient again.
  The caller sees to it that such an op gets a real gradient as well.
- It refuses a gradient for an argument that `paddle.grad` has no use for, and does not say which
  those are. It judges a list by its first item, so all inputs are in one, behind a blank.
- Every error becomes an OSError. So a stale tensor is reported by an ordinary op upstream, and
  any other error is put back by `_restore_in_caller`. That matters most for KeyboardInterrupt: a
  signal that arrives while Paddle's engine runs is handled in the next callback.
"""

import ctypes
import dis
import inspect
import sys
from collections import deque
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import cache, partial
from types import FrameType, FunctionType
from typing import Any, TypeAlias, TypeVar

import numpy as np
import paddle
from paddle.base import core

from oarlock.graph import DType
from oarlock.host import eager
from oarlock.host.abi import CONTEXT_NODE, NODE_CONTEXT, word_at

PullBack: TypeAlias = Callable[[Sequence[Any]], Sequence[Any]]
"""From the gradients of the outputs to those of the inputs. None stands for no gradient."""

_Function = TypeVar("_Function")
_RESUME_AFTER_YIELD_FROM = 2  # The argument with which `RESUME` does not run signal handlers.

_ops = core.eager.ops
_PADDLE_GRAD = inspect.unwrap(paddle.grad).__code__
_BACKWARDS = [inspect.unwrap(f).__code__ for f in (eager.Tensor.backward, paddle.autograd.backward)]
_keep = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))
_release = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_DecRef", ctypes.pythonapi))

_unused: deque[tuple[Any, Any]] = deque(maxlen=16)
_sent_zeros: set[int] = set()  # The nodes to which zeros are on their way, for no gradient.

precondition: ContextVar[Callable[[], None] | None] = ContextVar("precondition", default=None)
"""A node that is made while this is set calls it before going backward. It may raise."""

run_partial_grad = core.eager.run_partial_grad
apply_pylayer = vars(core.eager.PyLayer)["apply"]
recompute = sys.modules["paddle.distributed.fleet.recompute.recompute"].recompute


def _uninterrupted_entry(function: _Function) -> _Function:
    """Keeps CPython from running signal handlers on entry, where no `try` can cover them.

    They run after the function's first call, or in a later function.
    """
    assert isinstance(function, FunctionType)
    code = bytearray(function.__code__.co_code)
    entry = next(x for x in dis.get_instructions(function) if x.opname == "RESUME")
    code[entry.offset + 1] = _RESUME_AFTER_YIELD_FROM
    function.__code__ = function.__code__.replace(co_code=bytes(code))
    return function


def _restore_in_caller(error: BaseException) -> None:
    """Has Paddle's caller see this error. Call it from the callback that is about to raise it.

    What a trace function raises replaces the exception in flight, and ends the tracing. A debugger
    that is tracing already is left alone.
    """
    caller = sys._getframe(1).f_back
    if caller is None or sys.gettrace() is not None:
        return
    pending = [error]

    def replace(frame: FrameType, event: str, _: Any) -> None:
        if event == "exception":
            # The old traceback would keep the saved tensors alive.
            raise pending.pop().with_traceback(None)
        sys.settrace(None)

    caller.f_trace = replace
    sys.settrace(lambda *_: None)


class StaleTensor(RuntimeError):
    """A tensor that the backward pass reads has been changed in place, or freed."""


class _FreedGraph(StaleTensor, SystemError):
    """Eager raises a SystemError for it."""


class _TapeEntry:
    """A node's state. Not a list or a tuple, in which Paddle would take the tensors for inputs."""

    __slots__ = ("anchor", "canary", "inputs", "outputs", "precondition", "pull_back")

    anchor: Any
    inputs: Sequence[Any]
    outputs: Sequence[Any]
    precondition: Callable[[], None] | None
    pull_back: PullBack
    canary: Any

    @_uninterrupted_entry  # With no call in it, it cannot swallow a KeyboardInterrupt.
    def __del__(self, unused: Any = _unused) -> None:  # At exit, the module's names go first.
        if self.anchor is not None:  # Nothing went backward, so the next node may have these.
            unused += [(self.anchor, self.canary)]


class CompiledNode(paddle.autograd.PyLayer):
    @staticmethod
    def forward(ctx: Any, entry: _TapeEntry, *_: Any) -> Any:
        ctx.entry, ctx.materialize_grads = entry, False
        outputs, entry.outputs = entry.outputs, ()
        return tuple(outputs)


@_uninterrupted_entry
def _backward(ctx: Any, *grads: Any) -> Any:
    try:
        return _input_gradients(ctx, grads)
    except BaseException as error:
        _restore_in_caller(error)
        raise


def _input_gradients(ctx: Any, grads: Sequence[Any]) -> list[Any]:
    entry = ctx.entry
    if (anchor := entry.anchor) is not None:
        hook = partial(_after_backward, ctx)
        entry.anchor = None  # Its hook holds the context.
        anchor._register_grad_hook(hook)
    if entry.precondition:
        entry.precondition()
    if _sent_zeros and (node := word_at(id(ctx) + CONTEXT_NODE).value) in _sent_zeros:
        _sent_zeros.discard(node)
        grads = tuple(map(_unless_negative_zeros, grads))
    try:
        results = entry.pull_back(grads)
    except StaleTensor:
        if is_within_paddle_grad():  # It would not run the canary's op.
            raise
        entry.canary._bump_inplace_version()
        results = [x if x is None else _zeros_unless_leaf(x) for x in entry.inputs]
    return [None, _zero(), *map(_harmless, results, entry.inputs), None]


# Paddle calls this method of the context. Its own would be a frame outside the `try`.
CompiledNode._backward_function.backward = _backward
_OWN_NODE = f"GradNodePyLayer_{CompiledNode.__name__}"


def grad_fn(x: Any) -> Any:
    """`x.grad_fn`, without the leaked reference that would keep the tape behind `x` for ever."""
    node = x.grad_fn
    if node is not None and _grad_fn_leaks():
        _release(node)
    return node


@cache
def _grad_fn_leaks() -> bool:
    with eager.grad_mode(True):
        x = _ops.exp(as_leaf(_zero()))
    node = x.grad_fn
    before = sys.getrefcount(node)
    return x.grad_fn is node and sys.getrefcount(node) > before


def _harmless(grad: Any, x: Any) -> Any:
    if grad is not None or x is None or x.is_leaf or is_bare(x):
        return grad
    if node := _own_node_behind(x):
        _sent_zeros.add(node)
    return _ops.full(x.shape, -0.0, x.dtype, x.place)


def is_bare(x: Any) -> bool:
    """Whether a tensor that is no leaf is the output of a node of this module."""
    return grad_fn(x).name() == _OWN_NODE


def _own_node_behind(x: Any) -> int:
    node = grad_fn(x)
    while node is not None and node.name() == "ReshapeGradNode":
        node = node.next_functions[0]
    return node.node_ptr() if node is not None and node.name() == _OWN_NODE else 0


def needs_defined_grad(x: Any) -> bool:
    """Whether an op would take zeros sent to `x` for a real gradient."""
    return not (x.is_leaf or _own_node_behind(x))


def _zeros_unless_leaf(x: Any) -> Any:
    return None if x.is_leaf else paddle.zeros_like(x)


def _unless_negative_zeros(grad: Any) -> Any:
    if grad is None or 0 in grad.shape or grad._getitem_from_offset(0):
        return grad
    elements = grad.numpy()
    is_absent = elements.dtype.kind == "f" and not elements.any() and np.signbit(elements).all()
    return None if is_absent else grad


def _freed(grads: Sequence[Any]) -> Sequence[Any]:
    raise _FreedGraph("the graph is freed; pass retain_graph=True to the first backward")


@_uninterrupted_entry
def _after_backward(ctx: Any, _: Any) -> None:
    try:
        _restore_context(ctx)
        caller = sys._getframe(1)  # Paddle tells the node nothing of `retain_graph`.
        if caller.f_code in _BACKWARDS and not caller.f_locals["retain_graph"]:
            entry = ctx.entry
            entry.pull_back, entry.inputs = _freed, [None] * len(entry.inputs)
            entry.precondition = None
    except BaseException as error:
        _restore_context(ctx)
        _restore_in_caller(error)
        raise


def _restore_context(ctx: Any) -> None:
    place = word_at(word_at(id(ctx) + CONTEXT_NODE).value + NODE_CONTEXT)
    if not place.value:
        _keep(ctx)
        place.value = id(ctx)


@cache
def _zero() -> Any:
    return eager.filled((), 0, DType.FLOAT32)


@cache
def _blank() -> Any:
    """A tensor that has never been asked about gradients, and so has no state for them."""
    return eager.filled((), 0, DType.FLOAT32)


def as_leaf(x: Any) -> Any:
    leaf = x.detach()
    leaf.stop_gradient = False
    return leaf


def attach_bare(inputs: Sequence[Any], outputs: Sequence[Any], pull_back: PullBack) -> Any:
    """The outputs, on the tape. Grad mode must be on, and each input need a gradient.

    `pull_back` must not hold the outputs themselves. It is dropped once it can run no more.
    The caller must have asked `abi.PYLAYERS`.
    """
    entry = _TapeEntry()
    entry.anchor = None  # In case of an interrupt.
    entry.inputs, entry.outputs, entry.pull_back = inputs, outputs, pull_back
    entry.precondition = precondition.get()
    try:
        entry.anchor, entry.canary = _unused.pop()
    except IndexError:
        entry.anchor, entry.canary = as_leaf(_zero()), _ops.exp(as_leaf(_zero()))
    # Of what becomes ready together, the engine runs the last leaf first, and the first op.
    return CompiledNode.apply(entry, [_blank(), entry.canary, *inputs, entry.anchor])


def add_hook(x: Any, hook: Callable[[Any], Any]) -> None:
    """The hook heeds the `precondition`, and raises, as a node of this module does."""
    x._register_grad_hook(partial(run_hook, precondition.get(), hook))


@_uninterrupted_entry
def run_hook(check: Callable[[], None] | None, hook: Callable[[Any], Any], grad: Any) -> Any:
    try:
        if check:
            check()
        return hook(grad)
    except BaseException as error:
        _restore_in_caller(error)
        raise


def on_memory_of(view: Any, x: Any) -> Any:
    """`view`, with the place on the tape of `x`, which has the same elements."""
    if 0 in x.shape:
        return x
    twin = x[...]  # It shares the state of autograd. A backward pass may yet read `x` itself.
    view._share_underline_tensor_to(twin)
    return twin


def hookable(bare: Any) -> Any:
    """A view of a node's output, whose hooks can change its gradient."""
    return _ops.reshape(bare, bare.shape)


def on_tape(x: Any) -> Any:
    """A contiguous twin whose gradient goes to `x`, which for now still has `stop_gradient` set."""
    x.stop_gradient = False
    with eager.grad_mode(True):
        twin = x.clone()
    x.stop_gradient = True
    return twin


def leads_to(sources: Sequence[Any], targets: Sequence[Any]) -> bool:
    """Whether the tape has a path from one of the sources to another of the targets."""
    starts = [node for x in sources if not x.is_leaf for node in grad_fn(x).next_functions]
    if not starts:
        return False
    with eager.grad_mode(True):
        twins = [x.clone() for x in targets if not x.stop_gradient]
    ends = {grad_fn(x).next_functions[0].node_ptr() for x in twins}
    return not ends.isdisjoint(reached_from(starts))


def reached_from(nodes: Sequence[Any]) -> set[int]:
    """The addresses of these nodes of the tape, and of all that they pass gradients to."""
    pending, seen = list(nodes), set()
    while pending:
        node = pending.pop()
        if node is not None and (address := node.node_ptr()) not in seen:
            seen.add(address)
            pending += node.next_functions
    return seen


def _paddle_grad_frame() -> Any:
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_code is not _PADDLE_GRAD:
        frame = frame.f_back
    return frame


def is_within_paddle_grad() -> bool:
    return _paddle_grad_frame() is not None


def named_by_paddle_grad() -> list[Any]:
    """The tensors at which the `paddle.grad` that is running reads or stops the gradient."""
    frame = _paddle_grad_frame()
    return [*frame.f_locals["inputs"], *frame.f_locals["no_grad_vars"]] if frame else []


def gradients(
    outputs: Sequence[Any],
    seeds: Sequence[Any],
    targets: Sequence[Any],
    create_graph: bool,
    stops: Sequence[Any] = (),
) -> list[Any]:
    """`paddle.grad`, which would kill the process if it ran within itself."""
    if is_within_paddle_grad():
        raise RuntimeError(
            "this derivative of a host call needs `paddle.grad`, which Paddle cannot run within "
            'itself. Use `backward()`, or pass backend="paddle" to `to_static`'
        )
    return paddle.grad(outputs, targets, seeds, True, create_graph, True, True, stops)


def backward(outputs: Sequence[Any], seeds: Sequence[Any]) -> None:
    core.eager.run_backward(list(outputs), list(seeds), False, None)
