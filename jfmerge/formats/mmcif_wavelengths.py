"""The wavelength of a sweep, from whichever of its several places an mmCIF file uses."""

import re
from collections.abc import Sequence
from functools import cached_property

import gemmi
import numpy as np

from jfmerge.formats import cif_file
from jfmerge.formats.file_content import UnusableError
from jfmerge.formats.laue import laue_data
from jfmerge.records.source import listed
from jfmerge.records.sweep import wavelength_gaps

_LISTS = (
    ("_diffrn_source", "pdbx_wavelength_list"),
    ("_diffrn_source", "pdbx_wavelength"),
    ("_diffrn_radiation", "pdbx_wavelength_list"),
    ("_diffrn_radiation", "pdbx_wavelength"),
)
_LAUE_MARKS = {"pdbx_monochromatic_or_laue_m_l": "L", "pdbx_diffrn_protocol": "LAUE"}
_NUMBER = r"(?:\d+\.?\d*|\.\d+)"
_RANGE = re.compile(rf"(?<![\d.])({_NUMBER})\s*(?:-|to)\s*({_NUMBER})", re.IGNORECASE)
_LEAST_LAUE_RANGE = 0.01
_LONGEST_LIST = 100_000


class Wavelengths:
    """What one block says of wavelengths."""

    def __init__(self, block: gemmi.cif.Block) -> None:
        self._block = block

    def of_identifier(self, wavelength_id: str) -> float:
        """0 where the block does not define it."""
        return self._by_id.get(wavelength_id, 0.0)

    def named(self, diffrn_id: str, wavelength_id: str) -> list[float]:
        """The wavelengths that the block links to either identifier. Empty if there are none."""
        own = wavelength_id if wavelength_id in self._by_id else self._links.get(diffrn_id, "")
        if own in self._by_id:
            return [self._by_id[own]]
        return _chosen(self._lists.get(diffrn_id, []), wavelength_id)

    def unnamed(self, wavelength_id: str) -> list[float]:
        """All of the block's, for rows whose identifiers it does not know."""
        values = [value for each in self._lists.values() for value in each]
        return list(self._by_id.values()) or _chosen(values, wavelength_id)

    def refuse_laue(self, diffrn_id: str) -> None:
        for item, marks in self._laue_marks.items():
            if marks.get(diffrn_id, marks.get("", "")).strip().upper() == _LAUE_MARKS[item]:
                raise laue_data(f"_diffrn_radiation.{item} says so")
        # Beside one stated wavelength, a range is what the source can be tuned to.
        for texts in self._list_texts if len(self._by_id) != 1 else ():
            if found := _RANGE.search(texts.get(diffrn_id, texts.get("", ""))):
                shortest, longest = sorted(map(float, found.groups()))
                if longest > shortest * (1 + _LEAST_LAUE_RANGE):
                    raise laue_data(f"the wavelengths range from {shortest:g} to {longest:g} Å")

    @cached_property
    def _by_id(self) -> dict[str, float]:
        texts = self._table("_diffrn_radiation_wavelength", "id", "wavelength")
        values = {name: gemmi.cif.as_number(text) for name, text in texts.items()}
        return {name: value for name, value in values.items() if value > 0}

    @cached_property
    def _links(self) -> dict[str, str]:
        return self._table("_diffrn_radiation", "diffrn_id", "wavelength_id")

    @cached_property
    def _laue_marks(self) -> dict[str, dict[str, str]]:
        return {item: self._table("_diffrn_radiation", "diffrn_id", item) for item in _LAUE_MARKS}

    @cached_property
    def _list_texts(self) -> list[dict[str, str]]:
        return [self._table(category, "diffrn_id", item) for category, item in _LISTS]

    @cached_property
    def _lists(self) -> dict[str, list[float]]:
        lists: dict[str, list[float]] = {}
        for texts in self._list_texts:
            for diffrn_id, text in texts.items():
                if re.search(r"(?<![\d.])\d,\d{2,}(?![\d.])", text):
                    raise UnusableError(f"the wavelength {text[:40]!r} has a decimal comma")
                # A number in brackets is a standard uncertainty.
                words = re.findall(rf"{_NUMBER}(?:[eE][-+]?\d+)?", re.sub(r"\(\d+\)", "", text))
                if values := [value for value in map(float, words) if value > 0]:
                    lists.setdefault(diffrn_id, values)
        return lists

    def _table(self, category: str, key: str, item: str) -> dict[str, str]:
        """By key, which is empty where the category lacks it."""
        values = cif_file.texts(self._block, f"{category}.{item}")
        keys = cif_file.texts(self._block, f"{category}.{key}")
        if len(keys) != len(values):
            keys = [""] if len(values) == 1 else [str(n + 1) for n in range(len(values))]
        return {name: text[:_LONGEST_LIST] for name, text in zip(keys, values, strict=True)}


def find_wavelength(
    blocks: Sequence[Wavelengths], diffrn_id: str, wavelength_id: str, average: bool
) -> float:
    """For rows of the first block, or 0. The others may hold what it leaves unsaid."""
    own, *others = blocks
    values = own.named(diffrn_id, wavelength_id) or own.unnamed(wavelength_id)
    for block in others:
        values = values or block.named(diffrn_id, wavelength_id)
    for block in others:
        values = values or block.unnamed(wavelength_id)
    distinct = np.unique(values or [0.0])
    if wavelength_gaps(distinct).any() and not average:
        raise UnusableError(
            f"it lists the wavelengths {listed(f'{each:g}' for each in distinct)} Å, but not which "
            "reflection has which; give the integration's own files or one mmCIF file for each "
            "wavelength, or merge them as one with --average-wavelengths"
        )
    return float(np.median(distinct))


def _chosen(values: list[float], wavelength_id: str) -> list[float]:
    """Where no table defines the wavelength_id of the rows, it counts through the list."""
    counts = wavelength_id.isdecimal() and len(wavelength_id) < 9
    at = int(wavelength_id) - 1 if counts else -1
    return values[at : at + 1] if 0 <= at < len(values) else values
