"""For kernels: blending summed and profile-fitted intensities."""

from math import isfinite, nan

from jfmerge.compute.kernel import value_or
from jfmerge.records.arrays import I32
from jfmerge.scaling.events import InputRows


def profile_share(intensity: float, variance: float, crossover: float) -> float:
    """For kernels. Profile fitting is more precise for weak spots, summation truer for strong."""
    if intensity <= 0.0 or variance <= 0.0:
        return 1.0
    strength = intensity * intensity / (variance * crossover * crossover)
    return 1.0 / (1.0 + strength * strength * strength)


def event_profile_share(
    rows: InputRows, order: I32, first: int, stop: int, blend_strength: float
) -> float:
    if rows.profile_intensity.size == 0 or blend_strength == 0.0:
        return 0.0
    counts = 0.0
    variance = 0.0
    for at in range(first, stop):
        value, sigma = blended(rows, int(order[at]), 0.5)
        if isfinite(value + sigma):
            counts += value
            variance += sigma * sigma
    return profile_share(counts, variance, blend_strength)


def blended(rows: InputRows, row: int, profile_share: float) -> tuple[float, float]:
    summed = float(rows.intensity[row])
    summed_sigma = float(rows.sigma[row])
    fitted = value_or(rows.profile_intensity, row, nan)
    fitted_sigma = value_or(rows.profile_sigma, row, nan)
    if not (isfinite(fitted + fitted_sigma) and fitted_sigma > 0.0):
        return summed, summed_sigma
    if not (isfinite(summed + summed_sigma) and summed_sigma > 0.0):
        return fitted, fitted_sigma
    # Both come from the same photons, so their errors add linearly.
    return (
        summed + profile_share * (fitted - summed),
        summed_sigma + profile_share * (fitted_sigma - summed_sigma),
    )
