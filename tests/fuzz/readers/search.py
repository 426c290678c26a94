"""Tries a range of seeds."""

import contextlib
import gc
import tempfile
from pathlib import Path
from random import Random

import oarlock
from fuzz.readers.damage import case_of
from fuzz.readers.trial import CaseExaminer, Stage, write

SHARES = {Stage.INSPECT: 0.1, Stage.EAGER_CALL: 1, Stage.COMPILED_CALL: 0.04, Stage.PROGRAM: 0.05}
"""Of the cases. Compiling takes as long as reading dozens."""


def warm_up(models):
    """What is done once in a process is then done before the fork, and counts against no cap."""
    with tempfile.TemporaryDirectory() as folder:
        write(models[0].files, Path(folder))
        oarlock.load(folder)(*models[0].inputs)
    gc.freeze()  # Or each child would copy every page that holds an object.


def search(models, seeds, shares=SHARES):
    """Gives each seed with its case and its outcome."""
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(CaseExaminer(folder)) as child:
        for seed in seeds:
            case, random = case_of(seed, models), Random(f"stages {seed}")
            stages = [stage for stage, share in shares.items() if random.random() < share]
            yield seed, case, child.examine(case, stages)
