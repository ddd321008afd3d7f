"""Publishing: moving a job's staged files into its output folder.

The order is such that a kill or a power failure cannot spoil the folder. Everything is synced
first. Then the manifest lists the new files beside the old, the old summary goes, the files move,
and the new summary comes last, with the folder synced between these steps. Publishing the same job
again after a kill at any point ends in the same state.

The process that publishes need not hold the folder's lock. It reaches the output folder only by a
path that leads through its own staging folder (`staging/..`). So whoever renames that staging
folder stops a stalled process from making any further change.
"""

import json
import os
import shutil
import uuid
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Protocol

from jfmerge.errors import FolderInUseError, InputError, ResourceError
from jfmerge.pipeline.output.manifest import (
    CHANGED,
    FAILURE,
    FOREIGN,
    NOT_OWN,
    OTHER_DATA,
    Kept,
    Written,
    content_of,
    manifest_bytes,
    plan_files,
    read_manifest,
    writer_of,
)
from jfmerge.pipeline.output.names import (
    CACHE,
    EARLIER_RECORD,
    LOG,
    LOG_DIGEST,
    MANIFEST,
    NEXT_STORE,
    PREVIOUS_SUMMARY,
    RECORD,
    REPORT,
    STORE,
    SUMMARY,
    WORKING_CHECKPOINTS,
)
from jfmerge.pipeline.output.old_report import rewrite_report
from jfmerge.pipeline.output.record_file import own_record
from jfmerge.pipeline.summary import Summary
from jfmerge.records.rows import Notice
from jfmerge.store.checkpoints import CHECKPOINTS, CheckpointStore
from jfmerge.store.files import (
    Stamp,
    close_tree,
    digest_of,
    free_number,
    keep_numbered,
    link_or_copy,
    move_to_free_name,
    numbered,
    path_through,
    remove_at_once,
    remove_path,
    stamp_of,
    sync,
    sync_all,
    write_durably,
)
from jfmerge.store.observations import Store
from jfmerge.store.permissions import (
    Readers,
    common_readers,
    is_exact,
    restrictions_of,
)
from jfmerge.store.results import link_observations, result_groups, source_of

KEPT = "files_kept"
SHUT_OUT = "readers_shut_out"
_MOST_PATHS_NAMED = 3


class Log(Protocol):
    def line(self, text: str, /) -> None: ...


class Destination(Protocol):
    """What publishing needs to know of an output folder."""

    @property
    def path(self) -> Path: ...

    @property
    def staging(self) -> Path:
        """A private folder below `path`, which holds the files to publish."""

    @property
    def inputs(self) -> Sequence[Path]:
        """Every file that the job has read."""

    @property
    def readers(self) -> Readers:
        """Who may read the results."""

    @property
    def log(self) -> Log: ...

    def check_held(self) -> None:
        """Raises if the job has lost the folder."""


def publish(
    folder: Destination,
    summary: Summary,
    new: Written,
    before_moving: Callable[[], object] = lambda: None,
    synced: Callable[[], Collection[str]] = tuple,
) -> Summary:
    """Moves everything staged into place, and returns the summary as it was written.

    `new.files` has the digests that are known already: of staged files, which are then not read
    again, and of files that an equal job has left in place. A staged store holds results only, and
    is joined with the folder's observations here. `before_moving` is called when all is ready, so
    that the caller can hold back Ctrl-C from then on. `synced` waits for the syncs that have begun,
    and returns the names of the staged files and of the store's groups that need no other.

    Raises OSError, or FolderInUseError if the staging folder was taken away.
    """
    try:
        return _publish(folder, summary, new, before_moving, synced)
    except (OSError, InputError, ResourceError) as error:
        if os.path.lexists(folder.staging):
            raise
        raise FolderInUseError(
            f"{folder.path} was removed, or taken over by another job"
        ) from error


