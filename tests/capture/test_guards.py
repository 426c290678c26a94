"""No change between calls is missed, and what always changes stops causing compilations."""

import types
import warnings

import numpy as np
import paddle
import pytest
from harness.comparing import Snapshot
from harness.twins import agrees, ramp
from paddle import nn
from paddle.static import InputSpec

import oarlock


class Base:
    __slots__ = ("slot",)
    shift = 1.0

    def scale(self, x, by=2.0, *, plus=0.0):
        return x * by + plus


def _setter(owner, name, value):
    return lambda world: setattr(owner(world), name, value)


CHANGES = {
    "slot": _setter(lambda w: w.thing, "slot", 5.0),
    "class attribute": _setter(lambda w: type(w.thing), "shift", 9.0),
    "instance shadows class": _setter(lambda w: w.thing, "shift", 4.0),
    "method": _setter(lambda w: type(w.thing), "scale", lambda self, x: -x),
    "property": _setter(lambda w: type(w.thing), "shift", property(lambda self: 6.0)),
    "class": _setter(lambda w: w.thing, "__class__", type("Other", (Base,), {"shift": 3.0})),
    "code": _setter(lambda w: w.helper, "__code__", (lambda x, k=0: x - k).__code__),
    "default": _setter(lambda w: w.helper, "__defaults__", (7.0,)),
    "negative zero": _setter(lambda w: w, "zero", -0.0),
    "array element": lambda w: w.array.__setitem__(0, 8.0),
    "set member": lambda w: w.flags.add("double"),
    "dict order": lambda w: w.steps.update(a=w.steps.pop("a")),
    "tuple item": _setter(lambda w: w, "pair", (1, 2.5)),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES.keys())
def test_change_is_seen(change):
    world = types.SimpleNamespace(thing=type("Thing", (Base,), {})(), helper=lambda x, k=1.0: x + k)
    world.thing.slot, world.zero, world.array = 1.0, 0.0, np.ones(3, "float32")
    world.flags, world.steps, world.pair = set(), {"a": 2.0, "b": 3.0}, (1, 2)

    def f(x):
        x = world.helper(world.thing.scale(x)) + world.thing.shift * world.thing.slot
        x = x * paddle.to_tensor(world.array) * (2 if "double" in world.flags else 1)
        for step in world.steps.values():
            x = x * step + world.pair[1]
        return x, str(world.zero)

    compiled, x = oarlock.to_static(f, full_graph=True), ramp(3)
    before = Snapshot(compiled(x))
    assert before == Snapshot(f(x))
    change(world)
    assert before != Snapshot(compiled(x)) == Snapshot(f(x))


def test_counter_and_learning_rate_become_inputs():
    class Stepper(nn.Layer):
        def __init__(self):
            super().__init__()
            self.step, self.history = 0, []

        def forward(self, x, rate):
            self.step += 1
            self.history.append(self.step)
            return x * rate * 0.9**self.step + self.step + len(self.history)

    eager, net = Stepper(), oarlock.to_static(Stepper(), full_graph=True)
    for step in range(40):
        assert Snapshot(net(ramp(2), 1 / (step + 1))) == Snapshot(eager(ramp(2), 1 / (step + 1)))
    assert net.history == eager.history
    assert net.forward.get_traced_count() == 2


def test_new_closures_and_objects_of_one_form_share_a_graph():
    def f(x, function, options):
        return function(x) * options.scale

    def call(shift):
        return ramp(2), lambda x: x + shift, types.SimpleNamespace(scale=2.0)

    agrees(f, *[call(ramp(2) * k) for k in range(4)])


def test_past_the_limit_it_warns_once_names_the_guard_and_runs_eagerly():
    def f(x, names):
        return x * len({names[0]: 1}) + len(names[0])

    compiled = oarlock.to_static(f)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for count in range(1, 40):
            assert compiled(ramp(1), ["n" * count]).tolist() == [count]
    (warning,) = caught
    assert warning.category is oarlock.RecompileLimitWarning
    assert "names[0] ==" in str(warning.message)
    assert compiled.get_traced_count() == 32


def test_sizes_that_vary_become_symbols_at_the_second_compilation():
    def f(x):
        rows, width = x.shape
        half = x[: rows // 2 + 1].reshape([-1, width * (rows // 2 + 1)])
        return half / len(x) * width**-0.5 + paddle.arange(rows).sum(), x.size, rows > 1

    agrees(f, *[(ramp(rows, rows + 2),) for rows in range(3, 20)], graphs=2)


def test_sizes_that_pass_through_tensors_stay_symbolic():
    def f(x):
        shape = paddle.shape(x)
        small = paddle.slice(x, [2], paddle.zeros([1], "int64"), shape[2:3] // 2)
        resized = nn.functional.interpolate(small, shape[2:], mode="bilinear")
        return resized.reshape([shape[0], -1, shape[2] * shape[3]])

    agrees(f, *[(ramp(1, 2, n, n + 1),) for n in (4, 6, 9)], graphs=2, full_graph=True)


def test_encoder_over_many_batches_and_lengths_compiles_at_most_three_times():
    layer = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0), 1)
    layer.eval()
    calls = [(ramp(batch, length, 8),) for batch in range(1, 11) for length in range(1, 11)]
    with paddle.no_grad():
        report = agrees(lambda x: layer(x), *calls, graphs=3)
    assert report.host_calls == []


def test_dynamic_dims_and_specs_make_sizes_symbolic_at_once():
    def f(batch, scale, extra):
        return batch["x"].sum(0) * scale + batch["y"][0].mean()

    spec = [{"x": InputSpec([None, 3]), "y": [InputSpec([-1])]}, 2.0, None]
    calls = [({"x": ramp(n, 3), "y": [ramp(n + 1)]}, 2.0, None) for n in (2, 5, 1)]
    agrees(f, *calls, input_spec=spec)

    compiled = oarlock.to_static(lambda x: x.sum(0))
    first = ramp(2, 3)
    oarlock.marker.dynamic_dims(first, 0)
    assert [compiled(x).shape for x in (first, ramp(7, 3))] == [[3], [3]]
    assert compiled.get_traced_count() == 1


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ([ramp(2, 4)], r"`batch\[0\]` has shape \[2, 4\].*\[None, 3\]"),
        ([ramp(3)], r"`batch\[0\]` has shape \[3\].*\[None, 3\]"),
        ([ramp(2, 3).astype("int64")], r"`batch\[0\]` has dtype int64.*float32"),
        ([], "`batch` is not a sequence of 1"),
    ],
)
def test_argument_that_contradicts_the_spec_is_named(argument, message):
    compiled = oarlock.to_static(lambda batch: batch[0] * 2, [[InputSpec([None, 3])]])
    compiled([ramp(2, 3)])
    with pytest.raises(ValueError, match=message):
        compiled(batch=argument)
