"""The reads and tests that decide whether a trace holds for another call, as Python source."""

import keyword
import re
from typing import Any, NamedTuple

from oarlock.capture.state.values import Origin

_LONGEST_PATH = 300
VARIABLE = re.compile(r"\b[av]\d+\b")
"""The name of a segment's parameter, or of a value that its guards read."""


class Check(NamedTuple):
    name: str  # What the value of the code is called. Without one, the code is a test.
    code: str
    description: str


class Guards:
    def __init__(self) -> None:
        self.namespace: dict[str, Any] = {}
        self.lines: list[Check] = []
        self._constants: dict[int, str] = {}
        self._reads: dict[str, Origin] = {}
        self._tests: dict[str, str] = {}

    def constant(self, value: Any) -> str:
        """An expression for this very object. Text becomes a literal, and never code."""
        is_small = type(value) is int and abs(value) < 2**63
        if value is None or is_small or type(value) in (bool, str):
            return repr(value)
        if id(value) not in self._constants:
            name = self._constants[id(value)] = f"c{len(self._constants)}"
            self.namespace[name] = value
        return self._constants[id(value)]

    def read(self, expression: str, path: str, once: bool = True) -> Origin:
        """Names the value of an expression. If that raises, the guards have failed."""
        if not once or expression not in self._reads:
            if len(path) > _LONGEST_PATH:
                path = f"{path[: _LONGEST_PATH // 3]}...#{len(self.lines)}"
            origin = self._reads[expression] = Origin(f"v{len(self.lines)}", path)
            self.lines.append(Check(origin.code, expression, f"{path} exists"))
        return self._reads[expression]

    def attribute(self, owner: Origin, name: str) -> Origin:
        if name.isascii() and name.isidentifier() and not keyword.iskeyword(name):
            return self.read(f"{owner.code}.{name}", f"{owner.path}.{name}")
        return self.read(f"getattr({owner.code}, {name!r})", f"{owner.path}.{name}")

    def require(self, test: str, description: str, implied_by: str = "") -> None:
        """The test is left out if the expression `implied_by`, which fails without it, is read."""
        if test not in self._tests:
            self._tests[test] = implied_by
            self.lines.append(Check("", test, description))

    @property
    def checks(self) -> list[Check]:
        """The lines that have to run."""
        return [own for own in self.lines if own.name or self._tests[own.code] not in self._reads]

    @property
    def tests(self) -> list[str]:
        """What each test says, in words."""
        return [check.description for check in self.lines if not check.name]


def brief(value: Any) -> str:
    """Names a value without running any of the user's code."""
    if value is None or type(value) in (bool, float, str, bytes) or type(value) is int:
        text = "a large int" if type(value) is int and abs(value) >> 256 else repr(value)
        return text if len(text) <= 40 else text[:37] + "..."
    if issubclass(type(value), type):
        return type.__getattribute__(value, "__name__")
    if re.match(r"builtins|numpy|paddle", str(type(value).__module__)):
        if type(value).__name__.endswith(("function", "method", "module", "descriptor")):
            return str(getattr(value, "__name__", "a callable"))
        if type(value).__name__ in ("dtype", "VarType") or type(value).__name__.endswith("DType"):
            return str(value)
    return f"the same {type(value).__name__}"
