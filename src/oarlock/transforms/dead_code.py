"""Dead code elimination: removes what neither a result nor an ordered node depends on."""

from collections.abc import Collection, Iterator, Sequence
from typing import TypeAlias

from oarlock.graph import Block, Graph, Node, Symbol, Value, sizes
from oarlock.graph.reachability import reachable
from oarlock.ops import primitives as p
from oarlock.ops.calls import called_name
from oarlock.ops.formulas import op_def
from oarlock.transforms.failures import can_raise, is_tried, with_failures_ordered
from oarlock.transforms.queries import is_control
from oarlock.transforms.rewriting import Rewriter

_Item: TypeAlias = Node | Value | Symbol


def remove_dead_code(graph: Graph, keeps_failures: bool = False) -> Graph:
    """The graph without dead nodes or unused results of branches and loops. Parameters stay.

    With `keeps_failures`, it still fails wherever an unused op would have. Otherwise only an op
    under a `try` counts.
    """
    live = _Liveness(graph).live
    unused = (x for x in _unused(graph.body, live) if keeps_failures or is_tried(x))
    if raising := set(filter(can_raise, unused)):
        graph = with_failures_ordered(graph, raising)
        live = _Liveness(graph).live
    return _Elimination(graph, live).run()


def keep_unread_failures(graph: Graph) -> Graph:
    """Keeps the failure of an op whose result gives only its type, as to `zeros_like`.

    After lowering, the program's indices cannot always be told from those that formulas make.
    """
    fills = {node for node in graph.body.walk() if op_def(called_name(node)).reads_only_type}
    if not fills:
        return graph
    unread = set(_unused(graph.body, _Liveness(graph, fills).live))
    raising = set(filter(can_raise, unread & _Liveness(graph).live))
    return with_failures_ordered(graph, raising) if raising else graph


def _unused(block: Block, live: set[_Item]) -> Iterator[Node]:
    """The dead nodes. Those in the blocks of an unused gradient never run, and are left out."""
    for node in block.nodes:
        if node not in live:
            yield node
        if node in live or is_control(node):
            for inner in node.blocks:
                yield from _unused(inner, live)


class _Liveness:
    def __init__(self, graph: Graph, fills: Collection[Node] = ()) -> None:
        self.fills = fills  # Their first operand does not count as used.
        self.needs: dict[_Item, list[_Item]] = {}  # Beyond a node's inputs and a value's node.
        self.has_inner_symbols = False
        roots: list[_Item] = list(graph.body.results)
        self._survey(graph.body, None, roots)
        self.live = reachable(roots, self._needed_by)

    def _needed_by(self, item: _Item) -> list[_Item]:
        needs = list(self.needs.get(item, ()))
        if isinstance(item, Value):
            needs += [item.node] if item.node else []
            needs += sizes.symbols_in(item.type.shape) if self.has_inner_symbols else ()
        elif isinstance(item, Node) and not is_control(item):
            needs += item.inputs[1:] if item in self.fills else item.inputs
            needs += item.used_symbols() if self.has_inner_symbols else ()
        return needs

    def _need(self, item: _Item, *others: _Item) -> None:
        self.needs.setdefault(item, []).extend(others)

    def _survey(self, block: Block, parent: Node | None, roots: list[_Item]) -> None:
        for node in block.nodes:
            if parent is not None:
                self._need(node, parent)
            if not is_control(node) and node.op.is_ordered(node):
                roots.append(node)
            self._note_binds(node.binds, node.outputs, node)
            for inner in node.blocks:
                self._note_binds(inner.binds, inner.params, node)
                self._survey(inner, node, roots)
                if not is_control(node):
                    self._need(node, *inner.params, *inner.results)
            if node.op is p.branch:
                self._note_branch(node)
            elif node.op is p.loop:
                self._note_loop(node)

    def _note_binds(self, binds: Sequence[Symbol], values: Sequence[Value], node: Node) -> None:
        for symbol in binds:
            self.has_inner_symbols = True
            givers = [value for value in values if symbol.size in value.type.shape]
            self._need(symbol, node, *givers[:1])

    def _note_branch(self, node: Node) -> None:
        self._need(node, *node.inputs)
        for output, *results in zip(node.outputs, *(b.results for b in node.blocks), strict=True):
            self._need(output, *results)

    def _note_loop(self, node: Node) -> None:
        (body,) = node.blocks
        again, *results = body.results
        self._need(node, again)
        for output, result in zip(node.outputs, results, strict=True):
            self._need(output, result)
        for param, start, output in zip(body.params, node.inputs, node.outputs, strict=False):
            self._need(param, start, output)
            self._need(output, param)


class _Elimination(Rewriter):
    def __init__(self, source: Graph, live: set[_Item]) -> None:
        super().__init__(source)
        self.live = live

    def rewrite(self, node: Node) -> Sequence[Value]:
        if node not in self.live:
            return ()
        if not is_control(node):
            return self.copy(node)
        kept = [i for i, output in enumerate(node.outputs) if output in self.live]
        if node.op is p.loop:
            inputs = [node.inputs[i] for i in kept if i < len(node.inputs)]
            yielded = [0, *(1 + i for i in kept)]
        else:
            inputs, yielded = node.inputs, kept
        pruned = Node(node.op, inputs, node.attrs, [node.outputs[i] for i in kept])
        pruned.binds, pruned.location = self._bound(node.binds), node.location
        for block in node.blocks:
            params = [param for param in block.params if param in self.live]
            results = [block.results[i] for i in yielded]
            pruned.blocks.append(Block(params, block.nodes, results, self._bound(block.binds)))
        for old, new in zip(pruned.outputs, self.copy(pruned), strict=True):
            self.values[old], new.name = new, old.name
        return ()

    def _bound(self, binds: Sequence[Symbol]) -> tuple[Symbol, ...]:
        return tuple(symbol for symbol in binds if symbol in self.live)
