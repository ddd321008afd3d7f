"""Choosing each term's strength by how well it serves reflections that the fit did not see.

The fit is quadratic, so the normal equations of each fold give both the fit without that fold and
its effect on that fold, without another pass over the data.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from jfmerge.compute.threads import in_threads
from jfmerge.corrections.terms import STARTING_STRENGTHS, SWEEP_SCALE
from jfmerge.records.arrays import F64

# Multiples of a term's starting strength. The first switches it off.
_TRIALS = np.array([0, *(2 ** (np.arange(-8, 6) / 2))])
# In χ². Chance alone seldom gains this much.
LEAST_GAIN = 6.0
_CLEAR_GAIN = 100.0
# Of the strengths that come this close to the best gain, the weakest is taken.
_TOLERANCE = 2.0
_LEAST_FOR_THREADS = 100


@dataclass(frozen=True, eq=False)
class FoldEquations:
    """One panel: χ² of fold f is xᵀ matrix[f] x − 2 right[f] · x, plus a constant."""

    names: NDArray[np.str_]
    matrix: F64
    right: F64

    @cached_property
    def whole_matrix(self) -> F64:
        return self.matrix.sum(axis=0)


@dataclass(frozen=True)
class Verdict:
    strength: float
    """The r.m.s. of the prior; 0 for a term that is switched off."""
    gain: float
    """The fall in χ² of unseen reflections that the term adds to the others."""


def validate(panels: Sequence[FoldEquations], start: Mapping[str, float]) -> dict[str, Verdict]:
    strengths = dict(start)
    verdicts: dict[str, Verdict] = {}

    def judge(name: str) -> None:
        trials = STARTING_STRENGTHS[name] * _TRIALS
        loss = np.sum([_held_out_loss(panel, name, trials, strengths) for panel in panels], 0)
        gain = loss[0] - loss
        chosen = int((gain >= gain.max() - _TOLERANCE).argmax()) if gain.max() > LEAST_GAIN else 0
        strengths[name] = float(trials[chosen])
        verdicts[name] = Verdict(strengths[name], float(gain[chosen]))

    names = [name for name in strengths if name != SWEEP_SCALE]
    for name in names:
        judge(name)
    # A term was judged beside guesses for those after it, which matters if it was a close call.
    for name in names[:-1]:
        if verdicts[name].gain < _CLEAR_GAIN:
            judge(name)
    return verdicts


def _held_out_loss(
    panel: FoldEquations, name: str, trials: F64, strengths: Mapping[str, float]
) -> F64:
    names = panel.names.tolist()
    strength, is_own = np.array([strengths[other] for other in names]), panel.names == name
    if not is_own.any():
        return np.zeros(len(trials))
    rest = np.flatnonzero(~is_own & (strength > 0))
    order, split = np.concatenate([rest, np.flatnonzero(is_own)]), len(rest)
    all_matrix, all_right = panel.whole_matrix[order][:, order], panel.right.sum(axis=0)[order]

    def loss_on(fold: int) -> F64:
        unseen_matrix, unseen_right = panel.matrix[fold][order][:, order], panel.right[fold, order]
        matrix, right = all_matrix - unseen_matrix, all_right - unseen_right
        # With the other terms eliminated, one eigendecomposition serves every trial.
        following = np.column_stack([matrix[:split, split:], right[:split]])
        if split:
            others = matrix[:split, :split] + np.diag(strength[rest] ** -2.0)
            following = np.linalg.solve(others, following)
        reduced = np.column_stack([matrix[split:, split:], right[split:]])
        reduced -= matrix[split:, :split] @ following
        values, vectors = np.linalg.eigh(reduced[:, :-1])
        filters = trials**2 / (np.maximum(values, 0)[:, None] * trials**2 + 1)
        fitted = vectors @ (filters * (reduced[:, -1] @ vectors)[:, None])
        solutions = np.concatenate([following[:, -1:] - following[:, :-1] @ fitted, fitted])
        return np.sum(solutions * (unseen_matrix @ solutions - 2 * unseen_right[:, None]), axis=0)

    folds = range(len(panel.matrix))
    in_parallel = len(order) >= _LEAST_FOR_THREADS
    return np.sum(in_threads(loss_on, folds) if in_parallel else list(map(loss_on, folds)), axis=0)
