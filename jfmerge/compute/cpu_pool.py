"""Loading the CPU's machine code, and running a kernel's tasks on a pool of threads.

The code is loaded with llvmlite alone, because Numba is slow to import and is needed only to
compile. The pool's threads never leave `cpu_pool_code`, so a launch takes them no turn at the GIL.
"""

import ctypes
import hashlib
import os
import threading
from collections.abc import Callable
from functools import cache
from typing import Any

from jfmerge.compute.kernel_cache import machine_code
from jfmerge.compute.kernel_source import KernelSource, modules_digest
from jfmerge.compute.threads import thread_count

_COMPILER = "cpu_compiler", "cpu_intrinsics"
# Numba's functions return a status, and first take pointers for a result and an exception.
_ENTER = ctypes.CFUNCTYPE(
    ctypes.c_int32, *(ctypes.c_void_p,) * 4, *(ctypes.c_int64,) * 2, ctypes.c_char_p
)
_STATE_BYTES = 1024
_SEMAPHORES = 0, 128

_LOOPS: dict[KernelSource, int] = {}
_LOADING = threading.Lock()


def launch(source: KernelSource, tasks: int, words: bytes) -> None:
    """Runs the tasks of a kernel's loop. Not even Ctrl-C makes it return before they have ended."""
    if source not in _LOOPS:
        with _LOADING:
            _pool_code()
            if source not in _LOOPS:
                _LOOPS[source] = _load(code_name(source), lambda: compile_kernel(source))
    if _pool().fails(_LOOPS[source], tasks, words):
        raise RuntimeError(f"the kernel {source.name} failed")


class _Pool:
    """Helper threads, which serve one launch at a time together with its caller."""

    def __init__(self) -> None:
        self._enter = _ENTER(_pool_code())
        self._unused = ctypes.create_string_buffer(16)
        # Every helper's call refers to this, so it outlives even the interpreter.
        self._state = ctypes.create_string_buffer(_STATE_BYTES)
        for offset in _SEMAPHORES:
            ctypes.CDLL(None).sem_init(ctypes.byref(self._state, offset), 0, 0)
        self._threads = 1
        self._turn = threading.Lock()

    def fails(self, loop: int, tasks: int, words: bytes) -> bool:
        threads, unused = min(tasks, thread_count()), self._unused
        if threads == 1:
            return bool(self._enter(unused, unused, None, loop, tasks, 1, words) > 0)
        with self._turn:
            while self._threads < threads:
                idle = unused, unused, self._state, None, 0, 0, None
                threading.Thread(None, self._enter, "jfmerge-kernels", idle, daemon=True).start()
                self._threads += 1
            return bool(self._enter(unused, unused, self._state, loop, tasks, threads, words) > 0)


@cache
def _pool() -> _Pool:
    return _Pool()


@cache
def _pool_code() -> int:
    return _load(code_name(None), lambda: compile_kernel(None))


def code_name(source: KernelSource | None) -> str:
    """Returns the name of a kernel's file in the cache, for this processor. None is the pool."""
    if source is None:
        return f"pool_{modules_digest(*_COMPILER, 'cpu_pool_code')}_{_processor_digest()}.o"
    return f"{source.name}_{source.digest_with(*_COMPILER)}_{_processor_digest()}.o"


def compile_kernel(source: KernelSource | None) -> bytes:
    """Returns the machine code for this processor that is saved under `code_name`."""
    from jfmerge.compute import cpu_compiler, cpu_pool_code

    if source is None:
        return cpu_compiler.object_code(cpu_pool_code.enter, "the pool")
    return cpu_compiler.kernel_code(source)


def _load(name: str, compile_it: Callable[[], bytes]) -> int:
    """Returns the address of compiled code, which stays loaded until the process has ended."""
    symbol, _, code = machine_code(name, compile_it).partition(b"\n")
    llvm = _llvm()
    # An engine of its own, since two kernels can have symbols of the same name.
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(jit=True)
    engine = llvm.create_mcjit_compiler(empty := llvm.parse_assembly(""), machine)
    # To compile the empty module would take five times as long as all the rest.
    engine.remove_module(empty)
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    address = int(engine.get_function_address(symbol.decode()))
    engine.detach()
    return address


def _after_fork() -> None:
    global _LOADING
    _LOADING = threading.Lock()
    _pool.cache_clear()


os.register_at_fork(after_in_child=_after_fork)


@cache
def _llvm() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm


@cache
def _processor_digest() -> str:
    """Identifies the kind of processor, since machines of different kinds can share a cache."""
    llvm = _llvm()
    facts = [
        llvm.get_process_triple(),
        llvm.get_host_cpu_name(),
        llvm.get_host_cpu_features().flatten(),
    ]
    facts += [os.environ.get(f"NUMBA_CPU_{name}", "") for name in ("NAME", "FEATURES")]
    return hashlib.sha256(" ".join(facts).encode()).hexdigest()[:8]
