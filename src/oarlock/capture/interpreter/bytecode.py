"""Turns the bytecode of CPython 3.11, 3.12 and 3.13 into one small instruction set.

This is the only module that knows the versions apart. Most opcodes become `apply`: a call of a
function that has their meaning, on operands from the stack.
"""

import builtins
import dis
import operator
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any

from oarlock.capture.interpreter.instructions import (
    EXPLODE,
    GLOBALS,
    POP,
    RETURN,
    TRUTH,
    Assembler,
    Handler,
    Instruction,
    Step,
    apply,
    build,
    const,
    copy,
    jump,
    jump_if,
    rotate,
    swap,
)
from oarlock.capture.polyfills import opcodes
from oarlock.capture.polyfills.markers import ABSENT, DONE, NULL

_VERSION = sys.version_info[:2]


class UnknownOpcode(Exception):
    """The code has an opcode without a translation: an async one, or one of class bodies."""


_BINARY = {
    "+": "add", "-": "sub", "*": "mul", "/": "truediv", "//": "floordiv", "%": "mod", "**": "pow",
    "@": "matmul", "&": "and", "|": "or", "^": "xor", "<<": "lshift", ">>": "rshift",
}  # fmt: skip
_OPERATORS = {
    **{symbol: getattr(operator, f"__{name}__") for symbol, name in _BINARY.items()},
    **{f"{symbol}=": getattr(operator, f"__i{name}__") for symbol, name in _BINARY.items()},
    "<": operator.lt, "<=": operator.le, "==": operator.eq,
    "!=": operator.ne, ">": operator.gt, ">=": operator.ge,
}  # fmt: skip
_CONVERSIONS = {1: str, 2: repr, 3: ascii}


def _into(depth: int, function: Callable[..., Any]) -> list[Step]:
    """Adds the top of the stack to the container that is `depth` below it."""
    return [copy(depth + 1), swap(2), apply(function, 2), POP]


def _slice(bounds: tuple[Any, ...]) -> slice:
    return slice(*bounds)


_STORE_ITEM = [rotate(3), apply(operator.setitem, 3), POP]

_FIXED: dict[str, list[Step]] = {
    **{name: [] for name in ("NOP", "RESUME", "PRECALL", "EXTENDED_ARG", "KW_NAMES")},
    **{name: [] for name in ("COPY_FREE_VARS", "SET_FUNCTION_ATTRIBUTE", "TO_BOOL")},
    "POP_TOP": [POP],
    "PUSH_NULL": [const(NULL)],
    "END_FOR": [POP] if _VERSION >= (3, 13) else [POP, POP],
    "END_SEND": [swap(2), POP],
    "UNARY_POSITIVE": [apply(operator.pos, 1)],
    "UNARY_NEGATIVE": [apply(operator.neg, 1)],
    "UNARY_INVERT": [apply(operator.invert, 1)],
    "UNARY_NOT": [apply(operator.not_, 1)],
    "BINARY_SUBSCR": [apply(operator.getitem, 2)],
    "BINARY_SLICE": [build(_slice, 2), apply(operator.getitem, 2)],
    "STORE_SUBSCR": _STORE_ITEM,
    "STORE_SLICE": [build(_slice, 2), *_STORE_ITEM],
    "DELETE_SUBSCR": [apply(operator.delitem, 2), POP],
    "GET_ITER": [apply(iter, 1)],
    "GET_YIELD_FROM_ITER": [apply(iter, 1)],
    "GET_LEN": [copy(1), apply(len, 1)],
    "LIST_TO_TUPLE": [apply(tuple, 1)],
    "MATCH_MAPPING": [copy(1), apply(opcodes.is_mapping, 1)],
    "MATCH_SEQUENCE": [copy(1), apply(opcodes.is_sequence, 1)],
    "MATCH_KEYS": [copy(2), copy(2), apply(opcodes.match_keys, 2)],
    "FORMAT_SIMPLE": [apply(format, 1)],
    "FORMAT_WITH_SPEC": [apply(format, 2)],
    "LOAD_ASSERTION_ERROR": [const(AssertionError)],
    "LOAD_BUILD_CLASS": [const(builtins.__build_class__)],
    "PUSH_EXC_INFO": [("enter_handler", None)],
    "POP_EXCEPT": [("set_exception", None)],
    "RERAISE": [("reraise", None)],
    "CLEANUP_THROW": [("reraise", None)],  # Never reached: see `opcodes.Thrown`.
    "CHECK_EXC_MATCH": [copy(2), swap(2), apply(opcodes.exception_matches, 2)],
    "CHECK_EG_MATCH": [apply(opcodes.split_group, 2), EXPLODE, swap(2), ("note_match", None)],
    "PREP_RERAISE_STAR": [apply(opcodes.regroup, 2)],
    "TYPEALIAS": [apply(opcodes.make_type_alias, 1)],
    "STOPITERATION_ERROR": [],  # Unwinding does this for every version.
    "BEFORE_WITH": [
        *(copy(1), const("__exit__"), apply(opcodes.context_method, 2), swap(2)),
        *(const("__enter__"), apply(opcodes.context_method, 2), const(NULL), ("call", (0, ()))),
    ],
    "WITH_EXCEPT_START": [copy(4), copy(2), apply(opcodes.exit_with_error, 2)],
    "RETURN_GENERATOR": [("make_generator", None)],
    "RETURN_VALUE": [RETURN],
}