def publish_failure(folder: Destination, summary: Summary) -> None:
    """Writes the summary of a job that failed. The caller holds the folder's lock.

    Earlier results stay, with their summary under another name. A user's summary.json stays too.
    Their report is marked as old.
    """
    folder.check_held()
    remove_at_once(folder.staging)
    folder.staging.mkdir(0o700)
    manifest = read_manifest(folder.path)
    _publish_failed_summary(folder, summary, manifest)
    # It comes second, since a disk may have room for the summary alone.
    _mark_report_as_old(folder, summary, manifest)


def _mark_report_as_old(folder: Destination, summary: Summary, manifest: list[Written]) -> None:
    """Adds a notice to an earlier job's report.html, unless someone else wrote or changed it."""
    path = _through_staging(folder) / REPORT
    if (writer := writer_of(path, manifest)) and writer.job != summary["job"]:
        rewrite_report(path, summary["status"], folder.staging / REPORT)


def _publish_failed_summary(folder: Destination, summary: Summary, manifest: list[Written]) -> None:
    root = _through_staging(folder)
    path, previous = root / SUMMARY, root / PREVIOUS_SUMMARY
    if (writer := writer_of(path, manifest)) is None and os.path.lexists(path):
        return
    follows_results, kept = writer is not None and writer.kind != FAILURE, Kept()
    if follows_results and os.path.lexists(previous) and not writer_of(previous, manifest):
        kept[previous.name] = numbered(previous, free_number(root)).name, NOT_OWN
    ready = _stage_summary(folder, _with_kept(summary, kept))
    failure = Written(job=summary["job"], kind=FAILURE, files={SUMMARY: digest_of(ready)})
    earlier = [each for each in manifest if each.kind != FAILURE or each is writer]
    _write_manifest(folder, [*earlier, failure])
    if kept:
        keep_numbered(previous)
        folder.log.line(_kept_text(kept))
    if follows_results:
        path.replace(previous)
    ready.replace(path)
    sync(root)


def recover_store(folder: Path, manifest: list[Written]) -> None:
    """Finishes moving in the store of a job that was killed after it had moved the old one away.

    The cache may then hold the only copy of the observations.
    """
    results = [each for each in manifest if each.kind != FAILURE]
    digest = content_of(folder / NEXT_STORE)
    if results and digest and digest == results[-1].files.get(STORE):
        with suppress(FileExistsError):
            move_to_free_name(folder / NEXT_STORE, folder / STORE)


def move_in(item: Path, target: Path, replaces: Stamp | None) -> bool:
    """Renames `item`. Returns False if anything but the file with that stamp has the name."""
    try:
        if replaces is not None and stamp_of(target) == replaces:
            item.replace(target)
        else:
            move_to_free_name(item, target)
    except FileExistsError:
        return False
    return True


def _publish(
    folder: Destination,
    summary: Summary,
    new: Written,
    before_moving: Callable[[], object],
    synced: Callable[[], Collection[str]],
) -> Summary:
    root = _through_staging(folder)
    staged = {path.name: path for path in sorted(folder.staging.iterdir())}
    inputs = {Path(os.path.realpath(path)) for path in folder.inputs}
    for name in (*staged, SUMMARY):
        if name != STORE and Path(os.path.realpath(target := folder.path / name)) in inputs:
            raise InputError(
                f"{target}: an input, which the results would replace; name another folder"
            )
    folder.check_held()
    linked: set[str] = set()
    if STORE in staged:
        staged[STORE], linked = _join_with_observations(folder, staged[STORE])
    admits_all = True
    # A folder with the sticky bit lets nobody replace another user's files.
    with suppress(PermissionError):
        admits_all = _restrict(folder, [root / name for name in new.files.keys() - staged.keys()])
    admits_all &= _restrict(folder, staged.values())
    if notice := _shut_out_notice(folder, admits_all):
        folder.log.line(notice.message)
        summary = _with_notice(summary, notice)
    checkpoints = CheckpointStore(root / WORKING_CHECKPOINTS, root / STORE)
    if STORE in staged:
        checkpoints.link_into(staged[STORE])
        _restrict(folder, [staged[STORE] / CHECKPOINTS])
    digests = {name: new.files.get(name) or content_of(path) for name, path in staged.items()}
    new = replace(new, files=new.files | digests, stamps={})
    # Checkpoints can be made again, so nothing waits for them.
    done = {CHECKPOINTS, *synced()} - linked
    in_store = {staged[STORE] / name for name in done} if STORE in staged else set()
    sync_all([path for name, path in staged.items() if name not in done], in_store)
    summary = _Publication(folder, summary, new, staged, inputs).carry_out(before_moving)
    if STORE in staged:
        checkpoints.empty_working_folder()
    return summary


