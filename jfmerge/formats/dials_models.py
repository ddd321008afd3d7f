"""The JSON of a DIALS experiment list, taken a checked value at a time."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jfmerge.formats.file_content import UnusableError, read_json
from jfmerge.records import limits
from jfmerge.records.arrays import F64


@dataclass(frozen=True)
class Model:
    """A JSON object. A key whose value is null counts as absent."""

    kind: str
    content: dict[str, Any]

    def __bool__(self) -> bool:
        return bool(self.content)

    def __contains__(self, key: str) -> bool:
        return self.content.get(key) is not None

    def numbers(self, key: str, *shape: int, default: Any = None, finite: bool = True) -> F64:
        """One length of the shape may be −1."""
        try:
            given = self.content[key] if key in self else default
            values = np.asarray(given, np.float64).reshape(shape)
        except (ValueError, TypeError, OverflowError):
            raise self._wrong(key) from None
        if finite and not (np.abs(values) < 1e12).all():
            raise self._wrong(key)
        return values

    def integers(self, key: str, *shape: int, default: Any = None) -> Any:
        """An int, or a list of them."""
        if (
            values := self.numbers(key, *shape, default=default)
        ).round().tolist() != values.tolist():
            raise self._wrong(key)
        return values.astype(np.int64).tolist()

    def text(self, key: str) -> str:
        return self._typed(key, str)

    def part(self, key: str) -> "Model":
        return Model(self.kind, self._typed(key, dict))

    def parts(self, key: str) -> list["Model"]:
        return [self._listed(key, at) for at in range(len(self._typed(key, list)))]

    def named_by(self, entry: "Model", kind: str) -> "Model":
        """The model that an experiment refers to; empty where it has none of the kind."""
        return self._listed(kind, entry.integers(kind)) if kind in entry else Model(kind, {})

    def _listed(self, key: str, at: int) -> "Model":
        listed = self._typed(key, list)
        if not (0 <= at < len(listed) and isinstance(listed[at], dict)):
            raise UnusableError(f"the {self.kind} has no {key} number {at}")
        return Model(key, listed[at])

    def _typed(self, key: str, kind: type) -> Any:
        if not isinstance(value := self.content[key] if key in self else kind(), kind):
            raise self._wrong(key)
        return value

    def _wrong(self, key: str) -> UnusableError:
        if key not in self:
            return UnusableError(f"the {self.kind} lacks {key}")
        return UnusableError(f"{key} of the {self.kind} cannot be {self.content[key]!r:.60}")


def read_models(path: Path) -> tuple[Model, list[Model]]:
    """The whole list, and its entry for each experiment."""
    if not isinstance(content := read_json(path), dict):
        raise UnusableError("this JSON is not a DIALS experiment list")
    models = Model("experiment list", content)
    entries = models.parts("experiment")
    limits.SWEEPS.check(len(entries))
    return models, entries
