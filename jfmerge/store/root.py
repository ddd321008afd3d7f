"""The root group: the format version and the completion record."""

from pathlib import Path

from jfmerge.errors import raise_if_lacking
from jfmerge.store.metadata import (
    METADATA,
    Json,
    check_seal,
    checksum_of,
    group_document,
    read_unchecked_attributes,
    sealed,
    write_metadata,
)
from jfmerge.store.refusal import UnusableError
from jfmerge.store.staging import staging

FORMAT_VERSION = 1
INPUT_PREFIX = "input-"
RESULT_PREFIX = "result-"

_VERSION_KEY = "jfmerge_format_version"


def is_store(path: Path | str) -> bool:
    """Whether jfmerge began a store here, be it complete, damaged or of a newer version."""
    metadata = Path(path) / METADATA
    try:
        return metadata.is_file() and f'"{_VERSION_KEY}"'.encode() in metadata.read_bytes()
    except OSError as error:
        raise_if_lacking(path, error)
        return False


def input_node(store: Path, index: int) -> Path:
    return store / f"{INPUT_PREFIX}{index}"


def write_root(store: Path, inputs: list[Json] | None) -> None:
    """Mark the store as complete with these inputs, or with None as incomplete."""
    completion = None if inputs is None else sealed({"inputs": inputs})
    with staging(store) as staged:
        attributes = {_VERSION_KEY: FORMAT_VERSION, "completion": completion}
        write_metadata(staged, group_document(attributes))
        (staged / METADATA).replace(store / METADATA)


def check_unfinished(store: Path) -> None:
    if _read_attributes(store).get("completion") is not None:
        raise UnusableError("it is finished, so its inputs cannot change")


def read_completion(store: Path) -> list[Json]:
    """One entry per input, each with the checksum that vouches for everything in it."""
    completion = _read_attributes(store).get("completion")
    if completion is None:
        raise UnusableError("it is incomplete, with no completion record")
    return check_seal(store, completion)["inputs"]


def content_digest(entries: list[Json]) -> str:
    return checksum_of([entry["checksum"] for entry in entries])


def _read_attributes(store: Path) -> Json:
    if not is_store(store):
        raise UnusableError("it is not a jfmerge store" if store.exists() else "it does not exist")
    attributes = read_unchecked_attributes(store)
    version = attributes.get(_VERSION_KEY)
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise UnusableError(
            f"it has format version {version} and needs a newer jfmerge, "
            f"as this one reads up to version {FORMAT_VERSION}"
        )
    if version != FORMAT_VERSION:
        raise UnusableError(f"its metadata were altered: there is no format version {version!r}")
    return attributes
