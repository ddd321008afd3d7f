"""A job as it was asked for, with its job file read and its options checked."""

import os
import shlex
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from jfmerge.errors import InputError
from jfmerge.job.job_file import is_job_file, read_job_file
from jfmerge.job.settings import Settings, make_settings
from jfmerge.records.reflections import Reflections
from jfmerge.store.reading import is_store

PathName = str | os.PathLike[str]
Inputs = PathName | Reflections | Iterable[PathName | Reflections]


@dataclass(frozen=True, eq=False)
class JobRequest:
    inputs: tuple[Path | Reflections, ...]
    output: Path | None
    settings: Settings
    command: str

    @property
    def paths(self) -> list[Path]:
        return [item for item in self.inputs if isinstance(item, Path)]

    def absolute(self) -> "JobRequest":
        """For a process with another working directory."""
        inputs = tuple(item.absolute() if isinstance(item, Path) else item for item in self.inputs)
        return replace(self, inputs=inputs, output=self.output and self.output.resolve())


def make_request(inputs: Inputs, output: PathName | None, options: Mapping[str, Any]) -> JobRequest:
    items = listed_inputs(inputs)
    if job_files := [item for item in items if isinstance(item, Path) and is_job_file(item)]:
        if len(items) > 1:
            raise InputError(f"{job_files[0]}: a job file must be the only input")
        job = read_job_file(job_files[0])
        items, output = [*job.inputs], output or job.output
        given = {name: value for name, value in options.items() if value is not None}
        # A place named here replaces the file's, instead of contradicting it.
        if given.keys() & {"workers", "scheduler"}:
            given = {"workers": None, "scheduler": None} | given
        options = job.options | given
    settings = make_settings(options)
    if output is not None and is_store(Path(output)):
        raise InputError(f"{output}: a store, not a folder for results")
    folder = None if output is None else Path(output)
    return JobRequest(tuple(items), folder, settings, shlex.join(sys.argv))


def listed_inputs(inputs: Inputs) -> list[Path | Reflections]:
    single = isinstance(inputs, str | os.PathLike | Reflections) or not isinstance(inputs, Iterable)
    items: list[Any] = [inputs] if single else list(inputs)  # type: ignore[arg-type]
    for item in items:
        if not isinstance(item, str | os.PathLike | Reflections):
            raise InputError(f"an input must be a path or Reflections, not {type(item).__name__}")
    if not items:
        raise InputError("no input was given")
    return [item if isinstance(item, Reflections) else Path(item) for item in items]
