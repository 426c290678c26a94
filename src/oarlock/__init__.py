"""A compiler for PaddlePaddle programs. Every name that is not listed here is private."""

from oarlock import _versions  # noqa: F401 - First, since all that follows relies on its check.

# isort: split
from oarlock import distributed, marker
from oarlock.api.cache import RecompileLimitWarning
from oarlock.api.conversion import to_static
from oarlock.api.explaining.report import explain
from oarlock.api.logs import set_code_level, set_verbosity
from oarlock.api.saving.translated_layer import TranslatedLayer, load
from oarlock.api.saving.writers import export_onnx, save
from oarlock.api.static_function import StaticFunction, enable_to_static
from oarlock.api.switch import install, uninstall
from oarlock.api.verifying.verdict import verify
from oarlock.capture.breaks import ConversionError
from oarlock.marker import ignore_module, not_to_static
from oarlock.runtime.platform import get_num_threads, set_num_threads

__version__ = "0.1.0"
__all__ = [
    "ConversionError",
    "RecompileLimitWarning",
    "StaticFunction",
    "TranslatedLayer",
    "distributed",
    "enable_to_static",
    "explain",
    "export_onnx",
    "get_num_threads",
    "ignore_module",
    "install",
    "load",
    "marker",
    "not_to_static",
    "save",
    "set_code_level",
    "set_num_threads",
    "set_verbosity",
    "to_static",
    "uninstall",
    "verify",
]
