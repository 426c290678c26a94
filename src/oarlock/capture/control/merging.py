"""Merges the states of two paths into one, by walking them side by side."""

from __future__ import annotations

import operator
import types
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from oarlock.capture.breaks import Unsupported
from oarlock.capture.control import containers
from oarlock.capture.control.seam import NOTHING, Seam
from oarlock.capture.interpreter.frames import Frame
from oarlock.capture.state import growing, kinds, layout, numbers, tensors
from oarlock.capture.state.context import Context
from oarlock.capture.state.heap import Changes
from oarlock.capture.state.layout import Snapshot
from oarlock.capture.state.lifting import read
from oarlock.capture.state.values import (
    Choice,
    Storage,
    Symbolic,
    SymbolicTensor,
    Unread,
    Varying,
)
from oarlock.graph import DType, Value, sizes
from oarlock.host import tensors as host
from oarlock.ops import primitives as p
from oarlock.ops.calls import leaves
from oarlock.ops.operands import Operand, Scalar

_MOST_OPTIONS = 16


@dataclass
class State:
    frames: list[Frame]
    changes: Changes = field(default_factory=dict)
    result: Any = None  # Once no frame is left.

    def copy(self) -> State:
        return State([frame.copy() for frame in self.frames], self.changes, self.result)


class _Conflict(Exception):
    """An object would have to be merged with two others."""

    def __init__(self, *objects: Any) -> None:
        self.ids = {id(value) for value in objects if value is not NOTHING}


def merge(ctx: Context, seam: Seam, a: State | None, b: State | None) -> tuple[State, list[str]]:
    """The merged state, and the variables that got a new choice in it. One side may be missing."""
    kept_apart: set[int] = set()
    mark = seam.mark()
    while True:
        merger = _Merger(ctx, seam, (a, b), kept_apart)
        try:
            return merger.run(), merger.undecided
        except _Conflict as conflict:
            if conflict.ids <= kept_apart:
                raise merger.disagreement("refers to different objects") from None
            kept_apart |= conflict.ids
            seam.roll_back(mark)


