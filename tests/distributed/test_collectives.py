"""Functions and Layers that call collectives themselves."""

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from harness.comparing import same
from harness.twins import agree, check_native, data, leaf, report
from paddle import nn
from paddle.autograd import PyLayer
from paddle.distributed.fleet.utils import recompute
from pair import on_two_ranks

import oarlock

BACKENDS = pytest.mark.parametrize("backend", ["native", "paddle"])
REDUCE = "distributed.all_reduce"


def rank_data(*shape):
    return paddle.to_tensor(data(*shape, seed=dist.get_rank()))


def summed(x):
    x = x.clone()
    dist.all_reduce(x)
    return x


def assert_in_step():
    assert summed(paddle.full([7], dist.get_rank() + 1)).tolist() == [3] * 7


def every_collective(x):
    rank = dist.get_rank()
    y = x * 2
    dist.all_reduce(y[1], dist.ReduceOp.MAX, sync_op=False).wait()
    dist.broadcast(x, 1)
    parts, whole, piece, at_root = [], paddle.empty([4, 3]), paddle.empty([2, 3]), []
    dist.all_gather(parts, y)
    dist.stream.all_gather(whole, y + rank)
    dist.scatter(piece, [y, -y] if rank == 0 else None, 0)
    dist.gather(piece, at_root if rank == 1 else None, 1)
    dist.barrier()
    mail = y + 1
    (dist.send if rank else dist.recv)(mail, 1 - rank)
    total = y.sum()
    dist.reduce(total, 0)
    return y, parts, whole, piece, at_root, mail, total if rank == 0 else None


@BACKENDS
@on_two_ranks
def test_every_collective_of_gloo_is_a_node(backend):
    compiled = oarlock.to_static(every_collective, full_graph=True, backend=backend)
    for _ in range(2):
        x, twin = rank_data(2, 3), rank_data(2, 3)
        same([compiled(x), x], [every_collective(twin), twin])
    found = report(compiled)
    assert (len(found.graphs), found.breaks) == (1, [])
    assert len([call for call in found.host_calls if "distributed." in call.name]) == 9


@on_two_ranks
def test_a_collective_is_neither_dropped_nor_merged_nor_hoisted():
    def program(x, trips):
        summed(x)
        total = summed(x) + summed(x)
        for _ in range(trips):
            total = total + summed(x)
        if trips > 5:
            summed(x)
        return total

    compiled = oarlock.to_static(program, full_graph=True)
    for trips in (0, 3, 6):
        run = compiled if dist.get_rank() else program
        same(run(paddle.ones([2]), paddle.to_tensor(trips)), paddle.full([2], 4.0 + 2 * trips))
        assert_in_step()


@on_two_ranks
def test_ranks_take_different_branches_and_recompile_at_different_times():
    def program(x, side):
        y = summed(x.sum(0) * 2) if side > 0 else -summed(x.max(0))
        while summed(y.abs().sum()) > 1:
            y = y / 2
        return y

    compiled = oarlock.to_static(program, full_graph=True)
    rank = dist.get_rank()
    for step, rows in enumerate([[2, 2, 3, 4], [2, 5, 5, 5]][rank]):
        arguments = rank_data(rows, 3), paddle.to_tensor((step + rank) % 2)
        same(compiled(*arguments), program(*arguments))
    check_native(compiled, graphs=2, host_calls=[REDUCE])


@BACKENDS
@pytest.mark.parametrize("after_break", [False, True])
@on_two_ranks
def test_a_failed_graph_does_not_repeat_its_collectives(backend, after_break):
    def program(x, fails):
        if after_break:
            summed(x).numpy()
        parts = []
        dist.all_gather(parts, summed(x) + x)
        if fails:
            raise ValueError(parts[1].tolist())
        return parts

    compiled = oarlock.to_static(program, backend=backend)
    wanted = program(rank_data(3), False)
    if dist.get_rank():
        with pytest.raises(ValueError) as caught:
            compiled(rank_data(3), paddle.to_tensor(True))
        same(paddle.to_tensor(caught.value.args[0]), wanted[1])
        assert "graph-failed" in [cause.name for cause in report(compiled).breaks]
    else:
        same(compiled(rank_data(3), paddle.to_tensor(False)), wanted)
    assert_in_step()
    same(oarlock.to_static(summed, full_graph=True)(rank_data(3)), summed(rank_data(3)))


