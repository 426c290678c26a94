"""`paddle.Size`, a list whose own methods take only real ints."""

import operator
from typing import Any

from oarlock.capture.polyfills import builtins
from oarlock.capture.rules.container_methods import INDEX, reading, run_method
from oarlock.capture.rules.containers import members, stored
from oarlock.capture.rules.folding import fold, natively
from oarlock.capture.rules.metadata import as_shape
from oarlock.capture.rules.sequences import compare, item
from oarlock.capture.rules.table import (
    add_rule_with,
    method,
    replace,
    rule,
)
from oarlock.capture.state import kinds
from oarlock.capture.state.context import Context
from oarlock.host import tensors


def _join(ctx: Context, name: str, shape: Any, other: Any, /) -> Any:
    if not issubclass(type(other), list | tuple):
        return NotImplemented
    dims, others = stored(ctx, shape), stored(ctx, other)
    joined = dims + others if name == "__add__" else others + dims
    if all(kinds.type_of(size) is int for size in joined):
        return as_shape(joined)
    # Shapes are often joined with tensors or None. An example shows what Paddle makes of that.
    example = natively(getattr(tensors.Size([1]), name), [None])
    return as_shape(joined) if type(example) is tensors.Size else joined


def _repeat(ctx: Context, name: str, shape: Any, count: Any, /) -> Any:
    result = run_method(ctx, method(list, name), reading(INDEX), shape, count)
    return as_shape(result) if type(result) is list else result


def _subscript(ctx: Context, name: str, shape: Any, index: Any, /) -> Any:
    result = item(ctx, method(list, name), shape, index)
    return as_shape(result) if type(index) is slice and type(result) is list else result


_METHODS = {
    "__add__": _join,
    "__radd__": _join,
    "__mul__": _repeat,
    "__rmul__": _repeat,
    "__getitem__": _subscript,
}
for _name, _rule in _METHODS.items():
    if _name in vars(tensors.Size):
        add_rule_with(method(tensors.Size, _name), _rule, _name)
for _name in ("eq", "ne"):
    _slot = method(tensors.Size, f"__{_name}__")
    add_rule_with(_slot, compare, list | tuple, getattr(operator, _name))
replace(method(tensors.Size, "numel"), builtins.prod)


@rule(tensors.Size)
def _make_shape(ctx: Context, sizes: Any = (), /) -> Any:
    dims = members(ctx, sizes)
    if dims is None or any(kinds.type_of(size) is not int for size in dims):
        return fold(ctx, tensors.Size, (sizes,), {})
    return as_shape(dims)
