"""Runs jobs on models, each in a forked process of its own, with the network refused."""

from __future__ import annotations

import argparse
import contextlib
import gc
import os
import re
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import models
import more_models
from models import Model
from reference import Mismatch

sys.path.append(str(Path(__file__).parents[2] / "tests"))
from harness.forks import Child, Died

Job = Callable[[Model, str, argparse.Namespace, str, Callable[[], None]], Any]
"""Takes a model, a task, the options, a folder, and what to call once eager's part is done."""

LISTS = {"core": models.MODELS, "more": more_models.MODELS}
words = partial(str.split, sep=",")


class Verdict(NamedTuple):
    kind: str  # pass, n/a, FAIL if the engine is at fault, or BROKEN if eager is.
    detail: Any = None

    def __str__(self) -> str:
        return self.kind if self.detail is None else f"{self.kind}({self.detail})"


def new_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--models", choices=[*LISTS, "all"], default="core")
    parser.add_argument("--only", type=words, default=[""], help="parts of the names of models")
    parser.add_argument("--timeout", type=float, default=300, help="seconds for one job")
    parser.add_argument("--logs", type=Path, help="folder for each job's output and traceback")
    return parser


def chosen_models(parser: argparse.ArgumentParser, args: argparse.Namespace) -> list[Model]:
    known = [x for name in LISTS if args.models in (name, "all") for x in LISTS[name]]
    chosen = [model for model in known if any(word in model.name for word in args.only)]
    if not chosen:
        parser.error("--only matches none of " + ", ".join(model.name for model in known))
    return chosen


def describe(error: BaseException) -> str:
    if isinstance(error, Mismatch):
        return f"WRONG {error}"
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [""]
    causes = [line for line in lines if re.match(r"[\w.]*(Error|Exception): |\(\w+\) ", line)]
    kind = f"{type(error).__name__}: "
    return (kind + (causes[-1] if causes else lines[0]).removeprefix(kind))[:200]


def refuse_network(event: str, _args: tuple[Any, ...]) -> None:
    if event in ("socket.connect", "socket.getaddrinfo", "socket.gethostbyname"):
        raise PermissionError("the zoo may not use the network")


def log_to(args: argparse.Namespace, name: str) -> None:
    log = os.open(
        Path(args.logs, f"{name}.log") if args.logs else os.devnull,
        os.O_WRONLY | os.O_CREAT | os.O_TRUNC,
    )
    for stream in (1, 2):
        os.dup2(log, stream)


def supervise(job: Job, model: Model, task: str, args: argparse.Namespace) -> Verdict:
    if (task == "train" and not model.trains) or (task == "onnx" and model.is_random):
        return Verdict("n/a")

    def blame() -> str:
        return "FAIL" if child.stage else "BROKEN"

    def work() -> Verdict:
        os.setpgid(0, 0)
        log_to(args, f"{model.name}.{task}")
        try:
            return Verdict("pass", job(model, task, args, folder, lambda: child.reach(1)))
        except Exception as error:
            sys.excepthook(*sys.exc_info())
            return Verdict(blame(), describe(error))

    with tempfile.TemporaryDirectory() as folder, Child(work) as child:
        group = child.start()  # It holds the child and any compiler that it started.
        try:
            return child.ask(seconds=args.timeout)
        except Died as death:
            if death.code is None:
                return Verdict(blame(), f"TIMEOUT after {args.timeout:g}s")
            return Verdict(blame(), f"CRASH, exit code {death.code}")
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(group, signal.SIGKILL)


def enter_package(package: str, args: argparse.Namespace) -> str | None:
    """Imports a package into this process. Gives the reason if that fails."""
    log_to(args, package)
    sys.addaudithook(refuse_network)
    try:
        models.import_package(package)
    except Exception as error:
        sys.excepthook(*sys.exc_info())
        return f"import: {describe(error)}"
    gc.freeze()
    return None


def rows(
    job: Job, chosen: list[Model], tasks: Sequence[str], args: argparse.Namespace
) -> Iterator[tuple[Model, list[Verdict]]]:
    """Each model, with the verdict of each task."""
    if args.logs:
        args.logs.mkdir(parents=True, exist_ok=True)
    enter = cache(partial(enter_package, args=args))

    def row(position: int) -> list[Verdict]:
        if failure := enter(chosen[position].package):
            return [Verdict("BROKEN", failure)] * len(tasks)
        return [supervise(job, chosen[position], task, args) for task in tasks]

    for package in dict.fromkeys(model.package for model in chosen):
        with Child(row) as child:  # Packages patch Paddle when imported, so each gets a process.
            for position, model in enumerate(chosen):
                if model.package != package:
                    continue
                try:
                    yield model, child.ask(position)
                except Died:
                    yield model, [Verdict("BROKEN", "the package's process died")] * len(tasks)
