"""What travels between a stage and its actors: pickled values whose large arrays are not copied."""

import pickle
from typing import Any, NamedTuple

import numpy as np

from jfmerge.cluster.block_orders import BlockId

# Dask spends as long on a separate buffer as a copy of this many bytes takes.
_LEAST_SEPARATE = 1 << 16
_ALIGNMENT = 16


class _Piece(NamedTuple):
    """The bytes of an array. All but `content`, which begins at `start`, are zero."""

    content: Any
    start: int
    size: int

    @classmethod
    def of(cls, buffer: pickle.PickleBuffer, trim: bool) -> "_Piece":
        whole = buffer.raw()
        start, stop = 0, len(whole)
        if trim:
            is_set = (np.frombuffer(whole, np.uint8) != 0).tobytes()
            start, stop = max(is_set.find(1), 0), is_set.rfind(1) + 1
        if 2 * (stop - start) > len(whole):
            start, stop = 0, len(whole)
        return cls(pickle.PickleBuffer(whole[start:stop]), start, len(whole))

    def whole(self) -> Any:
        content = np.frombuffer(self.content, np.uint8)
        # NumPy rounds the sum of an unaligned array differently, and kernels cannot read one.
        if len(content) == self.size and content.ctypes.data % _ALIGNMENT == 0:
            return content
        whole = np.zeros(self.size, np.uint8)
        whole[self.start : self.start + len(content)] = content
        return whole


class Message:
    """A pickled value.

    Dask would pickle it in the worker's event loop, and leave the call unanswered if that failed.
    """

    def __init__(self, value: Any, name: BlockId | None = None, trim: bool = False) -> None:
        """`name` is given if the value is a block.

        With `trim`, arrays travel without the zeros at their ends. Those are most of the sums by
        frame that a block of frames returns.
        """
        self.name, self.is_error = name, isinstance(value, Exception)
        self._pieces: list[_Piece] = []

        def is_inline(buffer: pickle.PickleBuffer) -> bool:
            if not (is_small := buffer.raw().nbytes < _LEAST_SEPARATE):
                self._pieces.append(_Piece.of(buffer, trim))
            return is_small

        rest = pickle.dumps(value, 5, buffer_callback=is_inline)
        self._rest = rest if len(rest) < _LEAST_SEPARATE else pickle.PickleBuffer(rest)
        self.nbytes = len(rest) + sum(piece.size for piece in self._pieces)

    def value(self) -> Any:
        return pickle.loads(self._rest, buffers=[piece.whole() for piece in self._pieces])
