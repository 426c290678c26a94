"""Ops that ONNX has no op for go by their formulas, and so by the primitives that walk an axis."""

import paddle
import paddle.nn.functional as F
import pytest
from paddle.static import InputSpec
from programs import data
from readers import survives

pytestmark = pytest.mark.filterwarnings("ignore")


def test_scans_sorting_and_compaction(tmp_path):
    def program(x):
        counts = (x[:, 0] > 0).astype("int64") + 1
        return (
            *(x.cumprod(0), x.cumprod(1), *x.kthvalue(2, 1), x.repeat_interleave(counts, 0)),
            *(paddle.nonzero(x > 0), F.sequence_mask(counts), paddle.searchsorted(x[0].sort(), x)),
        )

    survives(program, [InputSpec([None, 4])], [(data(2, 4),), (data(5, 4, seed=1),)], tmp_path)
