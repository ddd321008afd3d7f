"""The polarisation to assume where a file does not state it."""

from jfmerge.records.detector import DEFAULT_POLARISATION

_UNPOLARISED = 0.5
# Kα of Cr, Cu (also its Kα1 alone), Ga, Mo and Ag in Å: the sources of laboratory diffractometers.
_ANODE_LINES = (2.2910, 1.5418, 1.5406, 1.3414, 0.7107, 0.5609)
_LONGEST_ELECTRON_WAVELENGTH = 0.1


def assumed_fraction(wavelength: float) -> float:
    """XDS's fraction of polarisation for the kind of source that has this wavelength in Å."""
    laboratory = any(abs(wavelength - line) < 3e-4 for line in _ANODE_LINES)
    electrons = 0 < wavelength < _LONGEST_ELECTRON_WAVELENGTH
    return _UNPOLARISED if laboratory or electrons else DEFAULT_POLARISATION
