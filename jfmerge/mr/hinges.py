"""Letting the domains of a placed model move apart."""

from dataclasses import replace

import numpy as np
from scipy.spatial import KDTree
from scipy.spatial.transform import Rotation

from jfmerge.mr import likelihood
from jfmerge.mr.candidates import MAX_CLASHES
from jfmerge.mr.chain_fit import Inspection
from jfmerge.mr.contents import Contents, Form
from jfmerge.mr.context import SearchContext, TaskRunner, search_task
from jfmerge.mr.domains import split_by_fit
from jfmerge.mr.molecule import Molecule
from jfmerge.mr.rigid_body import (
    quick_llg_contributions,
    refine_candidate,
    refine_solution,
    refine_trial,
    rescore_solution,
    solution_bytes,
)
from jfmerge.mr.rotation import HINGE_ANGLE, grid_step
from jfmerge.mr.rounds import Rounds
from jfmerge.mr.scorer import poses_of, rotations_of
from jfmerge.mr.solutions import PartialSolution, Problem, TrialPlacement
from jfmerge.records.arrays import F64, I64

# A domain has some thousand places near its hinge, not a billion, so chance reaches far less.
LOCAL_GAIN = 25.0
# Domains stay apart if that raises the LLG by this share.
_WORTHWHILE = 0.06
# A domain that adds less than this share of what the best adds, for its size, may be misplaced.
_DOUBTFUL, _UNSUPPORTED = 0.6, 0.15
# A new domain must add this share of what the placed ones do for their size. A right one adds
# twice.
_ATTACHED = 0.4
# In Å. At this resolution a domain is still found if the hinge is a few Å from where it was taken.
_SWING_D_MIN = 4.0
_SWING_GAIN, _SWINGS_REFINED, _STEPS = 150.0, 12, 8
# Beyond so many look-ups of the transform, the resolution is lowered to at most `_COARSEST` Å.
_MOST_LOOKUPS, _COARSEST = 2e7, 6.0
# In Å: the least r.m.s. shift of a domain that is worth a break in the chain.
_LEAST_SHIFT = 0.8
_LEAST_STRAIN = 0.25


def cut_at_hinges(rounds: Rounds, body: int) -> bool:
    """Lets the parts of a body move apart, as its contacts or else its fit suggest. Returns whether
    they did.
    """
    solution, fit, found = rounds.best, rounds.inspection(), []
    molecule, by_contacts = rounds.contents.molecules[body], rounds.contents.splits[body].of_atom
    copies = [n for n, own in enumerate(solution.bodies) if own == body]
    by_fit = split_by_fit(molecule, [fit.fitting[n] for n in copies])
    cuts = [(by_fit, True)] if by_fit.any() else []
    if any(_may_have_moved(fit, n, by_contacts[molecule.is_trace]) for n in copies):
        cuts = [(by_contacts, False), *(x for x in cuts if not np.array_equal(x[0], by_contacts))]
    for of_atom, needs_all in cuts:
        rounds.contents, parts = rounds.contents.with_parts(body, of_atom)
        rounds.runner.extend(rounds.contents.molecules_for(parts))
        if apart := _with_parts_apart(rounds.runner, solution, body, parts, needs_all):
            found.append((apart, parts))
    if not found:
        return False
    apart, parts = max(found, key=lambda each: each[0].llg)
    rounds.move_to(
        _with_neighbours_moved(rounds.runner, apart, rounds.contents.siblings(body), parts)
    )
    rounds.contents = rounds.contents.cut_into(body, parts)
    rounds.runners_up = [x for x in rounds.runners_up if set(x.bodies) <= set(rounds.best.bodies)]
    return True


def _may_have_moved(fit: Inspection, copy: int, domain: I64) -> bool:
    shares = np.bincount(domain, fit.fitting[copy]) / np.bincount(domain)
    return bool(fit.strain[copy] > _LEAST_STRAIN or shares.min() < _DOUBTFUL * shares.max())


