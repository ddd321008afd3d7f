"""A report as a user meets it: on a phone, on a laptop and on paper."""

import re
import shutil
import subprocess
import sys
import time
from base64 import b64decode
from copy import deepcopy
from io import BytesIO

import gemmi
import numpy as np
import pytest
from PIL import Image

import jfmerge
from jfmerge.pipeline.report_origin import origin_in
from jfmerge.pipeline.simulated_files import write_partials
from jfmerge.report.frames import frame_axis
from jfmerge.report.page import result_html
from jfmerge.report.svg import Plot, Series, plot_html
from tests.browser import LAPTOP, PAPER, PHONE, console_errors
from tests.helpers import altered, clean, merge, mtz_columns
from tests.monitoring.watched import show, texts
from tests.report.pages import (
    assert_readable,
    facts,
    linked_files,
    open_report,
    outputs_in,
    rows,
)

UNDECIDED = "P 41 21 2 or P 43 21 2"
NOISY = range(200, 300)
OF_R_MEAS = ".wide .plot:nth-child(3)"


def fulls(seed, frames, oscillation, **changes):
    settings = {"d_min": 3.2, "anomalous": 0.0, "header_space_group": "P 4 2 2"} | changes
    return clean(seed=seed, frames=frames, oscillation=oscillation, **settings).summed_fulls()


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """Two sweeps of thin frames, some noisy; another wavelength; another crystal form."""
    first, second = (fulls(seed, 900, 0.1, scale_jitter=0.0) for seed in (1, 2))
    error = np.random.default_rng(0).normal(0, 0.12, len(second))
    factor = 1 + error * np.isin(second.rows["frame"], NOISY)
    second = altered(second, intensity=(second.rows["intensity"] * factor).astype(np.float32))
    remote = altered(fulls(3, 60, 1.0), sweep={"wavelength": 0.9, "geometry": None})
    other = [fulls(n, 45, 1.0, cell=(50.0, 50.0, 47.0, 90.0, 90.0, 90.0)) for n in (4, 5)]
    folder = tmp_path_factory.mktemp("pages") / "out"
    return merge([first, second, remote, *other], folder, space_group="auto", export="shelx")


@pytest.fixture(scope="module")
def moved(job):
    return shutil.copytree(job.output, job.output.with_name("moved #1 é?"))


def frames_in_view(browser):
    """The first and the last frame that the plot of R_meas reads out."""
    script = "return [...document.querySelectorAll(arguments[0])].map(each => each.dataset.text)"
    readings = browser.execute_script(script, f"{OF_R_MEAS} .readings span")
    names = re.findall(r"\d+:\d+", "".join(text.partition("\n")[0] + " " for text in readings))
    return names[0], names[-1], readings


def drag(browser, selector, start, end, pointer):
    """Drags across an element, between these shares of its width."""
    box = browser.execute_script(
        """const area = document.querySelector(arguments[0]);
        area.scrollIntoView({block: "center"});
        return area.getBoundingClientRect()""",
        selector,
    )
    x, y = box["x"] + box["width"] * np.linspace(start, end, 3), box["y"] + box["height"] / 2
    for step, across in zip(("start", "move", "move", "end"), [*x, x[-1]], strict=True):
        if pointer == "touch":
            points = [] if step == "end" else [{"x": across, "y": y}]
            event = {"type": f"touch{step.title()}", "touchPoints": points}
        else:
            kind = {"start": "mousePressed", "move": "mouseMoved", "end": "mouseReleased"}[step]
            event = {"type": kind, "x": across, "y": y, "button": "left", "clickCount": 1}
        browser.execute_cdp_cmd(f"Input.dispatch{pointer.title()}Event", event)


def press(browser, selector):
    browser.find_element("css selector", selector).click()


def marks(browser):
    """The sign beside each diagnosis, with its text."""
    script = """return [...document.querySelectorAll(".diagnoses tbody tr")]
        .map(({cells: [a, b]}) =>
            [a.innerText, getComputedStyle(a, "::before").content[1] + b.innerText])
    """
    return dict(browser.execute_script(script))


