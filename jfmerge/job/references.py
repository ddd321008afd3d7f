"""The files behind `--reference`: one gives the axes and the indexing, and one the free flags."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from jfmerge.errors import InputError
from jfmerge.formats.reference_file import read_reference
from jfmerge.merging.free_flags import with_usable_flags
from jfmerge.records.reference import Reference
from jfmerge.records.source import Notice
from jfmerge.symmetry.basis import proper_rotations
from jfmerge.symmetry.crystal import find_group
from jfmerge.symmetry.reference_match import reindexing_between


def read_references(paths: Sequence[Path]) -> tuple[Reference, list[Notice]]:
    """One or two files as the one reference of a job, and what the user is to be told of them."""
    files = list({each.digest: each for each in map(read_reference, paths)}.values())
    if len(files) == 1:
        return with_usable_flags(files[0])
    # A file of flags alone can serve for nothing else. Otherwise the first with flags gives them.
    of_flags, frame = sorted(files, key=lambda each: (each.free_flag is None, _has_data(each)))
    if of_flags.free_flag is None:
        raise InputError(
            f"{paths[0]}, {paths[1]}: of two references one gives the free flags, and neither "
            "has any; name only the one to index by"
        )
    of_flags, notices = with_usable_flags(of_flags)
    frame = replace(frame, digest=frame.digest + of_flags.digest, free_flag=None)
    if of_flags.free_flag is None:
        return frame, notices
    message = (
        f"the free flags are those of {of_flags.name}, and the space group and indexing those of "
        f"{frame.name}"
    )
    return _with_flags_of(frame, of_flags), [Notice("two_references", message)]


def _has_data(reference: Reference) -> bool:
    return bool(np.isfinite(reference.intensity).any())


def _with_flags_of(frame: Reference, other: Reference) -> Reference:
    """A flag stays with its reflection, whatever index that has in the frame."""
    assert other.free_flag is not None
    ours, theirs = (proper_rotations(find_group(r.space_group, r.cell)) for r in (frame, other))
    # Where the frame has less symmetry, each flag stands for several of its reflections.
    rotations = theirs if len(theirs) > len(ours) else np.eye(3)[None]
    hkl = (other.hkl @ rotations @ reindexing_between(other, frame)).reshape(-1, 3)
    on_lattice = np.abs(hkl - np.rint(hkl)).max(axis=1) < 1e-6
    flags = np.tile(other.free_flag, len(rotations))[on_lattice]
    return replace(
        frame,
        hkl=np.concatenate([frame.hkl, np.rint(hkl[on_lattice]).astype(np.int32)]),
        intensity=np.concatenate([frame.intensity, np.full(len(flags), np.nan)]),
        free_flag=np.concatenate([np.full(len(frame.hkl), -1, np.int32), flags]),
    )
