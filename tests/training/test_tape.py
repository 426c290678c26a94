"""A compiled call on Paddle's tape behaves as the ops that it stands for."""

import gc
import weakref

import numpy as np
import paddle
import pytest
from harness.comparing import same
from harness.twins import agree, check_native, data, leaf, report
from paddle import nn

import oarlock


def both(story):
    """`story(wrap)` gives the same with `to_static` as without."""
    paddle.seed(0)
    wanted = story(lambda f: f)
    paddle.seed(0)
    same(story(oarlock.to_static), wanted)


def wave(x, w):
    return paddle.sin(x * w) * x


compiled_wave = oarlock.to_static(wave, full_graph=True)


def test_a_retained_graph_serves_backward_and_grad_in_any_order():
    def story(f):
        x, w = leaf(3), leaf(3, seed=1)
        y = f(x, w).sum()
        first = paddle.grad(y, w)
        y.backward(retain_graph=True)
        second = paddle.grad(y, [x, w])
        y.backward(retain_graph=True)
        paddle.autograd.backward([y])
        return first, second, x.grad, w.grad

    same(story(compiled_wave), story(wave))
    check_native(compiled_wave)


def test_several_forwards_and_accumulation():
    def story(f):
        w = leaf(3)
        for seed in (1, 2):
            (f(f(leaf(3, seed=seed), w), w) + f(w, w * 2)).backward()
        return w.grad

    same(story(oarlock.to_static(wave)), story(wave))


@pytest.mark.parametrize("again", [lambda y, x: y.backward(), paddle.grad])
def test_a_freed_graph_raises_as_in_eager(again):
    for f in (wave, compiled_wave):
        x = leaf(3)
        y = f(x, leaf(3))
        y.backward()
        with pytest.raises(SystemError, match="backward twice"):
            again(y, x)


def test_a_graph_freed_through_another_result_raises_as_in_eager():
    def pair(x):
        shared = paddle.exp(x)
        return shared * 2, shared * 3

    for f in (pair, oarlock.to_static(pair)):
        first, second = f(leaf(3))
        first.backward()
        with pytest.raises(SystemError, match="backward twice"):
            second.backward()


def test_a_saved_input_or_result_changed_in_place_raises_as_in_eager():
    def grow(x, w):
        return paddle.exp(x * w)

    for f in (grow, oarlock.to_static(grow)):
        for position in range(2):
            x, w = leaf(3) * 1, leaf(3)
            y = f(x, w)
            (x, y)[position].scale_(2.0)
            for _ in range(2):
                with pytest.raises(RuntimeError, match="modified by an inplace operation"):
                    y.backward(retain_graph=True)


def test_what_eager_does_not_save_may_change_before_backward():
    def f(queue, shift, w):
        return ((queue.clone() * w) + (shift + 1) * w).sum()

    def story(wrap):
        queue, shift, w = paddle.ones([3]), paddle.ones([3]), leaf(3)
        loss = wrap(f)(queue, shift, w)
        queue.scale_(5.0), shift.set_value(np.zeros(3, "float32"))
        loss.backward()
        return w.grad

    both(story)


def test_a_buffer_that_the_call_writes_gives_the_gradient_of_its_old_value():
    class Centred(nn.Layer):
        def __init__(self):
            super().__init__()
            self.register_buffer("scale", paddle.ones([3]))

        def forward(self, x):
            y = x
            if x.sum() < 100:
                y = x * (self.scale + 1)
            self.scale.add_(x.detach().abs())
            return y

    agree(Centred, (data(3),), (data(3, seed=1),))


def test_hooks_on_inputs_and_results():
    def story(f):
        x, w, seen = leaf(3), leaf(3, seed=1), []
        h = x * 2
        y = f(h, w)
        y.register_hook(lambda grad: grad * 3)
        h.register_hook(lambda grad: seen.append(grad.clone()))
        w.register_hook(lambda grad: -grad)
        y.retain_grads()
        (y * y).backward()
        return seen, x.grad, w.grad, y.grad

    same(story(compiled_wave), story(wave))


def test_a_result_sees_the_gradient_of_the_results_made_from_it():
    def f(x):
        inner = paddle.exp(x)
        features = paddle.tanh(inner)
        part = features[:2]
        return features, part, (features * inner).sum() + (part * part).sum()

    def story(wrap):
        x = leaf(3)
        features, part, score = wrap(f)(x)
        found = paddle.grad(score, [features, part])
        features.register_hook(lambda grad: grad * 0.5)
        score.backward()
        return found, x.grad

    both(story)


