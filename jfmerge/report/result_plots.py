"""Which plots a result has."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

import numpy as np

from jfmerge.reduction.outcome import FrameReport
from jfmerge.report.plot import Axis, Plot, Series, Ticks, round_ticks
from jfmerge.scaling import fates

Rows = Sequence[Mapping[str, Any]]

CC_HALF_LIMIT = 0.3
_I_OVER_SIGMA_LIMIT = 2
_MOST_DIVIDERS = 60
# The R of a shell of noise has no bound, and would flatten all the others.
_LARGEST_R = 3.0


def resolution_plots(shells: Rows) -> list[Plot]:
    """`shells` is as in summary.json."""
    x = resolution_axis(shells)

    def series(name: str, key: str, style: str = ".3f", factor: float = 1) -> Series:
        return Series(name, factor * np.array([shell[key] for shell in shells], float), style)

    correlations = [series("CC½", "cc_half"), series("CCanom", "cc_anom")]
    complete = [
        series("all", "completeness", ".1f", 100),
        series("anomalous", "anomalous_completeness", ".1f", 100),
    ]
    residuals = [series(f"R{kind}", f"r_{kind}") for kind in ("meas", "merge", "pim")]
    for one in residuals:
        one.values[one.values > _LARGEST_R] = np.nan
    return [
        Plot("Correlation", x, correlations, (0, 1), CC_HALF_LIMIT),
        Plot("Mean I/σ", x, [series("I/σ", "i_over_sigma", ".1f")], (0,), _I_OVER_SIGMA_LIMIT),
        Plot("Completeness (%)", x, complete, include=(0, 100)),
        Plot("R factors", x, residuals, include=(0,)),
    ]


def frame_plots(frames: FrameReport, sweeps: Rows) -> list[Plot]:
    """Frames that were left out are gaps, and shaded."""
    x, used = frame_axis(sweeps), frames.fate == fates.KEPT
    edges = x.span[0] + np.flatnonzero(np.diff(~used, prepend=False, append=False))
    x = replace(x, shaded=edges.reshape(-1, 2).tolist())
    scale, b, r_meas = (
        np.where(used, one, np.nan) for one in (frames.scale, frames.b, frames.r_meas)
    )
    return [
        Plot("Scale", x, [Series("scale", scale, "#.3g")], include=(0,)),
        Plot("Relative B (Å²)", x, [Series("B", b, ".2f")], include=(-0.5, 0.5)),
        Plot("Rmeas", x, [Series("Rmeas", r_meas)], include=(0,)),
        # It may be why a frame was left out, so those have theirs too.
        Plot("Correlation with the rest", x, [Series("CC", frames.correlation)], include=(0.9, 1)),
    ]


def resolution_ticks(end: float) -> Ticks:
    """For an axis from 0 to `end` in 1/Å²."""
    return [(at, f"{at**-0.5:.2f}") for at in np.linspace(0, end, 6)[1:].tolist()]


def resolution_axis(shells: Rows) -> Axis:
    """Linear in 1/d², and labelled with d."""
    edges = np.array([[shell["d_max"], shell["d_min"]] for shell in shells], float)
    end = float(edges.min() ** -2)
    ticks = resolution_ticks(end)

    def describe(first: int, last: int) -> str:
        return f"{edges[first, 0]:.2f} to {edges[last, 1]:.2f} Å"

    return Axis("Resolution (Å)", (edges**-2).mean(axis=1), (0, end), ticks, describe)


def frame_axis(sweeps: Rows) -> Axis:
    """One sweep is numbered as in its file. Several follow each other, counted from 1."""
    starts = [0, *accumulate(sweep["frames"] for sweep in sweeps)]
    alone = len(sweeps) == 1
    values = np.arange(starts[-1], dtype=float) + (sweeps[0]["first_frame"] if alone else 1)
    span = (values[0] - 0.5, values[-1] + 0.5)

    def name(index: int) -> str:
        sweep = bisect_right(starts, index)
        frame = sweeps[sweep - 1]["first_frame"] + index - starts[sweep - 1]
        return str(frame) if alone else f"{sweep}:{frame}"

    def describe(first: int, last: int) -> str:
        return f"frame {name(first)}" if first == last else f"frames {name(first)} to {name(last)}"

    title = "Frame" if alone else f"Frame, through {len(sweeps)} sweeps"
    dividers = [start + 0.5 for start in starts[1:-1]] if len(sweeps) <= _MOST_DIVIDERS else []
    return Axis(
        title, values, span, round_ticks(*span, least_step=1), describe, dividers, wide=True
    )