def _through_staging(folder: Destination) -> Path:
    """Returns a path to the output folder that works only while the staging folder keeps
    its name.
    """
    return path_through(folder.staging, folder.path)


def _join_with_observations(folder: Destination, results: Path) -> tuple[Path, set[str]]:
    """Returns the store to publish: the staged results, with the observations if they are here.

    It also returns the names of what it had to link from the published store.
    """
    root, source = _through_staging(folder), source_of(results)
    assert source is not None
    recover_store(root, read_manifest(folder.path))
    target, published = root / NEXT_STORE, root / STORE
    is_ingested, is_published = (
        os.path.realpath(source.path) == os.path.realpath(each) for each in (target, published)
    )
    linked: set[str] = set()
    if is_ingested and _store_with(source.digest, target, verify=False):
        # A killed attempt to publish may have added these.
        _discard(folder, [*result_groups(target), target / CHECKPOINTS])
    else:
        _discard(folder, [target])
        is_link = published.is_symlink()
        own = _store_with(source.digest, published, verify=not is_published)
        if own is None and (is_ingested or is_published):
            raise ResourceError(f"the store {source.path} was changed while the job ran")
        if own is None or (is_link and not (is_ingested or is_published)):
            return results, linked
        # The files behind a link are someone else's, and their permissions must not change.
        scratch = folder.staging / f"{uuid.uuid4().hex}.zarr"
        link_observations(own, scratch, shutil.copyfile if is_link else link_or_copy)
        (root / CACHE).mkdir(exist_ok=True)
        linked = {each.name for each in scratch.rename(target).iterdir()}
    for group in result_groups(results):
        group.rename(target / group.name)
    return target, linked


def _store_with(digest: str, path: Path, verify: bool) -> Store | None:
    with suppress(InputError):
        if (store := Store.open(path)).digest == digest:
            if verify:
                store.verify()
            return store
    return None


def _discard(folder: Destination, paths: Iterable[Path]) -> None:
    for path in paths:
        with suppress(FileNotFoundError):
            path.rename(folder.staging / f"{uuid.uuid4().hex}.discarded")


