architecture: SSD
SSD: {backbone: MobileNet, ssd_head: SSDHead, post_process: BBoxPostProcess}
MobileNet: {scale: 0.25, feature_maps: [4, 6, 11, 13]}
SSDHead:
  kernel_size: 1
  padding: 0
  anchor_generator: {steps: [0, 0, 0, 0], aspect_ratios: [[2.], [2., 3.], [2., 3.], [2., 3.]], min_ratio: 20, max_ratio: 90, base_size: 96, min_sizes: [20.0, 35.0, 50.0, 70.0], max_sizes: [[], 50.0, 70.0, 90.0], offset: 0.5, flip: true, min_max_aspect_ratios_order: false}
BBoxPostProcess:
  decode: {name: SSDBox}
  nms: {name: MultiClassNMS, keep_top_k: 5, score_threshold: 0.01, nms_threshold: 0.45, nms_top_k: 40, nms_eta: 1.0}
TestReader: {inputs_def: {image_shape: [3, 96, 96]}}
