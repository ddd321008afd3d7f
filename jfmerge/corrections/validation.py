"""Choosing each term's strength by how well it serves reflections that the fit did not see.

The fit is quadratic, so the normal equations of each fold give both the fit without that fold and
its effect on that fold, without another pass over the data.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy.linalg import cho_factor, cho_solve

from jfmerge.corrections.terms import STARTING_STRENGTHS, SWEEP_SCALE
from jfmerge.records.arrays import F64

# Multiples of a term's starting strength. The first switches it off.
_TRIALS = np.array([0, *(2 ** (np.arange(-8, 6) / 2))])
# In χ². Chance alone seldom gains this much.
LEAST_GAIN = 6.0
_CLEAR_GAIN = 100.0
# Of the strengths that come this close to the best gain, the weakest is taken.
_TOLERANCE = 2.0


@dataclass(frozen=True, eq=False)
class FoldEquations:
    """One panel: χ² of fold f is xᵀ matrix[f] x − 2 right[f] · x, plus a constant."""

    names: NDArray[np.str_]
    matrix: F64
    right: F64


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
    strength = np.array([strengths[other] for other in panel.names])
    own = np.flatnonzero(panel.names == name)
    loss = np.zeros(len(trials))
    if len(own) == 0:
        return loss
    rest = np.flatnonzero((panel.names != name) & (strength > 0))
    order, split = np.concatenate([rest, own]), len(rest)
    matrices, rights = panel.matrix[:, order][:, :, order], panel.right[:, order]
    all_matrix, all_right = matrices.sum(axis=0), rights.sum(axis=0)
    for unseen_matrix, unseen_right in zip(matrices, rights, strict=True):
        matrix, right = all_matrix - unseen_matrix, all_right - unseen_right
        # With the other terms eliminated, one eigendecomposition serves every trial.
        coupling = np.column_stack([matrix[:split, split:], right[:split]])
        following = coupling
        if split:
            others = matrix[:split, :split] + np.diag(strength[rest] ** -2.0)
            following = cho_solve(
                cho_factor(others, check_finite=False), coupling, check_finite=False
            )
        reduced = np.column_stack([matrix[split:, split:], right[split:]])
        reduced -= matrix[split:, :split] @ following
        values, vectors = np.linalg.eigh(reduced[:, :-1])
        filters = trials**2 / (np.maximum(values, 0)[:, None] * trials**2 + 1)
        fitted = vectors @ (filters * (reduced[:, -1] @ vectors)[:, None])
        solutions = np.concatenate([following[:, -1:] - following[:, :-1] @ fitted, fitted])
        loss += np.sum(solutions * (unseen_matrix @ solutions - 2 * unseen_right[:, None]), axis=0)
    return loss
