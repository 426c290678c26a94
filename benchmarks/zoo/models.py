"""Real models from Paddle's own packages, made small, each with inputs of two sizes."""

from __future__ import annotations

import collections
import collections.abc
import importlib
import importlib.util
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import paddle
from paddle import Tensor, nn

Inputs = Callable[[int, np.random.Generator], list[np.ndarray]]
"""Gives the arguments of variant 0 or 1."""
VOCAB = 200


@dataclass(frozen=True)
class Model:
    name: str  # package.model
    build: Callable[[], nn.Layer]
    inputs: Inputs
    trains: bool = True
    differentiates: bool = False  # calls paddle.grad on its inputs
    is_random: bool = False  # in eval mode, so that ONNX Runtime cannot agree

    @property
    def package(self) -> str:
        return self.name.partition(".")[0]


# ---- inputs


def floats(*shapes: Sequence[int]) -> Inputs:
    return lambda variant, rng: [rng.standard_normal(shapes[variant], dtype="float32")]


def images(first: tuple[int, int] = (64, 64), second: tuple[int, int] = (96, 128)) -> Inputs:
    return floats((4, 3, *first), (1, 3, *second))


def tokens(variant: int, rng: np.random.Generator) -> list[np.ndarray]:
    return [rng.integers(5, VOCAB, ((2, 12), (3, 7))[variant])]


def padded_tokens(variant: int, rng: np.random.Generator) -> list[np.ndarray]:
    (ids,) = tokens(variant, rng)
    ids[0, -3:] = 0
    return [ids]


def scenes(variant: int, rng: np.random.Generator) -> list[np.ndarray]:
    (image,) = floats((2, 3, 128, 128), (1, 3, 96, 160))(variant, rng)
    size = np.tile(np.array(image.shape[2:], "float32"), (len(image), 1))
    return [image, size, np.ones_like(size)]


def points(variant: int, rng: np.random.Generator) -> list[np.ndarray]:
    return [rng.random(((32, 19)[variant], 1), dtype="float32") for _ in "xy"]


# ---- adapters: positional tensors in, tensors out, so that one signature serves every check


class Adapter(nn.Layer):
    def __init__(self, net: nn.Layer) -> None:
        super().__init__()
        self.net = net


class Keyed(Adapter):
    def __init__(self, net: nn.Layer, key: str) -> None:
        super().__init__(net)
        self.key = key

    def forward(self, x: Tensor) -> Any:
        return self.net({self.key: x})


class Listed(Adapter):
    def forward(self, x: Tensor) -> Any:
        return self.net([x])


class Detector(Adapter):
    """Of ppdet: boxes after NMS in eval mode, and its real loss on fixed boxes in train mode."""

    def __init__(self, net: nn.Layer) -> None:
        super().__init__(net)
        self.truth = {
            "gt_bbox": paddle.to_tensor([[[9.0, 13, 71, 83], [51, 42, 119, 109]]] * 2),
            "gt_class": paddle.to_tensor([[[0], [2]]] * 2),
            "pad_gt_mask": paddle.ones([2, 2, 1]),
            "im_id": paddle.to_tensor([[0], [1]]),
            "epoch_id": 50,
        }

    def forward(self, image: Tensor, im_shape: Tensor, scale_factor: Tensor) -> Any:
        batch = {"image": image, "im_shape": im_shape, "scale_factor": scale_factor}
        if self.training:
            batch.update(self.truth)
            return self.net(batch)["loss"]
        found = self.net(batch)
        return found["bbox"], found["bbox_num"]


class Logits(Adapter):
    def forward(self, ids: Tensor) -> Tensor:
        return self.net(input_ids=ids, use_cache=False, return_dict=True).logits


class CachedDecode(Adapter):
    """The greedy loop that people write: the prompt, then a token at a time on the KV cache."""

    def forward(self, ids: Tensor) -> Tensor:
        cache, steps = None, []
        for _ in range(3):
            out = self.net(input_ids=ids, past_key_values=cache, use_cache=True, return_dict=True)
            cache = out.past_key_values
            steps.append(out.logits[:, -1])
            ids = steps[-1].argmax(-1, keepdim=True)
        return paddle.stack(steps, 1)


class Generate(Adapter):
    def forward(self, ids: Tensor) -> Any:
        return self.net.generate(
            ids, max_new_tokens=4, decode_strategy="greedy_search", use_cache=True
        )


