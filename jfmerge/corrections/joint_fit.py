"""Gauss-Newton steps on all terms at once, solved by conjugate gradients over the blocks."""

from functools import cached_property

import numpy as np

from jfmerge.compute.blocks import Blocks, total
from jfmerge.corrections.normal_matrices import (
    Columns,
    basis_columns,
    normal_matrices,
    plan_sampling,
)
from jfmerge.corrections.residuals import FitBlock, pull_on_cells
from jfmerge.corrections.terms import STARTING_STRENGTHS, Terms
from jfmerge.corrections.validation import FoldEquations, Verdict, validate
from jfmerge.records.arrays import F64

_MOST_ITERATIONS = 40
# The solver stops when χ² could fall by less than this, or than this part of where it began.
_SOLVED = 0.1
_SOLVED_PART = 1e-4
# In the logarithm of a scale. The linearised problem says little beyond it.
_LONGEST_STEP = 1.0


class JointFit:
    def __init__(self, terms: Terms, parameters: F64) -> None:
        self.terms = terms
        self.parameters = parameters
        self.strengths = {
            str(name): STARTING_STRENGTHS[name] for name in dict.fromkeys(terms.names)
        }
        self.verdicts: dict[str, Verdict] = {}
        self._equations: list[FoldEquations] = []
        self._shares = np.ones(0)

    @cached_property
    def _columns(self) -> Columns:
        return basis_columns(self.terms)

    def linearise(self, blocks: Blocks[FitBlock], fitted_per_frame: F64) -> None:
        plan = plan_sampling(self.terms.panels, fitted_per_frame, len(blocks))
        sums = total(blocks, normal_matrices, self._columns, plan)
        self._shares = np.concatenate([sampling.shares for sampling in plan])
        self._equations = []
        for panel, folds in zip(self.terms.panels, sums, strict=True):
            matrix = folds[..., :-1]
            right = folds[..., -1] + matrix @ self.parameters[panel.parameters]
            self._equations.append(FoldEquations(self.terms.names[panel.parameters], matrix, right))

    def choose_strengths(self) -> None:
        self.verdicts = validate(self._equations, self.strengths)
        self.strengths |= {name: verdict.strength for name, verdict in self.verdicts.items()}

    def step(self, blocks: Blocks[FitBlock], information: float) -> float:
        """Returns the r.m.s. change of the fulls, given the sum of their weights in the fit."""
        terms = self.terms
        # In units of the prior, in which a term that is switched off needs no special case.
        unit = np.array([self.strengths[name] for name in terms.names])
        start = np.divide(self.parameters, unit, np.zeros(terms.size), where=unit > 0)

        def pull(change: F64, with_residuals: bool) -> F64:
            by_cell = total(blocks, pull_on_cells, terms.table(change), with_residuals)
            return unit * terms.gradient(by_cell)

        inverses = []
        for panel, folds, share in zip(terms.panels, self._equations, self._shares, strict=True):
            own = unit[panel.parameters]
            matrix = folds.whole_matrix * np.outer(own, own) / share
            inverses.append(np.linalg.inv(matrix + np.eye(len(own))))

        def precondition(vector: F64) -> F64:
            pairs = zip(inverses, terms.panels, strict=True)
            return np.concatenate([own @ vector[panel.parameters] for own, panel in pairs])

        residual = pull(start * unit - self.parameters, True) - start
        step, direction = np.zeros(terms.size), precondition(residual)
        energy = float(residual @ direction)
        enough, fall = max(_SOLVED, _SOLVED_PART * energy), 0.0
        for _ in range(_MOST_ITERATIONS):
            if energy <= enough:
                break
            curved = direction - pull(direction * unit, False)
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
