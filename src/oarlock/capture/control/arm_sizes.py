"""Hints for the arms of a test on sizes, which the hints around it take only one of.

A compiled call can leave an arm to eager or to another graph, and moves hints only when a kernel
refuses them. A saved model has only the one graph, so each arm gets premises that take it.
"""

import os
from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations

import paddle

from oarlock.capture.breaks import GuessRefused, Unsupported
from oarlock.capture.control.tree import Path, Split, ancestors
from oarlock.capture.polyfills import iterators
from oarlock.capture.state.context import Context, Fork, Refused
from oarlock.graph import Block, Condition, Symbol, TensorType, hint_policy, sizes
from oarlock.graph.hint_policy import Hints, hints_meeting, hold_at, value_at
from oarlock.graph.premises import Premises, holds_unless_empty
from oarlock.ops import primitives as p

_MOST_RECENT = 3
_MOST_DOUBLINGS = 4

_WRAPPERS = tuple(os.path.dirname(x.__file__) + os.sep for x in (paddle.tensor, paddle.nn))
_DIFFER_IF_EMPTY = ("cosine_similarity",)


def _premises(node: Path | Split) -> Premises:
    return node.facts.get(Premises) or Premises()


def enter(ctx: Context, node: Path | Split) -> None:
    if ctx.request.sizes_are_free:
        ctx.premises[node.block] = _premises(node)
        ctx.builder.assume(_premises(node))


def choose(ctx: Context, split: Split) -> None:
    """Gives the arms of a new split their premises. The end of a loop has no code to trace."""
    if split.condition is None:
        return
    around = _premises(split)
    for path, test in zip(
        split.children, (split.condition, split.condition.negated()), strict=True
    ):
        hints = None if split.is_of_iterator or test.evaluate() else _meeting(ctx, split, test)
        path.facts[Premises] = Premises(
            (*around.conditions, test), {**around.hints, **(hints or {})}
        )


def waive(ctx: Context, path: Path, fork: Fork) -> bool:
    """Answers a test of Paddle's own for an empty tensor as if it were not, for one call.

    Most of its wrappers only spare a kernel which gives the same, and a branch would stop fusion.
    """
    test = fork.subject
    if ctx.request.least_size or not isinstance(test, Condition) or fork.answers != (True, False):
        return False
    frame = next((x for x in reversed(ctx.frames) if not x.routine.is_polyfill), None)
    if frame is None or ctx.frames[-1].routine.code.co_filename == iterators.__file__:
        return False
    code, answer = frame.routine.code, test.evaluate()
    if not code.co_filename.startswith(_WRAPPERS) or code.co_name in _DIFFER_IF_EMPTY:
        return False
    is_on_inputs = sizes.symbols_in(test) <= set(ctx.graph.body.binds)
    is_waived = is_on_inputs and holds_unless_empty(test if answer else test.negated())
    # `interpolate` only rounds its scale otherwise.
    if not (is_waived or (code.co_name == "interpolate" and test.relation == "==" and not answer)):
        return False
    path.facts[test], path.facts[waive] = answer, (*path.facts.get(waive, ()), test)
    return True


def forget_waived(path: Path) -> None:
    for test in path.facts.pop(waive, ()):
        del path.facts[test]


def is_required(ctx: Context, split: Split) -> bool:
    """Whether the graph asserts this test, which only an empty input fails."""
    test, request = split.condition, ctx.request
    may_assert = request.enters_loops if split.is_of_iterator else request.fills_caches
    return may_assert and test is not None and holds_unless_empty(test)


def try_others(ctx: Context, path: Path) -> bool:
    """After a kernel has refused the hints, moves to others that take the same arm."""
    if not ctx.request.sizes_are_free:
        return path.guesses < _MOST_DOUBLINGS and _double_hints(ctx, path)
    premises, kept = _premises(path), _kept(ctx, path)
    for attempt, hints in enumerate(_other_hints(ctx, path), 1):
        is_new = attempt > path.guesses and any(s.hint != hint for s, hint in hints.items())
        if is_new and hold_at(kept, hints) and _fit(ctx, path, hints):
            path.facts[Premises] = replace(premises, hints={**premises.hints, **hints})
            path.guesses = attempt
            return True
    return False


def raises_surely(ctx: Context, path: Path, cause: Unsupported) -> bool:
    """A kernel may refuse only the guessed sizes, or a trip that the hints have no row for."""
    if isinstance(cause, Refused):  # It is some path behind this one that raises.
        return False
    if isinstance(cause, GuessRefused):
        if ctx.request.sizes_are_free:
            return _are_forced(_premises(path))
        if all(test.evaluate() for test in _tests(path)):
            return False
    return not any(split.is_of_iterator for split in ancestors(path))


