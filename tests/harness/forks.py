"""Runs code in forked children, so that a dead or stuck process is an outcome like any other."""

import mmap
import multiprocessing
import os
import resource
import signal
import traceback
import warnings
from pathlib import Path


class Died(Exception):
    """A child gave no answer. `code` is its exit code, or None if its time ran out."""

    def __init__(self, code):
        self.code = code
        if code is None:
            super().__init__("ran out of time")
        else:
            super().__init__(signal.Signals(-code).name if code < 0 else f"exit status {code}")


class Child:
    """A process that calls `function` for each request. It is forked again only once it has ended.

    Requests and answers must pickle. `prepare` runs first in each new process.
    """

    def __init__(self, function, prepare=lambda: None):
        self._function, self._prepare, self._pid = function, prepare, None
        self._stage = mmap.mmap(-1, 1)

    @property
    def stage(self):
        """The number that the child last gave to `reach` in this request, or 0. It outlives it."""
        return self._stage[0]

    def reach(self, stage):
        self._stage[0] = stage

    def start(self):
        """The id of the process, which is forked if there is none."""
        if self._pid is None:
            self._fork()
        return self._pid

    def ask(self, *request, seconds=None):
        """The function's result. Raises Died if it kills the process, raises or takes too long."""
        self.reach(0)
        self.start()
        self._pipe.send(request)
        try:
            if self._pipe.poll(seconds):
                return self._pipe.recv()
        except (EOFError, ConnectionResetError):
            raise Died(self._wait()) from None
        self.close()
        raise Died(None)

    def close(self):
        if self._pid is not None:
            os.kill(self._pid, signal.SIGKILL)
            self._wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def _fork(self):
        self._pipe, requests = multiprocessing.Pipe()
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            self._pid = os.fork()
        if self._pid == 0:
            try:
                self._pipe.close()
                self._prepare()
                while True:
                    requests.send(self._function(*requests.recv()))
            except Exception as error:
                if not isinstance(error, EOFError):  # That is the parent's end.
                    traceback.print_exc()
            finally:
                os._exit(1)
        requests.close()

    def _wait(self):
        pid, self._pid = self._pid, None
        self._pipe.close()
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def exit_code(action, seconds=60):
    """0 if `action` returns in a forked child, 1 if it raises, and None if it hangs."""

    def run():
        action()

    with Child(run) as child:
        try:
            child.ask(seconds=seconds)
        except Died as death:
            return death.code
    return 0


def memory(name):
    """The bytes that the system counts for this process under a name such as VmSize."""
    return int(Path("/proc/self/status").read_text().partition(f"{name}:")[2].split()[0]) * 1024


def confine(most_added_bytes=None):
    """From here on the process is quiet, dies at once of a fault, and cannot fill the machine."""
    warnings.simplefilter("ignore")
    for stream in (1, 2):  # Paddle is loud about what it refuses.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    for name in ("SEGV", "ABRT", "FPE", "BUS", "ILL", "TERM"):  # Paddle's handler can hang.
        signal.signal(signal.Signals[f"SIG{name}"], signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if most_added_bytes is not None:
        resource.setrlimit(resource.RLIMIT_AS, (memory("VmSize") + most_added_bytes,) * 2)
