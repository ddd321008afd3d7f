"""The commands that check and prepare an installation: `doctor` and `compile`."""

import platform
import sys
from importlib.util import find_spec
from typing import Annotated, Literal

from jfmerge import __version__
from jfmerge.cli.commands import Option
from jfmerge.errors import InputError

_LIBRARIES = ("numpy", "scipy", "numba", "gemmi", "h5py", "zarr", "dask", "distributed")
_GPU_LIBRARIES = ("cupy-cuda12x", "cupy-cuda13x", "cupy", "dask-cuda")


def doctor() -> None:
    """Check the libraries, the driver and both devices. Exits with 3 if something is broken."""
    from jfmerge.compute.hardware import gpu_problem
    from jfmerge.compute.kernel_cache import cache_folder

    print(f"jfmerge {__version__}, Python {platform.python_version()}, {platform.platform()}")
    healthy = True
    for name in _LIBRARIES:
        healthy &= _report(name, _version(name) or "missing", _version(name) is not None)
    for name in filter(_version, _GPU_LIBRARIES):
        _report(name, str(_version(name)), True)
    _report("kernel cache", str(cache_folder()), True)
    healthy &= _check_device("cpu")
    if problem := gpu_problem():
        print(f"-     gpu: not used: {problem}")
    else:
        healthy &= _check_device("gpu")
        if _version("dask-cuda") is None:
            print("-     GPU workers: dask-cuda is not installed; the GPU serves this process only")
    sys.exit(0 if healthy else 3)


def compile(
    shared: Annotated[
        bool,
        Option("--shared", help="Compile into the installation, for all of its users."),
    ] = False,
    gpu: Annotated[
        list[int] | None,
        Option(
            min=70,
            metavar="CAPABILITY",
            help="Also compile for this compute capability, such as 90 for an H100; repeatable.",
        ),
    ] = None,
) -> None:
    """Compile the kernels now, for this processor and card, so that no job waits for them."""
    from jfmerge.compute.hardware import architectures_for
    from jfmerge.compute.kernel_cache import cache_folder, shared_folder
    from jfmerge.pipeline.compiling import compile_cupy_kernels, compile_kernels

    if gpu and find_spec("cupy") is None:
        raise InputError("--gpu needs CuPy: install the extra cuda12 or cuda13")
    folder, cards = shared_folder() if shared else cache_folder(), architectures_for(gpu or [])
    print(f"Compiling for this processor{''.join(f', sm_{card}' for card in cards)}", flush=True)
    new, total = compile_kernels(folder, cards, _show_progress)
    print(f"{total} kernels are in {folder}; {new} are new", flush=True)
    if architectures_for([]):
        print("Running a small job on the card, which compiles CuPy's own kernels", flush=True)
        compile_cupy_kernels(folder)


def _version(distribution: str) -> str | None:
    from importlib import metadata

    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def _report(name: str, finding: str, good: bool) -> bool:
    print(f"{'ok' if good else 'FAIL':<5} {name}: {finding}", flush=True)
    return good


def _check_device(name: Literal["cpu", "gpu"]) -> bool:
    from jfmerge.compute.hardware import get_device, self_test

    try:
        device = get_device(name)
        right = self_test(device)
    except Exception as error:
        # Drivers and compilers fail in many ways, and this command must report them all.
        return _report(name, " ".join(f"{type(error).__name__}: {error}".split())[:300], False)
    verdict = "compiles and runs kernels" if right else "gives wrong results"
    return _report(name, f"{device.describe()}; {verdict}", right)


def _show_progress(done: int, total: int) -> None:
    if sys.stdout.isatty():
        print(f"{done} of {total}", end="\r", flush=True)
