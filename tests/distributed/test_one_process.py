"""What a model does without other ranks: its programs, its arguments and its errors."""

import paddle
import pytest
from harness.comparing import same
from paddle import nn
from paddle.static import InputSpec
from test_model import Net, batch, build, same_state, sgd, wrapped

import oarlock
from oarlock.distributed import to_static


@pytest.mark.parametrize("given", ["loader", "input_spec"])
def test_the_programs_are_there_before_any_step(given):
    net, optimizer = build(make_net=lambda: nn.Sequential(Net(), nn.Dropout(0.5)))
    x, label = batch(0, 0)
    options = {
        "loader": paddle.io.DataLoader(paddle.io.TensorDataset([x, label]), batch_size=2),
        "input_spec": [InputSpec([None, 4]), InputSpec([None], "int64")],
    }
    loss = nn.CrossEntropyLoss()
    model = oarlock.distributed.to_static(
        net, loss=loss, optimizer=optimizer, **{given: options[given]}
    )
    before = {key: value.clone() for key, value in model.state_dict("param").items()}
    train, evaluate, predict = (str(model.main_program(x)) for x in ("train", "eval", "predict"))
    assert "cross_entropy" in train and "cross_entropy" in evaluate
    assert "cross_entropy" not in predict and "tanh" in predict
    assert len(train) > 2 * len(evaluate) and net.training
    same_state(model.main_program().state_dict("param"), before)
    moments = model.main_program("train").state_dict("opt")
    assert len(moments) == 16 and all(optimizer.state_dict()[k] is x for k, x in moments.items())
    assert model.main_program("eval").state_dict("opt") == {}


def test_inputs_are_told_from_labels():
    class Two(nn.Layer):
        def forward(self, a, b):
            return a - b, a * b

    def loss(first, second, *labels):
        return (first + second + 10 * sum(labels)).sum()

    a, b, c = (paddle.full([1], value) for value in (5.0, 2.0, 1.0))
    model, spec = to_static(Two(), loss=loss), [InputSpec([1])] * 2
    assert model(a, b, c).item() == model([a, b], c.numpy()).item() == 23
    assert model({"a": a, "b": b}, [c, c]).item() == 33
    assert to_static(Two(), loss=loss, input_spec=[spec, spec])(a, b, c, c).item() == 33
    model.predict()
    same(model(a, b), [a - b, a * b])


def test_what_is_missing_is_named():
    net, optimizer = build(sgd)
    with pytest.raises(ValueError, match=r"train\(\) needs to_static's `optimizer`$"):
        to_static(net, loss=nn.MSELoss()).train()
    with pytest.raises(ValueError, match=r"train\(\) needs to_static's `loss`$"):
        to_static(net, optimizer=optimizer).train()
    with pytest.raises(ValueError, match=r"eval\(\) needs to_static's `loss`$"):
        to_static(net).eval()
    with pytest.raises(ValueError, match="`loss` and `optimizer`"):
        to_static(net).main_program("train")
    with pytest.raises(ValueError, match="one number"):
        wrapped(net, optimizer, nn.CrossEntropyLoss(reduction="none"))(*batch(0, 0))


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"amp": {"enable": True}}, "amp.enable"),
        ({"pipeline": {"enable": True}}, "pipeline.enable"),
        ({"recompute": {"enable": True}}, "recompute.enable"),
        ({"fused_passes": {"enable": True}}, "fused_passes.enable"),
        ({"sharding": {"enable": True, "stage": 3}}, "sharding.stage"),
        ({"sharding": {"enable": True, "enable_overlap": True}}, "sharding.enable_overlap"),
        ({"sharding": {"enable": True, "stgae": 2}}, "sharding.stgae"),
        ({"auto_mode": "full"}, "auto_mode"),
    ],
)
def test_an_unsupported_option_is_refused_by_name(config, name):
    for strategy in (config, paddle.distributed.Strategy(config)):
        with pytest.raises(NotImplementedError, match=f"strategy.{name}="):
            to_static(Net(), strategy=strategy)


def test_options_of_a_part_that_is_off_do_not_matter():
    model = to_static(nn.ReLU(), strategy={"amp": {"enable": False, "level": "o2"}})
    assert model(-paddle.ones([1])).item() == 0


def test_what_cannot_be_averaged_is_refused():
    split = Net()
    split.head.weight.is_distributed = True
    with pytest.raises(NotImplementedError, match=r"head\.weight"):
        to_static(split)
    with pytest.raises(NotImplementedError, match="sparse"):
        to_static(nn.Embedding(4, 2, sparse=True))
    with pytest.raises(ValueError, match="k_steps"):
        to_static(Net(), strategy={"gradient_merge": {"enable": True, "k_steps": 0}})


def test_a_state_that_does_not_fit_changes_nothing():
    model = wrapped(*build())
    before = {key: value.clone() for key, value in model.state_dict("param").items()}
    good = {"hidden.bias": paddle.ones([8])}
    for key in ("head.bias", "linear_0.w_0_moment1_0", "nobody.weight"):
        with pytest.raises(ValueError, match=key):
            model.set_state_dict(good | {key: paddle.ones([7])})
        same_state(model.state_dict("param"), before)
    with pytest.raises(ValueError, match="'all', 'param' or 'opt'"):
        model.state_dict("weights")