@on_two_ranks
def test_an_eager_run_goes_on_from_the_collective_that_the_graph_reached():
    inner = oarlock.to_static(summed)

    def program(x, index):
        first = inner(x)
        try:
            picked = paddle.gather(first, index)
        except Exception:
            picked = first[:1]
        return inner(picked + 1)

    compiled = oarlock.to_static(program)
    arguments = rank_data(3), paddle.to_tensor([1 + 9 * dist.get_rank()])
    same(compiled(*arguments), program(*arguments))
    assert len(report(compiled).breaks) == dist.get_rank()


@on_two_ranks
def test_an_error_of_a_collective_is_eagers():
    def transposed(x):
        dist.all_reduce(x.T)

    def unknown_to_gloo(x):
        dist.reduce_scatter(x, [x, x])

    def empty(x):
        summed(x)
        summed(x[:0])

    cases = [(transposed, ValueError), (unknown_to_gloo, NotImplementedError)]
    for program, kind in [*cases, (empty, RuntimeError)]:
        with pytest.raises(kind):
            oarlock.to_static(program)(rank_data(2, 3))
        assert_in_step()


class Enter(PyLayer):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        dist.all_reduce(grad)
        return grad


class Leave(PyLayer):
    @staticmethod
    def forward(ctx, x):
        dist.all_reduce(x)
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad


class Split(nn.Layer):
    """An MLP whose hidden units are shared out among the ranks."""

    def __init__(self):
        super().__init__()
        self.columns, self.rows = nn.Linear(4, 3), nn.Linear(3, 4, bias_attr=False)
        self.columns.weight.set_value(rank_data(4, 3))

    def forward(self, x):
        return x + Leave.apply(self.rows(paddle.tanh(self.columns(Enter.apply(x)))))


class Repeated(Split):
    def forward(self, x, trips):
        for _ in range(trips):
            x = super().forward(x) if x.sum() > 0 else super().forward(x / 2)
        return x


@BACKENDS
@on_two_ranks
def test_a_tensor_parallel_layer_trains(backend):
    calls = [data(2, 4)], [data(2, 4, seed=1)]
    options = {"backend": backend, "host_calls": [REDUCE]}
    assert not report(agree(lambda: nn.Sequential(Split(), Split()), *calls, **options)).breaks


@on_two_ranks
def test_a_whole_tensor_parallel_step_is_one_graph():
    def train(wrap):
        paddle.seed(0)
        net = nn.Sequential(Split(), Split())
        optimizer = paddle.optimizer.Adam(0.01, parameters=net.parameters())

        @wrap
        def step(x):
            loss = net(x).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.clear_grad()
            return loss

        return step, [[step(paddle.to_tensor(data(2, 4))) for _ in range(3)], net.parameters()]

    step, seen = train(oarlock.to_static)
    same(seen, train(lambda function: function)[1])
    check_native(step, host_calls=[REDUCE])


@on_two_ranks
def test_collectives_of_a_backward_in_a_loop_and_a_branch():
    agree(Repeated, [data(2, 4), np.array(3)], [-data(2, 4), np.array(1)], host_calls=[REDUCE])


@on_two_ranks
def test_a_gradient_passes_a_bare_collective_unchanged():
    agree(lambda: lambda x: summed(x * x) * x, [rank_data(3).numpy()], host_calls=[REDUCE])


@on_two_ranks
def test_one_rank_may_go_backward_eagerly():
    def siblings(a, b):
        return Enter.apply(a).sin().sin().sum() + (Enter.apply(b) * 3).sum()

    def sometimes(a, b):
        entered = Enter.apply(a)
        return entered.sum() if b.sum() > 100 else (a * b).sum()

    def recomputed(a, b):
        return recompute(lambda x: Leave.apply(x * x), a * b).sum()

    def gradients(run):
        a, b = leaf(3, seed=dist.get_rank()), leaf(3, seed=5)
        run(a, b).backward()
        return [a.grad, b.grad]

    for program in (siblings, sometimes, recomputed):
        same(
            gradients(oarlock.to_static(program) if dist.get_rank() else program),
            gradients(program),
        )
        assert_in_step()


@on_two_ranks
def test_saving_a_collective_is_refused(tmp_path):
    spec = [paddle.static.InputSpec([2, 4])]
    for write in (oarlock.save, oarlock.export_onnx):
        with pytest.raises(oarlock.ConversionError, match="all_reduce"):
            write(Split(), str(tmp_path / f"rank{dist.get_rank()}"), spec)
