"""`verify`: which runs to make, and what their differences mean."""

import copy
from dataclasses import dataclass
from typing import Any, Literal

from oarlock.api.engine import Engine
from oarlock.api.explaining.report import Report, quoted_line, report_of
from oarlock.api.isolated_engine import CallTarget
from oarlock.api.observer import Observer
from oarlock.api.verifying.capture_faults import EagerLog, GraphLog, wrong_taping, wrong_value
from oarlock.api.verifying.code_faults import Bisection, Culprit, OpByOp
from oarlock.api.verifying.comparing import mismatches, sensitivity
from oarlock.api.verifying.snapshots import MADE_UP
from oarlock.api.verifying.trials import GRADIENT, RAISED, Outcome, Trials, run_eagerly
from oarlock.graph import Location
from oarlock.host import jit
from oarlock.runtime.program import Backend

_MOST_LISTED = 5

Stage = Literal["capture", "code generation", "eager"]


@dataclass(frozen=True, repr=False)
class Verdict:
    """The result of `verify`. True if the compiled call did all that the eager call did."""

    differences: dict[str, str]  # How each thing differs, by what it is.
    stage: Stage | None  # Which is at fault. "eager" means that two eager runs differ already.
    op: str | None
    location: Location | None
    _evidence: str
    _summary: str

    def __bool__(self) -> bool:
        return not self.differences

    def __repr__(self) -> str:
        lines = [self._summary]
        if self.op:
            lines.append(f"  First at `{self.op}`" + f", {self.location}" * bool(self.location))
            lines += [*quoted_line(self.location, "    "), f"    {self._evidence}."]
        listed = list(self.differences.items())[:_MOST_LISTED]
        lines += [f"  {what[0].upper()}{what[1:]}: {how}." for what, how in listed]
        rest = len(self.differences) - len(listed)
        return "\n".join(lines + [f"  And {rest} more."] * (rest > 0))


def verify(callable: Any, /, *args: Any, **kwargs: Any) -> Verdict:
    """Runs the call eagerly and compiled, and names the first op and line at which they differ.

    `callable` is a Layer or a function, compiled or not. Results, gradients, writes to tensors and
    to Python objects, and what is printed all count. Each run is undone, so the state stays as if
    no call had been made. If both runs raise the same kind of error, so does this.
    """
    trials = Trials(CallTarget(callable), args, kwargs)
    was_enabled = jit.is_enabled()
    jit.set_enabled(False)  # Compiled functions within the call are eager in the eager runs.
    try:
        return _Verification(trials).verdict()
    finally:
        jit.set_enabled(was_enabled)


class _Verification:
    def __init__(self, trials: Trials) -> None:
        self.trials, self.name = trials, trials.subject.name
        self.eager = trials.first()
        self.slack: dict[str, float] = {}

    def verdict(self) -> Verdict:
        engine = self._engine(Observer())
        compiled = self.trials.run(engine.run)
        unsteady: dict[str, str] = {}
        if self._differences(compiled):
            unsteady = self._differences(self.trials.run(run_eagerly))
            steady = {what: x for what, x in self.eager.values.items() if what not in unsteady}
            self.slack |= sensitivity(steady, lambda x: self.trials.run(run_eagerly, x).values)
        gaps = self._differences(compiled)
        if any(what.startswith(("`result", RAISED)) for what in unsteady):
            summary = f"{self.name}: two eager runs differ already, so nothing can be told"
            return Verdict(gaps, "eager", None, None, "", summary)
        # State such as a time stamp differs in every run, and says nothing.
        if not (differences := {what: how for what, how in gaps.items() if what not in unsteady}):
            if self.eager.error:
                raise self.eager.error
            summary = self._agreement(report_of(engine))
            skipped = f"\n  Not compared, since eager runs differ too: {', '.join(unsteady)}."
            return Verdict({}, None, None, None, "", summary + skipped * bool(unsteady))
        graphs = GraphLog()
        replayed = self._differences(self._replay(graphs)).keys() & differences.keys()
        stage: Stage = "capture" if replayed else "code generation"
        culprit = self._in_capture(graphs, replayed) if stage == "capture" else self._in_code()
        summary = f"{self.name}: compiled differs from eager, by a fault of {stage}"
        if compiled.error and not self.eager.error:
            differences[RAISED] += f" ({compiled.error})"
        op, location, evidence = culprit or (None, None, "")
        return Verdict(differences, stage, op, location, evidence, summary)

    def _engine(self, observer: Observer, backend: Backend | None = None) -> Engine:
        """A fresh engine, in which what varied while the function was in use varies too."""
        engine = self.trials.subject.engine(observer, backend)
        history = self.trials.subject.compiled._engine._entry.history
        for key, seen in list(history.items()):
            engine._entry.history[key] = copy.copy(seen) if type(seen) is list else seen
        return engine

    def _replay(self, observer: Observer) -> Outcome:
        return self.trials.run(self._engine(observer, "paddle").run)

    def _differences(self, other: Outcome) -> dict[str, str]:
        differences = mismatches(self.eager.values, other.values, self.slack)
        return {what: how for what, how in differences.items() if MADE_UP not in how}

    def _in_capture(self, graphs: GraphLog, differences: set[str]) -> Culprit | None:
        log = EagerLog(self.trials.snapshot.tensors.values())
        tensors = self.trials.run(log.call).tensors
        if ends := [tensors[what] for what in differences if what in tensors]:
            return wrong_value(log, graphs, ends)
        if any(what.startswith((GRADIENT, "`stop_gradient`")) for what in differences):
            return wrong_taping(log, graphs, tensors.values())
        return None

    def _in_code(self) -> Culprit | None:
        for search in OpByOp(), Bisection():
            self._replay(search)
            if search.culprit:
                return search.culprit
        return None

    def _agreement(self, report: Report) -> str:
        tensors = len({id(x) for x in self.eager.tensors.values()})
        gradients = sum(what.startswith(GRADIENT) for what in self.eager.values)
        counts = f"graphs: {len(report.graphs)}, breaks: {len(report.breaks)}"
        counts += f", tensors compared: {tensors}, gradients compared: {gradients}"
        return f"{self.name}: compiled agrees with eager ({counts})"
