"""The time and memory of another program, from its start to its end."""

import re
import subprocess
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from jfmerge.errors import ResourceError

_POLL_SECONDS = 0.1


class Cost(NamedTuple):
    seconds: float
    peak_bytes: int
    """The sum of the peaks of the process and its descendants; 0 where there is no /proc."""


def run_measured(name: str, command: Sequence[str], folder: Path) -> Cost:
    peaks: dict[int, int] = {}
    with tempfile.TemporaryFile() as errors:
        start = time.perf_counter()
        with subprocess.Popen(
            command, cwd=folder, stdout=subprocess.DEVNULL, stderr=errors
        ) as process:
            while process.poll() is None:
                peaks |= _peaks(process.pid)
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_POLL_SECONDS)
        seconds = time.perf_counter() - start
        if process.returncode != 0:
            errors.seek(0)
            message = errors.read().decode(errors="replace").strip() or "no message"
            raise ResourceError(f"{name} failed: {message.splitlines()[-1]}")
    return Cost(seconds, sum(peaks.values()))


def _peaks(root: int) -> dict[int, int]:
    """Not from getrusage, whose figure for a child includes its parent's memory."""
    peaks = {}
    with suppress(psutil.Error, OSError):
        for pid in (root, *(child.pid for child in psutil.Process(root).children(True))):
            if found := re.search(rb"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_bytes()):
                peaks[pid] = int(found[1]) * 1024
    return peaks
