"""The fit of all correction terms at once, and the cross-validation that sets their priors.

`JointFit` takes Gauss–Newton steps on χ² + Σ (parameter / strength)², where χ² is that of
`residuals.py`. Each step is solved by preconditioned conjugate gradients over all blocks.

`validate` chooses each term's strength by how well a fit to three folds of the unique reflections
predicts the fourth. The problem is quadratic, so the normal equations of the folds give that
without another pass over the data. `FrameTerm` fits one more scale per frame, outside the joint
fit.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from jfmerge.compute.blocks import Blocks, declares, total
from jfmerge.compute.kernel import SumKernel
from jfmerge.compute.threads import in_threads
from jfmerge.records.arrays import F64, I32, I64
from jfmerge.scaling.correction_terms import STARTING_STRENGTHS, SWEEP_SCALE, Terms
from jfmerge.scaling.normal_matrices import Columns, basis_columns, normal_matrices, plan_sampling
from jfmerge.scaling.residuals import FitBlock, Residuals, gradient_by_cell
from jfmerge.scaling.smoothing import SweepWindows, smoothed_scales

_MAX_ITERATIONS = 40
# The solver stops when χ² could fall by less than the first, or the second share of its start.
_SOLVED = 0.1
_SOLVED_PART = 1e-4
# The largest change of ln(scale) in one step. The linearised problem says little beyond it.
_LONGEST_STEP = 1.0


class JointFit:
    """The parameters of all terms, the strengths of their priors, and the last normal equations."""

    def __init__(self, terms: Terms, parameters: F64) -> None:
        self.terms = terms
        self.parameters = parameters
        self.strengths = {
            str(name): STARTING_STRENGTHS[name] for name in dict.fromkeys(terms.names)
        }
        self.verdicts: dict[str, TermValidation] = {}
        self._equations: list[FoldEquations] = []
        self._shares = np.ones(0)

    @cached_property
    def _columns(self) -> Columns:
        return basis_columns(self.terms)

    def linearise(self, blocks: Blocks[FitBlock], fitted_per_frame: F64) -> None:
        """Forms the normal equations of each fold at the current parameters."""
        plan = plan_sampling(self.terms.normal_blocks, fitted_per_frame, len(blocks))
        sums = total(blocks, normal_matrices, self._columns, plan)
        self._shares = np.concatenate([sampling.shares for sampling in plan])
        self._equations = []
        for normal_block, folds in zip(self.terms.normal_blocks, sums, strict=True):
            matrix = folds[..., :-1]
            right = folds[..., -1] + matrix @ self.parameters[normal_block.parameters]
            self._equations.append(
                FoldEquations(self.terms.names[normal_block.parameters], matrix, right)
            )

    def choose_strengths(self) -> None:
        """Sets each term's strength by cross-validation on those equations."""
        self.verdicts = validate(self._equations, self.strengths)
        self.strengths |= {name: verdict.strength for name, verdict in self.verdicts.items()}

    def step(self, blocks: Blocks[FitBlock], information: float) -> float:
        """Takes one step, and returns the r.m.s. relative change of the fulls.

        `information` is the sum of their weights in the fit.
        """
        terms = self.terms
        # In units of the prior, in which a term that is switched off needs no special case.
        unit = np.array([self.strengths[name] for name in terms.names])
        start = np.divide(self.parameters, unit, np.zeros(terms.size), where=unit > 0)

        def downhill(change: F64, with_residuals: bool) -> F64:
            by_cell = total(blocks, gradient_by_cell, terms.table(change), with_residuals)
            return unit * terms.gradient(by_cell)

        inverses = []
        for normal_block, folds, share in zip(
            terms.normal_blocks, self._equations, self._shares, strict=True
        ):
            own = unit[normal_block.parameters]
            matrix = folds.whole_matrix * np.outer(own, own) / share
            inverses.append(np.linalg.inv(matrix + np.eye(len(own))))

        def precondition(vector: F64) -> F64:
            pairs = zip(inverses, terms.normal_blocks, strict=True)
            return np.concatenate(
                [own @ vector[normal_block.parameters] for own, normal_block in pairs]
            )

        residual = downhill(start * unit - self.parameters, True) - start
        step, direction = np.zeros(terms.size), precondition(residual)
        energy = float(residual @ direction)
        enough, fall = max(_SOLVED, _SOLVED_PART * energy), 0.0
        for _ in range(_MAX_ITERATIONS):
            if energy <= enough:
                break
            curved = direction - downhill(direction * unit, False)
            length = energy / float(direction @ curved)
            step += length * direction
            residual -= length * curved
            fall += length * energy
            descent = precondition(residual)
            earlier, energy = energy, float(residual @ descent)
            direction = descent + direction * (energy / earlier)
        longest = np.abs(terms.table(step * unit, terms.layout.frames)).max()
        self.parameters = (start + step / max(longest / _LONGEST_STEP, 1)) * unit
        return float(np.sqrt(fall / max(information, 1)))


# Cross-validation.

