"""Closes open `if` nodes, and merges the paths in them that have reached the same join point."""

from oarlock.capture.breaks import Break, Unsupported
from oarlock.capture.control.merging import merge
from oarlock.capture.control.phi import Join, Predecessor, add_node
from oarlock.capture.control.tree import Flag, Outcome, Path, Split
from oarlock.capture.state.context import Context
from oarlock.graph import DType, Value
from oarlock.ops import primitives as p


class MergeFailure(Exception):
    """The paths below a split cannot be merged."""

    def __init__(self, split: Split, problem: Unsupported) -> None:
        self.split, self.cause = split, Break(problem.name, problem.reason, split.location)


def close(ctx: Context, node: Path | Split) -> list[Outcome]:
    """Ends the `if` nodes below `node`, and gives one path for each place that they lead to."""
    if isinstance(node, Path):
        return [(node, True)]
    sides = [
        {path.place(): (path, flag) for path, flag in close(ctx, child)} for child in node.children
    ]
    join = Join(ctx, node.site, Predecessor(ctx, node.arms[0]), Predecessor(ctx, node.arms[1]))
    join.likely, ctx.builder.location = node.likely, node.location
    outcomes: list[Outcome] = []
    for place in sides[0] | sides[1]:
        (a, a_flag), (b, b_flag) = (side.get(place, (None, False)) for side in sides)
        outcomes.append((_joined(join, node, a, b), _flag(join, node, a_flag, b_flag)))
    join.finish()
    for side, arm in enumerate(node.arms):
        arm.results = join.sources(side)
    with ctx.builder.inside(node.block):
        add_node(ctx, p.branch, [node.flag], join.outputs, node.arms, join.shape_symbols)
        join.bind_carriers()
    return outcomes if len(outcomes) > 1 else [(outcomes[0][0], True)]


def _joined(join: Join, split: Split, a: Path | None, b: Path | None) -> Path:
    model = a or b
    assert model is not None
    try:
        state, _ = merge(join, *(path.state if path else None for path in (a, b)))
    except Unsupported as problem:
        raise MergeFailure(split, problem) from None
    return Path(state, split.block, split.facts, ends_trip=model.ends_trip)


def _flag(join: Join, split: Split, a: Flag, b: Flag) -> Flag:
    if type(a) is bool and type(b) is bool:
        if a == b:
            return a
        with join.ctx.builder.inside(split.block):
            return split.flag if a else ~split.flag
    return join.value(*join.on_each_side(flag_value, a, b))


def flag_value(flag: Flag) -> Value:
    return p.constant(flag, DType.BOOL) if isinstance(flag, bool) else flag
