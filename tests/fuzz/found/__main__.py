"""Examines each program of this folder, and prints the outcomes as JSON."""

import importlib
import json
from pathlib import Path

from fuzz.engines import prepare
from fuzz.program import EXPORTS
from fuzz.search import Examiner

prepare()
child, outcomes = Examiner(), {}
for path in Path(__file__).parent.glob("[!_]*.py"):
    module = importlib.import_module(f"fuzz.found.{path.stem}")
    engine = module.program.engine
    expected = {"engine": engine, "is_whole": getattr(module, "is_whole", engine not in EXPORTS)}
    outcomes[path.stem] = child.ask(module.program)._asdict() | expected
print(json.dumps(outcomes))
