"""What `freeze=True` promises."""

import gc
import tracemalloc
import weakref

import numpy as np
import paddle
import pytest
from graphs import sample
from harness.comparing import same
from paddle import nn
from paddle.static import InputSpec

import oarlock


@pytest.fixture(autouse=True)
def without_gradients():
    paddle.seed(0)
    with paddle.no_grad():
        yield


def data(*shape, dtype="float32"):
    return paddle.to_tensor(sample(shape, dtype))


def compilations(compiled):
    return len(compiled._engine.compilations)


def small_net():
    return nn.Sequential(nn.Conv2D(3, 8, 3), nn.BatchNorm2D(8), nn.Flatten(), nn.Linear(32, 5))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [(1, 700, 333), (5, 33, 7), (13, 641, 130), (300, 350, 40), (None, 400, 100), (9, 1, 2)],
)
def test_packed_products(rows, depth, columns, dtype):
    net = nn.Linear(depth, columns).to(dtype=dtype)
    compiled = oarlock.to_static(net.forward, [InputSpec([rows, depth], dtype)], freeze=True)
    for count in [rows] if rows else [2, 1, 7, 290]:
        x = data(count, depth, dtype=dtype)
        same(compiled(x), net(x))
    assert compilations(compiled) == 1


def test_views_of_weights_in_a_loop_and_in_host_calls():
    class Net(nn.Layer):
        def __init__(self):
            super().__init__()
            self.weight, self.other = (self.create_parameter(n) for n in ([3, 20, 24], [20, 20]))
            self.table = nn.Embedding(4, 20)

        def forward(self, x, words):
            x = x + self.table(words)
            while x.abs().max() > 0.1:
                x = (x @ self.weight).sum(0) @ self.weight[1].flip(0).T * 0.1
            return x @ self.other.logcumsumexp(0), self.weight[0] * 2

    net, inputs = Net(), (data(7, 20), paddle.to_tensor([2]))
    compiled = oarlock.to_static(net.forward, freeze=True, full_graph=True)
    for _ in range(2):
        for got, expected in zip(compiled(*inputs), net(*inputs), strict=True):
            same(got, expected)
            got.zero_()  # A result is never the constant itself.


@pytest.mark.parametrize("freeze", [False, True])
def test_only_freezing_misses_new_values(freeze):
    net, x = small_net().eval(), data(2, 3, 4, 4)
    compiled = oarlock.to_static(net.forward, freeze=freeze)
    before = compiled(x)
    net.set_state_dict({name: value + 1 for name, value in net.state_dict().items()})
    same(compiled(x), before if freeze else net(x))
    same(oarlock.to_static(compiled, freeze=freeze)(x), net(x))


def test_a_weight_that_is_replaced_or_written_thaws():
    net, x = small_net().eval(), data(2, 3, 4, 4)
    compiled = oarlock.to_static(net.forward, freeze=True)
    for _ in range(4):
        same(compiled(x), net(x))
        net[0].weight.scale_(2)
        net[3].weight = net.create_parameter([32, 5])
    assert compilations(compiled) == 2


def test_training_thaws():
    net, x = small_net(), data(2, 3, 4, 4)
    compiled = oarlock.to_static(net.forward, freeze=True)
    optimizer = paddle.optimizer.SGD(0.1, net.parameters())
    for _ in range(3):
        net.eval()
        same(compiled(x), net(x))
        net.train()
        with paddle.enable_grad():
            compiled(x).square().mean().backward()
        optimizer.step()
    assert compilations(compiled) == 3


def test_training_thaws_in_a_graph_that_was_compiled_for_another_layer():
    compiled, x = oarlock.to_static(lambda net, x: net(x), freeze=True), data(2, 4)
    nets = [nn.Linear(4, 3), nn.Linear(4, 3)]
    for net in nets:
        with paddle.enable_grad():
            compiled(net, x).sum().backward()
        paddle.optimizer.SGD(0.1, net.parameters()).step()
        same(compiled(nets[1], x), nets[1](x))


def test_buffers_that_the_call_writes_are_not_frozen():
    net, twin, x = small_net(), small_net(), data(2, 3, 4, 4)
    twin.set_state_dict(net.state_dict())
    compiled = oarlock.to_static(net.forward, freeze=True)
    for mode in ("eval", "train", "train", "eval"):
        getattr(net, mode)(), getattr(twin, mode)()
        same(compiled(x), twin(x))


def test_other_tensors_are_not_frozen():
    scale = paddle.ones([3])
    compiled = oarlock.to_static(lambda x: x * scale, freeze=True)
    compiled(data(3))
    scale.set_value(np.float32([1, 2, 3]))
    same(compiled(data(3)), data(3) * scale)


def test_a_deleted_layer_takes_its_copies_along():
    compiled, x = oarlock.to_static(lambda net, x: net(x), freeze=True), data(8, 1000)
    net = nn.Linear(1000, 1000)
    weight = weakref.ref(net.weight)
    tracemalloc.start()
    try:
        compiled(net, x)
        gc.collect()
        before = tracemalloc.get_traced_memory()[0]
        del net
        gc.collect()
        after = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert weight() is None and before > 4e6 > after
    other = nn.Linear(1000, 1000)
    same(compiled(other, x), other(x))
