"""The files that a finished job leaves, and knowing them again."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from jfmerge.errors import InputError
from jfmerge.formats.mtz_writer import write_merged_mtz, write_unmerged_mtz
from jfmerge.job.output_folder import STORE, OutputFolder
from jfmerge.job.result import Result
from jfmerge.job.summary import Summary, merged_file
from jfmerge.reduction.checkpoints import Checkpoint
from jfmerge.reduction.outcome import Outcome
from jfmerge.report.findings import findings_of
from jfmerge.store.reading import Store, is_store
from jfmerge.store.results import write_result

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
    return finished if finished and finished.files == _stamps(folder.path, finished.files) else None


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
    return _stamps(folder.staging, [path.name for path in folder.staging.iterdir()])


def add_results(folder: OutputFolder, outcome: Outcome, store: Store) -> None:
    # A store from elsewhere is an input, and inputs are never changed.
    if store.path.resolve().is_relative_to(folder.path.resolve()):
        merged = vars(outcome.merged)
        write_result(store.path, "frames", vars(outcome.frames), {})
        arrays = {name: item for name, item in merged.items() if isinstance(item, np.ndarray)}
        facts = {name: item for name, item in merged.items() if name not in arrays}
        write_result(store.path, "merged", arrays, facts)


def publish(folder: OutputFolder, finished: Finished, store: Store, checkpoint: Checkpoint) -> None:
    light = replace(finished, outcome=replace(finished.outcome, unmerged=None))
    folder.shelf.put(checkpoint.name, light)
    stale = _files_left_over(folder, finished.files)
    _file_list(folder).write_text(json.dumps(finished.files), encoding="utf-8")
    own, used = folder.path / STORE, store.path.resolve()
    if used == folder.next_store.resolve():
        folder.publish(finished.summary, folder.next_store, stale)
    else:
        # An earlier run's store would pass for that of results which came from a store elsewhere.
        stores = (own, folder.next_store)
        stale += [path for path in stores if is_store(path) and path.resolve() != used]
        folder.publish(finished.summary, None, stale)


def read_result(path: Path, job: str) -> Result:
    finished = OutputFolder(path).shelf.latest(FINISHED, Finished)
    if finished is None:
        raise InputError(f"{path}: the results of job {job} cannot be read from here")
    if finished.summary["job"] != job:
        later = finished.summary["job"]
        raise InputError(f"{path}: job {later} has replaced the results of job {job}")
    return Result(finished.outcome.merged, finished.summary, path, findings_of(finished.outcome))


def _file_list(folder: OutputFolder) -> Path:
    """Beside the shelf, which a job that does not resume clears."""
    return folder.shelf.folder.with_name("files.json")


def _files_left_over(folder: OutputFolder, files: Stamps) -> list[Path]:
    """The last run's files that this one does not replace, unless someone has changed them."""
    try:
        earlier = dict(json.loads(_file_list(folder).read_text(encoding="utf-8")))
    except (OSError, ValueError, TypeError):
        return []
    there = _stamps(folder.path, {path.name for path in folder.path.iterdir()} & set(earlier))
    return [folder.path / name for name in there.keys() - files if there[name] == earlier[name]]


def _stamps(folder: Path, names: Iterable[str]) -> Stamps:
    found = {name: (folder / name).stat() for name in names if (folder / name).is_file()}
    return {name: [status.st_size, status.st_mtime_ns] for name, status in found.items()}
