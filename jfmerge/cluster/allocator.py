"""Settings of the C allocator on a worker."""

import ctypes

# The numbers of mallopt's parameters in glibc.
_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3
_LARGEST_REUSED = 32 << 20
_MOST_KEPT = 256 << 20
_GROWTH = 64 << 20


def reuse_freed_arrays() -> None:
    """Clearing a new page costs more than a pass over it, so freed memory is kept for a while.

    It matters most on Dask's workers, which are set to return all beyond 64 kB at once.
    """
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_MMAP_THRESHOLD, _LARGEST_REUSED)
        mallopt(_TRIM_THRESHOLD, _MOST_KEPT)
        # Without this the heap of a thread is unmapped as soon as it is empty.
        mallopt(_TOP_PAD, _GROWTH)
