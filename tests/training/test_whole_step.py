"""Functions that call `backward`, the optimizer's `step` and `clear_grad`, against eager."""

import functools

import paddle
import paddle.nn.functional as F
import pytest
from harness.comparing import same
from harness.twins import check_native, data, report
from paddle import nn, optimizer

import oarlock


def network():
    return nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 3))


def usual(net, opt):
    def step(x):
        loss = (net(x) - 0.5).square().mean()
        loss.backward()
        opt.step()
        opt.clear_grad()
        return loss

    return step


def adamw(net):
    return optimizer.AdamW(0.05, parameters=net.parameters())


def copied(nest):
    if isinstance(nest, dict):
        return [[key, copied(item)] for key, item in nest.items()]
    if isinstance(nest, list | tuple):
        return list(map(copied, nest))
    return [nest.detach().clone(), nest.stop_gradient] if paddle.is_tensor(nest) else nest


class Trainer:
    """Made under a fresh generator of names, so that two of them have the same state."""

    def __init__(self, make_step=usual, make_optimizer=adamw, make_net=network, **options):
        paddle.seed(0)
        self.names = paddle.base.unique_name.UniqueNameGenerator()
        with paddle.utils.unique_name.guard(self.names):
            self.net = make_net()
            self.opt = make_optimizer(self.net)
        self.step = make_step(self.net, self.opt)
        if options:
            self.step = oarlock.to_static(self.step, **options)

    def run(self, seed, between=None, rows=4):
        x = paddle.to_tensor(data(rows, 5, seed=seed), self.net.parameters()[0].dtype)
        with paddle.utils.unique_name.guard(self.names):
            result = self.step(x)
        grads = [None if p.grad is None else p.grad.detach() for p in self.net.parameters()]
        seen = copied([result, grads, self.net.state_dict(), self.opt.state_dict()])
        if between:
            between(self, seed)
        return seen


def trains_alike(*makers, steps=4, between=None, backend="native", full_graph=None, **counts):
    full_graph = not counts.get("breaks") if full_graph is None else full_graph
    eager, compiled = Trainer(*makers), Trainer(*makers, backend=backend, full_graph=full_graph)
    for seed in range(steps):
        same(compiled.run(seed, between), eager.run(seed, between), 2e-5)
    if backend == "native" and counts.get("graphs", 1):
        check_native(compiled.step, **counts)
    return compiled


L1, L2 = paddle.regularizer.L1Decay, paddle.regularizer.L2Decay
NATIVE = {
    "sgd": (optimizer.SGD, {}),
    "sgd-l1-by-value": (
        optimizer.SGD,
        {"weight_decay": L1(0.1), "grad_clip": nn.ClipGradByValue(0.05)},
    ),
    "momentum-l2": (optimizer.Momentum, {"weight_decay": 0.1, "rescale_grad": 0.5}),
    "nesterov-by-norm": (
        optimizer.Momentum,
        {"use_nesterov": True, "grad_clip": nn.ClipGradByNorm(0.5)},
    ),
    "adam-l2": (optimizer.Adam, {"weight_decay": L2(0.1)}),
    "amsgrad": (optimizer.Adam, {"amsgrad": True, "beta2": 0.5, "epsilon": 1e-2}),
    "adamw-global-norm": (
        optimizer.AdamW,
        {"weight_decay": 0.3, "grad_clip": nn.ClipGradByGlobalNorm(0.7), "epsilon": 1e-2},
    ),
    "adamw-by-name": (
        optimizer.AdamW,
        {"weight_decay": 0.3, "apply_decay_param_fun": lambda name: ".b_" not in name},
    ),
}


@pytest.mark.parametrize("name", NATIVE)
def test_native_optimizers_are_one_graph_from_the_first_step(name):
    cls, options = NATIVE[name]
    trains_alike(usual, lambda net: cls(0.05, parameters=net.parameters(), **options))


def test_the_paddle_back_end_agrees():
    trains_alike(backend="paddle")


def test_float64():
    trains_alike(usual, adamw, lambda: network().to(dtype="float64"))


@pytest.mark.parametrize("cls", [optimizer.Momentum, optimizer.AdamW])
def test_groups_and_options_of_single_parameters(cls):
    def make_net():
        attributes = paddle.ParamAttr(learning_rate=0.5, regularizer=L2(0.2), need_clip=False)
        net = nn.Sequential(nn.Linear(5, 7, attributes), nn.Tanh(), nn.Linear(7, 3))
        net[2].bias.trainable = False
        return net

    def make_optimizer(net):
        last = {"params": net[2].parameters(), "learning_rate": 0.1, "weight_decay": 0.5}
        last |= {"beta1": 0.5, "momentum": 0.5, "grad_clip": nn.ClipGradByValue(0.01)}
        groups = [{"params": net[0].parameters()}, last]
        return cls(0.05, parameters=groups, grad_clip=nn.ClipGradByGlobalNorm(0.1))

    trains_alike(usual, make_optimizer, make_net)