class Laplace(Adapter):
    """A PINN residual, u_xx + u_yy. Each hessian is paddle.grad twice with create_graph=True."""

    def forward(self, x: Tensor, y: Tensor) -> Any:
        from ppsci import autodiff

        u = self.net({"x": x, "y": y})["u"]
        residual = autodiff.hessian(u, x) + autodiff.hessian(u, y)
        autodiff.clear()
        return u, residual


# ---- models


def find(path: str) -> Any:
    module, _, name = path.rpartition(".")
    state = paddle.get_rng_state()  # A first import may draw numbers, and so change the weights.
    found = getattr(importlib.import_module(module), name)
    paddle.set_rng_state(state)
    return found


def make(path: str, *args: Any, **kwargs: Any) -> Callable[[], Any]:
    return lambda: find(path)(*args, **kwargs)


def import_package(package: str) -> None:
    """Import once for all of a package's models, with the shims that its age calls for."""
    os.environ.update(
        PADDLE_PDX_DISABLE_MODEL_SOURCE_CHECK="True",
        PADDLE_PDX_EAGER_INIT="False",
        HF_HUB_OFFLINE="1",
    )
    if package == "nlp":
        importlib.import_module("aistudio_sdk.hub").download = None  # removed in aistudio-sdk 0.3
    if package == "ts":
        collections.Iterable = collections.abc.Iterable  # removed in Python 3.10
    importlib.import_module(PACKAGES[package])


def picodet() -> nn.Layer:
    from ppdet import modeling as m
    from ppdet.modeling import assigners, heads, layers
    from ppdet.modeling.losses import DistributionFocalLoss, GIoULoss
    from ppdet.modeling.losses.varifocal_loss import VarifocalLoss

    head = heads.PicoHeadV2(
        conv_feat=heads.PicoFeat(
            32, 32, num_fpn_stride=3, num_convs=1, share_cls_reg=True, use_se=True
        ),
        num_classes=3,
        fpn_stride=[8, 16, 32],
        loss_class=VarifocalLoss(use_sigmoid=False, iou_weighted=True),
        loss_dfl=DistributionFocalLoss(loss_weight=0.5),
        loss_bbox=GIoULoss(loss_weight=2.5),
        static_assigner_epoch=100,
        static_assigner=assigners.ATSSAssigner(topk=9, num_classes=3),
        assigner=assigners.TaskAlignedAssigner(),
        reg_max=7,
        feat_in_chan=32,
        nms=layers.MultiClassNMS(score_threshold=0.001, nms_top_k=100, keep_top_k=8),
        cell_offset=0.5,
    )
    backbone = m.LCNet(scale=0.35, feature_maps=[3, 4, 5])
    return Detector(
        m.PicoDet(backbone, m.LCPAN([s.channels for s in backbone.out_shape], 32), head)
    )


def segmenter(kind: str, backbone: Callable[[], nn.Layer], **kwargs: Any) -> Callable[[], nn.Layer]:
    def build() -> nn.Layer:
        with paddle.utils.unique_name.guard("seg_"):  # Fixed names would clash in a second build.
            return find(f"paddleseg.models.{kind}")(num_classes=4, backbone=backbone(), **kwargs)

    return build


def paddlex(path: str, **config: Any) -> nn.Layer:
    kind = find(f"paddlex.inference.models.{path}")
    return kind(kind.config_class(**config))


def paddlex_core(path: str, **config: Any) -> nn.Layer:
    """Without the forward that converts from and to NumPy."""
    net = paddlex(path, **config)
    return nn.Sequential(net.model, net.head)


def text(
    package: str, config: str, kind: str, adapter: Any = None, **extra: Any
) -> Callable[[], nn.Layer]:
    def build() -> nn.Layer:
        sizes = {
            "vocab_size": VOCAB,
            "hidden_size": 32,
            "intermediate_size": 64,
            "max_position_embeddings": 64,
        }
        sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "initializer_range": 0.2}
        net = find(f"{package}.transformers.{kind}")(
            find(f"{package}.transformers.{config}")(**sizes | extra)
        )
        return adapter(net) if adapter else net

    return build


def forecaster(path: str, *args: Any) -> Callable[[], nn.Layer]:
    return lambda: Keyed(find(f"paddlets.models.forecasting.dl.{path}")(*args), "past_target")


