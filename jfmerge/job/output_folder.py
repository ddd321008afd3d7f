"""A folder of results in which files appear whole, and only once all of them are ready."""

import errno
import fcntl
import glob
import json
import os
import shutil
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from jfmerge.errors import NO_ROOM, FolderInUseError, InputError, JfmergeError, ResourceError
from jfmerge.formats.file_content import written_to
from jfmerge.job.interrupts import interrupts_held
from jfmerge.store.shelf import Shelf

STORE = "store.zarr"
SUMMARY = "summary.json"
PREVIOUS_SUMMARY = "summary.previous.json"
LOG = "jfmerge.log"
RECORD = "job.json"
_OF_A_MERGE = ("merged.mtz", "unmerged.mtz", SUMMARY)
_STAGING = ".jfmerge-staging"
_WORK = ".jfmerge"
_LOCK = ".jfmerge-lock"
# Whoever only looks whether a job is running holds the lock for a moment.
_LEAST_PATIENCE = 1.0


class OutputFolder:
    def __init__(self, path: Path, inputs: Sequence[Path] = ()) -> None:
        self.path, self._inputs = path, inputs
        self.staging = path / _STAGING
        self.shelf = Shelf(path / _WORK / "stages")
        self.next_store = path / _WORK / STORE
        """Outlives a job that fails, without replacing the store of the earlier results."""
        self.file_list = path / _WORK / "files.json"
        """Beside the shelf, which a job that does not resume clears."""
        self.closing = ExitStack()
        """Once files move, Ctrl-C waits until the job has recorded its end and left the folder."""

    def listed_files(self) -> dict[str, Any]:
        """The stamps of the files that the last job to finish has left."""
        try:
            return dict(json.loads(self.file_list.read_text(encoding="utf-8")))
        except (OSError, ValueError, TypeError):
            return {}

    def holds_merge(self) -> bool:
        """Whether any file of one is left. A `merged.mtz` alone may be the user's own."""
        listed = self.listed_files()
        if _OF_A_MERGE[0] in listed and any((self.path / name).exists() for name in listed):
            return True
        return all((self.path / name).exists() for name in _OF_A_MERGE)

    def publish(
        self,
        summary: Mapping[str, Any],
        store: Path | None = None,
        stale: Sequence[Path] = (),
        files: Mapping[str, Any] | None = None,
    ) -> None:
        """Moves everything staged into place. A summary never stands beside other runs' files."""
        staged = [*self.staging.iterdir(), *([store] if store else [])]
        inputs = {path.resolve() for path in self._inputs}
        for target in (self.path / item.name for item in self.staging.iterdir()):
            if target.resolve() in inputs:
                raise InputError(
                    f"{target}: an input, which the results would replace; name another folder"
                )
        # All that needs room on the disk comes before the first move.
        ready, listed = self._stage_summary(summary), self.staging / self.file_list.name
        if files is not None:
            self.file_list.parent.mkdir(exist_ok=True)
            listed.write_text(json.dumps(files), encoding="utf-8")
        self.closing.enter_context(interrupts_held())
        for name in (SUMMARY, PREVIOUS_SUMMARY):
            (self.path / name).unlink(missing_ok=True)
        for item in (path for path in stale if path.resolve() not in inputs):
            item.replace(self.staging / f"{item.name}.stale")
        for item in staged:
            replace_path(item, self.path / item.name)
        if files is not None:
            listed.replace(self.file_list)
        ready.replace(self.path / SUMMARY)

    def publish_failure(self, summary: Mapping[str, Any]) -> None:
        """The files of an earlier run stay, and so does its summary, under another name."""
        self.closing.enter_context(interrupts_held())
        shutil.rmtree(self.staging)
        self.staging.mkdir()
        ready = self._stage_summary(summary)
        if _status(self.path / SUMMARY) == "ok":
            (self.path / SUMMARY).replace(self.path / PREVIOUS_SUMMARY)
        ready.replace(self.path / SUMMARY)

    def _stage_summary(self, summary: Mapping[str, Any]) -> Path:
        path = self.staging / SUMMARY
        path.write_text(json.dumps(summary, indent=2, allow_nan=False) + "\n", encoding="utf-8")
        return path


