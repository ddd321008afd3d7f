"""Compiled kernels for a kind of card. Nothing here needs one."""

from collections.abc import Sequence
from functools import cache
from importlib import import_module

from jfmerge.compute.device import gpu_count, gpu_problem
from jfmerge.compute.source import KernelSource
from jfmerge.errors import InputError


def code_name(source: KernelSource, architecture: str) -> str:
    """`architecture` is a compute capability, such as 90."""
    return f"{source.name}_{source.digest_with('cuda_source')}_{_versions()}_sm{architecture}.cubin"


def compile_kernel(source: KernelSource, architecture: str) -> bytes:
    from jfmerge.compute.cuda_source import compile_without_card, cuda_source

    return compile_without_card(cuda_source(source), architecture)


def architectures_for(named: Sequence[int]) -> list[str]:
    """Those that are named, or else those of the cards that are here."""
    if not named:
        cards = range(0 if gpu_problem() else gpu_count())
        return sorted({import_module("cupy").cuda.Device(n).compute_capability for n in cards})
    known = import_module("cupy_backends.cuda.libs.nvrtc").getSupportedArchs()
    for number in named:
        if number not in known:
            raise InputError(f"--gpu {number}: this CUDA compiles for {', '.join(map(str, known))}")
    return [str(number) for number in dict.fromkeys(named)]


@cache
def _versions() -> str:
    """A driver runs the code of its own major version of CUDA, and of earlier ones."""
    cupy = import_module("cupy")
    return f"cupy{cupy.__version__}_cuda{cupy.cuda.driver.get_build_version() // 1000}"
