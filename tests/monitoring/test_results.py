"""The dashboard, `status` and Jupyter say what came of a job, and where it is."""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from jfmerge.cluster import dashboard
from jfmerge.cluster.client import dashboard_link
from jfmerge.cluster.journal import Journal
from jfmerge.errors import InputError
from jfmerge.formats.reflections.nexus import write_nexus
from jfmerge.pipeline.job_outcome import record_from, with_later_job, with_outcome
from jfmerge.pipeline.output.record import JobRecord
from jfmerge.report.jobs import job_html, jobs_text, overview_html
from tests.browser import (
    LAPTOP,
    PAPER,
    PHONE,
    console_errors,
    cut_off,
    overflow,
    print_a4,
    save_screenshot,
    set_width,
)
from tests.cluster.commands import get, until
from tests.helpers import merge, printed_by, read_summary
from tests.monitoring.watched import bare_scheduler, show, texts
from tests.simulation.sweeps import small

SCREENS = pytest.mark.parametrize("width", [PHONE, LAPTOP])


@pytest.fixture(autouse=True)
def _always_fresh(monkeypatch):
    monkeypatch.setattr(dashboard, "_FRESH_SECONDS", 0)


@pytest.fixture(scope="module")
def jobs(service, tmp_path_factory):
    """A good merge and one of shuffled intensities, each submitted with `-o out`."""
    top, found = tmp_path_factory.mktemp("visit").resolve(), {}
    for verdict, name in (("good", "insulin"), ("poor", "lyso")):
        sweep = small(d_min=4.5, frames=120, oscillation=1.0).reflections
        if verdict == "poor":
            shuffled = np.random.default_rng(0).permutation(sweep.rows["intensity"])
            sweep.rows["intensity"][:] = shuffled
        (folder := top / name / "x1").mkdir(parents=True)
        write_nexus(folder / "partials.nxs", sweep)
        job = service.cluster.submit(folder / "partials.nxs", folder / "out")
        found[verdict] = SimpleNamespace(id=job.id, record=job.wait(), folder=folder / "out")
        assert read_summary(folder / "out")["verdict"]["word"] == verdict
    return SimpleNamespace(**found)


def refresh(browser):
    browser.execute_async_script("refresh().then(arguments[0])")


def dot_of(browser, selector):
    """The red, green and blue of the dot beside a state."""
    colour = browser.execute_script(
        "return getComputedStyle(document.querySelector(arguments[0]), '::before').backgroundColor",
        f"{selector} .state",
    )
    return np.array(re.findall(r"\d+", colour), int)


@SCREENS
def test_the_dashboard_shows_verdicts_and_gives_a_path_in_two_clicks(service, jobs, browser, width):
    set_width(browser, width)
    browser.get(f"{service.server}/jfmerge")
    good, poor = (f"[data-key='{job.id}']" for job in (jobs.good, jobs.poor))
    assert texts(browser, f"{good} summary, {poor} summary") == ["lyso/x1/out", "insulin/x1/out"]
    assert texts(browser, f"{good} .badge, {poor} .badge") == ["poor", "good"]
    assert (dot_of(browser, good).argmax(), dot_of(browser, poor).argmax()) == (1, 0)
    (row,) = texts(browser, good)
    assert f"from {jobs.good.folder.parent}/partials.nxs\nin {jobs.good.folder}" in row
    assert re.search(r"\d{4}-\d\d-\d\d \d\d:\d\d", row)
    group, *others = read_summary(jobs.good.folder)["symmetry"]["candidates"]
    assert f"{group} or " in row
    assert "merged.mtz" not in row

    browser.find_element("css selector", f"{good} summary").click()
    refresh(browser)
    assert all(other in texts(browser, good)[0] for other in others)
    assert (overflow(browser), cut_off(browser, ".scroll")) == (0, [])
    save_screenshot(browser, f"dashboard-{width}")
    browser.execute_script("addEventListener('copy', () => window.copied = `${getSelection()}`)")
    browser.find_elements("css selector", f"{good} .path button")[1].click()
    copied = Path(browser.execute_script("return window.copied"))
    assert (copied, copied.is_file()) == (jobs.good.folder / "merged.mtz", True)
    assert console_errors(browser) == []


