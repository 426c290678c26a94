"""Runs trials in forked children, so that a dead process is an outcome like any other."""

import collections
import json
import os
import re
import signal
import sys
import tempfile
import time
import traceback
import warnings

import paddle
from trials import NoReference, Trials

TRIALS = ("values", "gradients", "sizes", "saved")
FAULTS = ("wrong", "error", "dead")

_MOST_SECONDS = 180  # A trial takes less than a second, unless it hangs.
_SWITCHES = re.compile(r"\b(set|enable|disable|use)_(?!value|state|device)\w+\(|register_kl")


def _refuse_outside(event, args):
    if event.startswith(("socket.", "urllib.", "subprocess.", "os.system", "os.exec")):
        raise PermissionError(f"an example may not use {event}")


def _attempt(trial):
    signal.alarm(_MOST_SECONDS)
    start = time.process_time()
    try:
        outcome = trial()
    except NoReference as error:
        outcome = {"verdict": "no reference", "detail": str(error)}
    except Exception as error:
        verdict = "wrong" if isinstance(error, AssertionError) else "error"
        outcome = {"verdict": verdict, "detail": traceback.format_exc()}
    return outcome | {"seconds": time.process_time() - start}


def _work(jobs, send):
    sys.addaudithook(_refuse_outside)
    paddle.disable_signal_handler()  # It can hang on a damaged heap.
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    warnings.simplefilter("ignore")
    sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    for descriptor in (1, 2):
        os.dup2(sys.stdout.fileno(), descriptor)
    for example, trial in jobs:
        send(_attempt(lambda: getattr(Trials(example, send), trial)()))  # noqa: B023
        if _SWITCHES.search(example.source):  # What it has switched must not reach the next.
            return


def _fork(jobs, folder):
    """The outcomes of the first few jobs: at least one, and as many as one child gets through."""
    reader, writer = os.pipe()
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        child = os.fork()
    if not child:
        try:
            os.chdir(folder)
            with open(writer, "w") as pipe:
                _work(jobs, lambda message: print(json.dumps(message), file=pipe, flush=True))
            os._exit(0)
        finally:
            os._exit(1)
    os.close(writer)
    running = "oarlock"
    with open(reader) as pipe:
        for message in map(json.loads, pipe):
            if isinstance(message, str):
                running = message
            else:
                yield message
    if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
        verdict = "no reference" if running == "eager" else "dead"
        yield {"verdict": verdict, "detail": f"{running} ended with status {status}"}


def outcomes(jobs):
    """Yields each job, a pair of an example and the name of a trial, with its outcome."""
    waiting = collections.deque(jobs)
    with tempfile.TemporaryDirectory() as folder:
        while waiting:
            for outcome in _fork(list(waiting), folder):
                yield waiting.popleft(), outcome
