"""CuPy's own kernels, kept with jfmerge's so that they too can be compiled ahead and shared.

CuPy calls this interface experimental, so its version is bounded.
"""

from cupy.cuda import compiler

from jfmerge.compute.code_cache import keep_code, kept_code


class _WithOurs:
    """CuPy's names stand for the source, the compiler and the card."""

    def load(self, name: str) -> bytes | None:
        return kept_code(f"cupy_{name}")

    def save(self, name: str, cubin: bytes, source: str) -> None:
        keep_code(f"cupy_{name}", cubin)


def share_cache_with_cupy() -> None:
    compiler._set_kernel_cache_backend(_WithOurs())
