"""Brings the stored state up to date with what a pass finds on disk.

`Review` compares each entry with its data set and results, and closes results whose inputs have
been closed. The functions after it open results, and DIR, again when their inputs have been opened.
"""

import os
import time
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

from jfmerge.batch.finder import STATE_FOLDER, Finder, FoundDataSet
from jfmerge.batch.permissions import (
    Access,
    close_with,
    last_change,
    open_folder,
    open_tree,
    still_closed,
    trial_folder,
)
from jfmerge.batch.results import CheckedResults, check_results, mark_report, restore
from jfmerge.batch.state_file import (
    FAILED,
    GONE,
    OK,
    PENDING,
    RESULTS_LOST,
    RETRY,
    Entry,
    StoredState,
    is_machine_fault,
)
from jfmerge.errors import InputError, JfmergeError
from jfmerge.pipeline.confined_files import InputGuard
from jfmerge.pipeline.confinement import PathCheck
from jfmerge.pipeline.ingest import files_of_options
from jfmerge.pipeline.output.manifest import results_in
from jfmerge.pipeline.output.names import LOG, LOG_DIGEST, MANIFEST, RECORD, SUMMARY
from jfmerge.pipeline.output.record import JobRecord
from jfmerge.pipeline.settings import make_settings
from jfmerge.report.batch import CSV, FULL_PAGE, PAGE
from jfmerge.store.permissions import OPEN, Readers, common_readers, readers_of, readers_of_one


def link_note(link: Path) -> str:
    return f"{link} is not followed, since it leads outside FOLDER and the settings' allowed_paths"


class Review:
    """Updates the entries at the start of a pass."""

    def __init__(
        self, root: Path, output: Path, finder: Finder, note: Callable[[str], None]
    ) -> None:
        self._root, self._output, self._finder, self._note = root, output, finder, note
        self._began = time.time()
        self._results: dict[str, CheckedResults] = {}
        self._earlier_readers: dict[str, Readers] = {}

    def check_results(self, state: StoredState) -> None:
        """Checks the finished results. It may read files, so it runs before the state is locked."""
        for key, entry in state.entries.items():
            if entry.state == OK or entry.fault == RESULTS_LOST:
                self._results[key] = check_results(self._output / entry.name, entry.outcome)
            if not entry.has_readers:
                inputs = [Path(key, name) for name in entry.inputs]
                files = [Path(key), *inputs, *self._finder.linked_to(inputs)]
                self._earlier_readers[key] = readers_of(files, self._output)

    def close_earlier_results(self, state: StoredState) -> None:
        """Closes the results of the first release, which made them readable by everyone."""
        for key, readers in self._earlier_readers.items():
            if entry := state.entries.get(key):
                entry.readers &= readers
                self.close_folder(entry)

    def present(self, entry: Entry, found: FoundDataSet, retry_failed: bool) -> None:
        """Updates the entry of a data set that the walk has found."""
        entry.update_from(found)
        if entry.state == OK and (results := self._results_of(found.key, entry)):
            if results.is_complete:
                restore(entry, results, self._output / entry.name)
            else:
                entry.reset(PENDING)
                entry.outcome.files = []
        if retry_failed and entry.state in (FAILED, RETRY, PENDING):
            entry.reset(PENDING)
        # The first release marked these as failed.
        if entry.state == FAILED and is_machine_fault(entry.fault):
            entry.state, entry.failures = RETRY, 0
        self.close_folder(entry)

    def absent(self, key: str, entry: Entry, gave_way: bool) -> None:
        """Updates the entry of a data set that was not found. Its results and its name are kept.

        `gave_way` says that it is a merged file, and that better data in its folder are taken.
        """
        folder, is_ours = self._output / entry.name, Path(key).is_relative_to(self._root)
        is_idle = entry.seen < self._began and not entry.is_claimed
        if gave_way and is_idle:
            entry.reset(GONE)
            entry.error = "better data of the same crystal are taken instead"
        elif results := self._results_of(key, entry):
            if not set(entry.inputs).isdisjoint(self._finder.other_files.get(key, ())):
                entry.reset(GONE)
                entry.error = "its inputs were replaced by files that cannot be merged"
                mark_report(entry, folder, is_old=True)
            elif results.has_merge:
                restore(entry, results, folder)
            else:
                entry.reset(GONE)
                entry.fault, entry.outcome.files = RESULTS_LOST, []
                entry.error = "its results were deleted or changed, and its inputs are not there"
        elif entry.state not in (OK, GONE) and is_ours and is_idle:
            entry.reset(GONE)
        # It may be absent because a folder above it has been closed.
        check, permissions = PathCheck(self._finder.confinement), self._finder.permissions
        with suppress(InputError, OSError):
            check.resolve(key)
        now = permissions.of_files(check, ()), readers_of_one(folder / SUMMARY)
        entry.readers = permissions.common([entry.readers, *now])
        entry.listers = permissions.common([entry.listers, permissions.of_name(check)])
        self.close_folder(entry)

    def finish(self, state: StoredState) -> None:
        """Restricts the listing of DIR if needed, and reports new links that were not followed."""
        if restrict_listing(state, self._output, readers_of([self._root], self._output)):
            self._note(
                f"{self._output} can no longer be listed by others, since it has names from "
                "folders that they cannot list"
            )
        links = list(map(str, self._finder.links_out))
        for link in sorted(set(links) - set(state.links_out)):
            self._note(link_note(Path(link)))
        elsewhere = [x for x in state.links_out if not Path(x).is_relative_to(self._root)]
        state.links_out = sorted({*links, *elsewhere})

    def close_folder(self, entry: Entry) -> None:
        """Closes the folder of results to users who cannot read the inputs."""
        folder = self._output / entry.name
        entry.closed = still_closed(folder, entry.closed)
        if entry.readers == OPEN or entry.readers.covers(readers_of_one(folder)):
            return
        # A job closes the files that it writes.
        if os.path.lexists(folder) and not folder.is_symlink():
            entry.closed = close_with(folder, entry.closed, entry.readers.restrict)
            entry.closed_to &= entry.readers

    def _results_of(self, key: str, entry: Entry) -> CheckedResults | None:
        """Returns the checked results, or None if unchecked or since replaced by another pass."""
        results = self._results.get(key)
        is_same = results is not None and results.job == entry.outcome.job
        return results if is_same and (entry.state == OK or entry.fault == RESULTS_LOST) else None


