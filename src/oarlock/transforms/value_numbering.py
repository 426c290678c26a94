"""Value numbering: two values of a graph get one number if they are computed in the same way."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from oarlock.graph import Block, Graph, Location, Node, Polynomial, Symbol, Value, sizes
from oarlock.graph.reachability import reachable
from oarlock.ops import primitives as p
from oarlock.ops.calls import attribute_key, map_nest
from oarlock.transforms.dead_code import remove_dead_code


class ValueNumbering:
    """A table of value numbers, which hold across the calls of `number`."""

    def __init__(self) -> None:
        self._numbers: dict[Hashable, int] = {}
        self._stand_ins: dict[int, Symbol] = {}  # One symbol for all that have a number.
        self._operands: list[tuple[int, ...]] = []
        self._locations: list[Location | None] = []
        self._of: dict[Value | Symbol, int] = {}
        self._is_unique: Callable[[Node], bool] = lambda node: False

    def number(
        self,
        graph: Graph,
        results: list[Value],
        names: Mapping[Value, Hashable],
        is_unique: Callable[[Node], bool] = lambda node: False,
    ) -> list[int]:
        """Numbers the results. `names` identify parameters; an `is_unique` node matches none."""
        # A loop is numbered by all that it carries, so it must carry nothing idle.
        body = remove_dead_code(replace(graph, body=replace(graph.body, results=results))).body
        self._of, self._is_unique = {}, is_unique
        for param, copy in zip(graph.body.params, body.params, strict=True):
            self._of[copy] = self._intern(names.get(param, param), (), None)
        self._visit(body, 0)
        return [self._of[value] for value in body.results]

    def of_parameter(self, param: Value) -> int:
        return self._intern(param, (), None)

    def sources(self, numbers: Iterable[int]) -> set[int]:
        """These numbers, and all that they are computed from."""
        return reachable(numbers, self._operands.__getitem__)

    def first_location(self, numbers: Iterable[int]) -> Location | None:
        return next(filter(None, (self._locations[number] for number in sorted(numbers))), None)

    def _intern(self, label: Hashable, operands: Iterable[int], location: Location | None) -> int:
        key = label, tuple(operands)
        if key not in self._numbers:
            self._numbers[key] = len(self._operands)
            self._operands.append(key[1])
            self._locations.append(location)
        return self._numbers[key]

    def _visit(self, block: Block, depth: int) -> None:
        for node in block.nodes:
            inputs = [self._of[value] for value in node.inputs]
            for inner in node.blocks:
                for position, param in enumerate(inner.params):
                    start = inputs[position : position + 1]
                    self._of[param] = self._intern((depth, position), start, node.location)
                self._bind(inner.binds, inner.params, node)
                self._visit(inner, depth + 1)
            for position, output in enumerate(node.outputs):
                self._of[output] = self._result(node, position, inputs)
            self._bind(node.binds, node.outputs, node)

    def _result(self, node: Node, position: int, inputs: list[int]) -> int:
        results = [[self._of[value] for value in block.results] for block in node.blocks]
        if node.op is p.branch:
            first, second = (arm[position] for arm in results)
            operands = [*inputs, first, second]
            return first if first == second else self._intern(node.op, operands, node.location)
        attrs = {key: value for key, value in node.attrs.items() if key != "premises"}
        bound = sorted(self._of[s] for s in sizes.symbols_in(attrs) if s in self._of)
        label = (
            node if self._is_unique(node) else node.op,
            attribute_key(map_nest(self._renamed, attrs)),
        )
        operands = [*inputs, *bound, *(number for block in results for number in block)]
        return self._intern((label, position), operands, node.location)

    def _bind(self, symbols: Iterable[Symbol], values: list[Value], node: Node) -> None:
        for symbol in symbols:
            giver = next((x for x in values if symbol.size in x.type.shape), None)
            if giver is None:
                label, operands = "size", [self._of[value] for value in node.inputs]
            else:
                label, operands = f"axis {giver.type.shape.index(symbol.size)}", [self._of[giver]]
            self._of[symbol] = self._intern(label, operands, node.location)
            self._stand_ins.setdefault(self._of[symbol], symbol)

    def _renamed(self, leaf: Any) -> Any:
        if type(leaf) is not Polynomial:
            return leaf
        bound = (symbol for symbol in sizes.symbols_in(leaf) if symbol in self._of)
        return sizes.substitute(leaf, {s: self._stand_ins[self._of[s]].size for s in bound})
