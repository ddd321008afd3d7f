"""Each function of the search against direct summation, gemmi or finite differences."""

from dataclasses import replace

import gemmi
import numpy as np
import pytest
from scipy import stats
from scipy.spatial.transform import Rotation

from jfmerge.mr import likelihood, rotation, translation
from jfmerge.mr.context import SearchContext, make_device_cache
from jfmerge.mr.data import Target, normalise, target_of
from jfmerge.mr.molecule import make_transform, molecule_of, unscaled_grid
from jfmerge.mr.rigid_body import refine_trial
from jfmerge.mr.scorer import Mates, poses_of, rotations_of, sum_mates
from jfmerge.mr.sigma_a import fit_sigma_a
from jfmerge.mr.solutions import PartialSolution, Problem, TrialPlacement
from jfmerge.records.search import Copy, Solution
from jfmerge.simulation.molecules import structure_factors
from tests.mr.crystals import body_of, crystal_and_data, molecule, placed

RANDOM = np.random.default_rng


def context_in(space_group, device, d_min=3.0):
    _, data = crystal_and_data(space_group)
    normalised = normalise(data)
    target = target_of(normalised, [gemmi.SpaceGroup(space_group)], 10**6)
    # gemmi gives side chains their full weight.
    own = molecule_of(replace(body := body_of(molecule()), side_chain=np.zeros_like(body.trace)))
    problem = Problem(
        device=device.name,
        crystal=normalised.crystal,
        target=target.first(target.count_to(d_min)),
        molecules=(own,),
        density=0.4 / own.scattering,
    )
    return SearchContext(make_device_cache(None, problem), problem)


def random_poses(count, seed):
    turns = Rotation.random(count, rng=RANDOM(seed)).as_matrix()
    return poses_of(turns, RANDOM(seed).uniform(-40, 40, (count, 3)))


def trial_in(context, space_group, copies=0, **tncs):
    parent = PartialSolution(
        space_group=space_group,
        bodies=(0,) * copies,
        poses=random_poses(copies, 5) if copies else np.zeros((0, 12)),
        rmsd=np.full(copies, 0.7),
        density=context.problem.density,
    )
    return TrialPlacement(parent, 0, len(context.problem.target.hkl), **tncs)


def normalised_factors(device, transform, mates, poses):
    out, ones = device.empty(2 * len(poses) * mates.reflections, float), np.ones(mates.reflections)
    sum_mates(
        device,
        len(out) // 2,
        transform,
        mates,
        *device.upload_all([poses, np.arange(len(poses)), ones]),
        out,
    )
    return device.download(out).view(complex).reshape(len(poses), -1)


def parts_of(context, solution):
    parts = context.parts(solution, len(context.problem.target.hkl))
    return context.device.download(parts).view(complex).reshape(len(solution.bodies), -1)


def moved(poses, changes):
    turns = Rotation.from_rotvec(changes[:, :3]).as_matrix()
    return poses_of(rotations_of(poses) @ turns, poses[:, 9:] + changes[:, 3:])


def direct_sum(own, pose, s):
    xyz = own.xyz @ pose[:9].reshape(3, 3).T + pose[9:]
    exponent = 2j * np.pi * s @ xyz.T - np.outer((s * s).sum(axis=1), own.b_factor) / 4
    return np.exp(exponent) @ own.electrons


def relative_error(found, true):
    return np.linalg.norm(found - true) / np.linalg.norm(true)


def test_the_interpolated_transform_matches_direct_summation(device):
    own, poses = molecule_of(body_of(molecule(1, 80))), random_poses(3, 0)
    s = RANDOM(0).uniform(-0.4, 0.4, (4000, 3))
    s = s[(np.linalg.norm(s, axis=1) < 0.4) & (np.linalg.norm(s, axis=1) > 1 / 15)]
    grid = unscaled_grid(device, own, 2.5).reshape(-1).view(np.float32)
    transform = make_transform(device, own, 2.5)
    ones = np.ones(len(s), np.complex64).view(np.float32)
    mates = Mates(device.upload(s.astype(np.float32)), device.upload(ones), 1, len(s))
    found = normalised_factors(device, transform._replace(values=grid), mates, poses)
    assert relative_error(found, np.array([direct_sum(own, pose, s) for pose in poses])) < 0.03
    normalised = normalised_factors(device, transform, mates, random_poses(20, 1))
    for shell in np.array_split(np.argsort(np.linalg.norm(s, axis=1)), 5):
        assert np.mean(np.abs(normalised[:, shell]) ** 2) == pytest.approx(1, abs=0.08)