@pytest.mark.parametrize("width", [PHONE, LAPTOP, PAPER])
def test_the_page_says_all_at_each_width(job, moved, browser, width):
    open_report(browser, moved, width)
    summary = job.summary
    assert linked_files(browser) == outputs_in(moved)
    assert {"merged_w2.mtz", "merged_form2.mtz", "shelx.hkl"} <= {x.name for x in outputs_in(moved)}

    assert UNDECIDED in browser.title and texts(browser, ".crystal b")[0].startswith(UNDECIDED)
    assert "P 43 21 2 would fit as well" in texts(browser, ".undecided")[0]
    assert UNDECIDED in next(x for x in texts(browser, "tr") if x.startswith("1: merged.mtz"))

    for number, name in enumerate(["merged.mtz", "merged_w2.mtz", "merged_form2.mtz"]):
        table, mtz = rows(browser, ".one", number), gemmi.read_mtz_file(str(moved / name))
        assert mtz.spacegroup.hm in table["Space group"][0] and " or " in table["Space group"][0]
        assert table["a, b, c (Å)"] == [", ".join(f"{x:.2f}" for x in mtz.cell.parameters[:3])]
        assert table["α, β, γ (°)"] == ["90, 90, 90"]
        assert table["Wavelength (Å)"][0].startswith(f"{mtz.datasets[-1].wavelength:.5f}")
        assert table["Unique reflections"][0] == f"{np.isfinite(mtz_columns(mtz)['IMEAN']).sum():,}"
        assert ("Wilson B (Å²)" in table) == (name != "merged_w2.mtz")

    assert marks(browser)["Anomalous signal"].startswith("○none found")
    assert marks(browser)["Completeness"].startswith("✓")

    [warning] = [x["message"] for x in summary["warnings"] if x["code"] == "noisy_frames"]
    [name] = re.findall(r"\d:\d+-\d+", warning)
    worst = rows(browser, ".worst")
    assert [*worst][2] == name and worst[name][0].endswith("noisy, so less weight")
    assert float(worst[name][2]) > 0.08 and float(worst[name][3]) < 0.99
    assert len(texts(browser, ".wide path.warned")) == 4
    assert "in bins of about" in texts(browser, f"{OF_R_MEAS} .title")[0]
    assert {"1", "2"} <= set(re.findall('class="name"[^>]*>(\\d)<', browser.page_source))

    if pages := assert_readable(browser, width, "report"):
        assert "Anomalous multiplicity" in pages[0], "Table 1 fits on the first page"
        overall = summary["overall"]
        last_columns = rf"{overall['cc_half']:.3f} +{overall['cc_anom']:.3f}\n"
        assert re.search(rf"{overall['observations']:,} .* {last_columns}", "".join(pages))


@pytest.mark.skipif(not shutil.which("pdftoppm"), reason="pdftoppm is not on PATH")
def test_keys_keep_their_colours_on_paper(moved, browser):
    open_report(browser, moved, PAPER)
    browser.execute_script(
        "document.querySelector('.jfm').replaceChildren(arguments[0].closest('.plot'));"
        "document.querySelector('.area').remove()",
        browser.find_element("css selector", ".key.series-2"),
    )
    pdf = b64decode(browser.execute_cdp_cmd("Page.printToPDF", {})["data"])
    png = subprocess.run(["pdftoppm", "-png", "-r", "60"], input=pdf, capture_output=True).stdout
    colours = {colour for _, colour in Image.open(BytesIO(png)).getcolors(1 << 16)}
    assert {(0x3B, 0x8B, 0xD4), (0xE0, 0x7B, 0x1A), (0x2A, 0x9D, 0x6F)} <= colours


