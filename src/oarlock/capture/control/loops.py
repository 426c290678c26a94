"""Traces a loop that ends on a tensor as a `loop` node.

The body is traced from a template of the state at the header. Whatever a trip changes becomes a
loop-carried parameter in the next template, until a trip changes nothing else: a fixed point.
"""

from typing import Any

from oarlock.capture.breaks import Break, Unsupported
from oarlock.capture.control.branches import flag_value
from oarlock.capture.control.merger import State
from oarlock.capture.control.merging import merge
from oarlock.capture.control.paths import Body, Exploration
from oarlock.capture.control.phi import Join, Predecessor, add_node
from oarlock.capture.control.tree import Flag, Outcome, Path
from oarlock.capture.state.context import Context
from oarlock.capture.state.provenance import OpenLoop
from oarlock.capture.state.values import storage_serials
from oarlock.graph import (
    Block,
    DType,
    ListType,
    Location,
    Polynomial,
    Size,
    Symbol,
    TensorType,
    Value,
    sizes,
)
from oarlock.ops import primitives as p

_MOST_PASSES = 12
_MOST_NEW_FORMS = 3
_MOST_PEELED = 1
_TRIP = TensorType(DType.INT64, ())


def trace_loop(ctx: Context, entry: Path, body: Body) -> list[Outcome]:
    """Traces the loop, and returns the paths that leave it."""
    location = ctx.user_location()
    trips = (Value(_TRIP),) if ctx.speculation_log.has("trip-provenance") else ()
    ctx.aliases.provenance.loops.append(OpenLoop(next(storage_serials), trips))
    try:
        return _LoopTrace(ctx, entry, body, location).run()
    except Unsupported as problem:
        cause = Break(problem.name, problem.reason, location)
        ctx.speculation_log.restart("unroll", body.site, reason=cause)
    finally:
        ctx.aliases.provenance.loops.pop()


