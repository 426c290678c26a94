"""`recompute` is traced in line, and its nodes are marked so that their results are not stored."""

from oarlock.capture.breaks import Unsupported
from oarlock.capture.polyfills import autograd as polyfills
from oarlock.capture.rules.table import add_rule_with, rule
from oarlock.capture.rules.whole_calls import as_a_whole
from oarlock.capture.state.context import Context
from oarlock.capture.state.effect_detector import EffectDetector
from oarlock.graph import Block
from oarlock.host import tape
from oarlock.ops.calls import call
from oarlock.ops.collectives import communicates

add_rule_with(tape.recompute, as_a_whole, polyfills.recompute)


@rule(polyfills.open_recompute)
def _open_recompute(ctx: Context) -> int:
    ctx.autograd.handles.append(EffectDetector(ctx))
    return len(ctx.autograd.handles) - 1


@rule(polyfills.close_recompute)
def _close_recompute(ctx: Context, handle: int, repeats_draws: bool) -> None:
    watch = ctx.autograd.handles[handle]
    # Eager has them a second time, in the backward pass.
    if watch.has_seen_effects(ctx) or communicates(watch.nodes()):
        raise Unsupported("autograd-state", "a function under `recompute` has effects")
    calls = (x for x in Block(nodes=watch.nodes()).walk() if x.op is call)
    if not repeats_draws and any(map(call.is_ordered, calls)):
        raise Unsupported("autograd-state", "`recompute` draws new random numbers in its backward")
    for node in watch.nodes():
        node.location = node.location and node.location._replace(is_recomputed=True)
