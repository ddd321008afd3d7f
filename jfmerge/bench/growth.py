"""How a merge's time and memory grow with the rows, the unique reflections and the sweeps, and how
its time falls with workers.
"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from jfmerge.api import ingest
from jfmerge.bench.speed import time_interleaved
from jfmerge.compute.device import DeviceName
from jfmerge.compute.hardware import get_device
from jfmerge.compute.threads import available_cores
from jfmerge.pipeline.attempt import run_here
from jfmerge.pipeline.interrupts import process_pool
from jfmerge.pipeline.request import JobRequest, make_request
from jfmerge.records.checks import check_choice
from jfmerge.records.reflections import Reflections
from jfmerge.report.text import table_text
from jfmerge.simulation.settings import SimulationSettings
from jfmerge.simulation.simulate import simulate

_WEDGE_FRAMES = 20
# Å. Serial crystals seldom reach further, and thousands of wedges must fit in memory.
_WEDGE_D_MIN = 2.5
# Fewer sweeps are simulated sooner than a process starts.
_SWEEPS_PER_PROCESS = 25

Cases = dict[str, list[SimulationSettings]]


def growth_cases(sweep: SimulationSettings, grow: str, times: int, sweeps: int) -> Cases:
    """Returns the sweeps of each job to compare, the smallest job first and the largest last.

    - rows: a longer sweep, with the same unique reflections.
    - unique: a larger cell and a shorter sweep, with the same rows.
    - sweeps: `sweeps` thin wedges, as many longer ones, and the rows of those in more wedges.
    """
    check_choice("grow", grow, ("rows", "unique", "sweeps"))
    if grow == "rows":
        return {"1 ×": [sweep], f"{times} ×": [replace(sweep, frames=times * sweep.frames)]}
    plain = replace(sweep, dead_frames=(), weak_frames={})
    if grow == "unique":
        a, b, c, alpha, beta, gamma = sweep.cell
        a, b, c = (edge * times ** (1 / 3) for edge in (a, b, c))
        frames = max(sweep.frames // times, 1)
        large = replace(plain, cell=(a, b, c, alpha, beta, gamma), frames=frames)
        return {"1 ×": [sweep], f"{times} ×": [large]}

    def wedges(count: int, frames: int) -> list[SimulationSettings]:
        wedge = replace(plain, frames=frames, d_min=max(sweep.d_min, _WEDGE_D_MIN))
        return [replace(wedge, seed=sweep.seed + n) for n in range(count)]

    return {
        "1 ×": wedges(sweeps, _WEDGE_FRAMES),
        f"{times} × rows": wedges(sweeps, times * _WEDGE_FRAMES),
        f"{times} ×": wedges(times * sweeps, _WEDGE_FRAMES),
    }


def measure_growth(
    cases: Cases, workers: int | None, repeats: int, options: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns the stages' times and the peak memory of each case.

    With `workers`, it compares the last case on one worker and on that many instead.
    """
    if workers is None:
        requests = {
            name: make_request(_simulated(sweeps), None, options) for name, sweeps in cases.items()
        }
        return time_cases(requests, repeats)
    with TemporaryDirectory(prefix="jfmerge-bench-") as name:
        store = ingest(_simulated(list(cases.values())[-1]), Path(name, "store"))
        requests = {
            f"workers: {n}": make_request(store, None, {**options, "workers": n})
            for n in (1, workers)
        }
        return time_cases(requests, repeats)


def growth_text(cases: Mapping[str, Any]) -> str:
    first, *_, last = cases.values()
    rows = [
        [stage, *(f"{1000 * case['seconds'][stage]:.1f}" for case in cases.values())]
        for stage in first["seconds"]
    ]
    rows += [
        [f"{kind}, peak MB", *(f"{case['peak_bytes'][kind] / 1e6:.0f}" for case in cases.values())]
        for kind in first["peak_bytes"]
    ]
    lines = [
        f"{name}: {case['rows']} rows, {case['unique']} unique, sweeps: {case['sweeps']}, "
        f"blocks: {case['blocks']}; {case['hardware']}; "
        f"{min(case['totals']):.2f} to {max(case['totals']):.2f} s"
        for name, case in cases.items()
    ]
    ratio = last["seconds"]["total"] / first["seconds"]["total"]
    verdict = f"The last takes {ratio:.2f} times as long as the first"
    for kind, size in first["peak_bytes"].items():
        verdict += f", and {last['peak_bytes'][kind] / size:.2f} times the {kind}"
    return "\n".join([*lines, table_text(["median ms", *cases], rows, labelled=True), verdict])


def time_cases(requests: Mapping[str, JobRequest], repeats: int) -> dict[str, Any]:
    """Returns each request's median times. The first round warms the caches and is not counted."""
    timed = time_interleaved(list(requests.values()), repeats + 1)
    return {
        name: {
            "hardware": result.summary["hardware"],
            "blocks": result.summary["blocks"],
            "rows": result.summary["rows"]["input"],
            "unique": result.summary["overall"]["unique"],
            "sweeps": len(result.summary["sweeps"]),
            "seconds": {stage: median(run[stage] for run in warm) for stage in first},
            "totals": [run["total"] for run in warm],
            "peak_bytes": _peak_bytes(request, result.summary["device"]),
        }
        for (name, request), (result, (first, *warm)) in zip(requests.items(), timed, strict=True)
    }


def _peak_bytes(request: JobRequest, device: DeviceName) -> dict[str, int]:
    """Returns the most that one more run allocates beyond its input, by kind of memory."""
    if not request.settings.placement.is_here:
        return {}
    memories = dict.fromkeys([get_device(device).memory, get_device("cpu").memory])
    with ExitStack() as stack:
        peaks = {memory.kind: stack.enter_context(memory.measuring()) for memory in memories}
        run_here(request, lambda record: None)
        return {kind: peak() for kind, peak in peaks.items()}


def _simulated(sweeps: Sequence[SimulationSettings]) -> list[Reflections]:
    processes = min(available_cores(), len(sweeps) // _SWEEPS_PER_PROCESS)
    if processes < 2:
        return list(map(_reflections, sweeps))
    with process_pool(processes) as pool:
        return list(pool.map(_reflections, sweeps))


def _reflections(sweep: SimulationSettings) -> Reflections:
    return simulate(sweep).reflections
