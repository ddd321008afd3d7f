"""What every step of a search is told, and the partial solutions that pass between them."""

from dataclasses import dataclass, field, replace

import numpy as np

from jfmerge.compute.device import DeviceName
from jfmerge.mr.factors import POSE
from jfmerge.mr.molecule import Molecule
from jfmerge.mr.target import Target
from jfmerge.records.arrays import F64, I32
from jfmerge.symmetry.crystal import Crystal


@dataclass(frozen=True, eq=False, kw_only=True)
class Problem:
    device: DeviceName
    crystal: Crystal
    """Its space group has the rotations and centring of all that are searched."""
    target: Target
    molecules: tuple[Molecule, ...]
    density: float
    """The share of the scattering per Å³ of model, in a crystal of the usual solvent content."""

    @property
    def rotations(self) -> I32:
        return self.crystal.symmetry.rotations

    @property
    def turns(self) -> F64:
        """The same on Cartesian axes."""
        axes = self.crystal.symmetry.reciprocal_axes
        return np.linalg.inv(axes) @ self.rotations @ axes

    def cartesian(self, fractions: F64) -> F64:
        return fractions @ np.linalg.inv(self.crystal.symmetry.reciprocal_axes).T

    def volumes(self, bodies: tuple[int, ...]) -> F64:
        return np.array([self.molecules[body].volume for body in bodies])

    def bulk(self, bodies: tuple[int, ...]) -> float:
        return sum(self.molecules[body].bulk for body in bodies)


@dataclass(frozen=True)
class Evidence:
    """For one copy, or for those that were placed together."""

    gain: float
    tfz: float
    rfz: float
    clashes: float


@dataclass(frozen=True, eq=False, kw_only=True)
class Partial:
    """The copies that are placed so far."""

    space_group: str
    bodies: tuple[int, ...] = ()
    poses: F64 = field(default_factory=lambda: np.zeros((0, POSE)))
    rmsd: F64 = field(default_factory=lambda: np.zeros(0))
    evidence: tuple[Evidence, ...] = ()
    density: float
    """As in `Problem`, but fitted."""
    llg: float = 0.0

    def only(self, kept: list[int]) -> "Partial":
        """Its likelihood is still that of the whole."""
        return replace(
            self,
            bodies=tuple(self.bodies[n] for n in kept),
            poses=self.poses[kept],
            rmsd=self.rmsd[kept],
            evidence=tuple(self.evidence[n] for n in kept),
        )

    def without(self, copy: int) -> "Partial":
        return self.only([n for n in range(len(self.bodies)) if n != copy])


@dataclass(frozen=True, eq=False)
class Move:
    """One more copy of a body, or a row of them that translational symmetry relates."""

    parent: Partial
    body: int
    reflections: int
    """How many of the target's are used."""
    repeats: int = 1
    step: tuple[float, float, float] = (0.0, 0.0, 0.0)
    """Å from each of the row to the next."""

    def row(self, pose: F64) -> F64:
        poses = np.tile(pose, (self.repeats, 1))
        poses[:, 9:] += np.outer(np.arange(self.repeats), self.step)
        return poses
