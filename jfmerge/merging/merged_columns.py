"""The merged data as they are written: I(+) and I(−), amplitudes and new free flags."""

from math import nan, sqrt
from typing import Any, NamedTuple

import numpy as np

from jfmerge.compute.blocks import row_bytes
from jfmerge.compute.kernel import ItemKernel
from jfmerge.merging.free_flags import new_free_flags
from jfmerge.merging.french_wilson import amplitude, moment_table
from jfmerge.merging.intensities import Columns
from jfmerge.merging.merge import Mates, MergedTable
from jfmerge.merging.scaled_fulls import store_index
from jfmerge.merging.tensors import Form
from jfmerge.merging.wilson_prior import Prior, PriorCurve, expected_intensity
from jfmerge.records.arrays import F64, I16, I32, U8
from jfmerge.records.merged import MergedReflections


class _Written(NamedTuple):
    """The columns of `MergedReflections`, with `hkl` flat. The doubles come first."""

    d: F64
    intensity: F64
    sigma: F64
    intensity_plus: F64
    sigma_plus: F64
    intensity_minus: F64
    sigma_minus: F64
    amplitude: F64
    amplitude_sigma: F64
    amplitude_plus: F64
    amplitude_sigma_plus: F64
    amplitude_minus: F64
    amplitude_sigma_minus: F64
    hkl: I16
    observations: I32
    epsilon: U8
    centric: U8
    on_ice_ring: U8


class _Sent(NamedTuple):
    """The columns joined by type, since a few large copies are much faster than many."""

    doubles: F64
    hkl: I16
    observations: I32
    flags: U8
    free_flag: U8


_DOUBLES, _FLAGS = _Written._fields.index("hkl"), 3
WRITTEN_BYTES = row_bytes(_Written) + 8
"""The most bytes for each reflection that `merged_reflections` holds."""


def merged_reflections(table: MergedTable, prior: Prior, wavelength: float) -> MergedReflections:
    """Returns the table in host memory, sorted by index. Both Friedel mates share the prior."""
    device, crystal, count = table.data.device, table.data.crystal, len(table.data)
    kinds = (_DOUBLES, np.float64), (3, np.int16), (1, np.int32), (_FLAGS, np.uint8)
    joined = [device.empty(each * count, kind) for each, kind in kinds]
    out = _split(*joined)
    of_prior = device.upload_record(prior.curve), prior.form, device.upload(moment_table())
    _fill_columns(device, count, table.by_index, table.columns, table.mates, *of_prior, out)
    free_flag = new_free_flags(device, table.data.symmetry, out.hkl)
    *joined, free_flag = device.download_record(_Sent._make([*joined, free_flag]))
    out = _split(*joined)
    columns: dict[str, Any] = out._asdict() | {
        "hkl": out.hkl.reshape(-1, 3),
        "free_flag": free_flag,
        "centric": out.centric.view(bool),
        "on_ice_ring": out.on_ice_ring.view(bool),
    }
    return MergedReflections(
        space_group=crystal.space_group, cell=crystal.cell, wavelength=wavelength, **columns
    )


def _split(doubles: F64, hkl: I16, observations: I32, flags: U8) -> _Written:
    columns = *doubles.reshape(_DOUBLES, -1), hkl, observations, *flags.reshape(_FLAGS, -1)
    return _Written._make(columns)


@ItemKernel
def _fill_columns(
    j: int,
    rows: I32,
    data: Columns,
    mates: Mates,
    curve: PriorCurve,
    form: Form,
    moments: F64,
    out: _Written,
) -> None:
    u = int(rows[j])
    centric, expected = int(data.centric[u]), expected_intensity(curve, form, data, u)
    store_index(out.hkl, j, int(data.key[u]))
    out.d[j] = 1.0 / sqrt(data.inverse_d2[u])
    out.observations[j] = mates.fulls[u]
    out.epsilon[j] = data.epsilon[u]
    out.centric[j] = centric
    out.on_ice_ring[j] = data.on_ice_ring[u]

    value, sigma = _measured(data.mean, data.weight, u)
    f, sigma_f = amplitude(moments, value, sigma, expected, centric)
    out.intensity[j] = value
    out.sigma[j] = sigma
    out.amplitude[j] = f
    out.amplitude_sigma[j] = sigma_f
    if centric == 0:
        value, sigma = _measured(mates.plus, mates.plus_weight, u)
        f, sigma_f = amplitude(moments, value, sigma, expected, centric)
    out.intensity_plus[j] = value
    out.sigma_plus[j] = sigma
    out.amplitude_plus[j] = f
    out.amplitude_sigma_plus[j] = sigma_f
    if centric == 0:
        value, sigma = _measured(mates.minus, mates.minus_weight, u)
        f, sigma_f = amplitude(moments, value, sigma, expected, centric)
    out.intensity_minus[j] = value
    out.sigma_minus[j] = sigma
    out.amplitude_minus[j] = f
    out.amplitude_sigma_minus[j] = sigma_f


def _measured(mean: F64, weight: F64, u: int) -> tuple[float, float]:
    """Returns an intensity and its σ, which are NaN without fulls."""
    value, sigma = nan, nan
    if weight[u] > 0.0:
        value, sigma = float(mean[u]), 1.0 / sqrt(weight[u])
    return value, sigma