OTHERS = ["Adagrad", "Adadelta", "Adamax", "RMSProp", "Lamb", "NAdam", "RAdam", "Rprop", "ASGD"]


@pytest.mark.parametrize("name", OTHERS)
def test_other_optimizers_stay_right(name):
    def make_optimizer(net):
        return getattr(optimizer, name)(0.05, parameters=net.parameters())

    compiled = trains_alike(usual, make_optimizer, lambda: nn.Linear(5, 2), graphs=0)
    assert not report(compiled.step).breaks and not compiled.step._engine.fallbacks


@pytest.mark.parametrize("cls", [optimizer.Momentum, optimizer.Adam])
def test_multi_tensor(cls):
    def make_optimizer(net):
        return cls(0.05, parameters=net.parameters(), use_multi_tensor=True, weight_decay=0.1)

    trains_alike(usual, make_optimizer, graphs=2)  # The first step makes Paddle's lists.


def clears_first(net, opt):
    def step(x):
        opt.clear_grad()
        y = net(x)
        y.square().mean().backward()
        opt.step()
        return y

    return step


def frees_first(net, opt):
    def step(x):
        loss = net(x).square().mean()
        net.clear_gradients(False)
        loss.backward()
        opt.minimize(loss)
        return loss.item() > 0.21

    return step


def frees_last(net, opt):
    def step(x):
        y = net(x)
        paddle.autograd.backward([y, y.sum()], [y.detach(), None])
        opt.step()
        opt.clear_grad(set_to_zero=False)

    return step


def reads_and_changes_gradients(net, opt):
    def step(x):
        (net(x).square().mean() * 8).backward()
        first, second, *_ = net.parameters()
        held, before = first.grad, first.grad.clone()
        norm = nn.utils.clip_grad_norm_(net.parameters(), 0.5)
        first.grad = first.grad * 3 + 1
        with paddle.no_grad():
            net[2].weight.grad[0] = 2
        second.grad = None
        opt.step()
        opt.clear_grad()
        return norm, held, before, second.grad

    return step


def micro_batches(net, opt):
    def step(x):
        for part in x.chunk(2):
            net(part).square().mean().backward()
        opt.step()
        opt.clear_grad()

    return step


def two_steps(net, opt):
    once = usual(net, opt)
    return lambda x: [once(x), once(x * 2)]


def retains(net, opt):
    def step(x):
        y = net(x)
        y.square().mean().backward(retain_graph=True)
        y.mean().backward()
        opt.step()
        opt.clear_grad()

    return step


def adversarial(net, opt):
    def step(x):
        x = x.detach()
        x.stop_gradient = False
        net(x).square().mean().backward()
        opt.clear_grad()
        return usual(net, opt)(x.detach() + 0.1 * x.grad.sign()), x.grad

    return step


def penalises_gradients(net, opt):
    def step(x):
        x.stop_gradient = False
        (slope,) = paddle.grad(net(x).sum(), x, create_graph=True)
        (slope.square().sum() + net(x).sum()).backward()
        opt.step()
        opt.clear_grad()
        return x.grad

    return step


def scales(net, opt):
    scaler = paddle.amp.GradScaler()

    def step(x):
        with paddle.amp.auto_cast():
            loss = net(x).square().mean()
        scaler.scale(loss).backward()
        scaler.step(opt)
        scaler.update()
        opt.clear_grad()
        return loss

    return step


def skips_some_steps(net, opt):
    def step(x):
        loss = net(x).square().mean()
        loss.backward()
        if x[0, 0] > 0.15:
            opt.step()
        opt.clear_grad()
        return loss

    return step


def steps_until(net, opt):
    def step(x):
        count = paddle.zeros([])
        while count < x.abs().max():
            usual(net, opt)(x)
            count += 1

    return step


ORDERS = [clears_first, frees_first, frees_last, reads_and_changes_gradients, micro_batches]
ORDERS += [two_steps, retains, adversarial, penalises_gradients, scales, steps_until]


def momentum(net):
    return optimizer.Momentum(0.05, parameters=net.parameters())


@pytest.mark.filterwarnings("ignore:AmpScaler")
@pytest.mark.parametrize("make_step", ORDERS)
def test_ways_to_write_a_step(make_step):
    trains_alike(make_step, momentum)


@pytest.mark.parametrize("is_apart", [False, True])
def test_a_gradient_penalty_that_depends_on_neither_the_input_nor_the_biases(is_apart):
    def make_step(net, opt):
        def step(x):
            mixed = x * 0.5
            mixed.stop_gradient = False
            (slope,) = paddle.grad(net(mixed).sum(), mixed, create_graph=True)
            losses = [net(x).mean(), slope.square().mean()]
            for loss in losses if is_apart else [sum(losses)]:
                loss.backward()
            opt.step()
            opt.clear_grad()

        return step

    def critic():
        return nn.Sequential(nn.Linear(5, 7), nn.LeakyReLU(), nn.Linear(7, 1))

    trains_alike(make_step, momentum, critic)


