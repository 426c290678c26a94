"""A compiled program stands alone: it can be stored, and runs from C with no Python."""

import re
import shutil
import subprocess
import zipfile
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

import numpy as np
import paddle
import pytest
from graphs import compare, compiled, p, sample, trace

import oarlock
from oarlock.artifact import jit
from oarlock.artifact.format import read_artifact, write_artifact
from oarlock.codegen.cpu.target import host_target
from oarlock.graph import DType, GraphFailure, Symbol
from oarlock.rt import interface
from oarlock.rt.library import runtime_module
from oarlock.runtime import program
from oarlock.runtime.loading import load

needs_cc = pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")


def cc(folder, *arguments):
    command = ["cc", "-I", folder, "-I", files("oarlock.rt"), *arguments]
    subprocess.run(command, cwd=folder, check=True)


def artifact_of(monkeypatch, function, *arguments, **options):
    artifacts = []
    monkeypatch.setattr(program, "load", lambda code: artifacts.append(code) or load(code))
    with paddle.no_grad():
        oarlock.to_static(function, full_graph=True, **options)(*arguments)
    (artifact,) = artifacts
    return artifact


def signature_header(artifact, image):
    """Frozen weights are still inputs, but are never read, so one float stands for them all."""
    rows = [
        f"{{.data = &unread, .rank = {len(x.shape)}, .dtype = OARLOCK_DTYPE(OARLOCK_FLOAT, 32),"
        f" .shape = {{{', '.join(map(str, x.shape))}}}}},"
        for x in artifact.inputs
    ]
    position = [x.shape for x in artifact.inputs].index(list(image.shape))
    return (
        f"enum {{ IMAGE = {position}, CONSTANTS = {len(artifact.constants)} }};\n"
        f"static float unread;\nstatic oarlock_tensor inputs[] = {{{''.join(rows)}}};\n"
    )


@needs_cc
def test_a_c_program_runs_a_frozen_resnet18(tmp_path, monkeypatch):
    paddle.seed(0)
    model, image = paddle.vision.models.resnet18(num_classes=10), sample((1, 3, 32, 32))
    model.eval()
    expected = model(paddle.to_tensor(image)).numpy()
    artifact = artifact_of(monkeypatch, model, paddle.to_tensor(image), freeze=True)
    write_artifact(artifact, tmp_path / "resnet.zip")
    with zipfile.ZipFile(tmp_path / "resnet.zip") as archive:
        archive.extractall(tmp_path)
    runtime = jit.object_code(str(runtime_module(host_target())), host_target(), optimise=True)
    (tmp_path / "objects/runtime.o").write_bytes(runtime)
    (tmp_path / "signature.h").write_text(signature_header(artifact, image))
    image.tofile(tmp_path / "image")

    source = Path(__file__).with_name("standalone.c")
    cc(tmp_path, source, *(tmp_path / "objects").iterdir(), "-pthread", "-lm", "-o", "resnet")
    done = subprocess.run(["./resnet"], cwd=tmp_path, stdout=subprocess.PIPE, check=True)
    for scores in np.frombuffer(done.stdout, "float32").reshape(2, *expected.shape):
        np.testing.assert_allclose(scores, expected, atol=1e-4 * np.abs(expected).max())


@needs_cc
def test_the_header_has_the_layouts_of_the_generated_code(tmp_path):
    words = {
        "tensor": ["BUFFER", "DATA", "STRIDES", "HANDLE", "SHAPE"],
        "context": ["PLATFORM", "CONSTANTS", "WORKSPACE", "NEXT_POLL"],
        "platform": list(interface.Service.__members__),
    }
    known = vars(interface) | dict(interface.Service.__members__)
    facts = [
        f"offsetof(oarlock_{struct}, {name.lower()}) == 8 * {known[name]:d}"
        for struct, names in words.items()
        for name in names
    ]
    facts += [f"OARLOCK_{status.name} == {status:d}" for status in interface.Status]
    facts += [
        f"sizeof(oarlock_tensor) == 8 * {interface.TENSOR_WORDS}",
        f"sizeof(oarlock_context) == 8 * {interface.CONTEXT_WORDS}",
        "OARLOCK_NUMBER(OARLOCK_DTYPE(OARLOCK_BOOL, 8))"
        f" == {interface.kind_of(DType.BOOL, is_number=True) >> 32}",
    ]
    lines = ["#include <stddef.h>", '#include "oarlock.h"']
    lines += [f'_Static_assert({fact}, "{fact}");' for fact in facts]
    (tmp_path / "layouts.c").write_text("\n".join(lines))
    cc(tmp_path, "-c", "layouts.c")


def test_no_generated_object_imports_a_symbol_of_python(monkeypatch):
    def halve(x, limit):
        items = [x]
        while items[-1].max() > limit:
            items.append(paddle.lgamma(items[-1]) / 2)
        return paddle.stack(items)

    artifact = artifact_of(monkeypatch, halve, paddle.full([3], 9.0), 4)
    assert artifact.host_calls
    targets = [replace(host_target(), is_guarded=is_guarded) for is_guarded in (False, True)]
    runtimes = [jit.object_code(str(runtime_module(x)), x, optimise=False) for x in targets]
    names = re.findall(rb"(?<=\0)[A-Za-z_]\w{3,}(?=\0)", b"".join([*artifact.objects, *runtimes]))
    assert {b"malloc", b"mmap", b"oarlock_poll"} <= {name.lstrip(b"_") for name in names}
    assert not [name for name in names if name.lstrip(b"_").startswith(b"Py")]


def test_an_artifact_is_read_back_whole(tmp_path):
    def project(x, rows):
        weight = p.constant(sample((40, 24)))
        return p.gather(p.matmul(x, weight), [rows])

    x, rows = sample((5, 40)), np.array([4, 0])
    graph = trace(project, x, rows, shapes=[((free := Symbol(5)).size, 40), (2,)])
    artifact = compiled(graph)
    write_artifact(artifact, tmp_path / "program")
    copy = read_artifact(tmp_path / "program")
    assert replace(copy, constants=[]) == replace(artifact, constants=[])
    assert copy.constants and copy.inputs[0].shape == [str(free.size), 40]
    compare(run := load(copy), graph, sample((7, 40)), rows)
    with pytest.raises(GraphFailure):
        run(paddle.ones([3, 40]), paddle.to_tensor(rows))


def test_an_artifact_with_host_calls_is_refused_by_their_names(tmp_path, monkeypatch):
    artifact = artifact_of(monkeypatch, lambda x: paddle.lgamma(x), paddle.ones([2]))
    with pytest.raises(ValueError, match="Paddle runs its lgamma"):
        write_artifact(artifact, tmp_path / "program")
