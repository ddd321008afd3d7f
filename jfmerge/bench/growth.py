"""How the time grows with the data and falls with workers. The cases take turns, against noise."""

import time
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from jfmerge.api.run import ingest, open_runner
from jfmerge.job.request import JobRequest, make_request
from jfmerge.report.text import table_text
from jfmerge.simulation.settings import Settings
from jfmerge.simulation.simulate import simulate


def measure_growth(
    sweep: Settings, times: int, workers: int | None, repeats: int, options: Mapping[str, Any]
) -> dict[str, Any]:
    """The sweep beside one of `times` its frames; or that long one on 1 worker and on `workers`."""
    long = replace(sweep, frames=times * sweep.frames)
    if workers is None:
        inputs = {"1 ×": simulate(sweep).reflections, f"{times} ×": simulate(long).reflections}
        return in_turns({k: make_request(v, None, options) for k, v in inputs.items()}, repeats)
    with TemporaryDirectory(prefix="jfmerge-bench-") as name:
        store = ingest(simulate(long).reflections, Path(name, "store"))
        requests = {
            f"workers: {n}": make_request(store, None, {**options, "workers": n})
            for n in (1, workers)
        }
        return in_turns(requests, repeats)


def in_turns(requests: Mapping[str, JobRequest], repeats: int) -> dict[str, Any]:
    """The first round warms the caches, and is left out of the medians."""
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in requests}
    cases: dict[str, dict[str, Any]] = {}
    with ExitStack() as stack:
        runners = [
            stack.enter_context(open_runner(request.settings.placement))
            for request in requests.values()
        ]
        for _ in range(repeats + 1):
            for (name, request), runner in zip(requests.items(), runners, strict=True):
                start = time.perf_counter()
                summary = runner(request, lambda record: None).summary
                runs[name].append(summary["seconds"] | {"total": time.perf_counter() - start})
                cases[name] = {key: summary[key] for key in ("hardware", "blocks")}
                cases[name]["rows"] = summary["rows"]["input"]
    for name, (first, *warm) in runs.items():
        cases[name]["seconds"] = {stage: median(run[stage] for run in warm) for stage in first}
        cases[name]["totals"] = [run["total"] for run in warm]
    return cases


def growth_text(cases: Mapping[str, Any]) -> str:
    seconds = [case["seconds"] for case in cases.values()]
    rows = [[stage, *(f"{1000 * each[stage]:.1f}" for each in seconds)] for stage in seconds[0]]
    lines = [
        f"{name}: {case['rows']} rows, blocks: {case['blocks']}; {case['hardware']}; "
        f"{min(case['totals']):.2f} to {max(case['totals']):.2f} s"
        for name, case in cases.items()
    ]
    ratio = seconds[-1]["total"] / seconds[0]["total"]
    table = table_text(["median ms", *cases], rows, labelled=True)
    return "\n".join([*lines, table, f"The last takes {ratio:.2f} times as long as the first"])
