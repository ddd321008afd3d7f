"""jfmerge.log. Each run in a folder is appended to it."""

import os
import platform
import re
import socket
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from jfmerge import __version__
from jfmerge.errors import InputError

_LIBRARIES = ("numpy", "scipy", "numba", "gemmi", "cupy", "dask", "distributed", "dask_cuda")
_BEGINNING = re.compile(r"^(?=[-\d]+ [:\d]+ job (\w+): jfmerge )", re.MULTILINE)


class JobLog:
    def __init__(self, path: Path | None) -> None:
        self._path = path

    def begin(
        self, job: str, command: str, inputs: Sequence[object], options: Mapping[str, Any]
    ) -> None:
        self.line(f"job {job}: jfmerge {__version__} on Python {platform.python_version()}")
        self.line(f"host: {socket.gethostname()}, process {os.getpid()}")
        self.line(f"command: {command}")
        for item in inputs:
            self.line(f"input: {item}")
        self.line(f"options: {dict(options)}")

    def libraries(self) -> None:
        """Those that this process has loaded, and so has used."""
        loaded = [sys.modules[name] for name in _LIBRARIES if name in sys.modules]
        self.line(", ".join(f"{module.__name__} {module.__version__}" for module in loaded))

    def line(self, text: str) -> None:
        self.block(f"{datetime.now().astimezone():%Y-%m-%d %H:%M:%S} {text}")

    def block(self, text: str) -> None:
        if self._path is None:
            return
        # A log that cannot be written must not hide the error that it would have told of.
        with suppress(OSError), self._path.open("a", encoding="utf-8", errors="replace") as file:
            file.write(text + "\n")


def log_of_job(path: Path, job: str) -> str:
    """What its attempts have written; nothing if it has not begun."""
    try:
        _, *pieces = _BEGINNING.split(path.read_text(encoding="utf-8", errors="replace"))
    except FileNotFoundError:
        return ""
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from error
    return "".join(
        text for name, text in zip(pieces[::2], pieces[1::2], strict=True) if name == job
    )
