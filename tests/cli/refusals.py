"""What a command that fails prints and leaves."""

from jfmerge.pipeline.output.old_report import without_notice
from tests.helpers import python


def results_in(folder):
    """All but the log, the record, the summaries and what a rerun could resume from.

    The report is without the notice that it is old.
    """
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {
        path.relative_to(folder): without_notice(path.read_bytes())
        for path in files
        if not path.relative_to(folder)
        .parts[0]
        .startswith(("summary.", "jfmerge.log", "job.json", ".jfmerge"))
    }


def refusal(*args, code=2, **options):
    finished = python("-m", "jfmerge", *args, **options)
    assert finished.returncode == code, finished.stderr
    assert "Traceback" not in finished.stdout + finished.stderr
    return finished.stderr


def only_message(text):
    (line,) = text.splitlines()
    assert line.startswith("jfmerge: ")
    return line.removeprefix("jfmerge: ")
