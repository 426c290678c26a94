"""A result is a leaf where eager's is, and then it gets its gradient."""

import paddle
import pytest
from harness.comparing import same
from harness.twins import data, leaf, report

import oarlock


def new_leaf(x):
    z = x.detach() * 1
    z.stop_gradient = False
    return z


def computed(x, n):
    return new_leaf(x) * 2


def computed_on_each_path(x, n):
    return new_leaf(x) * 2 if n > 0 else new_leaf(x + 1) * 3


def constant_derivative(x, n):
    return paddle.grad((x * 2).sum(), x, create_graph=True)[0]


def computed_from_a_gradient(x, n):
    (x * x).sum().backward()
    return x.grad * 2


def written(x, n):
    z = new_leaf(x)
    with paddle.no_grad():
        z.add_(x)
    return z


def stepped(x, n):
    z = new_leaf(x)
    (z * z).sum().backward()
    z.set_value(z - z.grad / 4)
    return z


def one_of_two(x, n):
    return new_leaf(x) if n > 0 else new_leaf(x + 1)


def made_on_each_trip(x, n):
    z = new_leaf(x)
    for _ in range(n):
        z = new_leaf(z * 2)
    return z


def one_of_two_with_a_gradient(x, n):
    z = one_of_two(x, n)
    (z * z).sum().backward()
    return z


def with_a_gradient(x, n):
    z = new_leaf(x)
    (z * z).sum().backward()
    return z


def differentiated_by(x, n):
    z = new_leaf(x)
    paddle.grad((z * z).sum(), z)
    return z


def hooked(x, n):
    z = new_leaf(x)
    z.register_hook(lambda grad: grad * 2)
    (z * z).sum().backward()
    return z


def computed_unless_no_trip(x, n):
    z = new_leaf(x)
    for _ in range(n):
        z = z * 2
    return z


def listed(x, n):
    items = []
    for _ in range(n + 1):
        items.append(new_leaf(x))
    return items


def seen_after(function, n):
    x = leaf(3)
    z, *rest = function(x, paddle.to_tensor(n))
    z = z[-1] if isinstance(z, list) else z
    was = [z.stop_gradient, z.is_leaf]
    if not z.is_leaf:
        z[0] = 1
    sum(rest, (z * paddle.to_tensor(data(3, seed=1))).sum()).backward()
    return [z, was, z.grad if z.is_leaf else None]


def check(function, backend, is_whole):
    compiled = oarlock.to_static(function, backend=backend)
    for n in (2, 0):
        same(seen_after(compiled, n), seen_after(function, n))
    found = report(compiled)
    assert {cause.name for cause in found.breaks} == (set() if is_whole else {"autograd-state"})
    assert len(found.graphs) == 1 or not is_whole


COMPUTED = [computed, computed_on_each_path, constant_derivative, computed_from_a_gradient]
LEAVES = [written, stepped, one_of_two, made_on_each_trip]
BREAKING = [one_of_two_with_a_gradient, hooked, computed_unless_no_trip, listed]
backends = pytest.mark.parametrize("backend", ["native", "paddle"])


@backends
@pytest.mark.parametrize("make", [*COMPUTED, *LEAVES, *BREAKING])
def test_a_result_stands_as_in_eager(make, backend):
    check(lambda x, n: [make(x, n)], backend, make in COMPUTED + LEAVES)


@backends
@pytest.mark.parametrize("make", [with_a_gradient, differentiated_by, *LEAVES, *BREAKING[:2]])
def test_a_leaf_gets_the_gradient_of_another_result(make, backend):
    def with_loss(x, n):
        z = make(x, n)
        return z, (z * x).sum()

    check(with_loss, backend, make not in LEAVES + BREAKING)


@pytest.mark.parametrize("make", [computed, written, one_of_two])
def test_is_leaf_within_the_call(make):
    def ask(x, n):
        return make(x, n).is_leaf

    compiled, arguments = oarlock.to_static(ask), (leaf(3), paddle.to_tensor(1))
    assert compiled(*arguments) is ask(*arguments)
    assert bool(report(compiled).breaks) == (make is one_of_two)


def test_a_leaf_refuses_a_write_on_the_tape():
    def write(x):
        return new_leaf(x).scale_(2)

    for function in (write, oarlock.to_static(write)):
        with pytest.raises(ValueError, match="can't use inplace strategy"):
            function(leaf(3))


@backends
def test_an_empty_leaf_gets_its_gradient(backend):
    def make(x):
        z = x.detach().clone()
        z.stop_gradient = False
        return z

    compiled = oarlock.to_static(make, backend=backend)
    for function in (make, compiled):
        z = function(paddle.zeros([3, 0]))
        z.sum().backward()
        assert z.is_leaf and z.grad.shape == [3, 0]
    assert len(report(compiled).graphs) == 1 and not report(compiled).breaks


@pytest.mark.parametrize("is_used", [False, True])
def test_a_leaf_that_is_stopped_after_its_use_gets_its_gradient(is_used):
    def f(x):
        z = new_leaf(x)
        loss = ((z if is_used else x) * x).sum()
        z.stop_gradient = True
        return z, loss

    def story(run):
        z, loss = run(leaf(3))
        loss.backward()
        return z.stop_gradient, z.grad

    same(story(compiled := oarlock.to_static(f)), story(f))
    assert bool(report(compiled).breaks) == is_used
