"""The page in a real browser, and the CSV."""

import json
import os
import shutil
import time
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest

from jfmerge.batch.overview import rows_of
from jfmerge.batch.state_file import StateFolder
from jfmerge.formats.reflections.nexus import write_nexus
from jfmerge.report.batch_page import batch_page
from jfmerge.report.job_rows import look_of
from tests.batch.trees import data_set, new_pass, put, run_pass, table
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
from tests.cluster.commands import until
from tests.helpers import ROOT, read_summary, unpack
from tests.simulation.sweeps import small

D_MIN = {
    "<img src=x onerror=\"document.title='run'\">": 5.0,
    "javascript:it's #1?&amp;%41": 9.0,
    "=1+1;@SUM(1)": 10.5,
}
BROKEN = ["+x10", "+x9", "-x", "@x", "lyso/x1/xds"]
RICH = "insulin/x1/xds"
"""It has two wavelengths, two crystal forms and exports."""
SCREENS = pytest.mark.parametrize("width", [PHONE, LAPTOP])


@pytest.fixture(scope="module")
def output(tmp_path_factory):
    """A batch's folder that has been moved since the pass."""
    tree = tmp_path_factory.mktemp("page")
    for name, d_min in D_MIN.items():
        data_set(tree / name)
        put(tree / name / "jfmerge.toml", f"d_min = {d_min}".encode())
    for name in BROKEN:
        put(tree / name / os.fsdecode(b"<b>\xff.mtz"))
    put(tree / RICH / "jfmerge.toml", b'export = ["mmcif", "scalepack"]')
    for n, own in enumerate([{}, {"wavelength": 1.2}, {"cell": (58, 58, 44, 90, 90, 90)}]):
        sweep = small(d_min=4.5, frames=60 - n, oscillation=1.0, seed=n, **own)
        write_nexus(tree / RICH / f"{n}.nxs", sweep.reflections)
    run_pass(tree, tree / "results")
    return (tree / "results").rename(tmp_path_factory.mktemp("moved") / "results")


