"""The cross-validation that sets the strength of each correction term's prior.

A term's strength is chosen by how well a fit to three folds of the unique reflections predicts the
fourth. The problem is quadratic, so the normal equations of the folds give that without another
pass over the data.

To judge a term, all others are eliminated. The terms are halved again and again, so that most of
that work is shared among them.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from jfmerge.compute.threads import in_threads
from jfmerge.records.arrays import F64, I64
from jfmerge.scaling.correction_terms import STARTING_STRENGTHS, SWEEP_SCALE

# Multiples of a term's starting strength. The first switches it off.
_TRIALS = np.array([0, *(2 ** (np.arange(-8, 6) / 2))])
# The least fall in χ² that keeps a term. Chance alone seldom gains this much.
MIN_GAIN = 6.0
_CLEAR_GAIN = 100.0
# Of the strengths that come this close to the best gain, the weakest is taken.
_TOLERANCE = 2.0


class FoldEquations(NamedTuple):
    """Normal blocks that have the same terms.

    χ² of a block's fold is xᵀ matrix x − 2 right · x, plus a constant.
    """

    kinds: I64
    """For each parameter of a block, the position of its term among the strengths."""
    matrix: F64
    """(blocks, folds, n, n)"""
    right: F64
    """(blocks, folds, n)"""


@dataclass(frozen=True)
class TermValidation:
    """The result of cross-validating one term."""

    strength: float
    """The r.m.s. of the prior; 0 for a term that is switched off."""
    gain: float
    """The fall in χ² of held-out reflections that the term adds to the others."""


def validate(
    equations: Sequence[FoldEquations], start: Mapping[str, float]
) -> dict[str, TermValidation]:
    """Returns the best strength of each term, with the others fitted at theirs from `start` on."""
    names, strengths = list(start), np.array(list(start.values()))
    verdicts: dict[str, TermValidation] = {}

    def judge(kinds: list[int], fits: list[_Training]) -> None:
        if len(kinds) > 1:
            fits = in_threads(partial(_keeping, kinds=kinds, strengths=strengths), fits)
            judge(kinds[: (len(kinds) + 1) // 2], fits)
            judge(kinds[(len(kinds) + 1) // 2 :], fits)
        elif kinds:
            trials = STARTING_STRENGTHS[names[kinds[0]]] * _TRIALS
            loss = np.sum(
                in_threads(lambda fit: _loss(_keeping(fit, kinds, strengths), trials), fits), axis=0
            )
            gain = loss[0] - loss
            best = gain.max()
            chosen = int((gain >= best - _TOLERANCE).argmax()) if best > MIN_GAIN else 0
            strengths[kinds[0]] = trials[chosen]
            verdicts[names[kinds[0]]] = TermValidation(float(trials[chosen]), float(gain[chosen]))

    fits = in_threads(_training, equations)
    judged = [kind for kind, name in enumerate(names) if name != SWEEP_SCALE]
    judge(judged, fits)
    # A term was judged beside guesses for those after it, which matters if it was a close call.
    judge([kind for kind in judged[:-1] if verdicts[names[kind]].gain < _CLEAR_GAIN], fits)
    return verdicts


class _Elimination(NamedTuple):
    """The parameters `fitted` are following @ (the parameters `kept`, −1), negated."""

    kept: I64
    fitted: I64
    following: F64


class _Training(NamedTuple):
    """The equations of the fit that leaves out each fold, after some eliminations."""

    held_out: FoldEquations
    left: I64
    """The parameters that are not eliminated."""
    system: F64
    """(blocks, folds, left, left + 1) the matrix, with the right-hand side as its last column."""
    eliminations: tuple[_Elimination, ...]


def _training(folds: FoldEquations) -> _Training:
    system = np.concatenate([folds.matrix, folds.right[..., None]], axis=-1)
    np.subtract(system.sum(axis=1, keepdims=True), system, out=system)
    return _Training(folds, np.arange(len(folds.kinds)), system, ())


def _keeping(fit: _Training, kinds: list[int], strengths: F64) -> _Training:
    """Returns the equations of some terms, with the others fitted at their strengths."""
    own = fit.held_out.kinds[fit.left]
    is_kept = (own[:, None] == kinds).any(axis=1)
    if is_kept.all():
        return fit
    kept, fitted = np.flatnonzero(is_kept), np.flatnonzero(~is_kept & (strengths[own] > 0))
    columns = np.append(kept, len(own))
    system = fit.system.take(kept, axis=-2).take(columns, axis=-1)
    if len(kept) == 0 or len(fitted) == 0:
        return fit._replace(left=fit.left[kept], system=system)
    rows = fit.system.take(fitted, axis=-2)
    matrix, coupling = rows.take(fitted, axis=-1), rows.take(columns, axis=-1)
    diagonal = np.arange(len(fitted))
    matrix[..., diagonal, diagonal] += strengths[own[fitted]] ** -2.0
    following = np.linalg.solve(matrix, coupling)
    system -= coupling[..., :-1].swapaxes(-1, -2) @ following
    step = _Elimination(fit.left[kept], fit.left[fitted], following)
    return _Training(fit.held_out, step.kept, system, (step, *fit.eliminations))


def _loss(fit: _Training, trials: F64) -> F64:
    """Returns χ² of the held-out folds, up to a constant, for each strength of the term left."""
    if len(fit.left) == 0:
        return np.zeros(len(trials))
    # One eigendecomposition serves every trial.
    values, vectors = np.linalg.eigh(fit.system[..., :-1])
    filters = trials**2 / (np.maximum(values, 0)[..., None] * trials**2 + 1)
    _, matrix, right = fit.held_out
    solutions = np.zeros((*right.shape, len(trials)))
    along = vectors.swapaxes(-1, -2) @ fit.system[..., -1:]
    solutions[..., fit.left, :] = vectors @ (filters * along)
    for kept, fitted, following in fit.eliminations:
        given = solutions.take(kept, axis=-2)
        solutions[..., fitted, :] = following[..., -1:] - following[..., :-1] @ given
    return np.einsum("bfnt,bfnt->t", solutions, matrix @ solutions - 2 * right[..., None])
