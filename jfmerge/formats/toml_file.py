"""Files of settings: TOML without tables, with keys in any case and with - or _."""

import re
import tomllib
from pathlib import Path
from typing import Any

from jfmerge.formats.file_content import UnusableError, blamed_on, read_text
from jfmerge.records import limits


def read_toml(path: Path) -> dict[str, Any]:
    with blamed_on(path):
        if path.is_char_device():
            raise UnusableError("this is a device; give a regular file")
        text = read_text(path, limits.SETTINGS_BYTES)
        try:
            content = tomllib.loads(text)
        except (ValueError, RecursionError) as error:
            raise UnusableError(f"not a TOML file: {error}{_advice(text, error)}") from error
        values: dict[str, Any] = {}
        for written, value in content.items():
            if isinstance(value, dict):
                raise UnusableError(f"{written!r} is a table; write its keys without a heading")
            if (name := written.strip().lower().replace("-", "_")) in values:
                raise UnusableError(f"{name} is given twice")
            values[name] = value
        return values


def _advice(text: str, error: Exception) -> str:
    if not (place := re.search(r"at line (\d+)", str(error))):
        return ""
    line = text.split("\n")[int(place[1]) - 1].strip()[:120]
    if "\xa0" in line:
        return f": {line!r}; type a plain space for the no-break one"
    if "\\" in line:
        return f": {line!r}; write a path with /, or in single quotes"
    return f": {line!r}; write key = value, with text in straight quotes, and true in lower case"
