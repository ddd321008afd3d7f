"""Imports point one way, and each heavy library is known to one package.

Every import counts: inside functions, for type checking, and through `import_module`.
"""

import ast
import re
import sys
import tomllib
from graphlib import TopologicalSorter

import pytest

import jfmerge
from tests.helpers import ROOT

LAYERS = [
    {"cli"},
    {"bench"},
    {"batch"},
    {"api"},
    {"cluster"},
    {"pipeline"},
    {"report"},
    {"mr"},
    {"scaling", "refinement"},
    {"merging"},
    {"symmetry", "beamstop"},
    {"formats", "simulation"},
    {"store"},
    {"compute"},
    {"records"},
    {"errors"},
]
DEPTH = {package: depth for depth, layer in enumerate(LAYERS) for package in layer}
OWNERS = {
    "cupy": "compute",
    "cupyx": "compute",
    "cupy_backends": "compute",
    "llvmlite": "compute",
    "numba": "compute",
    "pynvml": "compute",
    "bokeh": "cluster",
    "cryptography": "cluster",
    "dask": "cluster",
    "dask_jobqueue": "cluster",
    "distributed": "cluster",
    "prometheus_client": "cluster",
    "tornado": "cluster",
    "fabio": "formats",
    "h5py": "formats",
    "hdf5plugin": "formats",
    "isal": "formats",
    "IPython": "report",
    "jinja2": "report",
    "markupsafe": "report",
    "PIL": "report",
    "msgpack": "formats",
    "pandas": "pipeline",
    "click": "cli",
    "google_crc32c": "store",
    "rich": "report",
}
SCIENCE = {
    "refinement",
    "mr",
    "merging",
    "scaling",
    "symmetry",
    "beamstop",
}
DISTRIBUTIONS = {
    "PIL": "pillow",
    "cupyx": "cupy",
    "cupy_backends": "cupy",
    "pynvml": "nvidia-ml-py",
}
# Imported only inside a notebook.
NOT_REQUIRED = {"IPython"}

FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "jfmerge").rglob("*.py")
}


def module_of(parent, name):
    """Where `parent.name` comes from."""
    if parent == "jfmerge" and name in jfmerge._MODULES:
        return f"jfmerge.{jfmerge._MODULES[name]}"
    return f"{parent}.{name}" if f"{parent}.{name}" in FILES else parent


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        match node:
            case ast.Import(names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module, names, level):
                assert level == 0, f"{path} has a relative import"
                yield from (module_of(module, alias.name) for alias in names)
            case ast.Attribute(ast.Name("jfmerge"), name):
                yield module_of("jfmerge", name)
            case ast.Call(ast.Name("import_module"), [ast.Constant(name)]):
                yield name


@pytest.fixture(scope="module")
def imports():
    """By module. The package's own `__init__` is left out: it imports on first use."""
    return {name: set(imported_by(path)) for name, path in FILES.items() if name != "jfmerge"}


def test_every_package_has_its_layer():
    parts = {name.split(".")[1] for name in FILES if "." in name}
    assert parts == {*DEPTH, "__main__"}


@pytest.mark.parametrize("package", sorted(DEPTH))
def test_a_package_imports_only_what_lies_below_it(imports, package):
    own = [names for module, names in imports.items() if module.split(".")[1] == package]
    names = [name.split(".") for name in set().union(*own)]
    ours = {name[1] for name in names if name[0] == "jfmerge" and name[1:]} - {package}
    assert {other for other in ours if DEPTH[other] <= DEPTH[package]} == set()
    assert package not in SCIENCE or not ours & {"formats", "store", "simulation"}
    assert {name[0] for name in names if OWNERS.get(name[0], package) != package} == set()


def test_no_modules_import_each_other_in_a_circle(imports):
    order = TopologicalSorter(imports).static_order()
    assert set(order) >= imports.keys()


def test_every_library_that_is_imported_is_required(imports):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    wanted = project["dependencies"] + project["optional-dependencies"]["cuda13"]
    required = {re.match(r"[\w-]+", each)[0].removesuffix("-cuda13x") for each in wanted}
    libraries = {name.split(".")[0] for name in set().union(*imports.values())}
    libraries -= {"jfmerge", *sys.stdlib_module_names, *NOT_REQUIRED}
    assert {DISTRIBUTIONS.get(name, name.replace("_", "-")) for name in libraries} <= required
