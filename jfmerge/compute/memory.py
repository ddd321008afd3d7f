"""All that admission knows of a device's memory."""

import socket
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from numpy.typing import NDArray


class Memory(ABC):
    kind: str
    """For messages: "GPU memory" or "host memory"."""
    identity: str
    """The same in every process of this machine that draws on this memory."""
    total: int

    @abstractmethod
    def free(self) -> int:
        """What this process could allocate now, with what it has cached."""

    @abstractmethod
    def cached(self) -> int:
        """What this process holds for reuse, and others cannot have."""

    @abstractmethod
    def release(self) -> None:
        """Returns what is cached to the driver or the system."""

    @abstractmethod
    def set_aside(self, array: NDArray[Any]) -> Callable[[], NDArray[Any]]:
        """Copies an array out of this memory. What is returned gives it as a host array."""

    @abstractmethod
    def ran_out(self, error: Exception) -> bool:
        """Whether the error is a failed allocation. If so, it is cleared."""

    @abstractmethod
    def lost(self) -> str | None:
        """Why this process can no longer use the device, or None if it can."""

    @abstractmethod
    def measuring(self) -> AbstractContextManager[Callable[[], int]]:
        """Gives a function for the most bytes that were held at once, of those allocated inside."""

    def place(self) -> str:
        return f"{self.kind} on {socket.gethostname()}"
