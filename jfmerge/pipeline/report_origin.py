"""The facts for the top of a report, from a running job or from a finished one's folder."""

import os
import shlex
import time
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from jfmerge.pipeline.output.manifest import FAILURE, read_manifest
from jfmerge.pipeline.output.names import EARLIER_RECORD, LOG, RECORD, REPORT, SUMMARY
from jfmerge.pipeline.output.old_report import date_text
from jfmerge.pipeline.output.record_file import own_record, record_path
from jfmerge.report.origin import Origin

if TYPE_CHECKING:
    from jfmerge.pipeline.context import Context


def origin_of_job(context: "Context", in_place: Iterable[str] = ()) -> Origin:
    """Returns the origin of a job whose files are staged, but for those that stay `in_place`."""
    request, folder = context.request, context.folder
    assert folder is not None
    staged = (path.name for path in folder.staging.iterdir())
    return Origin(
        kind=request.kind,
        inputs=context.inputs,
        date=date_text(time.time()),
        command=_command(request.command),
        options=context.settings.given,
        folder=str(folder.path.absolute()),
        files={*staged, *in_place, SUMMARY, RECORD, LOG} - {REPORT},
    )


def origin_in(folder: Path | None, job: str) -> Origin | None:
    """Returns the origin of a finished job for a notebook, if its folder still has its files.

    Jupyter follows links only within its own folders, so a folder elsewhere gets none.
    """
    if folder is None:
        return None
    try:
        records = map(own_record, (record_path(folder), folder / EARLIER_RECORD))
        record = next((each for each in records if each and each["id"] == job), None)
        written = [x for x in read_manifest(folder) if x.job == job and x.kind != FAILURE]
        path, here = folder.resolve(), Path.cwd()
    except OSError:
        return None
    if record is None or not written:
        return None
    return Origin(
        kind=record["kind"],
        inputs=record["inputs"],
        date=date_text(record["ended"] or time.time()),
        options=record["options"],
        folder=str(path),
        files=[x for x in {*written[-1].files, RECORD, LOG} if os.path.lexists(folder / x)],
        links_from=str(path.relative_to(here)) if path.is_relative_to(here) else None,
    )


def _command(line: str) -> str:
    """Returns the command as it was typed, or names the Python program that called jfmerge."""
    program, *arguments = shlex.split(line) or [""]
    path = Path(program)
    if path.name == "jfmerge" or path.parts[-2:] == ("jfmerge", "__main__.py"):
        return shlex.join(["jfmerge", *arguments])
    if path.stem == "ipykernel_launcher":
        return "a Jupyter notebook"
    return f"Python: {line}" if program else "Python"
