import re
from dataclasses import replace

import numpy as np
import pytest

from jfmerge.formats.frames.mask_hdf5 import write_mask
from jfmerge.formats.reflections.nexus import write_nexus
from jfmerge.merging.rejection_counts import RejectionMap
from jfmerge.report.page import result_html
from jfmerge.simulation.frames import frames_of_sweep
from tests.browser import console_errors
from tests.helpers import altered, clean, merge
from tests.monitoring.watched import MARKUP, PLOTS, texts
from tests.report.pages import rows
from tests.simulation.sweeps import small

SHORT = {"frames": 90, "oscillation": 1.0, "d_min": 2.6}
BEHIND_A_STOP = {"detector_shape": (256, 256), "stop_radius": 20.0, "arm_width": 10.0}


@pytest.fixture(scope="module")
def shadowed(tmp_path_factory):
    """A job with a mask, blank frames and markup for a name."""
    folder = tmp_path_factory.mktemp("report")
    simulation = clean(**SHORT | BEHIND_A_STOP, dead_frames=((40, 44),), lost_spots=0.003)
    frames = frames_of_sweep(simulation, 1)
    write_mask(folder / "mask.h5", (frames.transmission() < 0.99).astype(np.uint8), frames.detector)
    named = altered(simulation.reflections, sweep={"name": f"</title>{MARKUP}"})
    return merge(named, folder / "job", mask=folder / "mask.h5", space_group="auto")


def test_the_page_works_offline_and_its_plots_answer_the_pointer(shadowed, browser):
    from selenium.webdriver import ActionChains

    browser.set_network_conditions(offline=True, latency=0, throughput=0)
    browser.get((shadowed.output / "report.html").as_uri())
    summary = shadowed.summary
    assert texts(browser, ".verdict") == [f"Good {summary['verdict']['sentence']}"]
    assert texts(browser, ".heading")[0] == "Table 1"
    assert f"Unique reflections\t{summary['overall']['unique']:,}" in texts(browser, "table")[0]
    assert len(texts(browser, ".readings")) == PLOTS
    assert "-h,-k,l" in texts(browser, ".section")[-1]
    assert MARKUP in browser.title
    assert MARKUP in texts(browser, ".result > .name")[0]
    assert browser.execute_script("return [...document.images].map(i => i.naturalWidth)") == [256]
    assert browser.execute_script("return performance.getEntriesByType('resource')") == []

    outliers = [int(each) for each in re.findall(r"<title>(\d+) of", browser.page_source)]
    assert sum(outliers) == summary["fulls"]["rejected"]["outlier"] > 0

    assert rows(browser, ".worst")["41-45"][0].endswith("left out: blank frame")
    assert "Red: frames that were left out." in texts(browser, ".line")

    strip = browser.find_element("css selector", ".readings span:nth-child(30)")
    browser.execute_script("arguments[0].scrollIntoView()", strip)
    ActionChains(browser, duration=0).move_to_element(strip).perform()
    shown = browser.execute_script(
        "return getComputedStyle(arguments[0], '::after').content", strip
    )
    assert shown.startswith('"frame 30\\a scale ')
    curve = browser.find_element("css selector", "path.series-1")
    assert curve.value_of_css_property("display") != "none"
    browser.find_element("css selector", ".key.series-1").click()
    assert curve.value_of_css_property("display") == "none"
    assert console_errors(browser) == []


def test_jupyter_shows_the_plots_of_the_page(shadowed):
    page = (shadowed.output / "report.html").read_text("utf-8")
    pictures = re.findall("<svg [^>]*viewBox.*?</svg>", shadowed._repr_html_())
    assert pictures == re.findall("<svg [^>]*viewBox.*?</svg>", page)
    assert len(pictures) == PLOTS + 1


def test_many_frames_and_sweeps_keep_the_page_small(shadowed):
    plotted, random = shadowed._plotted, np.random.default_rng(0)
    columns = {name: random.choice(old, 18_000) for name, old in vars(plotted.frames).items()}
    crowded = np.ones((32, 32), np.int64)
    plotted = replace(
        plotted,
        frames=replace(plotted.frames, **columns),
        rejections=RejectionMap(128, 1000 * crowded, crowded),
    )
    summary = shadowed.summary | {"sweeps": [shadowed.summary["sweeps"][0] | {"frames": 180}] * 100}
    summary["symmetry"] = summary["symmetry"] | {"reindexing": ["k,h,-l"] * 100}
    html = result_html(summary, plotted)
    assert html.count("<td>k,h,-l</td>") >= 100
    assert len(html) < 500_000


@pytest.mark.parametrize("case", ["14 reflections", "no positions", "noise"])
def test_awkward_data_get_a_page_without_nonsense(case, tmp_path):
    fulls = clean(**SHORT, photons=0.5 if case == "noise" else 1000.0).summed_fulls()
    if case == "14 reflections":
        fulls = altered(fulls, keep=slice(1000, 1014))
    elif case == "no positions":
        fulls = altered(fulls, x=None, y=None, sweep={"geometry": None})
    result = merge(fulls, tmp_path)
    page = (tmp_path / "report.html").read_text("utf-8")
    assert result.summary["verdict"]["sentence"] in page
    assert ("no detector positions" in page) == (case == "no positions")
    assert not re.search(r"\b(nan|inf|None)\b", page)
    if case == "14 reflections":
        # Nothing but the lattice and the completeness can be judged.
        assert page.count('<tr class="unknown">') == 8


def test_sweeps_and_reports_of_files_with_one_name_are_told_apart(tmp_path):
    paths = [tmp_path / name / "partials.nxs" for name in ("s1", "s2")]
    for path, edge, frames in zip(paths, (58, 50), (30, 60), strict=True):
        path.parent.mkdir()
        sweep = small(d_min=4.5, frames=frames, oscillation=1.0, cell=(edge, edge, 44, 90, 90, 90))
        write_nexus(path, sweep.reflections)
    for folder in (None, tmp_path / "out"):
        summary = merge(paths, folder).summary
        assert [x["name"] for x in summary["sweeps"]] == ["s1/partials.nxs", "s2/partials.nxs"]
        assert "sweep 1 (s1/partials.nxs)" in summary["warnings"][0]["message"]
    assert "/s2/partials.nxs (main crystal form): " in (folder / "report.html").read_text()
