"""What `status`, the dashboard and Jupyter say of a job: its name, its verdicts and its files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from jfmerge.records.path_names import distinct_ends
from jfmerge.report.batch import groups_of
from jfmerge.report.listing import MAIN_FILES
from jfmerge.report.space_groups import groups_text
from jfmerge.report.verdicts import LOOKS, RANKED_LOOKS, fit_words

Record = Mapping[str, Any]


@dataclass(frozen=True)
class JobRow:
    job: Record
    name: str
    """The shortest end of its folder's path that says what it is, and tells it from the others."""
    later_job: str | None
    """The last job that has succeeded in its folder since this one did."""

    @property
    def outcome(self) -> Record:
        return self.job.get("outcome") or {}

    @property
    def folder(self) -> str | None:
        return _folder(self.job)

    @property
    def verdicts(self) -> list[tuple[str, str]]:
        return _verdicts(self.outcome)

    @property
    def look(self) -> str | None:
        return look_of(self.job)

    @property
    def figures(self) -> list[str]:
        """The space group with its alternatives, the resolution, R_free and the best blob."""
        if not (outcome := self.outcome):
            return []
        forms = {"d_min": "{:.2f} Å", "r_free": "R_free {:.3f}", "blob_score": "best blob {:.1f}"}
        numbers = [form.format(outcome[key]) for key, form in forms.items() if outcome[key]]
        return list(filter(None, [groups_text(groups_of(outcome), 2), *numbers]))

    @property
    def sentences(self) -> list[str]:
        """The reasons for the verdicts."""
        if not (outcome := self.outcome):
            return []
        groups, codes = groups_of(outcome), ", ".join(outcome["warnings"])
        each = [
            outcome["verdict_sentence"],
            len(groups) > 1 and f"The space group is undecided: {groups_text(groups)}.",
            outcome["search_reason"],
            codes and f"Warnings: {codes.replace('_', ' ')}.",
        ]
        return [sentence for sentence in each if sentence]

    @property
    def main_paths(self) -> list[str]:
        """The paths of the report and the main files, unless they are a later job's by now."""
        return [f"{self.folder}/{name}" for name in self._files if _is_main(name)]

    @property
    def other_files(self) -> list[str]:
        return [name for name in self._files if not _is_main(name)]

    @property
    def overtaken(self) -> str:
        return f"job {self.later_job} has since written to its folder" if self.later_job else ""

    @property
    def more_inputs(self) -> str:
        return f" and {count - 1} more" if (count := len(self.job["inputs"])) > 1 else ""

    def when(self, key: str) -> str:
        """Returns one of the record's times, with this machine's time zone."""
        return f"{datetime.fromtimestamp(self.job[key]).astimezone():%Y-%m-%d %H:%M:%S %Z}"

    @property
    def _files(self) -> Sequence[str]:
        return () if self.later_job else self.outcome.get("files", ())


def job_rows(shown: Sequence[Record], known: Sequence[Record]) -> list[JobRow]:
    """Returns the rows of some of the known jobs. Their names tell them from all that are known.

    A job's `later_job`, if it has one, comes from its folder, where unknown jobs may have run too.
    """
    names = {job["name"] for job in shown}
    alike = [job for job in known if job["name"] in names]
    ends = distinct_ends(map(_path, alike))
    succeeded = sorted((job for job in alike if job["state"] == "ok"), key=lambda job: job["ended"])
    last = {_folder(job): job["id"] for job in succeeded if job["output"]}
    rows = []
    for job in shown:
        later = last.get(_folder(job)) if job["state"] == "ok" else None
        later = job.get("later_job") or (None if later == job["id"] else later)
        rows.append(JobRow(job, ends[_path(job)], later))
    return rows


def look_of(job: Record) -> str | None:
    """Returns the worst of a job's verdicts as good, caution or poor, or None if unknown."""
    if not (outcome := job.get("outcome")):
        return None
    return max((look for _, look in _verdicts(outcome)), key=RANKED_LOOKS.index, default="good")


def _verdicts(outcome: Record) -> list[tuple[str, str]]:
    """Returns the verdicts of the merge, the search and the refinement, each with its look."""
    found = [
        (fit_words(word) if key == "fit" else word, looks.get(word, "caution"))
        for key, looks in LOOKS.items()
        if (word := outcome.get(key))
    ]
    codes = outcome.get("warnings", ())
    if "refinement_failed" in codes:
        found.append(("not refined", "caution"))
    # A search for the shadow has no verdict.
    return found or [(f"{len(codes)} warning{'s' * (len(codes) > 1)}", "caution")] * bool(codes)


def _folder(job: Record) -> str | None:
    return (job.get("outcome") or {}).get("folder") or job["output"]


def _path(job: Record) -> str:
    return str(_folder(job) or next(iter(job["inputs"]), job["name"]))


def _is_main(name: str) -> bool:
    return name in ("report.html", "mask.h5") or bool(MAIN_FILES.fullmatch(name))