class _BytecodeTranslator:
    """Has a method for each opcode whose steps depend on its argument or its neighbours."""

    def __init__(self, code: CodeType) -> None:
        self.code = code
        self.source = list(dis.get_instructions(code))
        self.names = local_names(code)
        self.position = 0

    def steps(self, position: int) -> list[Step]:
        self.position = position
        instruction = self.source[position]
        name = instruction.opname.replace("_FORWARD", "").replace("_BACKWARD", "")
        if name.startswith("CALL_INTRINSIC"):
            name = instruction.argrepr.removeprefix("INTRINSIC_")
        if name == "TO_BOOL" and not self.neighbour(1).opname.startswith(("POP_JUMP", "UNARY_NOT")):
            return [apply(bool, 1)]
        if name in _FIXED:
            return _FIXED[name]
        if (translation := getattr(self, name.lower(), None)) is None:
            raise UnknownOpcode(name)
        return translation(instruction.arg, instruction.argval)

    def neighbour(self, distance: int) -> dis.Instruction:
        position = self.position + distance
        while self.source[position].opname in ("EXTENDED_ARG", "PRECALL"):
            position += 1 if distance > 0 else -1
        return self.source[position]

    def load_const(self, _: int, value: Any) -> list[Step]:
        return [const(value)]

    def return_const(self, _: int, value: Any) -> list[Step]:
        return [const(value), RETURN]

    def copy(self, depth: int, _: Any) -> list[Step]:
        return [copy(depth)]

    def swap(self, depth: int, _: Any) -> list[Step]:
        return [swap(depth)]

    def load_fast(self, slot: int, _: Any = None) -> list[Step]:
        return [("load", slot)]

    load_fast_check = load_closure = load_fast

    def store_fast(self, slot: int, _: Any = None) -> list[Step]:
        return [("store", slot)]

    def delete_fast(self, slot: int, _: Any) -> list[Step]:
        return [("load", slot), POP, const(ABSENT), ("store", slot)]

    def load_fast_and_clear(self, slot: int, _: Any) -> list[Step]:
        return [("take", slot)]

    def load_fast_load_fast(self, slots: int, _: Any) -> list[Step]:
        return [("load", slots >> 4), ("load", slots & 15)]

    def store_fast_load_fast(self, slots: int, _: Any) -> list[Step]:
        return [("store", slots >> 4), ("load", slots & 15)]

    def store_fast_store_fast(self, slots: int, _: Any) -> list[Step]:
        return [("store", slots >> 4), ("store", slots & 15)]

    def make_cell(self, slot: int, _: Any) -> list[Step]:
        return [("take", slot), ("make_cell", None), ("store", slot)]

    def load_deref(self, slot: int, name: str) -> list[Step]:
        is_free = slot >= len(self.names) - len(self.code.co_freevars)
        return [("load", slot), apply(opcodes.read_cell, 1), ("check_bound", (name, is_free))]

    def store_deref(self, slot: int, _: Any) -> list[Step]:
        return [("load", slot), swap(2), apply(opcodes.write_cell, 2), POP]

    def delete_deref(self, slot: int, name: str) -> list[Step]:
        return [*self.load_deref(slot, name), POP, const(ABSENT), *self.store_deref(slot, name)]

    def load_global(self, arg: int, name: str) -> list[Step]:
        # `call` accepts the empty slot on either side of the callable.
        return [*[const(NULL)] * (arg & 1), ("load_global", name)]

    def store_global(self, _: int, name: str) -> list[Step]:
        return [GLOBALS, const(name), rotate(3), apply(dict.__setitem__, 3), POP]

    def delete_global(self, _: int, name: str) -> list[Step]:
        return [GLOBALS, const(name), apply(opcodes.delete_global, 2), POP]

    def load_attr(self, arg: int, name: str) -> list[Step]:
        is_method = _VERSION >= (3, 12) and arg & 1
        return [const(name), apply(getattr, 2), *[const(NULL)] * is_method]

    def load_method(self, _: int, name: str) -> list[Step]:
        return [const(name), apply(getattr, 2), const(NULL)]

    def load_super_attr(self, arg: int, name: str) -> list[Step]:
        arguments = [build(tuple, 2)] if arg & 2 else [POP, POP, const(())]
        made = [*arguments, const(NULL), swap(2), ("call_spread", False)]
        return [*made, const(name), apply(getattr, 2), *[const(NULL)] * (arg & 1)]

    def store_attr(self, _: int, name: str) -> list[Step]:
        return [const(name), rotate(3), apply(setattr, 3), POP]

    def delete_attr(self, _: int, name: str) -> list[Step]:
        return [const(name), apply(delattr, 2), POP]

    def import_name(self, _: int, name: str) -> list[Step]:
        arguments = [const(name), GLOBALS, const(None), rotate(5), rotate(5), swap(2)]
        return [*arguments, apply(builtins.__import__, 5)]

    def import_from(self, _: int, name: str) -> list[Step]:
        return [copy(1), const(name), apply(opcodes.import_from, 2)]

    def binary_op(self, *_: Any) -> list[Step]:
        return [apply(_OPERATORS[self.source[self.position].argrepr], 2)]

    def compare_op(self, arg: int, symbol: str) -> list[Step]:
        to_bool = _VERSION >= (3, 13) and bool(arg & 16)
        return [apply(_OPERATORS[symbol], 2), *[apply(bool, 1)] * to_bool]

    def is_op(self, negated: int, _: Any) -> list[Step]:
        return [apply(operator.is_not if negated else operator.is_, 2)]

    def contains_op(self, negated: int, _: Any) -> list[Step]:
        return [swap(2), apply(operator.contains, 2), *_FIXED["UNARY_NOT"] * negated]

    def jump(self, _: int, offset: int) -> list[Step]:
        return [jump(offset)]

    jump_no_interrupt = jump

    def pop_jump_if_true(self, _: int, offset: int) -> list[Step]:
        return [TRUTH, jump_if(True, offset)]

    def pop_jump_if_false(self, _: int, offset: int) -> list[Step]:
        return [TRUTH, jump_if(False, offset)]

    def pop_jump_if_none(self, _: int, offset: int) -> list[Step]:
        return [const(None), apply(operator.is_, 2), jump_if(True, offset)]

    def pop_jump_if_not_none(self, _: int, offset: int) -> list[Step]:
        return [const(None), apply(operator.is_, 2), jump_if(False, offset)]

    def jump_if_true_or_pop(self, _: int, offset: int) -> list[Step]:
        return [copy(1), TRUTH, jump_if(True, offset), POP]

    def jump_if_false_or_pop(self, _: int, offset: int) -> list[Step]:
        return [copy(1), TRUTH, jump_if(False, offset), POP]

    def for_iter(self, _: int, offset: int) -> list[Step]:
        leave = jump_if(True, offset, *[POP, POP] * (_VERSION == (3, 11)))
        return [("next", None), copy(1), const(DONE), apply(operator.is_, 2), leave]

    def send(self, _: int, offset: int) -> list[Step]:
        leave = jump_if(True, offset, *_FIXED["END_SEND"] * (_VERSION == (3, 11)))
        return [copy(2), swap(2), apply(opcodes.delegate, 2), EXPLODE, TRUTH, leave]

    def yield_value(self, *_: Any) -> list[Step]:
        return [("yield", self.neighbour(-1).opname == "SEND")]

    def call(self, count: int, _: Any) -> list[Step]:
        before = self.neighbour(-1)
        names = self.code.co_consts[before.arg or 0] if before.opname == "KW_NAMES" else ()
        return [("call", (count, names))]

    def call_kw(self, count: int, _: Any) -> list[Step]:
        return [POP, ("call", (count, self.neighbour(-1).argval))]

    def call_function_ex(self, flags: int, _: Any) -> list[Step]:
        return [("call_spread", bool(flags & 1))]

    def make_function(self, flags: int | None, _: Any) -> list[Step]:
        flags, distance = flags or 0, 1
        while (later := self.neighbour(distance)).opname == "SET_FUNCTION_ATTRIBUTE":
            flags, distance = flags | (later.arg or 0), distance + 1
        return [("make_function", flags)]

    def raise_varargs(self, count: int, _: Any) -> list[Step]:
        if count == 0:
            return [("raise_current", None)]
        return [apply(opcodes.make_exception, count), ("raise", None)]

    def build_tuple(self, count: int, _: Any) -> list[Step]:
        return [build(tuple, count)]

    def build_list(self, count: int, _: Any) -> list[Step]:
        return [build(list, count)]

    def build_slice(self, count: int, _: Any) -> list[Step]:
        return [build(_slice, count)]

    def build_set(self, count: int, _: Any) -> list[Step]:
        return [apply(opcodes.build_set, count)]

    def build_map(self, count: int, _: Any) -> list[Step]:
        return [apply(opcodes.build_dict, 2 * count)]

    def build_const_key_map(self, count: int, _: Any) -> list[Step]:
        return [apply(opcodes.build_keyed_dict, count + 1)]

    def build_string(self, count: int, _: Any) -> list[Step]:
        return [apply(opcodes.build_string, count)]

    def list_append(self, depth: int, _: Any) -> list[Step]:
        return _into(depth, list.append)

    def list_extend(self, depth: int, _: Any) -> list[Step]:
        return _into(depth, list.extend)

    def set_add(self, depth: int, _: Any) -> list[Step]:
        return _into(depth, set.add)

    def set_update(self, depth: int, _: Any) -> list[Step]:
        return _into(depth, set.update)

    def dict_update(self, depth: int, _: Any) -> list[Step]:
        return _into(depth, opcodes.update_dict)

    def dict_merge(self, depth: int, _: Any) -> list[Step]:
        return _into(depth, opcodes.merge_keywords)

    def map_add(self, depth: int, _: Any) -> list[Step]:
        return [copy(depth + 2), rotate(3), rotate(3), apply(dict.__setitem__, 3), POP]

    def unpack_sequence(self, count: int, _: Any) -> list[Step]:
        return [const(count), const(None), apply(opcodes.unpack, 3), EXPLODE]

    def unpack_ex(self, counts: int, _: Any) -> list[Step]:
        return [const(counts & 255), const(counts >> 8), apply(opcodes.unpack, 3), EXPLODE]

    def match_class(self, count: int, _: Any) -> list[Step]:
        return [const(count), apply(opcodes.match_class, 4)]

    def convert_value(self, conversion: int, _: Any) -> list[Step]:
        return [apply(_CONVERSIONS[conversion], 1)]

    def format_value(self, flags: int, _: Any) -> list[Step]:
        convert = self.convert_value(flags & 3, None) if flags & 3 else []
        if flags & 4:
            return [swap(2), *convert, swap(2), apply(format, 2)]
        return [*convert, apply(format, 1)]


