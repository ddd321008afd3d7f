"""What the top of a report says of its job: the data set, the inputs, the command and the files."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import PurePath
from typing import Any
from urllib.parse import quote

from jfmerge.records.path_names import distinct_ends
from jfmerge.report.text import printable

_FOLDERS_NAMED = 3
# Each file is in the first group whose pattern its name begins with.
_GROUPS = {
    "Merged data": r"merged.*\.mtz",
    "Observations": r"unmerged\.mtz|store\.zarr",
    "Refined model": r"refined",
    "Search": r"placed|phased|partial|candidate",
    "Shadow": r"mask",
    "Records": r"summary\.json|job\.json|jfmerge\.log",
    "Exports": r"",
}
_ORDER = ("Merged data", "Refined model", "Search", "Observations", "Exports", "Shadow", "Records")


@dataclass(frozen=True, kw_only=True)
class Origin:
    """The facts of a job that its summary does not have."""

    kind: str
    inputs: Sequence[str]
    date: str
    command: str = ""
    options: Mapping[str, Any] = field(default_factory=dict)
    folder: str = ""
    files: Collection[str] = ()
    links_from: str | None = ""
    """The folder's path from the page. None if a link cannot reach it."""

    @property
    def name(self) -> str:
        """The data set's name: that of its first file, after its folders if it is a common one."""
        (end,) = distinct_ends(self.inputs[:1], _FOLDERS_NAMED).values()
        more = f" and {len(self.inputs) - 1:,} more" * (len(self.inputs) > 1)
        return printable(end) + more

    def of_sweeps(self, names: Collection[str]) -> "Origin":
        """Returns it with only the inputs of the sweeps of these names, such as "a/b.refl:2"."""
        ends = tuple({f"/{name}" for name in (*names, *(x.rpartition(":")[0] for x in names))})
        return replace(self, inputs=[path for path in self.inputs if path.endswith(ends)])

    @property
    def option_text(self) -> str:
        given = ((name, value) for name, value in self.options.items() if value is not None)
        return printable("; ".join(f"{name} = {_listed(value)}" for name, value in given))

    def file_groups(self) -> Iterator[tuple[str, list[tuple[str, str | None]]]]:
        """Yields each kind of output that there is, with its files' names and relative links."""
        groups: dict[str, list[tuple[str, str | None]]] = {name: [] for name in _ORDER}
        for name in sorted(self.files):
            group = next(group for group, start in _GROUPS.items() if re.match(start, name))
            link = None if self.links_from is None else PurePath(self.links_from, name).as_posix()
            groups[group].append((name, link and quote(link, errors="surrogateescape")))
        return ((group, files) for group, files in groups.items() if files)


def _listed(value: Any) -> str:
    return ", ".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
