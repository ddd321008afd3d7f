"""Which files of an output folder jfmerge wrote, and what new results may replace.

The manifest, .jfmerge-files.json, lists each job's files with their SHA-256, and digests of the
data that they came from. A file is replaced or removed only if jfmerge wrote it, it has not changed
since, and it is a result of the same data. Any other file that is in the way is kept under a
numbered name. `plan_files` makes that decision for every file.

Two kinds of file need more than the manifest. job.json and the log change while a job runs, so each
has a checksum that is written with it (`record_file`, `log`). A store is listed by the digest of
its metadata, and its own checksums cover the rest (`store.results.is_untouched`).
"""

import json
import os
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from jfmerge.errors import InputError
from jfmerge.formats.files import blamed_on
from jfmerge.pipeline.output.log import is_log_foreign, log_of_job
from jfmerge.pipeline.output.names import (
    CACHE,
    FILES_OF_VERDICT,
    LOCK,
    LOG,
    MANIFEST,
    MASK_FILES,
    MODEL_FILES,
    PREVIOUS_SUMMARY,
    RECORD,
    REPORT,
    STORE,
    SUMMARY,
    UNMERGED,
)
from jfmerge.pipeline.output.old_report import report_digest
from jfmerge.pipeline.output.record_file import (
    has_unsealed_record,
    is_record_foreign,
    json_bytes,
    own_record,
)
from jfmerge.records.checks import check_format_version
from jfmerge.store.files import Stamp, bytes_of, digest_of, stamp_of
from jfmerge.store.observations import Store
from jfmerge.store.results import (
    has_result,
    is_complete,
    is_untouched,
    observations_of,
    source_of,
    store_digest,
)

FORMAT_VERSION = 1
FAILURE = "failure"

# Why a file is kept under a numbered name, as the warning says it.
FOREIGN = "not written by jfmerge"
CHANGED = "changed since jfmerge wrote it"
UNSURE = "perhaps changed since jfmerge wrote it"
OTHER_DATA = "a result of other data"
NOT_OWN = "not as jfmerge wrote it"

# These differ from run to run.
_NEVER_EQUAL = (SUMMARY, REPORT, STORE)
_UNMOVED: dict[str, Any] = {"number": None, "kept": {}, "kept_number": None}

Kept = dict[str, tuple[str, str]]
"""By a file's name: its numbered name, and why it was kept."""


@dataclass(kw_only=True)
class Written:
    """One entry of the manifest: the files that one job published."""

    job: str
    kind: str
    """The kind of the job, or FAILURE for the summary of a job that failed."""
    inputs: list[str] = field(default_factory=list)
    sources: dict[str, str] = field(default_factory=dict)
    """Digests of the job's `reflections`, `frames` and `models`, as far as it had them."""
    files: dict[str, str | None]
    """The digest of each file, or None where it is not known."""
    stamps: dict[str, Stamp | None] = field(default_factory=dict)
    number: int | None = None
    """The number under which a later job is keeping these files, so that they share one even if
    that job is killed half way.
    """
    kept: Kept = field(default_factory=dict)
    """The files that this job moves out of its way, for a second attempt after a kill."""
    kept_number: int | None = None
    """The number for those of them that belong to no earlier job."""

    def digest_for(self, name: str) -> str | None:
        """Returns the digest that a file of this name would have, if this job wrote it."""
        return self.files.get(SUMMARY if name == PREVIOUS_SUMMARY else name)


@dataclass(frozen=True, kw_only=True)
class Results:
    """The finished results in a folder, and which of their files are missing or were changed."""

    job: str
    kind: str
    inputs: list[str]
    files: list[str]
    missing: set[str]
    changed: set[str]


