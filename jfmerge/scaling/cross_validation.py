"""The cross-validation that sets the strength of each correction term's prior.

A term's strength is chosen by how well a fit to three folds of the unique reflections predicts the
fourth. The problem is quadratic, so the normal equations of the folds give that without another
pass over the data.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from jfmerge.compute.hardware import get_device
from jfmerge.compute.kernel import HeavyItemKernel
from jfmerge.compute.threads import thread_count
from jfmerge.records.arrays import F64, I64
from jfmerge.scaling.cholesky import factorise, subtract_rows
from jfmerge.scaling.correction_terms import STARTING_STRENGTHS, SWEEP_SCALE
from jfmerge.scaling.normal_matrices import FOLDS, FoldEquations

# Multiples of a term's starting strength. The first switches it off.
_TRIALS = np.array([0, *(2 ** (np.arange(-8, 6) / 2))])
# The least fall in χ² that keeps a term. Chance alone seldom gains this much.
MIN_GAIN = 6.0
_CLEAR_GAIN = 100.0
# Of the strengths that come this close to the best gain, the weakest is taken.
_TOLERANCE = 2.0


@dataclass(frozen=True)
class TermValidation:
    """The result of cross-validating one term."""

    strength: float
    """The r.m.s. of the prior; 0 for a term that is switched off."""
    gain: float
    """The fall in χ² of held-out reflections that the term adds to the others."""


def validate(
    equations: Sequence[FoldEquations], kinds: I64, start: Mapping[str, float]
) -> dict[str, TermValidation]:
    """Returns the best strength of each term, with the others fitted at theirs from `start` on.

    `kinds` has the position in `start` of each parameter's term. It ascends in a normal block.
    """
    strengths = dict(start)
    verdicts: dict[str, TermValidation] = {}

    def judge(name: str) -> None:
        trials, kind = STARTING_STRENGTHS[name] * _TRIALS, list(start).index(name)
        units = np.array(list((strengths | {name: 1.0}).values()))[kinds]
        loss = np.sum([held_out_loss(own, kinds, kind, units, trials) for own in equations], axis=0)
        gain = loss[0] - loss
        chosen = int((gain >= gain.max() - _TOLERANCE).argmax()) if gain.max() > MIN_GAIN else 0
        strengths[name] = float(trials[chosen])
        verdicts[name] = TermValidation(strengths[name], float(gain[chosen]))

    names = [name for name in strengths if name != SWEEP_SCALE]
    for name in names:
        judge(name)
    # A term was judged beside guesses for those after it, which matters if it was a close call.
    for name in names[:-1]:
        if verdicts[name].gain < _CLEAR_GAIN:
            judge(name)
    return verdicts


def held_out_loss(equations: FoldEquations, kinds: I64, kind: int, units: F64, trials: F64) -> F64:
    """Returns χ² of the held-out folds, up to a constant, for each trial strength of one term.

    `units` is 1 for its own parameters, and the strength for all others.
    """
    columns, fits = equations.sampling.columns, FOLDS * len(equations.sampling.width)
    # The loops over the trials are fastest on whole vectors.
    cpu, padded = get_device("cpu"), np.zeros(-(-len(trials) // 8) * 8)
    padded[: len(trials)] = trials
    tasks, losses = min(fits, 4 * thread_count()), np.zeros((fits, len(padded)))
    work = cpu.empty(tasks * columns * (2 * columns + len(padded)), np.float64)
    _held_out_losses(cpu, tasks, tasks, equations, kinds, kind, units, padded, work, losses.ravel())
    return losses.sum(axis=0)[: len(trials)]


@HeavyItemKernel
def _held_out_losses(
    task: int,
    tasks: int,
    equations: FoldEquations,
    kinds: I64,
    kind: int,
    units: F64,
    trials: F64,
    work: F64,
    losses: F64,
) -> None:
    """Scores some fits, each of one normal block without one fold, in the task's part of `work`."""
    sampling, count = equations.sampling, trials.size
    system = task * (work.size // tasks)
    spare = system + sampling.columns * sampling.columns
    solutions = spare + sampling.columns * sampling.columns
    for fit in range(task, losses.size // count, tasks):
        first, size = int(sampling.first_parameter[fit // FOLDS]), int(sampling.width[fit // FOLDS])
        own, shift = 0, 0
        for n in range(size):
            own += 1 if kinds[first + n] == kind else 0
            shift += 1 if kinds[first + n] <= kind else 0
        if own == 0:
            continue
        # The term's own parameters go last, so that all trials share the others' elimination.
        others = size - own
        _set_system(equations, fit, units, shift, work, system)
        factorise(work, system, size, others)
        for trial in range(count):
            variance = trials[trial] * trials[trial]
            if variance == 0.0:
                for row in range(others, size):
                    work[solutions + row * count + trial] = 0.0
                continue
            for row in range(own):
                source, target = system + (others + row) * (size + 1) + others, row * (own + 1)
                for n in range(row, own + 1):
                    work[spare + target + n] = variance * work[source + n]
            factorise(work, spare, own, own)
            _substitute(work, spare, own, own, solutions + others * count + trial, count, 1)
        _substitute(work, system, size, others, solutions, count, count)
        _add_loss(equations, fit, units, shift, work, system, solutions, count, losses)


def _set_system(
    equations: FoldEquations, fit: int, units: F64, shift: int, work: F64, system: int
) -> None:
    """Writes the equations of the other folds into the upper triangle at `system`, and the fold's
    own matrix below that. Both are in `units`, and begin with the parameter `shift`.
    """
    sampling, block = equations.sampling, fit // FOLDS
    first, size = int(sampling.first_parameter[block]), int(sampling.width[block])
    for row in range(size):
        p, target = _shifted(row, shift, size), system + row * (size + 1)
        unit = units[first + p]
        held_row = (fit * sampling.columns + p) * sampling.columns
        whole_row = (block * sampling.columns + p) * sampling.columns
        for wrapped in range(2):
            moved = shift - wrapped * size
            for n in range(max(-moved, 0), min(size - moved, size)):
                q = n + moved
                held, whole = equations.matrix[held_row + q], equations.whole[whole_row + q]
                work[target + n] = unit * units[first + q] * (whole - held if n >= row else held)
        right = -equations.right[fit * sampling.columns + p]
        for fold in range(block * FOLDS, (block + 1) * FOLDS):
            right += equations.right[fold * sampling.columns + p]
        work[target + size] = unit * right


def _shifted(n: int, shift: int, size: int) -> int:
    return n + shift - (size if n + shift >= size else 0)


def _substitute(
    work: F64, system: int, size: int, pivots: int, solutions: int, stride: int, count: int
) -> None:
    """Solves `count` columns for the first unknowns of a factorised system, given the others."""
    for row in range(pivots - 1, -1, -1):
        own, target = system + row * (size + 2), solutions + row * stride
        right, inverse = work[own + size - row], 1.0 / work[own]
        for n in range(count):
            work[target + n] = right
        subtract_rows(work, target, count, size - 1 - row, target + stride, stride, own + 1, 1)
        for n in range(count):
            work[target + n] *= inverse


def _add_loss(
    equations: FoldEquations,
    fit: int,
    units: F64,
    shift: int,
    work: F64,
    system: int,
    solutions: int,
    count: int,
    losses: F64,
) -> None:
    sampling = equations.sampling
    first, size = int(sampling.first_parameter[fit // FOLDS]), int(sampling.width[fit // FOLDS])
    # The spare row after the solutions takes right − (the lower triangle and half the diagonal) x.
    miss = solutions + size * count
    for row in range(size):
        p, own = _shifted(row, shift, size), solutions + row * count
        at, unit = fit * sampling.columns + p, units[first + p]
        half_diagonal = 0.5 * unit * unit * equations.matrix[at * sampling.columns + p]
        for n in range(count):
            work[miss + n] = unit * equations.right[at] - half_diagonal * work[own + n]
        subtract_rows(work, miss, count, row, solutions, count, system + row * (size + 1), 1)
        for n in range(count):
            losses[fit * count + n] -= 2.0 * work[own + n] * work[miss + n]
