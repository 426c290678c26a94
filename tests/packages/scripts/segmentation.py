"""PaddleSeg's training loop, and the steps of its export tool, on made-up images."""

from pathlib import Path

import cv2
import numpy as np
import paddle
from checks import deploys_alike, seed, trains_alike, weights
from paddleseg import core, datasets, models, transforms
from paddleseg.deploy.export import WrappedModel

seed()
for i in range(4):
    cv2.imwrite(f"{i}.png", np.random.randint(0, 255, (32, 32, 3), "uint8"))
    cv2.imwrite(f"{i}_label.png", np.random.randint(0, 3, (32, 32), "uint8"))
Path("list.txt").write_text("".join(f"{i}.png {i}_label.png\n" for i in range(4)))


def network():
    model = models.FastSCNN(3, enable_auxiliary_loss=False)
    return model


# CrossEntropyLoss of PaddleSeg 2.8 fails in eager Paddle 3.3, so this uses another loss.
def train(to_static):
    model = network()
    before = weights(model)
    core.train(
        model,
        datasets.Dataset(
            "train",
            ".",
            [transforms.Resize((96, 96)), transforms.Normalize()],
            3,
            train_path="list.txt",
        ),
        optimizer=paddle.optimizer.Momentum(1e-4, parameters=model.parameters()),
        iters=2,
        batch_size=2,
        losses={"types": [models.losses.LovaszSoftmaxLoss()], "coef": [1]},
        to_static_training=to_static,
    )
    return before, weights(model)


trains_alike("FastSCNN", train)

model = WrappedModel(network(), "softmax")
model.eval()
image = np.random.rand(2, 3, 64, 96).astype("float32")
expected = model(paddle.to_tensor(image))
model = paddle.jit.to_static(model, input_spec=[paddle.static.InputSpec([None, 3, None, None])])
paddle.jit.save(model, "exported/model")
deploys_alike("FastSCNN", "exported/model", [image], expected)
