"""The notice at the top of a report.html that a failed or cancelled job has left behind.

A page that is opened as a file cannot read summary.json, so the notice is written into the page.
The manifest's digest leaves the notice out, and so vouches for the page with and without it. The
notice does not quote the error, which those who can read the report may not be allowed to see.
"""

import hashlib
import re
import time
from pathlib import Path

from jfmerge.store.files import bytes_of

_BODY = re.compile(rb"<body[^>]*>")
_TITLE, _OLD_TITLE = b"<title>", b"<title>Old: "
_BEFORE = (
    '<div id="old" role="alert" style="font: 15px/1.45 system-ui, sans-serif; padding: 8px 12px; '
    'margin-bottom: 14px; border: 3px solid #dc4c4c"><b>This report is old.</b> A later job in '
    "this folder "
)
_AFTER = (
    ". This page and the files of results are those of the earlier job, but job.json and "
    "summary.json describe the later one. "
    '<a href="jfmerge.log">jfmerge.log</a> says what happened.</div>'
)
_NOTICE = re.compile(
    re.escape(_BEFORE).encode()
    + rb"(failed|was cancelled) on [-\d]+ [:\d]+ [-+\w]*"
    + re.escape(_AFTER).encode()
)


def date_text(seconds: float) -> str:
    """Returns a time, in seconds since 1970, as the report gives it."""
    return time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(seconds))


def with_notice(page: bytes, status: str) -> bytes:
    """Returns the page with the notice of a job that has just ended with this `status`."""
    page = without_notice(page)
    if (body := _BODY.search(page)) is None:
        return page
    ended = "was cancelled" if status == "cancelled" else "failed"
    notice = f"{_BEFORE}{ended} on {date_text(time.time())}{_AFTER}".encode()
    return page[: body.end()].replace(_TITLE, _OLD_TITLE, 1) + notice + page[body.end() :]


def without_notice(page: bytes) -> bytes:
    """Returns the page as its own job wrote it. A notice that someone has edited stays."""
    if (body := _BODY.search(page)) and (notice := _NOTICE.match(page, body.end())):
        return page[: body.end()].replace(_OLD_TITLE, _TITLE, 1) + page[notice.end() :]
    return page


def report_digest(path: Path) -> str | None:
    """Returns the SHA-256 of a report without its notice, or None if it is no readable file."""
    page = bytes_of(path)
    return None if page is None else hashlib.sha256(without_notice(page)).hexdigest()
