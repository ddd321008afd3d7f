"""The symmetry part of the summary: how the space group and the indexing were decided, in figures,
sentences and warnings.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from math import sqrt

import gemmi
import numpy as np

from jfmerge.records.arrays import Mask
from jfmerge.records.merged import Reference
from jfmerge.records.rows import Notice, listed
from jfmerge.symmetry.crystal import cell_text
from jfmerge.symmetry.decision import ChosenBy, Decision
from jfmerge.symmetry.evidence import SmallMoleculeEvidence
from jfmerge.symmetry.holohedry import cosets
from jfmerge.symmetry.indexing import StartingSymmetry
from jfmerge.symmetry.lattice import (
    cells_of,
    centrings,
    in_24ths,
    is_identity,
    operator_text,
    operator_texts,
)
from jfmerge.symmetry.screws import EXCLUDED, ScrewAxis

_UNCHANGED = "h,k,l"
# An operator is twin-like above this CC and this many standard errors. The CC is that of a twin
# fraction of 7 %, the least that the L test reports.
TWIN_LIKE = 0.15
TWIN_ERRORS = 4.0
# In degrees. Integration leaves a true right angle within a few tenths.
_FORCED_ANGLE = 0.7
# The lenses of a microscope distort the pattern by a percent or two.
_FORCED_ANGLE_OF_ELECTRONS = 2.0
_MIN_CORRELATION = 0.15


@dataclass(frozen=True, kw_only=True)
class OperatorScore:
    """The CC of the intensities that one symmetry operator of the lattice relates."""

    operator: str
    """The operator, such as "k,h,-l". It stands for its inverse too."""
    order: int
    pairs: int
    correlation: float | None
    """The CC of the normalised intensities, or None if there are too few pairs."""
    expected: float | None
    """The CC that a true operator would have at the noise of these pairs."""
    agreement: float | None
    """The CC corrected for noise: 1 for a true operator, and 0 for unrelated intensities."""
    error: float | None
    """The standard error of `agreement`."""
    in_group: bool


@dataclass(frozen=True, kw_only=True)
class TwinLike:
    """An operator outside the group under which intensities are partly correlated, as under a twin
    law.
    """

    operator: str
    agreement: float
    fraction: float
    """The twin fraction that would explain it."""


@dataclass(frozen=True, kw_only=True)
class SymmetryReport:
    """The content of the summary's `symmetry`, whose fields docs/symmetry.md explains. Operators
    are written for the merged indices.
    """

    chosen_by: str = "input"
    """One of data, input, name, reference and model."""
    input_space_group: str = ""
    space_group: str = ""
    laue_group: str = ""
    lattice_laue_group: str = ""
    operators: list[OperatorScore] = field(default_factory=list)
    """The identity is first."""
    screw_axes: list[ScrewAxis] = field(default_factory=list)
    candidates: list[str] = field(default_factory=list)
    reindexing: list[str] = field(default_factory=list)
    """For each sweep, the merged indices in terms of the input's."""
    alternative_indexings: list[str] = field(default_factory=list)
    twin_like: list[TwinLike] = field(default_factory=list)
    small_molecule: SmallMoleculeEvidence | None = None
    """None unless glide planes and a centre were tested."""
    laue_reason: str = ""
    screw_reason: str = ""
    """The summary's `reason` joins `laue_reason` and this. Later evidence, from tNCS or a placed
    model, replaces only this.
    """
    notices: list[Notice] = field(default_factory=list)

    def has_mirror_or_centre(self) -> bool:
        """Returns whether the space group is one that no chiral molecule can have."""
        return not gemmi.SpaceGroup(self.space_group).is_sohncke()

    def chiral_candidates(self) -> list[str]:
        """Returns the merged group, and the other candidates that a chiral molecule can have."""
        first, *others = self.candidates or [self.space_group]
        return [first, *(each for each in others if gemmi.SpaceGroup(each).is_sohncke())]

    def has_twin_law(self) -> bool:
        """Returns whether the lattice has a possible twin law that the operators' scores do not
        rule out.
        """
        unrelated = [
            score.agreement is not None and score.agreement + 3 * (score.error or 0) < TWIN_LIKE
            for score in self.operators
            if not score.in_group
        ]
        return bool(self.alternative_indexings) and not (unrelated and all(unrelated))


