"""Whether the value of an argument may have become a constant of a trace.

A trace can assume only what its guards test, so they show every value that it has been specialised
to: in `f(x, "text")` it is the guard `text == "text"`.
"""

import types
from collections.abc import Iterable

import paddle

from oarlock.capture.guards import expr
from oarlock.capture.guards.guard_set import VARIABLE, Guards

_OF_STRUCTURE = (expr.Is, expr.HasType, expr.HasLength, expr.HasKey, expr.IsFalse)
_OF_IDENTITY = (expr.Distinct, expr.Unwritten)
# Their attributes are code, settings and sizes.
_NOT_DATA = (
    *(paddle.Tensor, paddle.nn.Layer, paddle.optimizer.Optimizer),
    *(type, types.FunctionType, types.MethodType, types.ModuleType),
)


def tests_values_of(guards: Guards, arguments: Iterable[str]) -> bool:
    """Whether a guard tests text, a number or an array that it reaches from these variables.

    The lengths of containers count as structure, as do the keys of dicts if they are identifiers.
    """
    tainted = set(arguments)
    for check in guards.lines:
        code = check.code
        if tainted.isdisjoint(VARIABLE.findall(str(code))):
            continue
        if check.name:
            if not guards.paths[check.name].startswith("len("):
                tainted.add(check.name)
        elif type(code) is expr.HasType and _has_settings(guards, code):
            tainted.discard(code.subject)
        elif type(code) is expr.Is and code.other in guards.namespace:  # A class or a function.
            tainted.discard(str(code.subject))
        elif type(code) is expr.Alike and code.constant in guards.namespace:
            constant = guards.namespace[code.constant]
            if guards.paths.get(str(code.subject), "").startswith("keys of "):
                constant = tuple(k for k in constant if not (type(k) is str and k.isidentifier()))
            if _holds_data(constant):
                return True
        elif not isinstance(code, _OF_STRUCTURE + _OF_IDENTITY):
            return True
    return False


def _has_settings(guards: Guards, test: expr.HasType) -> bool:
    """Whether the object's attributes are part of the program. A function's closure may be data."""
    cls = guards.namespace[test.cls]
    if guards.paths.get(str(test.subject)) == "self" and cls.__module__ not in (
        "builtins",
        "numpy",
    ):
        return True
    return issubclass(cls, _NOT_DATA) and cls is not types.FunctionType


def _holds_data(constant: object) -> bool:
    if type(constant) is tuple:
        return any(map(_holds_data, constant))
    return not issubclass(type(constant), (bool, types.NoneType, paddle.dtype, *_NOT_DATA))
