"""The stage `symmetry`: scale, judge, and scale again if the group or the indexing has changed."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from jfmerge.diagnoses.patterson import PattersonPeak
from jfmerge.reduction.frame_stages import FrameFindings
from jfmerge.reduction.options import ReductionOptions
from jfmerge.reduction.refinement import Refinement
from jfmerge.reduction.stages import StageClock
from jfmerge.reduction.symmetry_report import SymmetryReport, describe_decision, with_translation
from jfmerge.reduction.symmetry_sample import draw_sample
from jfmerge.symmetry.centring import on_primitive_axes, true_lattice
from jfmerge.symmetry.decision import ChosenBy, decide
from jfmerge.symmetry.indexing import Indexing, Start
from jfmerge.symmetry.sample import normalise
from jfmerge.symmetry.screws import Axial, every_choice

_MOST_LOOKS = 4

Scaling = tuple[FrameFindings, Refinement]


@dataclass(frozen=True, eq=False, kw_only=True)
class Settled:
    scaled_in: Indexing
    merged_in: Indexing
    """These differ at most in screw axes, which are not worth scaling again for."""
    report: SymmetryReport
    axial: Axial
    """On the merged axes."""

    def given_translation(self, peak: PattersonPeak) -> "Settled":
        """Only the merged data show a translation, so the screws are judged again after them."""
        if self.report.chosen_by != "data":
            return self
        crystal = self.merged_in.crystal
        axial = self.axial.given_translation(crystal.group, np.array(peak.position), peak.strength)
        candidates = every_choice(axial, crystal.group, self.report.input_space_group)
        report = with_translation(
            self.report, candidates, axial.screw_axes(candidates[0], np.eye(3))
        )
        crystal = replace(crystal, space_group=report.space_group)
        return replace(self, merged_in=replace(self.merged_in, crystal=crystal), report=report)


def settle_symmetry(
    start: Start,
    options: ReductionOptions,
    scale: Callable[[Indexing], Scaling],
    clock: StageClock,
) -> tuple[Settled, Scaling | None]:
    """Also hands back the last scaling, if it is the one that is needed."""
    chosen_by, lattice, tried = _chosen_by(options), start.lattice(), [start.indexing]
    while True:
        frames, refinement = scale(tried[-1])
        with clock.stage("symmetry"):
            reach = refinement.most_inverse_d2
            sample = draw_sample(refinement.weighed(), sum(frames.fulls), reach, tried[-1], start)
            if chosen_by == "data" and len(tried) == 1:
                lattice = true_lattice(sample, lattice)
            data = normalise(on_primitive_axes(sample, lattice), lattice)
            decision = decide(start, lattice, data, chosen_by, options.reference)
            wanted = filter(None, (decision.trial, decision.indexing))
            untried = [each for each in wanted if not any(map(each.scales_like, tried))]
            if not untried or len(tried) == _MOST_LOOKS:
                report = describe_decision(decision, start, chosen_by, options.reference)
                break
        tried.append(untried[0])
        del refinement

    merged_in = decision.indexing
    scaled_in = next(filter(merged_in.scales_like, tried), merged_in)
    axial = decision.axial.on(decision.axes)
    settled = Settled(scaled_in=scaled_in, merged_in=merged_in, report=report, axial=axial)
    return settled, (frames, refinement) if scaled_in is tried[-1] else None


def _chosen_by(options: ReductionOptions) -> ChosenBy:
    if options.space_group is not None:
        return "name"
    if options.reference is not None:
        return "reference"
    return "data" if options.find_space_group else "input"
