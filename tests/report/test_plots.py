import re
from dataclasses import replace

import numpy as np
import pytest

from jfmerge.report.frames import frame_axis
from jfmerge.report.svg import Plot, Series, plot_html, robust_limits, round_ticks
from tests.helpers import merge
from tests.monitoring.watched import MARKUP, PLOTS


def by_frame(values, sweeps=None):
    axis = frame_axis(sweeps or [{"first_frame": 1, "frames": len(values)}])
    return plot_html(Plot("Scale", axis, [Series("scale", np.array(values, float), ".1f")]))


def runs_of(html):
    [path] = re.findall(r'class="curve series-0" d="(.*?)"', html)
    return [np.array(re.findall(r"([\d.]+),([\d.]+)", run), float) for run in path.split("M")[1:]]


def readings_of(html):
    return re.findall(r'data-text="(.*?)"', html, re.DOTALL)


@pytest.mark.parametrize(
    ("low", "high", "labels"),
    [(0, 1.05, "0.0 0.2 0.4 0.6 0.8 1.0"), (-7, 3, "-6 -4 -2 0 2"), (0.5, 1800.5, "500 1000 1500")],
)
def test_ticks_are_round(low, high, labels):
    assert [label for _, label in round_ticks(low, high)] == labels.split()


def test_a_missing_value_leaves_a_gap():
    html = by_frame([1, 2, np.nan, 4])
    first, second = runs_of(html)
    assert (len(first), len(second)) == (2, 1)
    assert first[0, 1] > first[1, 1] > second[0, 1]
    assert readings_of(html)[1:3] == ["frame 2\nscale 2.0", "frame 3\nscale –"]


@pytest.mark.parametrize("values", [[0], [3, 3], [np.nan, np.nan], [1, np.inf], [1, 1 + 1e-15]])
def test_values_without_a_range_can_be_drawn(values):
    html = by_frame(values)
    assert not re.search(r"\b(nan|inf)\b", html)
    assert len(readings_of(html)) == len(values)


def test_a_long_sweep_stays_small_and_keeps_its_one_bad_frame():
    values = np.ones(100_000)
    values[54_321], values[70_000] = 0.2, np.nan
    html = by_frame(values)
    before_the_gap, _ = runs_of(html)
    assert len(html) < 40_000
    assert np.ptp(before_the_gap[:, 1]) > 100
    assert sum("scale 0.2 to 1.0" in reading for reading in readings_of(html)) == 1


def test_frames_are_named_as_their_sweeps_number_them():
    html = by_frame([1] * 4, [{"first_frame": 1001, "frames": 2}, {"first_frame": 0, "frames": 2}])
    names = [reading.split()[1] for reading in readings_of(html)]
    assert names == ["1:1001", "1:1002", "2:0", "2:1"]


def test_a_spike_runs_off_a_robust_axis_and_is_told_of():
    values = np.linspace(0.02, 0.06, 200)
    values[50] = 37
    limits = robust_limits(values, (0,))
    axis = frame_axis([{"first_frame": 1, "frames": 200}])
    html = plot_html(Plot("R", axis, [Series("R", values)], (0,), limits=limits))
    assert re.findall('class="y".*?>(.*?)<', html) == ["0.00", "0.02", "0.04", "0.06"]
    assert "Off the scale to 37.000" in html


def test_a_result_without_a_folder_shows_plots_and_keeps_warnings_as_text(partials):
    result = merge(partials)
    warned = result.summary | {"warnings": [{"code": "copy", "message": MARKUP}]}
    html = replace(result, summary=warned)._repr_html_()
    assert html.count('class="plot"') == PLOTS
    assert "&lt;img src=x" in html
    assert "<img" not in html