@contextmanager
def open_output(
    path: Path, patience: float = 0, inputs: Sequence[Path] = ()
) -> Iterator[OutputFolder]:
    """Holds the folder against other jobs, and clears up after one that was killed."""
    folder = OutputFolder(path, inputs)
    with folder.closing, ExitStack() as stack:
        with written_to(path):
            path.mkdir(parents=True, exist_ok=True)
            _lock(stack.enter_context((path / _LOCK).open("a")).fileno(), path, patience)
            shutil.rmtree(folder.staging, ignore_errors=True)
            folder.staging.mkdir()
            folder.shelf.sweep()
        stack.callback(shutil.rmtree, folder.staging, ignore_errors=True)
        yield folder


def is_held(path: Path) -> bool:
    """Whether a job is at work in the folder. Without locks that cannot be ruled out."""
    try:
        with (path / _LOCK).open() as lock:
            fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, FileNotFoundError)
    return False


@contextmanager
def writing_aside(path: Path) -> Iterator[None]:
    """As `written_to`, but a full disk is told of `path` and not of the hidden file that met it."""
    try:
        with written_to(path):
            yield
    except JfmergeError as error:
        if isinstance(cause := error.__cause__, OSError) and cause.errno in NO_ROOM:
            raise ResourceError(f"cannot write to {path}: {os.strerror(cause.errno)}") from cause
        raise


@contextmanager
def staged_store(path: Path) -> Iterator[Path]:
    """As `staged_file`, for one writer at a time, who clears up after one that was killed."""
    real = path.resolve()
    lock = real.parent / f".{real.name}{_LOCK}"
    with writing_aside(path), ExitStack() as stack:
        real.parent.mkdir(parents=True, exist_ok=True)
        if path.name == STORE:
            # A job in that folder would replace it.
            _lock(stack.enter_context((path.parent / _LOCK).open("a")).fileno(), path, 0)
        descriptor = stack.enter_context(lock.open("a")).fileno()
        _lock(descriptor, path, 0)
        # The writer before has removed the file that this one waited for.
        if not (lock.exists() and os.path.samestat(os.fstat(descriptor), lock.stat())):
            raise FolderInUseError(f"another job has just written {path}")
        stack.callback(lock.unlink, missing_ok=True)
        for abandoned in real.parent.glob(f".{glob.escape(real.name)}.{'?' * 32}.partial*"):
            remove_path(abandoned)
        with staged_file(real) as new:
            yield new


@contextmanager
def staged_file(path: Path) -> Iterator[Path]:
    """A name to write a file or folder to, which becomes `path` if all goes well."""
    scratch = path.with_name(f".{path.name}.{uuid.uuid4().hex}.partial")
    try:
        with writing_aside(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield scratch
            replace_path(scratch, path)
    finally:
        remove_path(scratch)


def replace_path(new: Path, target: Path) -> None:
    if not (new.is_dir() and target.is_dir()):
        new.replace(target)
        return
    # A rename cannot replace a folder that has files in it.
    old = new.with_name(f"{new.name}.replaced")
    remove_path(old)
    with interrupts_held():
        target.replace(old)
        new.replace(target)
        remove_path(old)


def remove_path(path: Path) -> None:
    """As far as it can be. Of a link, only the link."""
    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        path.unlink()


def _lock(descriptor: int, path: Path, patience: float) -> None:
    deadline = time.monotonic() + max(patience, _LEAST_PATIENCE)
    while True:
        try:
            return fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise FolderInUseError(f"another job is writing to {path}") from None
            time.sleep(0.05)
        except OSError as error:
            # Some network file systems have no locks; a job must still run there.
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
                raise
            return None


def _status(summary: Path) -> str | None:
    try:
        return json.loads(summary.read_text(encoding="utf-8"))["status"]
    except (OSError, ValueError, KeyError, TypeError):
        return None
