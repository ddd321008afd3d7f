"""The ledger through which one user's jfmerge processes share a card, or the host's memory.

It is a small file with a line for each process: the bytes that were promised to its running steps,
and since when it has been waiting for memory. A process owns its line by holding a lock on one
byte, so a killed process leaves nothing behind. A live process rewrites its line several times a
second, and a line that is not rewritten expires, so a suspended process holds nobody up for long.
"""

import fcntl
import os
import stat
import struct
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from glob import escape
from itertools import count
from math import inf
from pathlib import Path
from typing import NamedTuple

EXPIRY_SECONDS = 5.0

# The promised bytes, the start of the wait or 0, and the time of writing.
_LINE = struct.Struct("<qdd")
# Linux's struct flock: type, whence, start, length and pid.
_FLOCK = struct.Struct("hhqqi0q")
_LOCK_SECONDS = 0.5
# A job's workers begin their steps at the same moment, and each holds the lock about so long.
_RETRY_SECONDS = 1e-4
# The lock on the whole ledger is the byte before that of the first line.
_MUTEX = -1


class LedgerLine(NamedTuple):
    """Another process's line. An expired one promises nothing and does not wait."""

    pid: int
    """It is 0 for a process in another PID namespace."""
    promised: int
    """The bytes that its running steps may yet allocate."""
    waiting_since: float
    """When its first waiting step arrived, in Unix time. It is infinite if none waits."""


class Ledger:
    """This process's access to the ledger of one memory. Only `others` is safe for threads."""

    def __init__(self, identity: str) -> None:
        self._file, self._own = _shared_file(identity), 0
        self._is_stuck = False
        if self._file is not None:
            self._own = next(line for line in count() if self._take(line))
            self.write(0, None)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other processes from promising memory between our look at it and our promise."""
        deadline = time.monotonic() + (0 if self._is_stuck else _LOCK_SECONDS)
        while self._file is not None and not self._take(_MUTEX):
            # The holder has been suspended. A promise made twice costs at worst a retry.
            self._is_stuck = time.monotonic() >= deadline
            if self._is_stuck:
                break
            time.sleep(_RETRY_SECONDS)
        else:
            self._is_stuck = False
        try:
            yield
        finally:
            if self._file is not None:
                fcntl.lockf(self._file, fcntl.LOCK_UN, 1, 1 + _MUTEX)

    def write(self, promised: int, waiting_since: float | None) -> None:
        """Sets this process's line, which then holds for `EXPIRY_SECONDS`."""
        if self._file is not None:
            line = _LINE.pack(promised, waiting_since or 0.0, time.time())
            # On a full disk the others are left to see this process as any other program.
            with suppress(OSError):
                os.pwrite(self._file, line, self._own * _LINE.size)

    def others(self, with_idle: bool = False) -> list[LedgerLine]:
        """Returns the other live processes that have a promise or wait, or else all of them."""
        text = b"" if self._file is None else os.pread(self._file, 1 << 16, 0)
        lines = _LINE.iter_unpack(text[: len(text) // _LINE.size * _LINE.size])
        entries, now = [], time.time()
        for line, (promised, since, written) in enumerate(lines):
            if abs(now - written) > EXPIRY_SECONDS:
                promised, since = 0, 0.0
            is_wanted = line != self._own and (promised or since or with_idle)
            if is_wanted and (pid := self._owner(line)) is not None:
                entries.append(LedgerLine(pid, promised, since or inf))
        return entries

    def _take(self, line: int) -> bool:
        assert self._file is not None
        try:
            fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, 1 + line)
        except (BlockingIOError, PermissionError):
            return False
        return True

    def _owner(self, line: int) -> int | None:
        assert self._file is not None
        question = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 1 + line, 1, 0)
        kind, *_, pid = _FLOCK.unpack(fcntl.fcntl(self._file, fcntl.F_GETLK, question))
        return None if kind == fcntl.F_UNLCK else int(pid)


def _shared_file(identity: str) -> int | None:
    """Opens the ledger. Without a private place that has locks, each process decides alone."""
    # Not TMPDIR, which a batch system sets for each job.
    shared = Path("/dev/shm" if Path("/dev/shm").is_dir() else tempfile.gettempdir())
    wanted = Path(os.environ.get("JFMERGE_LEDGER") or shared / f"jfmerge-{os.geteuid()}")
    with suppress(OSError):
        path = _own_folder(wanted) / identity
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        if os.fstat(descriptor).st_uid == os.geteuid():
            fcntl.lockf(descriptor, fcntl.LOCK_UN, 1, 0)
            return descriptor
        os.close(descriptor)
    return None


def _own_folder(wanted: Path) -> Path:
    """Returns `wanted`, or if another user owns it, our first folder whose name begins so."""
    with suppress(FileExistsError):
        wanted.mkdir(0o700)
    if _is_own_folder(wanted):
        return wanted
    prefix = f"{wanted.name}-"
    while not (found := list(filter(_is_own_folder, wanted.parent.glob(f"{escape(prefix)}*")))):
        # A file system that gives new folders to someone else would never end this.
        if not _is_own_folder(made := Path(tempfile.mkdtemp(prefix=prefix, dir=wanted.parent))):
            made.rmdir()
            raise PermissionError(made)
    return min(found)


def _is_own_folder(path: Path) -> bool:
    with suppress(FileNotFoundError):
        status = path.lstat()
        return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid()
    return False
