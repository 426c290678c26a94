"""The artifact: a compiled program as data, and its form as a zip file."""

import json
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from oarlock.graph import DType, Location, Node, Symbol
from oarlock.ops.calls import called_name
from oarlock.ops.primitives import Array

_VERSION = 1
_ALIGNMENT = 64


class DeclaredTensor(NamedTuple):
    """An input or an output in a signature. A size that varies is the text of its formula."""

    dtype: DType
    shape: list[int | str]
    strides: list[int | str] | None = None  # None is row-major and dense.
    is_number: bool = False


class FailureSite(NamedTuple):
    message: str
    location: Location | None
    is_fatal: bool = False


class HostCallSite(NamedTuple):
    """A call that the client makes. It gets the node's inputs, and then the symbols as numbers."""

    node: Node
    symbols: list[Symbol]


@dataclass(frozen=True)
class Artifact:
    """Code, constants and signature. It holds no address, and needs only the runtime's routines."""

    llvm_ir: str
    objects: list[bytes]
    constants: list[Array]
    inputs: list[DeclaredTensor]
    outputs: list[DeclaredTensor]
    failures: list[FailureSite]  # By status minus one.
    host_calls: list[HostCallSite]


def write_artifact(artifact: Artifact, path: Path) -> None:
    """Stores an artifact. One with host calls is refused, since only Paddle can make them."""
    if names := sorted({called_name(site.node) for site in artifact.host_calls}):
        raise ValueError(f"the program cannot stand alone: Paddle runs its {', '.join(names)}")
    manifest = {
        "version": _VERSION,
        "objects": len(artifact.objects),
        "constants": [(array.dtype.str, array.shape) for array in artifact.constants],
        "inputs": artifact.inputs,
        "outputs": artifact.outputs,
        "failures": artifact.failures,
    }
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("manifest.json", json.dumps(manifest))
        archive.writestr("program.ll", artifact.llvm_ir)
        for number, code in enumerate(artifact.objects):
            archive.writestr(f"objects/{number}.o", code)
        for number, array in enumerate(artifact.constants):
            archive.writestr(f"constants/{number}", array.tobytes())


def read_artifact(path: Path) -> Artifact:
    with zipfile.ZipFile(path) as archive:
        manifest = json.loads(archive.read("manifest.json"))
        if manifest["version"] != _VERSION:
            raise ValueError(f"{path} is an artifact of version {manifest['version']}")
        inputs, outputs = (
            [DeclaredTensor(DType(dtype), *rest) for dtype, *rest in manifest[side]]
            for side in ("inputs", "outputs")
        )
        constants = [
            aligned_array(archive.read(f"constants/{number}"), dtype, shape)
            for number, (dtype, shape) in enumerate(manifest["constants"])
        ]
        failures = [
            FailureSite(message, location and Location(*location), is_fatal)
            for message, location, is_fatal in manifest["failures"]
        ]
        objects = [archive.read(f"objects/{number}.o") for number in range(manifest["objects"])]
        llvm_ir = archive.read("program.ll").decode()
    return Artifact(llvm_ir, objects, constants, inputs, outputs, failures, [])


def aligned_array(data: bytes, dtype: str, shape: tuple[int, ...]) -> Array:
    """An array of these bytes, aligned as packed matrices are."""
    room = np.empty(len(data) + _ALIGNMENT, np.uint8)
    start = -room.ctypes.data % _ALIGNMENT
    room[start : start + len(data)] = np.frombuffer(data, np.uint8)
    return np.ndarray(shape, dtype, room, start)
