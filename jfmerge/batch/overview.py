"""Keeps a batch's page (index.html) and CSV up to date, each readable only by those who may see it.

pages.json in the state folder has the hashes of the files that passes wrote, so that a user's own
file of the same name is never overwritten.
"""

import hashlib
import json
import os
import re
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from jfmerge.batch.file_cache import read_versioned
from jfmerge.batch.state_file import (
    GONE,
    OK,
    Entry,
    JobOutcome,
    StateFolder,
    StoredState,
    as_json,
    encoded,
    readers_from,
)
from jfmerge.formats.files import written_to
from jfmerge.records.path_names import distinct_ends
from jfmerge.report.batch import COLUMNS, CSV, FIRST_COLUMNS, FULL_PAGE, PAGE, batch_csv
from jfmerge.report.batch_page import batch_page
from jfmerge.report.campaign import find_hits
from jfmerge.report.listing import natural_key
from jfmerge.report.verdicts import LOOKS
from jfmerge.store.files import bytes_of, keep_numbered
from jfmerge.store.permissions import OPEN, Readers, common_readers, readers_of, readers_of_one

FORMAT_VERSION = 1
_TIME_OF_PAGE = re.compile(rb"^As of [-\d]+ [:\d]+ [-+\w]*\.", re.MULTILINE)
# With thousands of rows the page takes a second, and must not become the pass's main work.
_PAUSE_FACTOR = 10
_FITS = (*LOOKS["fit"], None)
_SECONDS_TO_WRITE = 5


def row_of(folder: str, entry: Entry) -> dict[str, Any]:
    """Returns an entry's row. It has figures only while they belong to the current files and
    options.
    """
    # A refusal keeps the earlier outcome, for the case that the problem goes.
    outcome = entry.outcome if entry.refused is None else JobOutcome(ended=entry.refused)
    values = (outcome.figures if entry.state == OK else {}) | {
        "name": entry.name,
        "label": entry.label or entry.name,
        "state": entry.state,
        "fault": entry.fault,
        "error": entry.error,
        "failures": entry.failures,
        "job": outcome.job,
        "ended": outcome.ended,
        "seconds": outcome.seconds,
        "files": outcome.files,
        "folder": folder,
        "inputs": entry.inputs,
        "passed_over": entry.passed_over,
    }
    return {column.key: values.get(column.key) for column in COLUMNS}


def rows_of(items: Sequence[tuple[str, Entry]]) -> list[dict[str, Any]]:
    """Returns the entries' rows, with the blobs judged among them all and the best hit first.

    The blobs of a model that fits poorly are its errors, so those crystals come after the others.
    """
    hits = find_hits([entry.outcome.figures if entry.state == OK else {} for _, entry in items])
    rows = [row_of(*item) | hit for item, hit in zip(items, hits, strict=True)]
    # Passes over several FOLDERs may share a DIR.
    counts = Counter(row["label"] for row in rows)
    alike = [row for row in rows if counts[row["label"]] > 1]
    ends = distinct_ends(row["folder"] for row in alike)
    for row in alike:
        row["label"] = max(ends[row["folder"]], row["label"], key=len)
    rows.sort(key=lambda row: natural_key(row["label"]))
    return sorted(rows, key=lambda row: (_FITS.index(row["fit"]), -(row["blob_score"] or 0)))


