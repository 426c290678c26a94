"""`oarlock.distributed.to_static`, against one eager process on the joint batch."""

import threading

import numpy as np
import paddle
import paddle.distributed as dist
import pytest
from harness.comparing import same
from harness.twins import data
from paddle import nn
from paddle.static import InputSpec
from pair import on_two_ranks

import oarlock
from oarlock.api.explaining.report import report_of
from oarlock.distributed import ranks, to_static

SHARDED = {"sharding": {"enable": True}}
MEETING = ["distributed.all_reduce"] * 3  # The roll call, that again in a loop, and the report.


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.hidden, self.head = nn.Linear(4, 8), nn.Linear(8, 3)

    def forward(self, x):
        assert x.abs().max() < 1e6, "too large"
        return self.head(paddle.tanh(self.hidden(x)))


class Experts(Net):
    """A batch takes one path, by the first feature of its first sample."""

    def __init__(self):
        super().__init__()
        self.other, self.spare = nn.Linear(4, 8), nn.Linear(2, 2)

    def forward(self, x):
        return self.head(paddle.tanh(self.hidden(x) if x[0, 0] > 0 else self.other(x)))


def adamw(net):
    schedule = paddle.optimizer.lr.StepDecay(0.05, 2, 0.9)
    clip = nn.ClipGradByGlobalNorm(0.3)
    return paddle.optimizer.AdamW(schedule, parameters=net.parameters(), grad_clip=clip)


def sgd(net):
    return paddle.optimizer.SGD(0.1, parameters=net.parameters())


def grouped(net):
    first = {"params": net.hidden.parameters(), "grad_clip": nn.ClipGradByGlobalNorm(0.1)}
    groups = [first, {"params": net.head.parameters(), "learning_rate": 0.5}]
    return paddle.optimizer.Momentum(0.1, parameters=groups, weight_decay=0.01)


def rmsprop(net):
    return paddle.optimizer.RMSProp(0.01, parameters=net.parameters())


def build(make_optimizer=adamw, make_net=Net, seed=0):
    paddle.seed(seed)
    with paddle.utils.unique_name.guard():
        net = make_net()
    return net, make_optimizer(net)


def wrapped(net, optimizer, loss=None, **options):
    with paddle.utils.unique_name.guard():
        return to_static(net, None, loss or nn.CrossEntropyLoss(), optimizer, **options)


def batch(step, rank, rows=4):
    x = data(rows, 4, seed=2 * step + rank)
    return paddle.to_tensor(x), paddle.to_tensor(x[:, 1:].argmax(1))


def joint(*batches):
    return [paddle.concat(parts) for parts in zip(*batches, strict=True)]


def eager_step(net, optimizer, loss):
    loss.backward()
    with paddle.utils.unique_name.guard():
        optimizer.step()
    optimizer.clear_grad()
    return loss


def joint_step(net, optimizer, *batches, loss=None):
    x, label = joint(*batches)
    return eager_step(net, optimizer, (loss or nn.CrossEntropyLoss())(net(x), label))


def advance(*optimizers):
    for optimizer in optimizers:
        if isinstance(optimizer._learning_rate, paddle.optimizer.lr.LRScheduler):
            optimizer._learning_rate.step()


def same_state(got, wanted):
    assert got.keys() == wanted.keys()
    same([got[key] for key in wanted], list(wanted.values()))


def check_compiled(model, mode, graphs=1):
    found = report_of(model._programs[mode]._engine)
    assert (len(found.graphs), found.breaks) == (graphs, []), found
    assert not any(graph.replayed_because for graph in found.graphs), found
    return [call.name for call in found.graphs[-1].host_calls]


@pytest.mark.parametrize(
    ("make_optimizer", "strategy"), [(adamw, None), (adamw, SHARDED), (grouped, SHARDED)]
)
@on_two_ranks
def test_two_ranks_reach_the_state_of_one_eager_process(make_optimizer, strategy):
    rank = dist.get_rank()
    net, optimizer = build(make_optimizer, seed=rank)  # Rank 0 decides the weights.
    model, (twin, twins) = wrapped(net, optimizer, strategy=strategy), build(make_optimizer)
    for step in range(20):
        same(model(*batch(step, rank)), joint_step(twin, twins, batch(step, 0), batch(step, 1)))
        advance(optimizer, twins)
    same_state(model.state_dict("param"), twin.state_dict())
    same_state(model.state_dict("opt"), twins.state_dict())
    shares = ["distributed.broadcast"] * 2 * bool(strategy)
    assert check_compiled(model, "train") == [*MEETING, "distributed.all_reduce", *shares]
    local_state = model.main_program("train").state_dict("opt")
    counts = []
    dist.all_gather_object(counts, len(local_state))
    whole = len(twins.state_dict().keys() - {"LR_Scheduler"})
    assert all(counts) and sum(counts) == (whole if strategy else 2 * whole)
    assert len(optimizer.state_dict().keys() - {"LR_Scheduler"}) == len(local_state)


