"""Paddle's global state, and its functions that only compute or ask."""

import contextlib
from typing import Any

import paddle

from oarlock.capture.rules.containers import members
from oarlock.capture.rules.folding import folded, queried
from oarlock.capture.rules.table import FOLLOW, add_rule, add_rule_with, replace, rule
from oarlock.capture.state import numbers, tensors
from oarlock.capture.state.context import Context
from oarlock.capture.state.effects import UNCHANGED
from oarlock.host import eager
from oarlock.host import tensors as host

add_rule(eager.is_grad_enabled, tensors.is_grad_enabled)


@rule(eager.set_grad_enabled)
def _set_grad_enabled(ctx: Context, enabled: Any, /) -> Any:
    enabled = numbers.specialize(ctx, enabled)
    if type(enabled) is not bool:
        return FOLLOW
    if enabled and not ctx.inputs.may_record_gradients():
        ctx.speculation_log.restart("enables-gradients")
    is_changed = enabled is not ctx.inputs.grad_at_entry()
    # Words, since two paths that differ here must stay apart rather than merge into a flag.
    mode = "on" if enabled else "off"
    ctx.heap.touch(ctx.effects.modes)["grad"] = mode if is_changed else UNCHANGED
    return None


if host.SETTINGS_TYPES:  # `auto_cast` reads these lists only to put them back.
    add_rule(host.AMP_LISTS[0], lambda ctx, tracer: (set(), set()))
    add_rule(host.AMP_LISTS[1], lambda ctx, tracer, allowed, blocked: None)


@rule(paddle.get_flags)
def _get_flags(ctx: Context, flags: Any) -> Any:
    names = [flags] if type(flags) is str else members(ctx, flags)
    if names is None or not all(type(name) is str and host.flags.is_public(name) for name in names):
        return FOLLOW
    return {name: _read_flag(ctx, host.flags, name) for name in names}


@rule(type(host.flags).__getitem__.__func__)
def _read_flag(ctx: Context, flags: Any, name: Any, /) -> Any:
    if flags is not host.flags or type(name) is not str or name not in flags:
        return FOLLOW
    origin = ctx.guards.read(ctx.guards.item(ctx.guards.constant(flags), name), name)
    return ctx.inputs.lift(origin, flags[name])


# It sets a variable of the environment that only static mode reads.
replace(host.without_stride_check, contextlib.nullcontext)


for _function in host.PURE_FUNCTIONS:
    add_rule_with(_function, folded, _function)
for _function in host.QUERIES:
    add_rule_with(_function, queried, _function)
