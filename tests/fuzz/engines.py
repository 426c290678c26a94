"""Runs a program in each way that oarlock offers, and holds that against eager."""

import contextlib
import dataclasses
import gc
import operator
import os
import re
import tempfile
from functools import cache
from typing import NamedTuple
from unittest import mock

import numpy as np
import onnx  # noqa: F401  Each new child would import it again.
import onnxruntime
import paddle
from paddle.static import InputSpec

import oarlock
from fuzz.expressions import TERMS
from fuzz.program import EXPORTS, Subject
from fuzz.rounding import Judge
from oarlock.artifact import jit
from oarlock.codegen.cpu import target
from oarlock.runtime import loading
from oarlock.runtime import program as runtime
from oarlock.schedule.target import Thresholds

_WORK_A_PART = 16
# Known differences that the writer cannot avoid.
_KNOWN_REFUSALS = (
    "computed another result, and `create_graph` is set",  # It hangs on where a break falls.
    "input_shape.Size() > 0 || input_shape[",  # ONNX Runtime's pooling, of an empty image.
    "Computed output dimension is <= 0",  # Its transposed convolution, to an empty one.
)


class Outcome(NamedTuple):
    fault: str | None = None
    counts: tuple = ()  # Words for what happened, to be counted.


class Refused(Exception):
    """The engine says that it does not take such a program."""


def prepare():
    """Must come before the process compiles anything, since the support routines follow it."""
    os.environ.update(OARLOCK_CHECKED="2", OARLOCK_CACHE_DIR="")
    assert target.host_target().is_guarded, "this process has compiled something already"
    small = Thresholds(work_a_part=_WORK_A_PART)
    loading.host_target = lambda: dataclasses.replace(target.host_target(), thresholds=small)
    for dtype in ("float32", "float64", "int32", "int64", "bool"):
        guarded(paddle.zeros([2], dtype))
    gc.freeze()


@cache
def _copier(dtype):
    return oarlock.to_static(lambda x: x.clone(), [InputSpec([None], dtype)])


def guarded(tensor):
    """A copy that ends at a guard page, as every result of native code does."""
    return _copier(tensor.dtype)(tensor.reshape([-1])).reshape(tensor.shape).detach()


@contextlib.contextmanager
def _settings(program):
    """With small limits, small tensors reach the code for threads, blocks and runs."""
    cpu = program.cpu if program.cpu in target.host_families() else ""
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, OARLOCK_CPU=cpu))
        if not program.is_optimised:
            quick = lambda text, cpu_target, optimise: jit._emit(text, cpu_target, False)  # noqa: E731
            stack.enter_context(mock.patch.object(jit, "object_code", quick))
        chosen, limits = target.chosen_target(), {}
        if program.has_small_limits:
            chosen = dataclasses.replace(chosen, cache_bytes=2 ** (14 + program.seed % 3))
            limits |= {"work_a_part": _WORK_A_PART, "large_sum": 64, "near_bytes": 1024}
            limits |= {"attention_block": 2 ** (4 + program.seed % 5), "attention_rows": 5}
        if f"# {TERMS}" in program.source():  # Small images then take Winograd's form.
            limits |= {"image_cost": 3, "weight_cost": 1, "fixed_weight_cost": 1}
        chosen = dataclasses.replace(chosen, thresholds=Thresholds(**limits))
        stack.enter_context(mock.patch.object(runtime, "chosen_target", lambda: chosen))
        yield


def _specs(program):
    specs = []
    for name in program.names("x"):
        dtype, shapes, *_ = program.given[name]
        shape = [dim[0] if len(set(dim)) == 1 else None for dim in zip(*shapes, strict=True)]
        specs.append(InputSpec(shape, dtype, name))
    return specs


def _compiled(subject, **options):
    # Without a spec, a size becomes free at the second call, which costs another compilation.
    specs = _specs(subject.program) if subject.program.seed % 5 else None
    return oarlock.to_static(subject.layer.forward, specs, **options)


def _exported(subject, write, read):
    with tempfile.TemporaryDirectory() as folder:
        try:
            write(subject.layer, f"{folder}/model", _specs(subject.program))
        except oarlock.ConversionError as error:
            if "internal-error" in str(error):
                raise
            raise Refused from error
        except Exception as error:
            # Saving makes up the free sizes, so it fails where they depend on each other.
            if "made from the input_spec" in "".join(getattr(error, "__notes__", ())):
                raise Refused from error
            raise
        return read(f"{folder}/model")


