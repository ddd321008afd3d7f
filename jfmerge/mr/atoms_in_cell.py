"""Placed copies as atoms, for the steps that look inside a rigid body.

Their structure factors and gradients go by FFT, as in refinement, but are normalised and meet the
search's own likelihood.
"""

from typing import NamedTuple

import numpy as np

from jfmerge.compute.device import Device
from jfmerge.compute.hardware import get_device
from jfmerge.mr.context import SearchContext
from jfmerge.mr.data import Target
from jfmerge.mr.likelihood import sigma_a
from jfmerge.mr.sigma_a import fit_sigma_a
from jfmerge.mr.solutions import PartialSolution, Problem
from jfmerge.records.arrays import C128, F64, I64, U8
from jfmerge.refinement.form_factors import CARBON
from jfmerge.refinement.structure_factors import Scatterers, indices_on, structure_factor_bytes
from jfmerge.symmetry.crystal import Crystal

# In Å²: the B factor of the sharpest atom. Only differences matter to normalised structure factors.
_LEAST_B = 15.0
_PER_SHELL, _MOST_SHELLS = 200, 16


class _Carbons(NamedTuple):
    """A molecule's B factors already allow for its elements, so all atoms can be carbon."""

    element: U8
    occupancy: F64
    b_factor: F64


class AtomsInCell:
    """The atoms of a solution's copies, each copy blurred by its coordinate error."""

    def __init__(
        self,
        device: Device,
        problem: Problem,
        solution: PartialSolution,
        target: Target,
        present: F64 | float = 1.0,
    ) -> None:
        """`present` is a factor on each atom's occupancy."""
        molecules = [problem.molecules[body] for body in solution.bodies]
        self.device, self.target = device, target
        self.copy: I64 = np.repeat(np.arange(len(molecules)), [len(m.xyz) for m in molecules])
        self.xyz = np.vstack([m.placed(x) for m, x in zip(molecules, solution.poses, strict=True)])
        self.electrons = np.concatenate([m.electrons for m in molecules]) * present
        b_factor = np.concatenate([m.b_factor for m in molecules])
        b_factor += 8 * np.pi**2 / 3 * solution.rmsd[self.copy] ** 2
        self.b_factor = b_factor - b_factor.min() + _LEAST_B
        crystal = Crystal(solution.space_group, problem.crystal.cell)
        element = np.full(len(b_factor), CARBON, np.uint8)
        carbons = _Carbons(element, self.electrons / CARBON, self.b_factor)
        self.scatterers = Scatterers(device, crystal, carbons, target.d_min, False)
        self.indices = indices_on(device, crystal, target.hkl, False)
        self.start = np.column_stack([self.xyz, np.log(self.b_factor)])

    def factors_at(self, parameters: F64) -> F64:
        """Moves the atoms to (atoms, 4) coordinates and ln B, and returns their structure factors
        on the device, with real and imaginary parts interleaved.
        """
        self._parameters = self.device.upload(parameters.ravel())
        self._placed = self.scatterers.placed(self._parameters)
        return self.scatterers.factors(self._placed, self.indices)

    def gradient(self, slopes: F64) -> F64:
        """Returns the (atoms, 4) derivatives of a function, given those by the last structure
        factors on the device.
        """
        found = self.scatterers.gradient(self._parameters, self._placed, self.indices, slopes)
        return self.device.download(found).reshape(-1, 4)

    def normalised(self, parameters: F64) -> tuple[C128, F64]:
        """Does as `factors_at`, but returns E on the host, and the factor that has made it."""
        factors = self.device.download(self.factors_at(parameters)).view(np.complex128)
        unit = self.target.scale / np.sqrt(by_shell(np.abs(factors * self.target.scale) ** 2))
        return factors * unit, unit


def atoms_bytes(problem: Problem, solution: PartialSolution, *_: object) -> int:
    """Returns the most memory that a step with `AtomsInCell` needs."""
    atoms = sum(len(problem.molecules[body].xyz) for body in solution.bodies)
    device, target = get_device(problem.device), problem.target
    own = structure_factor_bytes(device, problem.crystal, target.d_min, atoms, len(target.hkl))
    return own + 400 * atoms + 200 * len(target.hkl)


def by_shell(values: F64) -> F64:
    """Returns a smooth mean of positive values that are sorted by resolution."""
    rows = np.arange(len(values))
    shells = int(np.clip(len(values) // _PER_SHELL, 1, _MOST_SHELLS))
    shell = rows * shells // len(values)
    means = np.bincount(shell, values) / np.bincount(shell) + 1e-30
    return np.exp(np.interp(rows, (np.arange(shells) + 0.5) * len(values) / shells, np.log(means)))


def fitted_sigma_a(
    context: SearchContext, factors: C128, explained: float, rmsd: float
) -> tuple[float, F64]:
    """Returns the LLG of one set of normalised structure factors, and the σA of each reflection.
    The last two arguments start the fit.
    """
    device, reflections = context.device, context.cache.reflections
    parts = device.upload(factors.view(np.float64))
    llg, explained, (rmsd,) = fit_sigma_a(
        device, reflections, parts, np.ones(1), explained, np.array([rmsd])
    )
    return llg, sigma_a(context.problem.target.inverse_d2, explained, rmsd)
