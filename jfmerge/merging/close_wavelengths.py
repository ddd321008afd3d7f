"""Wavelengths so close that they may be one, written in two ways.

The number cannot tell: 0.9762 and 0.9763 Å are 12.7 keV rounded twice, while 0.9793 and 0.9794 Å
are selenium's peak and inflection. But a few eV matter only at an absorption edge, and whoever
measures there collects each wavelength as a data set in its own right.
"""

from collections.abc import Callable, Sequence

import gemmi
import numpy as np

from jfmerge.merging.wavelengths import common_wavelength, sweeps_by_wavelength
from jfmerge.records.sweep import Sweep

# In Å, and relative above 1 Å. Rounding to three decimals moves a wavelength by up to 0.0005 Å.
_CLOSE = 6e-4
# Of the unique reflections that the close sets have together.
_WHOLE = 0.8
# eV: what calibration and chemistry move an edge by, with its white line.
_EDGE_REACH = 30.0
# Electrons. The step of f″ is 3 or more at K and L3 edges.
_LEAST_STEP = 2.0
_CALCIUM, _URANIUM = 20, 92


def data_set_sweeps(
    sweeps: Sequence[Sweep], reflections: Callable[[list[int]], int]
) -> list[list[int]]:
    """In the order of their first sweeps. `reflections` counts the unique ones of some sweeps."""
    sets = sweeps_by_wavelength(sweeps)
    if len(sets) == 1:
        return sets
    # A set that was left out has no say.
    count = {own[0]: reflections(own) for own in sets}
    found = [own for own in sets if not count[own[0]]]
    wavelength = {own[0]: common_wavelength([sweeps[n] for n in own]) for own in sets}
    close: list[list[list[int]]] = []
    before = -np.inf
    for own in sorted((own for own in sets if count[own[0]]), key=lambda own: wavelength[own[0]]):
        if wavelength[own[0]] - before > _CLOSE * max(before, 1):
            close.append([])
        close[-1].append(own)
        before = wavelength[own[0]]
    for group in close:
        whole = []
        if len(group) > 1 and any(is_at_edge(wavelength[own[0]]) for own in group):
            together = reflections([n for own in group for n in own])
            whole = [own[0] for own in group if count[own[0]] >= _WHOLE * together]
        joined: dict[int, list[int]] = {first: [] for first in whole or group[0][:1]}
        for own in group:
            distances = {first: abs(wavelength[first] - wavelength[own[0]]) for first in joined}
            joined[min(distances, key=distances.__getitem__)] += own
        found += map(sorted, joined.values())
    return sorted(found)


def are_apart(one: Sweep, other: Sweep) -> bool:
    """Whether both state a wavelength, and these differ by more than rounding explains."""
    low, high = sorted((one.wavelength, other.wavelength))
    return low > 0 and high - low > _CLOSE * max(low, 1)


def is_at_edge(wavelength: float) -> bool:
    energy = gemmi.hc / wavelength
    return any(
        gemmi.cromer_liberman(z, energy + _EDGE_REACH)[1]
        > gemmi.cromer_liberman(z, energy - _EDGE_REACH)[1] + _LEAST_STEP
        for z in range(_CALCIUM, _URANIUM + 1)
    )
