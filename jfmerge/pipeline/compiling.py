"""Compiling every kernel ahead of time, for `jfmerge compile`."""

import gc
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import jfmerge
from jfmerge.compute import cpu_pool
from jfmerge.compute.kernel import KERNELS
from jfmerge.compute.kernel_cache import read_code, write_code
from jfmerge.compute.kernel_source import KernelSource
from jfmerge.compute.threads import available_cores
from jfmerge.errors import InputError, ResourceError
from jfmerge.pipeline.interrupts import process_pool

# Each takes a second and 200 MB to start.
_MOST_PROCESSES = 8
# Numba makes many objects that live long, so the usual collections take a twentieth of its time.
_RARE_GC = 50_000


@cache
def all_kernels() -> list[KernelSource]:
    """Imports every module that defines kernels, and returns the kernels in a fixed order."""
    root = Path(jfmerge.__file__).parent
    for path in root.glob("*/**/*.py"):
        if "compute.kernel import" in path.read_text(encoding="utf-8"):
            import_module(".".join(path.relative_to(root.parent).with_suffix("").parts))
    own = (each for each in KERNELS if each.body.__module__.startswith("jfmerge."))
    return sorted(own, key=lambda each: (each.body.__module__, each.name))


def compile_kernels(
    folder: Path, architectures: Sequence[str], on_progress: Callable[[int, int], None]
) -> tuple[int, int]:
    """Compiles the missing kernels into a folder, for this processor and these compute
    capabilities.

    Returns how many kernels were new, and how many there are.
    """
    wanted: list[tuple[int | None, str | None]] = [(None, None)]
    wanted += [(n, kind) for kind in (None, *architectures) for n in range(len(all_kernels()))]
    missing = [each for each in wanted if read_code(folder / _name(*each)) is None]
    try:
        folder.mkdir(mode=0o755, parents=True, exist_ok=True)
        if missing:
            processes = min(available_cores(), _MOST_PROCESSES, len(missing))
            with process_pool(processes, partial(gc.set_threshold, _RARE_GC)) as pool:
                # Neighbours share callees, which a process compiles only once.
                compiled = pool.map(partial(_compile, folder), missing, chunksize=4)
                for done, _ in enumerate(compiled, 1):
                    on_progress(done, len(missing))
    except OSError as error:
        raise InputError(f"{folder}: kernels cannot be written here: {error.strerror}") from error
    return len(missing), len(wanted)


def compile_cupy_kernels(folder: Path) -> None:
    """Runs the demo on the card, because CuPy compiles its own kernels only when they are used."""
    with TemporaryDirectory(prefix="jfmerge-compile-") as scratch:
        command = [sys.executable, "-m", "jfmerge", "demo", "--device=gpu", "--output", scratch]
        environment = os.environ | {"JFMERGE_CACHE": str(folder.absolute())}
        # Python imports from its working directory, which may be anyone's.
        ended = subprocess.run(
            command, cwd=scratch, env=environment, capture_output=True, text=True
        )
    if ended.returncode != 0:
        cause = (ended.stderr.strip() or "no message").splitlines()[-1]
        raise ResourceError(f"jfmerge's kernels are compiled, but a trial job failed: {cause}")


def _source(number: int | None) -> KernelSource | None:
    """None stands for the code of the CPU's pool."""
    return None if number is None else all_kernels()[number]


def _name(number: int | None, architecture: str | None) -> str:
    if (source := _source(number)) is None or architecture is None:
        return cpu_pool.code_name(source)
    from jfmerge.compute import gpu

    return gpu.code_name(source, architecture)


def _compile(folder: Path, which: tuple[int | None, str | None]) -> None:
    source, architecture = _source(which[0]), which[1]
    if source is None or architecture is None:
        code = cpu_pool.compile_kernel(source)
    else:
        from jfmerge.compute import gpu

        code = gpu.compile_kernel(source, architecture)
    write_code(folder / _name(*which), code)
