"""The fit of all correction terms at once.

`JointFit` takes Gauss–Newton steps on χ² + Σ (parameter / strength)², where χ² is that of
`residuals.py`. Each step is solved by preconditioned conjugate gradients over all blocks, of which
only the parameters and their gradient leave the device.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from jfmerge.compute.blocks import Blocks, total
from jfmerge.compute.threads import in_threads
from jfmerge.records.arrays import F64, I64
from jfmerge.scaling.correction_terms import STARTING_STRENGTHS, Terms
from jfmerge.scaling.cross_validation import FoldEquations, TermValidation, validate
from jfmerge.scaling.normal_matrices import Sampling, normal_matrices, plan_sampling
from jfmerge.scaling.residuals import FitBlock, gradient

_MAX_ITERATIONS = 40
# The solver stops when χ² could fall by less than the first, or the second share of its start.
_SOLVED = 0.1
_SOLVED_PART = 1e-4
# The largest change of ln(scale) in one step. The linearised problem says little beyond it.
_LONGEST_STEP = 1.0
# Fulls per parameter in the sample: for cross-validation, and for a preconditioner alone.
_ROWS_TO_VALIDATE = 600
_ROWS_TO_PRECONDITION = 600
# The most elements in one fold of a stack, which then fits into a processor's cache.
_STACK_ELEMENTS = 1 << 16


class _Stack(NamedTuple):
    """Normal blocks that have the same terms, and so are solved together."""

    parameters: I64
    """(blocks, n)"""
    shares: F64
    """The share of the unique reflections that each block's equations hold."""
    equations: FoldEquations


class JointFit:
    """The parameters of all terms, the strengths of their priors, and the last preconditioner."""

    def __init__(self, terms: Terms, parameters: F64) -> None:
        self.terms = terms
        self.parameters = parameters
        self.strengths = {name: STARTING_STRENGTHS[name] for name in terms.names}
        self.verdicts: dict[str, TermValidation] = {}
        self._inverses: list[tuple[I64, F64]] = []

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
        rows = _ROWS_TO_VALIDATE if choose_strengths else _ROWS_TO_PRECONDITION
        plan = [
            plan_sampling(normal_blocks, fitted_per_frame, rows, len(blocks))
            for normal_blocks in self.terms.normal_blocks
        ]
        sums = total(blocks, normal_matrices, plan)
        stacks = [stack for own in zip(plan, sums, strict=True) for stack in self._stacks(*own)]
        if choose_strengths:
            self.verdicts = validate([stack.equations for stack in stacks], self.strengths)
            self.strengths |= {name: verdict.strength for name, verdict in self.verdicts.items()}
        prior = self.prior

        def inverse(stack: _Stack) -> tuple[I64, F64]:
            unit = prior[stack.parameters] / np.sqrt(stack.shares)[:, None]
            matrix = stack.equations.matrix.sum(axis=1) * unit[:, :, None] * unit[:, None, :]
            return stack.parameters, np.linalg.inv(matrix + np.eye(unit.shape[1]))

        self._inverses = in_threads(inverse, stacks)

    def _stacks(self, sampling: Sampling, sums: F64) -> Iterator[_Stack]:
        alike: dict[bytes, list[int]] = {}
        for n, own in enumerate(np.split(self.terms.kinds, sampling.first_parameter)[1:]):
            alike.setdefault(own[: sampling.width[n]].tobytes(), []).append(n)
        for members in alike.values():
            width = sampling.width[members[0]]
            count = max(_STACK_ELEMENTS // width**2, 1)
            for own in (members[n : n + count] for n in range(0, len(members), count)):
                parameters = sampling.first_parameter[own, None] + np.arange(width)
                in_a_row = own[-1] - own[0] == len(own) - 1
                folds = sums[own[0] : own[-1] + 1] if in_a_row else sums[own]
                matrix = folds[..., :width, :width]
                now = matrix @ self.parameters[parameters][:, None, :, None]
                right = folds[..., :width, -1] + now[..., 0]
                equations = FoldEquations(self.terms.kinds[parameters[0]], matrix, right)
                yield _Stack(parameters, sampling.shares[own], equations)

    def _precondition(self, vector: F64) -> F64:
        result = np.empty(len(vector))
        for parameters, inverse in self._inverses:
            result[parameters] = (inverse @ vector[parameters][..., None])[..., 0]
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
        longest = np.abs(terms.by_frame(step * unit)[0]).max()
        self.parameters = (start + step / max(longest / _LONGEST_STEP, 1)) * unit
        return float(np.sqrt(fall / max(information, 1)))