def _with_parts_apart(
    runner: TaskRunner, solution: PartialSolution, whole: int, parts: Form, needs_all: bool
) -> PartialSolution | None:
    """Returns the solution with every copy of a body cut into parts, each where it fits best and
    without those that fit nowhere near. Returns None if that is no better, or if it `needs_all` and
    one fits poorly. Stretches that were chosen for their misfit need not be a rigid body at all.
    """
    cut, origins = _cut(runner.problem, solution, whole, parts)
    domains = [n for n, body in enumerate(cut.bodies) if body in parts]
    (apart,) = runner.run(refine_solution, [(cut,)])
    sizes = runner.problem.scattering(apart.bodies)[domains]

    same_copy = origins[domains][:, None] == origins[domains]

    def judged(own: PartialSolution) -> tuple[F64, F64]:
        """Returns each domain's gain, and what the best domain of its copy would lead one to
        expect.
        """
        gains = runner.run(quick_llg_contributions, [(own,)])[0][domains]
        return gains, sizes * (same_copy * gains / sizes).max(axis=1)

    gains, expected = judged(apart)
    doubtful = [at for at in np.argsort(-gains) if gains[at] < _DOUBTFUL * expected[at]]
    for at in doubtful:
        held = [n for n, is_own in zip(domains, same_copy[at], strict=True) if is_own]
        apart = _swung(runner, apart, domains[at], [n for n in held if n != domains[at]])
    if doubtful:
        (apart,) = runner.run(refine_solution, [(apart,)])
        gains, expected = judged(apart)

    if needs_all and (gains < np.maximum(LOCAL_GAIN, _ATTACHED * expected)).any():
        return None
    is_faint = gains < np.clip(_UNSUPPORTED * expected, LOCAL_GAIN / 2, 2 * LOCAL_GAIN)
    is_absent = is_faint & (expected > 2 * LOCAL_GAIN)
    # A domain too small to be heard is left where the model has it.
    if len(unheard := np.array(domains)[is_faint & ~is_absent]):
        apart = replace(apart, poses=apart.poses.copy())
        apart.poses[unheard] = cut.poses[unheard]
    shift = max(_shift(runner.problem, cut, apart, n) for n in domains)
    least = max(
        LOCAL_GAIN * (len(domains) - len(set(origins[domains]))), _WORTHWHILE * solution.llg
    )
    if not is_absent.any() and (apart.llg - solution.llg < least or shift < _LEAST_SHIFT):
        return None
    scores = list(apart.scores)
    for n, gain, absent in zip(domains, gains, is_absent, strict=True):
        scores[n] = replace(scores[n], gain=float(gain), is_confirmed=not absent)
    absent = np.array(domains)[is_absent]
    kept = replace(apart, scores=tuple(scores)).only(
        [n for n in range(len(scores)) if n not in absent]
    )
    return runner.run(rescore_solution, [(kept,)])[0]


def _with_neighbours_moved(
    runner: TaskRunner, solution: PartialSolution, neighbours: Form, parts: Form
) -> PartialSolution:
    """A domain that hung on a misplaced part gets another try, once that part has moved. If it
    still adds nothing, it is taken out.
    """
    copies, held = (np.flatnonzero(np.isin(solution.bodies, x)) for x in (neighbours, parts))
    if not (len(copies) and len(held)):
        return solution
    sizes = runner.problem.scattering(solution.bodies)
    (gains,) = runner.run(quick_llg_contributions, [(solution,)])
    expected = sizes * np.median(gains[held] / sizes[held])
    for n in copies[(gains < _ATTACHED * expected)[copies]]:
        solution = _swung(runner, solution, n, held.tolist())
    (gains,) = runner.run(quick_llg_contributions, [(solution,)])
    absent = copies[((gains < _UNSUPPORTED * expected) & (expected > 2 * LOCAL_GAIN))[copies]]
    kept = solution.only([n for n in range(len(sizes)) if n not in absent])
    return runner.run(rescore_solution, [(kept,)])[0]


def _cut(
    problem: Problem, solution: PartialSolution, whole: int, parts: Form
) -> tuple[PartialSolution, np.ndarray]:
    """Returns the solution with a body's copies replaced by their domains, and the former position
    of each copy.
    """
    pairs = [
        (n, part)
        for n, body in enumerate(solution.bodies)
        for part in (parts if body == whole else (body,))
    ]
    origins, bodies = (list(column) for column in zip(*pairs, strict=True))
    molecules = problem.molecules
    poses = [
        pose_beside(molecules[solution.bodies[n]], solution.poses[n], molecules[part])
        for n, part in pairs
    ]
    cut = replace(solution.only(origins), bodies=tuple(bodies), poses=np.array(poses))
    return cut, np.array(origins)


def pose_beside(placed: Molecule, pose: F64, other: Molecule) -> F64:
    """Returns the pose that keeps another part of a model where its file has it, relative to a
    placed part.
    """
    turn = pose[:9].reshape(3, 3) @ placed.axes.T
    return poses_of(turn @ other.axes, pose[9:] + turn @ (other.centre - placed.centre))[0]


def _shift(problem: Problem, before: PartialSolution, after: PartialSolution, copy: int) -> float:
    molecule = problem.molecules[before.bodies[copy]]
    away = molecule.placed(before.poses[copy]) - molecule.placed(after.poses[copy])
    return float(np.sqrt((away[molecule.is_trace] ** 2).sum(axis=1).mean()))


