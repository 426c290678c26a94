"""The settings of Paddle that compiled code has to heed: static mode, NaN checks and threads."""

import contextlib
import ctypes
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from paddle import pir
from paddle.base import core, framework

from oarlock._versions import ENVIRONMENT

_NAN_CHECK = "FLAGS_check_nan_inf"
_flags = framework._global_flags()
_thread = framework.global_var


class _NanCheckByName:
    @property
    def value(self) -> bool:
        return bool(_flags[_NAN_CHECK])


def _nan_check_variable() -> Any:
    """The NaN check's flag. Every call reads it, so it is the C++ variable if that is exported."""
    try:
        library = ctypes.CDLL(core.libpaddle.__file__)
        return ctypes.c_bool.in_dll(library, "_ZN12paddle_flags19FLAGS_check_nan_infE")
    except (OSError, ValueError):
        return _NanCheckByName()


_nan_check = _nan_check_variable()


def rules_out_graphs() -> bool:
    """Whether ops are to build a static program, or to have each result checked for NaN."""
    return _nan_check.value or _thread._dygraph_tracer_ is None


def refuse_static_mode(subject: str) -> None:
    """Raises in static mode, where an op on an eager tensor kills the process."""
    if _thread._dygraph_tracer_ is None:
        raise RuntimeError(f"{subject} needs dynamic mode: call paddle.disable_static() first")


def is_static_value(item: Any) -> bool:
    return issubclass(type(item), pir.Value | framework.Variable)


def checks_for_nan() -> bool:
    return bool(_nan_check.value)


def check_for_nan(tensors: Iterable[Any]) -> None:
    """Under `FLAGS_check_nan_inf`, does for each tensor what Paddle does for an op's result."""
    if _nan_check.value:
        for tensor in tensors:
            core.eager.ops.scale(tensor.detach(), 1.0, 0.0, True)


@contextlib.contextmanager
def nan_check_off() -> Iterator[None]:
    """Turns the NaN check off. The flag is the whole process's, so keep the block short."""
    was_on = _nan_check.value
    try:
        if was_on:
            _flags[_NAN_CHECK] = False
        yield
    finally:
        if was_on:
            _flags[_NAN_CHECK] = True


def omp_num_threads() -> str:
    """The variable as the user set it. Importing Paddle turns a list such as `4,2` into 1."""
    setting = ENVIRONMENT.get("OMP_NUM_THREADS", "")
    if setting == "1":  # Paddle may have been imported first. Linux still has the original.
        with contextlib.suppress(OSError):
            for entry in Path("/proc/self/environ").read_bytes().split(b"\0"):
                name, _, original = os.fsdecode(entry).partition("=")
                if name == "OMP_NUM_THREADS" and "," in original:
                    return original
    return setting