def results_in(folder: Path) -> Results | None:
    """Returns the results of the job whose summary.json says ok, or None.

    Only files whose inode, size or times have changed are read.
    """
    with blamed_on(folder):
        if (manifest := _read_manifest_file(folder)) is None:
            return _results_without_manifest(folder)
        finished = [each for each in manifest if each.kind != FAILURE and SUMMARY in each.files]
        written = next((each for each in finished if _is_as_written(folder, SUMMARY, each)), None)
        if written is None and len(manifest) and _is_summary_of(folder, manifest[-1]):
            written = manifest[-1]
        if written is None:
            return None
        missing = {name for name in written.files if not os.path.lexists(folder / name)}
        there = written.files.keys() - missing
        return Results(
            job=written.job,
            kind=written.kind,
            inputs=written.inputs,
            files=sorted(written.files),
            missing=missing,
            changed={name for name in there if not _is_as_written(folder, name, written)},
        )


def last_results_job(folder: Path) -> str | None:
    """Returns the last job that has put results into the folder, or None if none is known.

    Unlike `results_in`, it looks past the summary of a later job that failed.
    """
    with suppress(OSError, InputError):
        finished = (x for x in read_manifest(folder)[::-1] if x.kind != FAILURE)
        return next((x.job for x in finished if SUMMARY in x.files), None)
    return None


def read_manifest(folder: Path) -> list[Written]:
    """Returns the entries, the oldest first. Raises OSError.

    For a folder without a manifest, they list what can be recognised from its summaries.
    """
    if (manifest := _read_manifest_file(folder)) is not None:
        return manifest
    return [_entry_for(folder, each) for each in _find_unlisted(folder)]


def manifest_bytes(manifest: Iterable[Written]) -> bytes:
    """Returns the content of the manifest's file."""
    content = {"format_version": FORMAT_VERSION, "written": list(map(asdict, manifest))}
    return json.dumps(content).encode()


def content_of(path: Path) -> str | None:
    """Returns the digest that a manifest lists for a file or a store, or None if it has none."""
    if path.name == REPORT:
        return report_digest(path)
    return store_digest(path) if path.name == STORE else digest_of(path)


def _read_manifest_file(folder: Path) -> list[Written] | None:
    # Files that a damaged manifest would have vouched for are kept, so nothing is lost.
    with suppress(ValueError, KeyError, TypeError):
        content = json.loads(bytes_of(folder / MANIFEST) or b"")
        check_format_version(folder / MANIFEST, content["format_version"], FORMAT_VERSION)
        return [Written(**each) for each in content["written"]]
    return None


def _is_as_written(folder: Path, name: str, written: Written) -> bool:
    path, stamp = folder / name, written.stamps.get(name)
    if name != STORE and stamp is not None and stamp == stamp_of(path):
        return True
    digest = written.files[name]
    return (
        digest is not None and content_of(path) == digest and (name != STORE or is_complete(path))
    )


def _is_summary_of(folder: Path, written: Written) -> bool:
    """Returns whether summary.json, even if it was edited, still names that job and says ok."""
    with suppress(ValueError, KeyError, TypeError):
        summary = json.loads(bytes_of(folder / SUMMARY) or b"")
        return (summary["status"], summary["job"]) == ("ok", written.job)
    return False


# What new results may replace


@dataclass
class FilePlan:
    """What becomes of each file that is in the folder when new results arrive."""

    replaced: dict[str, Stamp | None] = field(default_factory=dict)
    """The files that may be replaced or removed, each with the stamp that it had before it was
    read.
    """
    kept: dict[str, tuple[str, Written | None]] = field(default_factory=dict)
    """The files to keep under a number: why each is kept, and the entry that it belongs to."""
    left: list[Written] = field(default_factory=list)
    """Entries for what stays of earlier results: masks, and files that this job has read."""