def _are_forced(premises: Premises) -> bool:
    """Whether the tests leave a size no choice, as `if n == 0` does."""
    return all(condition.evaluate() for condition in premises.conditions) and any(
        symbol.hint == 0 or premises.imply(sizes.equal(symbol.size, symbol.hint))
        for symbol in sizes.symbols_in(premises.conditions)
    )


def annotate(ctx: Context) -> None:
    """Leaves the premises on the branches and loops, since formulas ask about sizes again."""
    for node in ctx.graph.body.walk():
        if node.blocks:
            traced = (ctx.premises.get(block, Premises()) for block in node.blocks)
            premises = [replace(x, hints={**ctx.builder.displaced, **x.hints}) for x in traced]
            node.attrs = {**node.attrs, "premises": tuple(premises)}


def _tests(path: Path) -> list[Condition]:
    """The conditions on sizes that lead to this path, innermost first."""
    splits = ancestors(path)
    children: list[Path | Split] = [path, *splits]
    return [
        split.condition if child is split.children[0] else split.condition.negated()
        for child, split in zip(children, splits, strict=False)
        if split.condition
    ]


def _double_hints(ctx: Context, path: Path) -> bool:
    """Under `if count > 100`, makes sizes from data large enough, for one test at a time."""
    for test in (test for test in _tests(path) if not test.evaluate()):
        guessed = sizes.symbols_in(test) - {*ctx.graph.body.binds, *ctx.inputs.symbol_origins}
        if larger := hint_policy.doubled_until(test, guessed):
            for symbol, hint in larger.items():  # From now on: a compiled graph has no premises.
                symbol.expect(hint)
            path.guesses += 1
            return True
    return False


def _other_hints(ctx: Context, path: Path) -> Iterator[Hints]:
    premises, displaced = _premises(path), ctx.builder.displaced
    unmet = next((test for test in premises.conditions if not test.evaluate()), None)
    yield (unmet and _meeting(ctx, path, unmet)) or {}
    # Sizes that were equal before the test may have to stay so.
    symbols = _symbols(ctx, path)
    moved = {old: symbol.hint for symbol, old in displaced.items()}
    yield {s: moved[s.hint] for s in symbols if s.hint in moved and s not in displaced}
    # The kernel may want two sizes to agree that are far from it.
    kept = _kept(ctx, path)
    for wanted in _recent_equations(path):
        yield _meeting(ctx, path, wanted) or {}
    for growth in hint_policy.GROWTHS:
        larger: dict[Symbol, int] = {}
        for hint in sorted({symbol.hint for symbol in symbols}):
            alike = {symbol: hint * growth for symbol in symbols if symbol.hint == hint}
            for group in (alike, *({symbol: hint * growth} for symbol in alike)):
                if hold_at(kept, larger | group) and _fit(ctx, path, larger | group):
                    larger |= group
        yield larger


def _recent_equations(path: Path) -> list[Condition]:
    """Claims that one of the arm's latest sizes equals another."""
    values = [x for node in path.block.nodes[-_MOST_RECENT:] for x in node.outputs]
    shapes = [x.shape for x in reversed(values) if isinstance(x.type, TensorType)]
    free = dict.fromkeys(size for shape in shapes for size in shape if not isinstance(size, int))
    return [sizes.equal(a, b) for a, b in combinations(list(free)[:_MOST_RECENT], 2)]


def _meeting(ctx: Context, node: Path | Split, test: Condition) -> Hints | None:
    hints = hints_meeting(test, _kept(ctx, node))
    return hints if hints and _fit(ctx, node, hints) else None


def _blocks(ctx: Context, node: Path | Split) -> list[Block]:
    return [*dict.fromkeys([ctx.graph.body, node.block, *(x.block for x in ancestors(node))])]


def _symbols(ctx: Context, node: Path | Split) -> list[Symbol]:
    bound = [symbol for block in _blocks(ctx, node) for x in block.nodes for symbol in x.binds]
    return [*ctx.graph.body.binds, *bound]


def _kept(ctx: Context, node: Path | Split) -> list[Condition]:
    """What the code so far relies on, and the present hints meet."""
    nodes = (x for block in _blocks(ctx, node) for x in block.nodes)
    required = [x.attrs["condition"] for x in nodes if x.op is p.require]
    conditions = [*ctx.graph.conditions, *required, *_premises(node).conditions]
    return [condition for condition in dict.fromkeys(conditions) if hold_at([condition], {})]


def _fit(ctx: Context, node: Path | Split, hints: Hints) -> bool:
    """Whether the tensors so far stay small enough to make up."""
    if all(hint <= symbol.hint for symbol, hint in hints.items()):
        return True
    outputs = (value for block in _blocks(ctx, node) for x in block.nodes for value in x.outputs)
    types = {value.type for value in (*ctx.graph.body.params, *outputs)}
    counts = {type.size for type in types if isinstance(type, TensorType)}
    return all(value_at(n, hints) <= max(hint_policy.MOST_ELEMENTS, sizes.hint(n)) for n in counts)
