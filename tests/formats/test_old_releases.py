"""A model file means what the release that wrote it computed. See `releases/make.py`."""

import shutil
from pathlib import Path

import numpy as np
import paddle
import pytest
from harness.comparing import assert_close

import oarlock

RELEASES = Path(__file__).with_name("releases")


def assert_gives_what_its_writer_gave(run, folder):
    inputs, expected = (np.load(folder / name) for name in ("inputs.npz", "expected.npz"))
    results = run(*map(paddle.to_tensor, inputs.values()))
    for (name, wanted), result in zip(expected.items(), results, strict=True):
        assert_close(result, wanted, 1e-5, where=name)


@pytest.mark.parametrize("release", ["1.8.5", "2.6.2", "3.0.0", "3.1.1", "3.2.2"])
def test_ops_keep_the_meaning_of_their_release_also_when_saved_again(release, tmp_path):
    model = oarlock.load(RELEASES / release)
    assert_gives_what_its_writer_gave(model, RELEASES / release)
    engine = model.forward._engine
    assert len(engine.compilations) == 1 and not engine.fallbacks
    oarlock.save(model, tmp_path / "model")
    again = oarlock.load(tmp_path / "model").forward.dygraph_function
    assert_gives_what_its_writer_gave(again, RELEASES / release)


def test_an_attribute_that_cannot_be_honoured_is_refused(tmp_path):
    shutil.copytree(RELEASES / "2.6.2", tmp_path, dirs_exist_ok=True)
    program = paddle.base.core.ProgramDesc((tmp_path / "model.pdmodel").read_bytes())
    ops = map(program.block(0).op, range(program.block(0).op_size()))
    next(op for op in ops if op.type() == "elementwise_sub")._set_attr("axis", 3)
    (tmp_path / "model.pdmodel").write_bytes(program.serialize_to_string())
    with pytest.raises(ValueError, match=r"pdmodel: its op 'elementwise_sub' has the axis 3"):
        oarlock.load(tmp_path)
