"""The polarisation that INTEGRATE.HKL leaves for a later program to apply."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from jfmerge.formats.assumed_polarisation import assumed_fraction
from jfmerge.formats.file_content import UnusableError, blamed_on, file_like, read_text
from jfmerge.formats.sweep_checks import unit
from jfmerge.formats.xds_text import Keywords
from jfmerge.records import limits
from jfmerge.records.arrays import F32, F64
from jfmerge.records.source import Notice

_DEFAULT_NORMAL = (0.0, 1.0, 0.0)


@dataclass(frozen=True, eq=False)
class Polarisation:
    fraction: float
    """The share of the beam whose electric vector lies in the plane with this normal."""
    normal: F64

    def unpolarised_over_true(self, columns: dict[str, F32]) -> F64:
        """P₀ / P, from the polar angles that each line gives for both beams (Kabsch, 2010)."""
        incident = _direction(columns["ALF0"], columns["BET0"])
        diffracted = _direction(columns["ALF1"], columns["BET1"])
        in_plane = _cross(incident, self.normal)
        in_plane /= np.sqrt(_dot(in_plane, in_plane))
        true = (
            1
            - self.fraction * _dot(diffracted, in_plane) ** 2
            - (1 - self.fraction) * _dot(diffracted, _cross(in_plane, incident)) ** 2
        )
        return (1 + _dot(incident, diffracted) ** 2) / 2 / true


def xds_inp_beside(path: Path) -> Path | None:
    return file_like(path.with_name("XDS.INP"))


def find_polarisation(
    path: Path, given: float | None, wavelength: float, beam: F64 | None
) -> tuple[Polarisation | None, list[Notice]]:
    """The option where it is given, else XDS.INP, else a default with a notice.

    None where XDS.INP asks for no correction, as it does by a negative fraction.
    """
    fraction, normal = given, None
    if xds_inp := xds_inp_beside(path):
        with blamed_on(xds_inp):
            keywords = _read_xds_inp(xds_inp)
            normal = keywords.numbers("POLARIZATION_PLANE_NORMAL", 3)
            if fraction is None and "FRACTION_OF_POLARIZATION" in keywords:
                fraction = keywords.number("FRACTION_OF_POLARIZATION", 0)
                if fraction < 0:
                    return None, []
                # XDS makes no correction for these either, but they are more often percentages.
                if fraction > 1:
                    raise UnusableError(
                        f"FRACTION_OF_POLARIZATION={fraction} is above 1; "
                        "write a fraction, or a negative number for no correction"
                    )
    normal = unit(_DEFAULT_NORMAL if normal is None else normal)
    if not abs(normal @ unit((0, 0, 1) if beam is None else beam)) < 0.9:
        raise UnusableError(
            "the normal of the polarisation plane is not across the beam; "
            "set POLARIZATION_PLANE_NORMAL in XDS.INP beside the file"
        )
    if fraction is not None:
        return Polarisation(fraction, normal), []
    fraction = assumed_fraction(wavelength)
    message = (
        f"{path.name}: neither an option nor XDS.INP beside the file gives the polarisation, "
        f"so a fraction of {fraction} is assumed"
    )
    return Polarisation(fraction, normal), [Notice("polarisation_assumed", message)]


def _read_xds_inp(path: Path) -> Keywords:
    keywords = Keywords()
    for line in read_text(path, limits.SETTINGS_BYTES).split("\n"):
        keywords.read(line.partition("!")[0])
    return keywords


def _direction(azimuth: F32, polar: F32) -> F64:
    """(3, rows): NumPy is several times as slow along a short last axis."""
    alpha, beta = np.radians(azimuth, dtype=np.float64), np.radians(polar, dtype=np.float64)
    sine = np.sin(beta)
    return np.array([sine * np.cos(alpha), sine * np.sin(alpha), np.cos(beta)])


def _dot(a: F64, b: F64) -> F64:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


def _cross(a: F64, b: F64) -> F64:
    return np.array([a[n - 2] * b[n - 1] - a[n - 1] * b[n - 2] for n in range(3)])
