"""Finding out which devices this process can use, and getting one."""

import copyreg
import os
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jfmerge.compute.device import Device, DeviceName
from jfmerge.compute.kernel import SumKernel
from jfmerge.compute.kernel_cache import cache_folder
from jfmerge.compute.nvidia import list_cards, new_process_gets_context, start_driver
from jfmerge.errors import InputError, ResourceError, address_space_limit
from jfmerge.records.arrays import F64
from jfmerge.records.checks import size_text

_NO_CARD_OR_DRIVER = ("cudaErrorNoDevice", "cudaErrorInsufficientDriver", "cudaErrorStubLibrary")


@cache
def get_device(name: DeviceName) -> Device:
    """Returns this process's one device of that kind, or raises ResourceError if it has no GPU."""
    device: Device
    if name == "cpu":
        from jfmerge.compute.cpu import Cpu

        device = Cpu()
    elif problem := gpu_problem():
        raise ResourceError(f"no GPU can be used: {problem}")
    else:
        from jfmerge.compute.gpu import Gpu

        device = Gpu()
    # A device that is sent to another process becomes that process's own.
    reduced: tuple[Any, ...] = (get_device, (name,))
    copyreg.pickle(type(device), lambda _: reduced)
    return device


def gpu_problem() -> str | None:
    """Returns why this process sees no GPU, or None if it sees one. It makes no CUDA context."""
    problem = _find_card()
    return problem.message if problem else None


def start_gpu() -> None:
    """Starts the driver and imports CuPy side by side, in a process that has used neither."""
    if "cupy" not in sys.modules:
        with ThreadPoolExecutor(1) as thread:
            thread.submit(start_driver)
            _find_card()


class GpuProblem(NamedTuple):
    """Why this process cannot compute on a GPU."""

    message: str
    may_pass: bool
    """True if there seems to be a card, but it gives no context now: it is full, another process
    has it in exclusive mode, or the driver is not ready. False without CuPy, a driver or a card."""
    needs_restart: bool = False
    """True if a new process gets a context by now, and this one never will. CUDA does not recover
    from a failed initialisation or a lost context."""


def probe_gpu() -> GpuProblem | None:
    """Makes this process's CUDA context, and returns None or why that failed.

    Nothing is cached, so it can be called again after a wait. A failure takes about a second.
    """
    problem = _make_context()
    if problem and problem.may_pass and new_process_gets_context():
        # The card may have come free between the two tries.
        problem = _make_context()
        return problem._replace(needs_restart=True) if problem else None
    return problem


def _find_card() -> GpuProblem | None:
    # CuPy makes this folder on import, by default in the home folder, which may be read-only.
    os.environ.setdefault("CUPY_CACHE_DIR", str(cache_folder()))
    try:
        cards = _cuda_device_count()
    except ImportError as error:
        if error.name == "cupy":
            return GpuProblem("CuPy is not installed (install the extra cuda12 or cuda13)", False)
        return GpuProblem(f"CuPy does not load: {' '.join(str(error).split())[:200]}", False)
    except RuntimeError as error:
        if any(name in str(error) for name in _NO_CARD_OR_DRIVER):
            return GpuProblem(f"CUDA finds no card or driver ({error})", False)
        hint = "" if Path("/dev/nvidia-uvm").exists() else "; /dev/nvidia-uvm is missing"
        return GpuProblem(f"CUDA does not start ({error}){_limit_hint() or hint}", True)
    return None if cards else GpuProblem("CUDA finds no card", False)


def _make_context() -> GpuProblem | None:
    if problem := _find_card():
        return problem
    try:
        # This is the first call that needs a context.
        import_module("cupy").cuda.runtime.memGetInfo()
    except RuntimeError as error:
        return GpuProblem(f"the card gives no CUDA context ({error}){_limit_hint()}", True)
    return None


def _limit_hint() -> str:
    if (limit := address_space_limit()) is None:
        return ""
    return f"; CUDA reserves much address space, and `ulimit -v` allows only {size_text(limit)}"


def _cuda_device_count() -> int:
    return int(import_module("cupy").cuda.runtime.getDeviceCount())


def visible_gpus() -> list[str]:
    """Returns an entry of CUDA_VISIBLE_DEVICES for each card or MIG slice that we may use.

    A card in MIG mode stands for all of its slices. CUDA's own count does not serve there, because
    it shows a process only one slice. Call this only if `gpu_problem` finds none.
    """
    named = os.environ.get("CUDA_VISIBLE_DEVICES")
    entries = [entry.strip() for entry in named.split(",")] if named is not None else None
    cards = list_cards()
    if not any(card.slices for card in cards) and "MIG-" not in (named or ""):
        count = _cuda_device_count()
        return [str(n) for n in range(count)] if entries is None else entries[:count]
    visible: list[str] = []
    for entry in [card.uuid for card in cards] if entries is None else entries:
        matches = [
            card
            for index, card in enumerate(cards)
            if entry == str(index) or (entry.startswith("GPU-") and card.uuid.startswith(entry))
        ]
        if entry.startswith("MIG-"):
            visible.append(entry)
        elif len(matches) == 1:
            visible += [matches[0].uuid] if matches[0].slices is None else matches[0].slices
        else:
            # CUDA too ignores everything from the first entry that names no device.
            break
    return list(dict.fromkeys(visible))


def architectures_for(named: Sequence[int]) -> list[str]:
    """Returns the compute capabilities to compile for: those named, or else the local cards'."""
    if not named:
        cards = range(0 if gpu_problem() else _cuda_device_count())
        return sorted({import_module("cupy").cuda.Device(n).compute_capability for n in cards})
    known = import_module("cupy_backends.cuda.libs.nvrtc").getSupportedArchs()
    for number in named:
        if number not in known:
            raise InputError(f"--gpu {number}: this CUDA compiles for {', '.join(map(str, known))}")
    return [str(number) for number in dict.fromkeys(named)]


def self_test(device: Device) -> bool:
    """Returns whether a kernel, a sort and a matrix product give their known answers."""
    values = np.arange(1000.0)
    keys = (np.arange(1000) % 7).astype(np.int32)
    resident = device.upload(values)
    count, squares = _count_and_square(device.group_by(device.upload(keys), 7), resident)
    return bool(
        (count == np.bincount(keys)).all()
        and (squares == np.bincount(keys, values**2)).all()
        and float(resident @ resident) == squares.sum()
    )


@SumKernel
def _count_and_square(i: int, values: F64) -> tuple[float, float]:
    return 1.0, values[i] * values[i]