@pytest.mark.parametrize("space_group", ["C 1 2 1", "P 31 2 1"])
def test_the_phases_of_a_placed_copy_are_gemmis(device, space_group):
    context = context_in(space_group, device)
    problem, partial = context.problem, trial_in(context, space_group, 1).parent
    own = problem.molecules[0]
    turn = partial.poses[0, :9].reshape(3, 3) @ own.axes.T
    shift = partial.poses[0, 9:] - turn @ own.centre
    copy = Copy(
        body=0,
        model=0,
        residues=np.arange(40),
        rotation=turn,
        translation=shift,
        b_shift=0,
        tfz=0,
        gain=0,
    )
    solution = Solution(space_group=space_group, copies=(copy,), llg=0, tfz=0, clashes=0)
    structure = placed(solution, [molecule()], problem.crystal.cell)
    true = structure_factors(structure, problem.target.hkl, 0)
    (found,) = parts_of(context, partial)
    # The rest is the weight of exposed atoms, and the fall with resolution.
    assert np.average(np.cos(np.angle(found / true)), weights=np.abs(found * true)) > 0.97


@pytest.mark.parametrize("space_group", ["C 1 2 1", "P 31 2 1"])
@pytest.mark.parametrize("copies", [0, 1])
def test_the_translation_function_matches_direct_summation(device, space_group, copies):
    context = context_in(space_group, device)
    problem, trial = context.problem, trial_in(context, space_group, copies)
    background = context.background(trial)
    weights = device.download(background.unexplained)
    gradient = device.download(background.gradient).view(np.complex64)
    hkl, lengths = problem.target.hkl, np.array(problem.crystal.cell[:3])
    grid = translation.map_grid(problem.rotations, lengths, 3.0, bool(copies))
    plan, mates = (
        translation.make_plan(device, hkl, problem.rotations, grid, bool(copies)),
        context.mates(trial),
    )
    terms = translation.make_terms(device, plan, mates, background)
    turns, transform = Rotation.random(2, rng=RANDOM(1)).as_matrix(), context.cache.transforms[0]
    values = translation.oriented_mates(device, transform, mates, turns)
    maps = translation.translation_maps(device, values, plan, terms, grid)
    peaks, maps = translation.highest_peaks(device, maps, grid), device.download(maps)

    points = RANDOM(2).integers(0, grid.shape, (40, 3))
    centres = problem.cartesian(points / grid.shape / grid.repeats)
    poses = poses_of(np.tile(turns[1], (40, 1, 1)), centres)
    f = normalised_factors(device, transform, context.mates(trial), poses)
    direct = np.abs(f) ** 2 @ weights + copies * 2 * (f @ gradient.conj()).real
    found = maps[1][tuple(points.T)]
    assert relative_error(found - found.mean(), direct - direct.mean()) < 1e-4

    top = np.unravel_index(maps[1].argmax(), grid.shape)
    assert peaks.height[1, 0] >= maps[1].max()
    # Rounding decides which of the peaks that the centring repeats is the highest.
    centring = np.array(gemmi.SpaceGroup(space_group).operations().cen_ops) / gemmi.Op.DEN
    copies = (peaks.position[1] + centring[:, None]) * grid.repeats % 1 * grid.shape
    assert np.abs(copies - top).max(axis=2).min() <= 0.5
    assert peaks.z[1, 0] == pytest.approx(peaks.height[1, 0] / maps[1].std(), rel=1e-4)


def test_the_rotation_function_follows_direct_summation(device):
    context = context_in("P 31 2 1", device)
    transform, trial = context.cache.transforms[0], trial_in(context, "P 31 2 1")
    weights = device.download(context.background(trial).unexplained)
    tables = rotation.make_rotation_tables(device, transform, context.cache.s, weights, 6)
    turns = Rotation.random(60, rng=RANDOM(0))
    found = rotation.rotation_function(device, transform, tables, turns.as_quat())
    apart = context.mates(trial)._replace(operators=1, reflections=6 * len(weights))
    f = normalised_factors(device, transform, apart, poses_of(turns.as_matrix(), np.zeros((60, 3))))
    direct = (np.abs(f) ** 2 - 1) @ np.repeat(weights, 6)
    # It takes the nearest point of the grid, which adds a tenth to the variance.
    assert np.corrcoef(found, direct)[0, 1] > 0.9
    assert np.polyfit(direct, found, 1)[0] == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("group", ["C1", "D2", "D6", "O"])