def note_closed_files(entry: Entry, folder: Path, record: JobRecord, has_own_log: bool) -> None:
    """Records the files that a successful job wrote closed, so that they can be opened later.

    A log that includes earlier runs may describe other data, and so is never opened.
    """
    files = _untouched(entry, folder)
    with suppress(JfmergeError, OSError):
        names = [*_own_files(entry, folder), *((LOG, LOG_DIGEST) if has_own_log else ())]
        for name in names:
            # A file that the job has left in place may have been closed by hand.
            is_new = (folder / name).lstat().st_mtime >= (record.started or record.submitted)
            if is_new and (changed := last_change(folder / name)):
                files[name] = changed
    entry.closed_files = files


def may_open(entry: Entry, found: FoundDataSet) -> bool:
    """Returns whether finished results are closed to some users who can now read the inputs."""
    is_current = entry.state == OK and entry.stamp == found.stamp and not entry.is_claimed
    return is_current and not entry.closed_to.covers(found.readers)


def readers_now(found: FoundDataSet, finder: Finder, output: Path) -> Readers | None:
    """Returns who can read the data set, or None if its files change during the check.

    It checks as a job would, which opens more files than the walk does.
    """
    with suppress(JfmergeError, OSError):
        settings = make_settings(found.options)
        with closing(InputGuard(found.inputs, settings, finder.confinement)) as guard:
            readers = [guard.readers(output), readers_of(files_of_options(settings), output)]
            again = finder.find_again(found.location)
            guard.verify()
        if again and (again.stamp, again.readers) == (found.stamp, found.readers):
            return finder.permissions.common([found.readers, *readers])
    return None


def open_results(entry: Entry, folder: Path, readers: Readers) -> None:
    """Gives results the permissions that a job would give them now.

    Raises OSError or InputError if it cannot.
    """
    if not (own := _own_files(entry, folder)):
        return
    closed = entry.closed = still_closed(folder, entry.closed)
    files = _untouched(entry, folder)
    usual = closed.before if closed else Access.of(folder)
    with trial_folder(folder.parent / STATE_FOLDER, usual) as model:
        (model / "file").touch()
        (model / "folder").mkdir()
        for each in (models := (model / "file", model / "folder", model)):
            readers.restrict(each)
        of_file, of_folder, of_top = map(Access.of, models)
    for name, changed in files.items():
        open_tree(folder / name, changed, of_file, of_folder)
    entry.closed_files = {name: last_change(folder / name) or 0 for name in files}
    if closed:
        entry.closed = open_folder(folder, closed, of_top, {*own, *files})


def restrict_listing(state: StoredState, output: Path, of_root: Readers) -> bool:
    """Lets only those users list DIR who may see the names of all data folders.

    Returns whether it has taken that right from anyone.
    """
    # A folder that was kept under a number still shows its name.
    names = {x for path in output.iterdir() for x in (path.name, path.stem)}
    entries = [x for x in state.entries.values() if x.state != GONE or x.name in names]
    listers = common_readers((x.listers for x in entries), output)
    is_guarded = any(listers.covers(readers_of_one(folder)) for folder in output.parents)

    def hide_names(folder: Path) -> None:
        for bit in (0o004, 0o040):
            if not is_guarded and not listers.covers(readers_of_one(folder, listing=True)):
                folder.chmod(Access.of(folder).mode & ~bit)

    before = readers_of_one(output, listing=True)
    closed = state.closed = close_with(output, state.closed, hide_names)
    with suppress(PermissionError):
        if closed:
            with trial_folder(output / STATE_FOLDER, closed.before) as model:
                (of_root if state.has_made_output else OPEN).restrict(model)
                hide_names(model)
                access, entering = Access.of(model), readers_of_one(model)
            present = readers_of_one(output)
            is_safe = present.covers(entering) or not _relies_on_group(present, state)
            if access != closed.after and entering.covers(present) and is_safe:
                own = {PAGE, FULL_PAGE, CSV, *(x.name for x in state.entries.values())}
                unguarded = None if present.covers(entering) else own
                state.closed = open_folder(output, closed, access, unguarded)
    state.has_made_output &= state.closed is not None
    return not readers_of_one(output, listing=True).covers(before)


def _relies_on_group(entering: Readers, state: StoredState) -> bool:
    """Returns whether some results may rely on DIR's group to enforce one of their two groups."""
    each = (x for entry in state.entries.values() for x in (entry.readers, entry.closed_to))
    return bool(entering.groups) and any(x.groups and not entering.covers(x) for x in each)


def _own_files(entry: Entry, folder: Path) -> list[str]:
    if (results := results_in(folder)) is None or results.job != entry.outcome.job:
        return []
    lost = results.missing | results.changed
    return [*(name for name in results.files if name not in lost), MANIFEST, RECORD]


def _untouched(entry: Entry, folder: Path) -> dict[str, int]:
    """Returns the recorded closed files that nobody has changed since."""
    files = entry.closed_files.items()
    return {name: changed for name, changed in files if last_change(folder / name) == changed}
