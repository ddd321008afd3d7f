"""The start and the end of the `jfmerge` command, at neither of which Ctrl-C gives a traceback.

It imports next to nothing, so that its handlers are in place before anything slow begins.
"""

import os
import signal
import sys

_INTERRUPTED = 130


def main() -> None:
    _exit_on_signals(_INTERRUPTED, b"jfmerge: interrupted\n")
    from jfmerge.cli.app import run_command
    from jfmerge.pipeline.interrupts import Interrupts

    interrupts, code = Interrupts(), _INTERRUPTED
    try:
        try:
            interrupts.install()
            code = run_command()
        finally:
            # Python runs no handler before this line, as it makes no call.
            interrupts.is_over = True
    except BaseException as error:
        # A library that is interrupted may raise an error of its own instead.
        if not (interrupts.has_come or isinstance(error, KeyboardInterrupt)):
            code = 1
            raise
        words = "; ".join(["interrupted", *interrupts.notes(error)])
        print(f"jfmerge: {words}", file=sys.stderr, flush=True)
    finally:
        # What is left is to wait for threads and to free memory.
        _exit_on_signals(code)
    sys.exit(code)


def _exit_on_signals(code: int, message: bytes = b"") -> None:
    def leave(*_: object) -> None:
        try:
            os.write(2, message)
        finally:
            os._exit(code)

    signal.signal(signal.SIGTERM, leave)
    # A shell makes a command in the background ignore Ctrl-C.
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, leave)
