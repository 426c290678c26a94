"""Whether the value of an argument may have become a constant of a trace.

A trace can assume only what its guards test, so they show every value that it has been specialised
to: in `f(x, "text")` it is the guard `text == "text"`.
"""

import types
from collections.abc import Iterable

import paddle

from oarlock.capture.state import forms
from oarlock.capture.state.guards import VARIABLE, Guards

_OF_STRUCTURE = (forms.Is, forms.HasType, forms.HasLength, forms.HasKey, forms.IsFalse)
_OF_IDENTITY = (forms.Distinct, forms.Unwritten)
# Their attributes are code, settings and sizes.
_NOT_DATA = (
    *(paddle.Tensor, paddle.nn.Layer, paddle.optimizer.Optimizer),
    *(type, types.FunctionType, types.MethodType, types.ModuleType),
)


def tests_values_of(guards: Guards, arguments: Iterable[str]) -> bool:
    """Whether a guard tests text, a number or an array that it reaches from these variables.

    The lengths of containers and the keys of dicts count as structure.
    """
    tainted = set(arguments)
    for check in guards.lines:
        code = check.code
        if tainted.isdisjoint(VARIABLE.findall(str(code))):
            continue
        if check.name:
            path = guards.paths[check.name]
            if path != "self" and not path.startswith(("keys of ", "len(")):
                tainted.add(check.name)
        elif type(code) is forms.HasType and issubclass(guards.namespace[code.cls], _NOT_DATA):
            tainted.discard(code.subject)
        elif type(code) is forms.Is and code.other in guards.namespace:  # A class or a function.
            tainted.discard(str(code.subject))
        elif type(code) is forms.Alike and code.constant in guards.namespace:
            if _holds_data(guards.namespace[code.constant]):
                return True
        elif not isinstance(code, _OF_STRUCTURE + _OF_IDENTITY):
            return True
    return False


def _holds_data(constant: object) -> bool:
    if type(constant) is tuple:
        return any(map(_holds_data, constant))
    return not issubclass(type(constant), (bool, types.NoneType, paddle.dtype, *_NOT_DATA))
