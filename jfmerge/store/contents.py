"""What a store is of, and whether it still is as jfmerge wrote it. The store itself tells both."""

from collections.abc import Iterator
from pathlib import Path

from jfmerge.disk.contents import digest_of, is_plain_file
from jfmerge.disk.durable import tree
from jfmerge.disk.links import link_or_copy
from jfmerge.errors import InputError
from jfmerge.store.arrays import StoredArray
from jfmerge.store.metadata import METADATA, checksum_of, read_unchecked_attributes
from jfmerge.store.reading import Store
from jfmerge.store.refusal import refusing
from jfmerge.store.results import read_result
from jfmerge.store.root import RESULT_PREFIX, input_node

# An option changes this column, and the observations stay the same.
_BY_OPTION = "correction"


def observations_of(store: Store) -> str:
    """Equal for the same rows, whatever the files' names, their order and the options."""
    inputs = []
    with refusing(store.path):
        for record in store.inputs:
            arrays = read_unchecked_attributes(input_node(store.path, record.index))["arrays"]
            inputs.append(checksum_of([arrays[c] for c in record.columns if c != _BY_OPTION]))
    return checksum_of(sorted(set(inputs)))


def store_digest(path: Path) -> str | None:
    """Of the metadata that vouch for all the rest, the results included."""
    if path.is_symlink() or (root := digest_of(path / METADATA)) is None:
        return None
    return checksum_of([root, *(digest_of(node / METADATA) for node in _results(path))])


def untouched_store(path: Path) -> Store | None:
    """The store, if every checksum holds and nobody has put anything else into it."""
    if path.is_symlink():
        return None
    try:
        store = Store.open(path)
        store.verify()
        with refusing(path):
            for node in _results(path):
                read_result(path, node.name.removeprefix(RESULT_PREFIX))
            groups = [*(input_node(path, each.index) for each in store.inputs), *_results(path)]
            files = {path / METADATA, *(file for group in groups for file in _files_of(group))}
            folders = {file.parent for file in files}
            is_own = all(
                is_plain_file(each) if each in files else each in folders and not each.is_symlink()
                for each in tree(path)
            )
    except (InputError, ValueError):
        return None
    return store if is_own else None


def link_group(group: Path, target: Path) -> None:
    """Shares a group's own files with another folder, and none that were put among them."""
    for file in _files_of(group):
        copy = target / file.relative_to(group)
        copy.parent.mkdir(parents=True, exist_ok=True)
        link_or_copy(file.resolve(), copy)


def link_observations(store: Store, target: Path) -> None:
    """Makes a store of the same observations, without results."""
    for record in store.inputs:
        link_group(input_node(store.path, record.index), input_node(target, record.index))
    link_or_copy((store.path / METADATA).resolve(), target / METADATA)


def _results(store: Path) -> list[Path]:
    return sorted(store.glob(f"{RESULT_PREFIX}*"))


def _files_of(group: Path) -> Iterator[Path]:
    yield group / METADATA
    for name, checksum in read_unchecked_attributes(group)["arrays"].items():
        yield from StoredArray(group / name, checksum).files()
