"""The files that a name stands for: itself, a folder's, or those that match a pattern."""

import glob
import re
from pathlib import Path

from jfmerge.errors import InputError
from jfmerge.formats.file_content import blamed_on


def natural_order(path: Path) -> list[tuple[str, int]]:
    """A sort key that puts frame 9 before frame 10."""
    parts = re.findall(r"([^0-9]*)([0-9]*)", str(path))
    return [(text, int(digits or -1)) for text, digits in parts]


def template_of(path: Path) -> str:
    """The name with # for the frame number: its last digits, apart from those of .h5 or .bz2."""
    found = re.fullmatch(r"(.*?)([0-9]+)([^0-9]*(?i:\.h5|\.bz2)?)", path.name)
    return f"{found[1]}#{found[3]}" if found else path.name


def folder_files(folder: Path) -> list[Path]:
    with blamed_on(folder):
        found = [x for x in folder.iterdir() if not x.name.startswith(".") and x.is_file()]
    return sorted(found, key=natural_order)


def matching_files(path: Path) -> list[Path]:
    """The file of this name, or those that match it as a glob in which # is a digit."""
    with blamed_on(path):
        if path.exists():
            return [path]
    if not re.search(r"[*?#\[]", path.name if path.parent.is_dir() else str(path)):
        raise InputError(f"{path}: no such file")
    # A folder that exists is meant literally, whatever characters its name has.
    folder = glob.escape(str(path.parent)) if path.parent.is_dir() else str(path.parent)
    pattern = f"{folder}/{path.name.replace('#', '[0-9]')}"
    if not (found := [Path(name) for name in glob.glob(pattern) if Path(name).is_file()]):  # noqa: PTH207
        raise InputError(f"{path}: no file matches this pattern")
    return found
