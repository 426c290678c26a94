"""The table of rules. A rule takes the context and the arguments of the call that it stands for.

It returns the result, or a `TailCall` to continue with, or FOLLOW to leave the call to the general
means. Before it raises `Unsupported` or `Fork` it has changed nothing.
"""

import traceback
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from oarlock.capture.state.context import Context, TailCall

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
    def redirect(ctx: Context, /, *args: Any, **kwargs: Any) -> TailCall:
        return TailCall(polyfill, (*first, *args), kwargs)

    add_rule(function, redirect)


def rule_within(callers: Collection[str], *functions: Any) -> Callable[[_R], _R]:
    """A rule for the calls that these functions of a library make, each named in full.

    It comes before a general rule, which has to be in the table already.
    """

    def add(function: Any, body: Rule, general: Rule | None) -> None:
        def by_caller(ctx: Context, /, *args: Any, **kwargs: Any) -> Any:
            result = body(ctx, *args, **kwargs) if _caller(ctx) in callers else FOLLOW
            return general(ctx, *args, **kwargs) if general and result is FOLLOW else result

        add_rule(function, by_caller)

    def register(body: _R) -> _R:
        for function in functions:
            add(function, body, RULES.pop(id(function), None))
        return body

    return register


def _caller(ctx: Context) -> str | None:
    frame = next((f for f in reversed(ctx.frames) if not f.routine.is_polyfill), None)
    if frame is None or not frame.routine.is_library:
        return None
    return f"{frame.scope.globals.get('__name__')}.{frame.routine.code.co_qualname}"


def is_refusal_of_arguments(error: TypeError) -> bool:
    """Whether a rule that was just called did not take its arguments, rather than failed."""
    entries = list(traceback.walk_tb(error.__traceback__))[1:]
    return all(frame.f_globals is globals() for frame, _ in entries)


def method(cls: type, name: str) -> Any:
    """A method as attribute lookup finds it, before it is bound."""
    return vars(cls)[name]
