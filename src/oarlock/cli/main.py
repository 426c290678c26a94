"""Reads the command line, and reports any failure as one line."""

import argparse
import os
import subprocess
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import NoReturn

import oarlock
from oarlock._versions import ENVIRONMENT
from oarlock.api.saving.writers import DEFAULT_OPSET
from oarlock.cli.bench import bench
from oarlock.cli.convert import convert
from oarlock.cli.inspect import inspect

_RUN_USAGE = "oarlock run (SCRIPT | -m MODULE | -c CODE) [ARGUMENT ...]"
_STARTUP = str(Path(__file__).with_name("startup"))


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"oarlock: error: {message} (see `{self.prog} --help`)\n")


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = text.rpartition("=")
    parts = sizes.replace("x", ",").split(",") if sizes else []
    if not name or not all(part.strip().isdecimal() for part in parts):
        raise argparse.ArgumentTypeError(f"{text!r} is not like image=1,3,224,224")
    return name, tuple(map(int, parts))


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="oarlock", description="Runs PaddlePaddle scripts, and works with saved models."
    )
    parser.add_argument("--version", action="version", version=f"oarlock {oarlock.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    def command(action: object, name: str, summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary)
        sub.add_argument("model", metavar="MODEL", help="a prefix, a .json, a .pdmodel or a folder")
        sub.set_defaults(action=action)
        return sub

    inspecting = command(inspect, "inspect", "list a model's inputs, outputs, ops and weights")
    converting = command(convert, "convert", "write a model as .json or .onnx, and check it")
    timing = command(bench, "bench", "time a model beside Paddle Inference")
    converting.add_argument("out", metavar="OUT", help="a path that ends in .json or .onnx")
    converting.add_argument("--opset", type=int, default=DEFAULT_OPSET, help="ONNX's opset version")
    converting.add_argument(
        "--no-check", dest="checks", action="store_false", help="do not run the two models"
    )
    timing.add_argument("--seconds", type=float, default=2.0, help="how long to time each engine")
    for sub in (converting, timing):
        sub.add_argument(
            "--shape",
            dest="shapes",
            type=_shape,
            action="append",
            default=[],
            metavar="NAME=1,3,224,224",
            help="the shape of the sample for an input with free sizes; may be repeated",
        )
    for sub in (inspecting, timing):
        sub.add_argument("--json", dest="as_json", action="store_true", help="print JSON")
    summary = "run a Python program, and its children, with oarlock behind paddle.jit"
    running = commands.add_parser("run", help=summary, description=summary, usage=_RUN_USAGE)
    running.add_argument("script", metavar="SCRIPT", help="as for python, as is all that follows")
    return parser


@contextmanager
def _quiet() -> Iterator[None]:
    """Silences the process's stdout and stderr, which are not for Paddle's C++ logs."""
    sys.stdout.flush()
    sys.stderr.flush()
    saved = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    try:
        with open(os.devnull, "wb") as nowhere, warnings.catch_warnings(action="ignore"):
            for descriptor in saved:
                os.dup2(nowhere.fileno(), descriptor)
            yield
    finally:
        for descriptor, copy in saved.items():
            os.dup2(copy, descriptor)
            os.close(copy)


def main(arguments: Sequence[str] | None = None) -> int:
    match arguments := sys.argv[1:] if arguments is None else arguments:
        case ["run", first, *_] if not first.startswith("-") or first.startswith(("-m", "-c")):
            return _run(arguments[1:])
        case ["run", first, *_] if first not in ("-h", "--help"):
            _parser().error(f"run takes a script, -m or -c first, not {first!r}")
    options = vars(_parser().parse_args(arguments))
    try:
        with _quiet():
            report = options.pop("action")(**options)
        print(report, flush=True)
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # Python would complain of it again when it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        print(f"oarlock: error: {' '.join(str(error).split()) or repr(error)}", file=sys.stderr)
        return 1
    return 0


def _run(arguments: Sequence[str]) -> int:
    """Becomes `python ARGUMENTS`, so argv, paths, signals and the exit status are Python's own."""
    path = os.pathsep.join(filter(None, [_STARTUP, ENVIRONMENT.get("PYTHONPATH")]))
    command, environment = [sys.executable, *arguments], {**ENVIRONMENT, "PYTHONPATH": path}
    if os.name == "nt":  # There, `exec` returns to the shell at once.
        return subprocess.call(command, env=environment)
    os.execve(sys.executable, command, environment)
