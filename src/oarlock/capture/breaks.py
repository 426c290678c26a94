"""Why a trace has to stop, and what the user can do about it."""

from dataclasses import dataclass

from oarlock.graph import Location

REMEDIES = {
    "tensor-to-python": "Keep the computation in tensors, or move this line out of the function.",
    "varying-value": "Compute this with tensor ops, or from values that are known before the call.",
    "unknown-function": "Move the call out of the compiled function, or write it in Python.",
    "unsupported-op": "Move the op out of the compiled function.",
    "unsupported-code": "Move this code out of the compiled function.",
    "outside-state": "Pass the data as tensors, lists, dicts or plain objects.",
    "aliased-write": "Write to a copy (`clone()`), or use the op that is not in place.",
    "overlapping-inputs": "Pass tensors that do not share memory.",
    "autograd-state": "Do this before or after the compiled call.",
    "gradient-varies": "Use every parameter on every path, or clear gradients to zeros.",
    "paths-disagree": "Give it the same structure on every path.",
    "force-dynamic": "Remove the `force_dynamic` mark to compile it.",
    "raises": "None is needed: the line runs eagerly so that the error is eager's own.",
    "too-large": "Compile a smaller part, such as the body of the loop.",
    "recompile-limit": "Pass what changes as a tensor or a number, or keep it the same.",
    "graph-failed": "None is needed if the call raises. Otherwise keep tensor sizes in step.",
    "cache-miss": "None is needed: calls that find the result in the cache do not break.",
    "nan-check": "Turn `FLAGS_check_nan_inf` off to run compiled code.",
    "not-exportable": "Compute it with other ops, or outside the saved model.",
    "internal-error": "Please report this. The code runs eagerly, so its result is right.",
}

HARMLESS = frozenset({"raises", "overlapping-inputs", "gradient-varies", "cache-miss"})
"""These depend on the call rather than on the code, so `full_graph=True` lets them pass."""


@dataclass(frozen=True)
class Break:
    """A place where compiled code stops and Python takes a step."""

    name: str
    reason: str
    location: Location | None

    @property
    def remedy(self) -> str:
        return REMEDIES[self.name]

    def __str__(self) -> str:
        where = f" at {self.location}" if self.location else ""
        return f"[{self.name}]{where}: {self.reason}. {self.remedy}"


class HintBreak(Break):
    """A break that another hint for a size from data might avoid."""


class ConversionError(RuntimeError):
    """The code cannot be captured as one graph, and one graph was asked for."""

    def __init__(self, cause: Break) -> None:
        super().__init__(cause)
        self.cause = cause


class Unsupported(Exception):
    """The call at hand cannot be traced. It has changed nothing, and must run for real."""

    def __init__(self, name: str, reason: str) -> None:
        assert name in REMEDIES, name
        super().__init__(reason)
        self.name, self.reason = name, reason


class GuessRefused(Unsupported):
    """A kernel raises on sizes of which some were guessed: they come from data, or from a spec."""

    def __init__(self, name: str, reason: str, is_from_data: bool) -> None:
        super().__init__(name, reason)
        self.is_from_data = is_from_data


def will_raise(reason: str) -> Unsupported:
    return Unsupported("raises", reason)
