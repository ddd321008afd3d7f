"""What the readers share for turning a file's columns into rows.

This module casts columns, divides out factors that a file has applied, sorts rows and cuts them
into pieces. It also recognises the lists that need care: Laue data, and indices that are merged or
reduced by symmetry.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import gemmi
import numpy as np
from numpy.typing import NDArray

from jfmerge.formats.checks import whole_numbers
from jfmerge.formats.files import UnusableError
from jfmerge.records import limits
from jfmerge.records.arrays import F32, I64, Mask
from jfmerge.records.rows import COLUMNS, PIECE_ROWS, Notice, Piece, Rows, take_rows
from jfmerge.store.bulk_io import map_in_threads, map_slices

INVALID = "invalid"
REJECTED_BY_INTEGRATOR = "rejected_by_integrator"

_NAMES = {"h": "index", "k": "index", "l": "index", "frame": "frame number"}
_MEASURED = ("intensity", "sigma", "profile_intensity", "profile_sigma")

MOST_WAVELENGTHS = 10
"""A column with more distinct values than this does not list the wavelengths of data sets."""
# The relative spread of wavelengths: 0.0002 after a monochromator, 0.01 in a narrow pink beam.
_MONOCHROMATIC_SPREAD = 0.002

INDICES_REDUCED = "indices_reduced"
FRIEDEL_MATES_LOST = "friedel_mates_lost"

# A sweep that holds the Friedel mates of this fraction of its reflections also measures some twice.
_MOST_MATES = 0.8
# A sweep that is too short to hold equivalents repeats the index of fewer of its rows than this.
_MANY_REPEATS = 0.05
_LEAST_INDICES = 20
_SAMPLE = 50_000


def typed_rows(columns: Rows) -> Rows:
    """Returns contiguous columns of the types that `records.rows.COLUMNS` gives them."""
    return {
        name: np.ascontiguousarray(values, COLUMNS[name])
        if COLUMNS[name] is np.float32
        else whole_numbers(values, COLUMNS[name], _NAMES.get(name, name))
        for name, values in columns.items()
    }


def rows_by_slices(convert: Callable[[slice], Rows], count: int) -> Rows:
    """Returns so many typed rows, of which `convert` makes each slice, on several threads."""
    rows: Rows = {}

    def fill(part: slice) -> None:
        for name, values in convert(part).items():
            column = rows.get(name)
            if column is None:
                column = rows.setdefault(name, np.empty(count, COLUMNS[name]))
            is_cast = column.dtype.kind == "f"
            column[part] = values if is_cast else typed_rows({name: values})[name]

    map_slices(fill, count)
    return rows


def applied_factor(values: NDArray[Any]) -> F32:
    """Returns a factor that the file has applied, with 1 in place of any impossible value."""
    return np.where((values > 1e-12) & (values < 1e12), values, 1).astype(np.float32)


def plausible_partiality(values: NDArray[Any]) -> F32:
    """Returns the partiality of extrapolated fulls, with 1 in place of any outside 0 to 1."""
    return np.where((values > 0) & (values < 1), values, 1).astype(np.float32)


def to_detector_units(rows: Rows, factor: NDArray[Any]) -> None:
    """Divides every intensity and sigma in `rows` by a factor that the file had applied."""
    for name in _MEASURED:
        if name in rows:
            rows[name] = rows[name] / factor


def pieces_by_sweep(rows: Rows, sweep: NDArray[Any], dropped: Mapping[str, int]) -> Iterator[Piece]:
    """Yields the rows in pieces of one sweep each, and of at most PIECE_ROWS.

    The first piece, which may be empty, carries the counts of `dropped` rows.
    """
    counts = {reason: int(count) for reason, count in dropped.items() if count}
    if len(sweep) == 0:
        yield Piece(0, rows, counts)
        return
    if (sweep[1:] < sweep[:-1]).any():
        order = np.argsort(sweep, kind="stable")
        rows, sweep = take_rows(rows, order), sweep[order]
    edges = [0, *(np.flatnonzero(sweep[1:] != sweep[:-1]) + 1).tolist(), len(sweep)]
    for first, stop in pairwise(edges):
        for start in range(first, stop, PIECE_ROWS):
            part = take_rows(rows, slice(start, min(start + PIECE_ROWS, stop)))
            yield Piece(int(sweep[first]), part, counts)
            counts = {}


def sorting_order(*keys: NDArray[Any]) -> I64:
    """Returns the order of a stable sort by integer keys, the first key being the most significant.

    The keys must fit signed 64-bit integers. They are packed into one where they fit, which sorts
    much faster than `np.lexsort`.
    """
    rows = len(keys[0])
    if rows == 0:
        return np.zeros(0, np.int64)
    ends = map_in_threads(lambda key: (int(key.min()), int(key.max())), keys, rows)
    widths = [(high - low).bit_length() for low, high in ends]
    if sum(widths) > 63:
        return np.lexsort(keys[::-1])
    # With the row's number in the lowest bits no two are equal, and NumPy's fastest sort will do.
    row_bits = rows.bit_length() if sum(widths) + rows.bit_length() <= 63 else 0
    packed = np.empty(rows, np.int64)

    def pack(part: slice) -> bool:
        """Returns whether these rows are in order."""
        own = np.zeros(part.stop - part.start, np.int64)
        for key, (low, _), width in zip(keys, ends, widths, strict=True):
            if width:
                own <<= width
                own += key[part]
                own -= low
        if row_bits:
            own <<= row_bits
            own += np.arange(part.start, part.stop)
        packed[part] = own
        return bool((own[1:] >= own[:-1]).all())

    parts = map_slices(lambda part: (pack(part), part.start), rows)
    if all(is_sorted and packed[at] >= packed[max(at - 1, 0)] for is_sorted, at in parts):
        return np.arange(rows)
    if not row_bits:
        return np.argsort(packed, kind="stable")
    packed.sort()
    packed &= (1 << row_bits) - 1
    return packed


def sorted_groups(*keys: NDArray[Any]) -> tuple[I64, Mask]:
    """Returns `sorting_order`, and which rows in that order differ in a key from the one before."""
    order = sorting_order(*keys)
    is_first = np.zeros(len(order), bool)
    is_first[:1] = True

    def mark(part: slice) -> None:
        rows = order[part.start : part.stop + 1]
        for key in keys:
            in_order = key[rows]
            is_first[part.start + 1 : part.stop + 1] |= in_order[1:] != in_order[:-1]

    map_slices(mark, len(order))
    return order, is_first


# Laue data


def laue_error(evidence: str) -> UnusableError:
    """Returns the error that refuses Laue data, in which each reflection has its own wavelength."""
    return UnusableError(f"these are Laue data ({evidence}), not monochromatic rotation data")


def refuse_wavelength_by_row(wavelength: NDArray[Any], frame: NDArray[Any], column: str) -> None:
    """Refuses wavelengths that differ within frames, as Laue data.

    One value for each frame is accepted.
    """
    known = np.isfinite(frame) & np.isfinite(wavelength) & (wavelength > 0)
    wavelength, frame = wavelength[known], frame[known]
    order = np.lexsort((wavelength, frame))
    _, first, count = np.unique(frame[order], return_index=True, return_counts=True)
    shortest, longest = wavelength[order[first]], wavelength[order[first + count - 1]]
    varies = longest > shortest * (1 + _MONOCHROMATIC_SPREAD)
    if count[varies].sum() > count[count > 1].sum() / 2:
        span = f"{wavelength.min():.4g} to {wavelength.max():.4g} Å"
        raise laue_error(f"{column} gives each reflection its own wavelength, from {span}")


# Merged and reduced indices


@dataclass(frozen=True, kw_only=True)
class IndexSurvey:
    """What a list of indices shows about being merged, or reduced by symmetry."""

    distinct: int
    repeats: float
    """The fraction of the rows whose index an earlier row has too."""
    mates: float
    """The fraction of the distinct indices whose Friedel mate is listed."""
    one_sided: bool
    """Whether one of h, k and l is never negative, as in every usual asymmetric unit."""
    unused_rotations: int
    """The number of the group's rotations that relate no two indices but Friedel mates."""
    rotations: int
    """The number of the group's rotations, without the identity."""

    @property
    def lacks_equivalents(self) -> bool:
        """Whether the group has rotations, but none of them relates two listed indices."""
        return self.unused_rotations == self.rotations > 0

    @property
    def fills_unit(self) -> bool:
        """Whether the indices lie as in an asymmetric unit, with or without their Friedel mates."""
        return self.one_sided or self.mates > _MOST_MATES

    @property
    def lost_mates(self) -> bool:
        """Whether the indices were reduced so that I(+) and I(−) can no longer be told apart."""
        return self._many_repeat and self.one_sided and self.mates == 0

    @property
    def is_reduced(self) -> bool:
        """Whether unmerged indices have been moved into an asymmetric unit."""
        # Several passes over a narrow wedge also repeat indices, but hold few Friedel mates.
        in_unit = self.lacks_equivalents and (self.one_sided or self.mates > 0.5)
        return self.lost_mates or (self._many_repeat and in_unit)

    @property
    def _many_repeat(self) -> bool:
        return self.distinct >= _LEAST_INDICES and self.repeats > _MANY_REPEATS

    def notices(self, path: Path) -> tuple[Notice, ...]:
        """Returns the warnings for reduced indices and for lost Friedel mates, where they apply."""
        reduced = Notice(
            INDICES_REDUCED,
            f"{path.name}: the indices are reduced to the asymmetric unit and the measured ones "
            "are lost, so the file's symmetry cannot be tested and its geometry is not used",
        )
        mates = Notice(
            FRIEDEL_MATES_LOST,
            f"{path.name}: I(+) and I(-) cannot be told apart, so a data set with these rows has "
            "no anomalous data",
        )
        return (reduced,) * self.is_reduced + (mates,) * self.lost_mates


