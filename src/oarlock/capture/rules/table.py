"""The table of rules. A rule takes the context and the arguments of the call that it stands for.

It returns the result, or a `Tail` to continue with, or FOLLOW to leave the call to the general
means. Before it raises `Unsupported` or `Fork` it has changed nothing.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from oarlock.capture.state.context import Context, Tail

Rule = Callable[..., Any]
_R = TypeVar("_R", bound=Rule)

FOLLOW: Any = object()
RULES: dict[int, Rule] = {}
_keys: list[Any] = []  # Keeps each `id` in use.


def add_rule(function: Any, rule: Rule) -> None:
    _keys.append(function)
    RULES[id(function)] = rule


def rule(*functions: Any) -> Callable[[_R], _R]:
    def register(body: _R) -> _R:
        for function in functions:
            add_rule(function, body)
        return body

    return register


def add_rule_with(function: Any, body: Rule, *first: Any) -> None:
    """A rule that several callables share, told apart by its first arguments."""
    add_rule(function, lambda ctx, /, *args, **kwargs: body(ctx, *first, *args, **kwargs))


def replace(function: Any, polyfill: Any, *first: Any) -> None:
    def redirect(ctx: Context, /, *args: Any, **kwargs: Any) -> Tail:
        return Tail(polyfill, (*first, *args), kwargs)

    add_rule(function, redirect)


def is_called_by(ctx: Context, *names: str) -> bool:
    """Whether the call at hand is made by a library's function whose name ends in one of these."""
    routines = (frame.routine for frame in reversed(ctx.frames))
    caller = next((own for own in routines if not own.is_polyfill), ctx.frames[-1].routine)
    return caller.is_library and f".{caller.code.co_qualname}".endswith(
        tuple(f".{n}" for n in names)
    )


def method(cls: type, name: str) -> Any:
    """A method as attribute lookup finds it, before it is bound."""
    return vars(cls)[name]
