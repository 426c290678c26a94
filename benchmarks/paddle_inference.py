"""Paddle's own way to deploy a Layer, which several benchmarks compare with."""

import paddle


def predictor_of(net, args, folder, threads=1):
    """A function that runs what paddle.jit saves of the Layer, in Paddle Inference with oneDNN."""
    specs = [paddle.static.InputSpec.from_tensor(a, f"x{i}") for i, a in enumerate(args)]
    paddle.jit.save(paddle.jit.to_static(net, specs, full_graph=True), f"{folder}/m")
    config = paddle.inference.Config(f"{folder}/m.json", f"{folder}/m.pdiparams")
    config.enable_mkldnn()
    config.set_cpu_math_library_num_threads(threads)
    predictor = paddle.inference.create_predictor(config)
    return lambda *xs: predictor.run(list(xs))
