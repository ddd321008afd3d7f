"""The scheduler's jobs on disk, from which a later scheduler takes them up.

Each job is one JSON file, `ID.json`. While the job is open the file also holds its request, under
the public names of its options, so that it still opens after an upgrade. Reflections that were
given as arrays lie beside it, in `ID.N.zarr`.
"""

import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jfmerge.errors import JfmergeError
from jfmerge.pipeline.confinement import Confinement
from jfmerge.pipeline.ingest import Input
from jfmerge.pipeline.job_outcome import record_from
from jfmerge.pipeline.output.record import JobRecord
from jfmerge.pipeline.request import JobRequest
from jfmerge.pipeline.settings import OPTION_NAMES, SEARCH_OPTION_NAMES, Settings, make_settings
from jfmerge.records.checks import check_format_version
from jfmerge.records.reflections import Reflections
from jfmerge.store.files import remove_path, sync_all, write_durably
from jfmerge.store.permissions import OWNER_ONLY, Readers
from jfmerge.store.values import load_value, save_value

logger = logging.getLogger("distributed.jfmerge")

FORMAT_VERSION = 1


@dataclass(frozen=True, eq=False)
class Submission:
    """All that the scheduler needs to run a job."""

    request: JobRequest
    """Its `inputs` are the paths alone, so that no arrays travel with every task."""
    inputs: list[Input] | None
    """As `plan_inputs` gives them."""
    signature: str | None
    """Equal for jobs that must give the same result, and None where that cannot be told."""

    @property
    def files(self) -> list[Path]:
        """The files that the job is known to read before it has begun."""
        return [*self.request.paths, *self.request.settings.side_files]


@dataclass(frozen=True)
class Journal:
    folder: Path

    def add(self, record: JobRecord, submission: Submission) -> None:
        """Returns when the job is safely on the disk. Raises OSError."""
        inputs: list[Any] = []
        for number, item in enumerate(submission.inputs or ()):
            if isinstance(item, Reflections):
                save_value(arrays := self.folder / f"{record.id}.{number}.zarr", item)
                sync_all([arrays])
            inputs.append(arrays.name if isinstance(item, Reflections) else list(map(str, item)))
        request, confinement = submission.request, submission.request.confinement
        saved = {
            "paths": list(map(str, request.paths)),
            "inputs": None if submission.inputs is None else inputs,
            "options": record.options | _path_options(request.settings),
            "command": request.command,
            "confinement": confinement and _plain_confinement(confinement),
            "signature": submission.signature,
        }
        self._write(record, saved)

    def end(self, record: JobRecord) -> None:
        """Keeps the record alone. Raises OSError."""
        self._write(record, None)
        for arrays in self.folder.glob(f"{record.id}.*.zarr"):
            remove_path(arrays)

    def remove(self, job: str) -> None:
        remove_path(self.folder / f"{job}.json")

    def read(self) -> list[tuple[JobRecord, Submission | None]]:
        """Returns the jobs in the order of their submission. An ended job has no submission."""
        return sorted(self._entries(), key=lambda entry: entry[0].submitted)

    def _entries(self) -> Iterator[tuple[JobRecord, Submission | None]]:
        for path in self.folder.glob("*.json"):
            try:
                content = json.loads(path.read_bytes())
                check_format_version(path, content["format_version"], FORMAT_VERSION)
                record, saved = record_from(content["record"]), content["request"]
                yield record, saved and self._submission(record, saved)
            except (JfmergeError, OSError, ValueError, LookupError, TypeError) as error:
                logger.error("%s cannot be read, so its job is not taken up: %s", path, error)

    def _submission(self, record: JobRecord, saved: dict[str, Any]) -> Submission:
        request = JobRequest(
            inputs=tuple(map(Path, saved["paths"])),
            output=Path(str(record.output)),
            settings=make_settings(saved["options"], {*OPTION_NAMES, *SEARCH_OPTION_NAMES}),
            command=saved["command"],
            kind=record.kind,  # type: ignore[arg-type]
            confinement=saved["confinement"] and _confinement(saved["confinement"]),
        )
        inputs = saved["inputs"] and [self._input(item) for item in saved["inputs"]]
        return Submission(request, inputs, saved["signature"])

    def _input(self, item: str | list[str]) -> Input:
        if isinstance(item, str):
            return load_value(self.folder / item, Reflections)
        return tuple(map(Path, item))

    def _write(self, record: JobRecord, request: dict[str, Any] | None) -> None:
        content = {"format_version": FORMAT_VERSION, "record": record.as_dict(), "request": request}
        write_durably(self.folder / f"{record.id}.json", json.dumps(content).encode(), OWNER_ONLY)


def _path_options(settings: Settings) -> dict[str, Any]:
    """Returns the options that name files, made absolute in the client's working folder."""
    shadow, search = settings.shadow, settings.search
    lists = {
        "frames": shadow.frames,
        "reference": settings.references,
        "model": search.models,
        "pae": search.pae,
        "sequence": search.choices.sequences,
        "restraints": settings.refinement.restraints if settings.refinement else (),
    }
    single = {"mask": shadow.mask, "pixel_mask": shadow.reading.pixel_mask}
    found: dict[str, Any] = {name: list(map(str, paths)) for name, paths in lists.items() if paths}
    return found | {name: str(path) for name, path in single.items() if path}


def _plain_confinement(confinement: Confinement) -> dict[str, Any]:
    readers = confinement.readers
    return {
        "allowed": list(map(str, confinement.allowed)),
        "trusted": list(map(str, confinement.trusted)),
        "folder": confinement.folder and str(confinement.folder),
        "groups": None if readers.groups is None else list(readers.groups),
        "users": list(readers.users),
    }


def _confinement(plain: dict[str, Any]) -> Confinement:
    groups = None if plain["groups"] is None else frozenset(plain["groups"])
    return Confinement(
        allowed=tuple(map(Path, plain["allowed"])),
        trusted=frozenset(map(Path, plain["trusted"])),
        folder=plain["folder"] and Path(plain["folder"]),
        readers=Readers(groups, frozenset(plain["users"])),
    )
