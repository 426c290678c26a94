"""A captured graph as readable Python."""

import collections
import keyword
import re
from collections.abc import Iterator, Sequence
from typing import Any

from oarlock.graph import Block, Graph, Node, Polynomial, Symbol, Value, sizes
from oarlock.ops import primitives as p
from oarlock.ops.calls import Slot, call, call_of, called_name, map_nest

_OPERATORS = {
    **{"add": "+", "sub": "-", "mul": "*", "truediv": "/", "div": "/", "floordiv": "//"},
    **{"mod": "%", "pow": "**", "matmul": "@", "subtract": "-", "multiply": "*", "divide": "/"},
    **{"gt": ">", "ge": ">=", "lt": "<", "le": "<=", "eq": "==", "ne": "!="},
    **{"less": "<", "less_equal": "<=", "equal": "==", "bit_and": "&", "bit_or": "|"},
}


class _Code(str):
    def __repr__(self) -> str:
        return str(self)


def render(graph: Graph, name: str, parameters: Sequence[str]) -> str:
    """The graph as a function of `parameters`. Other inputs are read from where they are."""
    return Renderer(parameters).function(graph, name if name.isidentifier() else "function")


class Renderer:
    def __init__(self, parameters: Sequence[str]) -> None:
        self.parameters = parameters
        self.names: dict[Value | Symbol, str] = {}
        self.taken = set(parameters)
        self.counts: collections.Counter[str] = collections.Counter()  # Of the names of each stem.

    def function(self, graph: Graph, name: str) -> str:
        lines = []
        for value in graph.body.params:
            if value.name in self.parameters:
                self.names[value] = str(value.name)
            else:
                lines.append(f"{self.name(value)} = read({value.name!r})")
        lines += self.bindings(graph.body.binds, graph.body.params)
        lines += self.block(graph.body)
        lines.append(f"return {self.listed(graph.body.results)}".rstrip())
        return "\n    ".join([f"def {name}({', '.join(self.parameters)}):", *lines]) + "\n"

    def name(self, value: Value | Symbol) -> str:
        if value not in self.names:
            raw = "size" if isinstance(value, Symbol) else value.name or "t"
            stem = re.sub(r"\W+", "_", raw.removeprefix("self."), flags=re.ASCII).strip("_") or "t"
            name = stem = f"_{stem}" if stem[0].isdigit() or keyword.iskeyword(stem) else stem
            while name in self.taken:
                self.counts[stem] += 1
                name = f"{stem}_{self.counts[stem]}"
            self.taken.add(name)
            self.names[value] = name
        return self.names[value]

    def listed(self, values: Sequence[Value]) -> str:
        return ", ".join(map(self.name, values))

    def assign(self, targets: Sequence[Value], values: Sequence[Value]) -> list[str]:
        return [f"{self.listed(targets)} = {self.listed(values)}"] if targets else []

    def bindings(self, symbols: Sequence[Symbol], values: Sequence[Value]) -> Iterator[str]:
        for symbol in symbols:
            holders = [v for v in values if symbol.size in v.type.shape]
            if holders:
                axis = holders[0].type.shape.index(symbol.size)
                yield f"{self.name(symbol)} = {self.name(holders[0])}.shape[{axis}]"

    def block(self, block: Block) -> list[str]:
        return [line for node in block.nodes for line in self.statement(node)]

    def statement(self, node: Node) -> Iterator[str]:
        if node.op is p.branch:
            heads = f"if {self.name(node.inputs[0])}:", "else:"
            for head, arm in zip(heads, node.blocks, strict=True):
                yield head
                yield from _indented([*self.block(arm), *self.assign(node.outputs, arm.results)])
        elif node.op is p.loop:
            yield from self.loop(node)
        elif node.op is p.bind_size:
            yield f"{self.name(node.binds[0])} = int({self.name(node.inputs[0])})"
        elif node.op is p.check:
            yield f"assert {self.name(node.inputs[0])}, {node.attrs['message']!r}"
        elif node.op is p.require:
            condition = node.attrs["condition"]
            yield f"assert {self.show(condition.size)} {condition.relation} 0"
        elif (short := self.inlined(node)) is not None:
            self.names[node.output] = short
        else:
            expression = self.expression(node)
            yield f"{self.listed(node.outputs)} = {expression}" if node.outputs else expression
        yield from self.bindings(node.binds, node.outputs)

    def loop(self, node: Node) -> Iterator[str]:
        (body,) = node.blocks
        again, *results = body.results
        yield from self.assign(body.params, node.inputs)
        yield "while True:"
        lines = [*self.bindings(body.binds, body.params), *self.block(body)]
        leave = [*self.assign(node.outputs, results), "break"]
        lines += [f"if not {self.name(again)}:", *_indented(leave)]
        yield from _indented([*lines, *self.assign(body.params, results[: len(body.params)])])

    def inlined(self, node: Node) -> str | None:
        if node.op is p.constant and node.output.rank == 0:
            return repr(node.attrs["value"].item())
        if node.op is p.size_value:
            return f"({self.show(node.attrs['size'])})"
        return "None" if node.op is p.undefined else None

    def show(self, nest: Any, inputs: Sequence[Value] = ()) -> str:
        def leaf(item: Any) -> Any:
            if type(item) is Slot:
                return _Code(self.name(inputs[item.index]))
            if type(item) is Polynomial:
                return _Code(sizes.format_size(item, self.name))
            if item is None or item is ... or type(item) in (bool, int, float, str):
                return item
            return item.tolist() if hasattr(item, "tolist") else str(item)

        return repr(map_nest(leaf, nest))

    def expression(self, node: Node) -> str:
        if node.op is not call:
            name, args, kwargs = node.op.name, [self.name(x) for x in node.inputs], node.attrs
        else:
            name, kwargs = called_name(node), call_of(node).kwargs
            args = [self.show(argument, node.inputs) for argument in call_of(node).args]
        method = name.removeprefix("Tensor.").strip("_")
        if method not in _OPERATORS and method[1:] in _OPERATORS and name.endswith("__"):
            method, args = method[1:], args[::-1]
        if method in _OPERATORS and len(args) == 2 and not kwargs:
            return f"{args[0]} {_OPERATORS[method]} {args[1]}"
        if method == "getitem_dygraph":
            return f"{args[0]}[{args[1]}]"
        args += [f"{key}={self.show(value, node.inputs)}" for key, value in kwargs.items()]
        return f"{'paddle.' * (node.op is call)}{name}({', '.join(args)})"


def _indented(lines: list[str]) -> list[str]:
    return [f"    {line}" for line in lines or ["pass"]]
