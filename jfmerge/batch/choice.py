"""Which of a folder's reflection files are merged: every sweep, and none twice."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from jfmerge.batch.contents import Contents
from jfmerge.batch.file_names import is_usual, meant_as, worth_opening
from jfmerge.errors import InputError
from jfmerge.formats.dials_pairs import complete_pair
from jfmerge.formats.frame_paths import natural_order
from jfmerge.formats.glance import DIALS, MMCIF, MTZ, NEXUS, XDS, Glance
from jfmerge.formats.xds_polarisation import xds_inp_beside

# Files of different programs in one folder are taken to come from the same frames.
_PREFERENCE = (NEXUS, XDS, DIALS, MTZ, MMCIF)


@dataclass(frozen=True)
class Candidate:
    path: Path
    kind: Glance
    companions: tuple[Path, ...] = ()
    """Files beside it that are read with it."""
    problem: str | None = None

    @property
    def rank(self) -> tuple[int, int, bool]:
        """Lower is better."""
        return _PREFERENCE.index(self.kind.family), -self.kind.merit, not is_usual(self.path.name)

    def overlaps(self, other: "Candidate") -> bool:
        return any(ours.overlaps(theirs) for ours in self.kind.spans for theirs in other.kind.spans)


def candidates_among(folder: Path, names: Sequence[str], contents: Contents) -> list[Candidate]:
    found = []
    for first, *others in worth_opening(names):
        if leader := candidate_of(folder / first, contents):
            found += [leader, *(candidate_of(folder / name, contents) for name in others)]
    return sorted(filter(None, found), key=lambda each: (each.rank, each.path))


def candidate_of(path: Path, contents: Contents) -> Candidate | None:
    try:
        kind = contents.glance(path)
    except InputError as error:
        meant = meant_as(path.name)
        return Candidate(path, meant, problem=str(error)) if meant else None
    if kind is None or kind.family not in _PREFERENCE:
        return None
    companions: tuple[Path, ...] = ()
    if kind.family == DIALS:
        # The job will say what is wrong with the .expt.
        with suppress(InputError):
            companions = complete_pair(path, None)[1:]
            if experiments := contents.glance(companions[0]):
                kind = replace(kind, spans=experiments.spans)
    elif (kind.family, kind.merit) == (XDS, 1) and (xds_inp := xds_inp_beside(path)):
        companions = (xds_inp,)
    return Candidate(path, kind, companions)


def choose(ranked: Sequence[Candidate], contents: Contents, advice: str) -> list[Candidate]:
    """Raises InputError rather than guess, or fall back from a broken file to a lesser one."""
    chosen: list[Candidate] = []
    for each in ranked:
        # Files of different stages need not even share an indexing.
        if each.rank[:2] != ranked[0].rank[:2]:
            break
        if each.problem:
            raise InputError(each.problem)
        rivals = [other for other in chosen if each.overlaps(other)]
        if not rivals:
            chosen.append(each)
        elif all(each.rank == other.rank for other in rivals) and not any(
            contents.digest(each.path) == contents.digest(other.path) for other in rivals
        ):
            raise InputError(
                f"{each.path.parent}: {rivals[0].path.name} and {each.path.name} may hold the "
                f"same measurements; {advice}"
            )
    return sorted(chosen, key=lambda each: natural_order(each.path))
