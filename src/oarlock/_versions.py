"""Refuses, at import, a Python or a Paddle that the compiler would misread."""

import os
import sys
import warnings

PYTHONS = ((3, 11), (3, 12), (3, 13))
PADDLE = (3, 3)
ENVIRONMENT = dict(os.environ)
"""The environment as it was before importing Paddle wrote defaults into it."""


def check_python() -> None:
    if sys.implementation.name != "cpython" or sys.version_info[:2] not in PYTHONS:
        running = f"{sys.implementation.name} {sys.version_info[0]}.{sys.version_info[1]}"
        raise ImportError(f"oarlock needs CPython 3.11, 3.12 or 3.13, and this is {running}")


def check_paddle() -> None:
    # Paddle says this on import, of a tool that only its C++ extensions use.
    warnings.filterwarnings("ignore", "No ccache found", UserWarning, "paddle")
    try:
        import paddle
    except ModuleNotFoundError as error:
        if error.name != "paddle":
            raise
        raise ImportError("oarlock needs PaddlePaddle 3.3, which is not installed") from None
    if paddle.__version__.split(".")[:2] != [str(part) for part in PADDLE]:
        raise ImportError(f"oarlock needs PaddlePaddle 3.3, and this is {paddle.__version__}")


check_python()
check_paddle()
