"""Python imports this at start-up under `oarlock run`, in the script and in all its children.

It waits for the program's own import of Paddle, so that the flags and devices which the program
sets first still count, and a child that never needs Paddle pays nothing. A child may be any Python.
"""

import importlib
import importlib.util
import os
import sys
import warnings


class _SwitchAfterImport:
    """An import hook that calls `install` after Paddle's import, or ours if that began first."""

    def __init__(self) -> None:
        self._is_finding = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if name not in ("paddle", "oarlock") or self._is_finding:
            return None
        self._is_finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_finding = False
        if spec is None or spec.loader is None:
            return spec
        loader, execute = spec.loader, spec.loader.exec_module

        def execute_and_switch(module: object) -> None:
            del loader.exec_module
            sys.meta_path.remove(self)  # type: ignore[arg-type]
            execute(module)  # type: ignore[arg-type]
            _switch()

        loader.exec_module = execute_and_switch  # type: ignore[method-assign]
        return spec


def _switch() -> None:
    try:
        import oarlock
    except ImportError as error:  # A child in another environment.
        warnings.warn(f"{sys.executable} keeps paddle.jit: {error}", RuntimeWarning, stacklevel=1)
    else:
        oarlock.install()


def _make_way() -> None:
    """Leaves `sys.path` as it would have been, and runs the `sitecustomize` that this one hides."""
    folder = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    this_module = sys.modules.pop(__name__)
    try:
        if importlib.util.find_spec(__name__) is not None:
            importlib.import_module(__name__)
    finally:
        sys.modules.setdefault(__name__, this_module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _SwitchAfterImport())  # type: ignore[arg-type]
    _make_way()
