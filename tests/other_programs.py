"""Programs and files of other projects that judge our output. A test skips without its judge."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest


def gemmi_program(*args):
    """The finished process, with both streams in `stdout`."""
    folders = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    if not (program := shutil.which("gemmi", path=folders)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)("pip install gemmi-program")
    return _run(program, *args, stderr=subprocess.STDOUT)


def cctbx_python(*args):
    program = os.environ.get("JFMERGE_CCTBX_PYTHON") or shutil.which("cctbx.python")
    if not program:
        pytest.skip("no cctbx.python on PATH; set JFMERGE_CCTBX_PYTHON")
    finished = _run(program, *args, stderr=subprocess.PIPE)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout


def pdbx_dictionary():
    path = Path(os.environ.get("JFMERGE_PDBX_DICTIONARY", "/usr/share/libcifpp/mmcif_pdbx.dic"))
    if not path.is_file():
        pytest.skip(f"no {path}; install libcifpp-data or set JFMERGE_PDBX_DICTIONARY")
    return path


def _run(*command, stderr):
    return subprocess.run(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=stderr, text=True, timeout=300
    )
