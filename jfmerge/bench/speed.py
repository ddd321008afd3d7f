"""Times each stage of a merge, from arrays in host memory to merged arrays and statistics.

A stage is compared with its floor: the time to move its input and output through memory once, at
the bandwidth measured on this device.
"""

import resource
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from statistics import mean, median
from typing import Any, NamedTuple

import numpy as np

from jfmerge.api import open_runner
from jfmerge.compute.blocks import array_bytes, row_bytes
from jfmerge.compute.device import Device
from jfmerge.compute.hardware import get_device, gpu_problem
from jfmerge.compute.nvidia import device_uuid, watching_card
from jfmerge.compute.threads import in_threads, thread_count
from jfmerge.merging.unique_reflections import Fulls
from jfmerge.pipeline.request import JobRequest, make_request
from jfmerge.pipeline.result import Result
from jfmerge.records.reflections import Reflections
from jfmerge.report.text import number, table_text
from jfmerge.scaling.photons import Photons
from jfmerge.simulation.simulate import Simulation
from jfmerge.simulation.truth import compare_with_truth

# Larger than any cache.
_PROBE_BYTES = 1 << 28
_PROBES = 5
_WATCHED_SECONDS = 2.0
# Intensity, σ and count of I(+), I(−) and their mean.
_MERGED_BYTES = 3 * 20


Seconds = dict[str, float]


