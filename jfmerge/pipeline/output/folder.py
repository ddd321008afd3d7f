"""A job's output folder: its lock, its staging folder, and who may read what is written there.

`open_output` takes the lock and cleans up after a job that was killed. Files are written in the
staging folder, and `publishing` moves them into place once all of them are ready.
"""

import os
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from jfmerge.errors import FolderInUseError
from jfmerge.formats.files import written_to
from jfmerge.pipeline.output.log import JobLog
from jfmerge.pipeline.output.manifest import Written, manifest_bytes, read_manifest
from jfmerge.pipeline.output.names import (
    CACHE,
    EARLIER_RECORD,
    LOCK,
    LOG,
    MANIFEST,
    MASK_FILES,
    NEXT_STORE,
    STAGING,
    STORE,
    WORKING_CHECKPOINTS,
)
from jfmerge.pipeline.output.publishing import recover_store
from jfmerge.store.bulk_io import in_background
from jfmerge.store.checkpoints import CheckpointStore
from jfmerge.store.files import (
    bytes_of,
    close_tree,
    make_guarded_folder,
    path_through,
    remove_at_once,
    remove_path,
    sync_all,
    write_durably,
)
from jfmerge.store.locks import Lock, holder_of, is_locked, take_lock
from jfmerge.store.permissions import Readers, common_readers, readers_of

# A job that has recorded its end holds the lock for a moment longer.
_LEAST_PATIENCE = 1.0


class OutputFolder:
    """A job's output folder, as the holder of its lock sees it, or one of the job's tasks."""

    def __init__(
        self,
        path: Path,
        inputs: Sequence[Path] = (),
        readers: Readers | None = None,
        staging: Path | None = None,
    ) -> None:
        """A task is given its `readers` and its `staging` folder by the holder."""
        self.path, self.inputs = path, list(inputs)
        self.readers = readers or readers_of(inputs, path)
        """Who may read what this job writes."""
        self.staging = staging or path / f"{STAGING}-{uuid.uuid4().hex[:10]}"
        """Where files are written before they are published. It is open to the owner alone."""
        # A task saves by a path through its staging folder, which fails once it has been given up.
        root = staging / os.path.relpath(path, staging) if staging else path
        self.checkpoints = CheckpointStore(root / WORKING_CHECKPOINTS, path / STORE)
        self.next_store = path / NEXT_STORE
        """The job's observations until it publishes. A later job reuses them if it fails."""
        self.earlier_record = path / EARLIER_RECORD
        """The record of the published results, once a later job's has taken its place."""
        self.log = JobLog((path_through(staging, path) if staging else path) / LOG, self.readers)
        """A task's lines are dropped once its staging folder has been taken away."""
        self.syncing: list[Future[None]] = []
        """Syncs that run beside the job, so that publishing need not wait."""
        self.lock: Lock | None = None
        self.closing = ExitStack()
        """Once files move, Ctrl-C waits until the job has recorded its end and left the folder."""

    def share_with(self, held: "OutputFolder") -> None:
        """Shares the lock and the log of `held`, for a task in the process that holds the lock."""
        self.lock, self.log = held.lock, held.log
        self.syncing, self.closing = held.syncing, held.closing

    def narrow_to(self, readers: Readers) -> None:
        """Restricts the log, the cache and all later files to `readers`."""
        if (readers := common_readers([self.readers, readers], self.path)) != self.readers:
            self.readers = readers
            self.log.restrict(readers)
            with written_to(self.path):
                self.restrict(self.path / CACHE)

    def restrict(self, *paths: Path) -> None:
        """Takes access to these files and folders from everyone who may not read the results."""
        if self.readers.groups is not None:
            for path in paths:
                close_tree(path, self.readers, self.staging)

    def begin_sync(self, paths: Sequence[Path], note: Path | None = None) -> Future[None]:
        """Restricts files and folders, and begins to sync them. See `finish_syncing`.

        When that has succeeded, the file `note` tells other processes so: see `is_noted_synced`.
        """
        self.restrict(*paths)
        readers = self.readers

        def sync() -> None:
            sync_all(paths)
            if note is not None:
                with suppress(OSError):
                    note.write_text(repr(readers))

        self.syncing.append(begun := in_background(sync))
        return begun

    def is_noted_synced(self, note: Path) -> bool:
        """Returns whether the files of a note are on the disk, with the permissions now due."""
        return bytes_of(note) == repr(self.readers).encode()

    def finish_syncing(self) -> None:
        """Waits for the syncs that this process has begun.

        Raises OSError, which must not be missed: the system reports a lost write only once.
        """
        while self.syncing:
            self.syncing.pop().result()

    def discard_next_store(self) -> None:
        """Removes the observations of an earlier job that did not publish. Raises OSError.

        It does nothing once the staging folder has been taken away.
        """
        with suppress(FileNotFoundError):
            remove_path(self.next_store.rename(self.staging / f"{uuid.uuid4().hex}.discarded"))

    @property
    def is_lost(self) -> bool:
        """Whether this job, or this task, has been given up, or the folder has been removed."""
        return self.lock.is_lost if self.lock is not None else not self.staging.exists()

    def check_held(self) -> None:
        if self.is_lost:
            raise FolderInUseError(f"{self.path} was removed, or taken over by another job")

    def holds_merge(self) -> bool:
        """Returns whether the folder has a file that the manifest lists for a merge."""
        with written_to(self.path):
            merges = [each for each in read_manifest(self.path) if each.kind == "merge"]
        names = {name for each in merges for name in each.files} - {*MASK_FILES, STORE}
        return any(os.path.lexists(self.path / name) for name in names)


