"""`install` and `uninstall`."""

import weakref
from typing import Any

from oarlock import marker
from oarlock.api.conversion import adopted, to_static
from oarlock.api.logs import set_code_level, set_verbosity
from oarlock.api.saving.translated_layer import TranslatedLayer, load
from oarlock.api.saving.writers import save
from oarlock.api.static_function import StaticFunction, enable_to_static
from oarlock.capture.rules.table import replace
from oarlock.host import jit

_REPLACEMENTS: tuple[Any, ...] = (
    *(to_static, StaticFunction, enable_to_static, set_code_level, set_verbosity),
    *(save, load, TranslatedLayer),
    *(getattr(marker, name) for name in (*marker.__all__, "ignore_module")),
)
_twins: weakref.WeakKeyDictionary[Any, StaticFunction] = weakref.WeakKeyDictionary()


def install() -> None:
    """Puts oarlock behind the names of `paddle.jit`, in this process, until `uninstall`.

    Call it before importing code that decorates or that says `from paddle.jit import ...`.
    """
    jit.replace_names({x.__name__: x for x in _REPLACEMENTS}, _call_decorated)


def uninstall() -> None:
    """Gives `paddle.jit` its names back. What oarlock has compiled stays compiled."""
    jit.restore_names()
    _twins.clear()


def _call_decorated(decorated: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Runs what Paddle has decorated. Its own way would look up the names that we replaced."""
    if (twin := _twins.get(decorated)) is None:
        twin = _twins.setdefault(decorated, adopted(decorated))
    return twin(*args, **kwargs)


replace(_call_decorated, jit.call_undecorated)
