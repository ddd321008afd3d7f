"""Text, units and classes of groups in NeXus files."""

from typing import Any

import h5py
import numpy as np

# What a `units` attribute may say, and the factor to Å or degrees. Without one, those are meant.
WAVELENGTHS = {"a": 1.0, "å": 1.0, "angstrom": 1.0, "angstroms": 1.0, "nm": 10.0, "m": 1e10}
ANGLES = dict.fromkeys(("deg", "degree", "degrees", "°"), 1.0)
ANGLES |= dict.fromkeys(("rad", "radian", "radians"), 180 / np.pi)


def text(value: Any) -> str:
    item = np.asarray(value).ravel()[0]
    return (item.decode() if isinstance(item, bytes) else str(item)).strip()


def attribute(node: Any, name: str) -> str:
    """Empty where it is absent."""
    return text(node.attrs.get(name, ""))


def groups_of_class(parent: Any, nx_class: str, usual_name: str) -> list[Any]:
    """The children of a class, and the one of the usual name, whose class may not be stated."""
    return [
        child
        for name in parent
        if not isinstance(parent.get(name, getlink=True), h5py.ExternalLink) or name == usual_name
        if isinstance(child := parent.get(name), h5py.Group)
        if name == usual_name or attribute(child, "NX_class") == nx_class
    ]


def new_group(parent: Any, name: str, nx_class: str) -> Any:
    group = parent.create_group(name)
    group.attrs["NX_class"] = nx_class
    return group
