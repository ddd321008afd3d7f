"""The records that pass between the steps of a search, and the test for a significant copy.

A TFZ of 8 and an LLG of 60 make a placement probable (Oeffner, Bunkóczi, McCoy and Read, Acta
Cryst. D69 (2013) 2209; McCoy et al., PNAS 114 (2017) 3637). But wrong ones come near that and right
ones fall short of it, so below `CLEAR_GAIN` morphing decides.
"""

from collections.abc import Collection
from dataclasses import dataclass, field, replace

import numpy as np

from jfmerge.compute.device import DeviceName
from jfmerge.mr.data import Target
from jfmerge.mr.molecule import Molecule
from jfmerge.mr.scorer import POSE
from jfmerge.records.arrays import F64, I32
from jfmerge.symmetry.crystal import Crystal

MIN_TFZ = 8.0
MIN_GAIN = 60.0
"""The least increase in the LLG that keeps a copy beside one that is significant."""
CLEAR_GAIN = 100.0
"""The least that makes a copy significant without further evidence."""
MAX_CLEAN_CLASHES = 0.1
"""The largest fraction of clashing residues that still counts as clean packing."""
RIVAL_LLG_GAP = 30.0
"""A solution whose LLG is this far below the best is no rival, however poor the model is."""
_MIN_OF_EARLIER_GAIN = 0.08


@dataclass(frozen=True, eq=False, kw_only=True)
class Problem:
    """The data and molecules of a search. Every task receives them."""

    device: DeviceName
    crystal: Crystal
    """The cell, with a space group that has the rotations and centring of all that are searched."""
    target: Target
    molecules: tuple[Molecule, ...]
    density: float
    """The fraction of the scattering per unit of `Molecule.scattering`, assuming the usual solvent
    content.
    """

    @property
    def rotations(self) -> I32:
        """The (operators, 3, 3) rotations of the point group, on fractional axes."""
        return self.crystal.symmetry.rotations

    @property
    def cartesian_rotations(self) -> F64:
        """The (operators, 3, 3) rotations of the point group, on Cartesian axes."""
        axes = self.crystal.symmetry.reciprocal_axes
        return np.linalg.inv(axes) @ self.rotations @ axes

    def cartesian(self, fractions: F64) -> F64:
        """Converts (n, 3) fractional coordinates to Å."""
        return fractions @ np.linalg.inv(self.crystal.symmetry.reciprocal_axes).T

    def scattering(self, bodies: tuple[int, ...]) -> F64:
        """Returns `Molecule.scattering` of each of these bodies."""
        return np.array([self.molecules[body].scattering for body in bodies])


@dataclass(frozen=True)
class Evidence:
    """What morphing has shown of some copies together."""

    free_gain: float
    """What they add to the LLG of the reflections that were left out."""
    anomalous_peak: float | None
    """The highest peak of the anomalous map, in σ."""


@dataclass(frozen=True)
class CopyScores:
    """The scores of one copy. The copies of a tNCS set share theirs."""

    gain: float
    """The increase in the LLG that the copy brings."""
    tfz: float
    """The translation-function Z score; 0 until it has been computed."""
    rfz: float
    """The rotation-function Z score."""
    clashes: float
    """The fraction of its trace atoms that clash."""
    is_confirmed: bool = False
    """Whether other evidence than `gain` and `tfz` has shown it to be right."""


@dataclass(frozen=True, eq=False, kw_only=True)
class PartialSolution:
    """The copies that have been placed so far. `bodies`, `poses`, `rmsd` (in Å) and `scores` have
    one entry per copy.
    """

    space_group: str
    bodies: tuple[int, ...] = ()
    poses: F64 = field(default_factory=lambda: np.zeros((0, POSE)))
    rmsd: F64 = field(default_factory=lambda: np.zeros(0))
    scores: tuple[CopyScores, ...] = ()
    density: float
    """The fitted value of `Problem.density`."""
    llg: float = 0.0
    evidence: Evidence | None = None
    """That for the copies that were last morphed."""

    @property
    def clashes(self) -> float:
        return max((each.clashes for each in self.scores), default=0.0)

    @property
    def free_gain(self) -> float | None:
        return self.evidence.free_gain if self.evidence else None

    def confirmed(self, copies: Collection[int]) -> "PartialSolution":
        """Returns the solution with these copies marked as confirmed."""
        scores = (
            replace(own, is_confirmed=True) if n in copies else own
            for n, own in enumerate(self.scores)
        )
        return replace(self, scores=tuple(scores))

    def only(self, kept: list[int]) -> "PartialSolution":
        """Returns the solution with only these copies. `llg` is not recomputed."""
        return replace(
            self,
            bodies=tuple(self.bodies[n] for n in kept),
            poses=self.poses[kept],
            rmsd=self.rmsd[kept],
            scores=tuple(self.scores[n] for n in kept),
        )

    def without(self, copy: int) -> "PartialSolution":
        return self.only([n for n in range(len(self.bodies)) if n != copy])


@dataclass(frozen=True, eq=False)
class TrialPlacement:
    """One thing to search for: a further copy of a body, or a set of copies related by tNCS."""

    parent: PartialSolution
    """The partial solution to which the copy is added, and which stays fixed."""
    body: int
    reflections: int
    """How many reflections of the target are used, from low resolution on."""
    repeats: int = 1
    """The number of copies in the tNCS set."""
    step: tuple[float, float, float] = (0.0, 0.0, 0.0)
    """The translation in Å from each copy of the set to the next."""
    may_clash: bool = False
    """Whether its best position is kept even if it does not pack."""

    def set_poses(self, pose: F64) -> F64:
        """Returns the (repeats, 12) poses of the whole set, given that of its first copy."""
        poses = np.tile(pose, (self.repeats, 1))
        poses[:, 9:] += np.outer(np.arange(self.repeats), self.step)
        return poses


def is_significant(solution: PartialSolution, copy: int, least: float = CLEAR_GAIN) -> bool:
    """Returns whether a copy is confirmed, or its TFZ and LLG increase are high enough."""
    own = solution.scores[copy]
    is_high = own.tfz >= MIN_TFZ and own.gain >= least
    return own.is_confirmed or (is_high and matches_earlier_copies(solution, copy, own.gain))


def matches_earlier_copies(solution: PartialSolution, copy: int, gain: float) -> bool:
    """Returns whether a gain reaches a fraction of that of earlier copies of the same body.

    A wrong copy beside strong ones can gain a little by making up for what their model lacks.
    """
    before = zip(solution.bodies[:copy], solution.scores, strict=False)
    earlier = max((each.gain for body, each in before if body == solution.bodies[copy]), default=0)
    return gain >= _MIN_OF_EARLIER_GAIN * earlier