class _Publication:
    """The moves of one publication, and the files that it keeps under numbered names."""

    def __init__(
        self,
        folder: Destination,
        summary: Summary,
        new: Written,
        staged: Mapping[str, Path],
        inputs: set[Path],
    ) -> None:
        self._folder, self._summary, self._new, self._staged = folder, summary, new, staged
        self._root = _through_staging(folder)
        self._manifest = read_manifest(folder.path)
        self._number = free_number(self._root)
        self._kept = Kept()
        self._numbers: dict[str, int] = {}
        """The number for each file that is still to be kept."""
        self._keeps_earlier_record = False
        order = self._resume_killed_attempt()
        self._plan = plan_files(folder.path, self._manifest, new, staged, inputs)
        self._plan_numbers()
        self._kept = {name: self._kept[name] for name in order if name in self._kept} | self._kept

    def carry_out(self, before_moving: Callable[[], object]) -> Summary:
        folder, root = self._folder, self._root
        # All that needs room on the disk comes before the first move.
        summary = self._stage(planned := dict(self._kept))
        before_moving()
        folder.check_held()
        if planned:
            # At once, since a job that is killed half way has no other place to say it.
            folder.log.line(_kept_text(planned))
        if {SUMMARY, PREVIOUS_SUMMARY} & {*self._numbers, *self._plan.replaced}:
            self._clear((SUMMARY, PREVIOUS_SUMMARY))
            sync(root)
        self._clear({*self._numbers, *self._plan.replaced} - {SUMMARY, PREVIOUS_SUMMARY})
        if self._keeps_earlier_record:
            with suppress(OSError):
                move_to_free_name(root / EARLIER_RECORD, root / self._kept[RECORD][0])
        for name, item in self._staged.items():
            self._move_in(item, name)
        sync(root)
        while True:
            if self._kept != planned:
                late = {name: to for name, to in self._kept.items() if planned.get(name) != to}
                folder.log.line(_kept_text(late))
                summary = self._stage(planned := dict(self._kept))
            if move_in(folder.staging / SUMMARY, root / SUMMARY, None):
                break
            self._keep(SUMMARY, FOREIGN)
        self._new.stamps[SUMMARY] = stamp_of(root / SUMMARY)
        sync(root)
        # The results are in place, and the manifest that is there already lists them.
        with suppress(OSError):
            _write_manifest(folder, [*self._plan.left, self._new])
        remove_path(root / EARLIER_RECORD)
        return summary

    def _resume_killed_attempt(self) -> list[str]:
        """Takes over the files that this job has kept before. Returns the names it had planned."""
        job, root = self._new.job, self._root
        same = [each for each in self._manifest if each.job == job and each.kept_number]
        if not same:
            return []
        self._number = same[-1].kept_number or self._number
        for name, (new_name, why) in same[-1].kept.items():
            if moved := stamp_of(root / new_name):
                self._kept[name] = new_name, why
                # A move makes a link, and then removes the old name.
                if moved == stamp_of(root / name):
                    (root / name).unlink()
            elif (name, why) == (RECORD, OTHER_DATA) and (root / EARLIER_RECORD).exists():
                self._kept[name], self._keeps_earlier_record = (new_name, why), True
        return list(same[-1].kept)

    def _plan_numbers(self) -> None:
        root, kept = self._root, self._plan.kept
        if RECORD in kept:
            self._keeps_earlier_record = False
        for name, (why, owner) in kept.items():
            number = self._number
            if owner is not None:
                number = owner.number = owner.number or number
            self._numbers[name] = number
            self._kept[name] = numbered(root / name, number).name, why
        # The record of a result of other data goes with its summary.
        job = (own_record(root / EARLIER_RECORD) or {}).get("id")
        for why, owner in (kept[name] for name in (SUMMARY, PREVIOUS_SUMMARY) if name in kept):
            if owner and owner.job == job and why == OTHER_DATA and RECORD not in kept:
                self._keeps_earlier_record = True
                self._kept[RECORD] = numbered(root / RECORD, owner.number or self._number).name, why

    def _stage(self, kept: Kept) -> Summary:
        """Stages the summary, and lists the new files in the manifest beside the old."""
        summary, new = _with_kept(self._summary, kept), self._new
        new.files[SUMMARY] = digest_of(_stage_summary(self._folder, summary))
        new.kept, new.kept_number = kept, self._number if kept else None
        _write_manifest(self._folder, [*self._manifest, new])
        return summary

    def _clear(self, names: Iterable[str]) -> None:
        for name in sorted(names):
            path = self._root / name
            if name in self._numbers:
                self._keep(name, self._kept[name][1])
            elif name in self._plan.replaced and (stamp := stamp_of(path)) is not None:
                if stamp != self._plan.replaced[name]:
                    self._keep(name, CHANGED)
                elif name not in self._staged or name == STORE:
                    path.rename(self._folder.staging / f"{name}.replaced")

    def _keep(self, name: str, why: str) -> None:
        path = self._root / name
        try:
            self._kept[name] = keep_numbered(path, self._numbers.get(name, self._number)).name, why
        except FileNotFoundError:
            self._kept.pop(name, None)
        if name == LOG:
            path.with_name(LOG_DIGEST).unlink(missing_ok=True)

    def _move_in(self, item: Path, name: str) -> None:
        target, before = self._root / name, stamp_of(item)
        replaces = name in self._plan.replaced
        while not move_in(item, target, self._plan.replaced.get(name)):
            self._keep(name, CHANGED if replaces else FOREIGN)
        # A move changes only the last of a stamp's four numbers.
        if before and (after := stamp_of(target)) and after[:3] == before[:3]:
            self._new.stamps[name] = after


