"""The report's part on frames: their axis, their plots, and the table of the worst.

Frames are named as warnings and `--exclude` name them: 568, or with several sweeps 2:568.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from math import isfinite

import numpy as np

from jfmerge.merging.rejection_codes import KEPT, OTHER_FORM, reason
from jfmerge.records.arrays import Mask
from jfmerge.report.svg import Axis, Plot, Series, Stretches, Ticks, robust_limits, round_ticks
from jfmerge.report.tables import Figures, Row, Table
from jfmerge.report.text import number
from jfmerge.scaling.outcome import FrameReport

_MAX_DIVIDERS = 200
# So many characters fit along a plot on a phone, with room to spare.
_CHARACTERS = 42
_MOST_MARKED, _MOST_OTHERS = 12, 5


class FrameViews:
    """The figures of a job's frames as the report shows them: by bin, where frames are thin."""

    def __init__(self, frames: FrameReport, sweeps: Sequence[Figures]) -> None:
        self._frames, self._axis = frames, frame_axis(sweeps)
        self._used = frames.rejection == KEPT
        self._warned = self._used & (frames.finding != 0)
        counts = [sweep["frames"] for sweep in sweeps]
        self._sweep = np.arange(len(sweeps)).repeat(counts)
        self._bin = np.arange(len(self._used)) if frames.bin is None else frames.bin
        r_meas = frames.r_meas if frames.bin_r_meas is None else frames.bin_r_meas
        self._r_meas = np.where(self._used, r_meas, np.nan)
        # Thin frames of partials may have enough of them for a correlation of their own.
        known = np.bincount(self._sweep, np.isfinite(frames.correlation) | ~self._used)
        self._is_cc_binned = (known < 0.9 * np.array(counts))[self._sweep]
        binned = frames.correlation if frames.bin_correlation is None else frames.bin_correlation
        self._correlation = np.where(self._is_cc_binned, binned, frames.correlation)

    def plots(self) -> list[Plot]:
        """Returns scale, B, R_meas and CC by frame."""
        frames, used = self._frames, self._used
        x = replace(self._axis, shaded=_stretches(~used), warned=_stretches(self._warned))

        def plot(title: str, series: Series, include: Sequence[float], remark: str = "") -> Plot:
            limits = robust_limits(series.values, include)
            return Plot(title, x, [series], include, limits=limits, remark=remark)

        scale, b = (np.where(used, one, np.nan) for one in (frames.scale, frames.b))
        # Frames that were left out keep their CC, since it may be the reason.
        cc, cc_bins = Series("CC", self._correlation), self._bins_text(used & self._is_cc_binned)
        return [
            plot("Scale", Series("scale", scale, "#.3g"), (0,)),
            plot("Relative B (Å²)", Series("B", b, ".2f"), (-0.5, 0.5)),
            plot("Rmeas", Series("Rmeas", self._r_meas), (0,), self._bins_text(used)),
            plot("Correlation with the rest", cc, (0.9, 1), cc_bins),
        ]

    def legend(self) -> list[str]:
        """Returns what the shading of the plots means, if they have any."""
        parts = ["Red: frames that were left out."] * (not self._used.all())
        if self._warned.any():
            parts.append("Amber: frames that were merged, but are warned of.")
        return [" ".join(parts)] * bool(parts)

    def worst(self) -> Table:
        """Returns the runs of frames that were left out or warned of, and the worst of the rest."""
        frames, kind = self._frames, self._frames.finding
        # Sound frames are listed by bin, and the others by run.
        keys = kind, self._sweep, np.where(kind == 0, self._bin, -1)
        firsts = np.flatnonzero(np.append(True, np.diff(keys).any(axis=0)))
        lasts = np.append(firsts[1:], len(kind)) - 1
        scale = np.fmin.reduceat(
            np.where(self._used | frames.is_weak, frames.scale, np.nan), firsts
        )
        r_meas = np.fmax.reduceat(self._r_meas, firsts)
        cc = np.fmin.reduceat(self._correlation, firsts)

        def row(n: int) -> Row:
            first, last = int(firsts[n]), int(lasts[n])
            # Such as 2:568-648, from "frame 2:568" and "frame 2:648".
            start, end = (self._axis.describe(at, at).split()[1] for at in (first, last))
            name = start if first == last else f"{start}-{end.rpartition(':')[2]}"
            figures = (_known(scale[n], "#.3g"), _known(r_meas[n], ".3f"), _known(cc[n], "z.3f"))
            css_class = "" if kind[first] == 0 else "warned" if self._used[first] else "left-out"
            return Row([name, self._finding(first), *figures], css_class, zoom=(first, last))

        by_r = np.lexsort((firsts - lasts, -np.nan_to_num(r_meas, nan=np.inf)))
        is_marked = kind[firsts[by_r]] != 0
        # Frames that were merged in spite of a fault matter most.
        marked = by_r[is_marked][np.argsort(~self._used[firsts[by_r[is_marked]]], kind="stable")]
        marked = marked[frames.rejection[firsts[marked]] != OTHER_FORM]
        others = by_r[~is_marked & np.isfinite(r_meas[by_r])]
        rows = [row(n) for n in (*marked[:_MOST_MARKED], *others[:_MOST_OTHERS])]
        more = f"{len(marked) - _MOST_MARKED:,} more runs of frames are shaded in the plots."
        notes = ["A marked run of frames is listed with its worst figures."] * bool(len(marked))
        notes += [more] * (len(marked) > _MOST_MARKED)
        headings = ["Frames", "Finding", "Scale", "R_meas", "CC"]
        return Table(headings, rows, "worst", "The worst frames", notes)

    def _finding(self, index: int) -> str:
        frames = self._frames
        if not self._used[index]:
            return f"left out: {reason(int(frames.rejection[index])).replace('_', ' ')}"
        found = ["weak"] * int(frames.is_weak[index])
        found += ["noisy, so less weight"] * int(frames.is_noisy[index])
        return "; ".join(found) or "no warning"

    def _bins_text(self, chosen: Mask) -> str:
        sizes = np.bincount(self._bin)[self._bin[chosen]]
        if not (sizes > 1).any():
            return ""
        return f"in bins of about {np.median(sizes[sizes > 1]):.0f} frames" + (
            ", where they are thin" * bool(np.mean(sizes == 1) > 0.1)
        )