class _LoopTrace:
    """Iterates the trace of one loop's body to a fixed point."""

    def __init__(self, ctx: Context, entry: Path, body: Body, location: Location | None) -> None:
        self.ctx, self.entry, self.body, self.location = ctx, entry, body, location
        self.template = entry.state
        self.counters = ctx.aliases.provenance.loops[-1].trips
        self.carried = self._join(Block(), Block())
        self.carried.finish()

    def run(self) -> list[Outcome]:
        ctx, changing = self.ctx, ["a variable"]
        assumed, new_forms = len(ctx.graph.conditions), 0
        for _ in range(_MOST_PASSES):
            block = self._new_block()
            start = Path(self.template.copy(), block, dict(self.entry.facts), is_past_stop=True)
            del ctx.graph.conditions[assumed:]  # An earlier pass knew less of the sizes.
            ctx.aliases.open_loops += 1
            outcomes = Exploration(ctx, start, trace_loop, self.body).run()
            ctx.aliases.open_loops -= 1
            ctx.builder.location = self.location
            trip = next((outcome for outcome in outcomes if self._goes_on(outcome[0])), None)
            join = self._join(block, block)
            merged, undecided = merge(join, self.template, trip and trip[0].state)
            if trip is None or self._fits(join):
                exits = [outcome for outcome in outcomes if outcome is not trip]
                return self._finish(block, join, trip, exits)
            if undecided:
                self._peel()
                new_forms += 1
            if new_forms > _MOST_NEW_FORMS:
                break
            join.finish()
            self.template, self.carried, changing = merged, join, undecided or changing
        raise Unsupported(
            "paths-disagree", f"{changing[0]} takes a new form on every trip of a loop"
        )

    def _join(self, first: Block, second: Block, is_open: bool = False) -> Join:
        ctx = self.ctx
        return Join(ctx, self.body.site, Predecessor(ctx, first), Predecessor(ctx, second, is_open))

    def _goes_on(self, path: Path) -> bool:
        return self.body.holds(path.state.frames)

    def _peel(self) -> None:
        """Restarts with a trip peeled: None or a number often has its lasting form after one."""
        for trip in range(_MOST_PEELED):
            if not self.ctx.speculation_log.has("peel", (self.body.site, trip)):
                self.ctx.speculation_log.restart("peel", (self.body.site, trip))

    def _new_block(self) -> Block:
        block = Block([*self.carried.outputs, *self.counters], binds=self.carried.shape_symbols)
        with self.ctx.builder.inside(block):
            self.carried.bind_carriers()
        return block

    def _fits(self, join: Join) -> bool:
        """Whether the join's second predecessor differs from the template only in parameters."""
        values = [phi.sources[0] for phi in join.phis.values()]
        symbols = [a.symbol if isinstance(a, Polynomial) else None for a, _ in join.symbols]
        if join.is_widened or len(set(values)) < len(values) or len(set(symbols)) < len(symbols):
            return False
        parameters = {*self.carried.merged, *self.carried.symbols.values()}
        if not parameters.issuperset([*values, *symbols]):
            return False
        lists = [c for c in join.phis.values() if isinstance(c.merged.type, ListType)]
        pairs = zip(symbols, join.symbols.values(), strict=True)
        return all(old and old.low <= new.low for old, new in pairs) and all(
            c.sources[0] is not None and c.sources[0].type == c.merged.type for c in lists
        )

    def _arguments(self, join: Join, block: Block) -> list[Value]:
        """The values that the join's second predecessor gives to the parameters."""
        values: Any = dict(phi.sources for phi in join.phis.values())
        given = {a.symbol: b for a, b in join.symbols if isinstance(a, Polynomial) and a.symbol}
        with self.ctx.builder.inside(block):
            return self.carried.fill(values, given)

    def _finish(
        self, block: Block, join: Join, trip: Outcome | None, exits: list[Outcome]
    ) -> list[Outcome]:
        ctx = self.ctx
        if not exits:
            if trip is None:
                return []
            raise Unsupported("varying-value", "no path leaves this loop but by raising")
        next_values = self._arguments(join, block)
        with ctx.builder.inside(block):
            again = flag_value(trip[1] if trip else False)
            next_values += [counter + 1 for counter in self.counters]
        first_values = self._first_values()
        with ctx.builder.inside(self.entry.block):
            first_values += [p.constant(0, DType.INT64) for _ in self.counters]
        leaving = self._join(block, Block())
        outcomes = [self._leave(leaving, *outcome, len(exits) == 1) for outcome in exits]
        leaving.finish()
        block.results = [again, *next_values, *leaving.sources(0)]
        renamed = {symbol: Symbol(symbol.hint, symbol.low) for symbol in self.carried.shape_symbols}
        outputs = [*(_retyped(value, renamed) for value in block.params), *leaving.outputs]
        binds = (*renamed.values(), *leaving.shape_symbols)
        with ctx.builder.inside(self.entry.block):
            add_node(ctx, p.loop, first_values, outputs, [block], binds)
            leaving.bind_carriers()
        return outcomes

    def _first_values(self) -> list[Value]:
        start = self._join(self._new_block(), self.entry.block, is_open=True)
        merge(start, self.template, self.entry.state)
        if not self._fits(start):
            raise Unsupported("paths-disagree", "a loop starts from a state unlike its later ones")
        return self._arguments(start, self.entry.block)

    def _leave(self, leaving: Join, path: Path, flag: Flag, is_only: bool) -> Outcome:
        """Brings a path from the block of the loop into the one around it."""
        state, _ = merge(leaving, path.state, None)
        taken = True if is_only or isinstance(flag, bool) else leaving.value(flag, None)
        ends_trip = _ends_trip(state, self.body)
        return Path(state, self.entry.block, self.entry.facts, ends_trip=ends_trip), taken


def _ends_trip(state: State, body: Body) -> bool:
    """Whether leaving this loop has brought the path to the header of one around it."""
    if len(state.frames) != body.depth:
        return False
    around = state.frames[-1].routine.flow.loops.get(state.frames[-1].pc)
    return around is not None and body.loop.header in around.body


def _retyped(value: Value, renamed: dict[Symbol, Symbol]) -> Value:
    if isinstance(value.type, ListType):
        return Value(value.type)
    symbols: dict[Symbol, Size] = {old: new.size for old, new in renamed.items()}
    return Value(TensorType(value.dtype, tuple(sizes.substitute(n, symbols) for n in value.shape)))
