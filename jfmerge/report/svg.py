"""Draws line plots, and the map of outliers on the detector, as inline SVG.

A plot stretches to the width that it is given, while its labels keep their size: they are placed in
percent, around an inner SVG with the curves. The values under the pointer show without a script.
templates/report.js zooms, and reads the values back from the curves. Text and axes take the colour
of the page, which must include templates/style.css.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from html import escape
from math import ceil, floor, inf, isnan, log10
from typing import Any, Literal, NamedTuple

import numpy as np

from jfmerge.merging.rejection_counts import RejectionMap
from jfmerge.records.arrays import F64, I64

Ticks = list[tuple[float, str]]
Stretches = Sequence[tuple[float, float]]

# The side of the inner SVG, in which points have whole coordinates.
_UNITS = 10_000
_FARTHEST = 10**7
# These bound a plot's size, whatever the number of points.
_MAX_READINGS = 120
_MAX_CORNERS = 3600
_MAX_STRETCHES = 300
_MAX_DOTS = 40
_MAX_DECIMALS = 4
# A robust axis reaches beyond the usual values by at most twice their range.
_USUAL, _REACH = 0.05, 2

_MAX_CELLS = 32
# So that a lone outlier is not drawn at full strength.
_MIN_DARKEST = 5


@dataclass(frozen=True, eq=False)
class Series:
    name: str
    values: F64
    """One value for each x. NaN leaves a gap."""
    style: str = ".3f"
    is_model: bool = False
    """A model's curve is dashed and has no dots."""


@dataclass(frozen=True, eq=False)
class Axis:
    title: str
    values: F64
    """The x of each point, in ascending order."""
    span: tuple[float, float]
    ticks: Ticks
    describe: Callable[[int, int], str]
    """Returns the label for the points from a first to a last index."""
    kind: Literal["linear", "log", "resolution", "frames"] = "linear"
    """What x is: the value itself, its log10, 1/d², or a frame's index."""
    shaded: Stretches = ()
    """The ranges of x that were left out of the merge."""
    warned: Stretches = ()
    sweeps: Sequence[tuple[int, int]] = ()
    """The first frame of each sweep, and how many it has."""
    names: Ticks | tuple[()] = ()
    """Labels above the plot."""
    dividers: Sequence[float] = ()


@dataclass(frozen=True, eq=False)
class Plot:
    title: str
    x: Axis
    series: Sequence[Series]
    include: Sequence[float] = ()
    """Values that the y axis must reach."""
    threshold: float | None = None
    """A value of y to mark with a line."""
    limits: tuple[float, float] = (-inf, inf)
    """Values beyond these run off the plot, and are counted beside its title."""
    remark: str = ""


class _Scale(NamedTuple):
    low: float
    high: float
    start: float
    end: float

    def __call__(self, value: Any) -> Any:
        return self.start + (value - self.low) / (self.high - self.low) * (self.end - self.start)


def robust_limits(values: F64, include: Sequence[float]) -> tuple[float, float]:
    """Returns `limits` that keep a few spikes from flattening the other values."""
    if not len(known := np.sort(values[np.isfinite(values)])):
        return -inf, inf
    beyond = int(_USUAL * len(known))
    usual = [float(known[beyond]), float(known[~beyond]), *include]
    reach = _REACH * (max(usual) - min(usual))
    return min(usual) - reach, max(usual) + reach


def plot_html(plot: Plot) -> str:
    """Returns a plot as HTML with inline SVG. All its text is escaped."""
    values = np.concatenate([series.values for series in plot.series])
    values = values[np.isfinite(values)]
    is_off = (values < plot.limits[0]) | (values > plot.limits[1])
    width = 2 * len(plot.x.values) if plot.x.kind == "frames" else _UNITS
    x = _Scale(*plot.x.span, 0, width)
    y = _Scale(*_padded(np.append(values[~is_off], plot.include)), _UNITS, 0)
    drawn = [(n, one) for n, one in enumerate(plot.series) if np.isfinite(one.values).any()]
    # The first series is drawn last, on top.
    curves = [_curve(n, one, x(plot.x.values), y(one.values)) for n, one in drawn[::-1]]
    for_script = {
        "kind": plot.x.kind,
        "x": [x.low, x.high],
        "y": [y.low, y.high],
        "sweeps": plot.x.sweeps,
        "step": max((step for _, step in curves), default=1),
        "name": plot.series[0].name,
        "style": plot.series[0].style,
    }
    empty = "" if curves else '<text x="50%" y="50%">The data give no values</text>'
    return (
        f'<div class="plot" data-axes="{escape(json.dumps(for_script))}">'
        f'<div class="title">{"".join(_title(plot, drawn, values[is_off]))}</div>'
        f'<div class="area{" named" * bool(plot.x.names)}"><svg class="axes" role="img" '
        f'aria-label="{escape(plot.title)} by {escape(plot.x.title)}">'
        f'<g class="ticks">{"".join(_ticks(plot.x, x, y))}</g>'
        f'<svg class="curves" viewBox="0 0 {width} {_UNITS}" preserveAspectRatio="none">'
        f"{''.join(_marks(plot, x, y))}{''.join(path for path, _ in curves)}</svg>{empty}"
        '<line class="axis" x2="100%" y1="100%" y2="100%"/>'
        f'<text x="50%" y="100%" dy="33">{escape(plot.x.title)}</text></svg>'
        f'<div class="readings">{"".join(_readings(plot, x))}</div></div></div>'
    )