def frame_axis(sweeps: Sequence[Figures]) -> Axis:
    """Returns an axis of the frames' indices, with the sweeps one after the other."""
    own = [(sweep["first_frame"], sweep["frames"]) for sweep in sweeps]
    starts, alone = [0, *accumulate(count for _, count in own)], len(sweeps) == 1
    total = starts[-1]

    def name(index: int) -> str:
        sweep = bisect_right(starts, index)
        frame = own[sweep - 1][0] + index - starts[sweep - 1]
        return str(frame) if alone else f"{sweep}:{frame}"

    def describe(first: int, last: int) -> str:
        return f"frame {name(first)}" if first == last else f"frames {name(first)} to {name(last)}"

    ticks = _spaced([(at, name(at)) for at in _round_frames(own, starts)], total)
    word = "sweep " * (min(count for _, count in own) * _CHARACTERS > 9 * total)
    names = [((a + b - 1) / 2, f"{word}{n}") for n, (a, b) in enumerate(pairwise(starts), 1)]
    return Axis(
        "Frame" if alone else "Sweep:frame",
        np.arange(total, dtype=float),
        (-0.5, total - 0.5),
        ticks,
        describe,
        "frames",
        sweeps=own,
        names=[] if alone else _spaced(names, total),
        dividers=[start - 0.5 for start in starts[1:-1]] if len(own) <= _MAX_DIVIDERS else [],
    )


def _round_frames(sweeps: Sequence[tuple[int, int]], starts: Sequence[int]) -> Iterator[int]:
    """Yields the indices of frames with round numbers, or the first of a sweep that is short."""
    reach = max(starts[-1] / min(len(sweeps), 2), 2)
    step = round(round_ticks(0, reach, 1)[1][0])
    for (first, count), start in zip(sweeps, starts, strict=False):
        yield from range(start + -first % step, start + count, step) or [start]


def _spaced(labels: Ticks, total: int) -> Ticks:
    """Returns those of the labels that do not run into each other on a phone."""
    kept: Ticks = []
    for at, text in labels:
        if not kept or (at - kept[-1][0]) * _CHARACTERS / total > (len(text + kept[-1][1]) + 2) / 2:
            kept.append((at, text))
    return kept


def _stretches(chosen: Mask) -> Stretches:
    edges = np.flatnonzero(np.diff(chosen, prepend=False, append=False))
    return list(map(tuple, (edges - 0.5).reshape(-1, 2).tolist()))


def _known(value: float, style: str) -> str:
    return number(float(value) if isfinite(value) else None, style)
