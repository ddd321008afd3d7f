"""The time of each stage, from arrays in host memory to merged arrays and statistics."""

import resource
import sys
import time
from collections.abc import Mapping
from statistics import median
from typing import Any

from jfmerge.api.run import open_runner
from jfmerge.job.request import make_request
from jfmerge.job.result import Result
from jfmerge.report.text import table_text
from jfmerge.simulation.comparison import compare_with_truth
from jfmerge.simulation.result import Simulation


def measure_speed(
    simulation: Simulation, repeats: int, options: Mapping[str, Any]
) -> dict[str, Any]:
    """One run warms the caches and is reported apart; the figures are medians of the others."""
    request, runs = make_request(simulation.reflections, None, options), []
    with open_runner(request.settings.placement) as runner:
        for _ in range(repeats + 1):
            start = time.perf_counter()
            result = runner(request, lambda record: None)
            runs.append(result.summary["seconds"] | {"total": time.perf_counter() - start})
    assert isinstance(result, Result)
    first, *warm = runs
    merged, summary = result.merged, result.summary
    truth = compare_with_truth(simulation.truth, merged.hkl, merged.intensity, merged.sigma)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {
        "device": summary["device"],
        "hardware": summary["hardware"],
        "partials": summary["rows"]["input"],
        "fulls": summary["overall"]["observations"],
        "unique": summary["overall"]["unique"],
        "blocks": summary["blocks"],
        "repeats": repeats,
        "first_run_seconds": first["total"],
        "seconds": {stage: median(run[stage] for run in warm) for stage in first},
        "fastest": {stage: min(run[stage] for run in warm) for stage in first},
        "slowest": {stage: max(run[stage] for run in warm) for stage in first},
        "peak_host_bytes": peak if sys.platform == "darwin" else peak * 1024,
        "r_against_truth": truth.r,
    }


def speed_text(found: Mapping[str, Any]) -> str:
    rows = [
        [stage, *(f"{1000 * found[key][stage]:.1f}" for key in ("seconds", "fastest", "slowest"))]
        for stage in found["seconds"]
    ]
    return "\n".join(
        [
            found["hardware"],
            f"{found['partials']} partials, {found['fulls']} fulls, {found['unique']} unique, "
            f"blocks: {found['blocks']}, warm runs: {found['repeats']}",
            table_text(["stage", "median ms", "fastest", "slowest"], rows, labelled=True),
            f"First run {found['first_run_seconds']:.2f} s; R against the truth "
            f"{found['r_against_truth']:.4f}; peak memory of this process, with the simulation, "
            f"{found['peak_host_bytes'] / 2**30:.2f} GiB",
        ]
    )
