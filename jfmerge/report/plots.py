"""The plots of the HTML report: which values each shows, and on which axes.

`svg.py` draws them, and `frames.py` has those by frame.
"""

from collections.abc import Iterator, Mapping, Sequence
from math import ceil, floor
from typing import Any

import numpy as np

from jfmerge.merging.criteria import CC_HALF_LIMIT
from jfmerge.merging.error_model import ErrorModel
from jfmerge.merging.resolution_limits import ResolutionLimits
from jfmerge.records.arrays import F64
from jfmerge.report.few_pairs import few_pairs
from jfmerge.report.svg import Axis, Plot, Series, Ticks, round_ticks
from jfmerge.report.wavelength_tables import shown_pairs

Rows = Sequence[Mapping[str, Any]]

_I_OVER_SIGMA_LIMIT = 2
_NOISE_OVER_SIGMA = 0.8
_COLOURS = 3
# The R of a shell of noise has no bound, and would flatten all the others.
_LARGEST_R = 3.0
_WEAKEST = 0.1


def cycle_plot(cycles: Rows) -> Plot:
    """Returns R and R_free by cycle of refinement."""
    last = max(len(cycles) - 1, 1)
    x = Axis(
        "cycle",
        np.arange(len(cycles), dtype=float),
        (0, last),
        round_ticks(0, last, 1),
        lambda first, _: f"cycle {first}, {cycles[first]['step']}",
    )
    names = {"r_free": "Rfree", "r_work": "Rwork"}
    series = [Series(names[key], np.array([each[key] for each in cycles], float)) for key in names]
    return Plot("R by cycle", x, series)


def resolution_plots(shells: Rows) -> list[Plot]:
    """Returns CC, I/σ, completeness and R by resolution, from the `shells` of summary.json.

    Figures from too few pairs are left out.
    """
    x = resolution_axis(shells)

    def series(name: str, key: str, style: str = ".3f", factor: float = 1) -> Series:
        values = [None if few_pairs(shell, key) else shell[key] for shell in shells]
        return Series(name, factor * np.array(values, float), style)

    correlations = [series("CC½", "cc_half"), series("CCanom", "cc_anom")]
    complete = [
        series("all", "completeness", ".1f", 100),
        series("anomalous", "anomalous_completeness", ".1f", 100),
    ]
    residuals = [series(f"R{kind}", f"r_{kind}") for kind in ("meas", "merge", "pim")]
    return [
        Plot("Correlation", x, correlations, (0, 1), CC_HALF_LIMIT),
        Plot("Mean I/σ", x, [series("I/σ", "i_over_sigma", ".1f")], (0,), _I_OVER_SIGMA_LIMIT),
        Plot("Completeness (%)", x, complete, include=(0, 100)),
        Plot("R factors", x, residuals, include=(0,), limits=(0, _LARGEST_R)),
    ]


def difference_plots(summary: Mapping[str, Any]) -> Iterator[Plot]:
    """Yields the anomalous correlation and the dispersive differences of the pairs of data sets."""
    pairs = shown_pairs(summary)
    x = resolution_axis(pairs[0][1]["shells"])
    for title, key, reach, threshold in (
        ("Anomalous CC", "cc_anom", (0, 1), CC_HALF_LIMIT),
        ("Dispersive |ΔI|/σ", "dispersive_over_sigma", (0,), _NOISE_OVER_SIGMA),
        ("Dispersive ΔF/F", "dispersive_ratio", (0,), None),
    ):
        curves = [
            Series(name, np.array([shell[key] for shell in pair["shells"]], float))
            for name, pair in pairs
        ]
        for first in range(0, len(curves), _COLOURS):
            yield Plot(title, x, curves[first : first + _COLOURS], reach, threshold)


def limit_plots(limits: ResolutionLimits) -> Iterator[Plot]:
    """Yields CC½ of the uncut data, overall and by direction. The part that was cut is shaded."""
    fit = limits.cc_half
    if len(fit.inverse_d2) < 2:
        return
    x = _thin_shell_axis(fit.inverse_d2, limits.cut)
    curves = [Series("CC½", fit.observed), Series("fit", fit.fitted, is_model=True)]
    yield Plot("Resolution limit", x, curves, (0, 1), CC_HALF_LIMIT)
    curves = [
        Series(one.name, np.interp(x.values, cone.inverse_d2, cone.observed, np.nan, np.nan))
        for one in limits.directions
        if len((cone := one.cc_half).inverse_d2)
    ]
    if curves:
        yield Plot("CC½ by direction", x, curves, (0, 1), CC_HALF_LIMIT)


