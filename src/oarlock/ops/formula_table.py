"""The registries of formulas (decompositions) and shape rules, and how a call applies them."""

import inspect
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeVar

from oarlock.graph import Block, Node, Shape, Value, current_builder
from oarlock.ops.calls import PaddleCall, fill_slots, leaves
from oarlock.ops.primitives.base import OperandsRefused

Function = TypeVar("Function", bound=Callable[..., Any])

FORMULAS: dict[str, Callable[..., Any]] = {}
SHAPE_RULES: dict[str, Callable[..., list[Shape]]] = {}

# The other spellings that Paddle's C functions accept for their keywords.
ALIASES = {
    "input": "x",
    "other": "y",
    "mat2": "y",
    "tensor": "y",
    "dim": "axis",
    "dims": "axis",
    "dim1": "axis1",
    "dim2": "axis2",
    "keepdims": "keepdim",
    "values": "value",
}


class Declined(Exception):
    """A formula does not cover these arguments, so the call stays with Paddle's kernel."""


def only_if(covered: bool) -> None:
    if not covered:
        raise Declined


def formula(*kernels: str) -> Callable[[Function], Function]:
    """Registers a function of a kernel's own arguments that gives its result in primitives.

    It also serves the kernel's in-place twin and its `out=` form. Whatever it returns beyond the
    kernel's results is the new contents of the arguments that the kernel writes to.
    """
    return _registering(FORMULAS, kernels)


def shape_rule(*kernels: str) -> Callable[[Function], Function]:
    """Registers a function of a kernel's own arguments that gives the shapes of its results.

    It is for sizes that are symbols, where there is no formula or that assumes too much of them.
    """
    return _registering(SHAPE_RULES, kernels)


def _registering(table: dict[str, Any], kernels: Sequence[str]) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        if taken := table.keys() & kernels:
            raise ValueError(f"{taken} are registered already")
        table.update(dict.fromkeys(kernels, function))
        return function

    return register


def formula_for(kernel: str) -> Callable[..., Any] | None:
    return FORMULAS.get(kernel) or FORMULAS.get(kernel.removesuffix("_"))


@cache
def _accepts(function: Callable[..., Any], count: int, keywords: tuple[str, ...]) -> bool:
    try:
        inspect.signature(function).bind(*range(count), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def applied(function: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """What a formula or a shape rule gives for a kernel's arguments, or else raises Declined.

    It declines arguments that it has no parameters for, and operands that a primitive refuses.
    Any other exception is a fault of the function.
    """
    kwargs = {ALIASES.get(key, key): kwargs[key] for key in kwargs if key not in ("name", "out")}
    if not _accepts(function, len(args), tuple(kwargs)):
        ends_in_name = bool(args) and isinstance(args[-1], str | None)  # As public functions do.
        only_if(ends_in_name and _accepts(function, len(args) - 1, tuple(kwargs)))
        args = args[:-1]
    try:
        return function(*args, **kwargs)
    except OperandsRefused as refusal:
        raise Declined from refusal


def expand(call: PaddleCall, inputs: Sequence[Value]) -> tuple[list[Node], list[Value]] | None:
    """The nodes and outputs that a call stands for. They are added to no block."""
    function = formula_for(call.op.name)
    if function is None:
        return None
    args, kwargs = fill_slots((call.args, call.kwargs), inputs)
    builder = current_builder()
    assumed = len(builder.graph.conditions)
    try:
        with builder.inside(Block()) as block:
            values = leaves(applied(function, args, kwargs))
    except Declined:
        del builder.graph.conditions[assumed:]
        return None
    written = [value for position, value in enumerate(values) if position not in call.results]
    outputs = [values[position] for position in call.results]
    return block.nodes, outputs + written[: len(call.writes)]
