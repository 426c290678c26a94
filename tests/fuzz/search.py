"""Examines programs in a forked child, so that a dead or stuck process is a finding too."""

import signal
from typing import NamedTuple

from harness.forks import Child, Died, confine

from fuzz.engines import Outcome, examine, prepare
from fuzz.program import Program
from fuzz.shrinking import shrunk
from fuzz.writing import program_of

MOST_SECONDS, MOST_EAGER_SECONDS = 60, 3
"""Of CPU time, for one program. Eager never ends on some."""
MOST_ADDED_MEMORY = 4 * 2**30
_STUCK = "died: SIGPROF"


class Finding(NamedTuple):
    program: Program
    fault: str

    def __str__(self):
        comment = f"{self.program.engine}: {self.fault}".replace("\n", "\n# ")
        return f"# {comment}\n{self.program.script()}"


class Examiner:
    """A child that is given a seed to write from, or a program to examine."""

    def __init__(self):
        self._child = Child(self._work, lambda: confine(MOST_ADDED_MEMORY))

    def _pass_eager(self):
        self._child.reach(1)
        signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)

    def _work(self, work):
        signal.setitimer(signal.ITIMER_PROF, MOST_EAGER_SECONDS)
        return program_of(work) if isinstance(work, int) else examine(work, self._pass_eager)

    def ask(self, work):
        try:
            return self._child.ask(work)
        except Died as death:
            return (
                Outcome(f"died: {death}") if self._child.stage else Outcome(counts=("eager died",))
            )


def try_seed(writer, child, seed):
    """What the writer tries and throws away may spoil its heap, so another child examines."""
    program = writer.ask(seed)
    return try_program(child, program) if isinstance(program, Program) else (program.counts, None)


def try_program(child, program):
    """The words to count, and a finding or None."""
    outcome = child.ask(program)
    if outcome.fault is None:
        return outcome.counts, None
    if outcome.fault == _STUCK:  # Each try at shrinking would take as long.
        return ("findings",), Finding(program, outcome.fault)
    faults = [outcome.fault]

    def goes_wrong(candidate):
        fault = child.ask(candidate).fault
        is_alike = fault is not None and fault.split(":")[0] == faults[0].split(":")[0]
        faults.extend([fault] * is_alike)
        return is_alike

    small = shrunk(program, goes_wrong)
    return ("findings",), Finding(small, faults[-1])


def replay(program):
    """Runs a program that the fuzzer has printed, in this process."""
    prepare()
    print(program.source())
    outcome = examine(program)
    print(outcome)
    raise SystemExit(outcome.fault is not None)
