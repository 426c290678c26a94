"""Guards remember which dicts they have seen, and must notice every change to those too."""

import gc
import sys
import threading
import types
import weakref

import paddle
import pytest
from harness.comparing import Snapshot
from harness.twins import ramp
from paddle import nn

import oarlock
from oarlock.capture.guards import compiler, expr
from oarlock.capture.guards.guard_set import Guard, Guards


class Options:
    gain = 2.0

    def __init__(self):
        self.flag, self.mode, self.sizes = False, "add", [1, 2]


def set_flag(options, value):
    options.flag = value


def set_gain(options, value):
    options.gain = value


def specialised(setter, options, value):
    """Stores as CPython does in a hot function, which is not through the dict's own methods."""
    other = Options()
    vars(other)
    for _ in range(200):
        setter(other, value)
    setter(options, value)


def make_world():
    module = types.ModuleType("module")
    exec("def bend(x): return abs(x) * scale", vars(module))
    module.scale = 3.0
    linear, shift = type("Linear", (nn.Linear,), {}), 1.0
    body = nn.Sequential(linear(3, 3), nn.Tanh(), nn.Dropout(0.5, mode="downscale_in_infer"))
    body.eval()
    world = types.SimpleNamespace(body=body, options=Options(), module=module, table={"a": 1.0})
    world.local = threading.local()
    world.local.sign = 1.0

    def f(x):
        options = world.options
        x = module.bend(body(x)) * options.gain + shift + sum(options.sizes) + world.local.sign
        x = x + 1 if options.mode == "add" else x - 1
        return (-x if options.flag else x) * world.table.get("b", 1.0) + len(world.table)

    world.f = f
    return world


def _double(layer, inputs, output):
    return output * 2


CHANGES = {
    "attribute": lambda w: set_flag(w.options, True),
    "hot attribute": lambda w: specialised(set_flag, w.options, True),
    "hot new attribute": lambda w: specialised(set_gain, w.options, 5.0),
    "attribute through the dict": lambda w: vars(w.options).update(flag=True),
    "whole dict": lambda w: setattr(w.options, "__dict__", {**vars(w.options), "flag": True}),
    "text": lambda w: setattr(w.options, "mode", "subtract"),
    "list item": lambda w: w.options.sizes.__setitem__(1, 5),
    "list length": lambda w: w.options.sizes.append(5),
    "new key": lambda w: w.table.setdefault("b", 4.0),
    "cleared dict": lambda w: w.table.clear(),
    "popped key": lambda w: w.table.popitem(),
    "global": lambda w: setattr(w.module, "scale", 4.0),
    "shadowed builtin": lambda w: setattr(w.module, "abs", paddle.exp),
    "function": lambda w: setattr(w.module, "bend", paddle.exp),
    "cell": lambda w: setattr(w.f.__closure__[2], "cell_contents", 7.0),
    "thread-local": lambda w: setattr(w.local, "sign", -1.0),
    "hook": lambda w: w.body[0].register_forward_post_hook(_double),
    "sublayer": lambda w: w.body.add_sublayer("1", nn.Sigmoid()),
    "new sublayer": lambda w: w.body.append(nn.Sigmoid()),
    "order of sublayers": lambda w: w.body._sub_layers.move_to_end("0"),
    "parameter": lambda w: setattr(w.body[0], "weight", w.body.create_parameter([3, 3])),
    "method of a layer": lambda w: setattr(w.body[1], "forward", paddle.exp),
    "method of a class": lambda w: setattr(type(w.body[0]), "forward", lambda self, x: x),
    "class of a layer": lambda w: setattr(w.body[1], "__class__", nn.Softsign),
}


@pytest.mark.parametrize("backend", ["native", "paddle"])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES.keys())
def test_change_after_warm_calls_is_seen(change, backend):
    world, x = make_world(), ramp(1, 3)
    compiled = oarlock.to_static(world.f, full_graph=True, backend=backend)
    with paddle.no_grad():
        for _ in range(3):
            before = Snapshot(compiled(x))
        assert compiled.get_traced_count() == 1
        change(world)
        assert before != Snapshot(compiled(x)) == Snapshot(world.f(x))


def test_unrelated_changes_and_other_instances_compile_nothing():
    compiled = oarlock.to_static(lambda x, options: x * options.gain + options.flag)
    both = Options(), Options()
    for step in range(20):
        both[step % 2].unread = step
        assert compiled(ramp(1), both[step % 3 % 2]).tolist() == (ramp(1) * 2).tolist()
    assert compiled.get_traced_count() == 1


@pytest.fixture(params=[compiler.compile_for_vm, compiler.compile_to_python])
def make(request):
    def make(lines, wanted=(), **names):
        guards = Guards()
        guards.lines += [Guard(name, code, str(code)) for name, code in lines]
        guards.namespace |= names
        for literal in ("k", *range(300)):
            guards.constant(literal)
        check, why = request.param(guards, ["a0"], wanted)
        return lambda value: why[found] if type(found := check(value)) is int else found

    return make


def test_checks_name_what_failed_and_keep_nothing(make):
    lines = [("v0", expr.Item("a0", "'k'")), ("", expr.HasType("v0", "c0"))]
    lines += [("v1", expr.Item(expr.Attribute("v0", "sizes"), "1")), ("", "v1 > 1")]
    check, options = make(lines, ["v0", "v1"], c0=Options), Options()
    count = sys.getrefcount(options)
    assert check({"k": options}) == (options, 2)
    assert (check({}), check(3), check({"k": 3})) == ("a0['k']", "a0['k']", "type(v0) is c0")
    options.sizes[1] = 0
    assert check({"k": options}) == "v1 > 1"
    assert sys.getrefcount(options) == count
    reference = weakref.ref(options)
    del options
    assert reference() is None


def test_checks_tell_many_objects_apart(make):
    reads = [(f"v{i}", expr.Item("a0", str(i))) for i in range(300)]
    test = expr.Distinct(tuple(name for name, _ in reads))
    check, objects = make([*reads, ("", test)]), [object() for _ in reads]
    assert check(objects) == ()
    assert all(check([*objects[:-1], twin]) == str(test) for twin in objects[:-1])


def test_python_may_run_within_a_check(make):
    class Fickle:
        @property
        def value(self):
            table.clear()
            gc.collect(0)
            if self.error:
                raise self.error
            return check({"k": types.SimpleNamespace(value=1)})

    lines = [("v0", expr.Item("a0", "'k'")), ("v1", expr.Attribute("v0", "value"))]
    check = make(lines, ["v0", "v1"])
    Fickle.error, table = None, {"k": Fickle()}
    outer, (_, value) = check(table)
    assert (type(outer), value) == (Fickle, 1)
    Fickle.error = KeyboardInterrupt
    with pytest.raises(KeyboardInterrupt):
        check({"k": outer})
