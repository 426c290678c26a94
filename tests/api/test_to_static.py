"""The forms of `to_static`, what it refuses, and the life of a `StaticFunction`."""

import copy
import functools
import gc
import inspect
import logging
import os
import pickle
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import pytest
from harness.comparing import assert_close
from paddle import nn
from paddle.static import InputSpec

import oarlock

X = paddle.to_tensor(np.float32([[1, -2, 3], [0.5, 4, -1]]))


class Net(nn.Layer):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(3, 2)

    def forward(self, x, scale=1.0):
        return paddle.tanh(self.fc(x)) * scale


class Decorated(Net):
    @oarlock.to_static
    def forward(self, x):
        """Doubles."""
        return super().forward(x, 2.0)


@oarlock.to_static
def doubled(x):
    return x * 2


def close(got, want):
    assert_close(got, want, 1e-5, 1e-6)


@pytest.mark.parametrize(
    ("backend", "is_native"), [(None, True), ("CINN", True), ("native", True), ("paddle", False)]
)
def test_backends(backend, is_native):
    compiled = oarlock.to_static(backend=backend)(lambda x: paddle.exp(x) + 1)
    report = oarlock.explain(compiled, X)
    close(report.result, paddle.exp(X) + 1)
    assert len(report.host_calls) == (0 if is_native else 2)
    assert bool(report.llvm_ir) is is_native


def test_other_callables():
    class Plain:
        def __call__(self, x):
            return x + 1

        @oarlock.to_static(input_spec=[InputSpec([None, 3])])
        def method(self, x):
            return x + 2

        @oarlock.to_static
        @classmethod
        def of_class(cls, x):
            return x + 3

        @staticmethod
        @oarlock.to_static
        def static(x):
            return x + 4

    patched = Net()
    patched.forward = lambda x: x + 6
    strategy = paddle.static.BuildStrategy()
    callables = [oarlock.to_static(Plain(), None, strategy), Plain().method, Plain.of_class]
    callables += [Plain().static, oarlock.to_static(functools.partial(paddle.add, y=X * 0 + 5))]
    for shift, function in enumerate([*callables, oarlock.to_static(patched)], 1):
        close(function(X), X + shift)
    patched.forward.rollback()
    assert patched.forward.__name__ == "<lambda>"
    close(patched(X), X + 6)


@pytest.mark.parametrize(
    ("error", "name", "arguments"),
    [
        (TypeError, "function", {"function": 3}),
        (TypeError, "function", {"function": Net}),
        (TypeError, "input_spec", {"input_spec": InputSpec([1])}),
        (TypeError, "build_strategy", {"build_strategy": "fast"}),
        (ValueError, "backend", {"backend": "gpu"}),
        (TypeError, "backend", {"backend": []}),
        (TypeError, "full_graph", {"full_graph": "yes"}),
        (TypeError, "fullgraph", {"fullgraph": True}),
    ],
)
def test_wrong_argument_is_named(error, name, arguments):
    with pytest.raises(error, match=name):
        oarlock.to_static(**arguments)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("sys.version_info = (3, 10, 0)", "this is cpython 3.10"),
        ("sys.modules['paddle'] = types.SimpleNamespace(__version__='2.6.2')", "this is 2.6.2"),
    ],
)
def test_unsupported_version_is_named_at_import(change, message):
    script = f"import sys, types; {change}; import oarlock"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "ImportError: oarlock needs" in done.stderr
    assert message in done.stderr


def test_no_frame_of_paddle_jit_runs():
    def f(x):
        y = net(x)
        while y.abs().sum() < 9:
            y = y * 2
        return y + float(y.numpy().sum())

    net, files = nn.Sequential(Net(), nn.LayerNorm(2), nn.Conv1D(2, 2, 1, data_format="NLC")), set()
    sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
    try:
        compiled = oarlock.to_static(f)
        oarlock.to_static(net)
        compiled(X[None]).sum().backward()
        compiled(X[None])
    finally:
        sys.setprofile(None)
    assert any("oarlock" in file for file in files)
    assert [file for file in files if os.path.join("paddle", "jit") in file] == []


def test_explain_has_the_guards_the_graph_the_code_and_the_times():
    def f(x):
        y = paddle.linalg.inv(net(x))
        return y * float(y.numpy().sum())

    net = Net()
    with paddle.no_grad():
        report = oarlock.explain(f, X)
    first, _ = report.graphs
    assert [call.name for call in report.host_calls] == ["inverse"]
    assert report.host_calls[0].location.line == f.__code__.co_firstlineno + 1
    assert "paddle.linear" in first.text and "matmul" in first.lowered_text
    assert "x is float32[2, 3]" in first.guards
    assert "define" in first.llvm_ir
    assert {"capture", "lower", "llvm"} <= report.seconds.keys()
    assert str(report).startswith("f: 2 graphs, 1 break, 1 host call\n")
    assert report.breaks[0].remedy in " ".join(str(report).split())


def test_decorated_method_is_one_function_an_instance_and_keeps_its_face():
    first, second = Decorated(), Decorated()
    assert first.forward is first.forward is not second.forward
    assert (first.forward.class_instance, first.forward.__doc__) == (first, "Doubles.")
    assert str(inspect.signature(first.forward)) == "(x)"
    assert first.forward.function_spec.args_name == ["x"]
    close(first(X), first.forward.dygraph_function(X))
    assert (first.forward.get_traced_count(), second.forward.get_traced_count()) == (1, 0)
    first.forward.rollback()
    assert inspect.ismethod(first.forward) and not inspect.ismethod(second.forward)


