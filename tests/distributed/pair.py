"""Two rank processes that run the tests marked `on_two_ranks`, one after the other.

As a script, this is one of them: it reads calls from its input and answers each.
"""

import functools
import importlib
import os
import pickle
import select
import subprocess
import sys
import tempfile
import traceback
from pathlib import Path

import pytest

PATIENCE = 300


class Pair:
    def __init__(self):
        from loopback import start_ranks

        self.log = tempfile.TemporaryFile()  # noqa: SIM115
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": self.log}
        self.ranks = start_ranks(2, [__file__], **pipes)

    def call(self, function, kwargs):
        """Each rank's traceback, or None."""
        for rank in self.ranks:
            pickle.dump((function.__module__, function.__name__, kwargs), rank.stdin)
            rank.stdin.flush()
        return [self._answer(rank) for rank in self.ranks]

    def _answer(self, rank):
        try:
            if select.select([rank.stdout], [], [], PATIENCE)[0]:
                return pickle.load(rank.stdout)
        except EOFError:
            pass
        self.log.seek(0)
        return f"no answer:\n{self.log.read().decode(errors='replace')[-3000:]}"

    def close(self):
        for rank in self.ranks:
            rank.kill()
            rank.communicate()
        self.log.close()


@functools.cache
def _shared_pair():
    return Pair()


def close_shared_pair():
    if _shared_pair.cache_info().currsize:
        _shared_pair().close()
        _shared_pair.cache_clear()


def on_two_ranks(test):
    """The test's body runs on both ranks of a job. Its arguments must pickle."""

    @functools.wraps(test)
    def run(**kwargs):
        failures = _shared_pair().call(test, kwargs)
        if any(failures):
            close_shared_pair()  # The ranks may be out of step.
            report = [f"Rank {rank}: {text}" for rank, text in enumerate(failures) if text]
            pytest.fail("\n".join(report), pytrace=False)

    return run


def serve():
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    tests = Path(__file__).parents[1]
    sys.path += [str(tests), str(tests.parent / "benchmarks")]
    importlib.import_module("paddle.distributed").init_parallel_env()
    while sys.stdin.buffer.peek(1):
        module, name, kwargs = pickle.load(sys.stdin.buffer)
        try:
            getattr(importlib.import_module(module), name).__wrapped__(**kwargs)
            failure = None
        except BaseException:
            failure = traceback.format_exc()
        pickle.dump(failure, answers)
        answers.flush()


if __name__ == "__main__":
    serve()
