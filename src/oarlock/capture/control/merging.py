"""Merges the states of two paths into one, by walking them side by side."""

import operator
import types
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

from oarlock.capture.control import containers
from oarlock.capture.control.merger import Merger, State
from oarlock.capture.control.phi import NOTHING, Join
from oarlock.capture.control.tensors import merge_storages, merge_tensors
from oarlock.capture.state import dynamic_lists, kinds, layout, numbers
from oarlock.capture.state.layout import ObjectSnapshot
from oarlock.capture.state.values import (
    Choice,
    Storage,
    Symbolic,
    SymbolicScalar,
    SymbolicTensor,
    Unread,
)
from oarlock.graph import DType, Value
from oarlock.ops import primitives as p

_MOST_OPTIONS = 16


class _Conflict(Exception):
    """An object would have to be merged with two others."""

    def __init__(self, *objects: Any) -> None:
        self.ids = {id(value) for value in objects if value is not NOTHING}


def merge(join: Join, a: State | None, b: State | None) -> tuple[State, list[str]]:
    """The merged state, and the variables that got a new choice in it. One side may be missing."""
    kept_apart: set[int] = set()
    mark = join.mark()
    while True:
        merger = _StateMerger(join, (a, b), kept_apart)
        try:
            return merger.run(), merger.undecided
        except _Conflict as conflict:
            if conflict.ids <= kept_apart:
                raise merger.disagreement("refers to different objects") from None
            kept_apart |= conflict.ids
            join.roll_back(mark)


