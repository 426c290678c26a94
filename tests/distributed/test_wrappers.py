"""Compiled Layers within `paddle.DataParallel` and `paddle.Model`."""

import contextlib

import paddle
import paddle.distributed as dist
import pytest
from harness.comparing import same
from harness.twins import check_native, data
from paddle import nn
from pair import on_two_ranks

import oarlock


class Gated(nn.Layer):
    def __init__(self):
        super().__init__()
        self.up, self.down, self.head = nn.Linear(3, 4), nn.Linear(3, 4), nn.Linear(4, 2)

    def forward(self, x):
        return self.head(paddle.tanh(self.up(x) if x.sum() > 0 else self.down(x)))


def compiled(layer):
    return oarlock.to_static(layer, full_graph=True)


def unchanged(layer):
    return layer


def accumulate(inside, outside):
    paddle.seed(0)
    layer = Gated()
    model = outside(paddle.DataParallel(inside(layer), find_unused_parameters=True))
    optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())
    seen = []
    for step in range(6):
        updates = step % 2 == 1
        with contextlib.nullcontext() if updates else model.no_sync():
            model(paddle.full([2, 3], dist.get_rank() + step - 3.5)).sum().backward()
        seen.append(layer.head.weight.grad.clone())
        if updates:
            optimizer.step()
            optimizer.clear_grad()
    return model, layer, [seen, model.parameters()]


@on_two_ranks
def test_a_compiled_layer_within_data_parallel():
    _, layer, seen = accumulate(compiled, unchanged)
    same(seen, accumulate(unchanged, unchanged)[2])
    check_native(layer)


@on_two_ranks
def test_data_parallel_itself_compiles():
    model, _, seen = accumulate(unchanged, compiled)
    same(seen, accumulate(unchanged, unchanged)[2])
    check_native(model, graphs=2)  # With and without `no_sync`.


@pytest.mark.parametrize("inside", [False, True])
@on_two_ranks
def test_a_compiled_step_leaves_the_averaging_to_data_parallel(inside):
    def train(wrap):
        paddle.seed(0)
        model = paddle.DataParallel(nn.Linear(3, 2))
        optimizer = paddle.optimizer.SGD(0.1, parameters=model.parameters())

        def step(x):
            model(x).square().mean().backward()
            if inside:
                optimizer.step()
                optimizer.clear_grad()

        run = wrap(step)
        for number in range(3):
            run(paddle.to_tensor(data(2, 3, seed=number + 9 * dist.get_rank())))
            if not inside:
                optimizer.step()
                optimizer.clear_grad()
        return model.parameters()

    same(train(oarlock.to_static), train(unchanged))


def check_fit():
    def fit(wrap):
        paddle.seed(0)
        layer = wrap(nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 2)))
        x = paddle.to_tensor(data(16, 3))
        samples = paddle.io.TensorDataset([x, (x[:, :1] > 0).astype("int64")])
        model = paddle.Model(layer)
        optimizer = paddle.optimizer.Adam(0.05, parameters=layer.parameters())
        model.prepare(optimizer, nn.CrossEntropyLoss(), paddle.metric.Accuracy())
        model.fit(samples, samples, batch_size=4, epochs=2, shuffle=False, verbose=0)
        accuracy = model.evaluate(samples, batch_size=4, verbose=0)["acc"]
        return layer, [layer.parameters(), accuracy]

    layer, seen = fit(compiled)
    same(seen, fit(unchanged)[1])
    check_native(layer, graphs=2)  # With and without gradients.


def test_model_fit_on_one_process():
    check_fit()


@on_two_ranks
def test_model_fit_on_two_ranks():
    check_fit()
