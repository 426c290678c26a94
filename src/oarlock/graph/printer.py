"""A graph as text."""

import re
from collections.abc import Iterator

from oarlock.graph.ir import Block, Graph, Value


def format_graph(graph: Graph) -> str:
    names: dict[Value, str] = {}

    def name(value: Value) -> str:
        return names.setdefault(value, f"%{len(names)}")

    def declare(values: list[Value]) -> str:
        return ", ".join(f"{name(value)}: {value.type}" for value in values)

    def lines(block: Block, indent: str) -> Iterator[str]:
        for node in block.nodes:
            call = node.op.describe(node, [name(value) for value in node.inputs])
            yield indent + (f"{declare(node.outputs)} = {call}" if node.outputs else call)
            for inner in node.blocks:
                yield f"{indent}  block({declare(inner.params)}):"
                yield from lines(inner, indent + "    ")
        yield f"{indent}yield {', '.join(map(name, block.results))}".rstrip()

    head = [f"graph {graph.name}:"]
    for value in graph.body.params:
        head.append(f"  input {declare([value])}" + (f"  # {value.name}" if value.name else ""))
    head += [f"  given {condition}" for condition in graph.conditions]
    return _renumber_symbols("\n".join([*head, *lines(graph.body, "  ")]))


def _renumber_symbols(text: str) -> str:
    """Renumbers symbols from 0, since their serials depend on all that was compiled before."""
    seen: dict[str, str] = {}
    return re.sub(r"(?<![\w.'])s\d+\b", lambda m: seen.setdefault(m[0], f"s{len(seen)}"), text)
