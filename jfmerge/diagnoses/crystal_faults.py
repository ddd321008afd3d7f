"""The diagnoses that rest on Wilson's statistics, each allowing for those before it."""

from dataclasses import dataclass

from jfmerge.diagnoses.anisotropy import Anisotropy, find_anisotropy
from jfmerge.diagnoses.falloff import fit_falloff
from jfmerge.diagnoses.intensities import Intensities
from jfmerge.diagnoses.patterson import PattersonPeak, highest_peak
from jfmerge.diagnoses.twinning import Twinning, find_twinning
from jfmerge.diagnoses.wilson import Wilson, wilson_plot


@dataclass(frozen=True)
class CrystalFaults:
    """None stands where the data cannot say."""

    wilson: Wilson | None = None
    anisotropy: Anisotropy | None = None
    translational_symmetry: PattersonPeak | None = None
    twinning: Twinning | None = None


def examine_crystal(data: Intensities, has_twin_law: bool) -> CrystalFaults:
    falloff = fit_falloff(data)
    if falloff is None:
        return CrystalFaults()
    d_min, peak = float(data.inverse_d2.max() ** -0.5), highest_peak(data, falloff)
    return CrystalFaults(
        wilson_plot(falloff, d_min),
        find_anisotropy(falloff, d_min),
        peak,
        find_twinning(data, falloff, peak, has_twin_law),
    )
