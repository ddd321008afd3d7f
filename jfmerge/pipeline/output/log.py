"""jfmerge.log, to which every run in a folder is appended.

The log's SHA-256 is kept in a file beside it. If someone else has written to the log, jfmerge
writes to a hidden file instead, until publishing has kept the other under a numbered name.
"""

import hashlib
import os
import platform
import re
import socket
import sys
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from jfmerge import __version__
from jfmerge.formats.files import blamed_on
from jfmerge.pipeline.output.names import LOG, LOG_ASIDE, LOG_DIGEST, RECORD
from jfmerge.pipeline.output.record_file import has_unsealed_record
from jfmerge.records.text import decode_text
from jfmerge.store.files import Stamp, bytes_of, is_plain_file, stamp_of, write_durably
from jfmerge.store.permissions import OPEN, Readers, common_readers, readers_of_one

_LIBRARIES = ("numpy", "scipy", "numba", "gemmi", "cupy", "dask", "distributed", "dask_cuda")
_BEGINNING = re.compile(r"^(?=[-\d]+ [:\d]+ job (\w+): jfmerge )", re.MULTILINE)


class JobLog:
    """Writes the log at `path`, or nothing if that is None. It never raises OSError."""

    def __init__(self, path: Path | None, readers: Readers = OPEN) -> None:
        self._path, self._readers = path, readers
        self._digest = hashlib.sha256()
        self._stamp: Stamp | None = None
        """The log's stamp after the last line that was written here."""
        self._writing = threading.RLock()

    def begin(
        self, job: str, command: str, inputs: Sequence[object], options: Mapping[str, Any]
    ) -> None:
        """Writes the first lines of an attempt."""
        self.line(f"job {job}: jfmerge {__version__} on Python {platform.python_version()}")
        self.line(f"host: {socket.gethostname()}, process {os.getpid()}")
        self.line(f"command: {command}")
        for item in inputs:
            self.line(f"input: {item}")
        self.line(f"options: {dict(options)}")

    def libraries(self) -> None:
        """Writes the versions of the libraries that this process has imported."""
        loaded = [sys.modules[name] for name in _LIBRARIES if name in sys.modules]
        self.line(", ".join(f"{module.__name__} {module.__version__}" for module in loaded))

    def line(self, text: str) -> None:
        """Appends one line, after the date and time."""
        self.block(stamped(text))

    def block(self, text: str) -> None:
        """Appends text as it is, and a newline."""
        if (path := self._path) is None:
            return
        data = (text + "\n").encode(errors="replace")
        # A log that cannot be written must not hide the error that it would have reported.
        with self._writing, suppress(OSError):
            if (self._stamp is None or self._stamp != stamp_of(path)) and not self._take_over(path):
                self._make_writable(aside := path.with_name(LOG_ASIDE))
                self._append(aside, data)
                return
            self._extend(path, data)

    def restrict(self, readers: Readers) -> None:
        """Closes the log to all but `readers`, from the next line on.

        A log is never opened wider, since its earlier runs stay in it.
        """
        with self._writing:
            self._readers, self._stamp = readers, None

    def adopt(self) -> None:
        """Gives a digest to a log of version 0.1.0, which only the old record's time identifies."""
        if self._path is not None and not (path := self._path.with_name(LOG_DIGEST)).exists():
            content = _own_content(self._path) or b""
            write_durably(path, hashlib.sha256(content).hexdigest().encode(), self._readers)

    def _take_over(self, path: Path) -> bool:
        """Prepares to append to the log. Returns False if someone else has written to it."""
        if (content := _own_content(path)) is None:
            return False
        for each in (path, path.with_name(LOG_DIGEST)):
            self._make_writable(each)
        self._digest = hashlib.sha256(content)
        if aside := bytes_of(path.with_name(LOG_ASIDE)):
            self._extend(path, aside)
            path.with_name(LOG_ASIDE).unlink()
        return True

    def _make_writable(self, path: Path) -> None:
        """Replaces a file with a copy, if this job cannot both restrict it and append to it."""
        if (content := bytes_of(path)) is None:
            return
        # A file's other name is someone's copy, which must not grow.
        if path.stat().st_nlink == 1 and self._readers.admits_owner_of(path):
            with suppress(PermissionError):
                self._readers.restrict(path)
                if os.access(path, os.W_OK):
                    return
        readers = common_readers([self._readers, readers_of_one(path)], path.parent)
        write_durably(path, content, readers, path.with_name(f"{LOG_ASIDE}.partial"))

    def _extend(self, path: Path, data: bytes) -> None:
        after, self._stamp = self._digest.copy(), None
        after.update(data)
        # Either digest is accepted, since the process may be killed before the line is written.
        both = f"{self._digest.hexdigest()}\n{after.hexdigest()}\n".encode()
        descriptor = os.open(path.with_name(LOG_DIGEST), os.O_WRONLY | os.O_CREAT, 0o666)
        try:
            self._readers.restrict(descriptor)
            os.write(descriptor, both)
            self._append(path, data)
            os.pwrite(descriptor, f"{after.hexdigest()}\n".encode(), 0)
        finally:
            os.close(descriptor)
        self._digest, self._stamp = after, stamp_of(path)

    def _append(self, path: Path, data: bytes) -> None:
        with suppress(FileExistsError):
            self._readers.create(path).close()
        self._readers.restrict(path)
        size = path.stat().st_size
        try:
            with path.open("ab") as file:
                file.write(data)
        except OSError:
            os.truncate(path, size)
            raise


class RelayedLog(JobLog):
    """Passes its text to the process that writes the log."""

    def __init__(self, send: Callable[[str], None]) -> None:
        super().__init__(None)
        self._send = send

    def block(self, text: str) -> None:
        self._send(text)


def stamped(text: str) -> str:
    """Returns a line of the log: the text after the local date and time."""
    return f"{time.strftime('%Y-%m-%d %H:%M:%S')} {text}"


def is_log_foreign(folder: Path) -> bool:
    """Returns whether the folder has a jfmerge.log that someone else wrote or changed."""
    return _own_content(folder / LOG) is None


def log_of_job(path: Path, job: str) -> str:
    """Returns the part of the log that a job's attempts wrote; empty if it has not begun."""
    with blamed_on(path):
        files = [each for each in (path, path.with_name(LOG_ASIDE)) if is_plain_file(each)]
        texts = [decode_text(each.read_bytes()) for each in files]
    text = "".join(each.removesuffix("\n") + "\n" for each in texts if each)
    _, *pieces = _BEGINNING.split(text)
    return "".join(
        text for name, text in zip(pieces[::2], pieces[1::2], strict=True) if name == job
    )


def _own_content(path: Path) -> bytes | None:
    """Returns the log's content: empty if there is none yet, and None if someone else has written
    it.
    """
    if (content := bytes_of(path)) is None:
        return None if os.path.lexists(path) else b""
    if digests := bytes_of(path.with_name(LOG_DIGEST)):
        return content if hashlib.sha256(content).hexdigest().encode() in digests else None
    # Version 0.1.0 kept no digest, and wrote its record after its last line.
    record = path.with_name(RECORD)
    is_older = has_unsealed_record(path.parent) and path.stat().st_mtime <= record.stat().st_mtime
    return content if is_older and _BEGINNING.match(decode_text(content[:200])) else None
