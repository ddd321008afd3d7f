"""Compiling a kernel to an object file for this processor. Only this module imports Numba.

The body is inlined into a generated loop, which unpacks its arguments from the words of
`kernel_source.Packer`. The second half of the module teaches Numba the array type of kernels.
"""

import ctypes
import itertools
import operator
import re
from collections.abc import Iterator
from typing import Any

import numba
import numpy as np
from numba.core import cgutils, types
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import intrinsic, lower_builtin, make_attribute_wrapper, models, register_model

from jfmerge.compute.kernel_source import ArgumentType, ArrayType, KernelSource, RecordType

# Kernels allocate nothing; without Numba's runtime they also need nothing of it when they run.
_OPTIONS = {
    "error_model": "numpy",
    "_nrt": False,
    "no_cpython_wrapper": True,
    "no_cfunc_wrapper": True,
}

_ITEM_LOOP = """\
    for i in range(start, stop):
        body(i, {arguments})
"""

_SUM_LOOP = """\
    keys = column(keys_at, stop, np.int32)
    sums = column(sums_at, 0, np.float64)
    for i in range(start, stop):
        key = np.int64(keys[i])
        if key >= 0:
            values = body(i, {arguments})
            for term in range({terms}):
                sums[key * {terms} + term] += values[term]
"""

_COUNT_LOOP = """\
    counts = column(sums_at, 0, np.int64)
    for i in range(start, stop):
        cell = np.int64(body(i, {arguments}))
        if cell >= 0:
            counts[cell] += 1
"""

_LOOP = """\
def {name}(start, stop, words_at, keys_at, sums_at):
    words = column(words_at, {words}, np.int64)
    reals = column(words_at, {words}, np.float64)
{unpacking}
{loop}"""


def object_code(source: KernelSource) -> bytes:
    """Returns a line with the name of the loop's symbol, followed by the object file."""
    inline = numba.njit(forceinline=True, **_OPTIONS)
    scope: dict[str, Any] = {"np": np, "column": column}
    scope |= {"__name__": "jfmerge", "body": inline(source.rebuilt({}, inline))}
    words, names = itertools.count(), [f"arg_{name}" for name, _ in source.parameters]
    values = [_unpacked(kind, words, scope) for _, kind in source.parameters]
    loop = _SUM_LOOP if source.terms else _COUNT_LOOP if source.counts else _ITEM_LOOP
    text = _LOOP.format(
        name=(name := f"loop_{source.digest}"),
        words=next(words),
        unpacking="\n".join(f"    {n} = {v}" for n, v in zip(names, values, strict=True)),
        loop=loop.format(arguments=", ".join(names), terms=source.terms),
    )
    exec(compile(text, f"<{source.name}>", "exec"), scope)
    (compiled,) = numba.njit(types.void(*[types.int64] * 5), **_OPTIONS)(
        scope[name]
    ).overloads.values()
    _check_imports(source, compiled.library.get_llvm_str())
    _, _, (code, _) = compiled.library.serialize_using_object_code()
    return compiled.fndesc.mangled_name.encode() + b"\n" + code


def _unpacked(kind: ArgumentType, words: Iterator[int], scope: dict[str, Any]) -> str:
    """Returns the Python expression that builds one argument from the next words."""
    if isinstance(kind, RecordType):
        scope[name := f"record_{len(scope)}"] = kind.python
        return f"{name}({', '.join(_unpacked(field, words, scope) for _, field in kind.fields)})"
    if isinstance(kind, ArrayType):
        return f"column(words[{next(words)}], words[{next(words)}], np.{kind.dtype})"
    return f"{'reals' if kind.python is float else 'words'}[{next(words)}]"


def _check_imports(source: KernelSource, assembly: str) -> None:
    """Refuses code that needs a symbol of Numba's, which would crash a process that has not loaded
    it.
    """
    process = ctypes.CDLL(None)
    for symbol in re.findall(r"^declare .*?@\"?([\w.]+)", assembly, re.MULTILINE):
        if not symbol.startswith("llvm.") and not hasattr(process, symbol):
            raise TypeError(f"{source.name} needs {symbol}, which a kernel cannot use")


class Column(types.Type):
    """A kernel's array for Numba: an address and a size, as on the GPU.

    Numba's own array has seven fields, and tests every index for being negative. This one compiles
    faster and runs faster.
    """

    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(f"Column_{element}")


@register_model(Column)
class _Layout(models.StructModel):
    def __init__(self, manager: Any, kind: Column) -> None:
        super().__init__(
            manager, kind, [("data", types.CPointer(kind.element)), ("size", types.int64)]
        )


make_attribute_wrapper(Column, "size", "size")


@intrinsic
def column(_context: Any, _address: Any, _size: Any, element: Any) -> Any:
    kind = Column(element.instance_type)

    def build(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        made = cgutils.create_struct_proxy(kind)(context, builder)
        made.data = builder.inttoptr(args[0], context.get_data_type(kind.element).as_pointer())
        made.size = args[1]
        return made._getvalue()

    return kind(types.int64, types.int64, element), build


@infer_global(operator.getitem)
class _Load(AbstractTemplate):
    def generic(self, args: Any, _keywords: Any) -> Any:
        kind, index = args
        if isinstance(kind, Column) and isinstance(index, types.Integer):
            return signature(kind.element, kind, types.int64)
        return None


@infer_global(operator.setitem)
class _Store(AbstractTemplate):
    def generic(self, args: Any, _keywords: Any) -> Any:
        kind, index, _ = args
        if isinstance(kind, Column) and isinstance(index, types.Integer):
            return signature(types.none, kind, types.int64, kind.element)
        return None


@lower_builtin(operator.getitem, Column, types.int64)
def _load(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
    return builder.load(_place(builder, args))


@lower_builtin(operator.setitem, Column, types.int64, types.Any)
def _store(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
    builder.store(args[2], _place(builder, args))
    return context.get_dummy_value()


def _place(builder: Any, args: Any) -> Any:
    return builder.gep(builder.extract_value(args[0], 0), [args[1]], inbounds=True)
