"""Whether the Bijvoet differences hold signal, and to what resolution."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from jfmerge.merging.statistics import ShellStatistics

# The usual limit for finding a substructure: Schneider and Sheldrick, Acta Cryst. D58 (2002) 1772.
_USEFUL_CC = 0.3
_SIGNIFICANCE = 5.0


@dataclass(frozen=True, kw_only=True)
class AnomalousSignal:
    found: bool
    cc_anom: float | None
    slope: float | None
    """Of the normal probability plot of the differences; 1 without signal."""
    d_min: float | None
    """Å: the end of the run of inner shells whose CC_anom is 0.3 or more."""


def find_anomalous_signal(
    overall: ShellStatistics, shells: Sequence[ShellStatistics], pairs: int
) -> AnomalousSignal:
    """`pairs` counts the acentric reflections of which both hands were measured."""
    useful = np.logical_and.accumulate([(shell.cc_anom or 0) >= _USEFUL_CC for shell in shells])
    inner = shells[: int(useful.sum())]
    cc_anom, slope = overall.cc_anom, overall.anomalous_slope
    # Each guards the other: a few pairs can correlate by chance, and wrong sigmas give a slope.
    correlates = cc_anom is not None and cc_anom >= _USEFUL_CC
    spreads = slope is not None and (slope - 1) * pairs**0.5 > _SIGNIFICANCE
    return AnomalousSignal(
        found=correlates and spreads,
        cc_anom=cc_anom,
        slope=slope,
        d_min=inner[-1].d_min if inner and spreads else None,
    )