@pytest.mark.parametrize(("width", "pointer"), [(PHONE, "touch"), (LAPTOP, "mouse")])
def test_plots_zoom_to_single_frames_and_back(job, moved, browser, width, pointer):
    open_report(browser, moved, width)
    whole, frames = frames_in_view(browser), job._plotted.frames
    assert whole[:2] == ("1:1", "5:45")
    # A drag in one plot by frame zooms them all.
    drag(browser, ".wide .area", 1000 / 1950, 1500 / 1950, pointer)
    first, last, _ = frames_in_view(browser)
    assert [int(name[2:]) for name in (first, last)] == pytest.approx([101, 600], abs=8)
    drag(browser, f"{OF_R_MEAS} .area", 0.15, 0.3, pointer)
    for reading in frames_in_view(browser)[2]:
        frame, value = re.fullmatch(r"frame 2:(\d+)\nRmeas (.*)", reading).groups()
        assert float(value) == pytest.approx(frames.bin_r_meas[899 + int(frame)], abs=6e-4)
    ticks = re.findall(r'class="x"[^>]*>(\d:\d+)<', browser.page_source)
    assert "2:200" in ticks and "1:500" not in ticks
    press(browser, f"{OF_R_MEAS} .reset")
    assert frames_in_view(browser) == whole

    press(browser, ".worst button")
    first, last, _ = frames_in_view(browser)
    assert "2:" == first[:2] == last[:2] and int(first[2:]) < NOISY[0] < NOISY[-1] < int(last[2:])

    by_resolution = ".section:has(.shells) .plot"
    drag(browser, f"{by_resolution} .area", 0.5, 1, pointer)
    labels = browser.find_element("css selector", by_resolution).find_elements("class name", "x")
    limit = job.summary["d_min"]
    expected = [limit / share**0.5 for share in (9 / 16, 11 / 16, 13 / 16, 15 / 16)]
    assert [float(label.text) for label in labels] == pytest.approx(expected, abs=0.02)
    assert console_errors(browser) == []


def test_a_thinned_curve_still_zooms_to_its_one_bad_frame(job, browser, tmp_path):
    values = np.random.default_rng(0).uniform(0.03, 0.05, 36_000)
    values[18_010] = 5
    axis = frame_axis([{"first_frame": 1, "frames": 18_000}] * 2)
    plot = plot_html(Plot("R", axis, [Series("R", values)], (0,), limits=(0, 0.1)))
    page = (job.output / "report.html").read_text("utf-8")
    only_plots = f'<div class="jfm result wide"><div class="plots">{3 * plot}</div></div>'
    page = re.sub('<div class="jfm result">.*(?=<script>)', lambda _: only_plots, page, flags=re.S)
    show(browser, tmp_path / "long.html", page)
    drag(browser, f"{OF_R_MEAS} .area", 0.48, 0.52, "mouse")
    lowest = values[18_000:18_030].min()
    assert f"frames 2:1 to 2:30\nR {lowest:.3f} to 5.000" in frames_in_view(browser)[2]


def test_table_one_is_copied_with_its_columns(job, moved, browser):
    open_report(browser, moved, LAPTOP)
    press(browser, ".copy")
    assert texts(browser, ".copy")[0] == "Copied"
    browser.execute_script("document.body.innerHTML = '<textarea></textarea>'")
    field = browser.find_element("tag name", "textarea")
    field.send_keys("\ue009v")
    pasted = field.get_property("value")
    assert f"Space group\t{UNDECIDED}\n" in pasted
    assert f"\nRmeas\t{job.summary['overall']['r_meas']:.3f}\t0." in pasted