def measure_speed(
    simulation: Simulation, repeats: int, options: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns the median seconds of each stage over `repeats` warm runs, with its floor.

    A first run warms the caches and is reported separately.
    """
    request = make_request(simulation.reflections, None, options)
    ((result, (first, *warm)),) = time_interleaved([request], repeats + 1)
    merged, summary = result.merged, result.summary
    truth = compare_with_truth(simulation.truth, merged.hkl, merged.intensity, merged.sigma)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    is_on_card = summary["device"] == "gpu" and request.settings.placement.is_here
    card = _card_use(request, warm[-1]["total"]) if is_on_card else {}
    moved, rates, floors = least_bytes(simulation.reflections, summary), None, {}
    # The workers of a cluster may have a card where this machine has none.
    if summary["device"] == "cpu" or not gpu_problem():
        rates = measure_rates(get_device(summary["device"]))
        floors = floor_seconds(moved, array_bytes(simulation.reflections.rows), rates)
        floors["total"] = sum(floors.values())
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
        "least_bytes": moved | {"total": sum(moved.values())},
        "floor_seconds": floors,
        "bytes_per_second": rates._asdict() if rates else {},
        "peak_host_bytes": peak if sys.platform == "darwin" else peak * 1024,
        "card": card,
        "r_against_truth": truth.r,
    }


def speed_text(found: Mapping[str, Any]) -> str:
    def row(stage: str) -> list[str]:
        size, floor = found["least_bytes"].get(stage), found["floor_seconds"].get(stage)
        return [
            stage,
            *(f"{1000 * found[key][stage]:.1f}" for key in ("seconds", "fastest", "slowest")),
            number(size and size / 1e6, ".0f"),
            number(floor and 1000 * floor, ".2f"),
            number(floor and found["seconds"][stage] / floor, ".0f"),
        ]

    headings = ["stage", "median ms", "fastest", "slowest", "MB to move", "floor ms", "times floor"]
    rates = found["bytes_per_second"].items()
    card = [
        f"Kernels ran for {use['busy']:.0%} of the time; the driver saw at most "
        f"{use['peak_bytes'] / 2**30:.2f} GiB in use, with the context"
        for use in filter(None, [found["card"]])
    ]
    return "\n".join(
        [
            found["hardware"]
            + "".join(f"; {name} {rate / 1e9:.0f} GB/s" for name, rate in rates if rate),
            f"{found['partials']} partials, {found['fulls']} fulls, {found['unique']} unique, "
            f"blocks: {found['blocks']}, warm runs: {found['repeats']}",
            table_text(headings, list(map(row, found["seconds"])), labelled=True),
            f"First run {found['first_run_seconds']:.2f} s; R against the truth "
            f"{found['r_against_truth']:.4f}; peak memory of this process, with the simulation, "
            f"{found['peak_host_bytes'] / 2**30:.2f} GiB",
            *card,
        ]
    )


def _card_use(request: JobRequest, seconds: float) -> dict[str, float]:
    """Returns the card's busy share and the driver's peak, while the job runs again and again."""
    with watching_card(device_uuid(0)) as readings:
        time_interleaved([request], max(round(_WATCHED_SECONDS / seconds), 2))
    if not readings:
        return {}
    # The first readings are means that reach back before the first job.
    busy = mean(each.busy for each in readings[len(readings) // 3 :])
    return {"busy": busy, "peak_bytes": max(each.bytes for each in readings)}


def time_interleaved(
    requests: Sequence[JobRequest], rounds: int
) -> list[tuple[Result, list[Seconds]]]:
    """Returns, for each request, its last result and the stages' seconds in every round.

    The requests alternate, so that a change in the machine's speed affects them all alike.
    """
    runs: list[list[Seconds]] = [[] for _ in requests]
    results: dict[int, Result] = {}
    with ExitStack() as stack:
        runners = [stack.enter_context(open_runner(each.settings.placement)) for each in requests]
        for _ in range(rounds):
            for n, (request, runner) in enumerate(zip(requests, runners, strict=True)):
                start = time.perf_counter()
                result = runner(request, lambda record: None)
                runs[n].append(result.summary["seconds"] | {"total": time.perf_counter() - start})
                assert isinstance(result, Result)
                results[n] = result
    return list(zip(results.values(), runs, strict=True))


class Rates(NamedTuple):
    """Bandwidths in bytes per second."""

    memory: float
    """Bytes read plus bytes written, in a copy on the device."""
    upload: float | None
    """From the host to the card. None for the CPU."""


def measure_rates(device: Device) -> Rates:
    """Returns the device's bandwidths, each the best of several copies of 256 MiB."""
    host = np.ones(_PROBE_BYTES // 8)
    source, target = device.upload(host), device.zeros(len(host), host.dtype)
    pieces = thread_count() if device.name == "cpu" else 1
    pairs = list(zip(*(device.xp.array_split(a, pieces) for a in (target, source)), strict=True))

    def rate(size: int, work: Callable[[], object]) -> float:
        seconds = []
        for _ in range(_PROBES):
            start = time.perf_counter()
            work()
            # Waits for the card.
            device.download(target[:1])
            seconds.append(time.perf_counter() - start)
        return size / min(seconds)

    memory = rate(2 * _PROBE_BYTES, lambda: in_threads(lambda pair: device.xp.copyto(*pair), pairs))
    if device.name == "cpu":
        return Rates(memory, None)
    return Rates(memory, rate(_PROBE_BYTES, lambda: device.upload(host)))


def least_bytes(reflections: Reflections, summary: Mapping[str, Any]) -> dict[str, int]:
    """Returns the bytes that each stage must move.

    A stage reads its input once and writes its result once. The fit of the corrections reads its
    input once in each round.
    """
    photons = len(reflections) * row_bytes(Photons)
    fulls = summary["overall"]["observations"] * row_bytes(Fulls)
    merged = summary["overall"]["unique"] * _MERGED_BYTES
    return {
        "prepare": array_bytes(reflections.rows) + photons,
        "frame_scales": photons,
        "fulls": photons + fulls,
        "shuffle": 2 * fulls,
        "corrections": summary["corrections"]["rounds"] * fulls,
        "error_model": fulls,
        "symmetry": fulls,
        "poor_parts": fulls,
        "merge": fulls + merged,
        "statistics": fulls + merged,
    }


def floor_seconds(moved: Mapping[str, int], uploaded: int, rates: Rates) -> dict[str, float]:
    """Returns the time that each stage needs just to move its bytes."""
    floors = {stage: size / rates.memory for stage, size in moved.items()}
    if rates.upload:
        floors["prepare"] += uploaded / rates.upload
    return floors
