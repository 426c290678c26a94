"""Replaces a set of files as a transaction: readers get all of the old ones or all of the new.

The new files are staged in a hidden journal folder beside their targets. The old files then move
into that folder, the main file first, and the new ones move out of it, the main file last. That
last rename is the commit. Until then other programs find no main file, `committed_files` gives the
old files from the journal, and the next writer puts them back.
"""

import contextlib
import errno
import hashlib
import os
import shutil
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

_JOURNAL_SUFFIX = ".oarlock-save"
_LONGEST_LABEL = 40  # In characters, so that a hidden name fits wherever its file's does.
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP)  # Some network file systems.


@dataclass(frozen=True)
class _Journal:
    """The part of a transaction that is in one folder. Symbolic links can lead it into several."""

    path: Path

    def staged(self, name: str = "") -> Path:
        return self.path / "new" / name

    def old(self, name: str = "") -> Path:
        return self.path / "old" / name

    def added(self, name: str = "") -> Path:
        """An empty file for each new one that replaces none."""
        return self.path / "added" / name

    def create(self) -> None:
        for folder in (self.path, self.staged(), self.old(), self.added()):
            folder.mkdir(exist_ok=True)

    def begin(self, staged_main: Path, main: Path) -> None:
        paths = (os.path.relpath(path, self.path) for path in (staged_main, main))
        with (self.path / "main").open("wb") as file:
            file.write(b"\0".join(map(os.fsencode, paths)))
            file.flush()
            os.fsync(file.fileno())
        _sync(self.staged(), self.added(), self.path)

    def uncommitted_main(self) -> Path | None:
        """The main file, if files may have moved and nothing has been written in its place."""
        try:
            paths = map(os.fsdecode, (self.path / "main").read_bytes().split(b"\0"))
            staged, main = (Path(os.path.normpath(self.path / path)) for path in paths)
            return main if staged.exists() and not main.exists() else None
        except (OSError, ValueError):
            return None

    def undo(self) -> dict[str, Path | None]:
        """Where the old file of each name is, or None if there was none."""
        added: dict[str, Path | None] = dict.fromkeys(_names(self.added()))
        return added | {name: self.old(name) for name in _names(self.old())}


class Replacement:
    """A transaction. Those that name the same file, or a link to it, wait for each other."""

    def __init__(self, folder: Path, name: str) -> None:
        self.folder = folder
        self._path = _real(folder / name)
        self._targets: list[Path] = []

    def __enter__(self) -> Self:
        self.folder.mkdir(parents=True, exist_ok=True)
        with contextlib.ExitStack() as stack:
            with _naming(self._path):
                lock = self._journal(self._path.parent).path.with_suffix(".oarlock-lock")
                stack.enter_context(_locked(lock))
            self._recover()
            stack.callback(self._recover)
            self._exit = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._exit.close()

    def write(
        self, name: str, pieces: Iterable[bytes | memoryview], like: Path | None = None
    ) -> dict[str, Any]:
        """Stages a file, with the owner and mode of the one that it replaces, or of `like`.

        Gives the length and the SHA-256 of what was written.
        """
        shown, digest = self.folder / name, hashlib.sha256()
        target = _real(shown)
        if target.is_dir():
            raise IsADirectoryError(f"cannot write {shown}: it is a folder")
        if os.path.lexists(target) and not target.is_file():
            raise FileExistsError(f"cannot write {shown}: it is not a regular file")
        journal, like = self._journal(target.parent), like or target
        mode = 0o600 if like.exists() else 0o666
        with _naming(shown):
            journal.create()
            staged = journal.staged(target.name)
            with open(staged, "xb", opener=lambda path, flags: os.open(path, flags, mode)) as file:
                if like.exists():
                    _copy_access(like, staged)
                for piece in pieces:
                    digest.update(piece)
                    file.write(piece)
                file.flush()
                os.fsync(file.fileno())
                self._targets.append(target)
                return {"bytes": file.tell(), "sha256": digest.hexdigest()}

    def commit(self, retired: Sequence[str] = ()) -> None:
        """Puts the staged files in place, and deletes `retired`. The last one written is main.

        A retired link goes after the commit. Its target stays, since others may use it.
        """
        *others, main = self._targets
        paths = [_real(self.folder) / name for name in retired]
        links = [path for path in paths if path.is_symlink()]
        targets = dict.fromkeys([main, *(x for x in paths if x not in links), *others[::-1]])
        journals = {target: self._journal(target.parent) for target in targets}
        if len(targets) > 1:  # One rename is atomic.
            for journal in set(journals.values()):
                journal.create()
            for target in others:
                if not target.exists():
                    journals[target].added(target.name).touch()
            for journal in set(journals.values()):
                journal.begin(journals[main].staged(main.name), main)
            _move([(x, journals[x].old(x.name)) for x in targets if x.is_file()])
        _move([(journals[target].staged(target.name), target) for target in self._targets])
        for link in links:
            link.unlink(missing_ok=True)

    def _journal(self, folder: Path) -> _Journal:
        key = hashlib.sha256(os.fsencode(os.path.relpath(self._path, folder))).hexdigest()[:8]
        return _Journal(folder / f".{self._path.name[:_LONGEST_LABEL]}.{key}{_JOURNAL_SUFFIX}")

    def _recover(self) -> None:
        """Rolls back what is not committed, and clears the journals. It may be cut short too."""
        links = (Path(x) for x in _entries(self.folder) if x.is_symlink())
        folders = {_real(self.folder), self._path.parent, *(_real(x).parent for x in links)}
        journals = [x for x in map(self._journal, folders) if os.path.isdir(x.path)]
        moves = []
        for journal in journals:
            if main := journal.uncommitted_main():
                for name, old in journal.undo().items():
                    target = journal.path.with_name(name)
                    if old:
                        moves.append((target == main, old, target))
                    else:
                        target.unlink(missing_ok=True)
        _move([(old, target) for _, old, target in sorted(moves)])
        for journal in journals:
            shutil.rmtree(journal.path, ignore_errors=True)


