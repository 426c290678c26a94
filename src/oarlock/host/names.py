"""The private names of Paddle that other packages look up, or that the tracer has rules for."""

from typing import Any

import paddle

LAYER_TABLES = ("_parameters", "_buffers", "_sub_layers")
PLACE_TEXT, HAS_MEMORY, COPY_TO, GRADIENT = (
    "_place_str",
    "_is_initialized",
    "_copy_to",
    "_grad_ivar",
)

assign_value_: Any = paddle._C_ops.assign_value_

_TENSOR = "paddle.base.dygraph.tensor_patch_methods.monkey_patch_tensor.<locals>"
CALLERS = {
    "reshape": "paddle.tensor.manipulation.reshape",
    "slice": "paddle.tensor.manipulation.slice",
    "interpolate": "paddle.nn.functional.common._interpolate_wrapper",
    "subscript": f"{_TENSOR}.pre_deal_index",
    "to": f"{_TENSOR}._to",
    "dynamic_decode": "paddle.nn.decode._dynamic_decode_imperative",
    "LayerHelper": "paddle.base.layer_helper.LayerHelper.__init__",
    "Distribution": "paddle.distribution.distribution.Distribution._to_tensor",
    "Optimizer": "paddle.optimizer.optimizer.Optimizer._apply_optimize",
}
"""The qualified names of the functions within which some calls have rules of their own."""
