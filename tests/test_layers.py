"""Imports point one way, and each heavy library is known to one package."""

import ast

import pytest

from tests.helpers import ROOT

LAYERS = [
    {"cli"},
    {"bench"},
    {"batch"},
    {"api"},
    {"cluster"},
    {"job"},
    {"report"},
    {"admission"},
    {"reduction", "mr"},
    {"diagnoses"},
    {"corrections"},
    {"merging"},
    {"scaling"},
    {"symmetry", "beamstop"},
    {"formats", "store", "simulation"},
    {"disk"},
    {"compute"},
    {"records"},
]
DEPTH = {package: depth for depth, layer in enumerate(LAYERS) for package in layer}
OWNERS = {
    "cupy": "compute",
    "cupyx": "compute",
    "llvmlite": "compute",
    "numba": "compute",
    "bokeh": "cluster",
    "cryptography": "cluster",
    "dask": "cluster",
    "dask_cuda": "cluster",
    "dask_jobqueue": "cluster",
    "distributed": "cluster",
    "prometheus_client": "cluster",
    "tornado": "cluster",
    "fabio": "formats",
    "h5py": "formats",
    "hdf5plugin": "formats",
    "IPython": "report",
    "jinja2": "report",
    "PIL": "report",
    "msgpack": "formats",
    "typer": "cli",
}
SCIENCE = {
    "mr",
    "reduction",
    "diagnoses",
    "corrections",
    "merging",
    "scaling",
    "symmetry",
    "beamstop",
}


def imported_by(package):
    for path in (ROOT / "jfmerge" / package).glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name.split(".") for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield node.module.split(".")


def test_every_package_has_its_layer():
    assert {path.parent.name for path in (ROOT / "jfmerge").glob("*/__init__.py")} == set(DEPTH)


@pytest.mark.parametrize("package", sorted(DEPTH))
def test_a_package_imports_only_what_lies_below_it(package):
    imports = list(imported_by(package))
    ours = {name[1] for name in imports if name[0] == "jfmerge" and name[1:]} - {package, "errors"}
    assert all(DEPTH[other] > DEPTH[package] for other in ours), ours
    assert package not in SCIENCE or not ours & {"formats", "store", "simulation"}
    assert {OWNERS.get(name[0], package) for name in imports} == {package}
