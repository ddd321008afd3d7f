"""The errors that jfmerge raises for failures that a user can act on. Each has one message that
names the cause, an exit code, and a fault code for scripts.
"""

import errno
import os
import resource
from collections.abc import Iterator
from contextlib import contextmanager
from math import inf
from pathlib import Path

NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
"""The error numbers for a full disk, an exceeded quota and a file-size limit."""
_LACKS = (
    *NO_ROOM,
    *(errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOBUFS, errno.ENOLCK),
    *(errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.EHOSTDOWN),
)
_NO_ADDRESS_SPACE = ("can't start new thread", "failed to map segment", "cannot map zero-fill")
# With less than this left, any error is likely to stem from an allocation that failed unseen.
_LAST_ADDRESS_SPACE = 16 << 20


class JfmergeError(Exception):
    """The base class of every error that jfmerge raises on purpose."""

    exit_code = 1
    fault = "internal"
    """The code by which scripts and a job's record tell the kinds of error apart."""


class InputError(JfmergeError):
    """A file, an array or an option cannot be used."""

    exit_code = 2
    fault = "input"


class ResourceError(JfmergeError):
    """The machine or the cluster cannot run the job."""

    exit_code = 3
    fault = "resources"


class CancelledError(JfmergeError):
    """Someone cancelled the job."""

    exit_code = 4
    fault = "cancelled"


class FolderInUseError(InputError):
    """Another job is writing to the output folder."""

    fault = "folder_in_use"


class UnwritableError(InputError):
    """A file or folder cannot be written, for another reason than a lack of resources."""

    fault = "unwritable"


class TooLargeError(ResourceError):
    """One step needs more memory than it could ever be given."""

    fault = "too_large"
    excess = 1.0
    """The memory that the step needs, divided by the most that it could be given."""
    step = ""


class BusyError(ResourceError):
    """The memory that a step waited for did not become free in time."""

    fault = "busy"


class OutOfMemoryError(ResourceError):
    """A memory allocation failed, also when it was retried."""

    fault = "out_of_memory"


class AddressSpaceError(OutOfMemoryError):
    """The process has reached its limit of address space, which `ulimit -v` sets."""


class NoWorkerError(ResourceError):
    """The cluster has no worker that could run the job."""

    fault = "no_worker"


class LostWorkerError(ResourceError):
    """A worker or its GPU was lost while it ran the job."""

    fault = "lost_worker"


def error_of(fault: str | None, message: str) -> JfmergeError:
    """Returns the error for the fault code and message in a job's record."""
    kinds: list[type[JfmergeError]] = [
        InputError,
        FolderInUseError,
        UnwritableError,
        CancelledError,
        ResourceError,
    ]
    known = {kind.fault: kind for kind in [*kinds, *ResourceError.__subclasses__()]}
    return known.get(fault or "", JfmergeError)(message)


def first_cause(error: BaseException) -> str:
    """Returns the message of the error at the start of a chain of causes."""
    while error.__cause__ is not None:
        error = error.__cause__
    return str(error) or type(error).__name__


def resource_shortage(error: BaseException | None) -> str | None:
    """Returns the system's description of the resource shortage that caused an error, or None if
    none did.

    A shortage of memory, disk space, file handles or network is the machine's fault and not the
    data's, so the job is worth retrying.
    """
    while error is not None:
        if isinstance(error, MemoryError):
            return os.strerror(errno.ENOMEM)
        if number := getattr(error, "errno", None):
            if number in _LACKS:
                return os.strerror(number)
        elif isinstance(error, OSError | RuntimeError | ImportError):
            # The dynamic loader, the threading module and some libraries give a message but no
            # error number.
            words = (*map(os.strerror, _LACKS), *_NO_ADDRESS_SPACE)
            if found := next((each for each in words if each in str(error)), None):
                return found
        error = error.__cause__
    return None


def read_error(cause: OSError, message: str) -> JfmergeError:
    """Returns a ResourceError if a shortage of resources caused a failure to read, or else an
    InputError.
    """
    return (ResourceError if resource_shortage(cause) else InputError)(message)


def raise_on_shortage(path: str | Path, error: Exception) -> None:
    """Raises ResourceError if a shortage of resources caused this failure to read a file."""
    if lack := resource_shortage(error):
        raise ResourceError(f"{path}: cannot be read: {lack}") from error


def address_space_limit() -> int | None:
    """Returns this process's limit of address space (`ulimit -v`) in bytes, if it has one."""
    limit, _ = resource.getrlimit(resource.RLIMIT_AS)
    return None if limit == resource.RLIM_INFINITY else limit


def address_space_left() -> float:
    """Returns how many more bytes this process may map, which is infinite without a limit."""
    if (limit := address_space_limit()) is None:
        return inf
    pages = Path("/proc/self/statm").read_bytes().split()[0]
    return limit - int(pages) * resource.getpagesize()


def address_space_error(cause: str) -> AddressSpaceError:
    """Returns the error for an allocation that failed under a limit of address space."""
    mebibytes = (address_space_limit() or 0) >> 20
    return AddressSpaceError(
        f"out of address space: `ulimit -v` allows this process {mebibytes} MiB, which is too "
        f"little ({cause}); raise or remove that limit"
    )


def _is_out_of_address_space(error: Exception) -> bool:
    if address_space_limit() is None or isinstance(error, AddressSpaceError | CancelledError):
        return False
    if resource_shortage(error) in (os.strerror(errno.ENOMEM), *_NO_ADDRESS_SPACE):
        return True
    return address_space_left() < _LAST_ADDRESS_SPACE


@contextmanager
def resource_faults() -> Iterator[None]:
    """Turns any error that a shortage of resources causes within the block into a ResourceError."""
    try:
        yield
    except Exception as error:
        if _is_out_of_address_space(error):
            raise address_space_error(first_cause(error)) from error
        if isinstance(error, ResourceError | CancelledError):
            raise
        if isinstance(error, MemoryError):
            detail = f" ({error})" if str(error) else ""
            raise OutOfMemoryError(f"out of memory{detail}; use a machine with more") from error
        if (lack := resource_shortage(error)) is None:
            raise
        raise ResourceError(f"the machine lacks resources: {lack} ({error})") from error
