"""Compiles a segment's guards to a function: a table of native opcodes, or else plain Python.

Either returns the values that the rest of the segment wants, or the position of what failed. The
common guard expressions have opcodes, and any other becomes a call of a Python function.
"""

import array
import collections
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from oarlock.artifact import jit
from oarlock.capture.guards import expr, vm
from oarlock.capture.guards.expr import Code
from oarlock.capture.guards.guard_set import VARIABLE, Guard, Guards
from oarlock.capture.guards.vm import GuardOpcode
from oarlock.host import abi
from oarlock.llvm.builder import WORD

Checker: TypeAlias = tuple[Callable[..., tuple[Any, ...] | int], list[str]]
"""The guard function, and the description of the guard at each position."""

_NO_VERSION = -1  # Of a dict that no step has seen yet.


def compile_to_python(guards: Guards, parameters: Sequence[str], wanted: Sequence[str]) -> Checker:
    needed = guards.checks
    lines = [f"def check({', '.join(parameters)}):", "    try:"]
    for position, (name, code, _, _) in enumerate(needed):
        statement = f"{name} = {code}" if name else f"if not ({code}): return {position}"
        lines.append(f"        {statement}")
    lines.append(f"        return ({''.join(f'{name}, ' for name in wanted)})")
    lines += ["    except Exception as error:", "        return error.__traceback__.tb_lineno - 3"]
    namespace = dict(guards.namespace)
    exec(compile("\n".join(lines), "<oarlock guards>", "exec"), namespace)
    return namespace.pop("check"), [check.description for check in needed]


def compile_for_vm(guards: Guards, parameters: Sequence[str], wanted: Sequence[str]) -> Checker:
    """Falls back to Python if a layout that the guard VM reads is unknown."""
    if abi.first_missing(abi.OBJECTS, abi.DICTS, abi.TENSORS):
        return compile_to_python(guards, parameters, wanted)
    table = _GuardAssembler(guards, parameters)
    pending = collections.deque(guards.checks)
    while pending:
        check = pending.popleft()
        if not check.name:
            table.test(check)
        elif pending and table.pinned_item(check, pending[0]):
            pending.popleft()
        else:
            table.read(check)
    return table.function(wanted), table.descriptions


_GET_ITEM, _GET_ATTRIBUTE, _CALL, _TUPLE = map(
    jit.c_function,
    ("PyObject_GetItem", "PyObject_GetAttr", "PyObject_CallNoArgs", "PySequence_Tuple"),
)
_IS_TRUE, _CONTAINS, _LENGTH = map(
    jit.c_function, ("PyObject_IsTrue", "PySequence_Contains", "PyObject_Size")
)


