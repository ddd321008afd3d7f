"""`jfmerge batch`."""

import json
import os
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from jfmerge.cli.commands import Argument, Option
from jfmerge.cli.options import Device, Tls, Workers, flag

if TYPE_CHECKING:
    from jfmerge.batch.finder import FoundDataSet


def batch(
    folder: Annotated[Path, Argument(metavar="FOLDER", help="Folder with data sets at any depth.")],
    output: Annotated[
        Path,
        Option("--output", "-o", metavar="DIR", help="Folder for the results and index.html."),
    ],
    settings: Annotated[Path | None, flag("Batch settings and job options.", "FILE.toml")] = None,
    scheduler: Annotated[
        str | None, flag("Run on this cluster. Default $JFMERGE_SCHEDULER.", "ADDRESS")
    ] = None,
    tls: Tls = None,
    workers: Workers = None,
    device: Device = None,
    settle: Annotated[
        float | None, flag("How long files must have been unchanged. Default 10.", "SECONDS")
    ] = None,
    retry_failed: Annotated[
        bool, Option("--retry-failed", help="Try every failed data set again.")
    ] = False,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Only list the data sets and the files chosen.")
    ] = False,
    as_json: Annotated[bool, Option("--json", help="Print JSON, not lines.")] = False,
) -> None:
    """Merge each new or changed data set under a folder once. Meant to be run from cron."""
    from jfmerge.batch.one_pass import Pass
    from jfmerge.batch.review import link_note
    from jfmerge.batch.settings import read_settings
    from jfmerge.report.batch import row_text, totals_text
    from jfmerge.report.text import printable

    def note(text: str) -> None:
        print(f"jfmerge: {printable(text)}", file=sys.stderr, flush=True)

    def print_row(row: dict[str, Any]) -> None:
        if row["state"] != "ok":
            print(f"jfmerge: {row_text(row)}", file=sys.stderr, flush=True)
        elif not as_json:
            print(row_text(row), flush=True)

    if workers is None:
        scheduler = scheduler or os.environ.get("JFMERGE_SCHEDULER") or None
    flags = {"scheduler": scheduler, "tls": tls, "workers": workers, "device": device}
    one = Pass(folder, output, read_settings(settings, flags | {"settle": settle}), print_row, note)
    if dry_run:
        _print_survey(one.survey(), as_json)
        for link in one.finder.links_out:
            note(link_note(link))
        return
    report = one.run(retry_failed)
    if as_json:
        error = report.error and str(report.error)
        facts = {"ended": report.ended, "totals": report.totals, "notes": report.notes}
        print(json.dumps(facts | {"error": error}, indent=2))
    # Cron mails whatever is printed.
    elif report.ended or sys.stdout.isatty():
        print(totals_text(report.totals, output))
    if report.error:
        print(f"jfmerge: {report.error}", file=sys.stderr)
    sys.exit(report.exit_code)


def _print_survey(data_sets: list["FoundDataSet"], as_json: bool) -> None:
    from jfmerge.report.batch import survey_text

    listed = [
        {
            "folder": found.key,
            "inputs": list(map(str, found.inputs)),
            "passed_over": list(map(str, found.passed_over)),
            "error": found.problem,
        }
        for found in data_sets
    ]
    text = "\n".join(map(survey_text, listed)) or "No data sets."
    print(json.dumps(listed, indent=2) if as_json else text)
