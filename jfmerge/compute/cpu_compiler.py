"""Compiling a kernel with Numba to an object file for this processor.

The body is inlined into a loop that runs one of a launch's tasks. The loop's words are a head,
which `cpu.Cpu` makes, and then the body's arguments from `kernel_source.Packer`.
"""

import ctypes
import re
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numba
from numba.extending import register_jitable

from jfmerge.compute.cpu_intrinsics import (
    add_at,
    added,
    bits_of,
    fetch,
    lowest_bit,
    reader_of,
    within,
)
from jfmerge.compute.kernel import prefetch
from jfmerge.compute.kernel_source import COUNTED_AT_ONCE, KernelSource, argument_type, float_bits
from jfmerge.records.arrays import F64, I32

# Kernels allocate nothing; without Numba's runtime they also need nothing of it when they run.
_OPTIONS = {
    "error_model": "numpy",
    "_nrt": False,
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}

Loop = Callable[[int, int, int], None]
"""Takes the number of a task, the number of tasks, and the address of the words."""

inlined: Callable[[Any], Any] = register_jitable(forceinline=True, **_OPTIONS)
# Callees that kernels share are compiled once in a process.
_CALLEES: dict[FunctionType, Any] = {}


def kernel_code(source: KernelSource) -> bytes:
    """Returns the object code of a kernel's `Loop`."""
    body = inlined(source.rebuilt({float_bits: bits_of, prefetch: fetch}, inlined, _CALLEES))
    make = _sum_loop if source.terms else _count_loop if source.counts else _item_loop
    return object_code(make(source, body), source.name)


def object_code(function: Any, name: str) -> bytes:
    """Returns a line with the symbol of a function of integers, followed by its object file."""
    signature = numba.void(*[numba.int64] * function.__code__.co_argcount)
    (compiled,) = numba.njit(signature, **_OPTIONS)(function).overloads.values()
    _check_imports(name, compiled.library.get_llvm_str())
    _, _, (code, _) = compiled.library.serialize_using_object_code()
    return compiled.fndesc.mangled_name.encode() + b"\n" + code


def _check_imports(name: str, assembly: str) -> None:
    """Refuses code that needs a symbol of Numba's, which would crash a process that has not loaded
    it.
    """
    process = ctypes.CDLL(None)
    for symbol in re.findall(r"^declare .*?@\"?([\w.]+)", assembly, re.MULTILINE):
        if not symbol.startswith("llvm.") and not hasattr(process, symbol):
            raise TypeError(f"{name} needs {symbol}, which a kernel cannot use")


def _reader(source: KernelSource, *head: Any) -> Any:
    return reader_of(list(map(argument_type, head)), [kind for _, kind in source.parameters])


