"""Chooses the weights that a trace may take for constants, and guards what can be guarded."""

import weakref
from typing import Any

from oarlock.capture.guards import expr
from oarlock.capture.state.context import Context
from oarlock.host import tensors as host
from oarlock.ops.primitives.elementwise import FLOATS


def frozen_weights(ctx: Context) -> dict[int, weakref.ref[Any]]:
    """The frozen weights, by input position. One that has been seen to change is left out."""
    thawed, graph, guards = ctx.request.thawed, ctx.graph, ctx.guards
    if thawed is None:
        return {}
    by_code = {
        lifted.origin.code: (real, lifted.origin)
        for real, lifted in ctx.inputs.tensors.values()
        if lifted.origin
    }
    tensors = {i: by_code[code] for i, code in enumerate(ctx.inputs.codes) if code in by_code}
    buffers = {id(x) for entry in ctx.heap.outside.values() for x in host.buffers_of(entry.value)}
    weights = {i: x for i, x in tensors.items() if host.is_parameter(x[0]) or id(x[0]) in buffers}
    is_training = any(passed.requires_grad for passed in graph.inputs)
    # Some writes, such as those to a norm's statistics, leave the version as it is.
    changing = [i for i in weights if is_training or graph.inputs[i].is_written]
    if changing:  # At every call, since the same trace may serve other weights.
        codes = ", ".join(weights[i][1].code for i in changing)
        guards.read(f"{guards.constant(thawed)}.update(map(id, [{codes}]))", "the thawed weights")
    if is_training:
        return {}
    frozen = {}
    for position, (real, origin) in weights.items():
        value, passed = graph.body.params[position], graph.inputs[position]
        if id(real) in thawed or passed.is_written:
            continue
        if value.dtype not in FLOATS or value.shape != tuple(real.shape):
            continue
        now = weakref.ref(real), real.inplace_version
        reference, version = ctx.inputs.history.setdefault(f"{origin.path} as frozen", now)
        if reference() is not real or version != real.inplace_version:
            continue
        test = expr.Unwritten(origin.code, guards.constant(reference), version)
        guards.require(test, f"the frozen {origin.path} is neither replaced nor written")
        frozen[position] = reference
    if frozen:
        frozen_ids = guards.constant(frozenset(id(weights[i][0]) for i in frozen))
        guards.require(
            f"{frozen_ids}.isdisjoint({guards.constant(thawed)})",
            "no frozen weight has been written by a call, or in one that needs gradients",
        )
    return frozen
