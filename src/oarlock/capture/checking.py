"""Makes a function of a segment's guards: a table of native steps, or else plain Python.

Either returns the values that the rest of the segment wants, or the position of what failed. The
common forms of guard have steps of their own, and any other becomes a call of a Python function.
"""

import array
import ast
import collections
import ctypes
import operator
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from oarlock.capture.state.guards import VARIABLE, Check
from oarlock.native import jit
from oarlock.native.assembly import WORD
from oarlock.native.support import checks
from oarlock.native.support.checks import Step
from oarlock.native.support.library import support_addresses

Checker: TypeAlias = tuple[Callable[..., tuple[Any, ...] | int], list[str]]
"""The function, and what it means by each position."""

_TEXT = r"'[^'\\]*'"
_CONSTANT = rf"c\d+|-?\d+|None|True|False|{_TEXT}"
_OPERAND = rf"[av]\d+|{_CONSTANT}"
_TRAILER = re.compile(rf"\.(\w+)|\[({_OPERAND})\]|\(\)")
_CHAIN = re.compile(rf"([acv]\d+)((?:{_TRAILER.pattern})*)")
_TUPLE_OF = re.compile(r"tuple\(([acv]\d+)\)")
_CONSTANT_ITEM = re.compile(rf"([acv]\d+)\[({_CONSTANT})\]")
_PINNED = re.compile(rf"(v\d+) is ({_CONSTANT})")
_X, _K = f"({_OPERAND})", f"({_CONSTANT})"


def in_python(
    guards: Sequence[Check], names: dict[str, Any], parameters: Sequence[str], wanted: Sequence[str]
) -> Checker:
    lines = [f"def check({', '.join(parameters)}):", "    try:"]
    for position, (name, code, _) in enumerate(guards):
        statement = f"{name} = {code}" if name else f"if not ({code}): return {position}"
        lines.append(f"        {statement}")
    lines.append(f"        return ({''.join(f'{name}, ' for name in wanted)})")
    lines += ["    except Exception as error:", "        return error.__traceback__.tb_lineno - 3"]
    namespace = dict(names)
    exec(compile("\n".join(lines), "<oarlock guards>", "exec"), namespace)
    return namespace.pop("check"), [check.description for check in guards]


def natively(
    guards: Sequence[Check], names: dict[str, Any], parameters: Sequence[str], wanted: Sequence[str]
) -> Checker:
    table = _Table(names, parameters)
    pending = collections.deque(guards)
    while pending:
        name, code, table.description = pending.popleft()
        item = _CONSTANT_ITEM.fullmatch(code) if name and pending else None
        pinned = _PINNED.fullmatch(pending[0].code) if item and not pending[0].name else None
        if item and pinned and pinned[1] == name:
            table.description = pending.popleft().description
            table.operands[name] = expected = table.operand(pinned[2])
            table.add(Step.PINNED, table.operand(item[1]), table.operand(item[2]), expected, -1)
        elif name:
            table.operands[name] = table.value(code)
        else:
            table.test(code)
    return table.function(wanted), table.descriptions


def _c_function(name: str) -> int:
    return ctypes.cast(getattr(ctypes.pythonapi, name), ctypes.c_void_p).value or 0


_GET_ITEM, _GET_ATTRIBUTE, _CALL, _TUPLE = map(
    _c_function, ("PyObject_GetItem", "PyObject_GetAttr", "PyObject_CallNoArgs", "PySequence_Tuple")
)
_IS_TRUE, _CONTAINS, _LENGTH = map(
    _c_function, ("PyObject_IsTrue", "PySequence_Contains", "PyObject_Size")
)


