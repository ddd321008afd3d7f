"""The notice at the top of a report.html that a failed, cancelled or refused job has left behind.

A page that is opened as a file cannot read summary.json, so the notice is written into the page.
The manifest's digest leaves the notice out, and so vouches for the page with and without it. The
notice does not quote the error, which those who can read the report may not be allowed to see.
"""

import hashlib
import re
import shutil
import time
from pathlib import Path

from jfmerge.store.files import bytes_of, stamp_of, sync, write_durably
from jfmerge.store.permissions import readers_of_one

REFUSED = "refused"
"""Stands for the status of a job where a batch has begun none."""

_BODY = re.compile(rb"<body[^>]*>")
_TITLE, _OLD_TITLE = b"<title>", b"<title>Old: "
_BEFORE = (
    '<div id="old" role="alert" style="font: 15px/1.45 system-ui, sans-serif; padding: 8px 12px; '
    'margin-bottom: 14px; border: 3px solid #dc4c4c"><b>This report is old.</b> '
)
_OF_JOB = (
    ". This page and the files of results are those of the earlier job, but job.json and "
    "summary.json describe the later one. "
    '<a href="jfmerge.log">jfmerge.log</a> says what happened.</div>'
)
# By status: the words before the date, and those after it.
_WORDS = {
    "failed": ("A later job in this folder failed on ", _OF_JOB),
    "cancelled": ("A later job in this folder was cancelled on ", _OF_JOB),
    REFUSED: (
        "A later pass of the batch refused this data set on ",
        ". All files in this folder are those of the earlier job. The batch's page says why.</div>",
    ),
}
_NOTICE = re.compile(
    "|".join(
        rf"(?P<{status}>{re.escape(_BEFORE + before)}[-\d]+ [:\d]+ [-+\w]*{re.escape(after)})"
        for status, (before, after) in _WORDS.items()
    ).encode()
)


def date_text(seconds: float) -> str:
    """Returns a time, in seconds since 1970, as the report gives it."""
    return time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(seconds))


def with_notice(page: bytes, status: str) -> bytes:
    """Returns the page with the notice of a job that has just ended with this `status`."""
    page = without_notice(page)
    if (body := _BODY.search(page)) is None:
        return page
    before, after = _WORDS.get(status, _WORDS["failed"])
    notice = f"{_BEFORE}{before}{date_text(time.time())}{after}".encode()
    return page[: body.end()].replace(_TITLE, _OLD_TITLE, 1) + notice + page[body.end() :]


def without_notice(page: bytes) -> bytes:
    """Returns the page as its own job wrote it. A notice that someone has edited stays."""
    if (body := _BODY.search(page)) and (notice := _NOTICE.match(page, body.end())):
        return page[: body.end()].replace(_OLD_TITLE, _TITLE, 1) + page[notice.end() :]
    return page


def is_refused(page: bytes) -> bool:
    """Returns whether the page has the notice that a batch has refused its data set."""
    notice = (body := _BODY.search(page)) and _NOTICE.match(page, body.end())
    return bool(notice and notice[REFUSED])


def rewrite_report(path: Path, status: str | None, ready: Path) -> None:
    """Gives a report the notice for `status`, or none. The new page is first written as `ready`."""
    stamp, page = stamp_of(path), bytes_of(path)
    if page is None:
        return
    # The page keeps its own readers, who may be others than those of the job that failed.
    readers = readers_of_one(path)
    write_durably(ready, with_notice(page, status) if status else without_notice(page), readers)
    if readers.groups is None:
        shutil.copymode(path, ready)
    if stamp_of(path) == stamp:
        ready.replace(path)
        sync(path.parent)
    ready.unlink(missing_ok=True)


def report_digest(path: Path) -> str | None:
    """Returns the SHA-256 of a report without its notice, or None if it is no readable file."""
    page = bytes_of(path)
    return None if page is None else hashlib.sha256(without_notice(page)).hexdigest()
