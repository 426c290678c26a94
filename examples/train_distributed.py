"""Trains a classifier on one process or many, and resumes from its checkpoint if there is one.

python examples/train_distributed.py checkpoint
python -m paddle.distributed.launch --nproc_per_node 2 examples/train_distributed.py checkpoint
"""

import os
import sys
from pathlib import Path

import numpy as np
import paddle
import paddle.distributed as dist
from paddle import nn

import oarlock


def rings(count):
    """Points in the plane, each labelled with the ring that it lies in."""
    points = np.random.default_rng(0).uniform(-1, 1, (count, 2)).astype("float32")
    labels = np.minimum(np.linalg.norm(points, axis=1) * 2.5, 2).astype("int64")
    return paddle.io.TensorDataset([paddle.to_tensor(points), paddle.to_tensor(labels)])


def save_whole(state, path):
    """A process that dies while it writes leaves the previous checkpoint as it was."""
    unfinished = f"{path}.unfinished"
    paddle.save(state, unfinished)
    with open(unfinished, "rb") as file:
        os.fsync(file.fileno())
    os.replace(unfinished, path)


def main(path, epochs=10):
    paddle.seed(0)
    net = nn.Sequential(nn.Linear(2, 64), nn.ReLU(), nn.Linear(64, 3))
    optimizer = paddle.optimizer.AdamW(0.03, parameters=net.parameters())
    points, accuracy = rings(1024), paddle.metric.Accuracy()
    sampler = paddle.io.DistributedBatchSampler(points, batch_size=64, shuffle=True)
    loader = paddle.io.DataLoader(points, batch_sampler=sampler)
    strategy = dist.Strategy({"sharding": {"enable": True}})
    model = oarlock.distributed.to_static(
        net, loader, nn.CrossEntropyLoss(), optimizer, strategy, metrics=accuracy
    )
    done = 0
    if Path(path).exists():
        checkpoint = paddle.load(path)
        done = checkpoint["epochs"]
        model.set_state_dict(checkpoint["model"])
    model.train()
    for epoch in range(done, epochs):
        sampler.set_epoch(epoch)
        accuracy.reset()
        for x, label in loader:
            loss = model(x, label)
        state = model.state_dict()  # On every rank, since it collects the shards.
        if dist.get_rank() == 0:
            save_whole({"epochs": epoch + 1, "model": state}, path)
            report = f"loss {loss.item():.3f}, accuracy {accuracy.accumulate():.3f}"
            print(f"epoch {epoch + 1}: {report}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1], *map(int, sys.argv[2:]))
