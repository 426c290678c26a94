"""The guard VM: the native routine that interprets a segment's guards from a table of steps.

It is a CPython function whose `self` is a tuple that starts with the table, as a bytearray. It
returns a tuple of the values that are wanted, or else the number of the step that failed.

An operand is the address of an object, or `2 * n + 1` for register `n`. Registers own their
objects and belong to one call, so a step may run any Python code.
"""

import collections
import enum
from collections.abc import Callable
from functools import cache

from oarlock.artifact import jit
from oarlock.codegen.cpu.target import host_target
from oarlock.host import abi
from oarlock.host.abi import TUPLE_ITEMS, TUPLE_SIZE, TYPE
from oarlock.llvm.builder import WORD, Flag, Function, Index, Int, Module


class GuardOpcode(enum.IntEnum):
    """A guard opcode. Each has two operands, `a` and `b`, and then the words `c` and `d`."""

    READ = 0  # Register d = c(a, b), for a C function that returns an object.
    ASK = 1  # c(a, b) == d, for a C function that returns an int.
    CALL = 2  # Register d = a(*list c).
    SAME = 3  # a is b
    TYPE = 4  # type(a) is b
    ALIKE = 5  # a is b, or they are tuples of the same objects, or c(a, b).
    ABSENT = 6  # b not in a. Here and below, d is a version of the dict for which that held.
    PINNED = 7  # a[b] is c
    DISTINCT = 8  # No two objects of list c are one. There is room at d for a set of them.
    UNWRITTEN = 9  # The weak reference b gives the tensor a, whose in-place version is c.


STEP_WORDS = 5
STEP_COUNT, REGISTER_COUNT, ARGUMENT_COUNT, WANTED, STEPS = range(5)
"""The words of a table. A list, such as `WANTED`, is the byte offset of a count and operands."""


def set_words(count: int) -> int:
    """The room that `DISTINCT` needs: a mask, and the slots that it selects among."""
    return 1 + (1 << (4 * count).bit_length())