def describe_decision(
    decision: Decision,
    start: StartingSymmetry,
    chosen_by: ChosenBy,
    reference: Reference | None,
    used: Mask,
) -> SymmetryReport:
    """Returns the report on a decision. `used` says for each sweep whether any of it is merged."""
    holohedry, group = decision.scores.holohedry, decision.indexing.crystal.group
    rotations = np.linalg.inv(decision.axes) @ holohedry.rotations @ decision.axes
    names = operator_texts(in_24ths(rotations))
    reindexing = operator_texts(decision.indexing.matrices)
    alternatives = cosets(holohedry, decision.subgroup).first[1:]
    operators = list(_operators(decision, names))
    small = decision.small_molecule
    among = decision.candidates if small and chosen_by == "data" else None
    screw_axes = decision.axial.screw_axes(group, decision.axes, among)
    merged = {n + 1: reindexing[n] for n in np.flatnonzero(used).tolist()}
    usual = Counter(merged.values()).most_common(1)[0][0]
    notices = list(_indexing_notices(decision, merged, usual, reference))
    sentences = [_laue_sentence(decision, start, chosen_by)]
    screws = []
    if chosen_by == "data":
        notices = [*_group_notices(decision, start), *notices]
        found = small.sentences() if small else _screw_sentence(screw_axes)
        screws = [found, _candidates_sentence(decision)]
    # Multiple scattering puts most absences above their sigmas, so these cannot be the test.
    if decision.axial.electrons and decision.of_absences < -EXCLUDED:
        message = f"the absences of {group.xhm()} are too strong for multiple scattering"
        notices.append(Notice("strong_absences", f"{message}; check the space group"))
    notices += _cell_notices(decision, start)
    if usual != _UNCHANGED:
        sentences.append(f"The data are reindexed as {usual}.")
    return SymmetryReport(
        chosen_by=chosen_by,
        input_space_group=start.input_space_group,
        space_group=group.xhm(),
        laue_group=group.laue_str(),
        lattice_laue_group=holohedry.laue_group(holohedry.subgroups[-1]),
        operators=operators,
        screw_axes=screw_axes,
        candidates=[each.xhm() for each in decision.candidates],
        reindexing=reindexing,
        alternative_indexings=[names[op] for op in alternatives],
        twin_like=list(_twin_like(decision, names)),
        small_molecule=small,
        laue_reason=" ".join(filter(None, sentences)),
        screw_reason=" ".join(filter(None, screws)),
        notices=notices,
    )


def with_translation(
    report: SymmetryReport, candidates: list[gemmi.SpaceGroup], screw_axes: list[ScrewAxis]
) -> SymmetryReport:
    """Returns the report with the candidates and screw axes that remain once tNCS is
    allowed for.
    """
    first, *others = (each.xhm() for each in candidates)
    doubt = (
        "Translational symmetry (tNCS) weakens axial reflections as a screw axis does, so every "
        f"choice of screw axes stays a candidate: {first}, which is merged, and {listed(others)}."
    )
    screws = " ".join(filter(None, [_screw_sentence(screw_axes), doubt if others else ""]))
    changed = _changed(report.input_space_group, candidates)
    return replace(
        report,
        space_group=first,
        candidates=[first, *others],
        screw_axes=screw_axes,
        screw_reason=screws,
        notices=[changed if each.code == changed.code else each for each in report.notices],
    )


def _operators(decision: Decision, names: list[str]) -> Iterator[OperatorScore]:
    scores = decision.scores
    for member in scores.holohedry.distinct:
        score = scores.by_rotation[member]
        # Noise lowers the CC of the means of the repeated measurements by this factor.
        attenuation = 1 / (1 + score.noise / score.repeats)
        yield OperatorScore(
            operator=names[member],
            order=int(scores.holohedry.orders[member]),
            pairs=score.pairs,
            correlation=score.agreement * attenuation if score.measured else None,
            expected=scores.level * attenuation if score.measured else None,
            agreement=score.agreement if score.measured else None,
            error=float(score.error(score.agreement)) if score.measured else None,
            in_group=member in decision.subgroup,
        )


def _twin_like(decision: Decision, names: list[str]) -> Iterator[TwinLike]:
    holohedry = decision.scores.holohedry
    for op in cosets(holohedry, decision.subgroup).first[1:]:
        coset = holohedry.product[op, decision.subgroup].tolist()
        agreement, error = decision.scores.relative(coset) or (0, 0)
        if agreement > max(TWIN_LIKE, TWIN_ERRORS * error):
            # A twin's correlation is 2α(1 − α) / (α² + (1 − α)²).
            fraction = (1 - sqrt(max(1 - agreement, 0) / (1 + agreement))) / 2
            yield TwinLike(operator=names[op], agreement=agreement, fraction=fraction)


def _laue_sentence(decision: Decision, start: StartingSymmetry, chosen_by: ChosenBy) -> str:
    group = decision.indexing.crystal.group
    if chosen_by != "data":
        why = {"input": "the input's", "name": "the requested one", "reference": "the reference's"}
        return f"The space group {group.xhm()} is {why[chosen_by]}."
    given = f"the input's {start.input_space_group}"
    if len(decision.found) > len(decision.subgroup):
        higher = decision.scores.holohedry.laue_group(decision.found)
        return (
            f"The intensities have Laue group {higher}, but the L test finds twinning, which can "
            f"mimic it; so {group.laue_str()} of {given} is kept."
        )
    if not decision.confirmed:
        centring = group.centring_type()
        if group.xhm() == start.input_space_group:
            return f"The Laue group is {group.laue_str()} as in {given}, but on other axes."
        return f"The Laue group is {group.laue_str()}, with lattice {centring}, unlike {given}."
    if decision.scores.rivals(decision.subgroup):
        return f"The intensities do not determine the Laue group, so that of {given} is kept."
    return f"The intensities confirm the Laue group {group.laue_str()} of {given}."


