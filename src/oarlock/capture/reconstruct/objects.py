"""Reconstructs a real object for each value of a trace that outlives it."""

import collections
import itertools
import types
from collections.abc import Iterable
from typing import Any

import numpy as np

from oarlock.capture.interpreter.eager import LiveGenerator
from oarlock.capture.polyfills import iterators, protocols, views
from oarlock.capture.polyfills.builtins import Range
from oarlock.capture.polyfills.generators import Generator
from oarlock.capture.polyfills.itertools import Count
from oarlock.capture.polyfills.markers import ABSENT
from oarlock.capture.reconstruct import effects
from oarlock.capture.reconstruct.script import Script
from oarlock.capture.reconstruct.tensors import TensorMaker
from oarlock.capture.state import kinds, layout, numbers, set_order
from oarlock.capture.state.aliasing import memory_owner
from oarlock.capture.state.context import Context
from oarlock.capture.state.values import (
    Choice,
    DynamicList,
    Storage,
    SymbolicScalar,
    SymbolicTensor,
    TensorName,
    Unread,
)
from oarlock.host import tensors as host


class Reconstructor(Script):
    """Generates the code that reconstructs a segment's objects."""

    def __init__(self, ctx: Context, roots: Iterable[Any], is_break: bool) -> None:
        super().__init__(ctx, roots)
        self.has_backward_guards = False  # The lines use `backward_guards`, which runs the graph.
        self._unfilled: collections.deque[tuple[str, Any]] = collections.deque()
        self._tensors = TensorMaker(self)
        tables = ((layout.attribute_dict(x), x) for x in self.reached if ctx.heap.is_mutable(x))
        self._owners = {id(table): x for table, x in tables if table is not None}  # By `__dict__`.
        # An iterator that an older object holds stays a polyfill, which later calls can trace.
        returned = () if is_break else [x for x in self.reached if type(x) in _REAL_ITERATORS]
        held = set(map(id, ctx.heap.reachable(ctx.heap.roots()))) if returned else set()
        self._returned = set(map(id, returned)) - held
        effects.update_inputs(self)

    def finish(self) -> None:
        """Adds the effects. Every `name` must have been asked for by now."""
        last_lines = effects.lines(self)
        while self._unfilled:
            self._fill(*self._unfilled.popleft())
        self.lines += last_lines
        self.has_backward_guards = effects.start_backward_guards(self)
        self._tensors.autograd_meta.check(self.results)

    def names(self, values: Iterable[Any]) -> str:
        return "".join(
            f"{self._tensors.starred(x) if type(x) is DynamicList else self.name(x)}, "
            for x in values
        )

    def name(self, value: Any) -> str:
        if type(value) is Unread:
            return value.origin.code
        if entry := self.ctx.heap.outside.get(id(value)):
            return entry.origin.code
        if type(value) is int and value in self.ctx.heap.traced_ids:
            self.ctx.speculation_log.restart("ids-escape")
        if kinds.is_constant(value) and not (self.ctx.heap.traced_ids and type(value) is tuple):
            return self.constant(value)
        if id(value) in self._owners and id(value) not in self.named:
            owner = self._owners[id(value)]  # It is filled with its owner.
            table = self.call(layout.dict_descriptor(type(owner)).__get__, self.name(owner))
            self.named[id(value)] = table, value
        if id(value) not in self.named:
            expression = self._make(value)
            if not expression.isidentifier():
                self.lines.append(f"o{len(self.lines)} = {expression}")
                expression = f"o{len(self.lines) - 1}"
            self.named[id(value)] = expression, value
            is_whole = type(value) in _BUILT_WHOLE or id(value) in self._returned
            if self.ctx.heap.is_mutable(value) and not (is_whole or self._set_history(value)):
                self._unfilled.append((expression, value))
        return self.named[id(value)][0]

    def _make(self, value: Any) -> str:
        """The object itself, or for a mutable one an empty shell, since it may hold itself."""
        cls = type(value)
        if cls is SymbolicTensor:
            return self._tensors.tensor(value)
        if cls is Storage:
            return self._tensors.storage(value)
        if cls is SymbolicScalar:
            return self._number(value)
        if cls is Choice:
            return f"({self.names(value.options)})[{self.output(value.index)}.item()]"
        if cls is TensorName:
            return f"{self.name(value.tensor)}.name"
        if cls is tuple:
            return f"({self.names(value)})"
        if cls is types.MethodType and kinds.is_pinned(value.__func__):
            return self.call(_bind_builtin, self.names(kinds.parts_of(value) or ()))
        if (parts := kinds.parts_of(value)) is not None:
            return self.call(kinds.assemble, self.constant(cls), f"({self.names(parts)})")
        if cls is np.ndarray:
            return self._array(value)
        if history := self._set_history(value):
            return self.call(history.replay, "set()")
        if recipe := (_REAL_ITERATORS if id(value) in self._returned else _STAND_INS).get(cls):
            function, *fields = recipe
            return self.call(function, self.names(getattr(value, field) for field in fields))
        return self._shell(value) if self.ctx.heap.is_mutable(value) else self.constant(value)

    def _set_history(self, value: Any) -> set_order.SetHistory | None:
        return set_order.history_of(self.ctx, value) if type(value) is set else None

    def _array(self, array: Any) -> str:
        """Reconstructs an array. Arrays that share memory are views of one copy of it."""
        owner = memory_owner(array)
        arrays = (x for x in self.reached if type(x) is np.ndarray and x is not array)
        if array is owner or not any(memory_owner(other) is owner for other in arrays):
            return f"{self.constant(array.copy(order='K'))}.copy(order='K')"
        offset = array.ctypes.data - owner.ctypes.data
        form = array.shape, array.dtype, offset, array.strides, array.flags.writeable
        return self.call(_array_view, self.name(owner), *map(self.constant, form))

    def _shell(self, value: Any) -> str:
        cls: Any = LiveGenerator if type(value) is Generator else type(value)
        if cls in (list, dict, set, types.CellType):
            return self.call(cls)
        if cls is types.FunctionType:
            cells = f"({self.names(value.__closure__)})" if value.__closure__ else "None"
            namespace = self.constant(value.__globals__)
            return self.call(cls, self.constant(value.__code__), namespace, "None", "None", cells)
        shell = self.call(kinds.native_base(cls).__new__, self.constant(cls))
        if issubclass(cls, collections.deque):
            return self.call(_bounded, shell, repr(value.maxlen))
        return shell

    def _fill(self, name: str, value: Any) -> None:
        items, fields = layout.snapshot(value)
        if items and type(value) is list:
            self.lines.append(f"{name} += ({self.names(items)})")
        elif items:
            self.lines.append(self.call(layout.fill, name, self._items(items)))
        for field, item in fields.items():
            if item is not ABSENT:
                self.lines.append(
                    self.call(layout.set_field, name, self.constant(field), self.name(item))
                )
        if (attrs := layout.attribute_dict(value)) is not None and id(attrs) not in self.named:
            table = self.call(layout.dict_descriptor(type(value)).__get__, name)
            self.named[id(attrs)] = table, attrs
            self._fill(table, attrs)
        elif attrs:
            self.lines.append(
                f"{self.call(layout.attribute_dict, name)}.update({self._items(attrs)})"
            )

    def _items(self, items: Any) -> str:
        if type(items) is not dict:
            return f"({self.names(items)})"
        table = "{" + ", ".join(f"{self.name(k)}: {self.name(v)}" for k, v in items.items()) + "}"
        may_lack = any(type(value) is Choice or value is ABSENT for value in items.values())
        return self.call(_present, table) if may_lack else table

    def _number(self, number: SymbolicScalar) -> str:
        if number.recipe is not None:
            return self.call(number.recipe[0], self.names(number.recipe[1:]))
        if number.shape is not None:
            return self.call(host.ElementCount, self.call(host.Size, self.name(number.shape)))
        if numbers.is_early(self.ctx, number):
            return numbers.origin_of(self.ctx, number).code
        item = f"{self.output(numbers.as_value(self.ctx, number))}.item()"
        return self.call(number.kind, item) if number.kind in numbers.BUILTIN_KINDS else item