def intensity_plots(diagnoses: Mapping[str, Any]) -> Iterator[Plot]:
    """Yields the Wilson plot and the L test, where the diagnoses have them."""
    if (wilson := diagnoses["wilson"]) and wilson["inverse_d2"]:
        curves = [
            Series("ln ⟨I⟩", np.array(wilson["log_intensity"]), ".2f"),
            Series("protein", np.array(wilson["fitted"], float), ".2f", is_model=True),
        ]
        yield Plot("Wilson plot", _thin_shell_axis(np.array(wilson["inverse_d2"])), curves)
    if twinning := diagnoses["twinning"]:
        size = np.linspace(0, 1, len(twinning["cumulative_l"]))
        x = Axis("|L|", size, (0, 1), round_ticks(0, 1), lambda at, _: f"|L| up to {size[at]:.2f}")
        curves = [
            Series("data", np.array(twinning["cumulative_l"])),
            Series("twin", size * (3 - size**2) / 2, is_model=True),
            Series("untwinned", size, is_model=True),
        ]
        yield Plot("L test", x, curves)


def error_plots(errors: ErrorModel) -> Iterator[Plot]:
    """Yields the observed scatter against that of the error model, by signal strength."""
    if not errors.bins:
        return
    strength, variance = np.array(errors.bins).T
    signal = np.maximum(np.sqrt(strength), _WEAKEST)
    modelled = errors.a + errors.b**2 * strength
    at = np.log10(signal)
    span = (at[0] - 0.1, at[-1] + 0.1)
    ticks = [
        (float(np.log10(factor) + power), f"{factor * 10.0**power:g}")
        for power in range(floor(span[0]), ceil(span[1]))
        for factor in (1, 3)
    ]
    x = Axis(
        "I/σ by counting statistics",
        at,
        span,
        [tick for tick in ticks if span[0] <= tick[0] <= span[1]],
        lambda first, _: f"I/σ {signal[first]:.3g} by counting",
        "log",
    )
    curves = [
        Series("data", signal / np.sqrt(variance), ".1f"),
        Series("model", signal / np.sqrt(modelled), ".1f", is_model=True),
    ]
    yield Plot("I over its scatter", x, curves, (0, errors.isa or 0), errors.isa)
    curves = [
        Series("model", np.sqrt(variance / modelled), ".2f"),
        Series("counting", np.sqrt(variance), ".2f"),
    ]
    yield Plot("Scatter over σ", x, curves, (0, 1.5), 1)


def resolution_ticks(end: float) -> Ticks:
    """Returns ticks labelled with d in Å, for an axis from 0 to `end` in 1/Å²."""
    return [(at, f"{at**-0.5:.2f}") for at in np.linspace(0, end, 6)[1:].tolist()]


def resolution_axis(shells: Rows) -> Axis:
    """Returns an axis that is linear in 1/d² and labelled with d."""
    edges = np.array([[shell["d_max"], shell["d_min"]] for shell in shells], float)
    end = float(edges.min() ** -2)
    ticks = resolution_ticks(end)

    def describe(first: int, last: int) -> str:
        return f"{edges[first, 0]:.2f} to {edges[last, 1]:.2f} Å"

    middles = (edges**-2).mean(axis=1)
    return Axis("Resolution (Å)", middles, (0, end), ticks, describe, "resolution")


def _thin_shell_axis(inverse_d2: F64, cut: float | None = None) -> Axis:
    beyond = 0.0 if cut is None else cut**-2
    end = 1.02 * max(float(inverse_d2[-1]), beyond)

    def describe(first: int, last: int) -> str:
        return " to ".join(dict.fromkeys(f"{inverse_d2[at] ** -0.5:.2f} Å" for at in (first, last)))

    shaded = [(beyond, end)] if beyond else []
    ticks = resolution_ticks(end)
    return Axis("Resolution (Å)", inverse_d2, (0, end), ticks, describe, "resolution", shaded)