def plan_files(
    folder: Path,
    manifest: list[Written],
    new: Written,
    staged: Mapping[str, Path],
    inputs: Collection[Path],
) -> FilePlan:
    """Returns what to do with the files in `folder`, and changes none of them.

    `staged` are the new files that are not in place yet, by name, and `inputs` the real paths of
    the files that the job has read.
    """
    names = {name for each in manifest for name in each.files} - new.files.keys()
    plan, left = FilePlan(), dict[int, Written]()
    for name in sorted({*names, *staged, SUMMARY, PREVIOUS_SUMMARY}):
        path = folder / name
        if (stamp := stamp_of(path)) is None:
            continue
        owner, is_unchanged = _owner_of(path, manifest, new)
        is_same = owner is not None and _is_of_same_data(name, owner, new)
        if owner is not None and owner.kind == "mask" and name in (SUMMARY, PREVIOUS_SUMMARY):
            # While the mask stays in use, the log has what its summary told.
            is_same = is_same or not any(each in staged for each in MASK_FILES)
        if owner is not None and owner.kind == "ingest" and STORE in staged:
            # A store of results only cannot take the place of the user's observations.
            is_same = is_same and source_of(staged[STORE]) is None
        is_in_the_way = name in staged or name == SUMMARY
        if not is_in_the_way and _stays(path, owner, is_unchanged, new, inputs):
            if owner is not None and is_unchanged:
                rest = left.setdefault(id(owner), replace(owner, inputs=[], files={}, **_UNMOVED))
                rest.files[name] = owner.files[name]
        elif is_unchanged and is_same:
            plan.replaced[name] = stamp
        else:
            plan.kept[name] = _reason(name, owner, is_unchanged), owner
    for name, is_foreign in ((LOG, is_log_foreign), (RECORD, is_record_foreign)):
        if is_foreign(folder):
            plan.kept[name] = NOT_OWN, None
    plan.left = list(left.values())
    return plan


def writer_of(path: Path, manifest: list[Written]) -> Written | None:
    """Returns the entry of the latest job that wrote this very content under this name."""
    digest = content_of(path)
    found = (each for each in reversed(manifest) if digest and each.digest_for(path.name) == digest)
    return next(found, None)


def _owner_of(path: Path, manifest: list[Written], new: Written) -> tuple[Written | None, bool]:
    """Returns the entry that a file belongs to, and whether the file is unchanged."""
    writer = writer_of(path, manifest)
    if path.name == STORE and (writer or STORE in new.files):
        is_intact = is_untouched(path)
        if is_intact and writer is None and not has_result(path, "merged"):
            # `jfmerge ingest` has put it there.
            sources = {"reflections": observations_of(Store.open(path))}
            return Written(job="", kind="ingest", sources=sources, files={STORE: None}), True
        writer = writer if is_intact else None
    if writer is not None:
        return writer, True
    listing = [each for each in manifest if path.name in each.files and each.kind != FAILURE]
    return (listing[-1] if listing else None), False


def _reason(name: str, owner: Written | None, is_unchanged: bool) -> str:
    if owner is None:
        return FOREIGN
    return OTHER_DATA if is_unchanged else CHANGED if owner.digest_for(name) else UNSURE


def _stays(
    path: Path, owner: Written | None, is_unchanged: bool, new: Written, inputs: Collection[Path]
) -> bool:
    """Returns whether a file whose name the new results do not need is left where it is."""
    name = path.name
    if owner is None or (name != PREVIOUS_SUMMARY and Path(os.path.realpath(path)) in inputs):
        return True
    if name == STORE and not has_result(path, "merged"):
        return True
    if name in MASK_FILES:
        # A mask serves later runs as --mask, and goes only with the merge that it was found for.
        return owner.kind == "mask" or SUMMARY not in owner.files or _shares_data(owner, new)
    if is_unchanged or name == STORE:
        return False
    # Beside another search or other data, it would pass for one of their results.
    return _shares_data(owner, new) and not (name in MODEL_FILES and "models" in new.sources)


def _shares_data(old: Written, new: Written) -> bool:
    return _is_of_same_data(SUMMARY, old, new)


