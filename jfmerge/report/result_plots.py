"""Which plots a result has."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from jfmerge.reduction.outcome import FrameReport
from jfmerge.report.plot import Axis, Plot, Series, round_ticks
from jfmerge.scaling import fates

Rows = Sequence[Mapping[str, Any]]

_MOST_DIVIDERS = 60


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
    return [
        Plot("Correlation", x, correlations, include=(0, 1)),
        Plot("Mean I/σ", x, [series("I/σ", "i_over_sigma", ".1f")], include=(0,)),
        Plot("Completeness (%)", x, complete, include=(0, 100)),
        Plot("R factors", x, residuals, include=(0,)),
    ]


def frame_plots(frames: FrameReport, sweeps: Rows) -> list[Plot]:
    """Frames that were left out are gaps, and shaded."""
    x, used = frame_axis(sweeps), frames.fate == fates.KEPT
    edges = x.span[0] + np.flatnonzero(np.diff(~used, prepend=False, append=False))
    x = replace(x, shaded=edges.reshape(-1, 2).tolist())
    scale, b = (np.where(used, values, np.nan) for values in (frames.scale, frames.b))
    return [
        Plot("Scale", x, [Series("scale", scale, "#.3g")], include=(0,)),
        Plot("Relative B (Å²)", x, [Series("B", b, ".2f")], include=(-0.5, 0.5)),
    ]


def resolution_axis(shells: Rows) -> Axis:
    """Linear in 1/d², and labelled with d."""
    edges = np.array([[shell["d_max"], shell["d_min"]] for shell in shells], float)
    end = float(edges.min() ** -2)
    ticks = [(at, f"{at**-0.5:.2f}") for at in np.linspace(0, end, 6)[1:].tolist()]

    def describe(first: int, last: int) -> str:
        return f"{edges[first, 0]:.2f} to {edges[last, 1]:.2f} Å"

    return Axis("Resolution (Å)", (edges**-2).mean(axis=1), (0, end), ticks, describe)


def frame_axis(sweeps: Rows) -> Axis:
    """One sweep is numbered as in its file. Several follow each other, counted from 1."""
    starts = np.cumsum([0, *(sweep["frames"] for sweep in sweeps)])
    alone = len(sweeps) == 1
    values = np.arange(starts[-1], dtype=float) + (sweeps[0]["first_frame"] if alone else 1)
    span = (values[0] - 0.5, values[-1] + 0.5)

    def name(index: int) -> str:
        sweep = int(np.searchsorted(starts, index, side="right"))
        frame = sweeps[sweep - 1]["first_frame"] + index - starts[sweep - 1]
        return str(frame) if alone else f"{sweep}:{frame}"

    def describe(first: int, last: int) -> str:
        return f"frame {name(first)}" if first == last else f"frames {name(first)} to {name(last)}"

    title = "Frame" if alone else f"Frame, through {len(sweeps)} sweeps"
    dividers = (starts[1:-1] + 0.5).tolist() if len(sweeps) <= _MOST_DIVIDERS else []
    return Axis(title, values, span, round_ticks(*span, least_step=1), describe, dividers)
