"""Finds a model's files from a path as people give it."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from oarlock.formats.atomic import committed_files
from oarlock.formats.errors import MissingFileError, ModelFileError
from oarlock.formats.files import foreign

PROGRAM_SUFFIXES = (".json", ".pdmodel")
WEIGHTS_SUFFIX = ".pdiparams"
KEPT_SUFFIX = ".pdmodel.weights"
"""Where a save keeps the weights of a `.pdmodel`, when it takes the name of their file."""
SEPARATE = "__model__"
"""The prefix of a model whose weights have a file each, and the whole name of Paddle 1's."""


def as_path(path: Any, what: str = "path") -> Path:
    if not isinstance(path, str | bytes | os.PathLike):
        raise TypeError(f"{what} must be a str or a pathlib.Path, not {type(path).__name__}")
    if not os.fsdecode(path):
        raise ValueError(f"{what} is empty")
    return Path(os.path.expanduser(os.fsdecode(path)))


def without_suffix(name: str) -> str:
    stem, suffix = os.path.splitext(name)
    return stem if suffix in (*PROGRAM_SUFFIXES, WEIGHTS_SUFFIX) else name


def prefix_to_save(path: Any) -> Path:
    prefix = as_path(path)
    if os.fsdecode(path).endswith(("/", os.sep)) or prefix.name in ("", ".."):
        raise ValueError(f"path must end in a file prefix, as in 'folder/model', not be {path!r}")
    return prefix.with_name(without_suffix(prefix.name))


@dataclass(frozen=True)
class ModelPaths:
    """Where a model's files are. A name from a file is only ever looked up in `files`."""

    folder: Path
    prefix: str
    suffix: str
    files: dict[str, Path]  # What the folder holds, and where to read each file.
    weights: Path | None  # The weights of `forward`, if the caller named them.

    @property
    def main(self) -> Path | None:
        name = self.prefix + self.suffix
        return self.folder / name if name in self.files else None

    def named(self, name: str) -> Path:
        if name not in self.files:
            raise MissingFileError(f"{name!r:.300} is missing from {self.folder}")
        return self.folder / name

    def source(self, path: Path) -> Path:
        """Where to read a file. A save that is not complete may have moved it."""
        files = self.files if path.parent == self.folder else committed_files(path.parent)
        return files.get(path.name, path)

    def methods(self) -> dict[str, Path]:
        """The files that are named like the programs of further methods."""
        start = self.prefix + "."
        return {
            method: self.folder / name
            for name in sorted(self.files)
            if name.startswith(start) and name.endswith(self.suffix)
            if (method := name[len(start) :].removesuffix(self.suffix)).isidentifier()
            if name != self.prefix + self.suffix
        }


def locate(given: Any, model_filename: Any = None, params_filename: Any = None) -> ModelPaths:
    path = as_path(given)
    home = path if path.is_dir() else path.parent
    weights = params_filename and home / as_path(params_filename, "params_filename")
    if weights and weights.name not in committed_files(weights.parent):
        raise MissingFileError(f"the weights file {weights} does not exist")
    if model_filename is not None and path.is_dir():
        path = path / as_path(model_filename, "model_filename")
    files = committed_files(path.parent)
    prefix = without_suffix(path.name)
    options = [(path.name, suffix) for suffix in PROGRAM_SUFFIXES]
    if not path.name.endswith(WEIGHTS_SUFFIX):
        options.insert(0 if prefix != path.name else 2, (prefix, path.name[len(prefix) :]))
    options += [(prefix, suffix) for suffix in PROGRAM_SUFFIXES]
    for stem, suffix in options:
        if stem + suffix in files:
            return ModelPaths(path.parent, stem, suffix, files, weights)
    if path.is_dir():
        return _in_folder(path, weights)
    without_forward = ModelPaths(path.parent, prefix, ".json", files, weights)
    if without_forward.methods():
        return without_forward
    problem = f"there is no model at {path}: neither {prefix}.json nor {prefix}.pdmodel exists"
    if SEPARATE + ".json" in files:
        problem += f". A model with separate parameters is loaded by its folder, {path.parent}"
    raise MissingFileError(problem + _unsupported(x for x in files if Path(x).stem == prefix))


def _in_folder(folder: Path, weights: Path | None) -> ModelPaths:
    files = committed_files(folder)
    programs = {
        without_suffix(name): name
        for name in sorted(files, reverse=True)  # So that a .json wins over a .pdmodel.
        if name.endswith(".pdmodel") or name == SEPARATE or _is_program(name, files)
    }
    mains = [stem for stem in programs if stem.rpartition(".")[0] not in programs]
    if not mains:
        raise MissingFileError(f"there is no model in the folder {folder}{_unsupported(files)}")
    if len(mains) > 1:
        listed = ", ".join(sorted(mains))
        raise ModelFileError(f"the folder {folder} holds several models, so name one: {listed}")
    return ModelPaths(folder, mains[0], programs[mains[0]][len(mains[0]) :], files, weights)


def _is_program(name: str, files: dict[str, Path]) -> bool:
    """Whether a file is a program. Folders of models hold other JSON too, such as vocabularies."""
    stem, suffix = os.path.splitext(name)
    if suffix != ".json":
        return False
    return stem + WEIGHTS_SUFFIX in files or b'"base_code"' in files[name].read_bytes()


def _unsupported(names: Iterable[str]) -> str:
    """A sentence on a file of another format that may have been meant."""
    name = min((name for name in names if name.endswith(foreign.SUFFIXES)), default=None)
    return f". {name} has an unsupported format" if name else ""
