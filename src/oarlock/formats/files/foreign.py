"""Recognises the files of other formats that people bring, so that none is called damaged."""

import re
from pathlib import Path

from oarlock.formats.errors import Malformed

_STATE = "Build the Layer, give it these weights, and `save` it"
_READS = "oarlock reads Paddle's `.json` and `.pdmodel` programs"
_UNPACK = "Unpack it first"

# What a file starts with, what it is, and what to do. No program of Paddle's starts so.
_SIGNATURES = [
    (rb"\x80[\x02-\x05]", "a pickle, such as the `.pdparams` of `paddle.save`", _STATE),
    (rb".{4}\0{4}\{", "a safetensors file", _STATE),
    (rb"PK\x03\x04", "a ZIP archive, such as a file of PyTorch, Keras or NumPy", _READS),
    (rb"\x1f\x8b\x08|\xfd7zXZ|BZh[1-9]|.{257}ustar", "an archive", _UNPACK),
    (rb"GGUF", "a GGUF model", _READS),
    (rb"\x89HDF", "an HDF5 file", _READS),
    (rb"\x93NUMPY", "a NumPy array", _READS),
    (rb".{4}TFL3", "a TensorFlow Lite model", _READS),
    (rb".{4}ORTM", "a model of ONNX Runtime", _READS),
    (rb"<\?xml", "an XML file, such as a model of OpenVINO", _READS),
    (rb"version https://git-lfs", "a Git LFS pointer", "Fetch the file with `git lfs pull`"),
    # Its IR version, and then a producer, a domain, a version, a doc string or the graph.
    (rb"\x08[\x03-\x1f][\x12\x1a\x22\x28\x32\x3a]", "an ONNX model", _READS),
]
_BY_SUFFIX = {
    ".pb": "a TensorFlow model",
    ".nb": "a Paddle Lite model",
    ".mlmodel": "a Core ML model",
    ".caffemodel": "a Caffe model",
    ".engine": "a TensorRT engine",
}
_LONGEST_SIGNATURE = 512
SUFFIXES = (".onnx", ".pdparams", ".safetensors", ".pt", ".pth", ".gguf", ".h5", ".tflite")
"""The suffixes of the files that may be what someone meant by a prefix or a folder."""


def refuse_other_formats(path: Path) -> None:
    """Raises Malformed for a file in a well-known format that is not Paddle's for models."""
    with path.open("rb") as file:
        start = file.read(_LONGEST_SIGNATURE)
    for signature, kind, remedy in _SIGNATURES:
        if re.match(signature, start, re.S):
            raise Malformed(f"it is {kind}, which is an unsupported format. {remedy}")
    is_paddles = re.match(rb"\0{4}|\n.{1,5}\x08\0\x10\xff", start, re.S)  # Weights, or block 0.
    if path.suffix in _BY_SUFFIX and not is_paddles:
        kind = _BY_SUFFIX[path.suffix]
        raise Malformed(f"it is named as {kind}, which is an unsupported format. {_READS}")