@contextmanager
def open_output(
    path: Path, patience: float = 0, inputs: Sequence[Path] = ()
) -> Iterator[OutputFolder]:
    """Yields the folder, locked against other jobs. Raises FolderInUseError after `patience`
    seconds.

    It removes every earlier staging folder, which stops the tasks of a job that was given up for
    dead.
    """
    with written_to(path):
        make_guarded_folder(path, inputs)
    folder = OutputFolder(path, inputs)
    with folder.closing, ExitStack() as stack:
        with written_to(path):
            folder.lock = stack.enter_context(hold(path / LOCK, path, patience))
            for abandoned in list(path.glob(f"{STAGING}*")):
                remove_at_once(abandoned)
            stack.callback(remove_at_once, folder.staging)
            folder.staging.mkdir(0o700)
            stack.callback(folder.checkpoints.finish_saving)
            folder.checkpoints.prepare()
            # Version 0.1.0 kept its checkpoints there, as .npz files.
            remove_path(path / CACHE / "stages")
            folder.restrict(path / CACHE)
            _recover(folder, read_manifest(path))
        yield folder


def hold(lock: Path, target: Path, patience: float = 0) -> Lock:
    """Returns the lock. Raises FolderInUseError, which names `target`, or OSError."""
    if (held := take_lock(lock, max(patience, _LEAST_PATIENCE))) is None:
        holder = holder_of(lock)
        where = f" (process {holder.process} on {holder.host})" if holder else ""
        raise FolderInUseError(f"another job is writing to {target}{where}")
    return held


def is_held(path: Path) -> bool:
    """Returns whether a job holds the folder's lock."""
    return is_locked(path / LOCK)


def _recover(folder: OutputFolder, manifest: list[Written]) -> None:
    """Repairs what a killed job has left, and gives a folder of version 0.1.0 a manifest."""
    recover_store(folder.path, manifest)
    # Results without a manifest are known by their record, which this job is about to replace.
    if manifest and not (folder.path / MANIFEST).exists():
        folder.log.adopt()
        scratch = folder.staging / MANIFEST
        write_durably(folder.path / MANIFEST, manifest_bytes(manifest), folder.readers, scratch)
