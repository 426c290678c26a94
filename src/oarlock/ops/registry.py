"""`OpDef`, all that the compiler knows of a Paddle op, and how a call applies its formula.

The modules of `formulas/` define the ops, each with its facts beside its formula.
"""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Flag, auto
from functools import cache
from types import SimpleNamespace
from typing import Any, NamedTuple, TypeAlias, TypeVar

from oarlock.graph import Block, Node, Shape, Value, current_builder
from oarlock.host.kernels import parameter_names
from oarlock.ops.calls import PaddleCall, fill_slots, leaves
from oarlock.ops.primitives.base import OperandsRefused

Function = TypeVar("Function", bound=Callable[..., Any])
Arguments: TypeAlias = dict[str, Any]
Options: TypeAlias = SimpleNamespace
AxisTest: TypeAlias = Callable[[tuple[int, ...], int], bool]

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


class Safety(Flag):
    """What an op does on bad operands. With no flag, it may trust them and kill the process."""

    UNKNOWN = 0
    SAFE = auto()  # It at worst raises.
    SAFE_IF_FITTING = auto()  # It is safe on operands that are not empty and suit its formula.
    TOTAL = auto()  # Whether it raises does not depend on the elements of its operands.
    ANY_SIZES = auto()  # Nor does it depend on their sizes.


SAFE, SAFE_IF_FITTING, TOTAL = Safety.SAFE, Safety.SAFE_IF_FITTING, Safety.TOTAL
INFALLIBLE = SAFE | TOTAL | Safety.ANY_SIZES


class GradKernel(NamedTuple):
    """An op's `*_grad` kernel. It takes the op's tensors, the result's gradient, and the rest."""

    tensors: int
    takes_result: bool = False  # It comes before its gradient.


@dataclass(slots=True)
class OpDef:
    """The definition of a Paddle op. It has what a probe on made-up operands cannot show.

    A string is the name of a parameter. A function of `...` takes the op's own arguments.
    """

    # How it is compiled and saved.
    formula: Callable[..., Any] | None = None
    is_native_only: bool = False  # Its formula has primitives that no file format has.
    shape_rule: Callable[..., list[Shape]] | None = None
    grad_kernel: GradKernel | None = None
    # The arguments of a program's op, if the C function reads its own as the public API does.
    public_form: Callable[..., tuple[Any, ...]] | None = None
    state: tuple[str, ...] = ()  # A program's op returns these, updated, at the same positions.

    # Its effects.
    grad_mode: bool | None = None  # The mode that it behaves as under, whichever is set.
    writes: Callable[[Arguments], Any] | None = None  # What it writes, though not named in place.
    is_versioned: bool = True  # A write raises the tensor's `inplace_version`.
    draws: Callable[[Arguments], bool] | None = None  # Whether this call of a random op is random.
    dropout_rate: str | None = None  # Its formula takes a `mask`, shaped as the first result.
    learn_together: tuple[str, ...] = ()  # None of these gets a gradient unless all need one.
    tapes_first: bool = False  # Its backward kernel fails unless the first operand is on the tape.
    factors: int = 0  # Given so many tensors or more, its gradient stays on the tape of each.
    reads_only_type: bool = False  # The elements of its first operand do not matter.

    # Its results.
    is_window: bool = False  # They may lie within a larger piece of memory.
    copies_if_needed: bool = False  # They give a view where the strides allow it, else a copy.
    is_reshape: bool = False  # They are views that keep the order of the elements.
    scratch: slice | None = None  # Those that only its own gradient reads. They become None.
    sized_by_data: AxisTest | None = None  # Whether data decides this axis of a result so shaped.
    sizes: Callable[[Arguments], Any] | None = None  # The tensors that it reads for sizes.

    # What a probe must mind, or the process may die.
    safety: Safety = Safety.UNKNOWN
    is_safe_at: Callable[[Sequence[Shape]], bool] | None = None  # For operands of these shapes.
    check: Callable[..., None] | None = None  # Raises what the kernel should, in host calls too.
    refusal: Callable[[Arguments], str | None] | None = None  # Why a call must not be tried.
    safe_integer: int | None = None  # What made-up tensors must be filled with.
    safe_float: float | None = None
    checks_its_sizes: bool = False  # It is worth trying with indices of sizes that may not fit.
    counts: tuple[str, str] | None = None  # Counts, and the tensor whose rows they add up to.
    scores: str | None = None  # The scores of boxes, of which few should be high.
    stand_in: str | None = None  # A faster op to try, with the same arguments and result types.


