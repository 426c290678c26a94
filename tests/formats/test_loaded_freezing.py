"""A loaded model is frozen, and never answers from weights that it no longer has."""

import copy
import ctypes
import functools

import numpy as np
import paddle
import pytest
from paddle import nn
from paddle.static import InputSpec

import oarlock

X = paddle.linspace(-1, 1, 8).reshape([2, 4])


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    net = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1D(4))
    net.eval()
    path = str(tmp_path_factory.mktemp("saved") / "model")
    oarlock.save(net, path, [InputSpec([2, 4])])
    return path


def is_frozen(loaded):
    return loaded.forward._engine.has_frozen


def answer(loaded):
    """The compiled one, held against that of the present weights."""
    found = loaded(X).numpy()
    twin = copy.deepcopy(loaded)
    np.testing.assert_allclose(found, twin.forward.dygraph_function(X).numpy(), 1e-5, 1e-6)
    return found


def matrix(layer):
    return next(x for x in layer.parameters() if x.ndim == 2)


def descend(loaded):
    optimizer = paddle.optimizer.SGD(0.1, parameters=loaded.parameters())
    loaded.train()
    loaded(X).square().sum().backward()
    optimizer.step()
    loaded.eval()


def convert_and_back(loaded):
    loaded.to(dtype="float16")
    loaded.to(dtype="float32")


def doubled(layer):
    return {name: x * 2 for name, x in layer.state_dict().items()}


CHANGES = {
    "set_state_dict": lambda loaded: loaded.set_state_dict(doubled(loaded)),
    "through a parent": lambda loaded: matrix(nn.Sequential(loaded)).set_value(paddle.eye(4)),
    "attribute": lambda loaded: loaded.param_0.set_value(np.full(loaded.param_0.shape, 3, "f")),
    "step": descend,
    "to": convert_and_back,
    "compiled": oarlock.to_static(lambda loaded: matrix(loaded).detach().scale_(2.0)),
}


def test_it_is_frozen_with_gradients_on_or_off(path):
    loaded = oarlock.load(path)
    assert loaded(X).stop_gradient
    loaded.eval()
    with paddle.no_grad():
        answer(loaded)
    oarlock.to_static(lambda x: loaded(x) + 1, full_graph=True)(X)
    answer(loaded)
    assert is_frozen(loaded) and loaded.forward.get_traced_count() == 2


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES.keys())
def test_new_weights_thaw_it(path, change):
    loaded = oarlock.load(path)
    before = answer(loaded)
    assert is_frozen(loaded)
    change(loaded)
    assert (answer(loaded) != before).any() and not is_frozen(loaded)


def at_address(weight):
    return np.ctypeslib.as_array((ctypes.c_float * 16).from_address(weight.data_ptr()))


def handle_writer(weight):
    return functools.partial(weight.get_tensor().set, np.ones([4, 4], "f"), paddle.CPUPlace())


def program_writer(function):
    weights = function.get_concrete_program(X)[0].parameters[0]
    return handle_writer(next(x for x in weights if x.ndim == 2))


WRITERS = {
    "handle": lambda loaded: handle_writer(matrix(loaded)),
    "address": lambda loaded: functools.partial(at_address(matrix(loaded)).fill, 1),
    "dlpack": lambda loaded: functools.partial(
        paddle.from_dlpack(paddle.utils.dlpack.to_dlpack(matrix(loaded).detach())).fill_, 1
    ),
    "shallow copy": lambda loaded: handle_writer(matrix(copy.copy(loaded))),
    "program": lambda loaded: program_writer(loaded.forward),
    "caller's program": lambda loaded: program_writer(oarlock.to_static(lambda x: loaded(x))),
}


@pytest.mark.parametrize("writer", WRITERS.values(), ids=WRITERS.keys())
def test_a_write_by_what_was_kept_from_before_the_first_call_is_seen(path, writer):
    loaded = oarlock.load(path)
    write = writer(loaded)
    before = answer(loaded)
    write()
    assert (answer(loaded) != before).any()


def test_a_result_is_no_view_of_a_weight(tmp_path):
    net = nn.Linear(4, 4)
    oarlock.save(lambda x: (net(x), net.weight[:2], net.bias), tmp_path / "m", [X])
    loaded = oarlock.load(tmp_path / "m")
    for result in loaded(X)[1:]:
        result.get_tensor().set(np.ones(result.shape, "float32"), paddle.CPUPlace())
    assert loaded(X)[1].tolist() == net.weight[:2].tolist()
    assert loaded(X)[2].tolist() == net.bias.tolist() and is_frozen(loaded)


def test_a_deep_copy_is_frozen(path):
    twin = copy.deepcopy(oarlock.load(path))
    answer(twin)
    assert is_frozen(twin)


@pytest.mark.parametrize(
    "keep", [lambda x: x, lambda x: x.detach(), lambda x: x.data, lambda x: x[0]]
)
def test_a_weight_that_someone_keeps_is_not_frozen(path, keep):
    loaded = oarlock.load(path)
    kept = keep(matrix(loaded))
    before = answer(loaded)
    kept.get_tensor().set(np.ones(kept.shape, "float32"), paddle.CPUPlace())
    assert not is_frozen(loaded) and (answer(loaded) != before).any()


def test_a_copy_whose_weights_are_kept_is_not_frozen(path):
    loaded = oarlock.load(path)
    answer(loaded)
    twin, weights = copy.deepcopy((loaded, loaded._parameters))
    answer(twin)
    assert weights and not is_frozen(twin)


def test_an_input_gets_its_gradient_in_eval_mode(path):
    loaded, x = oarlock.load(path), X.clone()
    answer(loaded)
    x.stop_gradient = False
    found, wanted = (paddle.grad(f(x), x)[0] for f in (loaded, loaded.forward.dygraph_function))
    np.testing.assert_allclose(found.numpy(), wanted.numpy(), 1e-5, 1e-6)
