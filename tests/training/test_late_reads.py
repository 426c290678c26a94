"""A PyLayer's backward and a hook read their surroundings in the backward pass."""

import types

import numpy as np
import paddle
import pytest
from harness.comparing import same
from harness.twins import check_native, leaf
from paddle import nn
from paddle.autograd import PyLayer

import oarlock

STRENGTH = 2.0
backends = pytest.mark.parametrize("backend", ["native", "paddle"])


def reversal(read):
    class Reverse(PyLayer):
        @staticmethod
        def forward(ctx, x):
            return x * 1

        @staticmethod
        def backward(ctx, grad):
            return grad * -read()

    return lambda x: Reverse.apply(x.sin()) * x


def hooked(read):
    def f(x):
        y = x.sin()
        y.register_hook(lambda grad: grad * -read())
        return y * x

    return f


def in_a_global():
    return lambda: STRENGTH, lambda value: globals().update(STRENGTH=value)


def in_a_cell():
    strength = None

    def write(value):
        nonlocal strength
        strength = value

    return lambda: strength, write


def in_a_layer():
    layer = nn.Layer()
    return lambda: layer.strength, lambda value: setattr(layer, "strength", value)


def in_a_class():
    class Settings:
        pass

    holder = Settings()
    return lambda: holder.strength, lambda value: setattr(Settings, "strength", value)


def in_a_list():
    schedule = [None]
    return lambda: schedule[-1], schedule.append


def in_a_new_tensor():
    holder = types.SimpleNamespace()
    return lambda: holder.strength, lambda value: setattr(
        holder, "strength", paddle.full([], value)
    )


PLACES = [in_a_global, in_a_cell, in_a_layer, in_a_class, in_a_list, in_a_new_tensor]


def gradient(f, between=lambda: None):
    x = leaf(3)
    y = f(x)
    between()
    y.backward()
    return x.grad


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize("make", [reversal, hooked])
def test_state_that_changes_between_the_passes_is_an_error(make, place):
    read, write = place()
    f = make(read)
    compiled = oarlock.to_static(f, full_graph=True, backend="paddle")
    for value in (2.0, 3.0):
        write(value)
        same(gradient(compiled), gradient(f))
    with pytest.raises(
        RuntimeError, match=r"(?i)`(strength|schedule)` has changed since the forward"
    ):
        gradient(compiled, lambda: write(5.0))


@pytest.mark.parametrize("make", [reversal, hooked])
def test_the_mark_that_the_error_advises_gives_eagers_gradient(make):
    read, write = in_a_cell()
    f = make(read)
    write(2.0)
    with pytest.raises(RuntimeError, match="marked `force_dynamic`"):
        gradient(oarlock.to_static(f, backend="paddle"), lambda: write(5.0))
    marked = oarlock.marker.force_dynamic(f)
    compiled = oarlock.to_static(lambda x: marked(x * 1), backend="paddle")
    same(gradient(compiled, lambda: write(7.0)), gradient(f))


@pytest.mark.parametrize("place", PLACES)
def test_state_that_the_call_changes_afterwards_is_a_break(place):
    read, write = place()
    inner = reversal(read)

    def f(x):
        write(2.0)
        y = inner(x)
        write(7.0)
        return y

    write(1.0)
    same(gradient(oarlock.to_static(f, backend="paddle")), gradient(f))


def test_a_coefficient_that_the_call_sets_first_is_one_native_graph():
    read, write = in_a_class()
    inner = reversal(read)

    def f(x, strength):
        write(strength)
        return inner(x)

    compiled = oarlock.to_static(f, full_graph=True)
    write(0.0)
    for strength in (1.0, 2.0, 3.0):
        wanted = gradient(lambda x, strength=strength: f(x, strength))
        write(0.0)
        same(gradient(lambda x, strength=strength: compiled(x, strength)), wanted)
    check_native(compiled, graphs=2)
    with pytest.raises(RuntimeError, match="has changed"):
        gradient(lambda x: compiled(x, 3.0), lambda: write(4.0))


@backends
def test_a_tensor_is_read_in_the_backward_pass(backend):
    strength = paddle.ones([1])
    f = reversal(lambda: strength * 2)

    def story(run):
        strength.set_value(np.float32([1]))
        return gradient(run, lambda: strength.set_value(np.float32([4])))

    def writing(x):
        y = f(x)
        strength.scale_(3.0)
        return y

    same(story(oarlock.to_static(f, full_graph=True, backend=backend)), story(f))
    same(story(oarlock.to_static(writing, backend=backend)), story(writing))


@backends
def test_what_a_hook_on_a_pylayers_result_returns_is_dropped_as_in_eager(backend):
    class Double(PyLayer):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            return grad * 2

    def f(x):
        inner = Double.apply(x)
        inner.register_hook(lambda grad: grad * 10)
        return Double.apply(inner.sin())

    def story(run):
        x = leaf(3)
        y = run(x)
        y.register_hook(lambda grad: grad * 100)
        y.sin().backward()
        return x.grad

    same(story(oarlock.to_static(f, full_graph=True, backend=backend)), story(f))


def test_a_saved_tensor_that_the_call_changes_afterwards_is_a_break():
    class Square(PyLayer):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensor()[0]

    def f(x):
        inner = x * 2
        return Square.apply(inner) + inner.scale_(3.0)

    same(gradient(oarlock.to_static(f, backend="paddle")), gradient(f))
    with pytest.raises(oarlock.ConversionError, match="saved_tensor"):
        gradient(oarlock.to_static(f, full_graph=True))


class Critic(nn.Layer):
    def __init__(self):
        super().__init__()
        self.rnn, self.gate = nn.GRU(4, 4), self.create_parameter([3, 4])
        self.head = nn.Sequential(nn.Linear(4, 4), nn.PReLU(), nn.Silu())

    def forward(self, x):
        return self.head(paddle.tanh(self.rnn(x)[0] * self.gate).sin())


def test_weights_that_are_overwritten_between_the_passes():
    """As in a GAN's step. Eager's gradients read the new weights, and the old activations."""

    def story(wrap):
        paddle.seed(0)
        critic, x = Critic(), leaf(2, 3, 4)
        y = wrap(critic)(x)
        for weight in critic.parameters():
            weight.set_value(weight + paddle.randn(weight.shape))
        y.sum().backward()
        grads = [x.grad, *(weight.grad for weight in critic.parameters())]
        return critic, [grads, [grad.stop_gradient for grad in grads]]

    critic, seen = story(oarlock.to_static(full_graph=True))
    same(seen, story(lambda f: f)[1])
    check_native(critic)