OP_DEFS: dict[str, OpDef] = {}
_UNKNOWN = OpDef()


def op_def(name: str) -> OpDef:
    """An op's definition. An op in place, such as `add_`, has its twin's unless it has its own."""
    return OP_DEFS.get(name) or OP_DEFS.get(name.removesuffix("_"), _UNKNOWN)


def define(*names: str, **facts: Any) -> None:
    """Sets fields of the `OpDef` of each of these ops. Each field is set once."""
    for name in names:
        definition = OP_DEFS.setdefault(name, OpDef())
        for field, fact in facts.items():
            if getattr(definition, field) != getattr(_UNKNOWN, field):
                raise ValueError(f"the {field} of `{name}` is defined already")
            setattr(definition, field, fact)


def with_legacy(*names: str) -> list[str]:
    return [*names, *(f"legacy.{name}" for name in names)]


def on_axis(which: int) -> AxisTest:
    return lambda shape, axis: which in (axis, axis - len(shape))


def on_every_axis(shape: tuple[int, ...], axis: int) -> bool:
    return True


class Declined(Exception):
    """A formula does not cover these arguments, so the call stays with Paddle's kernel."""


def only_if(covered: bool) -> None:
    if not covered:
        raise Declined


def formula(*names: str, **facts: Any) -> Callable[[Function], Function]:
    """Defines ops by a function of their own arguments that gives their result in primitives.

    It also serves an op's `out=` form. Whatever it returns beyond the op's results is the new
    contents of the arguments that the op writes to. A last parameter `options` takes the rest of
    the arguments, under Paddle's names. The `facts` are other fields of `OpDef`.
    """
    return _defining(names, "formula", facts)


def shape_rule(*names: str, **facts: Any) -> Callable[[Function], Function]:
    """Gives ops a function of their own arguments that gives the shapes of their results.

    It is for sizes that are symbols, where there is no formula or that assumes too much of them.
    """
    return _defining(names, "shape_rule", facts)


def _defining(
    names: Sequence[str], field: str, facts: dict[str, Any]
) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        define(*names, **facts, **{field: function})
        return function

    return register


_signature = cache(inspect.signature)


def with_options(function: Callable[..., Any], args: Sequence[Any], names: Sequence[str]) -> Any:
    """`args`, whose rest goes by its `names` into `options` if the function has that parameter."""
    if "options" not in (parameters := [*_signature(function).parameters]):
        return args
    at = parameters.index("options")
    return *args[:at], Options(**dict(zip(names[at:], args[at:], strict=False)))


@cache
def _accepts(function: Callable[..., Any], count: int, keywords: tuple[str, ...]) -> bool:
    try:
        _signature(function).bind(*range(count), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def applied(function: Callable[..., Any], op: str, args: Sequence[Any], kwargs: Arguments) -> Any:
    """What a formula or a shape rule gives for an op's arguments, or else raises Declined.

    It declines arguments that it has no parameters for, and operands that a primitive refuses.
    Any other exception is a fault of the function.
    """
    kwargs = {ALIASES.get(key, key): kwargs[key] for key in kwargs if key not in ("name", "out")}
    args = with_options(function, args, parameter_names(op))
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
    function = op_def(call.op.name).formula
    if function is None:
        return None
    args, kwargs = fill_slots((call.args, call.kwargs), inputs)
    builder = current_builder()
    assumed = len(builder.graph.conditions)
    try:
        with builder.inside(Block()) as block:
            values = leaves(applied(function, call.op.name, args, kwargs))
    except Declined:
        del builder.graph.conditions[assumed:]
        return None
    written = [value for position, value in enumerate(values) if position not in call.results]
    outputs = [values[position] for position in call.results]
    return block.nodes, outputs + written[: len(call.writes)]
