"""The disk cache of compiled code. On any error there, the code is compiled again.

An entry is encrypted under its description, which is not stored. So only a process that has the
same graph, with all its constants, can read what was compiled from it.
"""

import contextlib
import hashlib
import hmac
import os
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from pathlib import Path

import numpy as np

MOST_BYTES = 2**28
_SHARDS = 16  # Each keeps to its share of the limit, so a write looks at few files.
_LEAST_ENTRY = 2**15  # What an entry counts for, which bounds their number too.
_DIGEST = hashlib.sha256().digest_size
_is_writing = ContextVar("is_writing", default=True)


def cached(description: str, build: Callable[[], bytes]) -> bytes:
    """The stored bytes, or else `build()`. The description must hold all that they depend on."""
    if (code := read(description)) is None:
        write(description, code := build())
    return code


def is_enabled() -> bool:
    return _folder() is not None


def is_writing() -> bool:
    return _is_writing.get()


@contextlib.contextmanager
def writing(is_allowed: bool) -> Iterator[None]:
    """Sets whether what this thread compiles meanwhile is stored."""
    token = _is_writing.set(is_allowed)
    try:
        yield
    finally:
        _is_writing.reset(token)


def read(description: str) -> bytes | None:
    if folder := _folder():
        with contextlib.suppress(OSError):
            return _read(*_entry(folder, description))
    return None


def write(description: str, code: bytes) -> None:
    if is_writing() and (folder := _folder()) and len(code) + _DIGEST <= MOST_BYTES // _SHARDS:
        path, key = _entry(folder, description)
        seal = _seal(key, code)
        with contextlib.suppress(OSError):
            _write(path, seal + _cipher(key, seal, code))
            _prune(path.parent)


def _entry(folder: Path, description: str) -> tuple[Path, bytes]:
    key = hashlib.sha256(description.encode(errors="surrogatepass")).digest()
    name = hashlib.sha256(key).digest()
    return folder / "code" / f"{name[0] % _SHARDS:x}" / name.hex(), key


def _folder() -> Path | None:
    if (chosen := os.environ.get("OARLOCK_CACHE_DIR")) is not None:
        return Path(chosen) if chosen else None
    variable, usual = {
        "win32": ("LOCALAPPDATA", "~/AppData/Local"),
        "darwin": ("XDG_CACHE_HOME", "~/Library/Caches"),
    }.get(sys.platform, ("XDG_CACHE_HOME", "~/.cache"))
    bases = map(Path, (os.environ.get(variable, ""), os.path.expanduser(usual)))
    return next((base / "oarlock" for base in bases if base.is_absolute()), None)


def _seal(key: bytes, code: bytes) -> bytes:
    return hmac.digest(key, code, "sha256")


def _cipher(key: bytes, seal: bytes, data: bytes) -> bytes:
    """A stream cipher, which is its own inverse. The seal is its synthetic nonce."""
    stream = hashlib.shake_256(key + seal).digest(len(data))
    return (np.frombuffer(data, np.uint8) ^ np.frombuffer(stream, np.uint8)).tobytes()


def _read(path: Path, key: bytes) -> bytes | None:
    """Reads an entry. It will be run, so it is refused if another user could have written it."""
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        if os.name == "posix" and (status.st_uid != os.geteuid() or status.st_mode & 0o022):
            return None
        seal = file.read(_DIGEST)
        code = _cipher(key, seal, file.read())
    if seal != _seal(key, code):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return code


def _write(path: Path, contents: bytes) -> None:
    """Writes an entry atomically: other processes see all of it or none."""
    for folder in (path.parent.parent, path.parent):
        folder.mkdir(0o700, parents=True, exist_ok=True)
    descriptor, draft = tempfile.mkstemp(dir=path.parent)
    try:
        with open(descriptor, "wb") as file:
            file.write(contents)
        os.replace(draft, path)
    except OSError:
        os.unlink(draft)
        raise


def _prune(shard: Path) -> None:
    """Evicts the least recently used entries of a shard that is over its limit."""
    entries = [(path.stat(), path) for path in shard.iterdir()]
    room = MOST_BYTES // _SHARDS
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime_ns):
        room -= max(status.st_size, _LEAST_ENTRY)
        if room < 0:
            path.unlink(missing_ok=True)
