"""Building `mr`, the part of summary.json on molecular replacement. docs/replacement.md describes
its keys.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path

import gemmi
import numpy as np

from jfmerge.formats.exports.mtz import write_phased_mtz
from jfmerge.formats.models.coordinates import write_model, write_pdb
from jfmerge.mr.models import SearchModel
from jfmerge.pipeline.output.names import CANDIDATE_FILES, FILES_OF_VERDICT
from jfmerge.pipeline.summary import Summary, for_json
from jfmerge.records.arrays import I64
from jfmerge.records.merged import Phased
from jfmerge.records.search import SearchOutcome, Solution

_WITHOUT_A_SEARCH: Summary = {
    "verdict": "not solved",
    "reason": None,
    "doubts": [],
    "error": None,
    "space_group": None,
    "llg": None,
    "tfz": None,
    "free_llg": None,
    "anomalous_peak": None,
    "unexplained_volume": None,
    "copies": 0,
    "r_work": None,
    "r_free": None,
    "mean_fom": None,
    "bulk_solvent": None,
    "in_place": False,
    "space_groups": [],
    "d_min": None,
    "translation": None,
    "files": [],
    "models": [],
    "solutions": [],
    "rounds": [],
    "content": [],
}


@dataclass(frozen=True, eq=False)
class Replacement:
    """The outcome of a search, with the placed model and its phases."""

    outcome: SearchOutcome
    structure: gemmi.Structure | None = None
    """The placed model, if the verdict is solved or partial."""
    phased: Phased | None = None
    candidates: Sequence[gemmi.Structure] = ()
    """Each of the outcome's solutions as a model."""

    @property
    def files(self) -> tuple[str, ...]:
        return FILES_OF_VERDICT[self.outcome.verdict] + CANDIDATE_FILES[: len(self.candidates)]

    @property
    def placed(self) -> gemmi.Structure | None:
        return self.structure if self.outcome.verdict == "solved" else None

    def write_files(self, folder: Path) -> None:
        if self.structure is not None:
            write_model(folder / Path(self.files[0]).stem, self.structure)
        if self.phased is not None:
            write_phased_mtz(folder / self.files[2], self.phased)
        for rank, structure in enumerate(self.candidates):
            # The file may be passed on without the report that says how little it proves.
            solution, marked = self.outcome.solutions[rank], structure.clone()
            verdict = self.outcome.verdict.upper()
            marked.raw_remarks = [
                f"REMARK  99 CANDIDATE {rank + 1} OF A SEARCH WITH THE VERDICT: {verdict}",
                f"REMARK  99 LLG {solution.llg:.0f}, TFZ {solution.tfz:.1f}",
            ]
            if rank or self.outcome.verdict == "not solved":
                marked.raw_remarks += ["REMARK  99 THIS PLACEMENT WAS NOT ACCEPTED"]
            write_pdb(folder / CANDIDATE_FILES[rank], marked)


def search_summary(found: Replacement, models: Sequence[SearchModel], written: bool) -> Summary:
    """Returns the summary of a finished search. `written` says whether its files go to an output
    folder.
    """
    outcome = found.outcome
    used = [[x for x in outcome.bodies if x.is_used and x.model == n] for n in range(len(models))]
    bodies = [
        {"body": x.name, "model": x.model, "domain": used[x.model].index(x) if x.is_used else None}
        for x in outcome.bodies
    ]
    solutions = [_solution(each, bodies, outcome, models) for each in outcome.solutions]
    described = _models(models, outcome)
    summary = _WITHOUT_A_SEARCH | {
        "verdict": outcome.verdict,
        "reason": outcome.reason,
        "doubts": outcome.doubts,
        "copies": sum(model["copies"] for model in described),
        "in_place": outcome.in_place,
        "unexplained_volume": outcome.unexplained,
        "space_groups": outcome.space_groups,
        "d_min": outcome.d_min,
        "translation": outcome.translation,
        "files": found.files if written else [],
        "models": described,
        "solutions": solutions,
        "rounds": [asdict(each) | bodies[each.body] for each in outcome.rounds],
        "content": list(map(asdict, outcome.content)),
    }
    if solutions:
        summary |= {
            key: solutions[0][key]
            for key in ("space_group", "llg", "tfz", "free_llg", "anomalous_peak")
        }
    if phased := found.phased:
        summary |= {
            "r_work": phased.r_work,
            "r_free": phased.r_free,
            "mean_fom": phased.figure_of_merit.mean(),
            "bulk_solvent": {"k": phased.k_solvent, "b": phased.b_solvent},
        }
    return for_json(summary)