def _item_loop(source: KernelSource, body: Any) -> Loop:
    read = _reader(source, int)

    def loop(task: int, tasks: int, words: int) -> None:
        (items,), arguments = read(words)
        for i in range(items * task // tasks, items * (task + 1) // tasks):
            body(i, *arguments)

    return loop


def _count_loop(source: KernelSource, body: Any) -> Loop:
    """Each task has a histogram of its own, followed by room to list the cells of some rows.

    A store whose address takes long to compute would hold up the loads of the next row.
    """
    read = _reader(source, int, int, I32)

    def loop(task: int, tasks: int, words: int) -> None:
        (rows, cells, counts), arguments = read(words)
        base = counts.size // tasks * task
        _clear(counts, base, base + cells)
        row, stop = rows * task // tasks, rows * (task + 1) // tasks
        while row < stop:
            size = _lesser(stop - row, COUNTED_AT_ONCE)
            for n in range(size):
                cell = numba.int64(body(row + n, *arguments))
                counts[base + cells + n] = cell if 0 <= cell < cells else -1
            _count_listed(counts, base, base + cells, size)
            row += size

    return loop


@inlined
def _count_listed(counts: I32, base: int, first: int, size: int) -> None:
    cell, others = counts[first], 0
    for n in range(first, first + size):
        others |= counts[n] ^ cell
    if others == 0 and cell >= 0:
        # One by one, each addition would wait for the one before.
        counts[base + cell] += size
        return
    for n in range(first, first + size):
        cell = counts[n]
        if cell >= 0:
            counts[base + cell] += 1


def _sum_loop(source: KernelSource, body: Any) -> Loop:
    """The rows are cut into parts, and each part is added in the order of its rows."""
    read = _reader(source, int, int, int, I32, I32, F64)
    terms, zeros = source.terms, (0.0,) * source.terms

    def loop(task: int, tasks: int, words: int) -> None:
        head, arguments = read(words)
        _, _, _, keys, starts, sums = head
        if starts.size:
            row, stop, key, place = _begin_segments(task, terms, *head)
            while row < stop:
                end, totals = _lesser(starts[key], stop), zeros
                for i in range(row, end):
                    totals = added(totals, body(i, *arguments))
                add_at(sums, place, totals)
                row, key, place = end, key + 1, key * terms
        else:
            row, stop, low, high, base = _begin_keys(task, tasks, terms, *head)
            while row < stop:
                wanted = _wanted_rows(keys, row, stop, low, high)
                while wanted != 0:
                    i, wanted = row + lowest_bit(wanted), wanted & (wanted - 1)
                    add_at(sums, base + keys[i] * terms, body(i, *arguments))
                row += 64

    return loop


@inlined
def _begin_segments(
    part: int, terms: int, rows: int, count: int, parts: int, owners: I32, starts: I32, sums: F64
) -> tuple[int, int, int, int]:
    """Clears a part's sums, and returns its first row, its end, its first key and a spare place.

    A part has the keys that start in it. The rows before those go to its spare place, which follows
    the sums of all keys, and their key is noted in `owners`.
    """
    row, stop = rows * part // parts, rows * (part + 1) // parts
    low = _first_key_from(row, starts)
    high = _first_key_from(stop, starts) if part + 1 < parts else count
    spare = (count + part) * terms
    _clear(sums, low * terms, high * terms)
    _clear(sums, spare, spare + terms)
    owners[part] = low - 1
    return row, _lesser(starts[count], stop), low, spare


@inlined
def _begin_keys(
    task: int,
    tasks: int,
    terms: int,
    rows: int,
    count: int,
    parts: int,
    _k: I32,
    _s: I32,
    sums: F64,
) -> tuple[int, int, int, int, int]:
    """Clears a task's sums, and returns its rows, its keys, and where the sums of its part begin.

    Each part has sums of its own for all keys. Several tasks can share a part, by ranges of keys.
    """
    part, share, shares = task % parts, task // parts, tasks // parts
    low, high = count * share // shares, count * (share + 1) // shares
    base = sums.size // parts * part
    _clear(sums, base + low * terms, base + high * terms)
    return rows * part // parts, rows * (part + 1) // parts, low, high, base


@inlined
def _wanted_rows(keys: I32, row: int, stop: int, low: int, high: int) -> int:
    """Returns a bit for each of the next 64 rows, since a branch for each would be mispredicted."""
    if row + 64 <= stop:
        return within(keys, row, low, high)
    wanted = 0
    for n in range(stop - row):
        if low <= keys[row + n] < high:
            wanted |= 1 << n
    return wanted


@inlined
def _first_key_from(row: int, starts: I32) -> int:
    low, high = 0, starts.size - 1
    while low < high:
        middle = (low + high) >> 1
        if starts[middle] < row:
            low = middle + 1
        else:
            high = middle
    return low


@inlined
def _clear(column: Any, start: int, stop: int) -> None:
    for i in range(start, stop):
        column[i] = 0


@inlined
def _lesser(left: int, right: int) -> int:
    return left if left < right else right
