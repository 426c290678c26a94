# Under this file's name, PaddleDetection gives to_static a spec that the data contradict.
architecture: YOLOv3
YOLOv3: {backbone: MobileNet, neck: PPYOLOTinyFPN, yolo_head: YOLOv3Head, post_process: BBoxPostProcess}
MobileNet: {scale: 0.25, feature_maps: [4, 6, 13], with_extra_blocks: false, extra_block_filters: []}
PPYOLOTinyFPN: {detection_block_channels: [8, 8, 8]}
YOLOv3Head:
  anchors: [[10, 13], [16, 30], [33, 23], [30, 61], [62, 45], [59, 119], [116, 90], [156, 198], [373, 326]]
  anchor_masks: [[6, 7, 8], [3, 4, 5], [0, 1, 2]]
  loss: YOLOv3Loss
YOLOv3Loss: {ignore_thresh: 0.7, downsample: [32, 16, 8], label_smooth: false}
BBoxPostProcess:
  decode: {name: YOLOBox, conf_thresh: 0.005, downsample_ratio: 32, clip_bbox: true}
  nms: {name: MatrixNMS, keep_top_k: 5, score_threshold: 0.01, post_threshold: 0.01, nms_top_k: 50, background_label: -1}
TrainReader:
  sample_transforms: [Decode: {}]
  batch_transforms:
  - NormalizeBox: {}
  - PadBox: {num_max_boxes: 4}
  - BboxXYXY2XYWH: {}
  - NormalizeImage: {mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225], is_scale: True}
  - Permute: {}
  - Gt2YoloTarget: {anchor_masks: [[6, 7, 8], [3, 4, 5], [0, 1, 2]], anchors: [[10, 13], [16, 30], [33, 23], [30, 61], [62, 45], [59, 119], [116, 90], [156, 198], [373, 326]], downsample_ratios: [32, 16, 8]}
  batch_size: 2