def _swung(
    runner: TaskRunner, solution: PartialSolution, copy: int, held: list[int]
) -> PartialSolution:
    """Returns the solution with one domain at its best place near the domains that hold it, if that
    is clearly better than where it is.
    """
    hinges = [(solution.bodies[n], solution.poses[n]) for n in held]
    others = solution.without(copy)
    moved = _at_a_hinge(runner, others, solution.bodies[copy], hinges)
    if moved is None or moved.llg < solution.llg + LOCAL_GAIN / 2:
        return solution
    last = len(others.bodies)
    moved = moved.only([*range(copy), last, *range(copy, last)])
    return replace(moved, scores=solution.scores)


def with_domain_attached(
    runner: TaskRunner, contents: Contents, solution: PartialSolution
) -> PartialSolution | None:
    """Returns the solution with a domain that it lacks, if one fits at a placed one's hinge."""
    for body in sorted(
        set(contents.lacking(solution)), key=lambda n: -contents.molecules[n].scattering
    ):
        held = [n for n, own in enumerate(solution.bodies) if own in contents.siblings(body)]
        found = _at_a_hinge(
            runner, solution, body, [(solution.bodies[n], solution.poses[n]) for n in held]
        )
        if found is not None and found.scores[-1].clashes <= MAX_CLASHES:
            per_size = solution.llg / runner.problem.scattering(solution.bodies).sum()
            if found.scores[-1].gain > max(
                LOCAL_GAIN, _ATTACHED * per_size * contents.molecules[body].scattering
            ):
                return found.confirmed([len(solution.bodies)])
    return None


def _at_a_hinge(
    runner: TaskRunner, others: PartialSolution, body: int, hinges: list[tuple[int, F64]]
) -> PartialSolution | None:
    molecules = runner.problem.molecules
    hinges = [each for each in hinges if len(_hinge_points(molecules[each[0]], molecules[body]))]
    if not hinges or (pose := runner.run(swing, [(others, body, hinges)])[0]) is None:
        return None
    return runner.run(refine_candidate, [(TrialPlacement(others, body, 0), pose, 0.0)])[0]


def _hinge_points(one: Molecule, other: Molecule) -> F64:
    """Returns where the chain passes from one domain to the other, or else where they touch, in the
    coordinates of the model's file.
    """
    ours, theirs = (each.trace @ each.axes.T + each.centre for each in (one, other))
    numbers = [each.residue[each.is_trace] for each in (one, other)]
    is_link = np.isin(numbers[0], [numbers[1] - 1, numbers[1] + 1])
    return ours[is_link if is_link.any() else KDTree(theirs).query(ours)[0] < 8.0]


def _swing_bytes(problem: Problem, others: PartialSolution, body: int, *_: object) -> int:
    return solution_bytes(problem, replace(others, bodies=(*others.bodies, body)))


@search_task(_swing_bytes)
def swing(
    context: SearchContext, others: PartialSolution, body: int, hinges: list[tuple[int, F64]]
) -> F64 | None:
    """Turns a domain about its hinge with each of some placed ones, given as bodies and poses.
    Returns its best pose that packs, if there is one.
    """
    problem, molecule = context.problem, context.problem.molecules[body]
    share = others.density * molecule.scattering
    expected = likelihood.expected_gain(problem.target, share, likelihood.DEFAULT_RMSD)
    count = max(problem.target.count_to(_SWING_D_MIN), expected.reflections_for(_SWING_GAIN))
    count = min(count, problem.target.count_to(_SWING_D_MIN - 1))
    trial, poses = TrialPlacement(others, body, count), []
    for other, pose in hinges:
        held = problem.molecules[other]
        start = pose_beside(held, pose, molecule)
        hinge = (_hinge_points(held, molecule).mean(axis=0) - held.centre) @ held.axes
        pivot = pose[9:] + rotations_of(pose[None])[0] @ hinge
        arm = start[9:] - pivot
        step = grid_step(np.hypot(molecule.radius, np.linalg.norm(arm)), 1.5 * _SWING_D_MIN)
        reach = int(HINGE_ANGLE / step) + 1
        vectors = step * (np.indices((2 * reach + 1,) * 3).reshape(3, -1).T - reach)
        turns = Rotation.from_rotvec(vectors[np.linalg.norm(vectors, axis=1) <= reach * step])
        poses.append(
            poses_of(turns.as_matrix() @ start[:9].reshape(3, 3), pivot + turns.apply(arm))
        )
    tried = np.concatenate(poses)
    affordable = _MOST_LOOKUPS / (len(tried) * len(problem.rotations))
    fewest, most = map(problem.target.count_to, (_COARSEST, _SWING_D_MIN))
    low = replace(trial, reflections=int(np.clip(affordable, fewest, most)))
    llg = context.scorer(low, context.background(low)).llg(tried)
    best = tried[np.argsort(-llg, kind="stable")[:_SWINGS_REFINED]]
    for each in (low, trial):
        best, llg = refine_trial(context, each, context.background(each), best, _STEPS)
    packs = context.clashes(others, body, best) <= MAX_CLASHES
    return best[packs][llg[packs].argmax()] if packs.any() else None