def round_ticks(low: float, high: float, least_step: float = 0) -> Ticks:
    """Returns at most six ticks, at multiples of 1, 2 or 5 times a power of ten."""
    rough = max((high - low) / 5.9, least_step)
    power = 10.0 ** floor(log10(rough))
    step = next(factor * power for factor in (1, 2, 5, 10) if factor * power >= rough)
    decimals = max(-floor(log10(step)), 0)
    style = f".{decimals}f" if decimals <= _MAX_DECIMALS else ".3g"
    multiples = range(ceil(low / step), floor(high / step) + 1)
    return [(n * step, format(n * step, style)) for n in multiples]


def _padded(values: F64) -> tuple[float, float]:
    low, high = (float(values.min()), float(values.max())) if len(values) else (0.0, 1.0)
    margin = 0.05 * (high - low) if high - low > 1e-6 * abs(high) else 0.05 * abs(high) or 1.0
    return (0.0 if low == 0 < high else low - margin), high + margin


def text_svg(x: float, y: float, words: str, anchor: str = "middle") -> str:
    """Returns an SVG element with this text, escaped."""
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(words)}</text>'


def _title(plot: Plot, drawn: Sequence[tuple[int, Series]], off_scale: F64) -> Iterator[str]:
    yield f"<b>{escape(plot.title)}</b>"
    for n, series in drawn if len(plot.series) > 1 else ():
        box = '<input type="checkbox" checked>'
        yield f'<label class="key series-{n}">{box}{escape(series.name)}</label>'
    if plot.remark:
        yield f' <span class="dim">{escape(plot.remark)}</span>'
    if len(off_scale):
        farthest = off_scale.max() if off_scale.max() > plot.limits[1] else off_scale.min()
        yield f' <span class="off-scale">Off the scale to {farthest:z{plot.series[0].style}}'
        yield ' <button class="whole">Show</button></span>'
    yield ' <button class="reset" hidden>Zoom out</button>'


def _ticks(axis: Axis, x: _Scale, y: _Scale) -> Iterator[str]:
    for value, label in round_ticks(y.low, y.high):
        at = f"{y(value) / _UNITS:.2%}"
        yield f'<line class="grid" x2="100%" y1="{at}" y2="{at}"/>'
        yield f'<text class="y" y="{at}" dx="-5" dy="4">{label}</text>'
    for value, label in axis.ticks:
        at = f"{x(value) / x.end:.2%}"
        yield f'<rect class="tick" x="{at}" y="100%" width="1" height="4"/>'
        yield f'<text class="x" x="{at}" y="100%" dy="17">{escape(label)}</text>'
    for value, label in axis.names:
        yield f'<text class="name" x="{x(value) / x.end:.2%}" dy="-4">{escape(label)}</text>'


def _marks(plot: Plot, x: _Scale, y: _Scale) -> Iterator[str]:
    # They still fill the plot when it shows the values that are off the scale.
    down, up = f"V{_FARTHEST:.0g}", f"-{_FARTHEST:.0g}"
    for kind, stretches in (("warned", plot.x.warned), ("shaded", plot.x.shaded)):
        boxes = (f"M{x(a):.0f},{up}{down}H{x(b):.0f}V{up}z" for a, b in _joined(stretches))
        yield f'<path class="{kind}" d="{"".join(boxes)}"/>' * bool(stretches)
    if lines := "".join(f"M{x(value):.0f},{up}{down}" for value in plot.x.dividers):
        yield f'<path class="axis" d="{lines}"/>'
    if plot.threshold is not None:
        yield f'<path class="threshold" d="M0,{y(plot.threshold):.0f}H{x.end}"/>'


def _joined(stretches: Stretches) -> Stretches:
    """Returns few enough stretches to draw, by closing the narrowest gaps between them."""
    if len(stretches) <= _MAX_STRETCHES:
        return stretches
    starts, stops = np.transpose(stretches)
    gaps = np.sort(np.argsort(stops[:-1] - starts[1:], kind="stable")[: _MAX_STRETCHES - 1])
    return list(zip(starts[np.append(0, gaps + 1)], stops[np.append(gaps, -1)], strict=True))


