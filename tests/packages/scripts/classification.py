"""PaddleClas's `build_model` and `apply_to_static`. Its wheel has no engine to loop with."""

import numpy as np
import paddle
from checks import deploys_alike, trains_alike, weights
from paddleclas.ppcls.arch import apply_to_static, build_model
from paddleclas.ppcls.utils import logger

logger.init_logger()
ARCH = {"name": "PPLCNet_x0_25", "class_num": 5, "dropout_prob": 0.0, "class_expand": 16}


def train(to_static):
    config = {"Arch": ARCH, "Global": {"to_static": to_static, "image_shape": [3, 64, 64]}}
    model = apply_to_static(config, build_model(config), is_rec=False)
    before = weights(model)
    optimizer = paddle.optimizer.Momentum(1e-5, parameters=model.parameters())
    for size in (64, 96):  # Its multi-scale sampler contradicts the spec in this way.
        logits = model(paddle.randn([4, 3, size, size]))
        paddle.nn.functional.cross_entropy(logits, paddle.arange(4)).backward()
        optimizer.step()
        optimizer.clear_grad()
    return before, weights(model)


trains_alike("PP-LCNet", train)

model = paddle.nn.Sequential(build_model({"Arch": ARCH}, "export"), paddle.nn.Softmax())
model.eval()
image = np.random.rand(3, 3, 64, 64).astype("float32")
expected = model(paddle.to_tensor(image))
model = paddle.jit.to_static(model, input_spec=[paddle.static.InputSpec([None, 3, 64, 64])])
paddle.jit.save(model, "exported/inference")
deploys_alike("PP-LCNet", "exported/inference", [image], expected)
