"""Calls a function in another process, for kernels that may kill the one that they run in.

A worker is a new interpreter, which takes seconds to import Paddle and then serves call after
call. Where a fork is safe, a child makes the one call instead, in milliseconds.
"""

import atexit
import contextlib
import copyreg
import faulthandler
import functools
import gc
import io
import os
import pickle
import signal
import subprocess
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import IO, Any, TypeVar

import paddle

from oarlock import locks, progress
from oarlock.host import eager, tensors
from oarlock.host.kernels import PaddleOp, kernel_named

_T = TypeVar("_T")
MOST_SECONDS = 60
_MOST_IDLE_SECONDS = 60
# Imports may print, so the pipe for answers is moved aside first.
_WORKER = (
    "import os; answers = os.dup(1); os.dup2(2, 1);"
    " from oarlock.host.isolation import serve; serve(answers)"
)


class NoAnswer(Exception):
    """The call could not be made in another process, or killed that, or did not end."""


def call_isolated(function: Callable[[], _T], device: str = "cpu") -> _T:
    """Calls a picklable function in another process. What it raises becomes a RuntimeError."""
    is_on_cpu = device == paddle.get_device() == "cpu"
    result, fault = (_call_in_child if is_on_cpu and _may_fork() else _call_in_worker)(function)
    if fault:
        raise RuntimeError(f"a call in another process failed:\n{fault}")
    return result


def _reply(function: Callable[[], Any]) -> bytes:
    _die_in(2 * MOST_SECONDS)  # The caller may be killed, and could then not end a stuck kernel.
    try:
        return _pickled((function(), None))
    except Exception:
        return _pickled((None, traceback.format_exc()))
    finally:
        _die_in(0)


def _die_in(seconds: float) -> None:
    """Sets an alarm that kills this process. Zero cancels it."""
    if sys.platform != "win32":
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGALRM])
        signal.setitimer(signal.ITIMER_REAL, seconds)


def _pickled(item: Any) -> bytes:
    pickler = pickle.Pickler(file := io.BytesIO())
    pickler.dispatch_table = {**copyreg.dispatch_table, **_REDUCERS}
    pickler.dump(item)
    return file.getvalue()


def _place(cls: Any, text: str) -> Any:
    device = text[len("Place(") : -1]
    if device.startswith("undefined"):
        return cls()
    place = eager.place_of(device)
    return place if type(place) is cls else tensors.place_of_tensors(device)


def _placeholder(tensor: Any) -> Any:
    if not tensors.is_placeholder(tensor):
        raise pickle.PicklingError("a tensor has elements")
    return eager.Tensor, ()


_REDUCERS: dict[type, Any] = {
    PaddleOp: lambda kernel: (kernel_named, (kernel.name,)),
    eager.Tensor: _placeholder,
    **dict.fromkeys([paddle.dtype, type(tensors.DENSE)], lambda x: (getattr, (type(x), x.name))),
    **dict.fromkeys(tensors.PLACE_TYPES, lambda x: (_place, (type(x), repr(x)))),
}


def _answer(stream: IO[bytes], kill: Callable[[], None]) -> Any:
    timer = threading.Timer(MOST_SECONDS, kill)
    with contextlib.suppress(RuntimeError):  # No thread can start, as at exit.
        timer.start()
    try:
        return pickle.load(stream)
    except (EOFError, pickle.UnpicklingError):
        raise NoAnswer("kills the process, or does not end, on made-up operands") from None
    finally:
        timer.cancel()
        if timer.is_alive():
            timer.join()


def _die_quietly() -> None:
    """Silences this process, and removes Paddle's signal handler, which hangs on a damaged heap."""
    paddle.disable_signal_handler()
    faulthandler.disable()
    if sys.platform != "win32":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    nowhere = os.open(os.devnull, os.O_WRONLY)
    os.dup2(nowhere, 1)
    os.dup2(nowhere, 2)
    warnings.simplefilter("ignore")


# A child for each call.


def _may_fork() -> bool:
    """Whether a fork is safe. Other threads may hold Paddle's locks, or hang GNU's OpenMP."""
    is_alone = len(sys._current_frames()) - progress.has_thread() == 1
    is_serial = os.environ.get("OMP_NUM_THREADS") == "1"
    return sys.platform == "linux" and hasattr(os, "fork") and is_alone and is_serial


def _call_in_child(function: Callable[[], Any]) -> Any:
    with _starting():
        reader, writer = os.pipe()
    with open(reader, "rb") as answers, open(writer, "wb") as end:
        with _starting(), warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            child = os.fork()
            if not child:
                try:
                    # None of the user's finalizers or signal handlers are to run twice.
                    gc.disable()
                    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
                    _die_quietly()
                    end.write(_reply(function))
                    end.flush()
                finally:
                    os._exit(0)
        kill = functools.partial(os.kill, child, signal.SIGKILL)
        try:
            end.close()
            return _answer(answers, kill)
        finally:
            with contextlib.suppress(ProcessLookupError, ChildProcessError):  # It was reaped.
                kill()
                os.waitpid(child, 0)


@contextlib.contextmanager
def _starting() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise NoAnswer(f"must be tried in another process, and none starts ({error})") from None


# A worker for all calls.

_workers: dict[int, subprocess.Popen[bytes]] = {}  # By the process that each serves.
_lock = locks.ForkSafeLock()


def _call_in_worker(function: Callable[[], Any]) -> Any:
    try:
        request = _pickled((_flags(), function))
    except (pickle.PicklingError, TypeError) as error:
        raise NoAnswer(f"cannot be tried in another process ({error})") from None
    with _lock:
        if os.getpid() in _workers:
            with contextlib.suppress(NoAnswer):  # It may have ended, or have damaged memory.
                return _ask_worker(request)
        return _ask_worker(request)


def _flags() -> dict[str, Any]:
    """Paddle's flags, which decide such things as whether a kernel gives a view."""
    return {name: tensors.flags[name] for name in tensors.flags.keys()}  # noqa: SIM118


def _ask_worker(request: bytes) -> Any:
    worker = _workers.get(os.getpid()) or _start_worker()
    assert worker.stdin is not None
    assert worker.stdout is not None
    try:
        with contextlib.suppress(OSError):  # It is dead, which shows next.
            worker.stdin.write(request)
            worker.stdin.flush()
        return _answer(worker.stdout, worker.kill)
    except BaseException:
        stop_worker()
        raise


def _start_worker() -> subprocess.Popen[bytes]:
    with _starting():
        if not sys.executable or getattr(sys, "frozen", False):
            raise FileNotFoundError("there is no Python to run")
        _workers[os.getpid()] = subprocess.Popen(
            [sys.executable, "-P", "-W", "ignore", "-c", _WORKER],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
        )
    return _workers[os.getpid()]


@atexit.register
def stop_worker() -> None:
    if worker := _workers.pop(os.getpid(), None):
        with contextlib.suppress(OSError), worker:
            worker.kill()


def serve(descriptor: int) -> None:
    """The main function of a worker. It ends with its input, or when it has been idle for long."""
    with open(descriptor, "wb") as answers:
        _die_quietly()
        while True:
            idle = threading.Timer(_MOST_IDLE_SECONDS, os._exit, [0])
            idle.start()
            try:
                flags, function = pickle.load(sys.stdin.buffer)
            finally:
                idle.cancel()
            for name, value in _flags().items():
                if flags[name] != value:
                    tensors.flags[name] = flags[name]
            answers.write(_reply(function))
            answers.flush()
