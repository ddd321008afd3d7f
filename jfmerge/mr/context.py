"""Running the search on devices: the data cached on each, and the tasks that use them.

Every worker of a search holds one `DeviceCache`. A function under `@search_task` receives it in a
`SearchContext`, and `TaskRunner` shares calls of such a function among the workers.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache, wraps
from math import sqrt
from typing import Any, TypeVar

import gemmi
import numpy as np

from jfmerge.compute.blocks import Blocks, Each, declares
from jfmerge.compute.device import Device
from jfmerge.compute.grids import keeping_plans
from jfmerge.compute.hardware import get_device
from jfmerge.compute.kernel import ItemKernel
from jfmerge.compute.threads import serial_blas
from jfmerge.errors import TooLargeError
from jfmerge.mr import likelihood
from jfmerge.mr.likelihood import Background, Reflections
from jfmerge.mr.molecule import Molecule, Transform, building_bytes, grid_shape, make_transform
from jfmerge.mr.packing import (
    MAX_TESTED,
    ClashMasks,
    clash_fraction,
    clash_mask_bytes,
    crystal_operators,
    make_clash_masks,
)
from jfmerge.mr.scorer import MAX_SUMS, Mates, Scorer, phase_factor, sum_mates
from jfmerge.mr.solutions import PartialSolution, Problem, TrialPlacement
from jfmerge.records.arrays import F32, F64, I32
from jfmerge.symmetry.crystal import Crystal

# A new copy is taken to explain this fraction of what a complete model would, unless earlier copies
# explain more. Too high a σA misleads the ranking of weak placements far more than too low a one.
_OF_USUAL_DENSITY = 0.3

Value = TypeVar("Value")
Task = tuple[Any, ...]
BlockMaker = Callable[[Sequence[Any]], Blocks[Any]]

# Every worker computes the transforms again, and a search has too few tasks to use more workers.
_MAX_CACHES = 8
# Steps are short because only between them can a job be cancelled or yield the device.
_TASKS_PER_STEP = 4


@dataclass(frozen=True, eq=False)
class DeviceCache:
    """The reflections, molecular transforms and tables that stay on a device for a whole search."""

    hkl: I32
    s: F32
    """The reciprocal-space vector of every symmetry mate of every reflection, as in `Mates`."""
    transforms: tuple[Transform, ...]
    masks: ClashMasks
    reflections: Reflections
    scale: F64


def _cache_bytes(_block: object, problem: Problem) -> int:
    device, d_min = get_device(problem.device), problem.target.d_min
    kept = sum(
        8 * np.prod(grid_shape(m, d_min)) + 2 * clash_mask_bytes(m) for m in problem.molecules
    )
    building = max(building_bytes(device, molecule, d_min) for molecule in problem.molecules)
    mates = len(problem.target.hkl) * len(problem.rotations)
    tables = 12 * mates + 48 * len(problem.target.hkl)
    return int(kept) + tables + max(building, 24 * mates if device.name == "cpu" else 0)


@declares(_cache_bytes)
def make_device_cache(_block: object, problem: Problem) -> DeviceCache:
    """Computes the molecular transforms on the problem's device, and uploads the other tables."""
    device, target = get_device(problem.device), problem.target
    to_s = np.hstack(list(problem.rotations @ problem.crystal.symmetry.reciprocal_axes))
    return DeviceCache(
        device.upload(target.hkl),
        device.upload(np.einsum("ni,ij->nj", target.hkl, to_s).astype(np.float32)),
        tuple(make_transform(device, molecule, target.d_min) for molecule in problem.molecules),
        device.upload_record(make_clash_masks(problem.molecules)),
        likelihood.reflections_on(device, *target.measurements),
        device.upload(target.scale),
    )


def _extension_bytes(cache: DeviceCache, problem: Problem) -> int:
    masks = sum(2 * clash_mask_bytes(each) for each in problem.molecules)
    new = problem.molecules[len(cache.transforms) :]
    return masks + _cache_bytes(None, replace(problem, molecules=new))


@declares(_extension_bytes)
def extend_device_cache(cache: DeviceCache, problem: Problem) -> DeviceCache:
    """Returns the cache for a problem that has further molecules."""
    device, new = get_device(problem.device), problem.molecules[len(cache.transforms) :]
    added = tuple(make_transform(device, molecule, problem.target.d_min) for molecule in new)
    masks = device.upload_record(make_clash_masks(problem.molecules))
    return replace(cache, transforms=cache.transforms + added, masks=masks)


def likelihood_bytes(problem: Problem, reflections: int, copies: int) -> int:
    """Returns the device memory that the LLG of a solution with so many copies needs."""
    return reflections * (16 * len(problem.rotations) + 104 + 24 * copies) + 8 * MAX_SUMS