def committed_files(folder: Path) -> dict[str, Path]:
    """For each file of a folder, the path to read it at. It takes no lock and writes nothing."""
    undone: dict[Path, dict[str, Path | None]] = {}

    def undo_in(folder: Path) -> dict[str, Path | None]:
        if folder not in undone:
            journals = [_Journal(folder / x) for x in _names(folder) if x.endswith(_JOURNAL_SUFFIX)]
            undos = [journal.undo() for journal in journals if journal.uncommitted_main()]
            undone[folder] = {name: old for undo in undos for name, old in undo.items()}
        return undone[folder]

    sources: dict[str, Path | None] = {}
    for entry in _entries(folder):
        sources[entry.name] = path = folder / entry.name
        if entry.is_symlink():
            target = _real(path)
            sources[entry.name] = undo_in(target.parent).get(target.name, path)
    sources |= undo_in(_real(folder))
    return {name: path for name, path in sources.items() if path and os.path.isfile(path)}


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return []


def _names(folder: Path) -> list[str]:
    with contextlib.suppress(PermissionError):  # A link may lead to a folder that is not listable.
        return [entry.name for entry in _entries(folder)]
    return []


@contextlib.contextmanager
def _naming(path: Path) -> Iterator[None]:
    """Has an error name the user's file, and not a hidden one."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


def _copy_access(source: Path, target: Path) -> None:
    """Copies the owner, group, mode and access list, as far as user and file system allow."""
    status = source.stat()
    if hasattr(os, "chown"):
        for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
            with contextlib.suppress(OSError):
                os.chown(target, owner, group)
    with contextlib.suppress(OSError):
        shutil.copystat(source, target)
        os.utime(target)


def _move(moves: Sequence[tuple[Path, Path]]) -> None:
    """Renames files. The first and the last keep their place in the order across a power loss."""
    for group in (moves[:1], moves[1:-1], moves[1:][-1:]):
        for source, target in group:
            os.replace(source, target)
        _sync(*{path.parent for move in group for path in move})


def _sync(*folders: Path) -> None:
    for folder in folders:
        with contextlib.suppress(OSError):  # Not every system can.
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


if sys.platform == "win32":
    import msvcrt

    def _acquire(descriptor: int) -> None:
        while True:  # Each try waits for ten seconds.
            try:
                return msvcrt.locking(descriptor, msvcrt.LK_LOCK, 1)
            except OSError as error:
                if error.errno != errno.EDEADLOCK:
                    raise

    def _release(descriptor: int, path: Path) -> None:
        msvcrt.locking(descriptor, msvcrt.LK_UNLCK, 1)
        os.close(descriptor)
        with contextlib.suppress(OSError):  # It stays if a waiter has it open.
            path.unlink()

else:
    import fcntl

    def _acquire(descriptor: int) -> None:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise

    def _release(descriptor: int, path: Path) -> None:
        with contextlib.suppress(OSError):
            path.unlink()
        with contextlib.suppress(OSError):  # A forked child may have the descriptor too.
            fcntl.flock(descriptor, fcntl.LOCK_UN)
        os.close(descriptor)


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """A lock between threads and processes that leaves no file behind, and that a kill releases."""
    while True:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            _acquire(descriptor)
            with contextlib.suppress(FileNotFoundError):  # Its last holder has deleted it.
                if os.path.samestat(os.fstat(descriptor), path.stat()):
                    break
        except BaseException:
            os.close(descriptor)
            raise
        os.close(descriptor)
    try:
        yield
    finally:
        _release(descriptor, path)
