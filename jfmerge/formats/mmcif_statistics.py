"""Merging statistics under the names and in the units of the PDBx/mmCIF dictionary."""

from collections.abc import Sequence
from math import inf
from typing import NamedTuple

from jfmerge.formats.exported_set import Statistics

Row = dict[str, str]


class _Item(NamedTuple):
    ours: str
    overall: str
    shell: str
    places: int
    factor: float = 1
    above: float = -inf
    below: float = inf
    """The dictionary's open range. A figure outside it, as of pure noise, is written as unknown."""


_ITEMS = (
    _Item("d_min", "d_resolution_high", "d_res_high", 3),
    _Item("d_max", "d_resolution_low", "d_res_low", 3),
    _Item("observations", "pdbx_number_measured_all", "number_measured_all", 0),
    _Item("unique", "number_obs", "number_unique_obs", 0),
    _Item("completeness", "percent_possible_obs", "percent_possible_all", 2, 100),
    _Item("multiplicity", "pdbx_redundancy", "pdbx_redundancy", 2),
    _Item("i_over_sigma", "pdbx_netI_over_sigmaI", "meanI_over_sigI_obs", 2),
    _Item("r_merge", "pdbx_Rmerge_I_obs", "Rmerge_I_obs", 4, above=0, below=145),
    _Item("r_meas", "pdbx_Rrim_I_all", "pdbx_Rrim_I_all", 4, above=0),
    _Item("r_pim", "pdbx_Rpim_I_all", "pdbx_Rpim_I_all", 4, above=0),
    _Item("cc_half", "pdbx_CC_half", "pdbx_CC_half", 4, above=0),
    _Item("cc_star", "pdbx_CC_star", "pdbx_CC_star", 4),
    _Item("cc_anom", "pdbx_CC_half_anomalous", "pdbx_CC_half_anomalous", 4),
    _Item("anomalous_multiplicity", "pdbx_redundancy_anomalous", "pdbx_redundancy_anomalous", 2),
    _Item(
        "anomalous_completeness",
        "pdbx_percent_possible_anomalous",
        "pdbx_percent_possible_anomalous",
        2,
        100,
    ),
)
_OVERALL_BELOW = {"r_merge": 10.0, "r_meas": 5.0}


def overall_row(overall: Statistics) -> Row:
    """For `_reflns`."""
    items = (item._replace(below=_OVERALL_BELOW.get(item.ours, item.below)) for item in _ITEMS)
    return {item.overall: _text(item, overall) for item in items}


def shell_rows(shells: Sequence[Statistics]) -> list[Row]:
    """For `_reflns_shell`."""
    return [{item.shell: _text(item, shell) for item in _ITEMS} for shell in shells]


def _text(item: _Item, statistics: Statistics) -> str:
    if (value := statistics[item.ours]) is None:
        return "?"
    text = f"{item.factor * value:.{item.places}f}"
    return text if item.above < float(text) < item.below else "?"