def test_the_dashboard_prints_with_its_verdicts_and_folders(service, jobs, browser):
    set_width(browser, PAPER)
    browser.get(f"{service.server}/jfmerge")
    assert (overflow(browser), cut_off(browser, ".scroll")) == (0, [])
    printed = "".join(print_a4(browser, "dashboard"))
    assert re.search(r"(?s)lyso/x1/out.*ok +poor.*insulin/x1/out.*ok +good", printed)
    assert str(jobs.good.folder) in printed
    assert not [word for word in ("Documentation", "Pause", "Copy") if word in printed]


def test_a_refresh_moves_nothing_and_a_paused_page_says_so(browser, partials):
    def top_of(job):
        script = "return document.querySelector(arguments[0]).getBoundingClientRect().top"
        return browser.execute_script(script, f"[data-key='{job.id}']")

    def notice():
        return texts(browser, "#refreshing")[0]

    with bare_scheduler() as (cluster, server):
        queued = [cluster.submit(partials) for _ in range(18)]
        for priority, width in enumerate((PHONE, LAPTOP), 1):
            set_width(browser, width)
            browser.get(f"{server}/jfmerge")
            browser.execute_script("scrollTo(0, 400)")
            before = top_of(queued[9])
            assert browser.execute_script("return scrollY") == 400
            urgent = cluster.submit(partials, priority=priority)
            refresh(browser)
            assert top_of(urgent) < 0
            assert top_of(queued[9]) == pytest.approx(before, abs=1)

            assert "Paused" not in notice()
            browser.execute_script("getSelection().selectAllChildren(document.querySelector('td'))")
            until(lambda: "Paused while text is selected" in notice())
            urgent.cancel()
            refresh(browser)
            assert texts(browser, f"[data-key='{urgent.id}'] .state") == ["queued"]
            # Selenium refuses to click on what is out of sight or covered.
            browser.find_element("id", "pause").click()
            refresh(browser)
            assert texts(browser, f"[data-key='{urgent.id}'] .state") == ["cancelled"]
            assert top_of(queued[9]) == pytest.approx(before, abs=1)
            browser.execute_script("document.getElementById('pause').click()")
            assert notice().startswith("Paused. As of")
        assert console_errors(browser) == []


@pytest.mark.parametrize("stranger", ["another user", "another site's name"])
def test_an_open_dashboard_gives_paths_and_results_only_to_the_owner_and_the_token(
    service, jobs, stranger, monkeypatch
):
    page, headers = f"{service.server}/jfmerge", {}
    details = (str(jobs.poor.folder), "lyso/x1", 'class="badge', "P 4", "merged.mtz")
    assert all(each in get(page)[1] for each in details)
    if stranger == "another user":
        monkeypatch.setattr(dashboard, "owner_of_client", lambda socket: 54321)
    else:
        headers = {"Host": "hub.example.org"}
    for address in (page, f"{page}/overview", f"{page}?token=of-a-proxy"):
        code, text, _ = get(address, **headers)
        assert (code, jobs.poor.id in text, "status --dashboard" in text) == (200, True, True)
        assert not [each for each in details if each in text]
    cookie = get(dashboard_link(service.cluster), **headers)[2]["Set-Cookie"].partition(";")[0]
    assert all(each in get(page, Cookie=cookie, **headers)[1] for each in details)
    assert get(f"{page}/{jobs.poor.id}/merged.mtz", Cookie=cookie, **headers)[0] == 404


