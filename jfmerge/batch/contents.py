"""What files hold, remembered from pass to pass so that each is opened once."""

import hashlib
import json
from contextlib import suppress
from dataclasses import astuple
from pathlib import Path
from typing import Any

from jfmerge.batch.disk import read_versioned
from jfmerge.errors import InputError, JfmergeError
from jfmerge.formats.file_content import blamed_on, open_stream
from jfmerge.formats.glance import Glance, Span, glance

FORMAT_VERSION = 1


def stamp_of(path: Path) -> list[int]:
    """Ends in the change time, which rsync and cp -p cannot set back. Zeros for a missing file."""
    try:
        status = path.stat()
    except OSError:
        return [0, 0, 0]
    return [status.st_size, status.st_mtime_ns, status.st_ctime_ns]


class Contents:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._earlier: dict[str, dict[str, Any]] = {}
        self._now: dict[str, dict[str, Any]] = {}
        # A damaged list costs only the time to open the files again.
        with suppress(ValueError, KeyError, TypeError):
            self._earlier = dict(read_versioned(path, FORMAT_VERSION)["files"])

    def glance(self, path: Path) -> Glance | None:
        """Raises InputError for a file that is damaged or of no known kind."""
        facts = self._facts(path)
        if "glance" not in facts:
            try:
                facts["glance"] = (found := glance(path)) and json.loads(json.dumps(astuple(found)))
            except JfmergeError as error:
                # Permissions, mounts and memory can change while the file does not.
                cause = error.__cause__
                if isinstance(cause, MemoryError) or getattr(cause, "errno", None):
                    raise InputError(str(error)) from error
                facts["glance"] = str(error)
        if isinstance(kept := facts["glance"], str):
            raise InputError(kept)
        return kept and Glance(kept[0], kept[1], tuple(Span(*span) for span in kept[2]))

    def digest(self, path: Path) -> str:
        """Of the decompressed content; for a file that cannot be read, of its name and times."""
        facts = self._facts(path)
        if "digest" not in facts:
            try:
                with blamed_on(path), open_stream(path) as stream:
                    digest = hashlib.sha256()
                    while piece := stream.read(1 << 20):
                        digest.update(piece)
            except JfmergeError:
                return repr((str(path), facts["stamp"]))
            facts["digest"] = digest.hexdigest()
        return facts["digest"]

    def news(self) -> str | None:
        """The text to keep for the next pass, if it differs from the last."""
        if self._now == self._earlier:
            return None
        self._earlier = {path: dict(facts) for path, facts in self._now.items()}
        return json.dumps({"format_version": FORMAT_VERSION, "files": self._now})

    def _facts(self, path: Path) -> dict[str, Any]:
        key, stamp = str(path), stamp_of(path)
        if key not in self._now:
            self._now[key] = dict(self._earlier.get(key, {}))
        if self._now[key].get("stamp") != stamp:
            self._now[key] = {"stamp": stamp}
        return self._now[key]
