"""Short names for files and folders, which still tell one crystal from another."""

import re
from collections import Counter
from collections.abc import Iterable

# The names of programs, of their steps and of file types, with any numbers between them.
_COMMON = re.compile(
    r"((xds(app|gui|me)?|ascii|xscale|dials|xia|dii?|multiplex|i?mosflm|aimless|pointless|truncate"
    r"|autoproc|fast.?dp|edna|data(files)?|proc(ess(ed|ing)?)?|integrated?|scaled?|(un)?merged"
    r"|partials|input|out(put)?|results?|run|sweep|store"
    r"|hkl|mtz|nxs|refl|expt|sca|cif|zarr|gz|bz|xz)[-_.\d]*+)+",
    re.IGNORECASE,
)


def is_common(name: str) -> bool:
    """Returns whether the next crystal's file or folder is likely to have this name too."""
    return bool(_COMMON.fullmatch(name))


def distinct_ends(paths: Iterable[str], folders: int = 1) -> dict[str, str]:
    """Returns for each path its shortest end that none of the others has, such as "x1/out".

    A common name keeps at least so many `folders`, and no end has common names alone. The order of
    the paths does not matter.
    """
    parts = {path: tuple(path.split("/")) for path in paths}
    ends, length = dict[str, str](), 0
    while len(ends) < len(parts):
        length += 1
        counts = Counter(own[-length:] for own in parts.values())
        for path, own in parts.items():
            end = own[-length:]
            if path not in ends and (
                length >= len(own) or (counts[end] == 1 and _is_telling(end, folders))
            ):
                ends[path] = "/".join(end)
    return ends


def _is_telling(end: tuple[str, ...], folders: int) -> bool:
    return not is_common(end[-1]) or (len(end) > folders and not all(map(is_common, end)))
