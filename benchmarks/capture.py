"""What capture costs: guards, breaks, tracing, and code for sizes that vary.

python benchmarks/capture.py
"""

import functools
import time
import timeit

import paddle
from paddle.vision import models
from workloads import encoder

import oarlock
from oarlock.graph import Block, Graph
from oarlock.runtime.program import compile_graph


def best(function, number=1, repeat=15):
    function()
    return min(timeit.repeat(function, number=number, repeat=repeat)) / number


def guards():
    """A whole call, but for a graph that only checks its tensors."""
    net, x = models.resnet50(), paddle.randn([1, 3, 224, 224])
    net.eval()
    eager = best(lambda: net(x), repeat=3)
    oarlock.to_static(net, backend="paddle")(x)
    traced = net.forward._engine.compilations[0].trace
    body = Block(traced.graph.body.params)
    check = compile_graph(Graph("check", body, traced.graph.inputs)).run
    segment = traced.link(lambda *inputs: (check(*inputs),), None, is_native=True)
    assert segment(type(net).forward, (net, x), {}, None, None) == ()
    spent = best(lambda: segment(type(net).forward, (net, x), {}, None, None), 20)
    print(f"Guards of ResNet-50: {spent * 1e6:.0f} us, {spent / eager:.3%} of the eager call")


def breaks():
    def step(x, function):
        for _ in range(20):
            x = paddle.tanh(x)
            function()
        return x

    x, whole, broken = paddle.randn([4]), oarlock.to_static(step), oarlock.to_static(step)
    extra = best(lambda: broken(x, time.time), 50) - best(lambda: whole(x, int), 50)
    print(f"A break, with the graph after it: {extra / 20 * 1e6:.1f} us")


def tracing():
    def chain(x, count):
        for _ in range(count // 2):
            x = paddle.sin(x) + 0.01
        return x

    compiled, x = oarlock.to_static(chain, backend="paddle"), paddle.randn([4])
    for count in (500, 1000, 2000, 5000):
        seconds = min(oarlock.explain(compiled, x, count).seconds["capture"] for _ in range(3))
        print(f"Capture of {count} ops: {seconds:.2f} s, {seconds / count * 1e6:.0f} us an op")


def sizes():
    net = encoder()
    net.eval()
    general = oarlock.to_static(net.forward)
    for batch in range(1, 5):
        for length in range(8, 208, 8):
            general(paddle.zeros([batch, length, 256]))
    print(f"`encoder` at 100 sizes: {general.get_traced_count()} compilations")
    for shape in ([1, 128], [2, 50], [4, 24], [3, 200]):
        x, fixed = paddle.randn([*shape, 256]), oarlock.to_static(net.forward)
        runs = [functools.partial(function, x) for function in (general, fixed)]
        times = [[best(run, repeat=2) for run in runs] for _ in range(8)]  # In turns, for fairness.
        ratio = min(pair[0] for pair in times) / min(pair[1] for pair in times)
        print(f"  general code at {shape}: {ratio:.2f}x the time of code for that size")


if __name__ == "__main__":
    with paddle.no_grad():
        for measure in (guards, breaks, tracing, sizes):
            measure()
