"""Generates the lines that replay a trace's side effects: writes, prints and gradients."""

import dataclasses
from collections.abc import Iterator
from typing import Any

from oarlock.capture.polyfills.markers import ABSENT
from oarlock.capture.reconstruct.script import Script
from oarlock.capture.state import gradients, kinds, layout, set_order
from oarlock.capture.state.effects import UNCHANGED, take_log
from oarlock.capture.state.heap import OutsideObject
from oarlock.capture.state.values import Choice, Storage, SymbolicTensor, Unread
from oarlock.host import eager
from oarlock.host import tensors as host
from oarlock.host.gradients import bump_version, leave
from oarlock.ops.taping import off_tape


def update_inputs(script: Script) -> None:
    """Writes back mutated inputs. It comes first, since other tensors may be views of them."""
    effects, code = script.ctx.effects, script.lines
    code += [f"{x.origin.code}.stop_gradient = False" for x in effects.started_inputs if x.origin]
    code += [f"{x.origin.code}.contiguous()" for x in effects.made_contiguous if x.origin]
    positions = {param: position for position, param in enumerate(script.ctx.graph.body.params)}
    for storage, before in effects.written_inputs.items():
        if storage.origin and storage.contents is not before:
            _write_back(script, storage, storage.origin.code, positions[before.value])


def _write_back(script: Script, storage: Storage, target: str, position: int) -> None:
    inputs = script.ctx.graph.inputs
    inputs[position] = dataclasses.replace(inputs[position], new_contents=len(script.results))
    contents = script.output(off_tape(storage.contents.value))
    write = script.call(host.write_back, target, contents)
    script.lines.append(f"if {contents} is not {target}: {write}")
    if storage in script.ctx.effects.versioned_inputs:
        script.lines.append(f"else: {script.call(bump_version, target)}")


def lines(script: Script) -> list[str]:
    """The lines of the effects. They must follow those that make the objects they mention."""
    ctx, call, name = script.ctx, script.call, script.name
    code = []  # What is printed comes first, since the journal may redirect `sys.stdout`.
    if ctx.effects.modes["grad"] != UNCHANGED:
        code.append(call(_set_grad_mode, name(ctx.effects.modes["grad"])))
    for caller, function, args, kwargs in ctx.effects.events:
        code.append(call(caller, script.constant(function), name(args), name(kwargs)))
    if ctx.effects.logs_in_graph:
        code.append(call(_play_log))
    for entry in ctx.heap.journalled.values():
        code += journal_lines(script, entry)
    for tensor, slot in ctx.autograd.gradients.items():
        if gradients.is_changed(slot) and (tensor.origin or tensor in script.reached_tensors):
            code.append(call(leave, name(tensor), script.names(slot)))
    return code


def journal_lines(script: Script, entry: OutsideObject) -> Iterator[str]:
    call, constant, name, target = script.call, script.constant, script.name, entry.origin.code
    for field, value in (entry.fields or {}).items():
        setter = _set_class_attribute if type(field) is str else layout.set_field
        yield call(setter, target, constant(field), name(value))
    base = layout.container_base(type(entry.value))
    for key in entry.removed or ():
        yield call(_store, constant(base), target, name(key), constant(ABSENT))
    for key, value in (entry.written or {}).items():
        if type(value) is Choice or value is ABSENT or type(entry.value) is not dict:
            yield call(_store, constant(base), target, name(key), name(value))
        else:
            yield f"{target}[{name(key)}] = {name(value)}"
    if entry.mirror is None:
        return
    if type(entry.mirror) is set and (history := set_order.history_of(script.ctx, entry.value)):
        yield call(history.replay, target)
        return
    items = list(entry.mirror)
    if items and type(items[0]) is Unread:
        if items[1:]:
            yield call(list.extend, target, f"({script.names(items[1:])})")
    elif list(map(id, items)) != list(map(id, entry.original)):
        yield call(layout.fill, target, f"({script.names(items)})")


def start_backward_guards(script: Script) -> bool:
    """Starts the backward guards, if anything that a backward or a hook read outlives the call."""
    outside = script.ctx.heap.outside

    def outlives(x: Any) -> bool:
        is_known = id(x) in outside or id(x) in script.named or kinds.is_pinned(x)
        return is_known and type(x) is not Storage  # The backward graph reads a tensor itself.

    places = [
        f"({script.name(x.owner)}, {script.constant(x.key)}, {x.words!r})"
        for x in script.ctx.autograd.backward_reads.values()
        if script.needs_gradient and outlives(x.owner) and not isinstance(x.key, SymbolicTensor)
    ]
    if places:
        script.lines.append(f"backward_guards.start({', '.join(places)})")
    return bool(places)


def _store(base: Any, table: Any, key: Any, value: Any) -> None:
    if value is not ABSENT:
        base.__setitem__(table, key, value)
    elif dict.__contains__(table, key):
        base.__delitem__(table, key)


def _set_class_attribute(cls: type, name: str, value: Any) -> None:
    if value is not ABSENT:
        type.__setattr__(cls, name, value)


def _set_grad_mode(mode: str) -> None:
    if mode != UNCHANGED:
        eager.set_grad_enabled(mode == "on")


def _play_log() -> None:
    for caller, function, args, kwargs in take_log():
        caller(function, args, kwargs)
