"""job.json: what a job is and where it stands."""

import json
import os
import pwd
import time
import uuid
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self

from jfmerge import __version__
from jfmerge.errors import FolderInUseError, InputError, JfmergeError, LostWorkerError
from jfmerge.job.output_folder import RECORD, is_held, open_output, staged_file
from jfmerge.job.request import JobRequest
from jfmerge.job.summary import summarise_failure
from jfmerge.records.checks import check_format_version

FORMAT_VERSION = 1
VOUCH_SECONDS = 30
ENDED = ("ok", "failed", "cancelled", "interrupted")


@dataclass(frozen=True, kw_only=True)
class JobRecord:
    """Times are seconds since 1970. docs/jobs.md explains each field."""

    format_version: int = FORMAT_VERSION
    jfmerge: str = __version__
    id: str
    name: str
    kind: str = "merge"
    state: str = "queued"
    stages: list[str]
    stage: str | None = None
    waiting: str | None = None
    error: str | None = None
    fault: str | None = None
    inputs: list[str]
    output: str | None
    options: dict[str, Any]
    priority: int = 0
    user: str | None = None
    scheduler: str | None = None
    worker: str | None = None
    device: str | None = None
    attempts: int = 0
    submitted: float
    started: float | None = None
    ended: float | None = None
    seconds: dict[str, float] = field(default_factory=dict)
    resumed: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, request: JobRequest) -> Self:
        output, placement = request.output and request.output.resolve(), request.settings.placement
        inputs = [str(i.absolute()) if isinstance(i, Path) else "arrays" for i in request.inputs]
        inputs = inputs or [str(path) for path in request.settings.shadow.frames]
        return cls(
            kind=request.kind,
            stages=list(request.stages),
            id=uuid.uuid4().hex[:10],
            name=as_utf8((output or Path(inputs[0])).name),
            inputs=list(map(as_utf8, inputs)),
            output=None if output is None else as_utf8(str(output)),
            options=json.loads(json.dumps(request.settings.given, default=_plain)),
            priority=placement.priority,
            user=_user(),
            scheduler=placement.scheduler,
            submitted=time.time(),
        )

    @classmethod
    def from_dict(cls, content: Mapping[str, Any]) -> Self:
        known = {each.name for each in fields(cls)}
        # Dask's messages turn lists into tuples.
        return cls(**json.loads(json.dumps({k: v for k, v in content.items() if k in known})))

    def as_dict(self) -> dict[str, Any]:
        return asdict(self)

    @property
    def has_ended(self) -> bool:
        return self.state in ENDED

    def interrupted(self, message: str) -> Self:
        return replace(self, state="interrupted", fault=LostWorkerError.fault, error=message)

    def failed_with(self, error: BaseException) -> Self:
        fault, message = "internal", f"internal error: {error!r}"
        if isinstance(error, KeyboardInterrupt | SystemExit):
            fault, message = "cancelled", "the job was interrupted"
        elif isinstance(error, JfmergeError):
            fault, message = error.fault, str(error)
        state = "cancelled" if fault == "cancelled" else "failed"
        ended = replace(self, state=state, fault=fault, error=as_utf8(message))
        return replace(ended, waiting=None, ended=time.time())


def write_record(folder: Path, record: JobRecord) -> None:
    """For whoever holds the folder. A disk that cannot take it is reported with the results."""
    with suppress(JfmergeError), staged_file(folder / RECORD) as new:
        new.write_text(json.dumps(record.as_dict(), indent=2) + "\n", encoding="utf-8")


def record_from_outside(record: JobRecord) -> bool:
    """For a job that no worker has: it waits, or ended without one. False if the folder is held."""
    if record.output is None:
        return True
    try:
        with open_output(Path(record.output)) as folder:
            if record.error is not None:
                summary = summarise_failure(
                    record.state, record.error, record.device, record.seconds
                )
                folder.publish_failure(summary | {"job": record.id})
            write_record(folder.path, record)
    except (JfmergeError, OSError) as error:
        return not isinstance(error, FolderInUseError)
    return True


def vouch_for(records: Iterable[JobRecord]) -> None:
    """Tells readers of these queued jobs' folders that their scheduler lives."""
    for output in filter(None, (record.output for record in records)):
        with suppress(OSError):
            os.utime(Path(output, RECORD))


def read_record(folder: Path) -> JobRecord:
    """A job whose process or scheduler has died without a word is `interrupted`."""
    path = folder / RECORD
    record = _read(path)
    if record.state == "queued" and time.time() - path.stat().st_mtime > 4 * VOUCH_SECONDS:
        return record.interrupted("the job's scheduler has gone; run the job again")
    # Read again, since it may have ended between the two looks.
    if record.state == "running" and not is_held(folder) and _read(path) == record:
        return record.interrupted(
            "the job's process ended without a result; run it again to resume"
        )
    return _read(path) if record.state == "running" else record


def _read(path: Path) -> JobRecord:
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
        check_format_version(path, content["format_version"], FORMAT_VERSION)
        return JobRecord.from_dict(content)
    except OSError as error:
        raise InputError(f"{path}: cannot be read: {error.strerror}") from error
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path}: not the record of a job") from error


def _user() -> str:
    """By the process's user id, which the environment cannot change."""
    try:
        return as_utf8(pwd.getpwuid(os.geteuid()).pw_name)
    except KeyError:
        return str(os.geteuid())


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def as_utf8(text: str) -> str:
    """File names need not be UTF-8, but messages between processes must."""
    return text.encode(errors="backslashreplace").decode()