@on_two_ranks
def train_and_save(folder):
    rank, (net, optimizer) = dist.get_rank(), build()
    model = wrapped(net, optimizer, strategy=SHARDED)
    oarlock.enable_to_static(False)  # Compiling it again would show nothing new.
    try:
        for step in range(6):
            model(*batch(step, rank))
            advance(optimizer)
            if step == 2:
                paddle.save(model.state_dict(), str(folder / f"early{rank}"))
        paddle.save(model.state_dict(), str(folder / f"late{rank}"))
        model.set_state_dict(paddle.load(str(folder / f"early{rank}")))
        for step in range(3, 6):
            model(*batch(step, rank))
            advance(optimizer)
    finally:
        oarlock.enable_to_static(True)
    same_state(model.state_dict(), paddle.load(str(folder / f"late{rank}")))


def test_a_checkpoint_of_two_sharded_ranks_resumes_on_one_and_in_eager(tmp_path):
    train_and_save(folder=tmp_path)
    early, late = (paddle.load(str(tmp_path / name)) for name in ("early1", "late0"))
    (net, optimizer), (twin, twins) = build(seed=7), build(seed=8)
    model = wrapped(net, optimizer, strategy=SHARDED)
    model.set_state_dict(early)
    twin.set_state_dict({key: early[key] for key in twin.state_dict()})
    twins.set_state_dict({key: early[key] for key in early.keys() - twin.state_dict().keys()})
    for step in range(3, 6):
        model(*joint(batch(step, 0), batch(step, 1)))
        joint_step(twin, twins, batch(step, 0), batch(step, 1))
        advance(optimizer, twins)
    same_state(model.state_dict(), late)
    same_state(twin.state_dict() | twins.state_dict(), late)
    assert check_compiled(model, "train") == []


LOSSES = {
    "mean": nn.CrossEntropyLoss,
    "sum": lambda: nn.CrossEntropyLoss(reduction="sum"),
    "by class": lambda: nn.CrossEntropyLoss(paddle.to_tensor([1.0, 2.0, 5.0]), ignore_index=1),
}


@pytest.mark.parametrize("kind", LOSSES)
@on_two_ranks
def test_short_uneven_and_empty_batches_give_the_joint_loss(kind):
    loss, (twin, twins) = LOSSES[kind](), build(sgd)
    spec = [[InputSpec([None, 4])], [InputSpec([None], "int64")]]
    model = wrapped(*build(sgd), loss, input_spec=spec)
    for step, rows in enumerate([(4, 4), (5, 2), (1, 6), (5, 0)]):
        batches = [batch(step, rank, count) for rank, count in enumerate(rows)]
        same(model(*batches[dist.get_rank()]), joint_step(twin, twins, *batches, loss=loss))
    same_state(model.state_dict("param"), twin.state_dict())
    check_compiled(model, "train", graphs=1 + dist.get_rank())


@pytest.mark.parametrize("averages", [True, False])
@on_two_ranks
def test_gradients_accumulate_and_travel_once(averages):
    strategy = dist.Strategy()
    merge = strategy.gradient_merge
    merge.enable, merge.k_steps, merge.avg = True, 3, averages
    strategy.sharding.enable = averages
    model, (twin, twins) = wrapped(*build(sgd), strategy=strategy), build(sgd)
    for start in (0, 3):
        calls = [[batch(start + i, 0), batch(start + i, 1, 2)] for i in range(3)]
        for batches in calls:
            model(*batches[dist.get_rank()])
        parts = [joint(*calls[0], *calls[1], *calls[2])] if averages else [joint(*x) for x in calls]
        losses = [nn.functional.cross_entropy(twin(x), label) for x, label in parts]
        eager_step(twin, twins, sum(losses))
    same_state(model.state_dict("param"), twin.state_dict())
    assert check_compiled(model, "train") == MEETING
    update = report_of(model._update._engine)
    assert (len(update.graphs), update.breaks) == (1, []), update


@on_two_ranks
def test_ranks_on_different_branches_update_what_any_has_used():
    model, (twin, twins) = wrapped(*build(make_net=Experts)), build(make_net=Experts)
    for step, signs in enumerate([(1, 1), (1, 1), (1, -1), (-1, -1), (-1, 1), (1, 1)]):
        batches = [batch(step, rank) for rank in range(2)]
        for (x, _), sign in zip(batches, signs, strict=True):
            x[0, 0] = sign
        losses = [nn.functional.cross_entropy(twin(x), label) for x, label in batches]
        same(model(*batches[dist.get_rank()]), eager_step(twin, twins, sum(losses) / 2))
    same_state(model.state_dict("param"), twin.state_dict())
    found = report_of(model._programs["train"]._engine)
    assert {cause.name for cause in found.breaks} == {"graph-failed"}, found
    assert len(found.graphs) == 3  # Each time that the set of parameters in use has changed.


