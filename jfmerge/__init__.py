"""Scaling and merging of X-ray rotation data. The names in `__all__` are the public interface."""

from importlib import import_module

# Importing `typing` would take milliseconds, in which the command line has no handler for Ctrl-C.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from jfmerge.api import ingest, load, mask, place, refine, run
    from jfmerge.cluster.client import Cluster, connect
    from jfmerge.cluster.job import Job
    from jfmerge.errors import CancelledError, InputError, JfmergeError, ResourceError
    from jfmerge.pipeline.result import MaskResult, Result, SearchResult
    from jfmerge.records.reflections import Reflections
    from jfmerge.records.sweep import Geometry, Sweep

__version__ = "0.1.0"

__all__ = [
    "CancelledError",
    "Cluster",
    "Geometry",
    "InputError",
    "JfmergeError",
    "Job",
    "MaskResult",
    "Reflections",
    "ResourceError",
    "Result",
    "SearchResult",
    "Sweep",
    "connect",
    "ingest",
    "load",
    "mask",
    "place",
    "refine",
    "run",
]

# Imported on first use, so that the command line starts without NumPy.
_MODULES = {
    "CancelledError": "errors",
    "Cluster": "cluster.client",
    "Geometry": "records.sweep",
    "InputError": "errors",
    "JfmergeError": "errors",
    "Job": "cluster.job",
    "MaskResult": "pipeline.result",
    "Reflections": "records.reflections",
    "ResourceError": "errors",
    "Result": "pipeline.result",
    "SearchResult": "pipeline.result",
    "Sweep": "records.sweep",
    "connect": "cluster.client",
    "ingest": "api",
    "load": "api",
    "mask": "api",
    "place": "api",
    "refine": "api",
    "run": "api",
}


def __getattr__(name: str) -> "Any":
    if name not in _MODULES:
        raise AttributeError(f"module 'jfmerge' has no attribute {name!r}")
    return getattr(import_module(f"jfmerge.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