def test_a_step_under_a_test_on_a_tensor():
    eager, compiled = Trainer(skips_some_steps), Trainer(skips_some_steps, full_graph=True)
    for seed in (1, 0, 3, 4):  # The first takes the step.
        same(compiled.run(seed), eager.run(seed))
    check_native(compiled.step)


def test_gradients_add_up_over_calls():
    def make_step(net, opt):
        calls = [0]

        def step(x):
            net(x).square().mean().backward()
            calls[0] += 1
            if calls[0] % 3 == 0:
                opt.step()
                opt.clear_grad()

        return step

    compiled = trains_alike(make_step, steps=10, graphs=0)
    assert len(report(compiled.step).graphs) <= 4


def test_eager_backward_passes_between_calls():
    def between(trainer, seed):
        if seed % 2:
            trainer.net(paddle.ones([2, 5])).sum().backward()

    trains_alike(between=between, graphs=2)
    trains_alike(clears_first, between=between)


def test_batch_norm_statistics():
    trains_alike(usual, momentum, lambda: nn.Sequential(nn.Linear(5, 6), nn.BatchNorm(6)))


class Either(nn.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.left, self.right = nn.Linear(5, 5), nn.Linear(5, 2), nn.Linear(5, 2)
        self.never = nn.Linear(2, 2)

    def forward(self, x):
        return self.left(self.first(x)) if x[0, 0] > 0.15 else self.right(self.first(x))


@pytest.mark.parametrize("make_step", [usual, frees_last, clears_first])
def test_a_parameter_that_the_path_does_not_use_is_left_alone(make_step):
    compiled = trains_alike(make_step, adamw, Either, steps=6, graphs=0)
    assert {cause.name for cause in report(compiled.step).breaks} == {"gradient-varies"}


def test_a_hook_on_a_parameter_is_a_break():
    def between(trainer, seed):
        if seed == 1:
            trainer.net[0].weight.register_hook(lambda grad: grad * -3)

    compiled = trains_alike(usual, momentum, between=between, full_graph=False, graphs=0)
    assert "hooks" in report(compiled.step).breaks[0].reason


lr = optimizer.lr
SCHEDULES = {
    "piecewise": lambda: lr.PiecewiseDecay([2, 4], [0.1, 0.05, 0.01]),
    "warm-up": lambda: lr.LinearWarmup(lr.CosineAnnealingDecay(0.1, 5), 3, 0.0, 0.1),
    "restarts": lambda: lr.CosineAnnealingWarmRestarts(0.1, 2, 2),
    "lambda": lambda: lr.LambdaDecay(0.1, lambda epoch: 0.5**epoch),
}


@pytest.mark.parametrize("name", SCHEDULES)
def test_a_scheduler_stepped_inside_causes_no_recompilation(name):
    def make_step(net, opt):
        step, schedule = usual(net, opt), opt._learning_rate
        return lambda x: (step(x), schedule.step(), opt.get_lr())

    def make_optimizer(net):
        return optimizer.SGD(SCHEDULES[name](), parameters=net.parameters())

    trains_alike(make_step, make_optimizer, steps=7)


def test_a_rate_changed_outside_causes_no_recompilation():
    def scheduled(net):
        return optimizer.AdamW(SCHEDULES["warm-up"](), parameters=net.parameters())

    trains_alike(usual, scheduled, between=lambda trainer, _: trainer.opt._learning_rate.step())
    trains_alike(between=lambda trainer, seed: trainer.opt.set_lr(0.1 / (seed + 1)))


def test_a_checkpoint_moves_both_ways(tmp_path):
    reference, trainer = Trainer(), Trainer(full_graph=True)
    for seed, options in enumerate([{}, {"full_graph": True}, {}]):
        same(trainer.run(seed), reference.run(seed))
        paddle.save([trainer.net.state_dict(), trainer.opt.state_dict()], str(tmp_path / "state"))
        weights, state = paddle.load(str(tmp_path / "state"))
        trainer = Trainer(**options)
        trainer.net.set_state_dict(weights)
        trainer.opt.set_state_dict(state)


def test_the_update_is_made_in_the_tensors_own_memory(monkeypatch):
    monkeypatch.setattr("oarlock.host.tensors.write_back", lambda *_: pytest.fail("a copy"))
    trainer = Trainer(full_graph=True)
    trainer.run(0)
    tensors = [*trainer.net.parameters(), *trainer.opt.state_dict().values()]
    before = [(x.data_ptr(), x.inplace_version) for x in tensors], copied(tensors)
    trainer.run(1)
    assert [(x.data_ptr(), x.inplace_version) for x in tensors] == before[0]
    assert not any(x.equal_all(old) for x, (old, _) in zip(tensors, before[1], strict=True))


def test_a_graph_that_fails_has_changed_nothing():
    def make_step(net, opt):
        def step(x):
            loss = usual(net, opt)(x)
            assert net[0].weight.abs().sum() * x[0, 0] < 0, "after the update"
            return loss

        return step

    trainers = Trainer(make_step), Trainer(make_step, full_graph=True)
    for trainer in trainers:
        with pytest.raises(AssertionError, match="after the update"):
            trainer.run(1)
    same(*(trainer.run(4) for trainer in trainers))


def test_the_loss_cannot_go_backward_again():
    loss = Trainer(full_graph=True).step(paddle.ones([4, 5]))
    with pytest.raises(SystemError, match="backward twice"):
        loss.backward()


def test_a_second_backward_inside_raises_as_in_eager():
    def twice(net, opt):
        return lambda x: [(loss := net(x).square().sum()).backward(), loss.backward()]

    with pytest.raises(SystemError):
        Trainer(twice, full_graph=False).run(0)


@pytest.mark.parametrize("goes_backward_twice", [True, False])
def test_a_weight_that_is_updated_before_backward_reads_it(goes_backward_twice):
    def make_step(net, opt):
        def step(x):
            y = net(x)
            if goes_backward_twice:
                y.square().mean().backward(retain_graph=True)
            opt.step()
            y.mean().backward()

        return step

    trains_alike(make_step, momentum, full_graph=False, graphs=0)


class Unusual(nn.Layer):
    def __init__(self):
        super().__init__()
        self.used, self.only_shape = nn.Linear(5, 3), nn.Linear(5, 3)

    def forward(self, x):
        y = self.used(x)[0].expand_as(self.only_shape(x))
        return y + paddle.lgamma(self.used.bias + 2) + paddle.i0(self.used.bias)


def test_host_calls_and_a_tensor_that_only_gives_a_shape():
    compiled = trains_alike(usual, adamw, Unusual, graphs=0)
    assert len(report(compiled.step).graphs) == 1 and not report(compiled.step).breaks


class Distilled(nn.Layer):
    def __init__(self):
        super().__init__()
        self.student, self.teacher = nn.Linear(5, 3), nn.Linear(5, 3)

    def forward(self, x):
        guess, shares = self.student(x), F.softmax(self.teacher(x))
        return F.cross_entropy(guess, shares, soft_label=True) + F.kl_div(guess, shares)


def test_a_teacher_that_only_gives_labels_is_left_alone():
    trains_alike(usual, adamw, Distilled)


def test_a_short_last_batch_with_a_compiled_layer_inside():
    def make_step(net, opt):
        return usual(oarlock.to_static(net), opt)

    eager, compiled = Trainer(), Trainer(make_step, full_graph=True)
    for seed, rows in enumerate([4, 4, 3, 6]):
        same(compiled.run(seed, rows=rows), eager.run(seed, rows=rows))
    check_native(compiled.step, graphs=2)


def test_a_break_within_an_optimizer_makes_its_step_eager():
    def look_ahead(net):
        return paddle.incubate.LookAhead(momentum(net), k=2)

    compiled = trains_alike(usual, look_ahead, full_graph=False, graphs=0)
    assert len(report(compiled.step).breaks) == 1


def test_gradients_that_share_memory_are_added_to_once():
    def between(trainer, seed):
        first, second = trainer.net.parameters()[1::2]
        first.grad = None
        second.grad_ = trainer.net[2].weight.grad[0]

    def make_step(net, opt):
        return lambda x: net(x).square().mean().backward()

    trains_alike(make_step, momentum, between=between, full_graph=False, graphs=0)


def test_a_sparse_embedding_is_a_break():
    def make_step(net, opt):
        step = usual(net, opt)
        return lambda x: (step((x > 0).astype("int64")), opt.clear_grad(False))

    def sgd(net):
        return optimizer.SGD(0.1, parameters=net.parameters())

    make_net = functools.partial(nn.Embedding, 3, 2, sparse=True)
    trains_alike(make_step, sgd, make_net, full_graph=False, graphs=0)


def test_swapped_and_transposed_inputs_are_written_as_in_eager():
    def shuffle(a, b, c):
        old = a.clone()
        a[:] = b
        b[:] = old
        c[:] = c.T + 1
        return old

    given = [[paddle.to_tensor(data(20, 20, seed=seed)) for seed in range(3)] for _ in range(2)]
    compiled = oarlock.to_static(shuffle, full_graph=True)
    same([compiled(*given[0]), given[0]], [shuffle(*given[1]), given[1]])
    assert all(x.inplace_version for x in given[0])
