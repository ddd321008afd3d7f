"""The folders under FOLDER, each once, and the names in them. No file is opened."""

import os
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path, PurePath

from jfmerge.batch.settings import BatchSettings

STATE_FOLDER = ".jfmerge-batch"


@dataclass(frozen=True)
class Place:
    path: Path
    """Without links, so that it stands for the folder however that is reached."""
    route: PurePath
    """From FOLDER, as the user sees it."""


@dataclass(frozen=True)
class Listing:
    place: Place
    files: Sequence[str] = ()
    folders: Sequence[tuple[str, bool]] = ()
    """Names, and whether each is a link."""
    problem: str | None = None


def list_folder(place: Place) -> Listing:
    files, folders = [], []
    try:
        with os.scandir(place.path) as entries:
            for entry in entries:
                if _is_folder(entry):
                    folders.append((entry.name, entry.is_symlink()))
                else:
                    files.append(entry.name)
    except (FileNotFoundError, NotADirectoryError):
        return Listing(place)
    except OSError as error:
        return Listing(place, problem=f"{place.path}: the folder cannot be read: {error.strerror}")
    return Listing(place, sorted(files), sorted(folders))


def walk(root: Path, output: Path, settings: BatchSettings) -> Iterator[Listing]:
    """Shallow folders first, and links last, so that a folder goes by its own name."""
    plain, linked, seen = deque([Place(root, PurePath())]), deque[Place](), set[Path]()
    while plain or linked:
        place = (plain or linked).popleft()
        if place.path in seen:
            continue
        seen.add(place.path)
        listing = list_folder(place)
        if (STATE_FOLDER, False) in listing.folders and place.path != root:
            continue
        yield listing
        for name, is_link in listing.folders:
            route, path = place.route / name, place.path / name
            if name.startswith(".") or name.endswith(".zarr") or name == "lost+found":
                continue
            path = Path(os.path.realpath(path)) if is_link else path
            is_result = path.is_relative_to(output) and not root.is_relative_to(output)
            # A link to a folder above would bring in everything around FOLDER.
            if is_result or root.is_relative_to(path) or matches(route, settings.exclude_paths):
                continue
            (linked if is_link else plain).append(Place(path, route))


def is_wanted(route: PurePath, settings: BatchSettings) -> bool:
    included = not settings.include_paths or matches(route, settings.include_paths)
    return included and not matches(route, settings.exclude_paths)


def matches(route: PurePath, patterns: Sequence[str]) -> bool:
    """With a slash, a pattern is for a path from FOLDER; else for a name at any depth."""
    for pattern in (each.removeprefix("./").rstrip("/") for each in patterns):
        paths = map(str, (route, *route.parents)) if "/" in pattern else route.parts
        if any(fnmatchcase(path, pattern.lstrip("/")) for path in paths):
            return True
    return False


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:
        return False
