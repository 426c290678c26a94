"""`paddle.grad`, `stop_gradient`, PyLayers, hooks and `recompute` within a compiled function."""

import numpy as np
import paddle
import pytest
from harness.comparing import same
from harness.twins import agree, check_native, data, leaf
from paddle import nn
from paddle.autograd import PyLayer
from paddle.distributed.fleet.utils import recompute

import oarlock

X, Y = data(2, 3), data(2, 3, seed=1)
backends = pytest.mark.parametrize("backend", ["native", "paddle"])


class Field(nn.Layer):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 5), nn.Tanh(), nn.Linear(5, 1, bias_attr=False))


@backends
def test_derivatives_of_a_network_by_its_input(backend):
    class Residual(Field):
        def forward(self, x):
            u = self.net(x)
            (first,) = paddle.grad(u, x, create_graph=True)
            (second,) = paddle.grad(first[:, 0], x, create_graph=True)
            return u, (second + first * u).square().mean()

    agree(Residual, (X,), (Y,), backend=backend)


def test_a_derivative_of_an_order_that_eager_lacks():
    def f(x):
        y = paddle.erf(x)
        for _ in range(4):
            (y,) = paddle.grad(y, x, create_graph=True)
        return y

    x = leaf(5)
    oarlock.to_static(f, full_graph=True)(x).backward()
    same(x.grad, (16 * x**4 - 48 * x**2 + 12) * paddle.exp(-x * x) * (2 / np.sqrt(np.pi)).item())


@backends
def test_the_options_of_grad(backend):
    def f(x, y):
        middle = x * y
        gate = paddle.sin(x)
        outputs = [middle * middle * gate, middle.sum()]
        options = {"create_graph": True, "allow_unused": True, "no_grad_vars": gate}
        found = paddle.grad(outputs, [middle, x, y * 2], [y, None], **options)
        (plain,) = paddle.grad(outputs[0], y, retain_graph=True)
        assert found[2] is None
        return found[0], found[1], plain

    agree(lambda: f, (X, Y), backend=backend)


@backends
def test_an_input_is_put_on_the_tape(backend):
    def f(x):
        before = x * x
        x.stop_gradient = False
        (slope,) = paddle.grad((x * x * before).sum(), x, create_graph=True)
        return slope, x.stop_gradient

    found = []
    for run in (f, oarlock.to_static(f, full_graph=True, backend=backend)):
        x = paddle.to_tensor(X)
        slope, flag = run(x)
        slope.backward()
        found.append([slope, flag, x.grad, x.stop_gradient, run(x)])
    same(found[1], found[0])


@backends
def test_a_leaf_that_the_function_makes_and_hands_out(backend):
    def f(x):
        points = x.detach() * 2
        points.stop_gradient = False
        return points, (points * points * x).sum()

    found = []
    for run in (f, oarlock.to_static(f, full_graph=True, backend=backend)):
        x = leaf(3)
        points, y = run(x)
        y.backward()
        found.append([points.is_leaf, points.grad, x.grad])
    same(found[1], found[0])


@backends
def test_descent_on_an_energy_in_a_loop(backend):
    class Sampler(Field):
        def forward(self, x, count):
            x = x.detach()
            for _ in range(count):
                x.stop_gradient = False
                x = (x - 0.3 * paddle.grad(self.net(x).sum(), x)[0]).detach()
            return self.net(x)

    agree(Sampler, (X, np.array(0)), (X, np.array(4)), backend=backend)


def test_training_through_steps_of_descent():
    def f(x, w, count):
        w = w * 1.5
        for _ in range(count):
            w = w - 0.1 * paddle.grad((x * w).sin().sum(), w, create_graph=True)[0]
        return w

    agree(lambda: f, (X, Y, np.array(1)), (X, Y, np.array(3)))


def test_grad_through_a_loop_and_a_branch():
    def f(x, count):
        y = x
        for _ in range(count):
            y = paddle.sin(y) * x if y.sum() > 0 else y * y
        return paddle.grad((y * y).sum(), x, create_graph=True)[0]

    agree(lambda: f, (X, np.array(0)), (X, np.array(3)), (-X, np.array(2)))


def test_grad_into_earlier_trips_stays_on_paddles_tape():
    def f(x, count):
        y = x * 2
        for _ in range(count):
            y = y + paddle.grad(paddle.sin(y).sum(), x, create_graph=True)[0]
        return y

    agree(lambda: f, (X, np.array(2)), replayed=True)


def test_grad_over_ops_from_before_the_call_is_a_break():
    def f(y, x):
        return paddle.grad((y * x).sum(), x)[0]

    compiled, x = oarlock.to_static(f), leaf(3)
    for y in (leaf(3, seed=1) * 2, x * 3):
        same(compiled(y, x), f(y, x))


class Mix(PyLayer):
    @staticmethod
    def forward(ctx, a, count, b, scale=2.0, *, label="mix"):
        product, sign = a * b, paddle.sign(a)
        ctx.save_for_backward(a, b, product)
        ctx.mark_non_differentiable(sign)
        ctx.scale = scale * count
        return product, sign, label, paddle.tanh(a)

    @staticmethod
    def backward(ctx, first, _, second):
        a, b, product = ctx.saved_tensor()
        if first.sum() > 0:
            return first * b * product + second, first * a * ctx.scale
        return second * ctx.scale, first