def _session(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    # Its own rewrites are not under test.
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    # In the file's order, a check of sizes fails before the op that relies on it.
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
    try:
        return onnxruntime.InferenceSession(f"{path}.onnx", options)
    except onnxruntime.capi.onnxruntime_pybind11_state.NotImplemented as error:
        raise Refused from error


def _onnx(subject):
    session = _exported(subject, oarlock.export_onnx, _session)

    def run(*arguments):
        named = dict(zip(subject.program.names("x"), arguments, strict=True))
        return session.run(None, {x.name: named[x.name].numpy() for x in session.get_inputs()})

    return run


ENGINES = {
    "native": _compiled,
    "paddle": lambda subject: _compiled(subject, backend="paddle"),
    "frozen": lambda subject: _compiled(subject, freeze=True),
    "loaded": lambda subject: _exported(subject, oarlock.save, oarlock.load),
    "onnx": _onnx,
}


def _by_eager(program):
    """What each call gives. None if eager raises, or makes up numbers that are not finite."""
    try:
        subject = Subject(program)
        expected = [subject.observe(subject.layer, call) for call in program.calls]
    except Exception:
        return None
    is_finite = all(np.isfinite(x).all() for seen in expected for x in seen.values())
    return expected if is_finite or program.is_wild else None


def _catches(program, calls):
    """Whether a handler runs in one of the calls."""
    bare = dataclasses.replace(program.without_handlers(), calls=calls)
    return "try:" in program.source() and _by_eager(bare) is None


def _has_guessed(program, engine, failure):
    """A wrong guess at a size from data, or that an int is an int64, is a known way to eager."""
    if "is unused on this path" in failure.reason and "create_graph=True" in program.source():
        return True  # A constant derivative has no derivative, where eager's may have zeros.
    if "int64" in failure.reason and "2**61" in program.source():
        return True
    nodes = (node for compiled in engine.compilations for node in compiled.trace.graph.body.walk())
    return "` raises " in failure.reason or any(node.binds for node in nodes)


def _fault_of(program, judge, counts):
    name, subject = program.engine, Subject(program, guarded)
    function = ENGINES[name](subject)
    for position, call in enumerate(program.calls):
        count = 1 if name in ("paddle", "onnx") else (2, 3, 7)[(program.seed + call) % 3]
        before = subject.layer.count
        oarlock.set_num_threads(count)
        try:
            seen = subject.observe(function, call)
        except Exception:
            if name in EXPORTS and _catches(program, (call,)):  # A file has no handlers.
                continue
            raise
        oarlock.set_num_threads(1)
        if fault := judge.fault(position, seen):
            return f"differs: in call {call}, {fault}"
        if count > 1 and program.mode != "step" and subject.layer.count == before:
            engine = getattr(function, "forward", function)._engine
            newest, again = engine.compilations[-1:], subject.observe(function, call)
            other = [key for key in seen if seen[key].tobytes() != again[key].tobytes()]
            # A loaded model may thaw in between, and other code may round otherwise.
            if other and all(map(operator.is_, newest, engine.compilations[-1:])):
                return f"threads: in call {call}, {other[0]} differs between 1 and {count}"
    counts.append(name)
    if name in ("native", "frozen", "paddle"):
        engine = function._engine
        failed = [cause for cause in engine.fallbacks if cause.name == "graph-failed"]
        if _catches(program, program.calls):
            counts.append("caught")
            return None
        if failed and not _has_guessed(program, engine, failed[0]):
            return f"failed: {failed[0]}"
        counts += ["guessed wrong"] * bool(failed)
        replayed = any(compiled.program.replayed_because for compiled in engine.compilations)
        breaks = any(compiled.trace.stop for compiled in engine.compilations)
        counts += ["whole"] * (not (engine.fallbacks or breaks or replayed))
        counts += ["told to break"] * (breaks and ".numpy()" in program.source())
    return None


def examine(program, note=lambda: None):
    """`note` is called once eager has run, so that a later death can be laid to the engine."""
    if (expected := _by_eager(program)) is None:
        return Outcome(counts=("invalid",))
    note()
    judge, counts = Judge(program, expected), []
    refused = Outcome(counts=(f"{program.engine} refused",))
    try:
        with _settings(program):
            fault = _fault_of(program, judge, counts)
    except Refused:
        return refused
    except Exception as error:
        if isinstance(error, IndexError) and "out of range for an axis" in str(error):
            return Outcome(counts=("invalid",))  # Eager does not check all indices.
        fault = f"{type(error).__name__}: {str(error).strip()[:600]}"
        # A file may assert how its sizes relate, but not that an input has elements.
        if program.engine in EXPORTS and re.search(r"the model needs (?!x\S+ >= 1\b)", fault):
            return refused
        if any(words in fault for words in _KNOWN_REFUSALS):
            return refused
        if program.engine in EXPORTS:  # They have many words for an index that is out of range.
            native = examine(dataclasses.replace(program, engine="native"))
            if "invalid" in native.counts:
                return native
    return Outcome(fault, (*counts, *["unstable"] * (None in judge.allowed)))
