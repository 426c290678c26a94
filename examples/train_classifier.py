"""Trains a classifier of three spirals, eagerly and compiled, with one unchanged training loop."""

import numpy as np
import paddle
from paddle import nn
from side_by_side import compare

CLASSES, POINTS, BATCH, STEPS = 3, 1536, 128, 600


def spirals():
    random = np.random.default_rng(0)
    labels, radius = random.integers(0, CLASSES, POINTS), random.random(POINTS)
    angle = 2 * np.pi * (labels / CLASSES + radius) + random.normal(0, 0.2, POINTS)
    points = np.stack([radius * np.cos(angle), radius * np.sin(angle)], 1)
    return paddle.to_tensor(points, "float32"), paddle.to_tensor(labels)


class Classifier(nn.Layer):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            *(nn.Linear(2, 128), nn.LayerNorm(128), nn.GELU()),
            *(nn.Linear(128, 128), nn.GELU(), nn.Linear(128, CLASSES)),
        )

    def forward(self, points, labels):
        logits = self.net(points)
        accuracy = (logits.argmax(1) == labels).astype("float32").mean()
        return nn.functional.cross_entropy(logits, labels), accuracy


def train(wrap):
    """`wrap` is `oarlock.to_static` for the compiled run, and does nothing for the eager one."""
    paddle.seed(0)
    model, (points, labels) = wrap(Classifier()), spirals()
    optimizer = paddle.optimizer.Momentum(0.02, parameters=model.parameters())
    while True:
        for batch in zip(points.split(POINTS // BATCH), labels.split(POINTS // BATCH), strict=True):
            loss, accuracy = model(*batch)
            loss.backward()
            optimizer.step()
            optimizer.clear_grad()
            yield loss, accuracy


if __name__ == "__main__":
    compare(train, STEPS, "accuracy")
