"""Training on one process or many. Every name that is not listed here is private."""

from oarlock.distributed.model import DistModel, to_static

__all__ = ["DistModel", "to_static"]