def _is_of_same_data(name: str, old: Written, new: Written) -> bool:
    """Returns whether an earlier job's file came from the same data as the new results."""
    if old.kind == FAILURE:
        return True
    part = _sources_of(name, old)
    needed = [each for each in part if each == part[0] or each in new.sources]
    if all(each in old.sources and old.sources[each] == new.sources.get(each) for each in needed):
        return True
    # Where the sources cannot tell, files that have come out the same do.
    siblings = [each for each in old.files if _sources_of(each, old) == part and each in new.files]
    siblings = [each for each in siblings if each not in _NEVER_EQUAL and old.files[each]]
    return bool(siblings) and all(old.files[each] == new.files[each] for each in siblings)


def _sources_of(name: str, written: Written) -> tuple[str, ...]:
    """Returns the kinds of input that a file comes from. The first is the one that it cannot do
    without.
    """
    if name in MASK_FILES or written.kind == "mask":
        return ("frames",)
    if name in MODEL_FILES or written.kind in ("mr", "refine"):
        return "reflections", "models"
    return ("reflections",)


# Folders without a manifest, such as those of version 0.1.0
#
# Nothing there records the files' content. The summary names them, and a file counts as untouched
# if its times, and its size where the cache still has it, are those that the job would have left.

_EXPORTS = {
    "mmcif": ("deposition.cif",),
    "scalepack": ("merged{}.sca", "unmerged{}.sca"),
    "shelx": ("shelx{}.hkl", "shelx{}.ins"),
    "ispyb": ("ispyb.xml", "ispyb.json"),
}
_SECOND = 10**9
_COPYING = 10 * _SECOND
_DAMAGE = (ValueError, KeyError, TypeError, AttributeError, IndexError, RecursionError)


@dataclass(frozen=True, kw_only=True)
class _Unlisted:
    """The files that one summary names, in a folder without a manifest."""

    job: str
    kind: str | None
    """None for a job that failed."""
    summary_name: str
    files: list[str]
    untouched: set[str]
    inputs: list[str] = field(default_factory=list)
    sizes: dict[str, int] = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)

    def path_of(self, name: str) -> str:
        return self.summary_name if name == SUMMARY else name


def _entry_for(folder: Path, found: _Unlisted) -> Written:
    files = {
        name: content_of(folder / found.path_of(name)) if name in found.untouched else None
        for name in found.files
    }
    kind = found.kind or FAILURE
    return Written(
        job=found.job, kind=kind, inputs=found.inputs, sources=found.sources, files=files
    )


def _results_without_manifest(folder: Path) -> Results | None:
    for found in _find_unlisted(folder, with_sources=False):
        if found.kind is not None and found.summary_name == SUMMARY:
            stamps = {name: stamp_of(folder / name) for name in found.files}
            sizes = {name: stamp[1] for name, stamp in stamps.items() if stamp is not None}
            missing = stamps.keys() - sizes
            changed = {
                name
                for name, size in sizes.items()
                if name != STORE and (size == 0 or size != found.sizes.get(name, size))
            }
            return Results(
                job=found.job,
                kind=found.kind,
                inputs=found.inputs,
                files=sorted(found.files),
                missing=missing,
                changed=changed,
            )
    return None


def _find_unlisted(folder: Path, with_sources: bool = True) -> list[_Unlisted]:
    found = []
    for name in (PREVIOUS_SUMMARY, SUMMARY):
        with suppress(InputError, *_DAMAGE):
            if each := _unlisted_of_summary(folder, name, with_sources):
                found.append(each)
    return found


