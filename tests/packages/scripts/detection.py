"""PaddleDetection's Trainer, as its tools drive it: `detection.py CONFIG (train | export)...`."""

import json
import sys
from pathlib import Path

import cv2
import numpy as np
import paddle
from checks import deploys_alike, seed, trains_alike, weights
from ppdet.core.workspace import load_config, merge_config
from ppdet.engine import Trainer

COMMON = """
use_gpu: false
use_xpu: false
use_npu: false
use_mlu: false
metric: COCO
num_classes: 2
epoch: 1
log_iter: 1
snapshot_epoch: 1
worker_num: 0
save_dir: output
TrainDataset:
  name: COCODataSet
  dataset_dir: .
  image_dir: .
  anno_path: boxes.json
  data_fields: [image, gt_bbox, gt_class, is_crowd]
TestDataset: {name: ImageFolder, anno_path: boxes.json}
TestReader: {sample_transforms: [Decode: {}, Permute: {}]}
LearningRate:
  base_lr: 0.000002
  schedulers: [!PiecewiseDecay {milestones: [9], use_warmup: false}]
OptimizerBuilder: {optimizer: {type: Momentum, momentum: 0.9}, regularizer: false}
"""

seed()
for i in range(4):
    cv2.imwrite(f"{i}.png", np.random.randint(0, 255, (96, 96, 3), "uint8"))
boxes = [
    (i, [5 + 7 * i + 20 * j, 9 + 11 * j, 31 + i, 45]) for i in range(4) for j in range(1 + i % 2)
]
dataset = {
    "images": [{"id": i, "file_name": f"{i}.png", "height": 96, "width": 96} for i in range(4)],
    "categories": [{"id": i, "name": name} for i, name in enumerate(["cat", "dog"])],
    "annotations": [
        {"id": n, "image_id": i, "category_id": n % 2, "bbox": box, "area": 999, "iscrowd": 0}
        for n, (i, box) in enumerate(boxes)
    ],
}
Path("boxes.json").write_text(json.dumps(dataset))
source = Path(sys.argv[1])
Path("common.yml").write_text(COMMON)
Path(source.name).write_text(f"_BASE_: [common.yml]\n{source.read_text()}")
config = load_config(source.name)


def train(to_static):
    merge_config({"to_static": to_static})
    trainer = Trainer(config, "train")
    before = weights(trainer.model)
    trainer.train()
    return before, weights(trainer.model)


if "train" in sys.argv:
    trains_alike(source.stem, train)
if "export" in sys.argv:
    trainer = Trainer(config, "test")
    for weight in trainer.model.parameters():  # Untrained heads give every box the same score.
        if weight.ndim > 1 and not weight.any():
            weight.set_value(paddle.randn(weight.shape) * 0.1)
    trainer.export("exported")
    feed = {
        "image": np.random.randn(2, 3, 96, 96).astype("float32"),
        "im_shape": np.full((2, 2), 96, "float32"),
        "scale_factor": np.float32([[1, 1], [0.5, 2]]),
    }
    paddle.jit.enable_to_static(False)
    expected = trainer.model({name: paddle.to_tensor(x) for name, x in feed.items()})
    paddle.jit.enable_to_static(True)
    deploys_alike(source.stem, f"exported/{source.stem}/model", feed, expected)
