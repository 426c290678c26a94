"""Records the kernel calls of an eager run, so that the ops layer is tested without capture."""

import sys
from contextlib import contextmanager

import paddle
from harness.comparing import assert_close

from oarlock.graph import Builder, DType, Graph, Input, Symbol, TensorType, check_graph
from oarlock.host import eager
from oarlock.host.kernels import kernel_of
from oarlock.ops.calls import call, called_name, leaves, map_nest
from oarlock.ops.inference.recording import record
from oarlock.ops.operands import Operand, Result, Scalar

MODULES = [name for name in sys.modules if name.startswith("paddle") and "libpaddle" not in name]
HOMES = [paddle.Tensor, *(sys.modules[name] for name in MODULES)]
KERNELS = [
    (home, name, function)
    for home in HOMES
    for name, function in vars(home).items()
    if home is not paddle._legacy_C_ops
    and kernel_of(function)
    and not name.endswith(("_grad", "_grad_"))
]


class VaryingInt(int):
    """An argument that the graph takes as a Scalar. Kernels get it only if it is passed as is."""


class VaryingFloat(float):
    pass


class Shadow:
    """Builds one graph from any number of functions. Sizes in `symbolic` become symbols."""

    def __init__(self, symbolic=()):
        self.graph, self.inputs, self.operands = Graph(), [], {}
        self.symbols = {size: Symbol(size, low=1).size for size in symbolic}

    def trace(self, function, *arguments):
        """Returns what eager returns. The tensors in it are added to the graph's results."""
        with Builder(self.graph):
            for argument in arguments:
                self.operand(argument, self.symbols)
            with self.intercepting():
                results = leaves(function(*arguments))
            self.graph.body.results += [self.operand(result).value for result in results]
        check_graph(self.graph)
        return results

    def operand(self, item, symbols=None):
        if id(item) in self.operands:
            return self.operands[id(item)][1]
        if isinstance(item, VaryingInt | VaryingFloat):
            number = item.real
            type = TensorType(DType.INT64 if isinstance(item, int) else DType.FLOAT64, ())
            operand = Scalar(self.graph.add_input(type, Input(is_number=True)), number)
            self.inputs.append(number)
        elif eager.is_plain(item):
            shape = tuple((symbols or {}).get(size, size) for size in item.shape)
            strides = None if item.is_contiguous() else tuple(item.strides)
            passed = Input(strides, requires_grad=not item.stop_gradient)
            value = self.graph.add_input(TensorType(eager.dtype_of(item.dtype), shape), passed)
            operand = Operand(value, strides, item.stop_gradient)
            self.inputs.append(copy_of(item))
        else:
            return item
        self.operands[id(item)] = item, operand
        return operand

    @contextmanager
    def intercepting(self):
        depth = [0]

        def wrap(function):
            def wrapper(*args, **kwargs):
                if depth[0]:
                    return function(*args, **kwargs)
                depth[0] += 1
                try:
                    return self.run_and_record(function, args, kwargs)
                finally:
                    depth[0] -= 1

            return wrapper

        for home, name, function in KERNELS:
            setattr(home, name, wrap(function))
        try:
            yield
        finally:
            for home, name, function in KERNELS:
                setattr(home, name, function)

    def run_and_record(self, function, args, kwargs):
        args = map_nest(lambda x: list(x) if isinstance(x, paddle.Size) else x, args)
        operands = map_nest(self.operand, (args, kwargs))
        plain = map_nest(lambda x: x.real if type(x) in (VaryingInt, VaryingFloat) else x, args)
        result = function(*plain, **kwargs)
        recording = record(kernel_of(function), *operands, paddle.is_grad_enabled())
        for key, (tensor, operand) in self.operands.items():
            if operand in recording.writes:
                self.operands[key] = tensor, recording.writes[operand]
        if recording.result is not None:
            self.adopt(result, recording.result)
        return result

    def adopt(self, real, recorded):
        if isinstance(recorded, Result):
            assert recorded.operand.stop_gradient == real.stop_gradient
            self.operands[id(real)] = real, recorded.operand
        elif isinstance(recorded, list | tuple):
            for pair in zip(real, recorded, strict=True):
                self.adopt(*pair)


def copy_of(tensor):
    """An equal leaf, with the same strides, on memory of its own."""
    copy = eager.from_array(tensor.numpy())
    if not tensor.is_contiguous():
        copy = eager.with_strides(copy, tensor.strides)
    copy.stop_gradient = tensor.stop_gradient
    return copy


def host_calls(graph):
    return [called_name(node) for node in graph.body.walk() if node.op is call]


def assert_same(actual, expected, tolerance=None):
    assert actual is not None, "the graph refused its inputs"
    for got, wanted in zip(actual, expected, strict=True):
        bound = tolerance or (1e-11 if got.dtype == paddle.float64 else 2e-5)
        assert_close(got, wanted, bound, bound / 10)
