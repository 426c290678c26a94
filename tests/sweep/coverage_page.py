"""Runs the whole sweep, and rewrites `shortfalls.json` and docs/reference/coverage.md."""

import collections
import json
import os
import sys
import textwrap
from pathlib import Path

from docstrings import examples
from forked import FAULTS, TRIALS, outcomes

from oarlock.ops.formulas import op_def
from oarlock.ops.registry import OP_DEFS

SHORTFALLS = Path(__file__).with_name("shortfalls.json")
PAGE = Path(__file__).parents[2] / "docs" / "reference" / "coverage.md"
MARK = "<!-- The rest is generated. -->\n"


def shortfalls():
    """For each trial, the verdict on each example that is known not to be whole."""
    return json.loads(SHORTFALLS.read_text())


def share_captured(verdicts, everything=False):
    """How many examples are whole, and out of how many."""
    counted = [x for x in examples() if not x.exclusion and (everything or not x.beyond_graphs)]
    found = collections.Counter(verdicts.get(example.name, "whole") for example in counted)
    return found["whole"], len(counted) - found["no reference"]


def _shortfalls_of(results):
    """What falls short in its values is listed only there."""
    found = {trial: {} for trial in TRIALS}
    for trial in TRIALS:
        for name, outcome in sorted(results[trial].items()):
            fine = ("whole",) if trial == "values" else ("whole", "no reference")
            if outcome["verdict"] not in fine and name not in found["values"]:
                found[trial][name] = outcome["verdict"]
    return found


def _listed(names):
    names = sorted({name.partition("#")[0].removeprefix("paddle.") for name in names})
    return ", ".join(f"`{name}`" for name in names)


def _paragraph(names):
    return textwrap.fill(_listed(names), 100) + "\n"


def _grouped(verdicts, key):
    groups = collections.defaultdict(list)
    for example in examples():
        if verdicts.get(example.name, "no reference") != "no reference":
            groups[key(example, verdicts[example.name])].append(example.name)
    return sorted(groups.items())


def _counts(results, known):
    skipped = collections.Counter(x.exclusion for x in examples() if x.exclusion)
    reasons = ", ".join(f"{why} ({count})" for why, count in skipped.most_common())
    failing = [*known["values"].values()].count("no reference")
    yield "## Counts\n"
    yield textwrap.fill(
        f"Of {len(examples())} examples, {failing} fail in eager. Another {skipped.total()} are"
        f" skipped, each because it {reasons}.",
        100,
    )
    yield "\n| Examples | Run in eager | Captured whole | Share |\n|---|---|---|---|"
    for label, everything in [("All", True), ("Without those that break by design", False)]:
        whole, count = share_captured(known["values"], everything)
        yield f"| {label} | {count} | {whole} | {whole / count:.1%} |"
    yield "\n| Trial | Tried | Whole | Broken or refused | Wrong | Error | Dead |"
    yield "|---" * 7 + "|"
    for trial in TRIALS:
        found = collections.Counter(outcome["verdict"] for outcome in results[trial].values())
        tried, faults = found.total() - found["no reference"], [found[name] for name in FAULTS]
        row = trial, tried, found["whole"], tried - found["whole"] - sum(faults), *faults
        yield f"| {' | '.join(map(str, row))} |"


def _lists(results, known):
    hosted = {
        name for outcome in results["values"].values() for name in outcome.get("host_calls", ())
    }
    yield "\n## Native\n\nThese kernels have a formula, by their names in `paddle._C_ops`.\n"
    yield _paragraph(name for name, definition in OP_DEFS.items() if definition.formula)
    yield "These of them were host calls for the dtype or the arguments of some example.\n"
    yield _paragraph(name for name in hosted if op_def(name).formula)
    yield "## Host calls\n\nThese kernels of the examples stay in the graph, and run on Paddle.\n"
    yield _paragraph(name for name in hosted if not op_def(name).formula)
    yield "## Breaks\n\nThe break may come from another line of the example than the name's own.\n"
    yield "| Cause | In the example of |\n|---|---|"
    for cause, names in _grouped(
        known["values"], lambda x, verdict: x.beyond_graphs or f"`{verdict.split()[-1]}`"
    ):
        yield f"| {cause} | {_listed(names)} |"
    yield "\nThese are whole as they stand, and not in another trial.\n"
    yield "| Trial | The example of |\n|---|---|"
    for trial in TRIALS[1:]:
        yield f"| {trial} | {_listed(known[trial])} |"


def write(results):
    known = _shortfalls_of(results)
    SHORTFALLS.write_text(json.dumps(known, indent=1) + "\n")
    lines = [*_counts(results, known), *_lists(results, known)]
    PAGE.write_text(PAGE.read_text().partition(MARK)[0] + MARK + "\n" + "\n".join(lines) + "\n")


def main():
    os.environ.update(OARLOCK_CHECKED="1", OARLOCK_CACHE_DIR="")
    results = {trial: {} for trial in TRIALS}
    jobs = [(x, trial) for x in examples() if not x.exclusion for trial in TRIALS]
    for (example, trial), outcome in outcomes(jobs):
        results[trial][example.name] = outcome
        if outcome["verdict"] in FAULTS:
            print(example.name, trial, outcome["verdict"], outcome["detail"], file=sys.stderr)
    write(results)


if __name__ == "__main__":
    main()
