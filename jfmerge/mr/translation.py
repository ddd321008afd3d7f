"""The translation function, and the rescoring and refinement of its peaks.

One FFT gives the LLG to first order at every position of an oriented body. If gⱼ is the
contribution of symmetry mate j with the body at the origin, the value at position x is

    Σ_h W Σ_{j≠k} gⱼ conj(gₖ) exp(2πi h (Rⱼ − Rₖ) x) + 2 Re Σ_h conj(G) Σⱼ gⱼ exp(2πi h Rⱼ x),

where W is `unexplained` and G is `gradient` of `likelihood.LlgDerivatives`. The copies that are
already placed act as one more mate, which does not move.

`search_translations` is the entry point. The trials of one body share the interpolation of its
transform, whatever their space groups and placed copies.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np
from scipy.spatial.transform import Rotation

from jfmerge.compute.device import Device
from jfmerge.compute.grids import fast_size, synthesis
from jfmerge.compute.hardware import get_device
from jfmerge.compute.kernel import ItemKernel, LongItemKernel
from jfmerge.errors import TooLargeError
from jfmerge.mr.context import SearchContext, TaskRunner, likelihood_bytes, search_task, too_large
from jfmerge.mr.equivalence import distinct_poses
from jfmerge.mr.likelihood import Background
from jfmerge.mr.molecule import Transform, interpolate
from jfmerge.mr.rigid_body import refine_trial
from jfmerge.mr.rotation import Orientations
from jfmerge.mr.scorer import Mates, poses_of
from jfmerge.mr.solutions import Problem, TrialPlacement
from jfmerge.records.arrays import F32, F64, I32, I64, Mask

PEAKS = 96
"""The most peaks of one orientation that are looked at."""
# So many of them are kept. In a tight cell, or with helices along an axis, the highest peaks are
# mostly those of molecules that overlap. So peaks are tested in waves, on a few atoms.
_KEPT, _WAVES, _ROUGH_ATOMS, _ROUGH_CLASHES = 4, (0, 6, 24, PEAKS), 20, 0.4
_POINTS_PER_SPACING = 3.0
# Terms with the placed copies have half the frequency and most of the signal, so a coarser grid is
# enough.
_POINTS_BESIDE_PLACED = 2.6
_POINTS_PER_RUN, _FEWEST_RUNS = 1024, 32
_BATCH_BYTES = {"cpu": 24 << 20, "gpu": 768 << 20}

MAX_CLASHES = 0.25
"""A position is dropped if more than this fraction of the trace atoms clash."""
_ORIENTATIONS_PER_TASK = {"cpu": 256, "gpu": 2048}
_TRIALS_PER_TASK = 8
_TESTED_PER_RESCORED = 3
_REFINEMENT_STEPS = 5


@dataclass(frozen=True)
class MapGrid:
    """The grid of the translation function. It covers 1 / `repeats` of each cell axis, after which
    the function repeats.
    """

    shape: tuple[int, int, int]
    repeats: tuple[int, int, int]

    @property
    def points(self) -> int:
        return self.shape[0] * self.shape[1] * self.shape[2]

    @property
    def coefficients(self) -> int:
        return self.shape[0] * self.shape[1] * (self.shape[2] // 2 + 1)


class FourierPlan(NamedTuple):
    """For each Fourier coefficient that is not zero, the products of two mates that add up
    to it.
    """

    cells: I32
    starts: I32
    first: I32
    second: I32
    width: int
    """The number of mates per reflection, counting the placed copies as one."""


class FourierTerms(NamedTuple):
    """What differs between the trials that share a `FourierPlan`."""

    factor: F32
    """As in `Mates`."""
    weight: F32
    """W for each product, or 1 if it is with the placed copies."""
    placed: F32
    """G for each reflection; empty if no copy is placed yet."""


class Peaks(NamedTuple):
    """The highest peaks of the translation function, as (orientations, at most PEAKS). A missing
    peak has a height of −∞.
    """

    position: F64
    """Fractional coordinates."""
    height: F64
    z: F64


def map_grid(rotations: I32, lengths: F64, d_min: float, beside_placed: bool) -> MapGrid:
    """Returns the grid for cell `lengths` and a resolution in Å.

    For the first copy the origin is free along polar axes, and has alternatives along the others,
    so less than the whole cell is searched.
    """
    differences = (rotations[:, None] - rotations).reshape(-1, 3)
    repeats = np.ones(3, int) if beside_placed else np.gcd.reduce(differences)
    per_cell = (_POINTS_BESIDE_PLACED if beside_placed else _POINTS_PER_SPACING) * lengths / d_min
    x, y, z = (fast_size(n / k) if k else 1 for n, k in zip(per_cell, repeats, strict=True))
    a, b, c = np.maximum(repeats, 1).tolist()
    return MapGrid((x, y, z), (a, b, c))


def product_count(reflections: int, operators: int, beside_placed: bool) -> int:
    """Returns the number of products of two different mates."""
    width = operators + beside_placed
    return reflections * width * (width - 1)


def orientation_bytes(grid: MapGrid, mates: int) -> int:
    """Returns the memory for one orientation: its mates' structure factors before and after their
    phase shifts, its Fourier coefficients (twice, as the FFT needs working space) and its map.
    """
    return 16 * mates + 16 * grid.coefficients + 4 * grid.points


def batch_size(device: Device, grid: MapGrid, mates: int) -> int:
    """Returns how many orientations are transformed at once."""
    return max(_BATCH_BYTES[device.name] // orientation_bytes(grid, mates), 2)


@ItemKernel
def _find_cells(
    i: int, hkl: I32, rotations: I32, width: int, grid: I64, rows: int, out: I64
) -> None:
    """Finds the Fourier coefficient to which product i belongs. A product that is constant, or lies
    in the half that is not stored, gets `rows`.
    """
    h, pair = i // (width * (width - 1)), i % (width * (width - 1))
    j, k = pair // (width - 1), pair % (width - 1)
    k += 1 if k >= j else 0
    cell, trials = 0, False
    for axis in range(3):
        frequency = 0
        for row in range(3):
            at = 3 * row + axis
            frequency += int(hkl[3 * h + row]) * int(rotations[9 * j + at] - rotations[9 * k + at])
        trials = trials or frequency != 0
        size = int(grid[axis])
        index = frequency // grid[3 + axis] % size
        if axis == 2:
            size = size // 2 + 1
            trials = trials and index < size
        cell = cell * size + index
    out[i] = cell if trials else rows


def make_plan(
    device: Device, hkl: I32, rotations: I32, grid: MapGrid, beside_placed: bool
) -> FourierPlan:
    """Sorts the products by Fourier coefficient, once for all orientations and space groups."""
    xp, width = device.xp, len(rotations) + beside_placed
    pairs = width * (width - 1)
    still = np.concatenate([rotations, np.zeros((1, 3, 3), np.int32)])
    keys = device.empty(len(hkl) * pairs, np.int64)
    sizes = device.upload(np.array([*grid.shape, *grid.repeats]))
    indices, turns = device.upload(hkl), device.upload(still)
    _find_cells(device, len(keys), indices, turns, width, sizes, grid.coefficients, keys)
    products = device.where(keys < grid.coefficients)
    keys = keys.take(products)
    order = device.sort_order(keys)
    products, keys = products.take(order), keys.take(order)
    starts = device.run_starts(keys)
    h, pair = xp.divmod(products, np.int32(pairs))
    j, k = xp.divmod(pair, np.int32(width - 1))
    k += k >= j
    h *= width
    return FourierPlan(keys.take(starts[:-1]).astype(np.int32), starts, h + j, h + k, width)


def make_terms(
    device: Device, plan: FourierPlan, mates: Mates, background: Background
) -> FourierTerms:
    """Returns a trial's terms."""
    weight = device.empty(len(plan.first), np.float32)
    _weigh_products(device, len(weight), plan, mates.operators, background.unexplained, weight)
    placed = background.gradient[: None if plan.width > mates.operators else 0]
    return FourierTerms(mates.factor, weight, placed)