def test_status_shows_verdicts_and_leads_to_the_files(service, jobs, tmp_path):
    table = printed_by("status", "--scheduler", service.cluster.address)
    for job, name, verdict in ((jobs.good, "insulin", "good"), (jobs.poor, "lyso", "poor")):
        own = f"{job.id} +{name}/x1/out +ok +{verdict} .* {name}/x1/partials.nxs +{job.folder}\n"
        assert re.search(own, table)
    # A folder answers for itself, wherever it is now.
    moved = shutil.copytree(jobs.poor.folder, tmp_path.resolve() / "moved")
    text, summary = printed_by("status", moved), read_summary(moved)
    assert f"  {moved}/merged.mtz\n" in text
    assert summary["verdict"]["sentence"] in text
    (shown,) = json.loads(printed_by("status", moved, "--json"))
    assert shown["outcome"] == jobs.poor.record["outcome"] | {"folder": str(moved)}
    assert "outcome" not in read_summary(moved, "job.json")
    for damage in ("[]", "{", json.dumps(summary | {"warnings": 1})):
        (moved / "summary.json").write_text(damage)
        assert re.search(" ok +- ", printed_by("status", moved))


def test_a_job_whose_results_were_replaced_gives_no_paths(jobs):
    first = jobs.good.record
    both = [first, first | {"id": "second", "ended": first["ended"] + 1}]
    assert jobs_text(both).splitlines()[1].endswith("job second has since written to its folder")
    assert overview_html(both, []).count("/merged.mtz") == 1


def test_a_later_job_off_the_cluster_is_found_behind_one_that_failed(service, jobs, tmp_path):
    folder, address = tmp_path.resolve() / "x9" / "out", service.cluster.address
    first = service.cluster.submit(jobs.good.folder.with_name("partials.nxs"), folder, d_min=6)
    first.wait()
    assert "\nx9/out: " in printed_by("status", first.id, "--scheduler", address)
    later = merge(jobs.poor.folder.with_name("partials.nxs"), folder, d_min=6).summary["job"]
    with pytest.raises(InputError):
        merge(folder / "missing.mtz", folder)
    words = f"{later} has since written to its folder"
    until(lambda: words in str(get(f"{service.server}/jfmerge")))
    views = printed_by("status", first.id, "--scheduler", address), service.cluster._repr_html_()
    for view in (*views, job_html(with_later_job(first.status()))):
        assert words in view and f"{folder}/merged.mtz" not in view


def test_the_outcome_outlasts_a_restart(jobs, tmp_path):
    Journal(tmp_path).end(record_from(jobs.poor.record))
    ((record, _),) = Journal(tmp_path).read()
    assert record.as_dict() == jobs.poor.record


def test_the_worst_of_merge_search_and_refinement_colours_a_job(jobs, browser, tmp_path):
    summary, record = read_summary(jobs.good.folder), JobRecord.from_dict(jobs.good.record)
    form = {"model": "m.pdb", "space_group": "P 1", "cell": [], "in_model_frame": True}
    failed = [{"code": "refinement_failed", "message": ""}]
    cases = [
        ({"mr": {"verdict": "not solved"}}, ["good", "not solved"], "poor"),
        ({"mr": {"verdict": "partial"}}, ["good", "partial"], "caution"),
        ({"refinement": form | {"fit": "none"}}, ["good", "no fit"], "poor"),
        ({"refinement": form | {"fit": "good"}}, ["good", "good fit"], "good"),
        ({"warnings": failed}, ["good", "not refined"], "caution"),
    ]
    views = [job_html(with_outcome(record, None, summary | x).as_dict()) for x, _, _ in cases]
    set_width(browser, PHONE)
    views += [job_html(jobs.poor.record), '<meta name="viewport" content="width=device-width">']
    show(browser, tmp_path / "notebook.html", "".join(views))
    assert overflow(browser) == 0
    for n, (_, words, look) in enumerate(cases, 1):
        assert texts(browser, f".jfm:nth-of-type({n}):has(.judged.{look}) .badge") == words
    assert str(jobs.poor.folder / "merged.mtz") in texts(browser, ".path")
    save_screenshot(browser, "notebook-jobs")
