"""What lists of jobs and of data sets share: the order of their names, and their files."""

import re
from collections.abc import Iterable

MAIN_FILES = re.compile(r"merged(_(form|w)\d.*)?\.mtz|refined\.(pdb|mtz)")
"""The files with which users go on: each wavelength and crystal form, and the refined model."""

# In the order of their use. The main file of each kind comes before its variants.
_FILE_ORDER = re.compile(
    r"(report\.html)|(merged\.mtz)|(merged_(?:form|w)\d.*\.mtz)|(merged_.*\.mtz)"
    r"|(refined\.pdb)|(refined\.mtz)|(refined.*)|(placed.*|phased.*|partial.*)|(unmerged.*\.mtz)"
    r"|(?!candidate_|mask|summary\.json|jfmerge\.log)(.*)|(candidate_.*|mask.*)|(summary.*)|(.*)"
)


def in_order_of_use(files: Iterable[str]) -> list[str]:
    """Returns the names of a job's files, with those that users most often want first."""

    def rank(name: str) -> tuple[int, list[str]]:
        found = _FILE_ORDER.fullmatch(name)
        return (found and found.lastindex) or 0, natural_key(name)

    return sorted(set(files), key=rank)


def natural_key(text: str) -> list[str]:
    """Returns a sort key that disregards case, and puts x9 before x10."""
    parts = re.split(r"([0-9]+)", text.casefold())
    return [part.zfill(20) if n % 2 else part for n, part in enumerate(parts)]