PACKAGES = {
    "vision": "paddle.vision.models",
    "clas": "paddleclas.ppcls.arch.backbone",
    "seg": "paddleseg.models",
    "det": "ppdet.modeling",
    "x": "paddlex.inference.models",
    "nlp": "paddlenlp.transformers",
    "formers": "paddleformers.transformers.llama.modeling",
    "sci": "ppsci",
    "ts": "paddlets.models.forecasting",
}
CLAS = PACKAGES["clas"]
SERIES = floats((4, 24, 3), (1, 24, 3))
nlp = partial(text, "paddlenlp")
# The default, fused RMS norm has no CPU kernel.
formers = partial(text, "paddleformers", num_key_value_heads=2, head_dim=8, fuse_rms_norm=False)
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}

MODELS = [
    Model("vision.resnet18", make("paddle.vision.models.resnet18", num_classes=10), images()),
    Model(
        "vision.mobilenet_v3",
        make("paddle.vision.models.mobilenet_v3_small", scale=0.5, num_classes=10),
        images(),
    ),
    Model("clas.pplcnet", make(f"{CLAS}.PPLCNet_x0_25", class_num=10), images()),
    Model(
        "clas.vit",
        make(
            f"{CLAS}.model_zoo.vision_transformer.VisionTransformer",
            32,
            8,
            3,
            10,
            48,
            depth=2,
            num_heads=4,
        ),
        images((32, 32), (32, 32)),
    ),
    Model(
        "clas.swin",
        make(
            f"{CLAS}.legendary_models.swin_transformer.SwinTransformer",
            **{
                "img_size": 64,
                "class_num": 10,
                "embed_dim": 16,
                "window_size": 4,
                "drop_path_rate": 0.0,
            },
            **{"depths": [2, 2], "num_heads": [2, 4]},
        ),
        images((64, 64), (64, 64)),
    ),
    Model("seg.fast_scnn", make("paddleseg.models.FastSCNN", 4), images()),
    Model(
        "seg.segformer",
        segmenter(
            "SegFormer",
            make(
                "paddleseg.models.backbones.mix_transformer.MixVisionTransformer",
                **{"embed_dims": [8, 16, 32, 64], "depths": [1] * 4},
            ),
            embedding_dim=32,
        ),
        images(),
    ),
    Model("det.picodet", picodet, scenes),
    Model(
        "x.ocrv6_rec",
        partial(paddlex_core, "text_recognition.modeling.PPOCRV6SmallRec", head_out_channels=50),
        images((48, 64), (48, 160)),
    ),
    Model(
        "x.slanet",
        lambda: Listed(
            paddlex("table_structure_recognition.modeling.slanet.SLANet", max_text_length=4)
        ),
        images(),
    ),
    Model("nlp.bert", nlp("BertConfig", "BertModel", **NO_DROPOUT), padded_tokens),
    Model("nlp.gpt", nlp("GPTConfig", "GPTForCausalLM", Logits, **NO_DROPOUT), tokens),
    Model(
        "nlp.gpt_generate",
        nlp("GPTConfig", "GPTForCausalLM", Generate, **NO_DROPOUT),
        tokens,
        trains=False,
    ),
    Model("formers.llama", formers("LlamaConfig", "LlamaForCausalLM", Logits), tokens),
    Model(
        "formers.llama_kv",
        formers("LlamaConfig", "LlamaForCausalLM", CachedDecode),
        tokens,
        trains=False,
    ),
    Model(
        "formers.generate",
        formers("LlamaConfig", "LlamaForCausalLM", Generate),
        tokens,
        trains=False,
    ),
    Model("formers.ernie4_5", formers("Ernie4_5Config", "Ernie4_5ForCausalLM", Logits), tokens),
    Model(
        "sci.pinn",
        lambda: Laplace(find("ppsci.arch.MLP")(("x", "y"), ("u",), 3, 20)),
        points,
        differentiates=True,
    ),
    Model(
        "ts.nbeats",
        forecaster("nbeats._NBEATSModule", 24, 6, 3, 0, 0, False, 2, [1, 1], 2, [32, 32], 8, 2),
        SERIES,
    ),
    Model(
        "ts.lstnet",
        forecaster("lstnet._LSTNetModule", 24, 1, 3, 2, 8, 3, "LSTM", 16, "GRU", 8, 0.0),
        SERIES,
    ),
]
