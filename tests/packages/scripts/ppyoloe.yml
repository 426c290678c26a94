architecture: YOLOv3
YOLOv3: {backbone: CSPResNet, neck: CustomCSPPAN, yolo_head: PPYOLOEHead, post_process: ~}
depth_mult: 0.2
width_mult: 0.125
CSPResNet: {layers: [3, 3, 3, 3], channels: [64, 128, 256, 512, 1024], return_idx: [1, 2, 3], use_large_stem: True, use_alpha: True}
CustomCSPPAN: {out_channels: [768, 384, 192], stage_num: 1, block_num: 3, act: swish, spp: true}
PPYOLOEHead:
  fpn_strides: [32, 16, 8]
  static_assigner_epoch: -1
  use_varifocal_loss: True
  static_assigner: {name: ATSSAssigner, topk: 9}
  assigner: {name: TaskAlignedAssigner, topk: 13, alpha: 1.0, beta: 6.0}
  nms: {name: MultiClassNMS, nms_top_k: 100, keep_top_k: 5, score_threshold: 0.001, nms_threshold: 0.7}
