"""The program of a `SearchProcess`: reads a job on each line, and answers each with a line.

It is run by its path, with any version of jfmerge, and so uses nothing but `jfmerge.place`.
"""

import json
import os
import signal
import sys
import time
from typing import Any


def search(data: str, models: list[str], output: str, options: dict[str, Any]) -> dict[str, Any]:
    """Returns what the search says of its result, and the seconds that the job took."""
    import jfmerge

    if hasattr(jfmerge, "refine"):
        options = options | {"refine": False}
    start = time.perf_counter()
    try:
        summary = jfmerge.place(data, models, output, **options).summary
    except jfmerge.InputError as error:
        return {"verdict": "refused", "reason": str(error)}
    except Exception as error:
        return {"verdict": "failed", "reason": repr(error)}
    keys = ("verdict", "reason", "doubts", "space_group", "copies", "llg", "tfz")
    found = {key: summary["mr"].get(key) for key in keys}
    return found | {"seconds": time.perf_counter() - start, "hardware": summary.get("hardware")}


if __name__ == "__main__":
    # Ctrl-C reaches this process too, and the benchmark says all that there is to say.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    # Whatever the search prints must not mix with the answers.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        print(json.dumps(search(**json.loads(line))), file=answers, flush=True)
