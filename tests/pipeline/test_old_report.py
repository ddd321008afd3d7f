"""The notice in a report that a failed job leaves behind. tests/report shows it in a browser."""

import os
import stat

import pytest

from jfmerge.pipeline.output.folder import open_output
from jfmerge.pipeline.output.manifest import Written, results_in
from jfmerge.pipeline.output.publishing import publish, publish_failure

PAGE = "<title>x1</title><body class=a>results"


def succeed(path, job):
    with open_output(path) as folder:
        (folder.staging / "report.html").write_text(PAGE)
        new = Written(job=job, kind="merge", sources={"reflections": "a"}, files={})
        return publish(folder, {"status": "ok", "job": job, "warnings": []}, new)


def fail(path, status="failed"):
    with open_output(path) as folder:
        summary = {"status": status, "error": "secret.mtz", "job": status, "warnings": []}
        publish_failure(folder, summary)
    return (path / "report.html").read_text()


def test_the_last_failure_is_told_once_and_a_success_replaces_the_page(tmp_path):
    succeed(tmp_path, "first")
    assert "folder failed on " in fail(tmp_path)
    page = fail(tmp_path, "cancelled")
    assert page.count("is old") == page.count("Old: ") == page.count("was cancelled on ") == 1
    assert page.endswith("results") and "secret" not in page
    assert succeed(tmp_path, "second")["kept"] == {}
    assert (tmp_path / "report.html").read_text() == PAGE
    assert results_in(tmp_path).changed == set()


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664])
def test_the_page_keeps_its_readers_and_a_linked_copy_its_content(tmp_path, mode):
    succeed(output := tmp_path / "out", "first")
    (output / "report.html").chmod(mode)
    os.link(output / "report.html", tmp_path / "copy.html")
    assert "is old" in fail(output)
    assert stat.S_IMODE((output / "report.html").stat().st_mode) == mode
    assert (tmp_path / "copy.html").read_text() == PAGE


def test_a_page_that_someone_changed_is_left_alone_and_later_kept(tmp_path):
    succeed(tmp_path, "first")
    (tmp_path / "report.html").write_text(edited := fail(tmp_path).replace("is old", "is fine"))
    assert fail(tmp_path, "cancelled") == edited
    assert (tmp_path / succeed(tmp_path, "second")["kept"]["report.html"]).read_text() == edited


def test_the_page_is_marked_beside_a_users_summary(tmp_path):
    succeed(tmp_path, "first")
    (tmp_path / "summary.json").write_text("mine")
    assert "is old" in fail(tmp_path)
    assert (tmp_path / "summary.json").read_text() == "mine"