def test_results_that_share_nothing_go_backward_one_after_the_other():
    def f(x, w):
        fake = x @ w.T
        return (fake.detach() @ w.T).sum(), fake.sin().sum()

    def story(wrap):
        w = leaf(3, 3)
        for loss in wrap(f)(paddle.ones([2, 3]), w):
            loss.backward()
        return w.grad

    both(story)


def test_unused_inputs_and_results_give_no_gradient():
    def f(x, head, spare, unused):
        trunk = x.tanh()
        return trunk * head, (trunk * spare).sqrt(), trunk.detach(), x.argmax(), x.clone()

    def story(wrap):
        inputs = [leaf(3, seed=seed) for seed in range(4)]
        results = wrap(f)(*inputs)
        results[0].backward()
        return [x.grad for x in inputs], [y.stop_gradient for y in results]

    both(story)


def test_derivatives_from_outside_to_the_fourth_order():
    def story(wrap):
        x, found = leaf(4), []
        y = wrap(lambda x: paddle.tanh(x * 0.7) * paddle.exp(x))(x)
        for _ in range(4):
            (y,) = paddle.grad(y.sum(), x, create_graph=True)
            found.append(y)
        return found

    x = data(4).astype("float64")
    exact, t = [], np.polynomial.Polynomial([0, 1])
    factor = t
    for _ in range(4):  # Each derivative is exp(x) times a polynomial in the tanh.
        factor = factor + factor.deriv() * 0.7 * (1 - t * t)
        exact.append(paddle.to_tensor(factor(np.tanh(0.7 * x)) * np.exp(x), "float32"))
    same(story(oarlock.to_static), exact)


def test_a_gradient_penalty_trains():
    def make():
        return nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 1), nn.Sigmoid())

    agree(make, (data(5, 3),), order=2)


def test_sizes_that_vary_and_strided_tensors():
    def story(wrap):
        f, found = wrap(lambda x, w: (x[1:] @ w).tanh().mean(0)), []
        for rows in (3, 4, 9):
            x, w = leaf(3, rows), leaf(3, 2)
            paddle.stack([f(x.T, w)] * 2, 1).T[0].backward()
            found += [x.grad, w.grad]
        return found

    both(story)


def test_the_backward_graph_is_compiled_only_when_it_runs(monkeypatch):
    compiled, layer = [], oarlock.to_static(nn.Linear(3, 2))
    original = oarlock.runtime.program.load
    monkeypatch.setattr(
        oarlock.runtime.program, "load", lambda c: original(compiled.append(c) or c)
    )
    y = layer(leaf(2, 3))
    assert len(compiled) == 1 and not y.stop_gradient
    y.backward()
    assert len(compiled) == 2
    assert "Backward: " in repr(report(layer))


def test_nothing_outlives_its_use_without_a_collection():
    layer = oarlock.to_static(nn.Sequential(nn.Linear(3, 3), nn.Tanh()))
    layer(leaf(2, 3)).backward()
    gc.collect()
    gc.disable()
    try:
        for retain_graph in (False, True, None):
            x = leaf(2, 3)
            held, y = weakref.ref(x), layer(x)
            del x
            if retain_graph is not None:
                y.backward(retain_graph=retain_graph)
            assert (held() is None) == (retain_graph is False)
            del y
            assert held() is None
        weight = weakref.ref(layer[0].weight)
        layer(leaf(2, 3)).backward(retain_graph=True)
        del layer
        assert weight() is None
    finally:
        gc.enable()


def test_grad_scaler_and_auto_cast_around_the_call():
    def story(wrap):
        layer = nn.Linear(3, 2)
        run, scaler = wrap(layer), paddle.amp.GradScaler(init_loss_scaling=128)
        optimizer = paddle.optimizer.SGD(0.1, parameters=layer.parameters())
        for seed in range(2):
            with paddle.amp.auto_cast(dtype="bfloat16"):
                loss = run(leaf(4, 3, seed=seed)).square().mean()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.clear_grad()
        return loss, layer.weight

    with pytest.warns(UserWarning):
        both(story)


def test_looking_at_the_tape_keeps_no_node_alive():
    y = leaf(3).exp()
    node = weakref.ref(oarlock.host.tape.grad_fn(y))
    assert node() is None