def local_names(code: CodeType) -> tuple[str, ...]:
    """The name of each slot of a frame."""
    cells = (name for name in code.co_cellvars if name not in code.co_varnames)
    return (*code.co_varnames, *cells, *code.co_freevars)


def _handlers(code: CodeType, source: list[dis.Instruction]) -> dict[int, Handler | None]:
    """The exception table by offset, less two kinds from 3.12 that the machine handles itself."""
    table = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
    if not table:
        return {}
    converters = {x.offset for x in source if x.argrepr == "INTRINSIC_STOPITERATION_ERROR"}
    cleanups = {x.offset for x in source if x.opname == "CLEANUP_THROW"}
    handlers: dict[int, Handler | None] = {}
    for entry in table:
        handler: Handler | None = Handler(entry.target, entry.depth, entry.lasti)
        if entry.target in cleanups:  # Only the handler around the `yield from` counts.
            handler = handlers.get(entry.start - 2)
        if entry.target not in converters:
            handlers.update(dict.fromkeys(range(entry.start, entry.end, 2), handler))
    return handlers


def translate(code: CodeType, single_return: bool) -> list[Instruction]:
    """Translates a code object. With `single_return`, all paths meet before it returns."""
    translator, assembler = _BytecodeTranslator(code), Assembler()
    handlers = _handlers(code, translator.source)
    line = code.co_firstlineno
    for position, instr in enumerate(translator.source):
        line = (instr.positions and instr.positions.lineno) or line
        assembler.add(instr.offset, translator.steps(position), line, handlers.get(instr.offset))
    return assembler.finish(single_return)
