"""The files that a finished job leaves, and knowing them again."""

import json
import shutil
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from jfmerge.disk.links import link_or_copy
from jfmerge.errors import InputError
from jfmerge.formats.mtz_writer import write_merged_mtz, write_unmerged_mtz
from jfmerge.job.output_folder import STORE, SUMMARY, OutputFolder, remove_path
from jfmerge.job.result import Result, SearchResult
from jfmerge.job.search_files import SEARCH_FILES, placed_in
from jfmerge.job.summary import Summary, merged_file
from jfmerge.reduction.checkpoints import Checkpoint
from jfmerge.reduction.outcome import Outcome
from jfmerge.report.findings import findings_of
from jfmerge.store.reading import Store, is_store
from jfmerge.store.results import has_result, write_result

FINISHED = "finished"
_UNMERGED = "unmerged.mtz"

Stamps = dict[str, list[int]]


@dataclass(frozen=True, eq=False)
class Finished:
    outcome: Outcome
    summary: Summary
    files: Stamps


def earlier_finish(folder: OutputFolder, checkpoint: Checkpoint) -> Finished | None:
    """That of an equal job, if its files are still there as it left them."""
    finished = checkpoint.recall(Finished)
    # What stopped a search, such as a lack of memory, may have passed.
    if finished is None or (finished.summary["mr"] or {}).get("error"):
        return None
    return finished if finished.files == _stamps(folder.path, finished.files) else None


def stage_files(folder: OutputFolder, outcome: Outcome) -> Stamps:
    """Writes the MTZ files. The stamps are of every file that is staged by now."""
    assert outcome.unmerged is not None
    for number, data_set in enumerate(outcome.data_sets):
        write_merged_mtz(folder.staging / merged_file(number), data_set.merged)
    write_unmerged_mtz(
        folder.staging / _UNMERGED,
        outcome.unmerged,
        outcome.sweeps,
        outcome.merged.space_group,
        outcome.merged.cell,
        {data_set.merged.wavelength: data_set.sweeps for data_set in outcome.data_sets},
    )
    return staged_stamps(folder)


def staged_stamps(folder: OutputFolder) -> Stamps:
    return _stamps(folder.staging, [path.name for path in folder.staging.iterdir()])


def add_results(folder: OutputFolder, outcome: Outcome, store: Store) -> Path:
    """Gives the store of the results. That of earlier results is not touched before they go."""
    path, here = store.path.resolve(), folder.path.resolve()
    if path == here / STORE:
        remove_path(folder.next_store)
        path = shutil.copytree(path, folder.next_store.resolve(), copy_function=link_or_copy)
    # Any other store is an input, and inputs are never changed.
    if path == folder.next_store.resolve():
        merged = vars(outcome.merged)
        write_result(path, "frames", vars(outcome.frames), {})
        arrays = {name: item for name, item in merged.items() if isinstance(item, np.ndarray)}
        facts = {name: item for name, item in merged.items() if name not in arrays}
        write_result(path, "merged", arrays, facts)
    return path


def publish(folder: OutputFolder, finished: Finished, store: Path, checkpoint: Checkpoint) -> None:
    light = replace(finished, outcome=replace(finished.outcome, unmerged=None))
    folder.shelf.put(checkpoint.name, light)
    stale = files_replaced(folder, finished.files, SEARCH_FILES if finished.summary["mr"] else ())
    if store == folder.next_store.resolve():
        folder.publish(finished.summary, folder.next_store, stale, finished.files)
    else:
        # An earlier run's store would pass for that of results which came from a store elsewhere.
        stores = [folder.next_store] * is_store(folder.next_store)
        stores += [folder.path / STORE] * has_result(folder.path / STORE, "merged")
        stale += [path for path in stores if path.resolve() != store]
        folder.publish(finished.summary, None, stale, finished.files)


def files_replaced(folder: OutputFolder, files: Stamps, own: Collection[str]) -> list[Path]:
    """The last job's that are not among this one's. Those changed since stay, except `own`."""
    earlier = folder.listed_files()
    there = _stamps(folder.path, {path.name for path in folder.path.iterdir()} & set(earlier))
    left = there.keys() - files
    return [folder.path / name for name in left if name in own or there[name] == earlier[name]]


def read_summary_of(path: Path, job: str) -> Summary:
    try:
        summary = json.loads((path / SUMMARY).read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: the results of job {job} cannot be read from here") from error
    if summary["job"] != job:
        raise InputError(f"{path}: job {summary['job']} has replaced the results of job {job}")
    return summary


def read_result(path: Path, job: str) -> Result:
    finished = OutputFolder(path).shelf.latest(FINISHED, Finished)
    if finished is None:
        raise InputError(f"{path}: the results of job {job} cannot be read from here")
    if finished.summary["job"] != job:
        later = finished.summary["job"]
        raise InputError(f"{path}: job {later} has replaced the results of job {job}")
    outcome, summary = finished.outcome, finished.summary
    return Result(
        outcome.merged, summary, path, findings_of(outcome), placed_in(path, summary.get("mr"))
    )


def _stamps(folder: Path, names: Iterable[str]) -> Stamps:
    found = {name: (folder / name).stat() for name in names if (folder / name).is_file()}
    return {name: [status.st_size, status.st_mtime_ns] for name, status in found.items()}


def read_search_result(path: Path, job: str) -> SearchResult:
    summary = read_summary_of(path, job)
    return SearchResult(placed_in(path, summary["mr"]), summary, path)
