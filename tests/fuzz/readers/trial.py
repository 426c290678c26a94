"""Reads and calls damaged models in a forked child, under caps on memory and CPU time."""

import contextlib
import enum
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
from harness.forks import Child, Died, confine, memory

import oarlock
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


class CaseExaminer:
    """Forks again only after a death or a finding."""

    def __init__(self, folder):
        self._folder = Path(folder)
        self._child = Child(self._work, lambda: confine(MOST_ADDED_MEMORY))
        self.close = self._child.close

    def examine(self, case, stages):
        write(case.files, self._folder)
        try:
            outcome = self._child.ask(case.model.inputs, stages)
        except Died as death:
            is_stuck = death.code == -signal.SIGPROF
            if is_stuck and self._child.stage >= Stage.EAGER_CALL:
                return Outcome("ran on")
            return self._finding("stuck" if is_stuck else f"died of {death}")
        if outcome.fault:
            self.close()
        return outcome

    def _finding(self, symptom):
        return Outcome("findings", f"{Stage(self._child.stage).name.lower()}: {symptom}")

    def _work(self, inputs, stages):
        try:
            with mock.patch.object(subprocess, "run", _run_forked):
                return Outcome(self._try(inputs, stages))
        except ModelFileError:
            return Outcome("refused")
        except _Fault as fault:
            return self._finding(fault)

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
        self._child.reach(stage)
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
            shape = [given if size < 0 else min(size, 200) for size, given in sizes]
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