def failed_search_summary(message: str, models: Sequence[SearchModel]) -> Summary:
    """Returns the summary of a search that raised an error."""
    failure = {"reason": "The search failed.", "error": message, "models": _models(models)}
    return for_json(_WITHOUT_A_SEARCH | failure)


def _solution(
    solution: Solution,
    bodies: Sequence[Summary],
    outcome: SearchOutcome,
    models: Sequence[SearchModel],
) -> Summary:
    copies = [
        bodies[copy.body]
        | {key: getattr(copy, key) for key in ("rotation", "translation", "b_shift", "tfz", "gain")}
        | {
            "pruned": _ranges(
                models[copy.model], np.setdiff1d(outcome.bodies[copy.body].residues, copy.residues)
            )
        }
        for copy in solution.copies
    ]
    keys = ("space_group", "llg", "tfz", "clashes", "free_llg", "anomalous_peak")
    return {key: getattr(solution, key) for key in keys} | {"bodies": copies}


def _models(models: Sequence[SearchModel], outcome: SearchOutcome | None = None) -> list[Summary]:
    described = []
    for number, model in enumerate(models):
        domains = _domains(model, number, outcome)
        own = (
            [x for x in outcome.rounds if outcome.bodies[x.body].model == number] if outcome else []
        )
        described.append(
            {
                "name": model.name,
                "component": model.bodies[0].component,
                "predicted": model.has_plddt,
                "identity": model.identity,
                "members": model.members,
                "spread": model.spread,
                "residues": model.residues_in_file,
                "residues_used": len(model.atoms.trace()),
                "atoms_used": len(model.atoms),
                "copies": max(each["copies"] for each in domains),
                "llg": max((x.llg for x in own if x.copy == own[0].copy), default=None),
                "domains": domains,
            }
        )
    for each in described:
        rivals = [x for x in described if x["component"] == each["component"]]
        rivals.sort(key=lambda x: (x["copies"] == 0, -(x["llg"] or 0)))
        each["rank"] = [x is each for x in rivals].index(True) + 1
    return described


def _domains(model: SearchModel, number: int, outcome: SearchOutcome | None) -> list[Summary]:
    def described(name: str, residues: I64, **figures: object) -> Summary:
        own = {"name": name, "residues": len(residues), "range": _ranges(model, residues)}
        return own | {"copies": 0, "rmsd": None, "expected_llg": None} | figures

    if outcome is None:
        return [described(body.name, np.unique(body.residue)) for body in model.bodies]
    is_placed = outcome.verdict != "not solved"
    placed = (
        Counter(copy.body for copy in outcome.solutions[0].copies) if is_placed else Counter[int]()
    )
    return [
        described(x.name, x.residues, copies=placed[n], rmsd=x.rmsd, expected_llg=x.expected_llg)
        for n, x in enumerate(outcome.bodies)
        if x.model == number and x.is_used
    ]


def _ranges(model: SearchModel, residues: I64) -> list[str]:
    """Returns some residues of a model as ranges, such as A1-50."""
    if len(residues) == 0:
        return []
    trace = model.atoms.trace()[residues]
    chain, number = model.atoms.chain[trace], model.atoms.number[trace]
    breaks = np.flatnonzero((chain[1:] != chain[:-1]) | (np.diff(number) > 1)) + 1
    ends = zip([0, *breaks], [*breaks - 1, -1], strict=True)
    return [
        f"{chain[a]}{number[a]}" + f"-{number[b]}" * bool(number[a] != number[b]) for a, b in ends
    ]
