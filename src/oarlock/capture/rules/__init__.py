"""What each callable that cannot be followed does to the state of a trace."""

from oarlock.capture.rules import (  # noqa: F401
    autograd,
    autograd_functions,
    backward,
    classes,
    collectives,
    containers,
    conversions,
    environment,
    iteration,
    operators,
    optimizers,
    output,
    settings,
    tables,
    wrappers,
)
