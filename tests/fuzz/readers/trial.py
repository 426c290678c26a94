"""Reads and calls damaged models in a forked child, under caps on memory and CPU time."""

import contextlib
import enum
import mmap
import multiprocessing
import os
import signal
import subprocess
import sys
import traceback
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import paddle

import oarlock
from fuzz.confinement import confine, memory
from oarlock.cli.inspect import inspect
from oarlock.formats.errors import ModelFileError

MOST_ADDED_MEMORY = 256 * 2**20
MOST_MEMORY_TO_READ = 64 * 2**20
LONGEST_MESSAGE = 1000


class Stage(enum.IntEnum):
    INSPECT = 0
    LOAD = 1
    EAGER_CALL = 2  # As `oarlock convert` and `oarlock bench` make it.
    COMPILED_CALL = 3
    PROGRAM = 4  # Paddle's own reader is given the file.


SECONDS = {
    Stage.INSPECT: 2,
    Stage.LOAD: 2,
    Stage.EAGER_CALL: 0.1,
    Stage.COMPILED_CALL: 5,
    Stage.PROGRAM: 2,
}
"""Of CPU time. A program may rightly compute for ever, so a call that passes it is only counted."""


class Outcome(NamedTuple):
    word: str  # To be counted.
    fault: str | None = None


class _Fault(Exception):
    pass


def write(files, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for path in folder.iterdir():
        path.unlink()
    for name, data in files.items():
        (folder / name).write_bytes(data)


class Child:
    """Forks again only after a death or a finding."""

    def __init__(self, folder):
        self._folder, self._process, self._stage = Path(folder), None, mmap.mmap(-1, 1)

    def examine(self, case, stages):
        if self._process is None:
            self._pipe, theirs = multiprocessing.Pipe()
            forking = multiprocessing.get_context("fork")
            self._process = forking.Process(target=self._serve, args=(theirs,))
            self._process.start()
            theirs.close()
        write(case.files, self._folder)
        self._pipe.send((case.model.inputs, stages))
        try:
            outcome = self._pipe.recv()
        except EOFError:
            return self._post_mortem(self.close())
        if outcome.fault:
            self.close()
        return outcome

    def close(self):
        """Gives the exit code."""
        process, self._process = self._process, None
        if process is not None:
            self._pipe.close()
            process.join()
            return process.exitcode

    def _post_mortem(self, code):
        stage = Stage(self._stage[0])
        if code == -signal.SIGPROF and stage >= Stage.EAGER_CALL:
            return Outcome("ran on")
        cause = signal.Signals(-code).name if code < 0 else f"exit status {code}"
        symptom = "stuck" if code == -signal.SIGPROF else f"died of {cause}"
        return Outcome("findings", f"{stage.name.lower()}: {symptom}")

    def _serve(self, pipe):
        self._pipe.close()
        confine(MOST_ADDED_MEMORY)
        with mock.patch.object(subprocess, "run", _run_forked), contextlib.suppress(EOFError):
            while True:
                inputs, stages = pipe.recv()
                try:
                    outcome = Outcome(self._try(inputs, stages))
                except ModelFileError:
                    outcome = Outcome("refused")
                except _Fault as fault:
                    outcome = Outcome("findings", f"{Stage(self._stage[0]).name.lower()}: {fault}")
                pipe.send(outcome)

    def _try(self, inputs, stages):
        if Stage.INSPECT in stages:
            with self._reading(Stage.INSPECT):
                inspect(str(self._folder), as_json=len(stages) % 2 == 0).encode()
        with self._reading(Stage.LOAD):
            loaded = oarlock.load(self._folder)
        word = "loaded"
        for stage in (Stage.EAGER_CALL, Stage.COMPILED_CALL):
            if stage in stages:
                word = "ran" if stage is Stage.EAGER_CALL else "compiled"
                try:
                    with self._timed(stage):
                        _call(loaded, inputs, stage)
                except Exception:
                    word += " and raised"
        # A checksum is a guard against damage. Whoever forges one can have Paddle abort here.
        if Stage.PROGRAM in stages and all(x.record is None for x in loaded._saved.values()):
            with self._timed(Stage.PROGRAM), contextlib.suppress(Exception):
                str(loaded.program())
        return word

    @contextlib.contextmanager
    def _timed(self, stage):
        self._stage[0] = stage
        signal.setitimer(signal.ITIMER_PROF, SECONDS[stage])
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)

    @contextlib.contextmanager
    def _reading(self, stage):
        Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from here.
        before = memory("VmHWM")
        try:
            with self._timed(stage):
                yield
        except ModelFileError as error:
            if str(self._folder) not in str(error) or len(str(error)) > LONGEST_MESSAGE:
                raise _Fault(f"unclear error: {error!s:.200}") from None
            raise
        except _Fault:
            raise
        except Exception as error:
            place = traceback.extract_tb(error.__traceback__)[-1]
            raise _Fault(f"{type(error).__name__} in {place.name}: {error!s:.200}") from None
        finally:
            if (growth := memory("VmHWM") - before) > MOST_MEMORY_TO_READ:
                raise _Fault(f"large allocation: {growth >> 20} MiB")


def _call(loaded, arrays, stage):
    for name in loaded._saved:
        inputs = []
        for spec, array in zip(loaded._input_spec(name), arrays, strict=False):
            sizes = zip(spec.shape, [*array.shape, *[2] * 9], strict=False)
            shape = [own if size < 0 else min(size, 200) for size, own in sizes]
            inputs.append(paddle.to_tensor(np.resize(array, shape)).astype(spec.dtype))
        method = getattr(loaded, name)
        results = (method.dygraph_function if stage is Stage.EAGER_CALL else method)(*inputs)
        for result in results if isinstance(results, list) else [results]:
            result.numpy()


def _run_forked(command, **_):
    """Stands in for the Python that runs a reader of Paddle's, and saves it the import."""
    if (child := os.fork()) == 0:
        status = 1
        try:
            signal.setitimer(signal.ITIMER_PROF, SECONDS[Stage.LOAD])
            code, *arguments = command[command.index("-c") + 1 :]
            sys.argv = ["-c", *arguments]
            exec(code, {})
            status = 0
        finally:
            os._exit(status)
    _, status, usage = os.wait4(child, 0)
    code = os.waitstatus_to_exitcode(status)
    if code == -signal.SIGPROF:
        raise _Fault("stuck in Paddle's reader")
    if (growth := usage.ru_maxrss * 1024 - memory("VmRSS")) > MOST_MEMORY_TO_READ:
        raise _Fault(f"large allocation in Paddle's reader: {growth >> 20} MiB")
    return subprocess.CompletedProcess(command, code, b"", b"")