class _GuardVM:
    def __init__(self, f: Function, table: Int, registers: Int) -> None:
        self.f, self.table, self.registers = f, table, registers
        self.position = f.alloca(1)
        self.passed = f.label()

    def operand(self, word: Int) -> Int:
        is_register = (word & 1).differs(0)
        return is_register.select(self.registers[is_register.select(word // 2, 0)], word)

    def require(self, flag: Flag) -> None:
        self.f.jump_if(~flag, "failed")

    def each_listed(self, offset: Int, body: Callable[[Index, Int], object]) -> None:
        listed = self.table + offset
        self.f.for_range(0, listed[0], 1, lambda i: body(i, self.operand(listed[i + 1])))

    def new_tuple(self, offset: Int) -> Int:
        made = self.f.call("PyTuple_New", (self.table + offset)[0])
        self.require(made.differs(0))
        self.each_listed(offset, lambda i, item: _put(made + TUPLE_ITEMS, i, item))
        return made

    def run(self, position: Index) -> None:
        f, step = self.f, self.table + (position * STEP_WORDS + STEPS) * WORD
        self.position[0] = position
        a, b = self.operand(step[1]), self.operand(step[2])
        f.switch(step[0], {kind: kind.name for kind in GuardOpcode}, "failed")
        for kind in GuardOpcode:
            f.begin(kind.name)
            getattr(self, kind.name.lower())(a, b, step + 3 * WORD)
            f.jump(self.passed)
        f.begin(self.passed)

    def read(self, a: Int, b: Int, rest: Int) -> None:
        result = rest[0].call(a, b)
        self.require(result.differs(0))
        self.registers[rest[1]] = result

    def ask(self, a: Int, b: Int, rest: Int) -> None:
        self.require(rest[0].call(a, b, bits=32).equals(rest[1]))

    def call(self, a: Int, b: Int, rest: Int) -> None:
        arguments = self.new_tuple(rest[0])
        result = self.f.call("PyObject_Call", a, arguments, 0)
        self.f.call("Py_DecRef", arguments)
        self.require(result.differs(0))
        self.registers[rest[1]] = result

    def same(self, a: Int, b: Int, rest: Int) -> None:
        self.require(a.equals(b))

    def type(self, a: Int, b: Int, rest: Int) -> None:
        self.require(a[TYPE].equals(b))

    def alike(self, a: Int, b: Int, rest: Int) -> None:
        f, tuple_type, differ = self.f, self.f.address_of("PyTuple_Type"), self.f.label()
        f.jump_if(a.equals(b), self.passed)
        f.jump_if(a[TYPE].differs(tuple_type) | b[TYPE].differs(tuple_type), differ)
        f.jump_if(a[TUPLE_SIZE].differs(b[TUPLE_SIZE]), differ)
        a_items, b_items = a + TUPLE_ITEMS, b + TUPLE_ITEMS
        f.for_range(
            0, a[TUPLE_SIZE], 1, lambda i: f.jump_if(a_items[i].differs(b_items[i]), differ)
        )
        f.jump(self.passed)
        f.begin(differ)
        result = f.call("PyObject_Vectorcall", rest[0], f.array([a, b]), 2, 0)
        self.require(result.differs(0))
        truth = f.call_int("PyObject_IsTrue", result)
        f.call("Py_DecRef", result)
        self.require(truth.equals(1))

    def version_unless_known(self, a: Int, rest: Int) -> Int:
        """Passes the step if `a` is a dict that has not changed since it last passed.

        CPython may free a dict's old value before it updates the version. That is harmless here,
        as the only values that a version vouches for are those that the table keeps alive.
        """
        f = self.f

        def version() -> Int:
            f.jump_if(a[abi.DICT_VERSION].equals(rest[1]), self.passed)
            if abi.SPLIT_DICTS_HAVE_VERSIONS:
                return a[abi.DICT_VERSION]
            return a[abi.DICT_VALUES].equals(0).select(a[abi.DICT_VERSION], -1)

        is_plain = a[TYPE].equals(f.address_of("PyDict_Type"))
        is_ordered = a[TYPE].equals(f.address_of("ordered_dict_type"))
        return f.replace_if(is_plain | is_ordered, f.integer(-1), version)

    def absent(self, a: Int, b: Int, rest: Int) -> None:
        version = self.version_unless_known(a, rest)
        self.require(self.f.call_int("PySequence_Contains", a, b).equals(0))
        rest[1] = version

    def pinned(self, a: Int, b: Int, rest: Int) -> None:
        version = self.version_unless_known(a, rest)
        result = self.f.call("PyObject_GetItem", a, b)
        self.f.call("Py_DecRef", result)
        self.require(result.equals(rest[0]))
        rest[1] = version

    def distinct(self, a: Int, b: Int, rest: Int) -> None:
        f, room = self.f, self.table + rest[1]
        mask, slots = room[0], room + WORD
        f.call("memset", slots, 0, (mask + 1) * WORD)

        def insert(_: Index, item: Int) -> None:
            start, inserted = item * 0x2545F4914F6CDD1D // 2**32, f.label()

            def probe(distance: Index) -> None:
                slot = slots + ((start + distance) & mask) * WORD
                there = slot[0]
                self.require(there.differs(item))
                slot[0] = there.equals(0).select(item, there)
                f.jump_if(there.equals(0), inserted)

            f.for_range(0, mask, 1, probe)
            f.jump(inserted)
            f.begin(inserted)

        self.each_listed(rest[0], insert)

    def unwritten(self, a: Int, b: Int, rest: Int) -> None:
        self.require(b[abi.REFERENT].equals(a))
        dense = (a + abi.IMPLEMENTATION)[0]
        self.require(dense.differs(0))
        self.require(dense[0].equals(self.f.address_of("dense_vtable")))
        self.require((dense + abi.VERSION)[0].read(32).equals(rest[0]))


def _put(items: Int, position: Index, item: Int) -> None:
    item.function.call("Py_IncRef", item)
    items[position] = item


def check_guards(f: Function, bound: Int, arguments: Int, count: Int) -> None:
    table = (bound + TUPLE_ITEMS)[0][abi.BYTEARRAY_BYTES]
    with f.when(count.differs(table[ARGUMENT_COUNT])):
        f.call_int("PyErr_BadArgument")
        f.ret(0)
    holder = f.call("PyTuple_New", table[REGISTER_COUNT])
    f.ret_if(holder.equals(0), 0)
    interpreter = _GuardVM(f, table, holder + TUPLE_ITEMS)
    interpreter.position[0] = 0
    f.for_range(0, count, 1, lambda i: _put(interpreter.registers, i, arguments[i]))
    f.for_range(0, table[STEP_COUNT], 1, interpreter.run)
    wanted = interpreter.new_tuple(table[WANTED])
    f.call("Py_DecRef", holder)
    f.ret(wanted)

    f.begin("failed")
    f.call("Py_DecRef", holder)
    with f.when(f.call("PyErr_Occurred").differs(0)):
        is_ordinary = f.call_int("PyErr_ExceptionMatches", f.address_of("PyExc_Exception")[0])
        f.ret_if(is_ordinary.equals(0), 0)
        f.call("PyErr_Clear")
    f.ret(f.call("PyLong_FromLongLong", interpreter.position[0]))


@cache
def entry_address() -> int:
    """Compiles the VM, once in a process."""
    module = Module(host_target()).with_routines(check_guards)
    imports = abi.exchange()._asdict() | {"ordered_dict_type": id(collections.OrderedDict)}
    (name,) = module.functions
    return jit.link_forever([str(module)], module.target, imports, [name])[name]