@ItemKernel
def _weigh_products(i: int, plan: FourierPlan, operators: int, weights: F64, out: F32) -> None:
    h = int(plan.first[i]) // plan.width
    last = max(int(plan.first[i]), int(plan.second[i])) - h * plan.width
    out[i] = 1.0 if last == operators else float(weights[h])


@ItemKernel
def _interpolate_mates(
    i: int, transform: Transform, s: F32, mates: int, turns: F64, out: F32
) -> None:
    at, m = 9 * (i // mates), 3 * (i % mates)
    x, y, z = float(s[m]), float(s[m + 1]), float(s[m + 2])
    re, im, _a, _b, _c, _d, _e, _f = interpolate(
        transform,
        x * turns[at] + y * turns[at + 3] + z * turns[at + 6],
        x * turns[at + 1] + y * turns[at + 4] + z * turns[at + 7],
        x * turns[at + 2] + y * turns[at + 5] + z * turns[at + 8],
    )
    out[2 * i] = re
    out[2 * i + 1] = im


@ItemKernel
def _shift_mates(
    i: int, values: F32, terms: FourierTerms, operators: int, reflections: int, width: int, out: F32
) -> None:
    h = i % reflections
    for j in range(operators):
        at, m, to = 2 * (i * operators + j), 2 * (h * operators + j), 2 * (i * width + j)
        re, im = float(values[at]), float(values[at + 1])
        cos, sin = float(terms.factor[m]), float(terms.factor[m + 1])
        out[to] = re * cos - im * sin
        out[to + 1] = re * sin + im * cos
    if width > operators:
        out[2 * (i * width + operators)] = terms.placed[2 * h]
        out[2 * (i * width + operators) + 1] = terms.placed[2 * h + 1]


@ItemKernel
def _sum_coefficients(
    i: int, plan: FourierPlan, weights: F32, shares: F32, length: int, coefficients: int, out: F32
) -> None:
    pose, n = i // plan.cells.size, i % plan.cells.size
    base = 2 * pose * length
    re, im = 0.0, 0.0
    for term in range(int(plan.starts[n]), int(plan.starts[n + 1])):
        j = base + 2 * int(plan.first[term])
        k = base + 2 * int(plan.second[term])
        a, b, c, d = float(shares[j]), float(shares[j + 1]), float(shares[k]), float(shares[k + 1])
        weight = float(weights[term])
        re += weight * (a * c + b * d)
        im += weight * (b * c - a * d)
    at = 2 * (pose * coefficients + int(plan.cells[n]))
    out[at] = re
    out[at + 1] = im


def _around(maps: F32, at: int, point: int, stride: int, size: int) -> tuple[float, float]:
    """Returns the map's values before and after a point along one periodic axis."""
    index = point // stride % size
    before = float(maps[at + stride * ((index + size - 1) % size - index)])
    return before, float(maps[at + stride * ((index + 1) % size - index)])


def _is_peak(maps: F32, at: int, point: int, stride: int, size: int) -> bool:
    before, after = _around(maps, at, point, stride, size)
    return size == 1 or (maps[at] > before and maps[at] >= after)


def _vertex(maps: F32, at: int, point: int, stride: int, size: int) -> tuple[float, float]:
    """Fits a parabola along one axis. Returns its maximum as a fraction of the grid, and the rise
    above the grid point.
    """
    before, after = _around(maps, at, point, stride, size)
    shift = (after - before) / max(2 * (2 * float(maps[at]) - before - after), 1e-30)
    return (point // stride % size + shift) / size, (after - before) * shift / 4


@LongItemKernel
def _scan_run(i: int, maps: F32, nx: int, ny: int, nz: int, runs: int, out: F64) -> None:
    """Finds the highest peak in one run of grid points, and the sum of the squares of the run."""
    points = nx * ny * nz
    base, run = i // runs * points, i % runs
    start, stop = points * run // runs, points * (run + 1) // runs
    highest, squares = 0.0, 0.0
    for point in range(start, stop):
        value = float(maps[base + point])
        squares += value * value
        highest = max(highest, value)
    # The highest point may lie on the flank of a peak in another run, so lower peaks count too.
    best, where = 0.8 * highest, (-1)
    for point in range(start, stop):
        at = base + point
        value = float(maps[at])
        if value > best and _is_peak(maps, at, point, 1, nz):  # noqa: SIM102
            if _is_peak(maps, at, point, nz, ny) and _is_peak(maps, at, point, ny * nz, nx):
                best, where = value, point
    out[5 * i] = squares
    out[5 * i + 1] = -1.0
    if where >= 0:
        x, rise_x = _vertex(maps, base + where, where, ny * nz, nx)
        y, rise_y = _vertex(maps, base + where, where, nz, ny)
        z, rise_z = _vertex(maps, base + where, where, 1, nz)
        out[5 * i + 1] = best + rise_x + rise_y + rise_z
        out[5 * i + 2] = x
        out[5 * i + 3] = y
        out[5 * i + 4] = z


def oriented_mates(device: Device, transform: Transform, mates: Mates, rotations: F64) -> F32:
    """Returns the molecular transform at every mate, as (orientations, 2 × mates) on the device."""
    count = mates.reflections * mates.operators
    values = device.empty(2 * len(rotations) * count, np.float32)
    _interpolate_mates(
        device, len(values) // 2, transform, mates.s, count, device.upload(rotations), values
    )
    return values.reshape(len(rotations), -1)


def translation_maps(
    device: Device, values: F32, plan: FourierPlan, terms: FourierTerms, grid: MapGrid
) -> F32:
    """Returns the translation function for `oriented_mates`, as (orientations, *grid.shape) on the
    device. Each map has a mean of zero.
    """
    count, operators = len(values), plan.width - (len(terms.placed) > 0)
    reflections = values.shape[1] // (2 * operators)
    length = reflections * plan.width
    shares = device.empty(2 * count * length, np.float32)
    _shift_mates(
        device,
        count * reflections,
        values.reshape(-1),
        terms,
        operators,
        reflections,
        plan.width,
        shares,
    )
    halves = device.zeros(2 * count * grid.coefficients, np.float32)
    _sum_coefficients(
        device,
        count * len(plan.cells),
        plan,
        terms.weight,
        shares,
        length,
        grid.coefficients,
        halves,
    )
    nx, ny, _ = grid.shape
    return synthesis(device, halves.view(np.complex64).reshape(count, nx, ny, -1), grid.shape)


def highest_peaks(device: Device, maps: F32, grid: MapGrid) -> Peaks:
    """Returns the highest peaks of each map, interpolated between the grid points."""
    count, runs = len(maps), max(grid.points // _POINTS_PER_RUN, min(_FEWEST_RUNS, grid.points))
    out = device.zeros(5 * count * runs, np.float64)
    _scan_run(device, count * runs, maps.reshape(-1), *grid.shape, runs, out)
    found = device.download(out).reshape(count, runs, 5)
    deviation = np.sqrt(found[..., 0].sum(axis=1) / grid.points)[:, None]
    order = np.argsort(-found[..., 1], axis=1, kind="stable")[:, :PEAKS]
    best = np.take_along_axis(found, order[..., None], axis=1)
    height = np.where(best[..., 1] > 0, best[..., 1], -np.inf)
    return Peaks(best[..., 2:] / grid.repeats, height, height / np.maximum(deviation, 1e-30))


class Candidates(NamedTuple):
    """Possible poses for a trial, with their scores."""

    poses: F64
    llg: F64
    """The increase in the LLG over that of the trial's parent."""
    rfz: F64

    @staticmethod
    def joined(parts: Sequence["Candidates"]) -> "Candidates":
        return Candidates(*map(np.concatenate, zip(*parts, strict=True)))

    def best(self, count: int) -> "Candidates":
        return self.take(np.argsort(-self.llg, kind="stable")[:count])

    def take(self, rows: np.ndarray) -> "Candidates":
        return Candidates(*(column[rows] for column in self))


def search_translations(
    runner: TaskRunner,
    trials: Sequence[TrialPlacement],
    orientations: Sequence[Orientations],
    rescored: int,
    refined: int,
) -> list[Candidates]:
    """Runs the translation function, and returns each trial's refined candidates, the best first.

    `rescored` and `refined` are totals over all the trials of one body.
    """
    size, alike = _ORIENTATIONS_PER_TASK[runner.problem.device], dict[Hashable, list[int]]()
    for n, (trial, own) in enumerate(zip(trials, orientations, strict=True)):
        # Such trials have the same orientations, or a first part of them.
        key = (
            trial.body,
            trial.reflections,
            bool(trial.parent.bodies),
            own.quaternions[:1].tobytes(),
        )
        alike.setdefault(key, []).append(n)
    tasks, owners = [], []
    for members in alike.values():
        longest = max((orientations[n] for n in members), key=lambda own: len(own.score))
        for start, first in product(
            range(0, len(longest.score), size), range(0, len(members), _TRIALS_PER_TASK)
        ):
            some = [
                n
                for n in members[first : first + _TRIALS_PER_TASK]
                if len(orientations[n].score) > start
            ]
            if some:
                counts = [min(len(orientations[n].score) - start, size) for n in some]
                part = Orientations(*(column[start : start + max(counts)] for column in longest))
                tasks.append(([trials[n] for n in some], part, counts))
                owners += some
    try:
        found = [own for each in runner.run(translation_search, tasks) for own in each]
    except TooLargeError as error:
        largest = max((_grid(runner.problem, trial) for trial in trials), key=lambda g: g.points)
        raise too_large(error, "the translation function has", [largest.shape]) from error
    peaks = [
        Candidates.joined([own for own, at in zip(found, owners, strict=True) if at == n])
        for n in range(len(trials))
    ]
    shares = _allocate(trials, peaks, rescored)
    peaks = runner.run(rescore, list(zip(trials, peaks, shares, strict=True)))
    shares = _allocate(trials, peaks, refined)
    best = [(trial, own.best(n)) for trial, own, n in zip(trials, peaks, shares, strict=True)]
    return runner.run(refine_candidates, best)


def _allocate(
    trials: Sequence[TrialPlacement], found: Sequence[Candidates], total: int
) -> list[int]:
    """Returns how many of the best `total` candidates belong to each trial. Each body, and each
    size of tNCS set, is ranked separately.
    """
    shares = [0] * len(trials)
    for kind in {(trial.body, trial.repeats) for trial in trials}:
        own = [n for n, trial in enumerate(trials) if (trial.body, trial.repeats) == kind]
        heights = [found[n].llg + trials[n].parent.llg for n in own]
        least = np.sort(np.concatenate(heights))[-total:].min(initial=np.inf)
        for n, height in zip(own, heights, strict=True):
            shares[n] = max(int(np.count_nonzero(height >= least)), 1 + trials[n].may_clash)
    return shares


def _grid(problem: Problem, trial: TrialPlacement) -> MapGrid:
    d_min = problem.target.inverse_d2[trial.reflections - 1] ** -0.5
    lengths, beside = np.array(problem.crystal.cell[:3]), bool(trial.parent.bodies)
    return map_grid(problem.rotations, lengths, d_min, beside)


def translation_work(problem: Problem, trial: TrialPlacement) -> tuple[float, float]:
    """Returns the cost of one orientation, in table look-ups of the rotation function: for each
    trial, and for all trials of the body together.
    """
    operators = len(problem.rotations)
    products = product_count(1, operators, bool(trial.parent.bodies)) / 2
    own = 25 * _grid(problem, trial).points + trial.reflections * (6 * operators + 8 * products)
    return own, 60 * trial.reflections * operators


def _trial_bytes(problem: Problem, trial: TrialPlacement, *_: object) -> int:
    return likelihood_bytes(problem, trial.reflections, len(trial.parent.bodies))


def _translation_bytes(
    problem: Problem, trials: Sequence[TrialPlacement], orientations: Orientations, _counts: object
) -> int:
    trial, operators = trials[0], len(problem.rotations)
    device, grid = get_device(problem.device), _grid(problem, trial)
    products = product_count(trial.reflections, operators, bool(trial.parent.bodies))
    mates = trial.reflections * (operators + 1)
    batch = min(batch_size(device, grid, mates), len(orientations.score))
    maps = batch * orientation_bytes(grid, mates) + len(trials) * (3 * products + 8 * mates)
    planning = products * (12 + device.sort_bytes) * 0.75
    largest = max(_trial_bytes(problem, each) for each in trials)
    return int(largest + max(planning, 7 * products + maps))


@search_task(_translation_bytes)
def translation_search(
    context: SearchContext,
    trials: Sequence[TrialPlacement],
    orientations: Orientations,
    counts: Sequence[int],
) -> list[Candidates]:
    """Returns the highest peaks of each trial's translation function, in its first so many
    orientations. The trials differ only in their parents and tNCS sets.
    """
    problem, device, first = context.problem, context.device, trials[0]
    grid, beside = _grid(problem, first), bool(first.parent.bodies)
    rotations = Rotation.from_quat(orientations.quaternions).as_matrix()
    if grid.points == 1:
        poses = poses_of(rotations, np.zeros((len(rotations), 3)))
        return [Candidates(poses[:n], orientations.score[:n], orientations.z[:n]) for n in counts]
    plan = make_plan(
        device, problem.target.hkl[: first.reflections], problem.rotations, grid, beside
    )
    terms = []
    for trial in trials:
        background, mates = context.background(trial), context.mates(trial)
        terms.append(make_terms(device, plan, mates, background))
    size = batch_size(device, grid, first.reflections * (mates.operators + 1))
    batches: list[list[Peaks]] = [[] for _ in trials]
    for start in range(0, len(rotations), size):
        values = oriented_mates(
            device, context.cache.transforms[first.body], mates, rotations[start : start + size]
        )
        for own, each, count in zip(batches, terms, counts, strict=True):
            if count > start:
                own.append(
                    highest_peaks(
                        device,
                        translation_maps(device, values[: count - start], plan, each, grid),
                        grid,
                    )
                )
    found = []
    for trial, own in zip(trials, batches, strict=True):
        peaks = Peaks(*map(np.concatenate, zip(*own, strict=True)))
        row, rank = np.nonzero(_roughly_packing(context, trial, rotations, peaks))
        poses = poses_of(rotations[row], problem.cartesian(peaks.position[row, rank]))
        score = peaks.height[row, rank] + trial.repeats * orientations.score[row]
        found.append(Candidates(poses, score, orientations.z[row]))
    return found


def _roughly_packing(
    context: SearchContext, trial: TrialPlacement, rotations: F64, peaks: Peaks
) -> Mask:
    """Returns which are the highest few peaks of each orientation that may pack."""
    packs = np.zeros(peaks.height.shape, bool)
    for start, stop in pairwise(_WAVES):
        is_wanting = packs.sum(axis=1, keepdims=True) < _KEPT // 2
        row, rank = np.nonzero(np.isfinite(peaks.height[:, start:stop]) & is_wanting)
        if len(row):
            poses = poses_of(
                rotations[row], context.problem.cartesian(peaks.position[row, start + rank])
            )
            clashes = context.clashes(trial.parent, trial.body, poses, _ROUGH_ATOMS)
            packs[row, start + rank] = clashes <= _ROUGH_CLASHES
    packs &= packs.cumsum(axis=1) <= _KEPT
    packs[:, 0] |= trial.may_clash & np.isfinite(peaks.height[:, 0])
    return packs


def _packing_filter(context: SearchContext, trial: TrialPlacement, peaks: Candidates) -> Candidates:
    """Returns the candidates that pack. `peaks` must be sorted with the best first.

    Clashes between the copies of a tNCS set are found later, by `refine_candidate`.
    """
    shifts = trial.set_poses(np.zeros(peaks.poses.shape[1]))
    clashes = [context.clashes(trial.parent, trial.body, peaks.poses + each) for each in shifts]
    packs = np.max(clashes, axis=0) <= MAX_CLASHES
    packs[:1] |= trial.may_clash
    return peaks.take(packs)


@search_task(_trial_bytes)
def rescore(
    context: SearchContext, trial: TrialPlacement, peaks: Candidates, count: int
) -> Candidates:
    """Returns the best `count` peaks that pack, scored with the full LLG."""
    peaks = peaks.best(_TESTED_PER_RESCORED * count)
    peaks = _packing_filter(context, trial, peaks).best(count)
    background = context.background(trial)
    llg = context.scorer(trial, background).llg(peaks.poses)
    return peaks._replace(llg=llg - background.llg)


@search_task(_trial_bytes)
def refine_candidates(
    context: SearchContext, trial: TrialPlacement, peaks: Candidates
) -> Candidates:
    """Refines the candidates as rigid bodies. Returns those that pack, the best first and without
    duplicates.
    """
    poses, llg = refine_trial(
        context, trial, context.background(trial), peaks.poses, _REFINEMENT_STEPS
    )
    peaks = Candidates(poses, llg, peaks.rfz).best(len(llg))
    peaks = _packing_filter(context, trial, peaks)
    return peaks.take(distinct_poses(context.problem, trial, peaks.poses))
