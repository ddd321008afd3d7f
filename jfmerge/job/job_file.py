"""A job written down in TOML: `inputs`, `output` and any option."""

import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jfmerge.errors import InputError

_PATH_OPTIONS = {"tls", "frames", "mask", "pixel_mask", "reference", "model", "pae"}


@dataclass(frozen=True)
class JobFile:
    inputs: list[Path]
    output: Path | None
    options: dict[str, Any]


def is_job_file(path: Path) -> bool:
    return path.suffix.lower() == ".toml"


def read_options_file(path: Path) -> dict[str, Any]:
    """Paths among the options are relative to its own folder."""
    try:
        content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from error
    except ValueError as error:
        raise InputError(f"{path}: not a TOML file: {error}") from error
    options = {name.lower().replace("-", "_"): value for name, value in content.items()}
    for name in options.keys() & _PATH_OPTIONS:
        options[name] = _beside(path, options[name])
    return options


def _beside(file: Path, value: Any) -> Any:
    if isinstance(value, list):
        return [_beside(file, item) for item in value]
    return file.parent / Path(value).expanduser() if isinstance(value, str) else value


def read_job_file(path: Path) -> JobFile:
    """Paths in it are relative to its own folder."""
    options = read_options_file(path)
    inputs, output = options.pop("inputs", None), options.pop("output", None)
    names = [inputs] if isinstance(inputs, str) else inputs
    if not (isinstance(names, list) and names and all(isinstance(name, str) for name in names)):
        raise InputError(f'{path}: name the reflection files, as in inputs = ["XDS_ASCII.HKL"]')
    if not isinstance(output, str | None):
        raise InputError(f"{path}: output must be the name of a folder, not {output!r}")
    folder = path.parent
    return JobFile(
        [folder / Path(name).expanduser() for name in names],
        None if output is None else folder / Path(output).expanduser(),
        options,
    )
