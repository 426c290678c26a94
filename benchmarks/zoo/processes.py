"""Runs jobs on models, each in a forked process of its own, with the network refused."""

from __future__ import annotations

import argparse
import gc
import multiprocessing
import os
import re
import signal
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import models
import more_models
from models import Model
from reference import Mismatch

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
    known = [x for name, own in LISTS.items() if args.models in (name, "all") for x in own]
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


def fork(target: Callable[..., None], *values: Any) -> tuple[Any, Connection]:
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    process = context.Process(target=target, args=(*values, writer))
    process.start()
    writer.close()
    return process, reader


def job_process(
    job: Job, model: Model, task: str, args: argparse.Namespace, folder: str, pipe: Connection
) -> None:
    """Sends None once the eager reference exists, then whether it passed, and a detail."""
    os.setpgid(0, 0)
    log_to(args, f"{model.name}.{task}")
    try:
        pipe.send((True, job(model, task, args, folder, lambda: pipe.send(None))))
    except Exception as error:
        sys.excepthook(*sys.exc_info())
        pipe.send((False, describe(error)))


def supervise(job: Job, model: Model, task: str, args: argparse.Namespace) -> Verdict:
    if (task == "train" and not model.trains) or (task == "onnx" and model.is_random):
        return Verdict("n/a")
    with tempfile.TemporaryDirectory() as folder:
        process, reader = fork(job_process, job, model, task, args, folder)
        blame = "BROKEN"
        try:
            while reader.poll(args.timeout):
                if (message := reader.recv()) is not None:
                    return Verdict("pass" if message[0] else blame, message[1])
                blame = "FAIL"
            return Verdict(blame, f"TIMEOUT after {args.timeout:g}s")
        except EOFError:
            process.join(5)
            return Verdict(blame, f"CRASH, exit code {process.exitcode}")
        finally:
            try:  # The child's own group holds it and any compiler that it started.
                os.killpg(process.pid, signal.SIGKILL)
            except ProcessLookupError:
                process.kill()
            process.join()


def package_process(
    job: Job, own: list[Model], tasks: Sequence[str], args: argparse.Namespace, pipe: Connection
) -> None:
    """Packages patch Paddle when imported, so each gets a process. Sends a row for each model."""
    log_to(args, own[0].package)
    sys.addaudithook(refuse_network)
    try:
        models.import_package(own[0].package)
    except Exception as error:
        sys.excepthook(*sys.exc_info())
        for _ in own:
            pipe.send([Verdict("BROKEN", f"import: {describe(error)}")] * len(tasks))
        return
    gc.freeze()
    for model in own:
        pipe.send([supervise(job, model, task, args) for task in tasks])


def rows(
    job: Job, chosen: list[Model], tasks: Sequence[str], args: argparse.Namespace
) -> Iterator[tuple[Model, list[Verdict]]]:
    """Each model, with the verdict of each task."""
    if args.logs:
        args.logs.mkdir(parents=True, exist_ok=True)
    for package in dict.fromkeys(model.package for model in chosen):
        own = [model for model in chosen if model.package == package]
        process, reader = fork(package_process, job, own, tasks, args)
        for model in own:
            try:
                yield model, reader.recv()
            except EOFError:
                yield model, [Verdict("BROKEN", "the package's process died")] * len(tasks)
        process.join()
