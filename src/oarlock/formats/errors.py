"""What goes wrong in reading a model, and in writing one."""

from oarlock.capture.breaks import Break, ConversionError
from oarlock.graph import Location


class ModelFileError(ValueError):
    """A file is damaged, or holds what cannot be run. The message names it."""


class MissingFileError(ModelFileError, FileNotFoundError):
    """A file of the model is missing. It is a ValueError too, as in `paddle.jit.load`."""


class Malformed(Exception):
    """What is wrong with a file, from code that does not know the file's name."""


def not_exportable(reason: str, location: Location | None) -> ConversionError:
    return ConversionError(Break("not-exportable", reason, location))