def _unlisted_of_summary(folder: Path, summary_name: str, with_sources: bool) -> _Unlisted | None:
    summary = json.loads(text := bytes_of(folder / summary_name) or b"")
    job, record = summary["job"], own_record(folder / RECORD) or {}
    if "jfmerge" not in summary or not (record.get("id") == job or log_of_job(folder / LOG, job)):
        return None
    is_ok = summary["status"] == "ok"
    files = [*_files_of(folder, summary), SUMMARY] if is_ok else [SUMMARY]
    listed = _stamps_in_cache(folder) if is_ok and _kind_of(summary) != "mask" else {}
    # A later version's folder has lost its checksums, and times are no substitute for them.
    is_unsealed = has_unsealed_record(folder)
    untouched = (
        _untouched_by_times(folder, summary_name, summary, files, listed) if is_unsealed else set()
    )
    if text != json_bytes(summary):
        untouched.discard(SUMMARY)
    # These digests equal no job's, so other frames or models cannot pass for the same.
    had = {"frames": MASK_FILES[0] in files, "models": any(map(summary.get, ("mr", "refinement")))}
    sources = {name: "unknown" for name in had if had[name]}
    if with_sources and STORE in untouched:
        with suppress(InputError):
            sources["reflections"] = observations_of(Store.open(folder / STORE))
    return _Unlisted(
        job=job,
        kind=_kind_of(summary) if is_ok else None,
        summary_name=summary_name,
        files=files,
        untouched=untouched,
        inputs=record["inputs"] if record.get("id") == job else [],
        sizes={name: size for name, (size, _) in listed.items()},
        sources=sources,
    )


def _kind_of(summary: dict[str, Any]) -> str:
    return "merge" if "data_sets" in summary else "mr" if "data" in summary else "mask"


def _files_of(folder: Path, summary: dict[str, Any]) -> list[str]:
    kind, files = _kind_of(summary), list[str]()
    if kind == "merge":
        merged = [each["file"] for each in summary["data_sets"]]
        suffixes = [name.removeprefix("merged").removesuffix(".mtz") for name in merged]
        exports = (each for name in summary["exports"]["formats"] for each in _EXPORTS[name])
        files += [f"merged{suffix}.mtz" for suffix in suffixes if "/" not in suffix]
        files += [UNMERGED, *(each.format(suffix) for each in exports for suffix in suffixes)]
        files += [STORE] * has_result(folder / STORE, "merged")
    if kind != "mask":
        files += [REPORT, *FILES_OF_VERDICT.get((summary["mr"] or {}).get("verdict", ""), ())]
        files += (summary.get("refinement") or {}).get("files", ())
    if (summary.get("shadow") or {}).get("from") == "frames":
        files += MASK_FILES
    return [name for name in dict.fromkeys(files) if "/" not in name]


def _stamps_in_cache(folder: Path) -> dict[str, tuple[int, int]]:
    """Returns the sizes and modification times of the MTZ files, the exports and a
    search's files.
    """
    with suppress(*_DAMAGE):
        listed = json.loads(bytes_of(folder / CACHE / "files.json") or b"")
        return {name: (size, time) for name, (size, time) in listed.items()}
    return {}


def _untouched_by_times(
    folder: Path,
    summary_name: str,
    summary: dict[str, Any],
    files: list[str],
    listed: dict[str, tuple[int, int]],
) -> set[str]:
    """Returns the files whose sizes and times are those that a job of version 0.1.0 would have
    left.
    """
    record, own = (folder / RECORD).stat(), (folder / summary_name).stat()
    # The list in the cache was written just after the summary, and the record after both.
    ended = (folder / CACHE / "files.json" if listed else folder / RECORD).stat().st_mtime_ns
    last = min(own.st_mtime_ns, ended)
    first = last - int((summary["seconds"].get("total", 0) + 2) * _SECOND)
    # In a copy of the folder, change times are those of the copying. Nothing else touches the lock.
    lock = stamp_of(folder / LOCK)
    is_copy = lock is None or lock[2] != lock[3] or lock[2] > record.st_mtime_ns
    moved = record.st_ctime_ns + _COPYING if is_copy else min(own.st_ctime_ns, record.st_ctime_ns)
    untouched = set()
    for name in files:
        path = folder / (summary_name if name == SUMMARY else name)
        if (stamp := stamp_of(path / "result-merged" if name == STORE else path)) is None:
            continue
        _, size, modified, changed = stamp
        fits = (size, modified) == listed[name] if name in listed else first <= modified <= last
        if fits and changed <= moved:
            untouched.add(name)
    return untouched