def test_figures_from_few_pairs_and_those_not_measured_are_marked(job, browser, tmp_path):
    summary = deepcopy(job.summary)
    summary["data_sets"][0]["shells"][-1] |= {"cc_anom": 0.74, "cc_anom_pairs": 4}
    summary["diagnoses"]["wilson"] |= {"b": None, "slope_b": None}
    summary["diagnoses"]["anomalous_signal"]["cc_anom"] = summary["diagnoses"]["twinning"] = None
    show(browser, tmp_path / "cell.html", result_html(summary, job._plotted))
    table, found = rows(browser, ".one"), marks(browser)
    assert (table["CCanom"][-1], table["Wilson B (Å²)"]) == ("0.740†", ["not measured"])
    assert [*rows(browser, ".shells").values()][-2][-1] == "0.740†"
    assert re.match(r"† From fewer than 20 pairs.* Å from 4\.", texts(browser, ".footnote")[0])
    assert "CCanom 0.740" not in browser.page_source, "it is not plotted"
    for name in ("Wilson B", "Twinning", "Anomalous signal"):
        assert found[name].startswith("?not measured: ")


def test_in_a_notebook_two_results_zoom_apart_and_link_from_its_folder(job, browser, monkeypatch):
    assert origin_in(job.output, job.summary["job"]).links_from is None
    monkeypatch.chdir(job.output.parent)
    cell = job._repr_html_()
    show(browser, job.output.with_name("notebook.html"), 2 * cell)
    assert linked_files(browser) == {*outputs_in(job.output), job.output / "report.html"}
    drag(browser, ".wide .area", 0.2, 0.4, "mouse")
    assert len(texts(browser, ".reset:not([hidden])")) == 4
    assert console_errors(browser) == []


def test_a_job_is_named_and_its_report_grows_old(browser, tmp_path, monkeypatch):
    (folder := tmp_path / "lyso" / "x1" / "<i>").mkdir(parents=True)
    path, output = write_partials(clean(frames=30, d_min=3.5), folder), tmp_path / "out"
    monkeypatch.setattr(sys, "argv", ["/opt/bin/jfmerge", "run", str(path), "-o", "out"])
    days = [time.strftime("%Y-%m-%d")]
    merge(path, output, d_min=4)
    days.append(time.strftime("%Y-%m-%d"))
    open_report(browser, output, PHONE)
    found, title = facts(browser), browser.title
    assert (found["Input"], found["Command"]) == (str(path), f"jfmerge run '{path}' -o out")
    assert "d_min = 4" in found["Options"] and found["Date"][:10] in days
    assert title.startswith("lyso/x1/<i>/partials.nxs: ")
    assert title.endswith(f"; {found['Date']}; jfmerge run")
    assert "is old" not in texts(browser, "body")[0]

    with pytest.raises(jfmerge.InputError):
        merge(tmp_path / "missing.mtz", output)
    for width in (PHONE, LAPTOP, PAPER):
        open_report(browser, output, width)
        assert browser.title == f"Old: {title}"
        assert texts(browser, "body")[0].startswith(
            "This report is old. A later job in this folder failed on "
        )
    assert "This report is old." in assert_readable(browser, PAPER, "old")[0]

    # Other data take the names of its files, so its links would lead to the wrong ones.
    kept = merge(clean(frames=30, d_min=4).reflections, output).summary["kept"]
    browser.get((output / kept["report.html"]).as_uri())
    assert texts(browser, "body")[0].startswith("This report is old. A later job has taken")
    assert linked_files(browser) == set()


def test_the_thin_frames_of_cysteine(data, browser, tmp_path):
    result = jfmerge.run(data / "reflections" / "cysteine_4sweeps.refl", tmp_path, device="cpu")
    frames = result._plotted.frames
    assert np.nanmax(frames.r_meas) > 10 and np.isnan(frames.correlation).all()
    open_report(browser, tmp_path, LAPTOP)
    assert [*rows(browser, ".worst")][2:4] == ["4:596-765", "2:568-648"]
    plot = browser.find_element("css selector", OF_R_MEAS)
    assert [x.text for x in plot.find_elements("class name", "name")][-1] == "sweep 4"

    def top():
        return float(plot.find_elements("class name", "y")[-1].text)

    robust = top()
    press(browser, f"{OF_R_MEAS} .whole")
    assert 0.1 <= robust < top() <= 0.2
    assert np.nanmedian(frames.bin_correlation) > 0.99
    assert "The data give no values" not in browser.page_source