def _screw_sentence(axes: list[ScrewAxis]) -> str:
    verdicts = ", ".join(f"{axis.verdict} along {axis.reflections}" for axis in axes)
    return f"A screw axis is {verdicts}." if axes else ""


def _candidates_sentence(decision: Decision) -> str:
    first, *others = (each.xhm() for each in decision.candidates)
    if others and decision.small_molecule:
        return f"{first} is merged, but the data do not rule out {listed(others)}."
    return f"The data cannot tell {first} from {listed(others)}." if others else ""


def _changed(given: str, candidates: list[gemmi.SpaceGroup]) -> Notice:
    found = " or ".join(each.xhm() for each in candidates)
    return Notice("space_group_changed", f"the input says {given}, but the data are {found}")


def _group_notices(decision: Decision, start: StartingSymmetry) -> Iterator[Notice]:
    group, lattice = decision.indexing.crystal.group, decision.lattice
    kind_changed = group.is_sohncke() != start.indexing.crystal.group.is_sohncke()
    if (kind_changed or not decision.confirmed) and group.xhm() != start.input_space_group:
        yield _changed(start.input_space_group, decision.candidates)
    measured = cells_of(decision.axes.T @ lattice.metric @ decision.axes)
    change = np.abs(np.subtract(measured, decision.indexing.crystal.cell))[3:].max()
    if change > (_FORCED_ANGLE_OF_ELECTRONS if decision.axial.electrons else _FORCED_ANGLE):
        message = f"Laue group {group.laue_str()} changes a measured cell angle by {change:.1f}°"
        yield Notice("cell_forced", f"{message}; the symmetry may be only pseudo-symmetry")
    if rivals := decision.scores.rivals(decision.subgroup):
        names = listed(dict.fromkeys(map(lattice.holohedry.laue_group, rivals)))
        message = f"merged in Laue group {group.laue_str()}, but the intensities do not rule out"
        yield Notice("symmetry_undetermined", f"{message} {names}")


def _cell_notices(decision: Decision, start: StartingSymmetry) -> Iterator[Notice]:
    lattice = decision.lattice
    before, after = start.indexing.crystal, decision.indexing.crystal
    if (points := round(np.linalg.det(lattice.given_axes)) // len(centrings(before.group))) == 1:
        return
    matrix = lattice.to_primitive @ decision.axes
    changes = []
    if np.count_nonzero(matrix.round(6)) == 3:
        parts = np.rint(1 / np.abs(matrix).sum(axis=1)).astype(int).tolist()
        changes = [
            f"{axis} is {'halved' if n == 2 else f'divided by {n}'}"
            for axis, n in zip("abc", parts, strict=True)
            if n > 1
        ]
    if (centring := after.group.centring_type()) != before.group.centring_type():
        changes.append(f"the lattice is {centring}, not {before.group.centring_type()}")
    cell = f"the cell {cell_text(before.cell)} " + (
        "stays"
        if is_identity(matrix)
        else f"becomes {cell_text(after.cell)}, with the indices {operator_text(matrix)}"
    )
    found = f"only 1 in {points} of the input's indices has a reflection"
    yield Notice("cell_changed", f"{found}, so {'; '.join([*changes, cell])}")


def _indexing_notices(
    decision: Decision, reindexing: dict[int, str], usual: str, reference: Reference | None
) -> Iterator[Notice]:
    if moved := [f"{n} as {own}" for n, own in reindexing.items() if own != usual]:
        rest = "" if usual == _UNCHANGED else f", which are reindexed as {usual}"
        message = f"reindexed to agree with the others{rest}: sweep {listed(moved, '; ')}"
        yield Notice("sweeps_reindexed", message)
    if decision.doubtful.any():
        numbers = listed(np.flatnonzero(decision.doubtful) + 1)
        message = (
            "too few reflections in common with the other sweeps to resolve the indexing "
            "ambiguity; a wrong indexing would look like twinning"
        )
        yield Notice("indexing_undetermined", f"sweep {numbers}: {message}")
    if reference is None or decision.match is None:
        return
    if usual != _UNCHANGED:
        yield Notice("reindexed_to_reference", f"reindexed as {usual} to match {reference.name}")
    if np.isfinite(reference.intensity).any() and decision.match.correlation < _MIN_CORRELATION:
        message = f"the correlation with {reference.name} is only {decision.match.correlation:.2f}"
        yield Notice(
            "reference_disagrees", f"{message}; it may be another crystal form or indexing"
        )
    # Where the data have more symmetry than the group, no indexing is better than another.
    if not decision.match.sure and decision.found == decision.subgroup:
        message = f"no indexing agrees with {reference.name} clearly better than the others"
        correlation = f"the correlation is {decision.match.correlation:.2f}"
        yield Notice("indexing_undetermined", f"{message}; {correlation}")