@pytest.fixture(scope="module")
def campaign(output):
    """Returns a page with every column filled, of as many data sets as asked for."""
    entry = next(x for x in StateFolder(output).read().entries.values() if x.label == RICH)
    (real,) = rows_of([("/data", entry)])

    def page(count):
        rows = []
        for n in range(count):
            row = real | {"label": f"protein/crystal_{n}/xds"}
            row |= {"verdict": ("poor", "good", "caution")[n % 3], "d_min": 1 + n / count}
            row |= {"search": ("solved", "not solved", "partial")[n // 3 % 3], "fit": "good"}
            row |= {"space_group": "R 3 2:H", "other_space_groups": []} if count == 9 else {}
            row |= {"copies": 12, "llg": 12345.0, "tfz": 102.3, "r_free": 0.234, "isa": 102.5}
            rows.append(row | {"blob_score": 118.2, "blob_site": "A/HIS 141, A/CYS 145, B/MET 49"})
        return put(output / f"{count}.html", batch_page("campaign", rows).encode()).as_uri()

    return page


def visit(browser, address, width):
    set_width(browser, width)
    browser.get(address)


def column(browser, key="label"):
    """The text of the rows that pass the filters."""
    return browser.execute_script(
        """return [...document.querySelectorAll(`td.${arguments[0]}`)]
            .filter(cell => cell.checkVisibility()).map(cell => cell.textContent)""",
        key,
    )


def click(browser, selector):
    """Clicks on what a finger would hit there, in a fifth of the time that Selenium takes."""
    browser.execute_script(
        """const wanted = document.querySelector(arguments[0]);
        wanted.scrollIntoView({block: "center"});
        const box = wanted.getBoundingClientRect();
        document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2).click()""",
        selector,
    )


def choose(browser, name, value):
    browser.find_element("css selector", f"[name={name}] [value={value}]").click()


def row_of(browser, label):
    return browser.find_element("xpath", f"//tr[td[@class='label'] = '{label}']")


def targets(browser, within, selector):
    """The files to which the visible links lead."""
    links = browser.execute_script(
        """return [...arguments[0].querySelectorAll(arguments[1])]
            .filter(link => link.checkVisibility()).map(link => link.href)""",
        within,
        selector,
    )
    assert {urlsplit(link).scheme for link in links} == {"file"}
    return {Path(unquote(urlsplit(link).path)) for link in links}


def test_no_name_is_a_formula_in_the_csv(output):
    assert {row["label"] for row in table(output).values()} == {
        *list(D_MIN)[:2],
        "'=1+1;'@SUM(1)",
        *(f"'{name}" for name in BROKEN[:-1]),
        *(RICH, BROKEN[-1]),
    }


@SCREENS
def test_the_page_sorts_and_shows_names_as_text(output, browser, width):
    visit(browser, (output / "index.html").as_uri(), width)
    assert sorted(column(browser)) == sorted([*D_MIN, *BROKEN, RICH])
    assert not browser.find_elements("css selector", "img, b")
    assert (overflow(browser), cut_off(browser, "td, th")) == (0, [])
    save_screenshot(browser, f"batch-{width}")
    click(browser, "[data-key=d_min]")
    assert column(browser)[:4] == [RICH, *D_MIN]
    click(browser, "[data-key=d_min]")
    browser.refresh()
    assert column(browser)[:4] == [RICH, *D_MIN][::-1]
    click(browser, "[data-key=label]")
    assert column(browser).index("+x9") < column(browser).index("+x10")
    assert (browser.title, console_errors(browser)) == ("results: jfmerge batch", [])


@SCREENS
def test_a_moved_page_leads_to_every_file_within_two_clicks(output, browser, width, tmp_path):
    visit(browser, (output / "index.html").as_uri(), width)
    row, folder = row_of(browser, RICH), output / "insulin-x1-xds"

    def links():
        return targets(browser, row, "a")

    main = {"report.html", "merged.mtz", "merged_w2.mtz", "merged_form2.mtz"}
    assert links() == {folder / name for name in main}
    row.find_element("tag name", "button").click()
    written = {x for x in folder.glob("[!.]*") if x.is_file() and x.name != "job.json"}
    assert {"deposition.cif", "merged_w2.sca", "merged_all.mtz"} <= {x.name for x in written}
    assert links() == {folder, *written}
    assert overflow(browser) == 0

    downloads = {"behavior": "allow", "downloadPath": str(tmp_path)}
    browser.execute_cdp_cmd("Browser.setDownloadBehavior", downloads)
    row.find_element("link text", "merged.mtz").click()
    until((tmp_path / "merged.mtz").exists)
    assert (tmp_path / "merged.mtz").read_bytes() == (folder / "merged.mtz").read_bytes()
    reports = targets(browser, browser.find_element("tag name", "tbody"), ".label a")
    assert reports == {output / name / "report.html" for name in (*D_MIN, folder.name)}


@SCREENS
def test_filters_combine_and_outlast_a_reload(output, browser, width):
    visit(browser, (output / "index.html").as_uri(), width)
    text = browser.find_element("name", "text")
    text.send_keys("XDS x1")
    assert column(browser) == [RICH, "lyso/x1/xds"]
    choose(browser, "state", "failed")
    browser.refresh()
    assert column(browser) == ["lyso/x1/xds"]
    assert (
        browser.find_element("id", "filtered").text == "1 of 9 with text “XDS x1”, state “failed”"
    )
    click(browser, "[type=reset]")
    assert len(column(browser)) == 9
    # An alternative counts, and a group's numbers are not looked for one by one.
    groups = {"P 41 21 2": True, "p41212": True, "P 2 1": False, '"P 43 21 2" x1': True}
    groups |= {"ok": True, "failed": False}
    for words, found in (groups | {'"crystal forms"': True, '"forms crystal"': False}).items():
        browser.execute_async_script(
            "addEventListener('hashchange', () => arguments[1]()); location.hash = arguments[0]",
            f"&text={words}",
        )
        assert (RICH in column(browser)) == found


@SCREENS
def test_verdicts_sort_by_rank_and_every_column_fits(campaign, browser, width):
    visit(browser, campaign(9), width)
    assert (overflow(browser), cut_off(browser, "td, th")) == (0, [])
    tops = browser.execute_script(
        "return [...document.querySelectorAll('tr:first-child td.number')].map(x => x.offsetTop)"
    )
    assert (len(set(tops)) == 1) == (width == LAPTOP), "a table on a laptop, and cards on a phone"
    save_screenshot(browser, f"campaign-{width}")
    click(browser, "[data-key=verdict]")
    assert column(browser, "verdict")[::3] == ["good", "caution", "poor"]
    click(browser, "[data-key=search]")
    click(browser, "[data-key=search]")
    assert column(browser, "search")[::3] == ["not solved", "partial", "solved"]
    browser.execute_script("document.forms[0].text.focus()")
    browser.execute_cdp_cmd("Input.insertText", {"text": "poor H32"})
    assert column(browser, "verdict") == ["poor"] * 3
    choose(browser, "verdict", "poor")
    choose(browser, "search", "partial")
    assert column(browser) == ["protein/crystal_6/xds"]
    # It has found no room among the columns.
    click(browser, "th.remarks [data-key=ended]")
    assert browser.current_url.endswith(
        "#ended,ascending&text=poor+H32&verdict=poor&search=partial"
    )


def test_a_verdict_has_the_same_look_on_every_page(output):
    entry = next(x for x in StateFolder(output).read().entries.values() if x.label == RICH)
    (row,) = rows_of([("/data", entry)])
    for fit, look in (("good", "good"), ("poor", "poor"), ("none", "poor")):
        assert f'<td class="fit {look}">{fit}<' in batch_page("", [row | {"fit": fit}])
        assert look_of({"outcome": {"fit": fit}}) == look


def test_an_undecided_space_group_shows_its_alternatives(output, browser):
    group, *others = read_summary(output / "insulin-x1-xds")["symmetry"]["candidates"]
    assert others
    for width in (PHONE, LAPTOP, PAPER):
        visit(browser, (output / "index.html").as_uri(), width)
        text = " ".join(row_of(browser, RICH).text.split())
        assert f"{group} or " in text
        assert all(other in text for other in others)
    row = table(output)["insulin-x1-xds"]
    assert (row["space_group"], row["other_space_groups"]) == (group, "; ".join(others))


def test_on_paper_each_data_set_is_whole_and_the_filter_is_named(campaign, browser):
    visit(browser, f"{campaign(45)}#&verdict=good", PAPER)
    assert (overflow(browser), cut_off(browser, "td")) == (0, [])
    pages = print_a4(browser, "campaign")
    assert len(pages) > 1
    assert "15 of 45 with verdict “good”" in pages[0]
    for page in pages:
        counts = {
            page.count(x) for x in ("protein/crystal", "0.234", "118.2", "Best blob", "Ended")
        }
        assert len(counts) == 1
    assert "".join(pages).count("protein/crystal") == 15


def test_of_2000_rows_only_those_on_the_screen_are_laid_out(campaign, browser):
    visit(browser, campaign(2000), LAPTOP)
    click(browser, "[data-key=d_min]")
    click(browser, "[data-key=d_min]")
    laid_out = browser.execute_script(
        """return [...document.querySelectorAll("td.label")]
            .filter(cell => cell.checkVisibility({contentVisibilityAuto: true})).length"""
    )
    assert laid_out < 200
    browser.execute_script("document.forms[0].text.focus()")
    browser.execute_cdp_cmd("Input.insertText", {"text": "_199"})
    numbers = (*range(1999, 1989, -1), 199)
    assert column(browser) == [f"protein/crystal_{n}/xds" for n in numbers]


@pytest.fixture
def first_release(tmp_path, monkeypatch):
    """pages_version_1.tar.xz has the page and the CSV that 0.1.0 wrote, in UTC, for its batch."""
    unpack(ROOT / "tests" / "interface" / "batch_version_1.tar.xz", tmp_path)
    unpack(Path(__file__).with_name("pages_version_1.tar.xz"), tmp_path)
    output = tmp_path / "results"
    for path in (*(output / ".jfmerge-batch").iterdir(), *output.glob("[!.]*.*")):
        written = path.stat().st_mtime
        path.write_bytes(path.read_bytes().replace(b"/tmp/visit", os.fsencode(tmp_path.resolve())))
        os.utime(path, (written, written))
    monkeypatch.setenv("TZ", "UTC")
    time.tzset()
    yield output
    monkeypatch.undo()
    time.tzset()


@pytest.mark.parametrize("edit", [None, (b">ok<", b">fine<"), (b"13px", b"16px")])
def test_the_first_releases_page_is_replaced_unless_it_was_edited(first_release, edit):
    page = first_release / "index.html"
    content = (put(page, page.read_bytes().replace(*edit)) if edit else page).read_bytes()
    report = new_pass(first_release.parent / "data", first_release).run(False)
    assert (report.ended, len(report.notes)) == ([], bool(edit))
    assert [x.read_bytes() for x in first_release.glob("*.1.*")] == [content] * bool(edit)
    assert b'<input type="search"' in page.read_bytes()


def test_the_first_releases_rows_gain_a_label_and_alternatives_without_a_job(first_release):
    data, state = first_release.parent / "data", first_release / ".jfmerge-batch" / "state.json"
    candidates = read_summary(first_release / "crystal")["symmetry"]["candidates"]
    assert run_pass(data.parent, first_release) == (0, {})
    row = table(first_release)["crystal"]
    assert (row["label"], row["other_space_groups"]) == ("data/crystal", "; ".join(candidates[1:]))
    assert row["files"] == "merged.mtz; summary.json"

    # Its inputs may have been removed before the upgrade.
    content = json.loads(state.read_text())
    (entry,) = content["data_sets"].values()
    del entry["label"], entry["outcome"]["figures"]["other_space_groups"]
    state.write_text(json.dumps(content))
    shutil.rmtree(data / "crystal")
    assert run_pass(data.parent, first_release) == (0, {})
    assert table(first_release)["crystal"] == row