_STAND_INS: dict[type, tuple[Any, ...]] = {
    Range: (range, "start", "stop", "step"),
    views.TableView: (views.real_view, "table", "kind"),
    views.TableProxy: (types.MappingProxyType, "table"),
    protocols.Super: (super, "__thisclass__", "__self__"),
}
_BUILT_WHOLE = {*_STAND_INS, SymbolicTensor, Storage}
_REAL_ITERATORS: dict[type, tuple[Any, ...]] = {
    iterators.Zip: (lambda sources, strict: zip(*sources, strict=strict), "sources", "strict"),
    iterators.Map: (
        lambda function, rows: map(function, *rows.__reduce__()[1]),
        "function",
        "source",
    ),
    iterators.Enumerate: (enumerate, "source", "count"),
    iterators.Filter: (filter, "test", "source"),
    Count: (itertools.count, "value", "step"),
}


def _bind_builtin(method: Any, owner: Any) -> Any:
    if type(method) in (types.MethodDescriptorType, types.WrapperDescriptorType):
        return method.__get__(owner)
    if type(method) is types.ClassMethodDescriptorType:
        return method.__get__(None, owner)
    return types.MethodType(method, owner)


def _array_view(
    owner: Any, shape: Any, dtype: Any, offset: int, strides: Any, is_writable: bool
) -> Any:
    view: Any = np.ndarray(shape, dtype, owner.ravel("K").view(np.uint8), offset, strides)
    view.flags.writeable = is_writable
    return view


def _bounded(items: Any, length: int | None) -> Any:
    collections.deque.__init__(items, (), length)
    return items


def _present(table: dict[Any, Any]) -> dict[Any, Any]:
    return {key: value for key, value in table.items() if value is not ABSENT}