def survey_indices(hkl: NDArray[Any], operations: gemmi.GroupOps | None) -> IndexSurvey:
    """Returns the survey of (rows, 3) indices, with at least one row, under a
    group's operations.
    """
    limits.check_indices(hkl)
    # The key is linear in the index, so that of a Friedel mate is its negative.
    weights = (4 * limits.INDEX.most + 1) ** np.arange(3, dtype=np.int64)
    keys, first = np.unique(hkl @ weights, return_index=True)
    sample = hkl[first[:: 1 + len(first) // _SAMPLE]].astype(np.int64)
    own = sample @ weights

    def is_listed(wanted: I64) -> Mask:
        return keys[np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)] == wanted

    proper = [op for op in operations.sym_ops[1:] if op.det_rot() > 0] if operations else []
    unused = 0
    for operator in proper:
        turned = sample @ (np.array(operator.rot) // operator.DEN @ weights)
        unused += not is_listed(turned[np.abs(turned) != np.abs(own)]).any()
    return IndexSurvey(
        distinct=len(keys),
        repeats=1 - len(keys) / len(hkl),
        mates=float((is_listed(-own) & (own != 0)).mean()),
        one_sided=bool((hkl.min(axis=0) >= 0).any()),
        unused_rotations=unused,
        rotations=len(proper),
    )
