"""CRC-32C of chunks, and of runs of them.

The library holds the GIL for less than a megabyte, which a chunk is. So chunks that are read
together are checked together, against the checksum that follows from their own.
"""

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

import google_crc32c

crc: Callable[[Any], int] = google_crc32c.value


def joined_crc(checksums: Iterable[int], chunk_bytes: int) -> int:
    """Returns the checksum of one or more equally long chunks in a row, given that of each."""
    joined, *others = checksums
    if others:
        first, second, third, fourth = _carried_over(chunk_bytes)
    for checksum in others:
        low = first[joined & 255] ^ second[joined >> 8 & 255]
        joined = checksum ^ low ^ third[joined >> 16 & 255] ^ fourth[joined >> 24]
    return joined


@lru_cache(maxsize=32)
def _carried_over(size: int) -> list[list[int]]:
    """Returns what each value of each byte of a checksum adds to that after `size` more bytes.

    A CRC is linear in its bits, so this follows from each bit alone.
    """
    zeros, tables = bytes(size), [[0], [0], [0], [0]]
    of_zeros = crc(zeros)
    for bit in range(32):
        added = google_crc32c.extend(1 << bit, zeros) ^ of_zeros
        tables[bit // 8] += [each ^ added for each in tables[bit // 8]]
    return tables
