"""Examines programs in a forked child, so that a dead or stuck process is a finding too."""

import mmap
import multiprocessing
import signal
from typing import NamedTuple

from fuzz.confinement import confine
from fuzz.engines import Outcome, examine, prepare
from fuzz.program import Program
from fuzz.shrinking import shrunk
from fuzz.writing import program_of

MOST_SECONDS, MOST_EAGER_SECONDS = 60, 3
"""Of CPU time, for one program. Eager never ends on some."""
MOST_ADDED_MEMORY = 4 * 2**30
_STUCK = f"died: {signal.strsignal(signal.SIGPROF)}"


class Finding(NamedTuple):
    program: Program
    fault: str

    def __str__(self):
        comment = f"{self.program.engine}: {self.fault}".replace("\n", "\n# ")
        return f"# {comment}\n{self.program.script()}"


class Child:
    """Forks again only after a death. It is given a seed or a program."""

    def __init__(self):
        self.process, self.is_past_eager = None, mmap.mmap(-1, 1)

    def _note(self):
        self.is_past_eager[0] = True
        signal.setitimer(signal.ITIMER_PROF, MOST_SECONDS)

    def _serve(self, pipe):
        self.pipe.close()
        confine(MOST_ADDED_MEMORY)
        while True:
            work = pipe.recv()
            signal.setitimer(signal.ITIMER_PROF, MOST_EAGER_SECONDS)
            self.is_past_eager[0] = False
            pipe.send(program_of(work) if isinstance(work, int) else examine(work, self._note))

    def ask(self, work):
        if self.process is None:
            self.pipe, theirs = multiprocessing.Pipe()
            forking = multiprocessing.get_context("fork")
            self.process = forking.Process(target=self._serve, args=(theirs,), daemon=True)
            self.process.start()
            theirs.close()
        self.pipe.send(work)
        try:
            return self.pipe.recv()
        except EOFError:
            self.process.join()
            code, self.process = self.process.exitcode, None
        if not self.is_past_eager[0]:
            return Outcome(counts=("eager died",))
        return Outcome(f"died: {signal.strsignal(-code) if code < 0 else code}")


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
