"""Text, units and classes of groups in NeXus files."""

from typing import Any

import h5py
import numpy as np

from jfmerge.formats.file_content import UnusableError

# What a `units` attribute may say, and the factor to Å or degrees. Without one, those are meant.
WAVELENGTHS = dict.fromkeys(("a", "å", "angstrom", "angstroms", "ångström", "angstroem"), 1.0)
WAVELENGTHS |= {"nm": 10.0, "pm": 0.01, "m": 1e10}
ANGLES = dict.fromkeys(("deg", "degree", "degrees", "°"), 1.0)
ANGLES |= dict.fromkeys(("rad", "radian", "radians"), 180 / np.pi)


def text(value: Any) -> str:
    items = np.asarray("" if isinstance(value, h5py.Empty) else value).ravel()
    item = items[0] if len(items) else ""
    return (item.decode("utf-8", "replace") if isinstance(item, bytes) else str(item)).strip(
        "\0 \t\r\n"
    )


def attribute(node: Any, name: str) -> str:
    """Empty where it is absent."""
    return text(node.attrs.get(name, ""))


def names_in(group: Any) -> list[str]:
    """h5py gives a name that is not UTF-8 as bytes, and none that is looked for is such."""
    return [name for name in group if isinstance(name, str)]


def child(group: Any, path: str) -> Any:
    """None where it is absent. Letter case counts only where it tells two names apart."""
    if "/" in path and isinstance(group, h5py.Group) and (found := group.get(path)) is not None:
        return found
    for name in path.split("/"):
        if not isinstance(group, h5py.Group):
            return None
        if (found := group.get(name)) is None:
            alike = [own for own in names_in(group) if own.lower() == name]
            if alike == [name]:
                raise UnusableError(f"the link {group.name}/{name} leads nowhere")
            found = group.get(alike[0]) if len(alike) == 1 else None
        group = found
    return group


def groups_of_class(parent: Any, nx_class: str, usual_name: str) -> list[Any]:
    """The children of a class, and the one of the usual name, whose class may not be stated."""
    return [
        group
        for name in names_in(parent)
        if not isinstance(parent.get(name, getlink=True), h5py.ExternalLink) or name == usual_name
        if isinstance(group := parent.get(name), h5py.Group)
        if name == usual_name or attribute(group, "NX_class").lower() == nx_class.lower()
    ]


def new_group(parent: Any, name: str, nx_class: str) -> Any:
    group = parent.create_group(name)
    group.attrs["NX_class"] = nx_class
    return group
