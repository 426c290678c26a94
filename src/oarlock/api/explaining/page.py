"""A report as one HTML page. This gathers its data, and `page.html` draws it."""

import ast
import collections
import importlib.resources
import json
import linecache
from collections.abc import Iterable, Sequence
from typing import Any

from oarlock.api.explaining.timing import HostCall, host_call_of
from oarlock.api.inspecting.rendering import Renderer
from oarlock.graph import Block, Graph, Location, Node, Value
from oarlock.ops import primitives as p
from oarlock.ops.calls import call

_LONGEST_TEXT = 400
_CONTEXT_LINES = 3


class Page:
    """A report's page. Its graphs are one list of rows, each naming the rows that it reads."""

    def __init__(self, host_calls: Iterable[HostCall]) -> None:
        self._host_calls = set(host_calls)
        self._rows: list[dict[str, Any]] = []
        self._notes: list[dict[str, Any]] = []
        self._lines: dict[tuple[str, int], int] = {}
        self._makers: dict[Value, int] = {}
        self._renderer = Renderer(())

    def add_note(self, kind: str, text: str, location: Location | None, share: str = "") -> None:
        """Adds an entry to the list at the top, and a mark to its line."""
        place = str(location or "")
        self._notes.append(
            {"kind": kind, "text": text, "place": place, "share": share}
            | {"line": self._line(location)}
        )

    def add_break(self, text: str, location: Location | None) -> None:
        self._row("break", text, 0, location)

    def add_graph(self, title: str, graph: Graph) -> None:
        self._renderer, self._makers = Renderer(()), {}
        head = self._row("graph", title, 0, None)
        self._block(graph.body, 0)
        results = graph.body.results
        self._row("end", f"return {self._renderer.listed(results)}", 0, None, results)
        self._rows[head]["last"] = len(self._rows) - 1

    def html(self, title: str, summary: str) -> str:
        data = {"title": title, "summary": summary, "notes": self._notes, "rows": self._rows}
        text = json.dumps(data | {"sources": self._sources()}, separators=(",", ":"))
        template = importlib.resources.files(__package__).joinpath("page.html").read_text("utf-8")
        return template.replace("{{data}}", text.replace("<", "\\u003c"))  # It cannot end a tag.

    def _line(self, location: Location | None) -> int | None:
        if location is None:
            return None
        return self._lines.setdefault((location.file, location.line), len(self._lines))

    def _row(
        self,
        kind: str,
        text: str,
        depth: int,
        location: Location | None,
        reads: Sequence[Value] = (),
        makes: Sequence[Value] = (),
    ) -> int:
        for value in reads:  # An input is drawn where it is first read, to keep edges short.
            if value.node is None and value not in self._makers:
                source = f"{self._renderer.name(value)} = input {value.name or ''}"
                self._row("input", source, depth, location, (), [value])
        types = [f"{x.dtype}{self._renderer.show(list(x.type.shape))}" for x in makes]
        self._rows.append(
            {
                "kind": kind,
                "text": text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "...",
                "type": ", ".join(types),
                "depth": depth,
                "line": self._line(location),
                "reads": sorted({self._makers[x] for x in reads if x in self._makers}),
            }
        )
        self._makers.update(dict.fromkeys(makes, len(self._rows) - 1))
        return len(self._rows) - 1

    def _block(self, block: Block, depth: int) -> None:
        for node in block.nodes:
            if node.blocks:
                self._nested(node, depth)
            elif text := next(self._renderer.statement(node), None):
                is_host = node.op is call and host_call_of(node) in self._host_calls
                kind = "host" if is_host else "op"
                self._row(kind, text, depth, node.location, node.inputs, node.outputs)

    def _nested(self, node: Node, depth: int) -> None:
        listed, location = self._renderer.listed, node.location
        head = self._row(
            "block", f"{node.op.name} {listed(node.inputs)}", depth, location, node.inputs
        )
        titles = {p.branch: ["then", "else"], p.loop: ["each trip"]}.get(node.op)
        for title, block in zip(
            titles or ["backward"] * len(node.blocks), node.blocks, strict=True
        ):
            arm = self._row(
                "arm", f"{title} {listed(block.params)}", depth + 1, location, (), block.params
            )
            self._rows[arm]["reads"] = [head] * bool(block.params)
            self._block(block, depth + 1)
        results = [x for block in node.blocks for x in block.results]
        text = f"{listed(node.outputs)} = " * bool(node.outputs) + f"end of {node.op.name}"
        end = self._row("end", text, depth, location, results, node.outputs)
        self._rows[end]["reads"].append(head)
        self._rows[head]["last"] = end - 1

    def _sources(self) -> list[dict[str, Any]]:
        """The source of only the functions that the report mentions, since pages get shared."""
        by_file: dict[str, dict[int, int]] = collections.defaultdict(dict)
        for (file, number), line in self._lines.items():
            by_file[file][number] = line
        sources = []
        for file, used in by_file.items():
            texts = dict(enumerate(linecache.getlines(file), 1))
            spans = _function_spans("".join(texts.values()))
            shown = set(used)
            for number in used:
                near = range(number - _CONTEXT_LINES, number + _CONTEXT_LINES + 1)
                around = min((span for span in spans if number in span), key=len, default=near)
                shown |= texts.keys() & around
            lines = [
                [number, texts.get(number, "(no source)").rstrip(), used.get(number)]
                for number in sorted(shown)
            ]
            sources.append({"file": file, "lines": lines})
        return sources


def _function_spans(source: str) -> list[range]:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return []
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)]
    return [range(node.lineno, (node.end_lineno or node.lineno) + 1) for node in functions]
