"""A job as the user asked for it, with its job file read and its options checked."""

import os
import shlex
import sys
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from jfmerge.errors import InputError
from jfmerge.pipeline.confinement import Confinement
from jfmerge.pipeline.output.folder import OutputFolder
from jfmerge.pipeline.settings import (
    MASK_OPTION_NAMES,
    ONLY_OF_FRAMES,
    REFINE_OPTION_NAMES,
    SEARCH_OPTION_NAMES,
    Settings,
    as_list,
    is_criterion,
    is_job_file,
    make_settings,
    over_models,
    read_job_file,
)
from jfmerge.records.checks import check_names
from jfmerge.records.reflections import Reflections
from jfmerge.records.timing import (
    LAST_STAGES,
    LAST_STAGES_WITH_REFINEMENT,
    READING_STAGE,
    SHADOW_STAGE,
    STAGES,
    STAGES_WITH_SHADOW,
)
from jfmerge.store.observations import is_store

PathName = str | os.PathLike[str]
Inputs = PathName | Reflections | Iterable[PathName | Reflections]


@dataclass(frozen=True, eq=False)
class JobRequest:
    """A job's inputs, output folder and checked settings."""

    inputs: tuple[Path | Reflections, ...]
    output: Path | None
    settings: Settings
    command: str
    kind: Literal["merge", "mask", "mr", "refine"] = "merge"
    confinement: Confinement | None = None
    returns_fulls: bool = False
    """Whether a merge without a folder keeps its scaled fulls, for the result's `observations`."""

    @property
    def paths(self) -> list[Path]:
        return [item for item in self.inputs if isinstance(item, Path)]

    @property
    def is_of_merged_data(self) -> bool:
        return self.kind in ("mr", "refine")

    @property
    def stages(self) -> tuple[str, ...]:
        """The names of the timed stages that this job goes through, as in job.json."""
        if self.kind == "mask":
            return SHADOW_STAGE, "write"
        last = LAST_STAGES_WITH_REFINEMENT if self.settings.refinement else LAST_STAGES
        if self.is_of_merged_data:
            return READING_STAGE, *last
        stages = STAGES_WITH_SHADOW if self.settings.shadow.frames else STAGES
        return (*stages[:-1], *last) if self.settings.search.models else stages

    def absolute(self) -> "JobRequest":
        """Returns the request with absolute paths, for a process with another working folder."""
        inputs = tuple(item.absolute() if isinstance(item, Path) else item for item in self.inputs)
        return replace(self, inputs=inputs, output=self.output and self.output.resolve())


def make_request(inputs: Inputs, output: PathName | None, options: Mapping[str, Any]) -> JobRequest:
    """Returns the request for a merge. Options given here override those of a job file."""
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
        if given.keys() & {"frames", "mask"}:
            given = {"frames": None, "mask": None} | given
        if given.get("mask") is not None:
            given = dict.fromkeys(ONLY_OF_FRAMES) | given
        options = over_models(job.options, given)
    return JobRequest(tuple(items), _folder(output), make_settings(options), shlex.join(sys.argv))


def make_mask_request(
    frames: PathName | Iterable[PathName], output: PathName | None, options: Mapping[str, Any]
) -> JobRequest:
    """Returns the request for `jfmerge mask`."""
    check_names(options, MASK_OPTION_NAMES)
    listed = frames if isinstance(frames, str) or not isinstance(frames, Iterable) else list(frames)
    if not listed:
        raise InputError("no frames were given")
    settings, folder = make_settings({**options, "frames": listed}), _folder(output)
    if folder and ((folder / "merged.mtz").exists() or OutputFolder(folder).holds_merge()):
        raise InputError(f"{folder}: it holds a merge, whose summary would be lost; name another")
    return JobRequest((), folder, settings, shlex.join(sys.argv), "mask")


def make_search_request(
    data: PathName,
    models: PathName | Iterable[PathName],
    output: PathName | None,
    options: Mapping[str, Any],
    kind: Literal["mr", "refine"] = "mr",
) -> JobRequest:
    """Returns the request for `jfmerge mr` or `jfmerge refine`."""
    check_names(options, SEARCH_OPTION_NAMES if kind == "mr" else REFINE_OPTION_NAMES)
    if is_criterion(options.get("d_min")):
        raise InputError(
            f"d_min must be a number for merged data, not {options['d_min']!r}; a criterion "
            "needs the observations, so give it to jfmerge run"
        )
    if not isinstance(data, str | os.PathLike):
        raise InputError(f"the data must be the path of a merged file, not {type(data).__name__}")
    if not (listed := as_list(models)):
        raise InputError("no model was given")
    settings = make_settings({**options, "model": listed}, (*SEARCH_OPTION_NAMES, "model"))
    if settings.exports and "all" not in str(options["export"]).lower():
        raise InputError(
            f"from merged data only maps are exported, and {settings.exports[0]} needs jfmerge run"
        )
    folder = _folder(output)
    if folder is not None and OutputFolder(folder).holds_merge():
        raise InputError(
            f"{folder}: it holds a merge, whose summary would be lost; name another, or add "
            "--model to jfmerge run"
        )
    return JobRequest((Path(data),), folder, settings, shlex.join(sys.argv), kind)


def _folder(output: PathName | None) -> Path | None:
    if output is not None and is_store(Path(output)):
        raise InputError(f"{output}: a store, not a folder for results")
    return None if output is None else Path(output)


def listed_inputs(inputs: Inputs) -> list[Path | Reflections]:
    """Returns one input, or any iterable of them, as a list of paths and arrays."""
    single = isinstance(inputs, str | os.PathLike | Reflections) or not isinstance(inputs, Iterable)
    items: list[Any] = [inputs] if single else list(inputs)  # type: ignore[arg-type]
    for item in items:
        if not isinstance(item, str | os.PathLike | Reflections):
            raise InputError(f"an input must be a path or Reflections, not {type(item).__name__}")
    if not items:
        raise InputError("no input was given")
    return [item if isinstance(item, Reflections) else Path(item) for item in items]
