"""Deciding which frames to leave out where two sweeps hold the same observations.

Observations that are given twice would halve the variances and put the same noise into both half
sets. `jfmerge.symmetry` finds the matching sweeps, and this module chooses the one that stays.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np

from jfmerge.errors import InputError
from jfmerge.records.arrays import I32, I64, Mask
from jfmerge.records.rows import Notice, listed
from jfmerge.records.sweep import Recording, Sweep, frame_offsets, part_of_frames, sweep_label
from jfmerge.scaling.frames import frame_ranges
from jfmerge.symmetry.duplicates import Match
from jfmerge.symmetry.weak_pairs import frame_ratio, has_frames

NO_COPY = -1
# Shares of a copy's fulls that the other sweep lacks. Above the first, as when the copy reaches a
# higher resolution, it may be the one to keep. Above the second the job is refused.
_CLEARLY_MORE, _MAX_LOST = 0.05, 0.15
# Empty frames are a hole in a sweep if this many rows would be expected on either side.
_ROWS_TO_MISS = 20
# A smaller share of a sweep's rows is only two programs' choice of the first and last frame.
_MIN_REST = 0.01


def copied_frames(
    matches: Sequence[Match], sweeps: Sequence[Sweep], rows: I64, sampled: I32, in_use: Mask
) -> I32:
    """Returns, for each frame of the job, the sweep whose observations it repeats, or `NO_COPY`.

    `rows` counts the input's rows by frame, `in_use` marks the frames that may still be merged, and
    `sampled` has the frame of each full of the sample. A frame is left out only for one that stays.
    Raises InputError if both sweeps would lose many observations.
    """
    offsets, in_use = frame_offsets(sweeps), in_use.copy()
    own = list(map(slice, offsets, offsets[1:]))
    original = np.full(len(rows), NO_COPY, np.int32)
    by_frame = np.argsort(sampled, kind="stable")
    fulls_of = np.split(by_frame, np.searchsorted(sampled, offsets[1:-1], sorter=by_frame))
    matches_of = defaultdict(list)
    for match in matches:
        matches_of[match.one].append(match)
        matches_of[match.other].append(match)

    def repeated(match: Match, copy: int, of: int) -> Mask:
        """The frames of one sweep of the match that the other has too."""
        if match.shift is None:
            return in_use[own[copy]] & in_use[own[of]].any()
        ratio = frame_ratio(sweeps[of].oscillation, sweeps[copy].oscillation)
        along = np.arange(sweeps[copy].frames) + 0.5
        there = along * ratio + (match.shift if of == match.one else -match.shift * ratio)
        covered = np.pad(_without_holes(rows[own[of]]) & in_use[own[of]], 1)
        frame = np.clip(np.floor(there), -1, sweeps[of].frames).astype(np.int64)
        return in_use[own[copy]] & covered[frame + 1]

    def merit(number: int) -> tuple[int, ...]:
        sweep = sweeps[number]
        kind = has_frames(sweep), sweep.recording != Recording.FULLS, sweep.geometry is not None
        return (
            not sweep.friedel_mates_lost,
            *kind,
            int(rows[own[number]].sum()),
            not sweep.scaled,
            -number,
        )

    def lost(copy: int, frames: Mask) -> float:
        """The part of its fulls on these frames that none of its remaining copies has."""
        alone = at_stake = fulls_of[copy][frames[sampled[fulls_of[copy]] - offsets[copy]]]
        for each in matches_of[copy]:
            if in_use[own[each.one + each.other - copy]].any():
                alone = np.intersect1d(alone, each.alone, assume_unique=True)
        return len(alone) / max(len(at_stake), 1)

    for match in matches:
        better, worse = sorted((match.one, match.other), key=merit, reverse=True)
        frames = {n: repeated(match, n, of) for n, of in ((better, worse), (worse, better))}
        if not all(each.any() for each in frames.values()):
            continue
        if (loss := lost(worse, frames[worse])) > _CLEARLY_MORE:
            if (other_loss := lost(better, frames[better])) < loss:
                better, worse, loss = worse, better, other_loss
            if loss > _MAX_LOST:
                raise InputError(
                    f"{sweep_label(sweeps, match.one)} and {sweep_label(sweeps, match.other)} "
                    "repeat some observations, but each also has many that the other lacks; give "
                    "one file with all of them, or leave the shared frames out of one with "
                    "--exclude"
                )
        copied, rest = frames[worse], in_use[own[worse]] & ~frames[worse]
        if rows[own[worse]][rest].sum() <= _MIN_REST * rows[own[worse]].sum():
            copied = copied | rest
        original[own[worse]][copied] = better
        in_use[own[worse]][copied] = False
    return original


def copy_notices(original: I32, sweeps: Sequence[Sweep]) -> Iterator[Notice]:
    """Yields the warning `identical_inputs`, if `original` marks any frame as a copy."""
    offsets, findings = frame_offsets(sweeps), []
    for copy in dict.fromkeys(part_of_frames(offsets)[original != NO_COPY].tolist()):
        own = original[offsets[copy] : offsets[copy + 1]]
        frames = own != NO_COPY
        ranges = [f"{each.first}-{each.last}" for each in frame_ranges([sweeps[copy]], frames)]
        part = "" if frames.sum() == sweeps[copy].frames else f"on frames {listed(ranges)}, "
        originals = listed((sweep_label(sweeps, n) for n in np.unique(own[frames])), " and ")
        findings.append(f"{part}{sweep_label(sweeps, copy)} is left out as a copy of {originals}")
    if findings:
        yield Notice("identical_inputs", f"{listed(findings, '; ')}: the observations are the same")


def _without_holes(rows: I64) -> Mask:
    """Marks the frames that have rows, or have none only because the sweep is sparse."""
    reach = int(_ROWS_TO_MISS * len(rows) / max(rows.sum(), 1))
    before, frame = np.concatenate([[0], np.cumsum(rows)]), np.arange(len(rows))
    return before[np.minimum(frame + reach + 1, len(rows))] > before[np.maximum(frame - reach, 0)]
