"""Putting off Ctrl-C, for steps that must not be left half done."""

import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def interrupts_held(at_most: int | None = None) -> Iterator[None]:
    """SIGINT and SIGTERM act when the block ends, or at once when more than `at_most` have come."""
    # Python runs handlers in the main thread alone, so no other is ever interrupted.
    is_main = threading.current_thread() is threading.main_thread()
    usual = {
        int(number): handler
        for number in (signal.SIGINT, signal.SIGTERM)
        if is_main and callable(handler := signal.getsignal(number))
    }
    held: list[int] = []

    def deliver() -> None:
        if held:
            number, held[:] = held[0], []
            usual[number](number, None)

    def hold(number: int, _: object) -> None:
        held.append(number)
        if at_most is not None and len(held) > at_most:
            deliver()

    with ExitStack() as stack:
        stack.callback(deliver)
        for number, handler in usual.items():
            stack.callback(signal.signal, number, handler)
            signal.signal(number, hold)
        yield
