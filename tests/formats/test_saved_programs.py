"""What is saved computes what eager does, at other sizes, under every reader."""

import numpy as np
import paddle
import pytest
from harness.comparing import same
from paddle.static import InputSpec
from programs import CASES
from readers import PADDLE_READERS, READERS, arrays, survives
from workloads import FREE_AXES, WORKLOADS

import oarlock

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("case", CASES, ids=repr)
def test_program_survives_and_saves_again(case, tmp_path):
    readers = READERS if case.has_onnx_form else PADDLE_READERS
    model = case.make()
    loaded = oarlock.load(survives(model, case.spec, case.calls, tmp_path, readers))
    oarlock.save(loaded, tmp_path / "again")
    if case.has_onnx_form:
        oarlock.export_onnx(loaded, tmp_path / "again")
    for run in (reader(tmp_path / "again") for reader in readers[2:]):
        for call in case.calls:
            same(run(*call), arrays(model(*map(paddle.to_tensor, call))))


@pytest.mark.parametrize("name", FREE_AXES)
def test_workload_survives_at_two_other_sizes(name, tmp_path):
    paddle.seed(0)
    layer, arguments = WORKLOADS[name]()
    layer.eval()
    free = FREE_AXES[name]
    spec = [
        InputSpec([None if axis in free else n for axis, n in enumerate(x.shape)], x.dtype)
        for x in arguments
    ]

    def resized(x, least):
        x = x.numpy()
        for axis in free:
            x = np.take(x, range(least + x.shape[axis] // 6), axis, mode="wrap")
        return x

    calls = [[resized(x, least) for x in arguments] for least in (2, 3)]
    survives(layer, spec, calls, tmp_path, tolerance=1e-3)
