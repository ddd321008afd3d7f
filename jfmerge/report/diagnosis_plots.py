"""The plots of the intensities' statistics, of the resolution limits and of the error model."""

from collections.abc import Iterator, Mapping
from math import ceil, floor
from typing import Any

import numpy as np

from jfmerge.merging.error_model import ErrorModel
from jfmerge.merging.limits import Limits
from jfmerge.records.arrays import F64
from jfmerge.report.plot import Axis, Plot, Series, round_ticks
from jfmerge.report.result_plots import CC_HALF_LIMIT, resolution_ticks

_WEAKEST = 0.1


def intensity_plots(diagnoses: Mapping[str, Any]) -> Iterator[Plot]:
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


def limit_plots(limits: Limits) -> Iterator[Plot]:
    """Of the uncut data; what was cut is shaded."""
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


def error_plots(errors: ErrorModel) -> Iterator[Plot]:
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


def _thin_shell_axis(inverse_d2: F64, cut: float | None = None) -> Axis:
    beyond = 0.0 if cut is None else cut**-2
    end = 1.02 * max(float(inverse_d2[-1]), beyond)

    def describe(first: int, last: int) -> str:
        return " to ".join(dict.fromkeys(f"{inverse_d2[at] ** -0.5:.2f} Å" for at in (first, last)))

    shaded = [(beyond, end)] if beyond else []
    return Axis("Resolution (Å)", inverse_d2, (0, end), resolution_ticks(end), describe, (), shaded)
