"""A result as a piece of HTML: its figures, warnings, table and plots."""

from collections.abc import Mapping
from typing import Any

from jfmerge.reduction.outcome import FrameReport
from jfmerge.report.plot import plot_html
from jfmerge.report.result_plots import frame_plots, resolution_plots
from jfmerge.report.templating import render


def result_html(summary: Mapping[str, Any], frames: FrameReport) -> str:
    plots = [*resolution_plots(summary["shells"]), *frame_plots(frames, summary["sweeps"])]
    return render("result.html", summary=summary, plots=map(plot_html, plots))
