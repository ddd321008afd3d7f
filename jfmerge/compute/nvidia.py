"""What CuPy cannot tell of this machine's cards: their MIG slices, their users and their cores.

The answers come from NVML, the CUDA driver and the PCI bus.
"""

import ctypes
import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple
from uuid import UUID

from jfmerge.errors import ResourceError

_DRIVER = "libcuda.so.1"
_MAKE_CONTEXT = f"""
import ctypes, sys
driver, context = ctypes.CDLL("{_DRIVER}"), ctypes.c_void_p()
sys.exit(bool(driver.cuInit(0) or driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)))
"""
_CONTEXT_SECONDS = 60
_WATCH_SECONDS = 0.01
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"
_CORES_IN_A_WORD = 64


class Card(NamedTuple):
    """A physical card. UUIDs are written as CUDA_VISIBLE_DEVICES takes them."""

    uuid: str
    slices: list[str] | None
    """The UUIDs of its MIG slices, or None if it is not in MIG mode."""


def list_cards() -> list[Card]:
    """Returns this machine's cards in the order of `nvidia-smi`, or none if NVML does not work."""
    with _nvml() as nvml:
        if nvml is not None:
            cards = map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount()))
            return [Card(nvml.nvmlDeviceGetUUID(card), _slices(nvml, card)) for card in cards]
    return []


def _slices(nvml: Any, card: Any) -> list[str] | None:
    try:
        is_enabled, _pending = nvml.nvmlDeviceGetMigMode(card)
    except nvml.NVMLError:
        # Most cards have no such mode.
        return None
    if not is_enabled:
        return None
    slices = []
    for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(card)):
        # An index can be unused, or its slice can belong to another batch job.
        with suppress(nvml.NVMLError):
            handle = nvml.nvmlDeviceGetMigDeviceHandleByIndex(card, index)
            slices.append(nvml.nvmlDeviceGetUUID(handle))
    return slices


def shareable_bytes(gpu: str) -> int:
    """Returns the memory of the card that an entry of CUDA_VISIBLE_DEVICES names.

    It is 0 for a MIG slice, for a card that admits only one process, and where NVML does not tell.
    CUDA may number the cards otherwise than NVML does, so for a number this is the least of all.
    """
    with _nvml() as nvml:
        if nvml is not None and not gpu.startswith("MIG-"):
            cards = map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount()))
            return min(
                (
                    nvml.nvmlDeviceGetMemoryInfo(card).total
                    if _slices(nvml, card) is None
                    and nvml.nvmlDeviceGetComputeMode(card) == nvml.NVML_COMPUTEMODE_DEFAULT
                    else 0
                    for card in cards
                    if gpu.isdecimal() or nvml.nvmlDeviceGetUUID(card).startswith(gpu)
                ),
                default=0,
            )
    return 0


def memory_by_process(uuid: UUID) -> dict[int, int]:
    """Returns the bytes that each process takes on a card or slice, by pid, if NVML tells."""
    for prefix in ("GPU", "MIG"):
        with _nvml() as nvml:
            if nvml is not None:
                handle = nvml.nvmlDeviceGetHandleByUUID(f"{prefix}-{uuid}")
                processes = nvml.nvmlDeviceGetComputeRunningProcesses(handle)
                return {each.pid: each.usedGpuMemory or 0 for each in processes}
    return {}


@contextmanager
def _nvml() -> Iterator[Any]:
    """Gives NVML, or None where it is missing. An error from NVML only ends the `with` block."""
    try:
        import pynvml
    except ImportError:
        yield None
        return
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        yield None
        return
    with suppress(pynvml.NVMLError):
        try:
            yield pynvml
        finally:
            pynvml.nvmlShutdown()


class CardUse(NamedTuple):
    """What the driver sees of a card, from all processes."""

    busy: float
    """The share of the last moments in which a kernel ran."""
    bytes: int


@contextmanager
def watching_card(uuid: UUID) -> Iterator[list[CardUse]]:
    """Gives a list that gains a reading every few ms. It stays empty if NVML does not tell."""
    readings: list[CardUse] = []
    stopped = threading.Event()

    def watch() -> None:
        with _nvml() as nvml:
            card = nvml and nvml.nvmlDeviceGetHandleByUUID(f"GPU-{uuid}")
            while card and not stopped.wait(_WATCH_SECONDS):
                used = nvml.nvmlDeviceGetMemoryInfo(card, version=nvml.nvmlMemory_v2).used
                readings.append(CardUse(nvml.nvmlDeviceGetUtilizationRates(card).gpu / 100, used))

    watcher = threading.Thread(target=watch, name="jfmerge-watch")
    watcher.start()
    try:
        yield readings
    finally:
        stopped.set()
        watcher.join()


def has_driver() -> bool:
    """Checks for the CUDA driver, to avoid importing CuPy on a node that has no GPU."""
    try:
        ctypes.CDLL(_DRIVER)
    except OSError:
        return False
    return True


def start_driver() -> None:
    """Makes the first visible card's context, without Python's lock. A failure shows later."""
    driver, context = ctypes.CDLL(_DRIVER), ctypes.c_void_p()
    if driver.cuInit(0) == 0:
        driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)


def device_uuid(ordinal: int) -> UUID:
    """Returns the UUID of a CUDA device, once CUDA has started.

    This call of the driver is the one that is documented to tell the slices of a card apart.
    """
    driver, device, uuid = ctypes.CDLL(_DRIVER), ctypes.c_int(), ctypes.create_string_buffer(16)
    status = driver.cuDeviceGet(ctypes.byref(device), ordinal)
    if status := status or driver.cuDeviceGetUuid_v2(uuid, device):
        raise ResourceError(f"the driver does not identify the GPU (CUDA error {status})")
    return UUID(bytes=uuid.raw)


def new_process_gets_context() -> bool:
    """Returns whether a process that starts now can make a context on the first visible card."""
    command = [sys.executable, "-I", "-c", _MAKE_CONTEXT]
    try:
        ended = subprocess.run(command, capture_output=True, timeout=_CONTEXT_SECONDS)
    except (OSError, subprocess.TimeoutExpired):
        return False
    return ended.returncode == 0


def has_nvidia_card() -> bool:
    """Returns whether the PCI bus has an NVIDIA card, whether or not its driver works."""
    for device in _PCI_DEVICES.glob("*"):
        with suppress(OSError):
            vendor, kind = ((device / name).read_text("ascii") for name in ("vendor", "class"))
            if vendor.startswith(_NVIDIA) and kind.startswith(_DISPLAY_CLASS):
                return True
    return False


def cores_near(gpu: str) -> set[int]:
    """Returns those of this process's cores that are near an entry of CUDA_VISIBLE_DEVICES.

    The set is empty where NVML does not say.
    """
    with _nvml() as nvml:
        if nvml is not None:
            if gpu.isdecimal():
                card = nvml.nvmlDeviceGetHandleByIndex(int(gpu))
            else:
                card = nvml.nvmlDeviceGetHandleByUUID(gpu)
            if gpu.startswith("MIG-"):
                card = nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(card)
            allowed = os.sched_getaffinity(0)
            words = nvml.nvmlDeviceGetCpuAffinity(card, max(allowed) // _CORES_IN_A_WORD + 1)
            mask = sum(word << (_CORES_IN_A_WORD * at) for at, word in enumerate(words))
            return {core for core in allowed if mask >> core & 1}
    return set()