@backends
def test_a_pylayer_with_every_kind_of_argument_and_result(backend):
    def f(x, y):
        product, sign, label, bent = Mix.apply(x, 3, b=y * 2, label="own")
        assert label == "own"
        return product * sign, bent, sign, Mix.apply(product, 1, -y, 0.5)[0]

    agree(lambda: f, (X, Y), (-X, Y), backend=backend)


class Square(PyLayer):
    @staticmethod
    def forward(ctx, x):
        y = paddle.tanh(x)
        ctx.save_for_backward(x, y)
        return y

    @staticmethod
    def backward(ctx, grad):
        x, y = ctx.saved_tensor()
        return grad * x * y


@backends
def test_a_pylayer_in_a_loop(backend):
    def f(x, count):
        for _ in range(count):
            x = Square.apply(x + 1)
        return x * 2

    agree(lambda: f, (X, np.array(0)), (X, np.array(3)), backend=backend)


@backends
def test_the_backward_of_a_pylayer_has_a_gradient(backend):
    x = leaf(3)
    y = oarlock.to_static(lambda x: Square.apply(x * 1), full_graph=True, backend=backend)(x)
    paddle.grad(y, x, create_graph=True)[0].backward()
    same(x.grad, paddle.tanh(x) * (1 + x * x))


@backends
def test_absent_gradients_of_a_pylayer(backend):
    class Fork(PyLayer):
        @staticmethod
        def forward(ctx, x):
            ctx.set_materialize_grads(False)
            return x * 2, x * 3

        @staticmethod
        def backward(ctx, used, unused):
            return used * 10 if unused is None else used + unused

    agree(lambda: lambda x: (Fork.apply(x)[0], sum(Fork.apply(x * x))), (X,), backend=backend)


@backends
def test_none_from_a_backward_is_zeros_to_an_op_and_nothing_to_a_leaf(backend):
    class First(PyLayer):
        @staticmethod
        def forward(ctx, a, b, c):
            return a + b + c

        @staticmethod
        def backward(ctx, grad):
            return grad, None, None

    def f(a, b, c):
        return First.apply(a, b + b, c).sum()  # With `b * 2` eager dies.

    outcomes = []
    for function in (f, oarlock.to_static(f, backend=backend, full_graph=True)):
        inputs = [leaf(2, 3) for _ in range(3)]
        function(*inputs).backward()
        outcomes.append([None if x.grad is None else x.grad.tolist() for x in inputs])
    assert outcomes[0] == outcomes[1] and outcomes[0][1] == np.zeros_like(X).tolist()


def test_a_pylayer_whose_backward_has_effects_runs_for_real():
    seen = []

    class Noting(PyLayer):
        @staticmethod
        def forward(ctx, x):
            return x * 2

        @staticmethod
        def backward(ctx, grad):
            seen.append(grad)
            return grad * 5

    agree(lambda: lambda x: Noting.apply(x + 1).sin(), (X,), (Y,), graphs=2, breaks=1)
    assert len(seen) == 4


@pytest.mark.parametrize("count", [1, 3])
def test_a_backward_with_the_wrong_number_of_results_raises_as_in_eager(count):
    class Wrong(PyLayer):
        @staticmethod
        def forward(ctx, a, b):
            return a + b

        @staticmethod
        def backward(ctx, grad):
            return (grad,) * count

    def f(a, b):
        return Wrong.apply(a * 2, b) * 3

    for run in (f, oarlock.to_static(f, full_graph=True)):
        y = run(leaf(3), leaf(3))
        with pytest.raises(ValueError, match="InvalidArgument"):
            y.backward()


@backends
def test_static_pylayer(backend):
    def f(x, fixed):
        return paddle.static.nn.static_pylayer(
            lambda a, b: paddle.exp(a) + b, [x, fixed], lambda grad: (grad * 4, grad)
        )

    x, fixed = leaf(3), paddle.ones([3])
    y = oarlock.to_static(f, full_graph=True, backend=backend)(x, fixed)
    y.backward()
    same([y, x.grad], [paddle.exp(x) + 1, fixed * 4])


@backends
def test_hooks_on_intermediate_tensors(backend):
    def f(x, factor):
        h = x * 2
        h.register_hook(lambda grad: grad.clip(-0.5, 0.5) * factor)
        return h * h + h

    agree(lambda: f, (X, 3.0), backend=backend)


def test_a_hook_that_keeps_its_gradient_is_a_break():
    def f(x, seen):
        h = x * 2
        y = h * h
        h.register_hook(lambda grad: seen.append(grad.clone()))
        return y + h

    found = [[], []]
    for run, seen in zip((f, oarlock.to_static(f)), found, strict=True):
        run(leaf(3), seen).backward()
    same(found[1], found[0])


@backends
@pytest.mark.parametrize("use_reentrant", [True, False])
def test_recompute(backend, use_reentrant):
    class Deep(Field):
        def forward(self, x):
            return recompute(self.net, x, use_reentrant=use_reentrant) * x

    agree(Deep, (X,), backend=backend)


def test_recompute_saves_only_what_enters_it():
    def block(x, w):
        return paddle.tanh(paddle.tanh(x @ w) @ w.T) * 2

    def saved(f):
        compiled = oarlock.to_static(f, full_graph=True)
        compiled(leaf(64, 8), leaf(8, 256)).backward()
        check_native(compiled)
        return "[64, 256]" in "".join(
            oarlock.explain(f, leaf(64, 8), leaf(8, 256)).graphs[0].backward[0].guards
        )

    assert saved(block) and not saved(lambda x, w: recompute(block, x, w))
