"""The zarr.json of a node: strict JSON, vouched for by its parent or by its own seal."""

import hashlib
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from jfmerge.store.refusal import UnusableError

METADATA = "zarr.json"
Json = dict[str, Any]

_NOT_FINITE = "$float"


def group_document(attributes: Mapping[str, Any]) -> Json:
    return {"zarr_format": 3, "node_type": "group", "attributes": attributes}


def write_metadata(node: Path, document: Json) -> str:
    """Returns the checksum for the parent to record."""
    text = _encode(document)
    (node / METADATA).write_bytes(text)
    return hashlib.sha256(text).hexdigest()


def read_metadata(node: Path, checksum: str) -> Json:
    text = (node / METADATA).read_bytes()
    if hashlib.sha256(text).hexdigest() != checksum:
        raise _altered(node)
    return _decode(text)


def read_unchecked_attributes(node: Path) -> Json:
    """The attributes of a group that no parent vouches for. Pass its record to `check_seal`."""
    try:
        document = _decode((node / METADATA).read_bytes())
        if (document["zarr_format"], document["node_type"]) == (3, "group"):
            return dict(document["attributes"])
    except (ValueError, KeyError, TypeError):
        pass
    raise _altered(node)


def sealed(record: Json) -> Json:
    return {**record, "seal": checksum_of(record)}


def check_seal(node: Path, record: Any) -> Json:
    if isinstance(record, dict):
        content = {key: value for key, value in record.items() if key != "seal"}
        if record.get("seal") == checksum_of(content):
            return content
    raise _altered(node)


def checksum_of(value: Any) -> str:
    return hashlib.sha256(_encode(value)).hexdigest()


def _altered(node: Path) -> UnusableError:
    return UnusableError(f"the metadata in {node / METADATA} were altered")


def _encode(value: Any) -> bytes:
    # Seals hash this text, so its spelling is part of the format.
    return json.dumps(_plain(value), allow_nan=False, separators=(",", ":")).encode()


def _decode(text: bytes) -> Any:
    return json.loads(
        text, object_hook=lambda item: float(item[_NOT_FINITE]) if _NOT_FINITE in item else item
    )


def _plain(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, float) and not math.isfinite(value):
        return {_NOT_FINITE: repr(value)}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        # JSON would turn other keys into strings without a word.
        if not all(isinstance(key, str) and key != _NOT_FINITE for key in value):
            raise TypeError(f"keys must be strings other than {_NOT_FINITE}: {list(value)}")
        return {key: _plain(item) for key, item in value.items()}
    return value
