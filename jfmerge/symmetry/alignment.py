"""Choosing an indexing for each of a few hundred sweeps, from a table of every two of them.

A consistent set is grown from a seed, and each sweep is then revisited, as in Kabsch, Acta Cryst.
D70 (2014) 2204. An option is one of a group's alternative indexings, as a position in its `Cosets`.
"""

from math import inf
from typing import NamedTuple

import numpy as np

from jfmerge.compute.hardware import get_device
from jfmerge.compute.kernel import HeavyItemKernel
from jfmerge.records.arrays import F64, I64
from jfmerge.symmetry.holohedry import Holohedry, Subgroup, cosets

MAX_PASSES = 20
LEAST_GAIN = 1e-9
"""A sweep keeps its option unless another gains more than this."""


class _Table(NamedTuple):
    sweeps: int
    options: int
    rotations: int
    gains: F64
    alone: F64
    matching: I64
    """As [b, R], the option that makes R an operator of the group, if the other sweep has b."""


def align_sweeps(gains: F64, alone: F64, starts: I64, holohedry: Holohedry, group: Subgroup) -> I64:
    """Returns the option of each sweep that gains the most.

    `gains` has, as [j, i, R], the gain of merging reflections h of sweep i with h R of another
    sweep j. `alone` has that within each sweep, as [sweep, option]. Each row of `starts` is tried,
    and has an option for some sweeps and −1 for the others.
    """
    options = cosets(holohedry, group)
    matching = options.of[holohedry.product[:, options.first].T].ravel()
    sweeps, count = alone.shape
    table = _Table(sweeps, count, len(holohedry), gains.ravel(), alone.ravel(), matching)
    chosen, totals = starts.copy(), np.tile(table.alone, len(starts))
    _align(get_device("cpu"), len(starts), table, chosen.ravel(), totals)
    # Each pair of sweeps counts twice in the totals.
    twice = totals.reshape(-1, sweeps, count) + alone
    gain = np.take_along_axis(twice, chosen[..., None], 2).sum(axis=(1, 2))
    # Indexings that differ by a common rotation are equally good, but for rounding.
    return np.asarray(chosen[(gain >= gain.max() - LEAST_GAIN * abs(gain.max())).argmax()])


@HeavyItemKernel
def _align(start: int, table: _Table, chosen: I64, totals: F64) -> None:
    """Completes and improves one start. `totals` has the gain of each option of each sweep."""
    first, unplaced = start * table.sweeps, 0
    for sweep in range(table.sweeps):
        if chosen[first + sweep] >= 0:
            _add(table, first, sweep, int(chosen[first + sweep]), 1.0, totals)
        else:
            unplaced += 1
    for _ in range(unplaced):
        clearest, its_option, most = 0, 0, -1.0
        for sweep in range(table.sweeps):
            if chosen[first + sweep] < 0:
                option, lead = _best_option(table, first + sweep, totals)
                if lead > most:
                    clearest, its_option, most = sweep, option, lead
        chosen[first + clearest] = its_option
        _add(table, first, clearest, its_option, 1.0, totals)
    passes, changed = 0, True
    while changed and passes < MAX_PASSES:
        passes, changed = passes + 1, False
        for sweep in range(table.sweeps):
            at, before = (first + sweep) * table.options, int(chosen[first + sweep])
            option = _best_option(table, first + sweep, totals)[0]
            if totals[at + option] > totals[at + before] + LEAST_GAIN:
                _add(table, first, sweep, option, 1.0, totals)
                _add(table, first, sweep, before, -1.0, totals)
                chosen[first + sweep] = option
                changed = True


def _best_option(table: _Table, row: int, totals: F64) -> tuple[int, float]:
    """Returns the option with the largest total, and its lead over the next."""
    best, largest, second = 0, -inf, -inf
    for option in range(table.options):
        total = float(totals[row * table.options + option])
        best = option if total > largest else best
        second = max(second, min(total, largest))
        largest = max(largest, total)
    return best, largest - second


def _add(table: _Table, first: int, sweep: int, option: int, sign: float, totals: F64) -> None:
    """Adds to the totals of the other sweeps what they gain with this one."""
    for rotation in range(table.rotations):
        at = first * table.options + int(table.matching[option * table.rotations + rotation])
        row = sweep * table.sweeps * table.rotations + rotation
        for other in range(table.sweeps):
            totals[at + other * table.options] += sign * table.gains[row + other * table.rotations]
