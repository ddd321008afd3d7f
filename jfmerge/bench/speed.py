"""The time of each stage, from arrays in host memory to merged arrays and statistics."""

import resource
import sys
import time
from collections.abc import Mapping
from statistics import median
from typing import Any

from jfmerge.cluster.executor import open_executor
from jfmerge.job.settings import make_settings
from jfmerge.job.summary import summarise
from jfmerge.records.memory_source import MemorySource
from jfmerge.reduction.stages import StageClock
from jfmerge.report.text import table_text
from jfmerge.simulation.comparison import compare_with_truth
from jfmerge.simulation.result import Simulation


def measure_speed(
    simulation: Simulation, repeats: int, options: Mapping[str, Any]
) -> dict[str, Any]:
    """One run warms the caches and is reported apart; the figures are medians of the others."""
    settings, runs = make_settings(options), []
    with open_executor(settings.placement) as executor:
        for _ in range(repeats + 1):
            clock, start = StageClock(), time.perf_counter()
            with clock.stage("ingest"):
                source = MemorySource.of([simulation.reflections])
            outcome = executor.reduce(source, settings.reduction, clock, False)
            summarise(outcome, source, executor.device, executor.description)
            runs.append(clock.seconds | {"total": time.perf_counter() - start})
    first, *warm = runs
    merged = outcome.merged
    truth = compare_with_truth(simulation.truth, merged.hkl, merged.intensity, merged.sigma)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return {
        "device": executor.device,
        "hardware": executor.description,
        "partials": source.rows,
        "fulls": outcome.overall.observations,
        "unique": outcome.overall.unique,
        "blocks": outcome.blocks,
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