class _GuardAssembler:
    """Assembles guards into the program of the guard VM."""

    def __init__(self, guards: Guards, parameters: Sequence[str]) -> None:
        self.names = dict(guards.namespace)
        self.constants = guards.namespace | guards.literals
        self.operands = {name: _register(index) for index, name in enumerate(parameters)}
        self.argument_count = self.register_count = len(parameters)
        self.steps: list[int] = []
        self.lists: list[int] = []  # They follow the steps.
        self.offsets: list[int] = []  # The words of the steps that count from the first list.
        self.kept: list[Any] = []
        self.description = ""  # Of the steps to come.
        self.descriptions: list[str] = []

    def read(self, check: Guard) -> None:
        self.description = check.description
        self.operands[check.name] = self._operand(check.code)

    def pinned_item(self, read: Guard, test: Guard) -> bool:
        """Fuses a read and a test into one step, if they say that a fixed key has a fixed value."""
        match read.code, test.code:
            case expr.Item(owner, key), expr.Is(read.name, value) if (
                key in self.constants and value in self.constants
            ):
                self.description = test.description
                self.operands[read.name] = expected = self._operand(value)
                table = self._operand(owner)
                self._add(GuardOpcode.PINNED, table, self._operand(key), expected, _NO_VERSION)
                return True
        return False

    def test(self, check: Guard) -> None:
        self.description = check.description
        add, operand = self._add, self._operand
        match check.code:
            case expr.Is(subject, other):
                add(GuardOpcode.SAME, operand(subject), operand(other))
            case expr.HasType(subject, cls):
                add(GuardOpcode.TYPE, operand(subject), operand(cls))
            case expr.Equals(subject, constant, builtin):
                add(GuardOpcode.TYPE, operand(subject), id(builtin))
                add(GuardOpcode.ALIKE, operand(subject), operand(constant), id(operator.eq))
            case expr.Alike(subject, constant, compare):
                add(GuardOpcode.ALIKE, operand(subject), operand(constant), operand(compare))
            case expr.IsFalse(subject):
                add(GuardOpcode.ASK, operand(subject), 0, _IS_TRUE, 0)
            case expr.HasLength(subject, length):
                add(GuardOpcode.ASK, operand(subject), 0, _LENGTH, length)
            case expr.HasKey(table, key, False) if key in self.constants:
                add(GuardOpcode.ABSENT, operand(table), operand(key), 0, _NO_VERSION)
            case expr.HasKey(table, key, is_there):
                add(GuardOpcode.ASK, operand(table), operand(key), _CONTAINS, is_there)
            case expr.Unwritten(tensor, reference, version):
                add(GuardOpcode.UNWRITTEN, operand(tensor), operand(reference), version)
            case expr.Distinct(subjects):
                listed, room = self._listed(subjects), vm.set_words(len(subjects))
                add(GuardOpcode.DISTINCT)
                self._attach(-2, listed)
                self._attach(-1, [room - 2, *[0] * (room - 1)])
            case code:
                add(GuardOpcode.ASK, operand(code), 0, _IS_TRUE, 1)

    def function(self, wanted: Sequence[str]) -> Callable[..., Any]:
        start = (vm.STEPS + len(self.steps)) * WORD
        for word in self.offsets:
            self.steps[word] += start
        counts = [len(self.descriptions), self.register_count, self.argument_count]
        words = [*counts, start + len(self.lists) * WORD, *self.steps, *self.lists]
        table = bytearray(array.array("q", words + self._listed(wanted)))
        return jit.builtin(vm.entry_address(), (table, self.kept))

    def _operand(self, code: Code) -> int:
        """Adds the steps that compute the code, if it needs any."""
        operand = self._operand
        match code:
            case str() if code in self.operands:
                return self.operands[code]
            case str() if code in self.constants:
                self.operands[code] = self._constant(self.constants[code])
                return self.operands[code]
            case expr.Attribute(owner, name):
                named = self._constant(name)
                return self._compute(GuardOpcode.READ, operand(owner), named, _GET_ATTRIBUTE)
            case expr.Item(owner, key):
                return self._compute(GuardOpcode.READ, operand(owner), operand(key), _GET_ITEM)
            case expr.TupleOf(items):
                return self._compute(GuardOpcode.READ, operand(items), 0, _TUPLE)
            case expr.CallExpr(function, arguments):
                return self._call(operand(function), arguments)
        return self._call_python(str(code))

    def _call(self, function: int, arguments: Sequence[Code]) -> int:
        if not arguments:
            return self._compute(GuardOpcode.READ, function, 0, _CALL)
        listed = self._listed(arguments)
        register = self._compute(GuardOpcode.CALL, function, 0, 0)
        self._attach(-2, listed)
        return register

    def _call_python(self, text: str) -> int:
        used = [name for name in dict.fromkeys(VARIABLE.findall(text)) if name in self.operands]
        source = compile(f"lambda {', '.join(used)}: ({text})", "<oarlock guards>", "eval")
        return self._call(self._constant(eval(source, self.names)), used)

    def _constant(self, value: Any) -> int:
        self.kept.append(sys.intern(value) if type(value) is str else value)
        return id(self.kept[-1])

    def _add(self, kind: GuardOpcode, a: int = 0, b: int = 0, c: int = 0, d: int = 0) -> None:
        self.steps += (kind, a, b, c, d)
        self.descriptions.append(self.description)

    def _compute(self, kind: GuardOpcode, a: int, b: int, c: int) -> int:
        self._add(kind, a, b, c, self.register_count)
        self.register_count += 1
        return _register(self.register_count - 1)

    def _attach(self, field: int, words: Sequence[int]) -> None:
        """Points a word of the last step, counted from its end, at a list of further words."""
        self.offsets.append(len(self.steps) + field)
        self.steps[field] = len(self.lists) * WORD
        self.lists += words

    def _listed(self, codes: Sequence[Code]) -> list[int]:
        return [len(codes), *map(self._operand, codes)]


def _register(number: int) -> int:
    return 2 * number + 1