def _restrict(folder: Destination, paths: Iterable[Path]) -> bool:
    """Restricts files and folders to the readers. Returns False if some readers lost access too."""
    if folder.readers.groups is None:
        return True
    return all([close_tree(path, folder.readers, folder.staging) for path in paths])  # noqa: C419


def _shut_out_notice(folder: Destination, admits_all: bool) -> Notice | None:
    """Returns the warning that some who can read the inputs cannot read the results, if that
    is so.
    """
    restrictions = restrictions_of(folder.inputs, folder.path)
    each = restrictions.values()
    # A batch settles the readers before there is a folder that could take one of two groups.
    counts_folder = folder.readers.covers(common_readers(each, folder.path))
    if not is_exact(each, folder.path if counts_folder else folder.path.parent):
        by_groups = {one.groups: path for path, one in reversed(restrictions.items())}
        paths = sorted(by_groups.values())
        reason = "are open to different groups, and the members of both cannot all be found"
    elif not admits_all:
        paths = sorted({one: path for path, one in reversed(restrictions.items())}.values())
        reason = "let in users or groups for whom the results' file system takes no ACL"
    else:
        return None
    named = " and ".join(map(str, paths[:_MOST_PATHS_NAMED])) or "the inputs"
    return Notice(
        SHUT_OUT,
        f"some who can read the inputs cannot read all the results: the permissions of {named} "
        f"{reason}; give the data one group that has all their readers",
    )


def _kept_text(kept: Kept) -> str:
    by_reason: dict[str, list[str]] = {}
    for name, (new_name, why) in kept.items():
        by_reason.setdefault(why, []).append(f"{name} as {new_name}")
    return "kept " + "; ".join(f"{', '.join(each)} ({why})" for why, each in by_reason.items())


def _with_kept(summary: Summary, kept: Kept) -> Summary:
    if summary["status"] == "ok" or kept:
        summary = summary | {"kept": {name: new_name for name, (new_name, _) in kept.items()}}
    return _with_notice(summary, Notice(KEPT, _kept_text(kept))) if kept else summary


def _with_notice(summary: Summary, notice: Notice) -> Summary:
    """Adds a warning that says nothing against the data, and so leaves the verdict as it is."""
    summary = summary | {"warnings": [*summary["warnings"], asdict(notice)]}
    if verdict := summary.get("verdict"):
        summary["verdict"] = verdict | {"informs": [*verdict["informs"], notice.code]}
    return summary


def _stage_summary(folder: Destination, summary: Summary) -> Path:
    path = folder.staging / SUMMARY
    # It may be a link to a file that others need.
    path.unlink(missing_ok=True)
    path.write_text(json.dumps(summary, indent=2, allow_nan=False) + "\n", encoding="utf-8")
    _restrict(folder, [path])
    sync(path)
    return path


def _write_manifest(folder: Destination, manifest: list[Written]) -> None:
    path, scratch = _through_staging(folder) / MANIFEST, folder.staging / MANIFEST
    write_durably(path, manifest_bytes(manifest), folder.readers, scratch)
