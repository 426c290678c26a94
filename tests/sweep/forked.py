"""Runs trials in forked children, so that a dead process is an outcome like any other."""

import os
import re
import sys
import tempfile
import time
import traceback

from harness.forks import Child, Died, confine
from trials import NoReference, Trials

TRIALS = ("values", "gradients", "sizes", "saved")
FAULTS = ("wrong", "error", "dead")

_MOST_SECONDS = 180  # A trial takes less than a second, unless it hangs.
_SIDES = ("oarlock", "eager")
_SWITCHES = re.compile(r"\b(set|enable|disable|use)_(?!value|state|device)\w+\(|register_kl")


def _refuse_outside(event, args):
    if event.startswith(("socket.", "urllib.", "subprocess.", "os.system", "os.exec")):
        raise PermissionError(f"an example may not use {event}")


def _attempt(trial):
    start = time.process_time()
    try:
        outcome = trial()
    except NoReference as error:
        outcome = {"verdict": "no reference", "detail": str(error)}
    except Exception as error:
        verdict = "wrong" if isinstance(error, AssertionError) else "error"
        outcome = {"verdict": verdict, "detail": traceback.format_exc()}
    return outcome | {"seconds": time.process_time() - start}


def outcomes(jobs):
    """Yields each job, a pair of an example and the name of a trial, with its outcome."""

    def prepare():
        os.chdir(folder)
        confine()
        sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115
        sys.addaudithook(_refuse_outside)

    def announce(side):
        child.reach(_SIDES.index(side))

    def work(example, trial):
        return _attempt(lambda: getattr(Trials(example, announce), trial)())

    with tempfile.TemporaryDirectory() as folder, Child(work, prepare) as child:
        for example, trial in jobs:
            try:
                outcome = child.ask(example, trial, seconds=_MOST_SECONDS)
            except Died as death:
                side = _SIDES[child.stage]
                verdict = "no reference" if side == "eager" else "dead"
                outcome = {"verdict": verdict, "detail": f"{side} died: {death}"}
            if _SWITCHES.search(example.source):  # What it has switched must not reach the next.
                child.close()
            yield (example, trial), outcome
