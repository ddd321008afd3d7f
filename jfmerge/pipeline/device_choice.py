"""Which device `--device auto` takes for a job in this process."""

from contextlib import suppress

from jfmerge.compute.device import DeviceName
from jfmerge.compute.hardware import gpu_problem, start_gpu
from jfmerge.compute.nvidia import has_driver
from jfmerge.compute.threads import thread_count
from jfmerge.pipeline.request import JobRequest
from jfmerge.pipeline.settings import DeviceChoice
from jfmerge.records.rows import RowSource
from jfmerge.records.sweep import Recording

# One thread merges so many partials in the time that starting and ending CUDA adds to a process.
_PARTIALS_IN_A_START = 1_300_000
# Of the work of one thread, the share that further threads do not shorten.
_SERIAL_SHARE = 0.06
# A full takes as long as so many partials, since most of the work is done after they are summed.
_PARTIALS_PER_FULL = 3
_BYTES_PER_PARTIAL = 50


def local_device(choice: DeviceChoice) -> DeviceName:
    """Returns the device for jobs in this process. "auto" takes a GPU if one can be used."""
    if choice == "auto":
        return "gpu" if has_driver() and not gpu_problem() else "cpu"
    return choice


def started_device(choice: DeviceChoice) -> DeviceName:
    """Returns `local_device`, once it is ready for work."""
    if choice != "cpu" and has_driver():
        start_gpu()
    return local_device(choice)


def depends_on_rows(request: JobRequest) -> bool:
    """Returns whether the size of the data decides the device, if a process runs this job alone.

    The cost of a search or of a mask is not known ahead, so these always take the GPU.
    """
    settings = request.settings
    only_merges = request.kind == "merge" and not (settings.search.models or settings.shadow.frames)
    return only_merges and settings.placement.device == "auto" and has_driver()


def is_worth_a_gpu(source: RowSource) -> bool:
    """Returns whether a GPU would merge these rows sooner than the CPU, with its start counted."""
    are_fulls = all(sweep.recording == Recording.FULLS for sweep in source.sweeps)
    return source.rows * (_PARTIALS_PER_FULL if are_fulls else 1) > _least_partials()


def looks_worth_a_gpu(request: JobRequest) -> bool:
    """Guesses `is_worth_a_gpu` from the files' sizes, so that CUDA can start during the ingest."""
    with suppress(OSError):
        size = sum(path.stat().st_size for path in request.paths)
        return size > _BYTES_PER_PARTIAL * _least_partials()
    return False


def _least_partials() -> float:
    return _PARTIALS_IN_A_START / (_SERIAL_SHARE + (1 - _SERIAL_SHARE) / thread_count())