class Reader(nn.Layer):
    def __init__(self):
        super().__init__()
        self.words, self.lstm = nn.Embedding(5, 4), nn.LSTM(4, 3)
        self.norm = nn.BatchNorm1D(3, use_global_stats=True)
        self.register_buffer("scale", paddle.rand([]))
        self.words.weight.stop_gradient = True

    def forward(self, words):
        return self.norm(self.lstm(self.words(words))[0][:, -1]) * self.scale


@on_two_ranks
def test_buffers_are_shared_and_a_frozen_parameter_joins_later():
    net, optimizer = build(make_net=Reader, seed=dist.get_rank())
    model, (twin, twins) = wrapped(net, optimizer, strategy=SHARDED), build(make_net=Reader)
    for step in range(4):
        net.words.weight.stop_gradient = twin.words.weight.stop_gradient = step < 2
        batches = [batch(step, rank) for rank in range(dist.get_world_size())]
        batches = [((x.abs() * 2).astype("int64") % 5, label) for x, label in batches]
        same(model(*batches[dist.get_rank()]), joint_step(twin, twins, *batches))
    same_state(model.state_dict(), twin.state_dict() | twins.state_dict())


@on_two_ranks
def test_a_sharded_update_that_is_cut_off_gives_no_checkpoint():
    def lose_a_rank(*_):
        raise RuntimeError("connection closed")

    model = wrapped(*build(sgd), strategy=SHARDED)
    model._steps.ranks.share = lose_a_rank
    with pytest.raises(RuntimeError, match="connection closed"):
        model(*batch(0, 0))
    with pytest.raises(RuntimeError, match="half way"):
        model.state_dict("param")


@on_two_ranks
def test_another_optimizer_in_many_buckets():
    ranks.BUCKET_BYTES, before = 100, ranks.BUCKET_BYTES
    try:
        model, (twin, twins) = wrapped(*build(rmsprop), strategy=SHARDED), build(rmsprop)
        assert ranks.buckets_of(twin.parameters()) == [[0], [1], [2], [3]]
        for step in range(3):
            model(*batch(step, dist.get_rank()))
            joint_step(twin, twins, batch(step, 0), batch(step, 1))
    finally:
        ranks.BUCKET_BYTES = before
    same_state(model.state_dict(), twin.state_dict() | twins.state_dict())


@on_two_ranks
def test_eval_and_predict_with_metrics_over_all_ranks():
    metric, wanted = paddle.metric.Accuracy(topk=(1, 2)), paddle.metric.Accuracy(topk=(1, 2))
    net, optimizer = build(make_net=lambda: nn.Sequential(Net(), nn.Dropout(0.5)))
    model = wrapped(net, optimizer, metrics=metric)
    model.eval()
    for step in range(2):
        batches = [batch(step, 0, 7), batch(step, 1, 2)]
        x, label = joint(*batches)
        same(model(*batches[dist.get_rank()]), nn.functional.cross_entropy(net(x), label))
        wanted.update(wanted.compute(net(x), label))
    assert (metric.count, metric.accumulate()) == ([18, 18], wanted.accumulate())
    model.predict()
    if dist.get_rank():  # It needs no other rank.
        same(model(x), net(x))
        assert check_compiled(model, "predict") == []
    check_compiled(model, "eval")
    model.train()
    model(*batches[dist.get_rank()])
    assert metric.count == [27, 27]
    check_compiled(model, "train")


@on_two_ranks
def test_a_rank_that_raises_stops_the_step_on_all():
    rank, (twin, twins) = dist.get_rank(), build(sgd)
    model, (x, label) = wrapped(*build(sgd)), batch(0, rank)
    for bad, kind in [(x * 1e9, AssertionError), ("text", TypeError)]:
        with pytest.raises(kind) if rank else pytest.raises(RuntimeError, match="rank 1 raised"):
            model(bad if rank else x, label)
        same_state(model.state_dict("param"), twin.state_dict())
    same(model(x, label), joint_step(twin, twins, batch(0, 0), batch(0, 1)))
    same_state(model.state_dict("param"), twin.state_dict())


@on_two_ranks
def test_a_rank_that_compiles_keeps_the_other_from_timing_out():
    group, beats = ranks.Ranks(), threading.Semaphore(0)
    total = group.total
    group.total = lambda x: (total(x), beats.release())[0]
    ranks.HEARTBEAT_SECONDS, before = 0.001, ranks.HEARTBEAT_SECONDS
    try:
        if dist.get_rank():
            with group.sending_heartbeats():
                assert all(beats.acquire(timeout=60) for _ in range(3))
            group.barrier()
        else:
            group.barrier()
            assert all(beats.acquire(blocking=False) for _ in range(4))
        model = wrapped(*build(sgd))
        model.eval()
        for rows in (4, 4 + dist.get_rank()):  # Both compile, and then one alone.
            assert np.isfinite(model(*batch(0, 0, rows)).item())
    finally:
        ranks.HEARTBEAT_SECONDS = before
    check_compiled(model, "eval", graphs=1 + dist.get_rank())
