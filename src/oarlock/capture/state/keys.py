"""The keys of dicts and the members of sets, which real containers have to hash."""

from typing import Any

from oarlock.capture.breaks import Unsupported
from oarlock.capture.state import kinds, numbers
from oarlock.capture.state.context import Context
from oarlock.capture.state.objects import lookup
from oarlock.capture.state.values import SymbolicScalar, SymbolicTensor, TensorName


def as_key(ctx: Context, key: Any) -> Any:
    """The key as a real dict can hash and compare it, with no code of the user's."""
    if type(key) is str:
        return key
    key = ctx.resolve(key)
    if type(key) is SymbolicScalar:
        return numbers.specialize(ctx, key)
    if type(key) is TensorName:
        raise Unsupported("varying-value", "the name of a tensor is a key")
    if kinds.is_atom(key) or kinds.is_pinned(key):
        return key
    cls = type(key)
    if cls is SymbolicTensor or all(
        lookup(ctx, cls, name) is getattr(object, name) for name in ("__hash__", "__eq__")
    ):
        ctx.heap.identify(key)
        return key
    if (
        lookup(ctx, cls, "__hash__") is tuple.__hash__
        and (parts := kinds.parts_of(key)) is not None
    ):
        return kinds.assemble(cls, [as_key(ctx, part) for part in parts])
    if lookup(ctx, cls, "__hash__") is None:
        raise Unsupported("raises", f"a {cls.__name__} cannot be a key")
    raise Unsupported("unknown-function", f"a {cls.__name__} is a key, and has its own `__hash__`")


def is_new(ctx: Context, key: Any) -> bool:
    """Whether the key holds an object made in this call, so that no older container has it."""
    if type(key) is tuple:
        return any(is_new(ctx, part) for part in key)
    if type(key) is SymbolicTensor:
        return not key.origin and not key.storage.links
    return ctx.heap.is_mutable(key)


def key_code(ctx: Context, key: Any) -> tuple[str, Any]:
    """An expression for a key of an outside container, and the real key."""
    if kinds.is_constant(key):
        return ctx.guards.constant(key), key
    if type(key) is SymbolicTensor and key.origin:
        return key.origin.code, ctx.inputs.real_tensors[key]
    if type(key) is tuple:
        codes, parts = zip(*(key_code(ctx, part) for part in key), strict=True)
        return f"({', '.join(codes)},)", parts
    if entry := ctx.heap.entry(key):
        return entry.origin.code, key
    raise Unsupported("outside-state", "a key of an older container may or may not be in it")
