"""Small programs that must survive a save, each with its spec and with calls at other sizes."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import paddle
import paddle.nn.functional as F
from paddle import nn
from paddle.static import InputSpec


def data(*shape, seed=0, dtype="float32"):
    return np.asarray(np.random.default_rng(seed).standard_normal(shape), dtype)


@dataclass(frozen=True)
class Case:
    name: str
    make: Callable
    calls: list
    has_onnx_form: bool = True

    @property
    def spec(self):
        """A size is free where the calls differ."""
        return [
            InputSpec(
                [
                    n[0] if len(set(n)) == 1 else None
                    for n in zip(*map(np.shape, column), strict=True)
                ],
                column[0].dtype,
            )
            for column in zip(*self.calls, strict=True)
        ]

    def __repr__(self):
        return self.name


CASES = []
ROWS = [(data(2, 3),), (data(5, 3, seed=1),), (-abs(data(1, 3)),)]
COUNTED = [(x, np.array(n)) for (x,), n in zip(ROWS, (3, 1, 4), strict=True)]
IMAGES = [(data(1, 4, 9, 8),), (data(2, 4, 12, 15),)]
SEQUENCES = [(data(1, 5, 3),), (data(3, 2, 3),)]


def case(calls=ROWS, **options):
    def register(function):
        CASES.append(Case(function.__name__, lambda: function, calls, **options))
        return function

    return register


class Parallel(nn.LayerList):
    def forward(self, x):
        return [layer(x) for layer in self]


def layers(name, calls, make, **options):
    def in_eval():
        model = Parallel(make())
        model.eval()
        return model

    CASES.append(Case(name, in_eval, calls, **options))


@case()
def branches(x):
    if x.sum() > 0:
        return x * 2, x[:1]
    if x.shape[0] > 1:
        return x - 1, x
    return x, paddle.concat([x, x])


@case(COUNTED)
def loop_that_swaps(x, n):
    a, b = x, x * 2
    for _ in range(n):
        a, b = b, a + 1
    return a, b, x


@case([*COUNTED, (data(2, 3), np.array(0))])
def nested_loops_with_a_break(x, n):
    for i in range(n):
        while x.abs().sum() < 20:
            x = x * 2
        if i == 2:
            break
        x = x / 3 if x.max() > 0 else x + i
    return x


@case(COUNTED)
def tensor_that_grows(x, n):
    for _ in range(n):
        x = paddle.concat([x, x[-1:] * 2])
    return x


@case(COUNTED)
def list_that_grows_on_some_trips(x, n):
    rows = [x]
    for i in range(n):
        if i != 1:
            rows.append(rows[-1] + i)
    return paddle.stack(rows), paddle.concat(rows, 1), rows[len(rows) // 2]


@case(COUNTED)
def list_that_is_copied(x, n):
    rows = []
    for i in range(n):
        rows.append(x * i)
    more = [*rows, x]
    return paddle.stack(more), paddle.stack(rows)


@case()
def loop_over_rows(x):
    level = paddle.zeros([3])
    for row in paddle.unbind(x):
        level = level / 2 + row
    return level


@case([(data(2, 3), data(2, 3, seed=1)), (data(3, 3), data(1, 3)), (data(1, 3), data(4, 3))])
def free_sizes_that_broadcast(x, y):
    return (x * y).tanh()


@case([(data(2, 3), data(2, 3, seed=1)), (data(3, 3), data(4, 3))])
def free_sizes_that_are_compared(x, y):
    return x.sum() + (1 if x.shape[0] == y.shape[0] else 2), paddle.to_tensor(x.shape == y.shape)


@case()
def masks(x):
    y = x.clone()
    y[y > 0] = y[y > 0] * 2
    y[y < -1] = 7
    return y, x[x > 0], x[x[:, 0] > 0], x[:, x[0] > 0], paddle.nonzero(x > 0)


@case()
def subscripts(x):
    y = x * 1
    y[0] = 5
    y[::2, 1:] += 1
    y[:, ::-1] = y * 2
    return y, x[-1], x[None, ..., 1], x[::-1], x[1:], x[: x.shape[0] // 2], x[[0, -1]]


@case()
def sizes_as_numbers(x):
    n = x.shape[0]
    return x.sum() / n, paddle.arange(n * 2 + 1), paddle.ones([n // 2 + 1, n]), x.reshape([3, n])


@case()
def outputs_that_are_alike(x):
    y = x + 2
    return y, y, 2 + x, x, x, paddle.ones([2]), paddle.ones([2])


@case()
def ops_in_place(x):
    y = x * 1
    y.add_(x).tanh_().scale_(2)
    y.flatten()[0] = 9
    return y


@case([(data(n, dtype="float64"), np.arange(n)) for n in (2, 3)])
def wide_numbers(x, i):
    exact = (x * 0.1 == x * paddle.full([], 0.1, "float64")) & (x.clip(0.1, 0.1) == 0.1)
    return exact, i + (2**24 + 1), i + paddle.to_tensor(2**53 + 1), i * 0.5, (i - 1) // 2, -i % 3


@case()
def constants(x):
    table = paddle.to_tensor(np.arange(3000, dtype="float32").reshape(3, 1000))
    return x @ table, x + paddle.to_tensor([1.5, float("-inf"), 0]), (x > 0).astype("uint8") + 1


@case()
def special_numbers(x):
    i = (x * 3).astype("int64").clip(min=0)
    return paddle.full_like(x, float("nan")), x + float("inf"), i.sqrt(), i / 2, i**2, i > 0.5


@case()
def sizes_as_tensors(x):
    shape = paddle.shape(x)
    return shape, paddle.zeros(shape), x.tile([shape[0], 1]), x[: int(x.abs().max())]


@case()
def no_rows(x):
    none = x[x[:, 0] > 100]
    return none.reshape([-1, 1, 3]), none.sum(0), paddle.concat([none, x]), none[::-1], none[:, 1]


@case()
def order(x):
    return *paddle.topk(x, 2), x.argsort(0), x.sort(descending=True), x.cumsum(0), x.argmax(1)


@case([(np.array([7, 2, 7, 9]),), (np.array([5, 5]),)])
def distinct(x):
    return paddle.unique(x, return_inverse=True, return_counts=True)


@case(has_onnx_form=False)
def linear_algebra(x):
    square = x.T @ x + paddle.eye(3)
    return paddle.linalg.inv(square), paddle.linalg.cholesky(square), paddle.fft.rfft(x).abs()


@case(IMAGES)
def pooling(x):
    return (
        F.max_pool2d(x, 3, 2, 1),
        F.max_pool2d(x, 2, 2, ceil_mode=True),
        F.avg_pool2d(x, 3, 2, 1, exclusive=False),
        F.avg_pool2d(x, 3, 2, "SAME"),
        F.adaptive_avg_pool2d(x, 1),
        F.adaptive_avg_pool2d(x, [3, 2]),
        F.adaptive_max_pool2d(x, 1),
    )


@case([(data(1, 2, 16, 9),), (data(2, 2, 33, 24),)])
def windows_larger_than_the_example(x):
    patches = F.conv2d(x, paddle.ones([3, 2, 8, 8]), stride=8)
    return patches.reshape([x.shape[0], 3, -1]), F.avg_pool2d(x, 8).flatten(2)


@case([(data(1, 2, 16, 9),), (data(2, 2, 33, 24),)], has_onnx_form=False)
def stride_of_an_op_without_a_rule(x):
    return F.unfold(x, 2, 8).reshape([x.shape[0], -1])


@case(IMAGES)
def resampling(x):
    return (
        F.interpolate(x, scale_factor=2),
        F.interpolate(x, size=[5, 7], mode="nearest"),
        F.interpolate(x, scale_factor=1.5, mode="bilinear"),
        F.interpolate(x[:, :, ::2], size=x.shape[2:], mode="bilinear", align_corners=True),
        F.interpolate(x, size=[5, 1], mode="bilinear", align_mode=1),
        F.interpolate(x, size=[5, 7], mode="bicubic"),
        F.grid_sample(x, x[:, :2].transpose([0, 2, 3, 1])),
        F.pad(x, [1, 2, 0, 1], "reflect"),
    )


@case([(data(n, m, 4), data(n, 3, m, seed=1)) for n, m in [(1, 30), (3, 12)]])
def detections(corners, scores):
    boxes = paddle.concat([corners[..., :2], corners[..., :2] + 3 + corners[..., 2:].abs()], -1)
    suppress = paddle._C_ops.multiclass_nms3
    return (
        *suppress(boxes * 10, scores, None, 0.1, 8, 5, 0.4, False, 1.0, -1),
        *suppress(boxes, scores, None, 0.5, -1, -1, 0.3, True, 1.0, 0),
        *suppress(boxes, scores, None, 9.0, 8, 5, 0.3, True, 1.0, 0),
    )


MAPS = [(data(1, 16, 3, 4),), (data(2, 16, 5, 2, seed=1),)]


@case(MAPS)
def boxes_of_one_stage(x):
    ops, sizes = paddle.vision.ops, (x[:, :2, 0, 0].abs() * 20 + 30).astype("int32")
    boxes, scores = ops.yolo_box(x, sizes, [4, 6, 30, 20], 3, 0.3, 8, scale_x_y=1.1)
    priors, spreads = ops.prior_box(x, x.tile([1, 1, 4, 4]), [2.0], [4.0], [2.0], flip=True)
    moves = x.reshape([x.shape[0], -1, 4])
    suppress = functools.partial(ops.matrix_nms, boxes, scores.transpose([0, 2, 1]), 0.1, 0.15)
    return (
        *(boxes, scores, priors, spreads),
        *ops.yolo_box(x, sizes, [4, 6, 9, 8], 2, 0.3, 8, False, iou_aware=True),
        *ops.prior_box(x, x, [2.0, 3.0], [4.0, 5.0], [3.0], clip=True, steps=[2.0, 1.5]),
        ops.box_coder(
            priors.reshape([-1, 4]), [0.1, 0.1, 0.2, 0.2], moves, "decode_center_size", False
        ),
        *suppress(8, 5, background_label=-1, return_index=True),
        *suppress(-1, -1, use_gaussian=True, normalized=False, return_index=True),
    )


@case([(data(2, 10, 3, 4),), (data(2, 10, 5, 2, seed=1),)])
def boxes_of_two_stages(x):
    ops, corners = paddle.vision.ops, x.transpose([0, 2, 3, 1])[0, :, :, :8].reshape([-1, 4]).abs()
    anchors = paddle.concat([corners[:, :2] * 9, corners[:, :2] * 9 + corners[:, 2:] * 30], 1)
    sizes = paddle.to_tensor([[40.0, 50.0], [0.5, 0.5]])
    inputs = x[:, :2], x[:, 2:] / 4, sizes, anchors, paddle.ones_like(anchors)
    rois, chances, counts = ops.generate_proposals(*inputs, 15, 9, 0.4, 3.0, return_rois_num=True)
    levels, restore, level_counts = ops.distribute_fpn_proposals(rois, 2, 4, 3, 12, rois_num=counts)
    pooled = ops.roi_align(x, levels[0], level_counts[0], 2, 0.1, aligned=False)
    return (
        rois,
        chances,
        counts,
        pooled,
        rois + restore.astype(x.dtype),
        *levels,
        restore,
        *level_counts,
    )


@case(IMAGES)
def unpooling_and_deformation(x):
    pooled, places = F.max_pool2d(x, 2, return_mask=True)
    weight, small = paddle.arange(16.0).sin().reshape([4, 2, 1, 2]), F.avg_pool2d(x, [1, 2], [2, 1])
    offsets = paddle.concat([small, -small], 1)
    return (
        places,
        F.conv2d_transpose(pooled, weight.tile([1, 1, 2, 1]), stride=2, output_size=x.shape[2:]),
        F.max_unpool2d(pooled, places, 2, output_size=x.shape[2:]),
        paddle.vision.ops.deform_conv2d(x, offsets, weight, None, [2, 1], 0, 1, 2, 2, small),
    )


@case([(data(2, 3),), (data(5, 3, seed=1),)])
def arithmetic_on_shapes(x):
    """None of these may lose track of a size."""
    rows = paddle.shape(x)[0]
    steps = paddle.arange(rows, -rows, -1.0, "float32")
    twice = paddle.concat([x, x]) if x.numel() != 0 else x
    return twice.reshape([rows * 2, 3]) + steps[:, None], x.reshape([3, rows]).T + x


@case([(data(4, 3),), (data(30, 3, seed=1),)])
def best_few_of_many(x):
    found = x[x > 0]
    return found.topk(20)[0] if paddle.shape(found)[0] > 20 else found


@case(SEQUENCES)
def slice_chosen_by_a_size(x):
    spare = x.shape[1] - 3
    middle = (
        x[:, spare // 2 : spare // 2 + 3] if spare > 0 else F.pad(x, [0, -spare], data_format="NLC")
    )
    return middle @ paddle.ones([3, 3]) + paddle.eye(3)


@case([(data(1, 1, 64, 96),), (data(2, 1, 130, 40),)])
def sizes_after_many_strides(x):
    for _ in range(5):
        x = F.max_pool2d(x, 3, 2, 1)
    rising = x.asinh().cumsum(2)
    return rising / rising[:, :, -1:]


layers(
    "convolutions",
    IMAGES,
    lambda: [
        nn.Sequential(nn.Conv2D(4, 2, 3, 2, [0, 1, 2, 1]), nn.BatchNorm2D(2), nn.Hardswish()),
        nn.Conv2D(4, 4, 3, padding="SAME", groups=4),
        nn.Conv2D(4, 2, 2, dilation=2, groups=2),
        nn.Conv2DTranspose(4, 2, 3, 2, 1, output_padding=1),
        nn.Sequential(nn.GroupNorm(2, 4), nn.InstanceNorm2D(4), nn.PReLU(4), nn.Dropout2D()),
    ],
)
layers(
    "recurrent_layers",
    SEQUENCES,
    lambda: [nn.LSTM(3, 4, 2, "bidirect"), nn.GRU(3, 2), nn.SimpleRNN(3, 2)],
)
layers(
    "attention",
    SEQUENCES,
    lambda: [nn.Sequential(nn.Linear(3, 8), nn.TransformerEncoderLayer(8, 2, 16, 0.1, "gelu"))],
)