class _Merger:
    def __init__(
        self, ctx: Context, seam: Seam, states: tuple[State | None, State | None], apart: set[int]
    ) -> None:
        self.ctx, self.heap, self.seam, self.states = ctx, ctx.heap, seam, states
        self.kept_apart = apart  # These are only ever merged with themselves.
        self.changes: Changes = {}
        self.done: dict[tuple[int, int], tuple[Any, ...]] = {}
        self.partners: tuple[dict[int, int], dict[int, int]] = ({}, {})
        self.variable = "the result"
        self.undecided: list[str] = []

    def disagreement(self, how: str) -> Unsupported:
        return Unsupported("paths-disagree", f"{self.variable} {how}, depending on a tensor")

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
            self.value(*self._on_each_side(anchor))
        for entry in list(self.heap.journalled.values()):
            self.variable = f"`{entry.origin.path}`"
            containers.merge_journal(self, entry)
        merged.changes = self.changes
        return merged

    def _on_each_side(self, value: Any) -> list[Any]:
        return [value if state else NOTHING for state in self.states]

    @cached_property
    def reached(self) -> list[set[int]]:
        found = []
        for state in self.states:
            frames = [v for frame in state.frames for v in frame.save()] if state else []
            roots = [*frames, state.result, *self.heap.roots()] if state else []
            found.append(set(map(id, self.heap.reachable(roots, state.changes if state else None))))
        return found

    def state(self, side: int, value: Any) -> Snapshot:
        own = self.states[side]
        assert own is not None
        return self.heap.state(value, own.changes)

    def value(self, a: Any, b: Any) -> Any:
        if type(a) is Unread and type(b) is Unread and a.origin == b.origin:
            return a
        if NOTHING is not a and NOTHING is not b:
            a, b = read(self.ctx, a), read(self.ctx, b)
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
        if Choice in (type(a), type(b)) or not (is_same or self._alike(a, b)):
            return self._choice(a, b)
        if type(one) is types.TracebackType:  # Which line raised is not worth keeping paths apart.
            return one
        if type(one) is SymbolicTensor:
            return self._tensor(a, b, one, is_same)
        if not is_same and kinds.is_constant(a) and kinds.same_atom(a, b):
            return a
        if type(one) is Varying or numbers.kind_of(one):
            return self._number(a, b, one, is_same)
        if issubclass(type(one), Symbolic):
            raise self.disagreement("is made")
        if (parts := kinds.parts_of(one)) is not None:
            sides = [[NOTHING] * len(parts) if x is NOTHING else kinds.parts_of(x) for x in (a, b)]
            merged = [self.value(*pair) for pair in zip(*sides, strict=True)]
            is_kept = all(new is old for new, old in zip(merged, parts, strict=True))
            return one if is_kept else kinds.assemble(type(one), merged)
        return self._object(a, b, one) if self.heap.is_mutable(one) else one

    def _alike(self, a: Any, b: Any) -> bool:
        """Whether one value can stand for both."""
        if a is b or kinds.same_atom(a, b) or type(a) is type(b) is types.TracebackType:
            return True
        if type(a) is SymbolicTensor or type(b) is SymbolicTensor:
            return type(a) is type(b) and growing.describe(a) == growing.describe(b)
        if numbers.kind_of(a) or numbers.kind_of(b):
            return numbers.kind_of(a) is numbers.kind_of(b)
        if type(a) is not type(b):
            return False
        if (parts := kinds.parts_of(a)) is not None:
            others = kinds.parts_of(b) or ()
            if type(a) is types.MethodType or not issubclass(type(a), tuple | slice):
                return all(self._alike(*pair) for pair in zip(parts, others, strict=True))
            return len(parts) == len(others)
        is_own = self.heap.is_mutable(a) and self.heap.is_mutable(b)
        if not is_own or {id(a), id(b)} & self.kept_apart:
            return False
        if type(a) is types.FunctionType:
            return a.__code__ is b.__code__
        return containers.are_alike(a, b, self.state(0, a).items, self.state(1, b).items)

    # Numbers and tensors

    def _number(self, a: Any, b: Any, one: Any, is_same: bool) -> Any:
        ctx, seam, kind = self.ctx, self.seam, numbers.kind_of(one)
        if is_same and numbers.is_early(ctx, one):
            return one
        if type(one) is Varying and one.recipe:  # Two texts are never alike, so this is the same.
            shown = [
                self.value(*(x if x is NOTHING else own for x in (a, b))) for own in one.recipe[1:]
            ]
            is_kept = all(map(operator.is_, shown, one.recipe[1:]))
            return one if is_kept else replace(one, recipe=(one.recipe[0], *shown))
        if kind is int:
            size = seam.size(*(None if x is NOTHING else numbers.size_of(ctx, x) for x in (a, b)))
            return one if is_same and size == one.size else numbers.integer(size)
        parts = [*numbers.symbols_of(one), one.value] if is_same else ()
        if is_same and not any(side.defines(parts) for side in seam.sides):
            return one
        values = [
            None if x is NOTHING else side.emit(numbers.as_value, ctx, x)
            for side, x in zip(seam.sides, (a, b), strict=True)
        ]
        hint = getattr(one, "hint", one)
        return Varying(kind or float, hint, value=seam.value(values[0], values[1]))

    def operand(self, side: int, tensor: SymbolicTensor) -> Operand:
        def field_of(owner: Any, name: str) -> Any:
            return self.state(side, owner).fields[vars(type(owner))[name]]

        return self.seam.sides[side].emit(tensors.operand_of, tensor, field_of)

    def _operands(self, a: Operand | None, b: Operand | None) -> Operand:
        one = a or b
        assert one is not None
        value = self.seam.value(*(operand.value if operand else None for operand in (a, b)))
        if a and b and a.stop_gradient and not b.stop_gradient:
            self.seam.is_widened = True
        stops = all(operand.stop_gradient for operand in (a, b) if operand)
        if value is one.value and stops == one.stop_gradient:
            return one
        has_same_layout = not (a and b) or (a.strides == b.strides and value.type == one.value.type)
        return Operand(value, one.strides if has_same_layout else None, stops, one.device)

    def _tensor(self, a: Any, b: Any, one: SymbolicTensor, is_same: bool) -> SymbolicTensor:
        sides = [side for side, x in enumerate((a, b)) if x is not NOTHING]
        if is_same:
            states = [self.state(side, one).fields for side in sides]
            names = vars(SymbolicTensor)
            places_on_tape = {(own[names["is_cut"]], own[names["storage"]]) for own in states}
            made_inside = any(side.defines(_view_parts(one)) for side in self.seam.sides)
            if len(places_on_tape) == 1 and not made_inside:
                ((_, storage),) = places_on_tape
                self.value(*(NOTHING if x is NOTHING else storage for x in (a, b)))
                self._settle_view(one, states, sides)
                return one
        operands = [None if x is NOTHING else self.operand(i, x) for i, x in enumerate((a, b))]
        links = frozenset().union(*(tensors.aliases(self._storage(i, (a, b)[i])) for i in sides))
        self.ctx.has_links = True
        cls = one.cls if is_same or a.cls is b.cls else host.Tensor
        which = self._which(*(self._number_of(i, x, operands[i]) for i, x in enumerate((a, b))))
        storage = Storage(self._operands(*operands), links=links, which=which)
        self.ctx.link_sites[storage] = self.seam.site
        return SymbolicTensor(cls, storage)

    def _storage(self, side: int, tensor: SymbolicTensor) -> Storage:
        return self.state(side, tensor).fields[vars(SymbolicTensor)["storage"]]

    def _number_of(self, side: int, tensor: Any, operand: Operand | None) -> Value | int | None:
        """Which older tensor this is, so that whoever gets the merged one gets that very object."""
        if operand is None:
            return None
        which = self.state(side, self._storage(side, tensor)).fields[vars(Storage)["which"]]
        if which is not None and not tensor.views:
            return which
        is_new = self.seam.sides[side].defines([tensor.first_value])
        # One object of the trace stands for the tensors of all trips of a loop.
        if is_new or (self.ctx.open_loops and not tensor.origin):
            self.ctx.copied |= tensors.aliases(tensor.storage) if tensor.views else set()
            return 0
        return self.ctx.numbered.setdefault(tensor, len(self.ctx.numbered) + 1)

    def _which(self, *numbers: Value | int | None) -> Value | None:
        if all(number is None or number == 0 for number in numbers):
            return None
        pair = [
            side.emit(p.constant, number, DType.INT64) if type(number) is int else number
            for side, number in zip(self.seam.sides, numbers, strict=True)
        ]
        return self.seam.value(*pair)  # type: ignore[arg-type]

    def _settle_view(self, tensor: SymbolicTensor, states: list[Any], sides: list[int]) -> None:
        """What a tensor remembers of a write on one side is not valid beyond it."""
        seen = vars(SymbolicTensor)["seen"]
        is_inner = any(
            self.seam.sides[side].defines([fields[seen].value]) if fields[seen] else False
            for side, fields in zip(sides, states, strict=True)
        )
        fields = dict(states[0])
        if is_inner or any(other[seen] is not fields[seen] for other in states):
            fields[seen] = None
        self.keep(tensor, Snapshot(None, fields))

    # Choices

    def _choice(self, a: Any, b: Any) -> Any:
        left, right = (
            () if x is NOTHING else x.options if type(x) is Choice else (x,) for x in (a, b)
        )
        pairs = [[option, NOTHING] for option in left]
        places_of_right = []
        for option in right:
            free = (i for i, pair in enumerate(pairs) if pair[1] is NOTHING)
            place = next((i for i in free if self._alike(pairs[i][0], option)), len(pairs))
            if place == len(pairs):
                pairs.append([NOTHING, NOTHING])
                self.seam.is_widened = True
            pairs[place][1] = option
            places_of_right.append(place)
        if len(pairs) > max(_MOST_OPTIONS, len(left), len(right)) or any(
            kinds.is_a(x, BaseException) for x in left + right
        ):
            raise self.disagreement("is one of several things")
        if len(pairs) > max(len(left), len(right)):
            self.undecided.append(self.variable)
        indices = [
            None if x is NOTHING else side.emit(_index, x, order)
            for side, x, order in zip(
                self.seam.sides, (a, b), (range(len(left)), places_of_right), strict=True
            )
        ]
        # Choices that are made together share their index, so that one fork settles them all.
        sources = [x.index if type(x) is Choice else x is NOTHING for x in (a, b)]
        index = self.seam.value(indices[0], indices[1], ("choice", *sources, *places_of_right))
        options = tuple(self.value(*pair) for pair in pairs)
        return Choice(index, options)

    # Mutable objects

    def keep(self, value: Any, state: Snapshot) -> None:
        self.changes[id(self.heap.touch(value))] = state

    def _object(self, a: Any, b: Any, one: Any) -> Any:
        is_alone = a is NOTHING or b is NOTHING
        if is_alone and id(one) in self.kept_apart and all(id(one) in ids for ids in self.reached):
            return self.value(one, one)
        for side, (own, other) in enumerate(((a, b), (b, a))):
            if own is not NOTHING and self.partners[side].setdefault(id(own), id(other)) != id(
                other
            ):
                raise _Conflict(a, b)
        if id(one) in self.changes:
            raise _Conflict(a, b)
        self.changes[id(one)] = Snapshot(None, {})
        self.done[id(a), id(b)] = one, a, b
        states = [None if x is NOTHING else self.state(i, x) for i, x in enumerate((a, b))]
        model = states[0] or states[1]
        assert model is not None
        if type(one) is Storage:
            contents, which = vars(Storage)["contents"], vars(Storage)["which"]
            merged = self._operands(*(state and state.fields[contents] for state in states))
            number = self._which(*(state and state.fields[which] for state in states))
            self.keep(one, Snapshot(None, model.fields | {contents: merged, which: number}))
            return one
        fields = {
            key: self.value(*(state.fields[key] if state else NOTHING for state in states))
            for key in model.fields
        }
        if any(type(v) is Choice and not layout.holds_anything(key) for key, v in fields.items()):
            raise self.disagreement("is set in two ways")
        self.keep(
            one,
            Snapshot(
                containers.merge_items(self, type(one), *(s and s.items for s in states)), fields
            ),
        )
        parts = self.heap.fixed_parts(one)
        sides = [
            [NOTHING] * len(parts) if x is NOTHING else self.heap.fixed_parts(x) for x in (a, b)
        ]
        for part, pair in zip(parts, zip(*sides, strict=True), strict=True):
            if self.value(*pair) is not part:
                raise _Conflict(a, b)
        return one


def _index(value: Any, order: Any) -> Value:
    """Which merged option a value is: its own option `i` has the place `order[i]`."""
    if type(value) is not Choice:
        return p.constant(order[0], DType.INT64)
    if list(order) == list(range(len(order))):
        return value.index
    index = p.constant(order[0], DType.INT64)
    for own, place in enumerate(order[1:], 1):
        index = p.select(p.equal(value.index, own), p.constant(place, DType.INT64), index)
    return index


def _view_parts(tensor: SymbolicTensor) -> list[Any]:
    """The values and symbols that taking the tensor's views again would need."""
    parts: list[Any] = []
    for view in tensor.views:
        for leaf in leaves((view.args, view.kwargs)):
            parts += [leaf.value] if type(leaf) in (Operand, Scalar) else sizes.symbols_in(leaf)
    return [*parts, tensor.first_value] if tensor.views else parts


def _name_value(value: Any, name: str) -> None:
    if type(value) is SymbolicTensor and not value.operand.value.name and name.isidentifier():
        value.operand.value.name = name
