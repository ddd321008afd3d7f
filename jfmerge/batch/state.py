"""The state of a batch in DIR, which overlapping passes change in turn."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from jfmerge.batch.disk import lock, read_versioned, replace_text
from jfmerge.batch.entry import Entry
from jfmerge.batch.tree import STATE_FOLDER
from jfmerge.errors import InputError, ResourceError
from jfmerge.formats.file_content import written_to

FORMAT_VERSION = 1
_LOCK_SECONDS = 120


@dataclass
class State:
    revision: int = 0
    """Counts the changes. Passes on several hosts could not tell their order by the clock."""
    entries: dict[str, Entry] = field(default_factory=dict)
    """By the path of the data set's folder."""


class StateFolder:
    def __init__(self, output: Path) -> None:
        self.path = output / STATE_FOLDER
        self.slot: int | None = None
        self._slot_lock: IO[str] | None = None
        self._file = self.path / "state.json"

    def read(self) -> State:
        try:
            if not (content := read_versioned(self._file, FORMAT_VERSION)):
                return State()
            entries = {key: Entry.from_dict(each) for key, each in content["data_sets"].items()}
            return State(int(content["revision"]), entries)
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(
                f"{self._file}: damaged; remove it, and the next pass takes up the results that "
                "are there"
            ) from error

    @contextmanager
    def locked(self) -> Iterator[State]:
        with written_to(self.path.parent):
            self.path.mkdir(parents=True, exist_ok=True)
        path, deadline = self.path / "state.lock", time.monotonic() + _LOCK_SECONDS
        while (held := lock(path)) is None:
            if time.monotonic() > deadline:
                raise ResourceError(
                    f"{path}: another pass does not let go of it; is one suspended?"
                )
            time.sleep(0.005)
        with held:
            yield self.read()

    def save(self, state: State) -> None:
        content = {"format_version": FORMAT_VERSION, "revision": state.revision}
        self.replace(self._file, json.dumps(content | {"data_sets": state.entries}, default=vars))

    # The rest is for the holder of the lock, so that a look at a slot disturbs nobody.

    def replace(self, path: Path, text: str) -> None:
        replace_text(path, text, self.path / "partial")

    def take_slot(self, slots: int) -> None:
        for slot in range(slots):
            if held := self._lock_slot(slot):
                self.slot, self._slot_lock = slot, held
                return

    def is_alive(self, slot: int) -> bool:
        if slot == self.slot or not (held := self._lock_slot(slot)):
            return True
        held.close()
        return False

    def close(self) -> None:
        if self._slot_lock:
            self._slot_lock.close()

    def _lock_slot(self, slot: int) -> IO[str] | None:
        return lock(self.path / f"pass-{slot}.lock")
