"""A whole refinement: rigid bodies, the test for a twin, and cycles of restrained refinement with
waters. docs/methods/refinement.md describes it.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np

from jfmerge.compute.blocks import Blocks, LocalBlocks
from jfmerge.compute.device import Device
from jfmerge.errors import InputError, TooLargeError
from jfmerge.merging.free_flags import FREE
from jfmerge.records.arrays import F64, I64
from jfmerge.records.merged import Amplitudes
from jfmerge.records.refinement import WATER, Cycle, Model, Refined, Restraints
from jfmerge.refinement import cycles
from jfmerge.refinement.covalent import term_table
from jfmerge.refinement.cycles import Assessment, MapsWanted, Outcome, Task
from jfmerge.refinement.likelihood import Fit
from jfmerge.refinement.observations import arrange
from jfmerge.refinement.rigid import bodies_of
from jfmerge.refinement.solvent import mask_grid
from jfmerge.refinement.structure_factors import B_RANGE, atom_grid
from jfmerge.refinement.twinning import twin_laws
from jfmerge.refinement.verdict import LEAST_JUDGED, judge
from jfmerge.refinement.weights import first_weights, next_weights
from jfmerge.symmetry.lattice import operator_text

Value = TypeVar("Value")
BlockMaker = Callable[[Sequence[Any]], Blocks[Any]]

# In Å. A model whose R is below `_NEAR_R` is near its place, and needs only the last of these.
_RIGID_D_MINS, _NEAR_R = (7.0, 4.5, 3.2), 0.36
_CLEARLY_LIKELIER = 10.0
# Of the minimiser, in each cycle.
_STEPS = 3
# The most cycles before and with waters. Each part ends when a cycle lowers R_work by less.
_DRY_CYCLES, _DRY_GAIN = 8, 0.008
_WATER_CYCLES, _WATER_GAIN = 5, 0.006
# Further cycles, with ever less weight on the data, while the r.m.s. bonds are above this in Å.
_RELAXING_CYCLES, _WORST_BONDS = 4, 0.0185
# The difference between the R_free of two cycles is uncertain by about this times R_free / √n.
_NOISE = 0.7
# In Å², for all but a fiftieth of the atoms.
_LEAST_B = 3.0


class _Stage(NamedTuple):
    step: str
    model: Model
    assessment: Assessment


def refine(
    device: Device,
    observed: Amplitudes,
    model: Model,
    restraints: Restraints,
    *,
    blocks: BlockMaker = LocalBlocks,
    waters: bool = True,
    is_r_free_biased: bool = False,
) -> Refined:
    """Refines a model whose coordinates are in the cell of the observations.

    Without `waters`, the model's own are refined, and none is added or removed. A biased R_free
    favours the start, so the last model is then kept. Raises InputError if there is too little to
    refine, or if the grids would pass their limit.
    """
    if not (model.atoms.occupancy > 0).any():
        raise InputError("the model has no atoms that scatter")
    order = np.argsort(model.kind == WATER, kind="stable")
    model = replace(model, space_group=observed.space_group, cell=observed.cell)
    task = _task(device, observed, model, restraints, order)
    try:
        return _Refinement(task, blocks, model.only(order)).run(waters, is_r_free_biased)
    except TooLargeError as error:
        rows = task.rows
        grids = atom_grid(rows.crystal, rows.d_min), mask_grid(rows.crystal)
        size = " × ".join(map(str, max(grids, key=lambda grid: grid.size).shape))
        raise TooLargeError(f"{error}; its grid has {size} points: give it more memory") from error


def _task(
    device: Device, observed: Amplitudes, model: Model, restraints: Restraints, order: I64
) -> Task:
    rows = arrange(observed)
    # Grids past their limit are refused before any step waits for its memory.
    atom_grid(rows.crystal, rows.d_min)
    mask_grid(rows.crystal)
    bonded = order[: np.count_nonzero(model.kind != WATER)]
    return Task(
        device=device.name,
        rows=rows,
        table=term_table(restraints, model.atoms.xyz, np.argsort(order), len(bonded)),
        radius=restraints.radius[bonded],
        polarity=restraints.polarity[bonded],
        start=model.atoms.xyz[bonded],
    )


class _Refinement:
    """The course of one refinement. Each cycle first assesses the model that the last one left."""

    def __init__(self, task: Task, blocks: BlockMaker, model: Model) -> None:
        self.task, self.blocks, self.model = task, blocks, model
        self.held = blocks([0]).map(cycles.hold, task)
        start = self._step(cycles.assess, model, None)
        self.stages, self.fit = [_Stage("start", model, start)], start.fit
        self.twin_law: F64 | None = None

    def _step(self, step: Callable[..., Value], *args: Any) -> Value:
        return self.held.collect(step, self.task, *args)[0]

    def run(self, waters: bool, keeps_last: bool) -> Refined:
        placed = self._move_bodies()
        if self._takes_twin_law():
            start = self.stages[0].model
            self.stages = [_Stage("start", start, self._step(cycles.assess, start, None))]
        self.first_weights = first_weights(self.task.rows, len(self.model.atoms), placed)
        self.weights = self.first_weights
        self.waters = waters
        for left in reversed(range(_DRY_CYCLES)):
            outcome = self._cycle(MapsWanted(most=_DRY_GAIN if left else np.inf))
            if outcome.before.r_work - outcome.r_work < _DRY_GAIN:
                break
        # A small twin fraction shows only once the model is better.
        if self.twin_law is None and placed.r_work >= _NEAR_R and self._takes_twin_law():
            outcome = self._cycle(MapsWanted())
        for left in reversed(range(_WATER_CYCLES)):
            if outcome.coefficients is not None:
                self.model = self._step(cycles.change_waters, self.model, outcome.coefficients)
            before = outcome.r_work
            outcome = self._cycle(MapsWanted(_WATER_GAIN, since=before) if left else None)
            if before - outcome.r_work < _WATER_GAIN:
                break
        for _ in range(_RELAXING_CYCLES):
            if outcome.deviations.bonds > _WORST_BONDS:
                outcome = self._cycle(None)
        return self._result(keeps_last)

    def _move_bodies(self) -> Assessment:
        """Data of the lowest resolution reach furthest, but are few and can lead a body astray. So
        the last range alone is tried too, and stands unless the other is clearly likelier.
        """
        self._absorb_overall_b()
        body, start = bodies_of(self.model), self.stages[0].assessment
        is_near, results = start.r_work < _NEAR_R, []
        for d_mins in [_RIGID_D_MINS[-1:]] + [_RIGID_D_MINS] * (not is_near):
            model = self.model
            for d_min in d_mins:
                atoms, value = self._step(
                    cycles.move_bodies, model, body, self.fit.scales, d_min, d_min == d_mins[-1]
                )
                model = replace(model, atoms=atoms)
            results.append((value, model))
        self.model = results[-1 if results[-1][0] < results[0][0] - _CLEARLY_LIKELIER else 0][1]
        if is_near:
            return start
        placed = self._step(cycles.assess, self.model, None)
        self.fit = placed.fit
        return placed

    def _takes_twin_law(self) -> bool:
        """Tries the lattice's twin laws, and goes on with one that is significant."""
        rows = self.task.rows
        found = self._step(cycles.find_twin_law, self.model, self.fit) if twin_laws(rows) else None
        if found is None:
            return False
        self.twin_law, fraction = found
        self.task = replace(self.task, rows=arrange(rows.observed, self.twin_law))
        self.held = self.blocks([0]).map(cycles.hold, self.task)
        self.fit = Fit(self.fit.scales._replace(twin_fraction=fraction), np.empty((0, 2)))
        return True

    def _cycle(self, maps: MapsWanted | None) -> Outcome:
        self._absorb_overall_b()
        arguments = (self.model, self.fit, self.weights, _STEPS, maps if self.waters else None)
        outcome = self._step(cycles.refine_atoms, *arguments)
        step = "restrained" if len(self.stages) > 1 else "rigid body"
        self.stages.append(_Stage(step, self.model, outcome.before))
        self.model, self.fit = outcome.model, outcome.before.fit
        self.weights = next_weights(self.first_weights, self.weights, outcome)
        return outcome

    def _absorb_overall_b(self) -> None:
        """Moves the isotropic B of the scale into the atoms, as far as theirs stay positive."""
        atoms, (scales, errors) = self.model.atoms, (self.fit.scales, self.fit.errors.copy())
        change = max(scales.b_overall, _LEAST_B - float(np.percentile(atoms.b_factor, 2)))
        b_factor = np.clip(atoms.b_factor + change, *B_RANGE)
        self.model = replace(self.model, atoms=replace(atoms, b_factor=b_factor))
        errors[:, 1] -= change * self.task.rows.middles[: len(errors)] / 2
        self.fit = Fit(scales.with_b(-change), errors)

    def _result(self, keeps_last: bool) -> Refined:
        last, phased = self._step(cycles.assess_and_phase, self.model, self.fit)
        stages = [*self.stages, _Stage("restrained", self.model, last)]
        kept = len(stages) - 1
        phases = {kept: phased}
        # Phasing fits the scales again, which may change the choice.
        while not keeps_last and (kept := _best_stage(stages, self.task.rows.free)) not in phases:
            step, model, assessment = stages[kept]
            assessment, phases[kept] = self._step(cycles.assess_and_phase, model, assessment.fit)
            stages[kept] = _Stage(step, model, assessment)
        (_, model, assessment), phased = stages[kept], phases[kept]
        judged, scales = phased, assessment.fit.scales
        law = self.twin_law if scales.twin_fraction > 0 else None
        chosen = phased.observed.free_flag == FREE
        if self.task.rows.free < LEAST_JUDGED:
            # Only a model that has not been fitted atom by atom can be judged by the working set.
            rigid, judged = self._step(
                cycles.assess_and_phase, stages[1].model, stages[1].assessment.fit
            )
            chosen, scales = np.ones(len(chosen), bool), rigid.fit.scales
        correlation, fits = judge(judged, scales, chosen)
        return Refined(
            model=model,
            phased=phased,
            cycles=list(map(_cycle_of, stages)),
            kept=kept,
            twin_law=None if law is None else operator_text(law),
            twin_fraction=None if law is None else assessment.fit.scales.twin_fraction,
            correlation=correlation,
            fits=fits,
            inverted_centres=assessment.deviations.inverted,
        )


def _best_stage(stages: list[_Stage], free: int) -> int:
    """Returns the latest stage whose R_free is neither above the start's nor clearly above
    the lowest.

    A restrained cycle cannot owe its lead to worse geometry.
    """
    last = stages[-1].assessment.deviations

    def r_free(stage: _Stage) -> float:
        own = stage.assessment.deviations
        is_sound = own.bonds <= max(last.bonds, _WORST_BONDS) and own.inverted <= last.inverted
        return (stage.assessment.r_free or 0.0) if is_sound or stage.step != "restrained" else 1.0

    found = list(map(r_free, stages))
    noise = _NOISE * found[-1] / max(free, 1) ** 0.5
    limit = min(found[0], min(found) + noise)
    return max(n for n, own in enumerate(found) if own <= limit)


def _cycle_of(stage: _Stage) -> Cycle:
    _, r_work, r_free, deviations, _ = stage.assessment
    return Cycle(
        step=stage.step,
        r_work=r_work,
        r_free=r_free,
        rms_bonds=deviations.bonds,
        rms_angles=deviations.angles,
        waters=int(np.count_nonzero(stage.model.kind == WATER)),
    )
