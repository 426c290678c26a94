"""More models of the same packages, chosen to differ in the ops and the Python that they use."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import paddle
from models import (
    CLAS,
    NO_DROPOUT,
    SERIES,
    Adapter,
    Detector,
    Generate,
    Keyed,
    Laplace,
    Logits,
    Model,
    find,
    forecaster,
    formers,
    images,
    make,
    nlp,
    padded_tokens,
    paddlex,
    paddlex_core,
    points,
    scenes,
    segmenter,
    tokens,
)
from paddle import Tensor, nn

# ---- adapters


class Translator(Adapter):
    def forward(self, ids: Tensor) -> Tensor:
        return self.net(ids, decoder_input_ids=ids[:, :5], use_cache=False, return_dict=True).logits


class BeamSearch(Adapter):
    def forward(self, ids: Tensor) -> Any:
        return self.net.generate(ids, max_new_tokens=3, decode_strategy="beam_search", num_beams=2)


class Operator(Adapter):
    def forward(self, u: Tensor, y: Tensor) -> Any:
        return self.net({"u": u, "y": y})


class RealTimeDetector(Adapter):
    def forward(self, image: Tensor, im_shape: Tensor, scale_factor: Tensor) -> Any:
        return self.net([im_shape, image, scale_factor])


def single_scenes(variant: int, rng: np.random.Generator) -> list[np.ndarray]:
    return [array[:1] for array in scenes(variant, rng)]


def sensors(variant: int, rng: np.random.Generator) -> list[np.ndarray]:
    return [rng.random(((6, 3)[variant], width), dtype="float32") for width in (10, 1)]


# ---- detectors


def det(path: str, *args: Any, **kwargs: Any) -> Any:
    return find(f"ppdet.modeling.{path}")(*args, **kwargs)


def small_backbone() -> tuple[nn.Layer, list[int]]:
    backbone = det("CSPResNet", [1, 1, 1, 1], width_mult=0.125)
    return backbone, [shape.channels for shape in backbone.out_shape]


def suppression() -> Any:
    return det("layers.MultiClassNMS", score_threshold=0.001, nms_top_k=100, keep_top_k=8)


def yolo(nms: Callable[[], Any]) -> nn.Layer:
    backbone, channels = small_backbone()
    neck = det("PPYOLOTinyFPN", channels, [32, 24, 16], spp=True)
    head = det("YOLOv3Head", [32, 24, 16], num_classes=3, iou_aware=True)
    boxes = det("BBoxPostProcess", 3, det("layers.YOLOBox", 3, scale_x_y=1.05), nms())
    return Detector(det("YOLOv3", backbone, neck, head, boxes))


def ppyoloe() -> nn.Layer:
    backbone, channels = small_backbone()
    neck = det("CustomCSPPAN", channels, [32, 24, 16], act="swish", block_num=1, spp=True)
    head = det(
        "PPYOLOEHead",
        [32, 24, 16],
        num_classes=3,
        static_assigner=det("assigners.ATSSAssigner", num_classes=3),
        assigner=det("assigners.TaskAlignedAssigner"),
        nms=suppression(),
    )
    return Detector(det("PPYOLOE", backbone, neck, head, None))


def fcos() -> nn.Layer:
    backbone, channels = small_backbone()
    neck = det("FPN", channels, 32, [1 / 8, 1 / 16, 1 / 32], extra_stage=0)
    features = det("FCOSFeat", 32, 256, 1, "gn", use_dcn=True)
    head = det("FCOSHead", 3, features, [8, 16, 32], nms=suppression())
    return Detector(det("FCOS", backbone, neck, head))


def concat_or_stack(parts: list[Tensor], axis: int = 0) -> Tensor:
    return paddle.concat(parts, axis) if parts[0].ndim else paddle.stack(parts)


def faster_rcnn() -> nn.Layer:
    # It joins counts that had one axis in Paddle 2.4, and have none today.
    for name in ("RPNHead", "BBoxPostProcess"):
        source = sys.modules[find(f"ppdet.modeling.{name}").__module__]
        source.paddle = types.SimpleNamespace(**vars(paddle) | {"concat": concat_or_stack})
    backbone, channels = small_backbone()
    neck = det("FPN", channels, 16, [1 / 8, 1 / 16, 1 / 32], extra_stage=1)
    anchors = {"anchor_sizes": [[16], [32], [64], [128]], "strides": [8, 16, 32, 64]}
    proposals = {"pre_nms_top_n": 40, "post_nms_top_n": 20}
    proposer = det("RPNHead", anchors, test_proposal=proposals, in_channel=16)
    pooling = {"resolution": 3, "spatial_scale": [1 / 8, 1 / 16, 1 / 32], "aligned": True}
    pooling |= {"end_level": 2, "canonical_size": 128}
    head = det("BBoxHead", det("TwoFCHead", 16, 32, 3), 32, pooling, num_classes=3)
    boxes = det("BBoxPostProcess", 3, det("layers.RCNNBox", num_classes=3), suppression(), True)
    return Detector(det("FasterRCNN", backbone, proposer, head, boxes, neck))


def detr() -> nn.Layer:
    backbone, channels = small_backbone()
    sizes = {"hidden_dim": 32, "nhead": 4}
    layers = {"num_encoder_layers": 1, "num_decoder_layers": 1, "dim_feedforward": 64}
    transformer = det("DETRTransformer", 8, backbone_num_channels=channels[-1], **sizes, **layers)
    head = det("DETRHead", 3, **sizes)
    return Detector(det("DETR", backbone, transformer, head, det("DETRBBoxPostProcess", 4, 8)))


def rt_detr() -> nn.Layer:
    backbone = find("paddlex.inference.models.object_detection.modeling._config_rt_detr."
                    "DEFAULT_BACKBONE_CONFIG") | {
        "stem_channels": [3, 8, 8],
        "stage_in_channels": [8, 16, 16, 32],
        "stage_mid_channels": [8] * 4,
        "stage_out_channels": [16, 16, 32, 32],
        "stage_num_blocks": [1] * 4,
        "stage_numb_of_layers": [1] * 4,
    }  # fmt: skip
    net = paddlex(
        "object_detection.modeling.rt_detr.RTDETR",
        backbone_config=backbone,
        **dict.fromkeys(("encoder_hidden_dim", "encoder_ffn_dim", "decoder_ffn_dim"), 32),
        **{"d_model": 32, "encoder_in_channels": [16, 32, 32], "decoder_in_channels": [32] * 3},
        **{"num_queries": 8, "decoder_layers": 1, "num_labels": 3},
    )
    return RealTimeDetector(net)


# ---- the rest


def classifier(path: str, **kwargs: Any) -> Callable[[], nn.Layer]:
    return make(f"{CLAS}.model_zoo.{path}", class_num=10, **kwargs)


def science(kind: str, *args: Any, **kwargs: Any) -> Callable[[], nn.Layer]:
    return lambda: Keyed(find(f"ppsci.arch.{kind}")(("x",), ("y",), *args, **kwargs), "x")


small_segmenter = partial(segmenter, backbone=make("paddleseg.models.backbones.MobileNetV2_x0_25"))
FIXED = images((32, 32), (32, 32))
T5 = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 4, "dropout_rate": 0.0}
BART = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "dropout": 0.0, "init_std": 0.2}
BART |= {"encoder_attention_heads": 4, "decoder_attention_heads": 4}
BART |= {"encoder_ffn_dim": 64, "decoder_ffn_dim": 64}
BART |= {"attention_dropout": 0.0, "activation_dropout": 0.0}

MODELS = [
    Model(
        "vision.shufflenet",
        make("paddle.vision.models.shufflenet_v2_x0_25", num_classes=10),
        images(),
    ),
    Model(
        "clas.convnext", classifier("convnext.ConvNeXt", depths=[1] * 4, dims=[16] * 4), images()
    ),
    Model(
        "clas.cswin",
        classifier(
            "cswin_transformer.CSwinTransformer",
            **{"image_size": 64, "embed_dim": 8, "depths": [1] * 4, "splits": [1, 2, 2, 2]},
            num_heads=[2] * 4,
        ),
        images((64, 64), (64, 64)),
    ),
    Model(
        "clas.pvt",
        classifier("pvt_v2.PyramidVisionTransformerV2", embed_dims=[16] * 4, depths=[1] * 4),
        images(),
    ),
    Model("seg.bisenet", make("paddleseg.models.BiSeNetV2", 4, lambd=0.125), images()),
    Model("seg.enet", make("paddleseg.models.ENet", 4), images((32, 32), (48, 64))),
    Model(
        "seg.pp_liteseg",
        small_segmenter(
            "PPLiteSeg",
            **{"backbone_indices": [1, 2, 3], "cm_out_ch": 16, "arm_out_chs": [16] * 3},
            seg_head_inter_chs=[16] * 3,
        ),
        images(),
    ),
    Model(
        "seg.ocrnet",
        small_segmenter("OCRNet", backbone_indices=[2, 2], ocr_mid_channels=16, ocr_key_channels=8),
        images(),
    ),
    Model("seg.ccnet", small_segmenter("CCNet", enable_auxiliary_loss=False), images()),
    Model("det.yolo", partial(yolo, suppression), scenes, trains=False),
    Model(
        "det.yolo_matrix_nms",
        partial(yolo, partial(det, "layers.MatrixNMS", 0.01, 0.01, 100, 8, background_label=-1)),
        scenes,
        trains=False,
    ),
    Model("det.ppyoloe", ppyoloe, scenes),
    Model("det.fcos", fcos, scenes, trains=False),
    Model("det.faster_rcnn", faster_rcnn, single_scenes, trains=False),
    Model("det.detr", detr, scenes, trains=False),
    Model("x.rt_detr", rt_detr, scenes, trains=False),
    Model(
        "x.ocrv6_det",
        partial(paddlex_core, "text_detection.modeling.pp_ocrv6_small_det.PPOCRV6SmallDet"),
        images(),
    ),
    Model("nlp.ernie", nlp("ErnieConfig", "ErnieModel", **NO_DROPOUT), padded_tokens),
    Model("nlp.roformer", nlp("RoFormerConfig", "RoFormerModel", **NO_DROPOUT), padded_tokens),
    Model(
        "nlp.deberta",
        nlp(
            "DebertaV2Config",
            "DebertaV2Model",
            **{"relative_attention": True, "position_buckets": 8, "pos_att_type": ["p2c", "c2p"]},
            **{"embedding_size": 32, **NO_DROPOUT},
        ),
        padded_tokens,
    ),
    Model("nlp.convbert", nlp("ConvBertConfig", "ConvBertModel", **NO_DROPOUT), padded_tokens),
    Model("nlp.fnet", nlp("FNetConfig", "FNetModel", hidden_dropout_prob=0.0), tokens),
    Model(
        "nlp.xlnet",
        lambda: find("paddlenlp.transformers.XLNetModel")(
            find("paddlenlp.transformers.XLNetConfig")(
                200, d_model=32, d_inner=64, n_layer=1, n_head=4, d_head=8
            )
        ),
        tokens,
    ),
    Model("nlp.t5", nlp("T5Config", "T5ForConditionalGeneration", Translator, **T5), tokens),
    Model(
        "nlp.bart", nlp("BartConfig", "BartForConditionalGeneration", Translator, **BART), tokens
    ),
    Model(
        "nlp.bart_generate",
        nlp("BartConfig", "BartForConditionalGeneration", Generate, **BART),
        tokens,
        trains=False,
    ),
    Model("nlp.bloom", nlp("BloomConfig", "BloomForCausalLM", Logits, n_layer=1, n_head=4), tokens),
    Model(
        "nlp.qwen",
        nlp(
            "QWenConfig",
            "QWenForCausalLM",
            Logits,
            kv_channels=8,
            use_dynamic_ntk=False,
            seq_length=64,
        ),
        tokens,
    ),
    Model(
        "nlp.beam_search",
        nlp("GPTConfig", "GPTForCausalLM", BeamSearch, **NO_DROPOUT),
        tokens,
        trains=False,
    ),
    Model(
        "formers.gemma3",
        formers("Gemma3TextConfig", "Gemma3ForCausalLM", Logits, sliding_window=4),
        tokens,
    ),
    Model("formers.phi3", formers("Phi3Config", "Phi3ForCausalLM", Logits, pad_token_id=0), tokens),
    Model(
        "sci.deeponet",
        lambda: Operator(find("ppsci.arch.DeepONet")("u", "y", "G", 10, 16, 2, 2, 16, 16)),
        sensors,
    ),
    Model(
        "sci.piratenet",
        lambda: Laplace(
            find("ppsci.arch.PirateNet")(
                *(("x", "y"), ("u",), 1, 16),
                fourier={"dim": 16, "scale": 1.0},
                random_weight={"mean": 0.5, "std": 0.1},
            )
        ),
        points,
        differentiates=True,
    ),
    Model(
        "sci.fno",
        science("TFNO2dNet", 4, 4, 8, lifting_channels=16, projection_channels=16, n_layers=2),
        images((16, 16), (24, 20)),
    ),
    Model(
        "sci.afno",
        science("AFNONet", (32, 32), (4, 4), 3, 3, 16, 1, num_blocks=2),
        FIXED,
    ),
    Model(
        "sci.unet",
        lambda: Keyed(find("ppsci.arch.UNetEx")("x", "y", 3, 2, 3, (4, 8), 2, False), "x"),
        images((16, 16), (24, 20)),
    ),
    Model("ts.tcn", forecaster("tcn._TCNModule", 24, 6, 3, [8, 8], 3, 0.0), SERIES),
    Model(
        "ts.nhits",
        forecaster(
            "nhits._NHiTSModule",
            24,
            6,
            3,
            0,
            0,
            2,
            1,
            2,
            [32, 32],
            None,
            None,
            False,
            0,
            "ReLU",
            True,
        ),
        SERIES,
    ),
    Model(
        "ts.informer",
        forecaster("informer._InformerModule", 24, 6, 4, 3, 16, 2, 32, 2, 1, "relu", 0.0),
        SERIES,
        is_random=True,
    ),
    Model("ts.scinet", forecaster("scinet._StackedSCINetModule", 24, 6, 3, 1, 2), SERIES),
    Model(
        "ts.transformer",
        forecaster("transformer._TransformerModule", 24, 6, 3, 3, 16, 2, 1, 1, 32, "relu", 0.0),
        SERIES,
    ),
]