class _StateMerger(Merger):
    """Merges two states by walking their objects in parallel."""

    def __init__(
        self, join: Join, states: tuple[State | None, State | None], apart: set[int]
    ) -> None:
        super().__init__(join, states)
        self.heap = self.ctx.heap
        self.kept_apart = apart  # These are only ever merged with themselves.
        self.done: dict[tuple[int, int], tuple[Any, ...]] = {}  # The result, and both values.
        self.partners: tuple[dict[int, int], dict[int, int]] = ({}, {})

    def run(self) -> State:
        model = self.states[0] or self.states[1]
        assert model is not None
        merged = model.copy()
        for depth, frame in enumerate(merged.frames):
            names = frame.position.value_names()
            saved = [s.frames[depth].save() if s else [NOTHING] * len(names) for s in self.states]
            values = []
            for name, a, b in zip(names, *saved, strict=True):
                self.variable = "a value" if name[0] in "<." else f"`{name}`"
                values.append(self.value(a, b))
                _name_value(values[-1], name)
            frame.load(values)
        self.variable = "the result"
        merged.result = self.value(*(s.result if s else NOTHING for s in self.states))
        for anchor in self.heap.anchors:
            self.variable = "a tensor that is written"
            self.value(*(anchor if state else NOTHING for state in self.states))
        for entry in list(self.heap.journalled.values()):
            self.variable = f"`{entry.origin.path}`"
            containers.merge_journal(self, entry)
        merged.changes = self.changes
        return merged

    @cached_property
    def _on_both_sides(self) -> set[int]:
        """The `id` of each object that both paths can still reach."""
        return self._reachable(self.states[0]) & self._reachable(self.states[1])

    def _reachable(self, state: State | None) -> set[int]:
        if state is None:
            return set()
        held = [value for frame in state.frames for value in frame.save()]
        roots = [*held, state.result, *self.heap.roots()]
        return set(map(id, self.heap.reachable(roots, state.changes)))

    def value(self, a: Any, b: Any) -> Any:
        if type(a) is Unread and type(b) is Unread and a.origin == b.origin:
            return a
        if NOTHING is not a and NOTHING is not b:
            a, b = self.ctx.inputs.read(a), self.ctx.inputs.read(b)
        one = b if a is NOTHING else a
        is_same = a is b or a is NOTHING or b is NOTHING
        if is_same and (
            type(one) is Unread or kinds.is_constant(one) or id(one) in self.heap.outside
        ):
            return one
        key = id(a), id(b)
        if key not in self.done:
            self.done[key] = self._merge(a, b, one, is_same), a, b
        return self.done[key][0]

    def _merge(self, a: Any, b: Any, one: Any, is_same: bool) -> Any:
        if Choice in (type(a), type(b)) or not (is_same or self.are_alike(a, b)):
            return _merge_choices(self, a, b)
        if type(one) is types.TracebackType:  # Which line raised is not worth keeping paths apart.
            return one
        if type(one) is SymbolicTensor:
            return merge_tensors(self, a, b)
        if not is_same and kinds.is_constant(a) and kinds.same_atom(a, b):
            return a
        if type(one) is SymbolicScalar or numbers.kind_of(one):
            return self._number(a, b, one, is_same)
        if issubclass(type(one), Symbolic):
            raise self.disagreement("is made")
        if (parts := kinds.parts_of(one)) is not None:
            sides = [[NOTHING] * len(parts) if x is NOTHING else kinds.parts_of(x) for x in (a, b)]
            merged = [self.value(*pair) for pair in zip(*sides, strict=True)]
            is_kept = all(new is old for new, old in zip(merged, parts, strict=True))
            return one if is_kept else kinds.assemble(type(one), merged)
        return self._object(a, b, one) if self.heap.is_mutable(one) else one

    def are_alike(self, a: Any, b: Any) -> bool:
        if a is b or kinds.same_atom(a, b) or type(a) is type(b) is types.TracebackType:
            return True
        if type(a) is SymbolicTensor or type(b) is SymbolicTensor:
            return type(a) is type(b) and dynamic_lists.describe(a) == dynamic_lists.describe(b)
        if numbers.kind_of(a) or numbers.kind_of(b):
            return numbers.kind_of(a) is numbers.kind_of(b)
        if type(a) is not type(b):
            return False
        if (parts := kinds.parts_of(a)) is not None:
            others = kinds.parts_of(b) or ()
            if type(a) is types.MethodType or not issubclass(type(a), tuple | slice):
                return all(self.are_alike(*pair) for pair in zip(parts, others, strict=True))
            return len(parts) == len(others)
        are_mutable = self.heap.is_mutable(a) and self.heap.is_mutable(b)
        if not are_mutable or {id(a), id(b)} & self.kept_apart:
            return False
        if type(a) is types.FunctionType:
            return a.__code__ is b.__code__
        return containers.are_alike(a, b, self.state(0, a).items, self.state(1, b).items)

    def _number(self, a: Any, b: Any, one: Any, is_same: bool) -> Any:
        ctx, join, kind = self.ctx, self.join, numbers.kind_of(one)
        if is_same and numbers.is_early(ctx, one):
            return one
        if (
            type(one) is SymbolicScalar and one.recipe
        ):  # Two texts are never alike, so this is the same.
            shown = [self.shared(part, a, b) for part in one.recipe[1:]]
            is_kept = all(map(operator.is_, shown, one.recipe[1:]))
            return one if is_kept else replace(one, recipe=(one.recipe[0], *shown))
        if kind is int:
            size = join.size(*(None if x is NOTHING else numbers.size_of(ctx, x) for x in (a, b)))
            return one if is_same and size == one.size else numbers.integer(size)
        if is_same and not join.defines([*numbers.symbols_of(one), one.value]):
            return one
        values = join.on_each_side(partial(numbers.as_value, ctx), a, b)
        return SymbolicScalar(kind or float, getattr(one, "hint", one), value=join.value(*values))

    def _object(self, a: Any, b: Any, one: Any) -> Any:
        """Merges two mutable objects into `one`, which stands for both from now on."""
        is_alone = a is NOTHING or b is NOTHING
        if is_alone and id(one) in self.kept_apart and id(one) in self._on_both_sides:
            return self.value(one, one)
        self._pair(a, b, one)
        if type(one) is Storage:
            given = [side for side, x in enumerate((a, b)) if x is not NOTHING]
            self.keep(one, merge_storages(self, one, given))
            return one
        states = [None if x is NOTHING else self.state(i, x) for i, x in enumerate((a, b))]
        fields = self._fields(*states)
        items = containers.merge_items(self, type(one), *(x and x.items for x in states))
        self.keep(one, ObjectSnapshot(items, fields))
        parts = self.heap.fixed_parts(one)
        sides = [
            [NOTHING] * len(parts) if x is NOTHING else self.heap.fixed_parts(x) for x in (a, b)
        ]
        for part, pair in zip(parts, zip(*sides, strict=True), strict=True):
            if self.value(*pair) is not part:
                raise _Conflict(a, b)
        return one

    def _pair(self, a: Any, b: Any, one: Any) -> None:
        """Records the pairing. It precedes merging the contents, which may lead back to them."""
        for partners, value, other in zip(self.partners, (a, b), (b, a), strict=True):
            if value is not NOTHING and partners.setdefault(id(value), id(other)) != id(other):
                raise _Conflict(a, b)
        if id(one) in self.changes:
            raise _Conflict(a, b)
        self.changes[id(one)] = ObjectSnapshot(None, {})
        self.done[id(a), id(b)] = one, a, b

    def _fields(self, a: ObjectSnapshot | None, b: ObjectSnapshot | None) -> dict[Any, Any]:
        model = a or b
        assert model is not None
        fields = {
            key: self.value(*(state.fields[key] if state else NOTHING for state in (a, b)))
            for key in model.fields
        }
        if any(type(v) is Choice and not layout.holds_anything(key) for key, v in fields.items()):
            raise self.disagreement("is set in two ways")
        return fields


