"""The files that a finished job leaves, and knowing them again."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from jfmerge.errors import InputError
from jfmerge.formats.mtz_writer import write_merged_mtz, write_unmerged_mtz
from jfmerge.job.output_folder import STORE, OutputFolder
from jfmerge.job.result import Result
from jfmerge.job.summary import Summary
from jfmerge.reduction.checkpoints import Checkpoint
from jfmerge.reduction.outcome import Outcome
from jfmerge.store.reading import Store, is_store
from jfmerge.store.results import write_result

FINISHED = "finished"
_MERGED, _UNMERGED = "merged.mtz", "unmerged.mtz"

Stamps = dict[str, list[int]]


@dataclass(frozen=True, eq=False)
class Finished:
    outcome: Outcome
    summary: Summary
    files: Stamps


def earlier_finish(folder: OutputFolder, checkpoint: Checkpoint) -> Finished | None:
    """That of an equal job, if its files are still there as it left them."""
    finished = checkpoint.recall(Finished)
    return finished if finished and finished.files == _stamps(folder.path) else None


def stage_files(folder: OutputFolder, outcome: Outcome, store: Store) -> Stamps:
    merged = outcome.merged
    assert outcome.unmerged is not None
    write_merged_mtz(folder.staging / _MERGED, merged)
    unmerged = folder.staging / _UNMERGED
    write_unmerged_mtz(unmerged, outcome.unmerged, outcome.sweeps, merged.space_group, merged.cell)
    return _stamps(folder.staging)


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
    own, used = folder.path / STORE, store.path.resolve()
    if used == folder.next_store.resolve():
        folder.publish(finished.summary, folder.next_store, stale=[])
        return
    # An earlier run's store would pass for that of results which came from a store elsewhere.
    stale = [path for path in (own, folder.next_store) if is_store(path) and path.resolve() != used]
    folder.publish(finished.summary, None, stale)


def read_result(path: Path, job: str) -> Result:
    finished = OutputFolder(path).shelf.latest(FINISHED, Finished)
    if finished is None:
        raise InputError(f"{path}: the results of job {job} cannot be read from here")
    if finished.summary["job"] != job:
        later = finished.summary["job"]
        raise InputError(f"{path}: job {later} has replaced the results of job {job}")
    return Result(finished.outcome.merged, finished.summary, path, finished.outcome.frames)


def _stamps(folder: Path) -> Stamps:
    found = {
        path.name: path.stat() for path in (folder / _MERGED, folder / _UNMERGED) if path.exists()
    }
    return {name: [status.st_size, status.st_mtime_ns] for name, status in found.items()}