def test_the_orientations_cover_the_asymmetric_unit_of_rotations(device, group):
    symmetry, size = Rotation.create_group(group).as_quat(), rotation.spiral_size(0.2)
    grid = np.concatenate(
        [rotation.unique_orientations(device, symmetry, size, n, 3) for n in range(3)]
    )
    assert len(grid) == pytest.approx(size / len(symmetry), rel=0.05)
    tried = Rotation.random(200, rng=RANDOM(0)).as_quat()
    angles = 2 * np.arccos(np.minimum(rotation.nearness(tried, grid, symmetry).max(axis=1), 1))
    assert angles.max() < 0.2 and angles.mean() < 0.11


@pytest.mark.parametrize("tncs", [{}, {"repeats": 2, "step": (3.0, 17.0, -8.0)}])
def test_the_gradient_matches_finite_differences(device, tncs):
    context = context_in("P 31 2 1", device)
    trial = trial_in(context, "P 31 2 1", 1, **tncs)
    background, pose = context.background(trial), random_poses(1, 3)
    scorer = context.scorer(trial, background)
    sums = scorer.with_gradient(*device.upload_all([pose, np.ones(1, np.uint8)]))
    llg, gradient = np.split(device.download(sums), [1])
    assert llg + background.terms.constant == pytest.approx(scorer.llg(pose))
    steps = np.diag([1e-5] * 3 + [1e-3] * 3)
    ahead, behind = (scorer.llg(moved(np.repeat(pose, 6, 0), sign * steps)) for sign in (1, -1))
    assert gradient == pytest.approx((ahead - behind) / (2 * steps.sum(0)), rel=0.02, abs=0.05)


@pytest.mark.parametrize("tncs", [{}, {"repeats": 2, "step": (3.0, 17.0, -8.0)}])
def test_a_body_on_a_background_scores_as_the_whole_model_does(device, tncs):
    context = context_in("P 31 2 1", device)
    trial, pose = trial_in(context, "P 31 2 1", 1, **tncs), random_poses(1, 3)
    trial = replace(trial, parent=replace(trial.parent, density=trial.parent.density / 2))
    poses, target = (
        np.vstack([trial.parent.poses, trial.set_poses(pose[0])]),
        context.problem.target,
    )
    parts = parts_of(context, replace(trial.parent, bodies=(0,) * len(poses), poses=poses))
    sigmas = likelihood.sigma_a(target.inverse_d2, 0.2, np.array([0.7] + [0.5] * trial.repeats))
    placed, whole = (
        likelihood.llg_derivatives(target, *likelihood.combined(target, parts[:n], sigmas[:n]))
        for n in (1, len(poses))
    )
    background = context.background(trial, 0.5)
    assert context.scorer(trial, background).llg(pose)[0] == pytest.approx(whole.llg, abs=0.01)
    assert background.llg == pytest.approx(placed.llg)
    weight = sigmas[1] * target.weight * target.scale * trial.repeats**0.5
    assert device.download(background.unexplained) == pytest.approx(placed.unexplained * weight**2)
    gradient = device.download(background.gradient).view(np.complex64)
    assert relative_error(gradient, placed.gradient * weight) < 1e-6


def test_poses_near_the_truth_are_refined_to_it_independently(device):
    context, (crystal, _) = context_in("P 31 2 1", device), crystal_and_data("P 31 2 1")
    own, true = context.problem.molecules[0], body_of(crystal).xyz
    turn = Rotation.align_vectors(true - true.mean(axis=0), own.xyz - own.xyz.mean(axis=0))[0]
    pose = poses_of(turn.as_matrix(), (true - turn.apply(own.xyz)).mean(axis=0))
    poses = moved(
        np.repeat(pose, 6, 0), RANDOM(0).choice([-1, 1], (6, 6)) * np.repeat([0.04, 0.3], 3)
    )
    trial = trial_in(context, "P 31 2 1")
    background = context.background(trial)
    refined, gains = refine_trial(context, trial, background, poses, 8)
    assert gains + background.llg == pytest.approx(context.scorer(trial, background).llg(refined))
    errors = [np.sqrt(3 * np.mean((own.placed(x) - true) ** 2)) for x in (*poses, *refined)]
    assert min(errors[:6]) > 0.6 and max(errors[6:]) < 0.15
    alone, _ = refine_trial(context, trial, background, poses[2:3], 8)
    assert alone[0] == pytest.approx(refined[2], abs=1e-6)


