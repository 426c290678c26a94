"""The `grad` of a leaf, and what Paddle keeps about it in the leaf's `GradNodeAccumulation`.

Python can see neither the node's hooks nor its mark that the gradient has been cleared, after which
a backward pass replaces the gradient rather than adding to it. So both are read from memory,
which `abi.LEAVES` must allow.
"""

import ctypes
from functools import cache, partial
from typing import Any, Final
from weakref import WeakValueDictionary

from paddle.base import core

from oarlock.host import abi, eager, tape, tensors
from oarlock.host.abi import AUTOGRAD_META, HOOK_COUNT, META_NODE, REDUCE_HOOKS, WORD

KEPT: Final = "kept"
ZEROED: Final = "zeroed"
FREED: Final = "freed"
CLEARED: Final = "cleared"
FILLED: Final = "filled"

run_backward = core.eager.run_backward
bump_version = eager.Tensor._bump_inplace_version
all_gradients, gradient_dtypes = core.eager.get_all_grads, core.eager.get_grads_types

_WATCHED_ITEM = (
    "a hook or `retain_grads` watches an item of a list that a tensor's loop has built in "
    "a compiled function, and would miss the gradient of the item's uses within that. "
    "Register the hook in the loop, or let a Python number count the trips"
)

_words: Any = (ctypes.c_uint64 * 2**54).from_address(0)
_bytes: Any = (ctypes.c_uint8 * 2**57).from_address(0)
_ops = core.eager.ops
_refusals: WeakValueDictionary[int, Any] = WeakValueDictionary()  # The hooks, by their nodes.


def node_of(x: Any) -> int:
    """The position of the first word of the node, or 0."""
    meta = _words[id(x) // WORD + AUTOGRAD_META]
    return meta and _words[meta // WORD + META_NODE] // WORD


def is_plain_leaf(x: Any) -> bool:
    """Whether a gradient that reaches the tensor does nothing but go to its `grad`."""
    node = node_of(x)
    return not node or (
        x.is_leaf
        and not _words[node + HOOK_COUNT]
        and _words[node + REDUCE_HOOKS] == _words[node + REDUCE_HOOKS + 1]
    )


def is_plain_parameter(x: Any) -> bool:
    return tensors.is_parameter(x) and abi.LEAVES() and is_plain_leaf(x)


def recipient(x: Any) -> int:
    """Names what cannot be told that `x` has no gradient: an op or a hook. 0 if there is none.

    The outputs of one node of `tape.py` have the same name, since a gradient for any will do.
    """
    node = node_of(x)
    if x.is_leaf:
        return id(x) if node and _words[node + HOOK_COUNT] else 0
    return node if tape.is_bare(x) else id(x)


def is_watched(node: int) -> bool:
    """Whether a hook, or the `paddle.grad` that is running, asks what reaches a node."""
    refusal = _refusals.get(node)
    has_hooks = _words[node + HOOK_COUNT] > (refusal.hook_count if refusal else 0)
    return has_hooks or node in map(node_of, tape.named_by_paddle_grad())


def refusing_hooks(rows: list[Any]) -> list[Any]:
    """The results of one `unbind`, whose gradients are incomplete and so must not be seen."""
    refuse_hooks(rows[0], _WATCHED_ITEM)
    return rows


def refuse_hooks(x: Any, message: str) -> None:
    """Makes a backward pass raise if it finds the tensor watched."""
    if (
        not (x.stop_gradient or x.is_leaf)
        and abi.LEAVES()
        and (node := node_of(x)) not in _refusals
    ):
        hook = partial(tape.run_hook, None, partial(_refuse_if_watched, node, message))
        _refusals[node] = hook
        x._register_grad_hook(hook)
        _refusals[node].hook_count = _words[node + HOOK_COUNT]  # These are the graph's own.


def _refuse_if_watched(node: int, message: str, _: Any) -> None:
    if is_watched(node):
        raise RuntimeError(message)


def is_unmarked(leaf: Any) -> bool:
    node = node_of(leaf)
    return not (node and _bytes[node * WORD + abi.IS_CLEARED])


def accumulates(leaf: Any) -> bool:
    """Whether a backward pass adds to the gradient that the leaf has."""
    return leaf._grad_ivar() is not None and is_unmarked(leaf)


def gradient_of(x: Any) -> Any:
    return x._grad_ivar()


def leave(leaf: Any, old: str, new: Any, mark: str) -> None:
    """Clears the `old` gradient if it is not KEPT, sets the `new` one, and marks it.

    `new` is a tensor, None, ZEROED for zeros, or KEPT for what is left of the old one.
    """
    if old != KEPT:
        leaf.clear_gradient(old == ZEROED)
    if new is None:
        leaf.clear_gradient(False)
    elif type(new) is not str:
        leaf.grad_ = as_gradient(new)
    elif new == ZEROED:
        if leaf._grad_ivar() is None:
            leaf.grad_ = as_gradient(_ops.empty(leaf.shape, leaf.dtype, leaf.place))
            old = KEPT
        if old != ZEROED:
            leaf.clear_gradient(True)
        return
    if mark != KEPT and (node := node_of(leaf)) and leaf.is_leaf:
        _bytes[node * WORD + abi.IS_CLEARED] = mark == CLEARED


def as_gradient(x: Any) -> Any:
    """`x` as Paddle's gradients are: a leaf that does not stop gradients."""
    x.stop_gradient = False
    return x


def as_computed(x: Any) -> Any:
    """On the tape, and no leaf, so that it may be written in place. It leads to no other tensor."""
    with eager.grad_mode(True):
        return tape.hookable(tape.as_leaf(x))


@cache
def _freed_zero(dtype: Any, device: str) -> Any:
    with eager.grad_mode(True):
        zero = _ops.full([], -0.0, dtype, eager.place_of(device))
        zero = _ops.multiply(tape.as_leaf(zero), _ops.full_like(zero, 1, dtype, zero.place))
    run_backward([zero], [], False, None)
    return zero


def on_freed_tape(x: Any) -> Any:
    """The same elements, on a part of the tape that a backward pass has freed."""
    zero, was_enabled = _freed_zero(x.dtype, eager.device_of(x)), eager.is_grad_enabled()
    try:
        eager.set_grad_enabled(True)
        return _ops.add(x, zero)
    finally:
        eager.set_grad_enabled(was_enabled)