class Overview:
    """Writes the page and the CSV.

    Call its methods only while holding the state's lock, so that no older page replaces a newer
    one.
    """

    def __init__(
        self, output: Path, folder: StateFolder, readers: Readers, note: Callable[[str], None]
    ) -> None:
        """`readers` are the users who can read FOLDER."""
        self._output, self._folder, self._readers, self._note = output, folder, readers, note
        self._shown, self._rest_until = -1, 0.0
        self._list = folder.path / "pages.json"

    def is_due(self, revision: int) -> bool:
        """Returns whether the state has changed since the last write, and the pause after that is
        over.
        """
        return revision > self._shown and time.monotonic() >= self._rest_until

    def adopt(self, state: StoredState) -> None:
        """Recognises the files of the first release, which kept no hashes."""
        if self._list.exists():
            return
        items = _by_name(state)
        tables = batch_csv(rows_of(items)), batch_csv([row_of(*x) for x in items], FIRST_COLUMNS)
        with written_to(self._output / PAGE):
            page = _unedited_page(self._output / PAGE)
        own = {CSV: [_digest(encoded(x)) for x in tables], PAGE: [_digest(page)] if page else []}
        self._save_list(own, {})

    def write(self, state: StoredState) -> None:
        start, pages = time.monotonic(), self._pages(state)
        listed = self._read_list()
        own = self._clear_names(pages, listed.get("pages", {}))
        access = {x: self._manual_limit(x, listed.get("access", {})) for x in own}
        # Old and new hashes are saved first, so that a page is recognised even after a kill.
        for name, (text, readers) in pages.items():
            own.setdefault(name, []).append(_digest(encoded(text)))
            left, limit = access.get(name, (OPEN, OPEN))
            access[name] = left & readers & limit, limit
        self._save_list(own, access)
        for name, (text, readers) in pages.items():
            self._folder.replace(self._output / name, text, readers & access[name][1])
        written = {x: (readers_of_one(self._output / x), access[x][1]) for x in pages}
        if written != access:
            self._save_list(own, written)
        now = time.monotonic()
        self._shown, self._rest_until = state.revision, now + _PAUSE_FACTOR * (now - start)

    def _pages(self, state: StoredState) -> dict[str, tuple[str, Readers]]:
        """Returns the text and the readers of each file. Only index.html may leave out rows."""
        title, items = self._output.name, _by_name(state)
        # The row of a data set that has gone must not close the page to anyone.
        live = [self._of_row(x) for _, x in items if x.state != GONE]
        of_live = common_readers([self._readers, *live], self._output)
        items = [(key, x) for key, x in items if x.state != GONE or self._of_row(x).covers(of_live)]
        rows = rows_of(items)
        of_rows = [self._of_row(entry) for _, entry in items]
        of_all = common_readers([self._readers, *of_rows], self._output)
        # The folders above the page may keep out some who could read FOLDER.
        everyone = self._readers & readers_of([self._output])
        shown = [n for n, readers in enumerate(of_rows) if readers.covers(everyone)]
        pages = {CSV: (batch_csv(rows), of_all)}
        if len(shown) in (0, len(rows)):
            return pages | {PAGE: (batch_page(title, rows), of_all)}
        part = batch_page(title, rows_of([items[n] for n in shown]), FULL_PAGE)
        of_part = common_readers([self._readers, *(of_rows[n] for n in shown)], self._output)
        return pages | {PAGE: (part, of_part), FULL_PAGE: (batch_page(title, rows), of_all)}

    def _of_row(self, entry: Entry) -> Readers:
        return common_readers([entry.readers, entry.listers], self._output)

    def _read_list(self) -> dict[str, dict[str, Any]]:
        # With a damaged list the pages are kept, so nothing is lost.
        with suppress(ValueError, KeyError, TypeError):
            content = read_versioned(self._list, FORMAT_VERSION)
            return {"pages": dict(content["pages"]), "access": dict(content.get("access", {}))}
        return {}

    def _manual_limit(self, name: str, access: dict[str, Any]) -> tuple[Readers, Readers]:
        """Returns who can read a page now, and to whom a user has restricted it by hand."""
        present = readers_of_one(self._output / name)
        if name not in access:
            return present, OPEN
        left, limit = map(readers_from, access[name])
        if not present.covers(left):
            return present, present
        return present, limit if limit.covers(present) else OPEN

    def _clear_names(self, wanted: Collection[str], listed: dict[str, Any]) -> dict[str, list[str]]:
        """Renames users' files that are in the way. Returns the hashes of the batch's own files."""
        own = {}
        for name in (CSV, PAGE, FULL_PAGE):
            path, digest = self._output / name, None
            with written_to(path):
                with suppress(PermissionError):
                    digest = None if (content := bytes_of(path)) is None else _digest(content)
                if digest and digest in listed.get(name, ()) and not path.is_symlink():
                    if name in wanted:
                        own[name] = [digest]
                    else:
                        path.unlink()
                elif name in wanted and os.path.lexists(path):
                    kept = keep_numbered(path, 1)
                    self._note(f"{path} was not as a pass had left it, and is kept as {kept.name}")
        return own

    def _save_list(
        self, pages: dict[str, list[str]], access: dict[str, tuple[Readers, Readers]]
    ) -> None:
        content = {"format_version": FORMAT_VERSION, "pages": pages, "access": access}
        self._folder.replace(self._list, json.dumps(content, default=as_json))


def _by_name(state: StoredState) -> list[tuple[str, Entry]]:
    return sorted(state.entries.items(), key=lambda item: item[1].name)


def _unedited_page(path: Path) -> bytes | None:
    """Returns the page if its file was last written at the time that the page itself gives."""
    if not (page := bytes_of(path)) or not (stated := _TIME_OF_PAGE.search(page)):
        return None
    written = path.stat().st_mtime
    # A file's time comes from a coarser clock, and may lag by a moment.
    moments = (time.localtime(written - ago) for ago in range(-1, _SECONDS_TO_WRITE))
    lines = (time.strftime("As of %Y-%m-%d %H:%M:%S %Z.", moment) for moment in moments)
    return page if stated[0].decode() in lines else None


def _digest(content: bytes) -> str:
    return hashlib.sha256(_TIME_OF_PAGE.sub(b"", content, 1)).hexdigest()
