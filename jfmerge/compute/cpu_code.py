"""Loading a compiled kernel into this process. Numba takes a second to start, and is not needed."""

import ctypes
import hashlib
import os
from collections.abc import Callable
from functools import cache
from typing import Any

from jfmerge.compute.code_cache import machine_code
from jfmerge.compute.source import KernelSource

Loop = Callable[[int, int, bytes, int, int], None]
"""Takes the first item, the end, the arguments' words, and the addresses of keys and sums."""

# Numba's convention: a status, from places for the result and for an exception, and the arguments.
_SIGNATURE = ctypes.CFUNCTYPE(
    ctypes.c_int32,
    *(ctypes.c_void_p,) * 2,
    *(ctypes.c_int64,) * 2,
    ctypes.c_char_p,
    *(ctypes.c_int64,) * 2,
)


def code_name(source: KernelSource) -> str:
    return f"{source.name}_{source.digest_with('cpu_compiler', 'cpu_column')}_{_processor()}.o"


def compile_kernel(source: KernelSource) -> bytes:
    from jfmerge.compute.cpu_compiler import object_code

    return object_code(source)


def load_loop(source: KernelSource) -> Loop:
    """It runs without the GIL. Only one thread at a time may load."""
    symbol, _, code = machine_code(code_name(source), lambda: compile_kernel(source)).partition(
        b"\n"
    )
    llvm = _llvm()
    # An engine of its own, since two kernels can have symbols of the same name.
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), machine)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    function = _SIGNATURE(engine.get_function_address(symbol.decode()))
    unused = ctypes.create_string_buffer(16)

    def loop(
        start: int, stop: int, words: bytes, keys: int, sums: int, _keep: Any = engine
    ) -> None:
        if function(unused, unused, start, stop, words, keys, sums) > 0:
            raise RuntimeError(f"the kernel {source.name} failed")

    return loop


@cache
def _llvm() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm


@cache
def _processor() -> str:
    """Code for one kind must never run on another that shares the folder."""
    llvm = _llvm()
    facts = [
        llvm.get_process_triple(),
        llvm.get_host_cpu_name(),
        llvm.get_host_cpu_features().flatten(),
    ]
    facts += [os.environ.get(f"NUMBA_CPU_{name}", "") for name in ("NAME", "FEATURES")]
    return hashlib.sha256(" ".join(facts).encode()).hexdigest()[:8]
