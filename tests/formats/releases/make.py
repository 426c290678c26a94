"""Writes a model of the ops whose meaning has changed, with what this release gives for them.

Run it with Paddle 1.8.5, 2.6.2, 3.0.0, 3.1.1 and 3.2.2.
"""

import json
import os

import numpy as np
import paddle

RELEASE = paddle.__version__
FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), RELEASE)
RANDOM = np.random.RandomState(0)
FEED = {
    "t": (RANDOM.permutation(24).reshape(4, 6) / 2 - 6).astype("float32"),  # Ties, and -1 and 1.
    "i": RANDOM.randint(-9, 10, (4, 6)).astype("int64"),
    "image": RANDOM.normal(size=(2, 1, 5, 10)).astype("float32"),
}

if RELEASE < "2":
    from paddle import fluid as static
    from paddle.fluid import layers
    from paddle.fluid.proto import framework_pb2
else:
    from paddle import static
    from paddle.base.proto import framework_pb2
    from paddle.nn import functional as F

    paddle.enable_static()


def op(kind, result="float32", **arguments):
    block = static.default_main_program().global_block()
    inputs = {name: x for name, x in arguments.items() if hasattr(x, "block")}
    attrs = {name: x for name, x in arguments.items() if name not in inputs}
    out = block.create_var(dtype=result)
    block.append_op(type=kind, inputs=inputs, outputs={"Out": out}, attrs=attrs)
    return out


def of_pdmodel(t, i, image):
    square, column, divisor = t[:, :4], t[:, 0], i * 0 - 4
    fill = {"dtype": 3, "value": 2.0**40, "str_value": str(2**40 + 1)}
    return {
        "divide": op("elementwise_div", "int64", X=i, Y=divisor),
        "floor_divide": op("elementwise_floordiv", "int64", X=i, Y=divisor),
        "remainder": op("elementwise_mod", "int64", X=i, Y=divisor),
        "reduce_all": op("reduce_max", X=t, dim=[0], reduce_all=True),
        "axis_of_x": op("elementwise_sub", X=column, Y=square, axis=0),
        "axis_of_pow": op("elementwise_pow", X=square * square + 1, Y=column * 0.1, axis=0),
        "constant": op("fill_constant", "int64", shape=[2], **fill) + i[0, :2],
        "long_constant": op("fill_constant", "int64", shape=[6, 6], **fill) + i[0],
        "batch_constant": op(
            "fill_constant_batch_size_like", "int64", Input=t, shape=[1, 2], **fill
        ),
        "one_hot": op("one_hot_v2", "int64", X=i * i, depth=82, dtype=3),
        "relu6": op("relu6", X=t, threshold=3.0),
        "swish": op("swish", X=t, beta=2.0),
        "hard_swish": op("hard_swish", X=t, threshold=5.0, scale=4.0, offset=2.0),
    }


def of_paddle_1(t, i, image):
    return {
        "mean": layers.unsqueeze(layers.mean(t), [0]),
        "dot": op("dot", X=t, Y=t),
        "sum": layers.reduce_sum(layers.cast(i, "int32"), 0),
        "roll": op("roll", X=t, dims=[1], shifts=[1]),
        "reversed": layers.strided_slice(t, [1], [5], [-1], [-1]),
        "affine_grid": layers.affine_grid(layers.reshape(t[:2], [2, 2, 3]), [2, 1, 3, 4]),
        "round": layers.round(t),
    }


def of_later_releases(t, i, image):
    grid = t.reshape([2, 2, 3, 2]) / 4
    return {
        "round": paddle.round(t),
        "hardshrink": F.hardshrink(t, 1.0),
        "reversed": t[::-1, 4::-2],
        "reversed_row": t[1, ::-1],
        "far_end": t[:, 3:-10:-1],
        "reversed_write": static.setitem(t * 1, np.s_[:, 3::-1], 7.0),
        "nearest": F.grid_sample(image, grid, "nearest"),
        "reflected": F.grid_sample(image, grid, "nearest", "reflection", False),
        "scaled": F.interpolate(image, scale_factor=0.7, mode="bilinear"),
    }


def drop_tracebacks(path):
    """They hold the writer's paths."""
    with open(path, "rb") as file:
        data = file.read()
    if path.endswith(".json"):
        document = json.loads(data)
        for each in document["program"]["regions"][0]["blocks"][0]["ops"]:
            for key in ("A", "OA"):
                each[key] = [x for x in each.get(key, []) if x["N"] != "op_callstack"]
        data = json.dumps(document, separators=(",", ":")).encode()
    else:
        program = framework_pb2.ProgramDesc.FromString(data)
        for each in program.blocks[0].ops:
            for attribute in [x for x in each.attrs if x.name == "op_callstack"]:
                each.attrs.remove(attribute)
        data = program.SerializeToString()
    with open(path, "wb") as file:
        file.write(data)


inputs = [static.data(name, list(x.shape), str(x.dtype)) for name, x in FEED.items()]
results = (of_paddle_1 if RELEASE < "2" else of_later_releases)(*inputs)
results.update(of_pdmodel(*inputs) if RELEASE < "3" else {})
executor, outputs = static.Executor(), list(results.values())
if RELEASE < "2":
    static.io.save_inference_model(FOLDER, ["t", "i"], outputs, executor, None, "model.pdmodel")
    program, names, outputs = static.io.load_inference_model(FOLDER, executor, "model.pdmodel")
else:
    inputs = inputs if RELEASE < "3" else inputs[::2]
    static.save_inference_model(FOLDER + "/model", inputs, outputs, executor)
    program, names, outputs = static.load_inference_model(FOLDER + "/model", executor)
feed = {name: FEED[name] for name in names}
drop_tracebacks(FOLDER + ("/model.pdmodel" if RELEASE < "3" else "/model.json"))
np.savez_compressed(FOLDER + "/inputs.npz", **feed)
arrays = executor.run(program, feed, outputs)
np.savez_compressed(FOLDER + "/expected.npz", **{x: arrays[i] for i, x in enumerate(results)})