def _name_value(value: Any, name: str) -> None:
    if type(value) is SymbolicTensor and not value.operand.value.name and name.isidentifier():
        value.operand.value.name = name


def _merge_choices(merger: Merger, a: Any, b: Any) -> Choice:
    join, left, right = merger.join, _options(a), _options(b)
    pairs, places_of_right = _pair_up(merger, left, right)
    join.is_widened |= len(pairs) > len(left)
    most_given = max(len(left), len(right))
    has_error = any(kinds.is_a(option, BaseException) for option in left + right)
    if has_error or len(pairs) > max(_MOST_OPTIONS, most_given):
        raise merger.disagreement("is one of several things")
    if len(pairs) > most_given:
        merger.undecided.append(merger.variable)
    first, second = (
        None if x is NOTHING else side.emit(_index, x, order)
        for side, x, order in zip(
            join.sides, (a, b), (range(len(left)), places_of_right), strict=True
        )
    )
    # Choices that are made together share their index, so that one fork settles them all.
    sources = [x.index if type(x) is Choice else x is NOTHING for x in (a, b)]
    index = join.value(first, second, ("choice", *sources, *places_of_right))
    return Choice(index, tuple(merger.value(*pair) for pair in pairs))


def _options(value: Any) -> tuple[Any, ...]:
    if value is NOTHING:
        return ()
    return value.options if type(value) is Choice else (value,)


def _pair_up(
    merger: Merger, left: tuple[Any, ...], right: tuple[Any, ...]
) -> tuple[list[list[Any]], list[int]]:
    """Pairs the options that are alike, left ones first. Also gives the index of each right one."""
    pairs = [[option, NOTHING] for option in left]
    places = []
    for option in right:
        free = (i for i, pair in enumerate(pairs) if pair[1] is NOTHING)
        place = next((i for i in free if merger.are_alike(pairs[i][0], option)), len(pairs))
        if place == len(pairs):
            pairs.append([NOTHING, NOTHING])
        pairs[place][1] = option
        places.append(place)
    return pairs, places


def _index(value: Any, order: Any) -> Value:
    """The index of the merged option that a value is. Its option `i` has the index `order[i]`."""
    if type(value) is not Choice:
        return p.constant(order[0], DType.INT64)
    if list(order) == list(range(len(order))):
        return value.index
    index = p.constant(order[0], DType.INT64)
    for option, place in enumerate(order[1:], 1):
        index = p.select(p.equal(value.index, option), p.constant(place, DType.INT64), index)
    return index
