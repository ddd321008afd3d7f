"""The fit of all correction terms at once.

`JointFit` takes Gauss–Newton steps on χ² + Σ (parameter / strength)², where χ² is that of
`residuals.py`. Each step is solved by preconditioned conjugate gradients over all blocks, of which
only the parameters and their gradient leave the device.
"""

import numpy as np

from jfmerge.compute.blocks import Blocks, total
from jfmerge.records.arrays import F64
from jfmerge.scaling.cholesky import Preconditioner
from jfmerge.scaling.correction_terms import STARTING_STRENGTHS, Terms
from jfmerge.scaling.cross_validation import TermValidation, validate
from jfmerge.scaling.normal_matrices import (
    FOLDS,
    SAMPLE,
    fold_equations,
    normal_matrices,
    plan_sampling,
)
from jfmerge.scaling.residuals import FitBlock, gradient

_MAX_ITERATIONS = 40
# The solver stops when χ² could fall by less than the first, or the second share of its start.
_SOLVED = 0.1
_SOLVED_PART = 1e-4
# The largest change of ln(scale) in one step. The linearised problem says little beyond it.
_LONGEST_STEP = 1.0
# A matrix that only preconditions makes do with a smaller sample, and more iterations make up for
# that: they go on to a share of the tolerance. With more fulls per parameter they cost too much.
_ROUGH_SAMPLE = 100
_ROUGH_TOLERANCE = 1e-2
_MOST_FOR_ROUGH = 12_000


class JointFit:
    """The parameters of all terms, the strengths of their priors, and the last preconditioner."""

    def __init__(self, terms: Terms, parameters: F64) -> None:
        self.terms = terms
        self.parameters = parameters
        self.strengths = {name: STARTING_STRENGTHS[name] for name in terms.names}
        self.verdicts: dict[str, TermValidation] = {}
        self._preconditioners: list[Preconditioner] = []
        self._tolerance = 1.0

    @property
    def prior(self) -> F64:
        """The strength of each parameter, which is 0 if its term is switched off."""
        return np.array([self.strengths[name] for name in self.terms.names])[self.terms.kinds]

    def linearise(
        self, blocks: Blocks[FitBlock], fitted_per_frame: F64, choose_strengths: bool = False
    ) -> None:
        """Makes the preconditioner from the normal equations at the current parameters.

        With `choose_strengths`, cross-validation on those equations first sets the priors.
        """
        few = fitted_per_frame.sum() < _MOST_FOR_ROUGH * self.terms.size
        rough = few and self.terms.is_dense and not choose_strengths
        rows, self._tolerance = (_ROUGH_SAMPLE, _ROUGH_TOLERANCE) if rough else (SAMPLE, 1.0)
        folds = FOLDS if choose_strengths else 1
        plan = [
            plan_sampling(normal_blocks, fitted_per_frame, rows, len(blocks), folds)
            for normal_blocks in self.terms.normal_blocks
        ]
        equations = [
            fold_equations(sampling, sums, self.parameters)
            for sampling, sums in zip(plan, total(blocks, normal_matrices, plan), strict=True)
        ]
        if choose_strengths:
            self.verdicts = validate(equations, self.terms.kinds, self.strengths)
            self.strengths |= {name: verdict.strength for name, verdict in self.verdicts.items()}
        prior = self.prior
        self._preconditioners = [Preconditioner(own, prior) for own in equations]

    def _precondition(self, vector: F64) -> F64:
        result = vector.copy()
        for own in self._preconditioners:
            own.solve(result)
        return result

    def step(self, blocks: Blocks[FitBlock], information: float) -> float:
        """Takes one step, and returns the r.m.s. relative change of the fulls.

        `information` is the sum of their weights in the fit.
        """
        # In units of the prior, in which a term that is switched off needs no special case.
        terms, unit, precondition = self.terms, self.prior, self._precondition
        start = np.divide(self.parameters, unit, np.zeros(terms.size), where=unit > 0)

        def downhill(change: F64, with_residuals: bool) -> F64:
            return unit * total(blocks, gradient, change, with_residuals)

        residual = downhill(start * unit - self.parameters, True) - start
        step, direction = np.zeros(terms.size), precondition(residual)
        energy = float(residual @ direction)
        enough, fall = self._tolerance * max(_SOLVED, _SOLVED_PART * energy), 0.0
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
        longest = np.abs(terms.by_frame(step * unit)[0]).max()
        self.parameters = (start + step / max(longest / _LONGEST_STEP, 1)) * unit
        return float(np.sqrt(fall / max(information, 1)))