class _Table:
    def __init__(self, names: dict[str, Any], parameters: Sequence[str]) -> None:
        self.names = dict(names)
        self.operands = {name: 2 * index + 1 for index, name in enumerate(parameters)}
        self.argument_count = self.register_count = len(parameters)
        self.steps: list[int] = []
        self.lists: list[int] = []  # They follow the steps.
        self.offsets: list[int] = []  # The words of the steps that count from the first list.
        self.kept: list[Any] = []
        self.description = ""
        self.descriptions: list[str] = []

    def constant(self, value: Any) -> int:
        self.kept.append(value)
        return id(value)

    def operand(self, code: str) -> int:
        if code not in self.operands:
            if code.startswith("'"):
                value = sys.intern(code[1:-1])
            else:
                value = self.names[code] if code in self.names else ast.literal_eval(code)
            self.operands[code] = self.constant(value)
        return self.operands[code]

    def add(self, kind: Step, a: int = 0, b: int = 0, c: int = 0, d: int = 0) -> None:
        self.steps += (kind, a, b, c, d)
        self.descriptions.append(self.description)

    def compute(self, kind: Step, a: int, b: int, c: int) -> int:
        self.add(kind, a, b, c, self.register_count)
        self.register_count += 1
        return 2 * self.register_count - 1

    def attach(self, field: int, words: Sequence[int]) -> None:
        """Makes a word of the last step, counted from its end, lead to more words."""
        self.offsets.append(len(self.steps) + field)
        self.steps[field] = len(self.lists) * WORD
        self.lists += words

    def listed(self, codes: Sequence[str]) -> list[int]:
        return [len(codes), *map(self.operand, codes)]

    def value(self, code: str) -> int:
        if chain := _CHAIN.fullmatch(code):
            found = self.operand(chain[1])
            for name, key in _TRAILER.findall(chain[2]):
                reader = _GET_ATTRIBUTE if name else _GET_ITEM if key else _CALL
                found = self.compute(Step.READ, found, self.operand(key or repr(name)), reader)
            return found
        if whole := _TUPLE_OF.fullmatch(code):
            return self.compute(Step.READ, self.operand(whole[1]), 0, _TUPLE)
        used = [name for name in dict.fromkeys(VARIABLE.findall(code)) if name in self.operands]
        source = compile(f"lambda {', '.join(used)}: ({code})", "<oarlock guards>", "eval")
        found = self.compute(Step.CALL, self.constant(eval(source, self.names)), 0, 0)
        self.attach(-2, self.listed(used))
        return found

    def test(self, code: str) -> None:
        for form, write in _TESTS:
            if found := form.fullmatch(code):
                write(self, *found.groups())
                return
        self.add(Step.ASK, self.value(code), 0, _IS_TRUE, 1)

    def has_type(self, a: str, cls: str) -> None:
        self.add(Step.TYPE, self.operand(a), self.operand(cls))

    def lacks(self, key: str, table: str) -> None:
        self.add(Step.ABSENT, self.operand(table), self.operand(key), 0, -1)

    def contains(self, key: str, table: str) -> None:
        self.add(Step.ASK, self.operand(table), self.operand(key), _CONTAINS, 1)

    def is_same(self, a: str, b: str) -> None:
        self.add(Step.SAME, self.operand(a), self.operand(b))

    def is_false(self, a: str) -> None:
        self.add(Step.ASK, self.operand(a), 0, _IS_TRUE, 0)

    def has_length(self, a: str, length: str) -> None:
        self.add(Step.ASK, self.operand(a), 0, _LENGTH, int(length))

    def equals(self, a: str, b: str) -> None:
        self.add(Step.ALIKE, self.operand(a), self.operand(b), self.constant(operator.eq))

    def equals_exactly(self, a: str, cls: str, b: str) -> None:
        self.add(Step.TYPE, self.operand(a), id({"int": int, "float": float, "str": str}[cls]))
        self.equals(a, b)

    def is_alike(self, a: str, b: str, test: str) -> None:
        self.add(Step.ALIKE, self.operand(a), self.operand(b), self.operand(test))

    def are_distinct(self, codes: str) -> None:
        listed = self.listed(codes.split(", "))
        room = checks.set_words(listed[0])
        self.add(Step.DISTINCT)
        self.attach(-2, listed)
        self.attach(-1, [room - 2, *[0] * (room - 1)])

    def is_unwritten(self, a: str, reference: str, version: str) -> None:
        self.add(Step.UNWRITTEN, self.operand(a), self.operand(reference), int(version))

    def function(self, wanted: Sequence[str]) -> Callable[..., Any]:
        start = (checks.STEPS + len(self.steps)) * WORD
        for word in self.offsets:
            self.steps[word] += start
        counts = [len(self.descriptions), self.register_count, self.argument_count]
        words = [*counts, start + len(self.lists) * WORD, *self.steps, *self.lists]
        table = bytearray(array.array("q", words + self.listed(wanted)))
        return jit.builtin(support_addresses()["oarlock.check_guards"], (table, self.kept))


_TESTS: list[tuple[re.Pattern[str], Callable[..., None]]] = [
    (re.compile(form), write)
    for form, write in (
        (rf"type\({_X}\) is {_X}", _Table.has_type),
        (rf"not {_K} in {_X}", _Table.lacks),
        (rf"{_K} not in {_X}", _Table.lacks),
        (rf"not {_X}", _Table.is_false),
        (rf"{_X} is {_X}", _Table.is_same),
        (rf"{_X} in {_X}", _Table.contains),
        (rf"type\({_X}\) is (int|float|str) and \1 == {_X}", _Table.equals_exactly),
        (rf"{_X} is {_X} or (c\d+)\(\1, \2\)", _Table.is_alike),
        (rf"{_X} is (c\d+)\(\) and \1\.inplace_version == (\d+)", _Table.is_unwritten),
        (rf"len\({_X}\) == (\d+)", _Table.has_length),
        (rf"{_X} == (\((?:{_TEXT},? ?)+\))", _Table.equals),
        (r"len\(set\(map\(id, \(((?:[acv]\d+(?:, )?)+)\)\)\)\) == \d+", _Table.are_distinct),
    )
]
