"""Line plots as inline SVG, which shows the values under the pointer.

They need no script and no network, so they work in a saved notebook and in a file. Text and axes
take the colour of the page, so they suit any theme. The page includes templates/style.css.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import ceil, floor, log10
from typing import Any, NamedTuple

import numpy as np

from jfmerge.records.arrays import F64
from jfmerge.report.templating import render

Ticks = list[tuple[float, str]]

_WIDTH, _HEIGHT = 320, 200
_LEFT, _RIGHT, _TOP, _BOTTOM = 42, 308, 8, 164
# These bound a plot's size, whatever the number of points.
_MOST_READINGS = 120
_MOST_CORNERS = 1200
_MOST_DOTS = 40


@dataclass(frozen=True, eq=False)
class Series:
    name: str
    values: F64
    """One for each x. NaN leaves a gap."""
    style: str = ".3f"


@dataclass(frozen=True, eq=False)
class Axis:
    title: str
    values: F64
    """Ascending."""
    span: tuple[float, float]
    ticks: Ticks
    describe: Callable[[int, int], str]
    """Names the points from a first to a last index."""
    dividers: Sequence[float] = ()
    shaded: Sequence[tuple[float, float]] = ()
    """Stretches that were left out."""


@dataclass(frozen=True, eq=False)
class Plot:
    title: str
    x: Axis
    series: Sequence[Series]
    include: Sequence[float] = ()
    """Values that the y axis must reach."""


class _Scale(NamedTuple):
    low: float
    high: float
    start: float
    end: float

    def __call__(self, value: Any) -> Any:
        return self.start + (value - self.low) / (self.high - self.low) * (self.end - self.start)


def plot_html(plot: Plot) -> str:
    values = np.concatenate([*(series.values for series in plot.series), plot.include])
    low, high = _padded(values[np.isfinite(values)])
    x, y = _Scale(*plot.x.span, _LEFT, _RIGHT), _Scale(low, high, _BOTTOM, _TOP)
    across = x(plot.x.values)
    lines = [
        {"name": series.name, "path": _path(across, y(series.values))}
        for series in plot.series
        if np.isfinite(series.values).any()
    ]
    return render(
        "plot.html",
        plot=plot,
        box={"width": _WIDTH, "height": _HEIGHT, "x": x, "y": y},
        x_ticks=[(round(x(value), 1), label) for value, label in plot.x.ticks],
        y_ticks=[(round(y(value), 1), label) for value, label in round_ticks(low, high)],
        dividers=[round(x(value), 1) for value in plot.x.dividers],
        shaded=[(round(x(a), 1), max(round(x(b) - x(a), 1), 0.5)) for a, b in plot.x.shaded],
        lines=lines,
        dotted=len(across) <= _MOST_DOTS,
        readings=_readings(plot, across),
    )


def round_ticks(low: float, high: float, least_step: float = 0) -> Ticks:
    """At most six multiples of 1, 2 or 5 times a power of ten."""
    rough = max((high - low) / 5.9, least_step)
    power = 10.0 ** floor(log10(rough))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
    decimals = max(-floor(log10(step)), 0)
    multiples = range(ceil(low / step), floor(high / step) + 1)
    return [(n * step, f"{n * step:.{decimals}f}") for n in multiples]


def _padded(values: F64) -> tuple[float, float]:
    low, high = (float(values.min()), float(values.max())) if len(values) else (0.0, 1.0)
    margin = 0.05 * (high - low) if high - low > 1e-6 * abs(high) else 0.05 * abs(high) or 1.0
    return (0.0 if low == 0 < high else low - margin), high + margin


def _path(x: F64, y: F64) -> list[list[str]]:
    """Runs of corners. Of too many the extremes are kept, so that one bad frame still shows."""
    kept = list(range(len(x)))
    if len(x) > _MOST_CORNERS:
        kept = []
        for part in np.array_split(np.arange(len(x)), _MOST_CORNERS // 3):
            lowest = np.where(np.isfinite(y[part]), y[part], np.inf).argmin()
            highest = np.where(np.isfinite(y[part]), y[part], -np.inf).argmax()
            kept += sorted({*part[[lowest, highest]], *part[~np.isfinite(y[part])][:1]})
    runs: list[list[str]] = [[]]
    for at in kept:
        if np.isfinite(y[at]):
            runs[-1].append(f"{x[at]:.1f},{y[at]:.1f}")
        else:
            runs.append([])
    return [run for run in runs if run]


def _readings(plot: Plot, x: F64) -> list[dict[str, Any]]:
    """Strips side by side, each with the text that it shows under the pointer."""
    parts = np.array_split(np.arange(len(x)), min(len(x), _MOST_READINGS))
    between = [(x[before[-1]] + x[after[0]]) / 2 for before, after in pairwise(parts)]
    readings = []
    for part, (left, right) in zip(parts, pairwise([_LEFT, *between, _RIGHT]), strict=True):
        lines = [f"{s.name} {_range_text(s.values[part], s.style)}" for s in plot.series]
        text = "\n".join([plot.x.describe(int(part[0]), int(part[-1])), *lines])
        readings.append({"width": round(float(right - left), 2), "text": text})
    return readings


def _range_text(values: F64, style: str) -> str:
    if not len(known := values[np.isfinite(values)]):
        return "–"
    return " to ".join(dict.fromkeys(format(end, style) for end in (known.min(), known.max())))
