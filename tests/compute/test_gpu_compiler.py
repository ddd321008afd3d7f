"""Every kernel is compiled for the GPU, which needs CuPy and NVRTC but no card."""

import importlib
import inspect
import os
import re

import pytest

import tests.kernels
from jfmerge.compute.kernel import KERNELS
from jfmerge.compute.kernel_source import KernelSource
from jfmerge.pipeline.compiling import all_kernels as product_kernels


def all_kernels():
    return [*product_kernels(), *(k for k in KERNELS if k.body.__module__ == "tests.kernels")]


@pytest.fixture(scope="module")
def cuda():
    if os.environ.get("CI") != "true":
        pytest.importorskip("cupy", reason="CuPy is not installed: run `make kernel-compiler`")
    return importlib.import_module("jfmerge.compute.gpu_compiler")


def test_the_search_finds_the_kernels_of_every_stage():
    packages = {source.body.__module__.split(".")[1] for source in all_kernels()}
    assert packages >= {"compute", "scaling", "merging", "beamstop", "mr"}


@pytest.mark.parametrize("source", all_kernels(), ids=lambda source: source.name)
def test_a_kernel_compiles_and_keeps_no_variable_in_single_precision(cuda, source):
    text = cuda.cuda_source(source)
    assert cuda.compile_without_card(text).startswith(b"\x7fELF")
    assert single_precision_variables(text) == []


def single_precision_variables(text):
    return re.findall(r"\bfloat (\w+)\s*[;=]", text)


def test_a_load_that_is_not_widened_would_be_noticed(cuda):
    source = KernelSource(tests.kernels.narrow_copy)
    assert single_precision_variables(cuda.cuda_source(source)) == ["value"]


def test_the_compiler_reports_an_error_in_words(cuda):
    with pytest.raises(RuntimeError, match="unheard_of"):
        cuda.compile_without_card("__global__ void entry() { unheard_of(); }")


def test_cupy_still_has_the_private_names_that_are_used(cuda):
    parameters = list(inspect.signature(cuda._compile.transpile).parameters)
    assert parameters == ["func", "attributes", "mode", "in_types", "ret_type"]
    used = set(re.findall(r"\b(_compile|_cuda_types|nvrtc)\.(\w+)", inspect.getsource(cuda)))
    assert ("_cuda_types", "ArrayBase") in used
    assert [name for module, name in used if not hasattr(getattr(cuda, module), name)] == []


def test_the_gpu_device_implements_the_whole_interface(cuda):
    assert not inspect.isabstract(importlib.import_module("jfmerge.compute.gpu").Gpu)


def test_the_primitives_compile(cuda):
    from jfmerge.compute.gpu_primitives import SOURCE

    assert cuda.compile_without_card(SOURCE).startswith(b"\x7fELF")
