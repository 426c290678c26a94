"""Files without a checksum that once killed the process, stalled it, or got no clear error."""

import copy
import json
import shutil
from pathlib import Path

import paddle
import paddle.nn.functional as F
import pytest
from paddle import nn
from paddle.base.proto import framework_pb2
from paddle.vision.ops import distribute_fpn_proposals

import oarlock

pytestmark = pytest.mark.filterwarnings("ignore")

MODELS = Path(__file__).with_name("models")
IMAGE = paddle.ones([1, 2, 4, 4])


@pytest.fixture
def edited(tmp_path):
    """Saves a model of `IMAGE`, and changes its list of ops."""

    def save(model, change):
        oarlock.save(model, tmp_path / "model", [paddle.static.InputSpec(IMAGE.shape)])
        document = json.loads((tmp_path / "model.json").read_text())
        del document["oarlock"]
        change(document["program"]["regions"][0]["blocks"][0]["ops"])
        (tmp_path / "model.json").write_text(json.dumps(document))
        return tmp_path / "model"

    return save


def first(ops, name):
    return next(op for op in ops if op["#"] == f"1.{name}")


def encoded(value):
    if isinstance(value, list):
        return {"#": "0.a_array", "D": [encoded(item) for item in value]}
    return {"#": "0.a_str" if isinstance(value, str) else "0.a_i32", "D": value}


def with_attribute(op, name, value):
    def change(ops):
        next(attribute for attribute in first(ops, op)["A"] if attribute["N"] == name)["AT"] = (
            encoded(value)
        )

    return change


def without_condition(ops):
    first(ops, "if")["I"][0]["%"] = 0


def with_half_a_character(ops):
    ops[0]["A"][3] += "\ud800"


def with_a_long_name(ops):
    first(ops, "tanh")["#"] += "h" * 10**5


@pytest.mark.parametrize(
    ("model", "change", "cause"),
    [
        (lambda x: x.astype("int32"), with_attribute("cast", "dtype", -1), "-1 as its dtype"),
        (lambda x: x.clip(0, 1), with_attribute("full", "shape", ["x", 2**40]), "'full'"),
        (lambda x: x.clip(0, 1), with_attribute("full", "shape", [-(2**31)] * 2), "negative size"),
        (nn.AdaptiveAvgPool2D(3), with_attribute("full_int_array", "value", [-7, -7]), "negative"),
        (lambda x: x + 1 if x.sum() > 0 else x, without_condition, "no condition"),
        (nn.Linear(4, 2), with_half_a_character, "surrogates"),
        (lambda x: x.tanh(), with_a_long_name, r"op 'tanh{,300} \.\.\. h{,300}', which"),
    ],
)
def test_refused_when_it_is_loaded(edited, model, change, cause):
    with pytest.raises(ValueError, match=rf"model\.json.*{cause}"):
        oarlock.load(edited(model, change))


def by_level(x):
    counts = paddle.to_tensor([8], "int32")
    return distribute_fpn_proposals(x.reshape([8, 4]), 2, 3, 3, 4, rois_num=counts)[0]


@pytest.mark.parametrize(
    ("model", "op", "name", "value"),
    [
        (lambda x: x.flatten(1), "flatten", "stop_axis", 64),
        (nn.Conv2D(2, 2, 3), "conv2d", "dilations", []),
        (nn.Conv2DTranspose(2, 2, 3), "conv2d_transpose", "dilations", []),
        (lambda x: paddle.fft.rfft(x).abs(), "fft_r2c", "axes", []),
        (lambda x: F.pad(x, [1, 1, 1, 1], "reflect"), "pad3d", "mode", ""),
        (
            lambda x: F.max_pool2d(x, 2, return_mask=True),
            "max_pool2d_with_index",
            "kernel_size",
            [-1, -1],
        ),
        (by_level, "distribute_fpn_proposals", "min_level", 64),
    ],
)
def test_arguments_that_would_kill_a_kernel_raise(edited, model, op, name, value):
    loaded = oarlock.load(edited(model, with_attribute(op, name, value)))
    for run in (loaded, loaded.forward.dygraph_function):
        with pytest.raises(ValueError, match=f"op '{op}' arguments that do not fit"):
            run(IMAGE)


def test_sizes_that_double_at_every_op_are_not_followed(edited):
    def double(ops):
        combine, concat = next(op for op in ops if op["#"] == "0.combine"), first(ops, "concat")
        last = concat["O"][0]["%"]
        for number in range(1000, 1200, 2):
            pair, joined = copy.deepcopy([combine, concat])
            pair["I"], pair["O"][0]["%"] = [{"%": last}] * 2, number
            joined["I"][0]["%"], joined["O"][0]["%"] = number, (last := number + 1)
            ops += [pair, joined]

    def sizes(x):
        return paddle.concat([paddle.to_tensor([1, 2]), paddle.to_tensor([3])]), x.tanh()

    assert oarlock.load(edited(sizes, double))(IMAGE)[0].tolist() == [1, 2, 3]


@pytest.mark.parametrize("field", ["parent", "child"])
def test_cycle_of_blocks_in_a_pdmodel_is_refused(tmp_path, field):
    shutil.copytree(MODELS / "paddle_2.6", tmp_path, dirs_exist_ok=True)
    program = framework_pb2.ProgramDesc.FromString((tmp_path / "model.pdmodel").read_bytes())
    if field == "parent":
        program.blocks[1].parent_idx = 1
    else:
        attributes = (attribute for op in program.blocks[0].ops for attribute in op.attrs)
        next(attribute for attribute in attributes if attribute.name == "sub_block").block_idx = 0
    (tmp_path / "model.pdmodel").write_bytes(program.SerializeToString())
    with pytest.raises(ValueError, match=r"model\.pdmodel.*damaged: block"):
        oarlock.load(tmp_path)


def test_program_that_paddles_own_reader_dies_of_is_refused(edited):
    loaded = oarlock.load(
        edited(lambda x: x.tanh(), lambda ops: first(ops, "data")["A"][3]["AT"].update(D=[]))
    )
    with pytest.raises(ValueError, match=r"model\.json.*Paddle cannot read it"):
        loaded.program()


def test_program_of_a_sound_file_without_a_checksum():
    ops = oarlock.load(MODELS / "paddle_3.0").program().global_block().ops
    assert "pd_op.conv2d" in [op.name() for op in ops]
