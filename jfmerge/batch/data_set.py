"""A folder as one look finds it: its inputs and options, or why it cannot be merged."""

import glob
import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from jfmerge.admission.claims import Limits
from jfmerge.batch.choice import Candidate, candidate_of, candidates_among, choose
from jfmerge.batch.contents import Contents, stamp_of
from jfmerge.batch.file_names import is_arriving
from jfmerge.batch.settings import WHERE, BatchSettings, Override, read_override
from jfmerge.batch.tree import Listing, Place, is_wanted
from jfmerge.errors import InputError
from jfmerge.formats.frame_paths import natural_order
from jfmerge.job.placement import Placement
from jfmerge.job.record import JobRecord
from jfmerge.job.request import make_request
from jfmerge.job.search_settings import over_models
from jfmerge.job.settings import make_settings

# These decide where and whether a job runs, but not what comes out.
_NOT_SCIENCE = {"resume", *(each.name for kind in (Placement, Limits) for each in fields(kind))}


@dataclass(frozen=True, kw_only=True)
class DataSet:
    place: Place
    inputs: Sequence[Path] = ()
    passed_over: Sequence[Path] = ()
    read: Sequence[Path] = ()
    """The inputs and their companions."""
    options: Mapping[str, Any] = field(default_factory=dict)
    problem: str | None = None
    stamp: str = ""
    """Changes if a file is so much as touched, or any option changes but those of WHERE."""
    changed: float = 0.0
    """When one of its files last changed, by the file server's clock."""
    arriving: float = 0.0
    """The same for files that are still being copied under a temporary name."""

    @property
    def key(self) -> str:
        return str(self.place.path)

    def is_work_of(self, record: JobRecord | None) -> bool:
        """Someone may have put a job of their own into its folder of results."""
        own = JobRecord.of(make_request(self.inputs, None, self.options))
        facts = [job and (job.inputs, _science(job.options)) for job in (own, record)]
        return facts[0] == facts[1]

    def essence(self, contents: Contents) -> str:
        """Changes only if the result would. It reads the files."""
        return _digest([contents.digest(path) for path in self.read], _science(self.options))


def look_at(listing: Listing, settings: BatchSettings, contents: Contents) -> DataSet | None:
    place = listing.place
    if listing.problem:
        return DataSet(place=place, problem=listing.problem, stamp=_digest(listing.problem))
    names = listing.files
    if settings.include_paths or settings.exclude_paths:
        names = [name for name in names if is_wanted(place.route / name, settings)]
    if not names:
        return None
    found, watched = DataSet(place=place), []
    candidates, override = list[Candidate](), Override()
    try:
        candidates = candidates_among(place.path, names, contents)
        if settings.override_file in listing.files:
            watched.append(place.path / settings.override_file)
            override = read_override(watched[0], settings)
        if override.inputs:
            inputs = _named(override.inputs, watched[0])
            candidates = list(filter(None, (candidate_of(path, contents) for path in inputs)))
            chosen = candidates
        elif not candidates:
            return None
        else:
            advice = f"say which to merge in {settings.override_file or 'an override file'}"
            chosen = choose(candidates, contents, f'{advice}, as in inputs = ["sweep*.mtz"]')
            inputs = [each.path for each in chosen]
        options = over_models(settings.job, override.options)
        job = make_settings(options)
        beside = filter(None, (job.shadow.mask, job.shadow.reading.pixel_mask, job.reference))
        companions = (path for each in chosen for path in each.companions)
        found = DataSet(
            place=place,
            inputs=inputs,
            passed_over=[each.path for each in candidates if each not in chosen],
            read=list(dict.fromkeys([*inputs, *companions, *beside, *job.search.paths])),
            options=options,
        )
    except InputError as error:
        found = replace(found, problem=str(error))
    except OSError as error:
        found = replace(found, problem=f"{error.filename}: cannot be read: {error.strerror}")
    arriving = [place.path / name for name in listing.files if is_arriving(name)]
    return _stamped(found, watched, candidates, arriving)


def _science(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in _NOT_SCIENCE}


def _stamped(
    found: DataSet, watched: list[Path], candidates: list[Candidate], arriving: list[Path]
) -> DataSet:
    # A file that was passed over counts too: it may be a better one that is not yet whole.
    others = (path for each in candidates for path in (each.path, *each.companions))
    stamps = {str(path): stamp_of(path) for path in (*watched, *found.read, *others)}
    options = {k: v for k, v in found.options.items() if k not in WHERE}
    return replace(
        found,
        stamp=_digest(stamps, options, found.problem),
        changed=max((stamp[-1] for stamp in stamps.values()), default=0) / 1e9,
        arriving=max((stamp_of(path)[-1] for path in arriving), default=0) / 1e9,
    )


def _named(patterns: Sequence[str], file: Path) -> list[Path]:
    inputs = []
    for pattern in patterns:
        names = [pattern]
        if not (file.parent / pattern).exists():
            names = glob.glob(pattern, root_dir=file.parent)  # noqa: PTH207
        if not names:
            raise InputError(f"{file}: no file matches the input {pattern!r}")
        inputs += sorted((file.parent / name for name in names), key=natural_order)
    return list(dict.fromkeys(inputs))


def _digest(*facts: object) -> str:
    text = json.dumps(facts, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:20]