def _curve(number: int, series: Series, x: F64, y: F64) -> tuple[str, int]:
    """Returns a series' paths, and the step by which `_corners` has thinned it."""
    y = np.rint(np.clip(_known(y), -_FARTHEST, _FARTHEST))
    kept, step = _corners(y)
    is_known = np.isfinite(y[kept])
    begins = np.diff(is_known, prepend=False)[is_known].tolist()
    points = np.rint([x[kept], y[kept]]).T[is_known].astype(np.int64).ravel().tolist()
    # A stroke of no length is a dot, so a point between two gaps shows.
    line = "".join(["h0M%d,%d" if first else " %d,%d" for first in begins]) % tuple(points)
    html = f'<path class="curve{" model" * series.is_model} series-{number}" d="{line[2:]}h0"/>'
    if len(x) <= _MAX_DOTS and not series.is_model:
        dots = "M%d,%dh0" * len(begins) % tuple(points)
        html += f'<path class="curve dots series-{number}" d="{dots}"/>'
    return html, step


def _known(values: F64) -> F64:
    return np.where(np.isfinite(values), values, np.nan)


def _corners(y: F64) -> tuple[I64, int]:
    """Returns the indices of the points to draw, and the step by which they are thinned.

    A long series keeps only the extremes and a gap of each step, so that one bad frame still shows.
    """
    is_level = np.zeros(len(y), bool)
    if len(y) > _MAX_DOTS:
        is_level[1:-1] = (y[:-2] == y[1:-1]) & (y[1:-1] == y[2:])
        is_level[1:] |= np.isnan(y[:-1]) & np.isnan(y[1:])
    if len(corners := np.flatnonzero(~is_level)) <= _MAX_CORNERS:
        return corners, 1
    size = ceil(3 * len(y) / _MAX_CORNERS)
    parts = np.pad(y, (0, -len(y) % size), mode="edge").reshape(-1, size)
    known = np.isfinite(parts)
    lowest = np.where(known, parts, np.inf).argmin(axis=1)
    highest = np.where(known, parts, -np.inf).argmax(axis=1)
    gap = np.where(known.all(axis=1), lowest, known.argmin(axis=1))
    chosen = np.array([lowest, highest, gap]) + size * np.arange(len(parts))
    return np.unique(np.minimum(chosen, len(y) - 1)), size


def _readings(plot: Plot, scale: _Scale) -> Iterator[str]:
    """Yields vertical strips, each with the text that it shows under the pointer."""
    x = scale(plot.x.values)
    count = min(len(x), _MAX_READINGS)
    if count == 0:
        return
    firsts = np.arange(count) * len(x) // count
    lasts = np.append(firsts[1:], len(x)) - 1
    widths = np.diff([scale.start, *(x[lasts[:-1]] + x[firsts[1:]]) / 2, scale.end]).tolist()
    places = map(plot.x.describe, firsts.tolist(), lasts.tolist())
    ranges = [_range_texts(series, firsts) for series in plot.series]
    for n, lines in enumerate(zip(places, *ranges, strict=True)):
        side, text = ' class="far"' * (n >= count / 2), escape("\n".join(lines))
        yield f'<span{side} style="flex:{widths[n]:.0f}" data-text="{text}"></span>'


def _range_texts(series: Series, firsts: I64) -> Iterator[str]:
    ends = (end.reduceat(_known(series.values), firsts).tolist() for end in (np.fmin, np.fmax))
    for low, high in zip(*ends, strict=True):
        both = dict.fromkeys([format(low, series.style), format(high, series.style)])
        yield f"{series.name} {'–' if isnan(low) else ' to '.join(both)}"


def rejections_html(rejections: RejectionMap) -> str:
    """Returns a map of the outliers on the detector, with the first pixel at the top left."""
    step = -(-max(rejections.fulls.shape) // _MAX_CELLS)
    fulls, outliers = (_pooled(counts, step) for counts in (rejections.fulls, rejections.outliers))
    pixels, darkest = step * rejections.cell_pixels, max(int(outliers.max()), _MIN_DARKEST)
    lit = "".join(f"M{x},{y}h1v1h-1z" for y, x in np.argwhere(fulls).tolist())
    marks = "".join(
        f'<path d="M{x},{y}h1v1h-1z" opacity="{0.15 + 0.85 * outliers[y, x] / darkest:.2f}">'
        f"<title>{outliers[y, x]} of {fulls[y, x]} fulls at x {x * pixels} to {(x + 1) * pixels}, "
        f"y {y * pixels} to {(y + 1) * pixels}</title></path>"
        for y, x in np.argwhere(outliers).tolist()
    )
    slow, fast = fulls.shape
    return (
        '<div class="plot detector"><div class="title"><b>Outliers on the detector</b></div>'
        f'<svg viewBox="0 0 {fast} {slow}" role="img" aria-label="Outliers on the detector">'
        f'<path class="lit" d="{lit}"/><g class="marks">{marks}</g></svg>'
        f'<div class="dim">{outliers.sum():,} of {fulls.sum():,} fulls; at most {outliers.max()} '
        f"in a cell of {pixels} pixels. The first pixel is at the top left.</div></div>"
    )


def _pooled(counts: I64, step: int) -> I64:
    for axis in (0, 1):
        counts = np.add.reduceat(counts, np.arange(0, counts.shape[axis], step), axis)
    return counts