# Multiples of a term's starting strength. The first switches it off.
_TRIALS = np.array([0, *(2 ** (np.arange(-8, 6) / 2))])
# The least fall in χ² that keeps a term. Chance alone seldom gains this much.
MIN_GAIN = 6.0
_CLEAR_GAIN = 100.0
# Of the strengths that come this close to the best gain, the weakest is taken.
_TOLERANCE = 2.0
_MIN_FOR_THREADS = 100


@dataclass(frozen=True, eq=False)
class FoldEquations:
    """One normal block: χ² of fold f is xᵀ matrix[f] x − 2 right[f] · x, plus a constant."""

    names: NDArray[np.str_]
    matrix: F64
    right: F64

    @cached_property
    def whole_matrix(self) -> F64:
        return self.matrix.sum(axis=0)


@dataclass(frozen=True)
class TermValidation:
    """The result of cross-validating one term."""

    strength: float
    """The r.m.s. of the prior; 0 for a term that is switched off."""
    gain: float
    """The fall in χ² of held-out reflections that the term adds to the others."""


def validate(
    normal_blocks: Sequence[FoldEquations], start: Mapping[str, float]
) -> dict[str, TermValidation]:
    """Returns the best strength of each term, with the others fitted at theirs from `start` on."""
    strengths = dict(start)
    verdicts: dict[str, TermValidation] = {}

    def judge(name: str) -> None:
        trials = STARTING_STRENGTHS[name] * _TRIALS
        loss = np.sum(
            [
                _held_out_loss(normal_block, name, trials, strengths)
                for normal_block in normal_blocks
            ],
            0,
        )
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


def _held_out_loss(
    normal_block: FoldEquations, name: str, trials: F64, strengths: Mapping[str, float]
) -> F64:
    """Returns χ² of the held-out folds, up to a constant, for each trial strength of one term."""
    names = normal_block.names.tolist()
    strength, is_own = np.array([strengths[other] for other in names]), normal_block.names == name
    if not is_own.any():
        return np.zeros(len(trials))
    rest = np.flatnonzero(~is_own & (strength > 0))
    order, split = np.concatenate([rest, np.flatnonzero(is_own)]), len(rest)
    all_matrix, all_right = (
        normal_block.whole_matrix[order][:, order],
        normal_block.right.sum(axis=0)[order],
    )

    def loss_on(fold: int) -> F64:
        held_matrix, held_right = (
            normal_block.matrix[fold][order][:, order],
            normal_block.right[fold, order],
        )
        matrix, right = all_matrix - held_matrix, all_right - held_right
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
        return np.sum(solutions * (held_matrix @ solutions - 2 * held_right[:, None]), axis=0)

    folds = range(len(normal_block.matrix))
    in_parallel = len(order) >= _MIN_FOR_THREADS
    return np.sum(in_threads(loss_on, folds) if in_parallel else list(map(loss_on, folds)), axis=0)


# One more scale per frame.

_LARGEST_CHANGE = 4.0


@declares(lambda fit: 4 * fit.located.block.by_frame.sum_bytes(6))
def frame_sums(fit: FitBlock) -> F64:
    """Returns (2, 6, frames): the sums for `frame_estimates`, for each half of the reflections."""
    block = fit.located.block
    return np.stack(
        [
            _fulls_frame_terms(
                block.by_frame, fit.residuals, block.unique, block.uniques.hash_code, half
            )
            for half in range(2)
        ]
    )


class FrameTerm:
    """One more scale per frame, fitted to the fulls where the data support it."""

    def __init__(self, offsets: I64) -> None:
        self._along = SweepWindows(offsets)
        self.scale = np.ones(offsets[-1])
        self.gain = 0.0

    @property
    def verdict(self) -> TermValidation:
        return TermValidation(float(np.sqrt(np.mean(np.log(self.scale) ** 2))), self.gain)

    def validate(self, halves: F64) -> bool:
        """Returns whether scales from each half of the reflections improve the other half."""
        gain = 0.0
        for fitted, held_out in (halves, halves[::-1]):
            change = self._updated(fitted) / self.scale - 1
            gain += float(np.sum(change * (2 * held_out[2] - change * held_out[4])))
        self.gain = gain if gain > MIN_GAIN else 0.0
        return self.gain > 0

    def update(self, halves: F64) -> None:
        self.scale = self._updated(halves.sum(axis=0))

    def _updated(self, sums: F64) -> F64:
        scale, ones = self.scale, np.ones(len(self.scale))
        # The sums are for a relative change of the scale.
        absolute = sums / [ones, ones, scale, scale**2, scale**2, ones]
        target = smoothed_scales(absolute, scale, self._along)
        return np.clip(target, scale / _LARGEST_CHANGE, scale * _LARGEST_CHANGE)


@SumKernel
def _fulls_frame_terms(
    i: int, rows: Residuals, unique: I32, hash_code: I64, half: int
) -> tuple[float, float, float, float, float, float]:
    weight = float(rows.weight[i])
    if weight == 0.0 or ((hash_code[unique[i]] >> 1) & 1) != half:
        return 0.0, 0.0, 0.0, 0.0, 0.0, 0.0
    freedom = 1.0 - rows.mate_share[i] + rows.coupling[i] * (rows.mate_share[i] - rows.share[i])
    score = weight * rows.centred[i]
    return 1.0, freedom, score, weight, weight * freedom, min(score * rows.centred[i], 9.0)
