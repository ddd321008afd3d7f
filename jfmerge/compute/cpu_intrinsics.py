"""What Numba is taught for the CPU's kernels: their array type, and a few operations in LLVM."""

import itertools
import operator
import platform
from collections.abc import Sequence
from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import intrinsic, lower_builtin, make_attribute_wrapper, models, register_model

from jfmerge.compute.kernel_source import ArgumentType, ArrayType, RecordType

_WORD = ir.IntType(64)
# In NumPy's PyArrayObject, the address of the elements follows the head that all objects have.
_DATA_OFFSET = object.__basicsize__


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


def reader_of(*groups: Sequence[ArgumentType]) -> Any:
    """Returns a function that reads packed words at an address, and gives a tuple for each group.

    The first word of an array is its `id`, since Python takes a microsecond to tell its address.
    """
    result = _tuple_of([_tuple_of(list(map(_numba_type, group))) for group in groups])

    def build(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        offsets = itertools.count(0, 8)

        def load(address: Any, offset: int, kind: Any) -> Any:
            place = builder.add(address, _WORD(offset))
            return builder.load(builder.inttoptr(place, context.get_value_type(kind).as_pointer()))

        def read(kind: Any) -> Any:
            if isinstance(kind, types.BaseTuple):
                return context.make_tuple(builder, kind, [read(field) for field in kind])
            if isinstance(kind, Column):
                data = load(read(types.int64), _DATA_OFFSET, types.CPointer(kind.element))
                return cgutils.make_anonymous_struct(builder, [data, read(types.int64)])
            return load(args[0], next(offsets), kind)

        return read(result)

    return intrinsic(lambda _context, _address: (result(types.int64), build))


def _numba_type(kind: ArgumentType) -> Any:
    if isinstance(kind, RecordType):
        return _tuple_of([_numba_type(field) for _, field in kind.fields], kind.python)
    if isinstance(kind, ArrayType):
        return Column(numba.from_dtype(kind.dtype))
    return types.float64 if kind.python is float else types.int64


def _tuple_of(fields: list[Any], named: type[Any] | None = None) -> Any:
    return types.BaseTuple.from_types(fields, named)


@intrinsic
def bits_of(_context: Any, _value: Any) -> Any:
    return types.int64(types.float64), lambda _c, builder, _s, args: builder.bitcast(args[0], _WORD)


@intrinsic
def fetch(_context: Any, column: Any, _i: Any) -> Any:
    """Prefetches an element for reading, into all caches. A wrong address does no harm."""

    def build(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        place = builder.gep(builder.extract_value(args[0], 0), [args[1]])
        given = [builder.bitcast(place, cgutils.voidptr_t), *map(cgutils.int32_t, (0, 3, 1))]
        kind = ir.FunctionType(ir.VoidType(), [each.type for each in given])
        builder.call(
            cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0"), given
        )
        return context.get_dummy_value()

    return types.none(column, types.int64), build


@intrinsic
def added(_context: Any, totals: Any, values: Any) -> Any:
    """Returns the sum of two tuples of floats, term by term."""

    def build(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        left, right = (cgutils.unpack_tuple(builder, each) for each in args)
        sums = [builder.fadd(*pair) for pair in zip(left, right, strict=True)]
        return context.make_tuple(builder, totals, sums)

    return totals(totals, totals), build


@intrinsic
def add_at(_context: Any, sums: Any, _first: Any, values: Any) -> Any:
    """Adds a tuple of floats to the elements of a column, from the given one on."""

    def build(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        for term, value in enumerate(cgutils.unpack_tuple(builder, args[2])):
            place = builder.gep(_place(builder, args), [_WORD(term)], inbounds=True)
            builder.store(builder.fadd(builder.load(place), value), place)
        return context.get_dummy_value()

    return types.none(sums, types.int64, types.UniTuple(types.float64, len(values))), build


@intrinsic
def within(_context: Any, _keys: Any, _first: Any, _low: Any, _high: Any) -> Any:
    """Returns a bit for each of 64 keys, from the given one on: whether low ≤ key < high."""
    vector = ir.VectorType(ir.IntType(32), 64)

    def build(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        def repeated(value: Any) -> Any:
            first = builder.insert_element(vector(None), value, _WORD(0))
            return builder.shuffle_vector(first, first, vector([0] * vector.count))

        keys = builder.load(builder.bitcast(_place(builder, args), vector.as_pointer()), align=4)
        above = builder.icmp_signed(">=", keys, repeated(args[2]))
        below = builder.icmp_signed("<", keys, repeated(args[3]))
        return builder.bitcast(builder.and_(above, below), _WORD)

    return types.int64(Column(types.int32), types.int64, types.int32, types.int32), build


@intrinsic
def lowest_bit(_context: Any, _word: Any) -> Any:
    """Returns the number of the lowest bit that is set in a word that is not 0."""

    def build(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], cgutils.true_bit)

    return types.int64(types.int64), build


@intrinsic
def words_at(_context: Any, _address: Any) -> Any:
    """Returns the 64-bit integers at an address, as a column without a size."""

    def build(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        data = builder.inttoptr(args[0], _WORD.as_pointer())
        return cgutils.make_anonymous_struct(builder, [data, _WORD(0)])

    return Column(types.int64)(types.int64), build


def atomic(operation: str) -> Any:
    """Returns a function (words, i, value) that changes a word at once, and gives its old value."""

    def build(_context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        return builder.atomic_rmw(operation, _place(builder, args), args[2], "seq_cst")

    form = types.int64(Column(types.int64), types.int64, types.int64)
    return intrinsic(lambda _context, _words, _i, _value: (form, build))


@intrinsic
def pause(_context: Any) -> Any:
    """Leaves the core to its other hardware thread for a moment, where there is a way to ask."""
    name = "llvm.x86.sse2.pause" if platform.machine() == "x86_64" else "llvm.sideeffect"

    def build(context: Any, builder: Any, _signature: Any, _args: Any) -> Any:
        kind = ir.FunctionType(ir.VoidType(), [])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, name), [])
        return context.get_dummy_value()

    return types.none(), build


@intrinsic
def loop_fails(_context: Any, _loop: Any, _task: Any, _tasks: Any, _words: Any) -> Any:
    """Calls the compiled loop at an address, and returns whether it raised an exception."""
    taken = [types.int64] * 3

    def build(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        convention = context.call_conv
        kind = convention.get_function_type(types.none, taken)
        loop = builder.inttoptr(args[0], kind.as_pointer())
        outputs = [cgutils.alloca_once(builder, each.pointee) for each in kind.args[:2]]
        status = builder.call(loop, [*outputs, *args[1:]])
        return builder.icmp_signed(">", status, status.type(0))

    return types.boolean(types.int64, *taken), build