@dataclass(frozen=True, eq=False)
class SearchContext:
    """Search data held on the device, with the search's parameters."""

    cache: DeviceCache
    problem: Problem
    _last_mates: dict[Hashable, Mates] = field(default_factory=dict)

    @property
    def device(self) -> Device:
        return get_device(self.problem.device)

    def mates(self, trial: TrialPlacement) -> Mates:
        """Returns the symmetry mates of the trial's reflections, with the phase shifts of its space
        group and tNCS set. Their sum counts each copy of a set with 1 / √n.
        """
        device, operators = self.device, len(self.problem.rotations)
        key = trial.parent.space_group, trial.repeats, trial.step
        mates = self._last_mates.get(key)
        if mates is None or mates.reflections < trial.reflections:
            self._last_mates.clear()
            factor = device.empty(2 * trial.reflections * operators, np.float32)
            mates = self._last_mates[key] = Mates(
                self.cache.s, factor, operators, trial.reflections
            )
            shifts = device.upload(_shifts(key[0], self.problem.crystal))
            _fill_factors(device, len(factor) // 2, self.cache.hkl, mates, shifts, key[1], *key[2])
        return mates._replace(reflections=trial.reflections)

    def parts(self, solution: PartialSolution, reflections: int) -> F64:
        """Returns the normalised structure factor of each copy, summed over its symmetry mates. It
        is on the device, as flat (copies, reflections, 2) real and imaginary parts.
        """
        device, cache, bodies = self.device, self.cache, list(dict.fromkeys(solution.bodies))
        parts = device.empty(2 * len(solution.bodies) * reflections, np.float64)
        if bodies:
            mates = self.mates(TrialPlacement(solution, bodies[0], reflections))
            copies = [np.flatnonzero(np.equal(solution.bodies, body)) for body in bodies]
            poses, *copies = device.upload_all([solution.poses, *copies])
            for body, own in zip(bodies, copies, strict=True):
                arguments = cache.transforms[body], mates, poses, own, cache.scale, parts
                sum_mates(device, len(own) * reflections, *arguments)
        return parts

    def background(self, trial: TrialPlacement, rmsd: float | None = None) -> Background:
        """Returns the background against which the trial's copy is scored.

        Give `rmsd`, in Å, to score a copy that was taken out of a solution with its fitted σA.
        Without it the copy is new, and its σA is estimated.
        """
        problem, parent, density = self.problem, trial.parent, trial.parent.density
        if rmsd is None:
            density = max(density * bool(parent.bodies), _OF_USUAL_DENSITY * problem.density)
            rmsd = expected_rmsd(problem, parent, trial.body)
        own = density * trial.repeats * problem.molecules[trial.body].scattering
        shares = np.append(parent.density * problem.scattering(parent.bodies), own)
        shares *= min(likelihood.MAX_EXPLAINED / shares.sum(), 1.0)
        return likelihood.make_background(
            self.device,
            self.cache.reflections,
            self.parts(parent, trial.reflections),
            shares,
            np.append(parent.rmsd, rmsd),
            self.cache.scale[: trial.reflections],
        )

    def scorer(self, trial: TrialPlacement, background: Background) -> Scorer:
        """Returns the object that computes the trial's LLG at any pose on the device."""
        transform = self.cache.transforms[trial.body]
        return Scorer(self.device, transform, self.mates(trial), background.terms)

    def clashes(
        self, parent: PartialSolution, body: int, poses: F64, most: int = MAX_TESTED
    ) -> F64:
        """Returns, for each pose of the body, the fraction of its trace atoms that clash. At `most`
        so many are tested.
        """
        crystal = crystal_operators(parent.space_group, self.problem.crystal.cell)
        trace, placed = self.problem.molecules[body].trace, (parent.bodies, parent.poses)
        masks = self.cache.masks
        return clash_fraction(self.device, masks, crystal, body, trace, poses, placed, most)


def expected_rmsd(problem: Problem, parent: PartialSolution, body: int) -> float:
    """Returns the coordinate error in Å by which σA is assumed to fall for a new copy of a body:
    the mean of its placed copies, or else the default.

    A larger error is spread unevenly over a model. It lowers σA everywhere, but hardly faster.
    """
    known = parent.rmsd[np.equal(parent.bodies, body)]
    prior = min(problem.molecules[body].rmsd or np.inf, likelihood.DEFAULT_RMSD)
    return float(known.mean()) if len(known) else prior


Step = Callable[[DeviceCache, Problem, Sequence[Task]], list[Value]]


def search_task(allocates: Callable[..., float]) -> Callable[[Callable[..., Value]], Step[Value]]:
    """Decorates `work(context, *task)` to make it a step that `TaskRunner.run` accepts.

    `allocates(problem, *task)` must return the bytes of device memory that one call needs.
    """

    def most_bytes(_cache: DeviceCache, problem: Problem, tasks: Sequence[Task]) -> float:
        return max((allocates(problem, *task) for task in tasks), default=0)

    def make_step(work: Callable[..., Value]) -> Step[Value]:
        @declares(most_bytes)
        @wraps(work)
        def step(cache: DeviceCache, problem: Problem, tasks: Sequence[Task]) -> list[Value]:
            with serial_blas(), keeping_plans():
                return [work(SearchContext(cache, problem), *task) for task in tasks]

        return step

    return make_step


class TaskRunner:
    """Shares independent tasks among the workers, each of which holds a device cache.

    A task gives the same bits on any worker, so the number of workers does not change the result.
    """

    def __init__(self, problem: Problem, blocks: BlockMaker, workers: int) -> None:
        self._hold(blocks(range(min(workers, _MAX_CACHES))), make_device_cache, problem)

    def _hold(
        self, places: Blocks[Any], step: Callable[..., DeviceCache], problem: Problem
    ) -> None:
        self.problem = problem
        try:
            self._caches = places.map(step, problem)
            self._caches.collect(_is_ready)
        except TooLargeError as error:
            shapes = (grid_shape(each, problem.target.d_min) for each in problem.molecules)
            raise too_large(error, "the models' transforms have", list(shapes)) from error

    def __len__(self) -> int:
        return len(self._caches)

    def extend(self, molecules: tuple[Molecule, ...]) -> None:
        """Goes on with these molecules, which begin with the present ones."""
        if len(molecules) > len(self.problem.molecules):
            self._hold(
                self._caches, extend_device_cache, replace(self.problem, molecules=molecules)
            )

    def run(self, step: Step[Value], tasks: Sequence[Task]) -> list[Value]:
        """Calls the step once for each tuple of arguments, and returns the results in the same
        order.
        """
        if len(tasks) == 1:
            return self._caches.first().collect(step, self.problem, tasks)[0]
        count, results = len(self), []
        for start in range(0, len(tasks), count * _TASKS_PER_STEP):
            some = tasks[start : start + count * _TASKS_PER_STEP]
            by_worker = self._caches.collect(
                step, self.problem, Each([some[n::count] for n in range(count)])
            )
            results += [by_worker[n % count][n // count] for n in range(len(some))]
        return results


def too_large(error: TooLargeError, what: str, shapes: Sequence[Sequence[int]]) -> TooLargeError:
    """Returns the error with the sizes of the grids that did not fit added to its message."""
    sizes = " and ".join(" × ".join(map(str, shape)) for shape in shapes)
    return TooLargeError(f"{error}; {what} {sizes} points: give it more memory")


@declares(lambda _cache: 0)
def _is_ready(_cache: DeviceCache) -> None:
    """Does nothing. On a cluster, a failure to build a cache is raised only when a result is
    collected.
    """


@ItemKernel
def _fill_factors(
    m: int, hkl: I32, mates: Mates, shifts: F64, repeats: int, x: float, y: float, z: float
) -> None:
    """Computes the phase factor of mate m from its operator's translation, summed over `repeats`
    copies that lie (x, y, z) Å apart.
    """
    h, j = 3 * (m // mates.operators), 3 * (m % mates.operators)
    shift = (
        int(hkl[h]) * shifts[j] + int(hkl[h + 1]) * shifts[j + 1] + int(hkl[h + 2]) * shifts[j + 2]
    )
    step = float(mates.s[3 * m]) * x + float(mates.s[3 * m + 1]) * y + float(mates.s[3 * m + 2]) * z
    re, im = 0.0, 0.0
    for n in range(repeats):
        cos, sin = phase_factor(shift + n * step)
        re += cos
        im += sin
    mates.factor[2 * m] = re / sqrt(float(repeats))
    mates.factor[2 * m + 1] = im / sqrt(float(repeats))


@lru_cache(maxsize=64)
def _shifts(space_group: str, crystal: Crystal) -> F64:
    """Returns the (operators, 3) fractional translations of a space group, in the order of the
    crystal's rotations.
    """
    operators = gemmi.SpaceGroup(space_group).operations().sym_ops
    own = {tuple(np.ravel(op.rot) // gemmi.Op.DEN): op.tran for op in operators}
    rotations = crystal.symmetry.rotations
    return np.array([own[tuple(rotation.ravel())] for rotation in rotations]) / gemmi.Op.DEN