def test_the_llg_is_that_of_the_rice_and_folded_normal_distributions():
    random, n = RANDOM(0), 400
    centric, variance = np.arange(n) % 3 == 0, random.uniform(0.03, 0.99, n)
    amplitude, model = random.rayleigh(0.8, n), random.normal(size=(n, 2)) @ [0.6, 0.6j]
    target = Target(
        np.zeros((n, 3)), np.ones(n), amplitude, np.ones(n), centric, np.ones(n), np.zeros(n)
    )

    def truth(model, variance):
        size, spread = np.abs(model), np.sqrt(variance / np.where(centric, 1, 2))
        rice = stats.rice.logpdf(amplitude, size / spread, scale=spread)
        return np.where(
            centric, stats.foldnorm.logpdf(amplitude, size / spread, scale=spread), rice
        )

    llg, gradient, unexplained = likelihood.llg_derivatives(target, model, variance)
    assert llg == pytest.approx((truth(model, variance) - truth(0, np.ones(n))).sum(), abs=0.02)
    by_variance = (truth(model, variance + 1e-6) - truth(model, variance - 1e-6)) / 2e-6
    by_real = (truth(model + 1e-6, variance) - truth(model - 1e-6, variance)) / 2e-6
    assert relative_error(unexplained, by_variance) < 1e-3
    assert relative_error(2 * gradient.real, by_real) < 1e-3


def copies_with_errors(device, shares, explained, rmsd, repeats=1):
    random, n = RANDOM(1), 20000
    inverse_d2 = np.sort(random.uniform(15**-2, 2.2**-2, n))
    shapes = (len(shares), n), (n,)
    parts, noise = (random.normal(size=(*shape, 2)) @ [1, 1j] / 2**0.5 for shape in shapes)
    sigmas = np.sqrt(shares)[:, None] * likelihood.sigma_a(inverse_d2, explained, np.array(rmsd))
    true = (sigmas * parts).sum(axis=0) + np.sqrt(1 - (sigmas**2).sum(axis=0)) * noise
    ones = np.ones(n)
    reflections = likelihood.reflections_on(device, inverse_d2, np.abs(true), ones, ones == 0)
    return device, reflections, device.upload(np.tile(parts, (repeats, 1)).view(float))


def test_the_fit_recovers_a_known_coordinate_error_and_share(device):
    shares = np.full(2, 0.5)
    data = copies_with_errors(device, shares, 0.7, [0.4, 0.9])
    _, share, rmsd = fit_sigma_a(*data, shares, 0.9, np.full(2, 0.8))
    assert (share, *rmsd) == pytest.approx((0.7, 0.4, 0.9), abs=0.07)


@pytest.mark.parametrize("start", [0.2, 1.4, 2.5])
def test_small_copies_beside_a_strong_one_are_fitted_from_any_start(device, start):
    shares, true = np.array([0.88, 0.04, 0.04, 0.04]), np.array([0.25, 0.4, 1.0, 2.0])
    data = copies_with_errors(device, shares, 0.9, true)
    best, share, near = fit_sigma_a(*data, shares, 0.9, true)
    llg, _, rmsd = fit_sigma_a(*data, shares, share, np.array([near[0], *[start] * 3]))
    assert llg == pytest.approx(best, abs=0.5)
    assert rmsd[:3] == pytest.approx(true[:3], abs=0.1)


def test_copies_that_coincide_are_fitted_as_a_smaller_share(device):
    data = copies_with_errors(device, np.ones(1), 0.3, [0.5], repeats=6)
    shares, start = np.full(6, 1 / 6), np.linspace(0.3, 0.8, 6)
    llg, share, _ = fit_sigma_a(*data, shares, 0.9, start)
    assert llg > 0 and share < 0.3


@pytest.mark.parametrize("space_group", ["C 1 2 1", "P 31 2 1"])
def test_clashes_are_those_of_all_distances(device, space_group):
    context = context_in(space_group, device)
    parent, poses = trial_in(context, space_group, 1).parent, random_poses(12, 7)
    trace, cell = context.problem.molecules[0].trace, gemmi.UnitCell(*context.problem.crystal.cell)
    seitz = np.array([op.float_seitz() for op in gemmi.SpaceGroup(space_group).operations()])
    near = np.indices((3, 3, 3)).reshape(3, -1).T - 1

    def share(pose):
        own, other = (
            (trace @ each[:9].reshape(3, 3).T + each[9:]) @ np.array(cell.frac.mat).T
            for each in (pose, parent.poses[0])
        )
        images = [xyz @ op[:3, :3].T + op[:3, 3] for xyz in (own, other) for op in seitz]
        images = [xyz + np.rint((own - xyz).mean(axis=0)) + step for xyz in images for step in near]
        others = np.concatenate([xyz for xyz in images if not np.allclose(xyz, own)])
        distances = np.linalg.norm((own[:, None] - others) @ np.array(cell.orth.mat).T, axis=2)
        return np.mean(distances.min(axis=1) < 3.0)

    true = np.array([share(pose) for pose in poses])
    found = context.clashes(parent, 0, poses)
    assert true.max() > 0.3
    assert np.abs(found - true).max() < 0.13 and abs(found.mean() - true.mean()) < 0.03
