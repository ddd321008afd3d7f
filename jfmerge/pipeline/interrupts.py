"""Ctrl-C and SIGTERM: they wait for steps that must not be left half done, never get lost, and
give no traceback, also not in child processes.
"""

import _thread
import logging
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from math import inf
from types import FrameType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from concurrent.futures import Executor

_SECONDS_TO_RETRY = 0.02
_MOST_SECONDS_PUT_OFF = 3.0
# Extension modules that are being imported, and LLVM's calls back into Python, lose an interrupt,
# turn it into another error, or abort.
_FRAGILE_MODULES = ("importlib._bootstrap", "_frozen_importlib", "llvmlite.")


class Interrupts:
    """Turns Ctrl-C and SIGTERM into a KeyboardInterrupt, at a moment when Python can pass it on.

    A batch system's request to stop thus acts like Ctrl-C, and the job is recorded. It changes the
    whole process for good, so only the command line uses it.
    """

    has_come = False
    """Whether a signal has stopped this process, whatever has become of its KeyboardInterrupt."""

    def __init__(self) -> None:
        self.is_over = False
        """Once this is set, signals are passed over."""
        self._main, self._usual_hook = threading.get_ident(), sys.unraisablehook
        self._deadline, self._is_repeating = inf, False

    def install(self) -> None:
        sys.unraisablehook = self._on_dropped
        signal.signal(signal.SIGTERM, self._on_signal)
        if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
            signal.signal(signal.SIGINT, self._on_signal)

    @staticmethod
    def notes(error: BaseException | None) -> list[str]:
        """Returns what the interrupt behind an error says of the job's results."""
        seen = set()
        while error is not None and id(error) not in seen:
            if isinstance(error, KeyboardInterrupt) and hasattr(error, "__notes__"):
                return error.__notes__
            seen.add(id(error))
            error = error.__context__
        return []

    def _on_signal(self, _: int, frame: FrameType | None) -> None:
        if self.is_over:
            return
        self._deadline = min(self._deadline, time.monotonic() + _MOST_SECONDS_PUT_OFF)
        if _is_fragile(frame) and time.monotonic() < self._deadline:
            self._repeat()
            return
        Interrupts.has_come, self._deadline = True, inf
        # Threads and libraries that are cut short would report that with tracebacks.
        threading.excepthook = lambda _: None
        logging.disable()
        raise KeyboardInterrupt

    def _on_dropped(self, dropped: "sys.UnraisableHookArgs") -> None:
        """Python calls this for an error that it cannot raise, as within a finalizer."""
        if dropped.exc_type is KeyboardInterrupt:
            self._repeat()
        elif not self.has_come:
            self._usual_hook(dropped)

    def _repeat(self) -> None:
        def send() -> None:
            time.sleep(_SECONDS_TO_RETRY)
            self._is_repeating = False
            signal.pthread_kill(self._main, signal.SIGTERM)

        if not self._is_repeating:
            self._is_repeating = True
            # No thread starts once Python is ending, and none is needed then.
            with suppress(RuntimeError):
                # `threading` takes locks, which the interrupted code may hold.
                _thread.start_new_thread(send, ())


@contextmanager
def interrupts_restored() -> Iterator[None]:
    """Raises KeyboardInterrupt if one was swallowed before the block, or becomes an error in it.

    An interrupt within a call into C may come out of it as a SystemError.
    """
    if Interrupts.has_come:
        raise KeyboardInterrupt
    try:
        yield
    except Exception as error:
        if Interrupts.has_come or isinstance(error.__cause__, KeyboardInterrupt):
            raise KeyboardInterrupt from error
        raise


def _is_fragile(frame: FrameType | None) -> bool:
    while frame and not str(frame.f_globals.get("__name__")).startswith(_FRAGILE_MODULES):
        frame = frame.f_back
    return frame is not None


def block_ctrl_c() -> None:
    """Blocks SIGINT in this thread, and so in the threads and processes that it starts.

    Ctrl-C reaches the whole process group, and a Python that is starting answers with a traceback.
    """
    from multiprocessing import resource_tracker

    # Starting the tracker later would lift the block.
    resource_tracker.ensure_running()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])


def keep_ctrl_c_from_children() -> None:
    """Makes Ctrl-C reach only this process, as SIGTERM. Call it before any thread is started."""

    def pass_on(main: int) -> None:
        while signal.sigwait([signal.SIGINT]):
            signal.pthread_kill(main, signal.SIGTERM)

    block_ctrl_c()
    _thread.start_new_thread(pass_on, (threading.get_ident(),))


@contextmanager
def process_pool(processes: int, setup: Callable[[], object] = tuple) -> Iterator["Executor"]:
    """Gives a pool of new processes, which call `setup` and which Ctrl-C ends without a word."""
    from concurrent.futures import ProcessPoolExecutor
    from multiprocessing import get_context

    class Pool(ProcessPoolExecutor):
        def submit(self, *args: Any, **more: Any) -> Any:
            # This is where its processes are started.
            usual = signal.pthread_sigmask(signal.SIG_BLOCK, [])
            with interrupts_held():
                try:
                    block_ctrl_c()
                    return super().submit(*args, **more)
                finally:
                    signal.pthread_sigmask(signal.SIG_SETMASK, usual)

    pool = Pool(processes, get_context("spawn"), _begin_in_pool, (setup,))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


def _begin_in_pool(setup: Callable[[], object]) -> None:
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGINT])
    setup()


@contextmanager
def interrupts_held(at_most: int | None = None) -> Iterator[None]:
    """Delays SIGINT and SIGTERM until the block ends, or until more than `at_most` have come."""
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