@pytest.mark.parametrize("make", [Decorated, lambda: oarlock.to_static(Net())])
def test_layer_and_weights_are_freed_by_reference_count(make):
    gc.collect()
    gc.disable()
    try:
        net = make()
        net.fc.register_forward_post_hook(lambda layer, inputs, out: out if out.sum() > 0 else -out)
        net(X).sum().backward()
        forward, alive = net.forward, [weakref.ref(x) for x in (net, net.fc, net.fc.weight)]
        del net
        assert [ref() for ref in alive] == [None] * 3
    finally:
        gc.enable()
    with pytest.raises(RuntimeError, match="deleted"):
        forward(X)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_copies_stay_compiled(clone):
    assert clone(doubled) is doubled
    for net in (Decorated(), oarlock.to_static(Decorated()), oarlock.to_static(Net())):
        twin = clone(net)
        assert twin.forward.class_instance is twin
        close(twin(X), net(X))


def test_compiled_sublayers_join_the_graph_of_their_caller():
    net = nn.Sequential(oarlock.to_static(nn.Linear(3, 3)), Decorated())
    report = oarlock.explain(lambda x: doubled(net(x)), X)
    assert (len(report.graphs), report.breaks) == (1, [])
    assert net[1].forward.get_traced_count() == 0


def test_train_and_eval_follow_the_layer():
    net = oarlock.to_static(Net())
    net.forward.train()
    with pytest.raises(RuntimeError, match=r"Layer's eval\(\)"):
        net.forward.eval()


def test_threads_may_make_their_first_calls_at_once():
    net = nn.Sequential(Net(), nn.Linear(2, 2))
    inputs = [X * k for k in range(8)]
    wanted, barrier = [net(x) for x in inputs], threading.Barrier(8)
    oarlock.to_static(net)

    def call(x):
        barrier.wait()
        return net(x)

    with ThreadPoolExecutor(8) as pool:
        for got, want in zip(pool.map(call, inputs), wanted, strict=True):
            close(got, want)
    assert net.forward.get_traced_count() == 1


def test_marks_leave_the_ops_in_the_graph():
    marks = [oarlock.not_to_static, oarlock.not_to_static(), oarlock.marker.unified(for_sot=False)]
    for mark in [*marks, oarlock.marker.capture_control_flow]:
        inner = mark(lambda x: x * 2 if x.sum() > 0 else x)
        report = oarlock.explain(lambda x, inner=inner: inner(x) + 1, X)
        assert (len(report.graphs), report.breaks) == (1, [])
        assert "__mul__" in report.graphs[0].text
    with pytest.raises(TypeError, match="modules"):
        oarlock.ignore_module(["numpy"])


def test_logging_is_off_until_asked_for(caplog, capsys):
    def compile_one():
        caplog.clear()
        oarlock.to_static(lambda x: paddle.tanh(x).numpy())(X)
        return caplog.text

    assert compile_one() == ""
    try:
        oarlock.set_verbosity(1)
        assert "tensor-to-python" in compile_one()
        oarlock.set_code_level(also_to_stdout=True)
        assert "paddle.tanh" in compile_one()
    finally:
        oarlock.set_verbosity(0)
        oarlock.set_code_level(0)
    assert "paddle.tanh" in capsys.readouterr().out
    assert {(r.name, r.levelno) for r in caplog.records} == {("oarlock", logging.INFO)}


@pytest.mark.parametrize("full_graph", [False, True])
def test_code_shows_the_users_names_branches_and_loops(full_graph):
    def settle(height, floor=0.5):
        while height.max() > floor:
            speed = height / 2
            height = speed if speed.sum() > 1 else -speed
        return height

    code = oarlock.to_static(settle, [InputSpec([None, 3])], full_graph=full_graph).code
    compile(code, "<code>", "exec")
    for part in ("def settle(height, floor):", "while True:", "speed", " / 2", "else:"):
        assert part in code


def test_programs_come_from_specs_or_from_calls():
    net = oarlock.to_static(Net())
    with pytest.raises(ValueError, match="input_spec"):
        _ = net.forward.concrete_program
    program, _ = net.forward.get_concrete_program(InputSpec([None, 5, 3], name="rows"), scale=2.0)
    assert [(v.name, v.shape, v.dtype) for v in program.inputs] == [("rows", [-1, 5, 3], X.dtype)]
    assert program.outputs[0].shape == [-1, 5, 2]
    net(X)
    assert [v.shape for v in net.forward.outputs] == [[2, 2]]
    cache = net.forward.program_cache
    assert len(cache) == len(cache.concrete_programs()) == 2
    with pytest.raises(ValueError, match="mode"):
        net.forward.main_program.state_dict("weights")
    cache.clear()
    assert net.forward.get_traced_count() == 0


def test_a_size_declared_free_is_never_fixed_in_silence():
    def f(x):
        return x * {2: 1.0}.get(x.shape[0], 2.0)

    with pytest.raises(oarlock.ConversionError, match=rf":{f.__code__.co_firstlineno + 1} .*free"):
        _ = oarlock.to_static(f, [InputSpec([None, 3])]).concrete_program
