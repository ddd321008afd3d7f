"""The results of a stage, kept beside the observations that they came from."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from jfmerge.store.arrays import StoredArray, write_arrays
from jfmerge.store.metadata import (
    METADATA,
    Json,
    check_seal,
    group_document,
    read_unchecked_attributes,
    sealed,
    write_metadata,
)
from jfmerge.store.refusal import UnusableError, refusing, reporting_full_disk
from jfmerge.store.root import RESULT_PREFIX, content_digest, read_completion
from jfmerge.store.staging import publish, staging

Result = tuple[dict[str, NDArray[Any]], Json]


def write_result(
    path: Path | str, stage: str, arrays: Mapping[str, NDArray[Any]], attributes: Mapping[str, Any]
) -> None:
    """Add a result to a finished store, or replace one. It appears whole or not at all.

    Attributes are JSON values, NaN and infinities; tuples and arrays among them return as lists.
    """
    store = Path(path)
    node = _result_node(store, stage)
    for name, values in arrays.items():
        _check_name(name)
        if values.ndim == 0:
            raise ValueError(f"{name} is a scalar; store it as an attribute")
    with refusing(store):
        digest = content_digest(read_completion(store))
    with reporting_full_disk(store), staging(store) as group:
        record = {
            "stage": stage,
            "observations": digest,
            "arrays": write_arrays(group, arrays),
            "attributes": attributes,
        }
        write_metadata(group, group_document(sealed(record)))
        publish(group, node)


def has_result(path: Path, stage: str) -> bool:
    return _result_node(path, stage).is_dir()


def read_result(path: Path | str, stage: str) -> Result | None:
    """The arrays and attributes of a stage, or None if the store has no such result."""
    store = Path(path)
    node = _result_node(store, stage)
    with refusing(store):
        digest = content_digest(read_completion(store))
        while (identity := _identity(node)) is not None:
            try:
                return _read(node, stage, digest)
            except (UnusableError, OSError):
                # A result that was replaced while it was being read is not damaged.
                if _identity(node) == identity:
                    raise
    return None


def _read(node: Path, stage: str, digest: str) -> Result:
    record = check_seal(node, read_unchecked_attributes(node))
    if (record["stage"], record["observations"]) != (stage, digest):
        raise UnusableError(f"{node} belongs to another stage or to other observations")
    arrays = {
        name: StoredArray(node / name, checksum).read()
        for name, checksum in record["arrays"].items()
    }
    return arrays, record["attributes"]


def _identity(node: Path) -> tuple[int, int] | None:
    try:
        status = node.stat()
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_ctime_ns


def _result_node(store: Path, stage: str) -> Path:
    _check_name(stage)
    return store / f"{RESULT_PREFIX}{stage}"


def _check_name(name: str) -> None:
    if name == METADATA or not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]*", name):
        raise ValueError(f"{name!r} cannot name a stage or an array: use letters, digits and _.-")
