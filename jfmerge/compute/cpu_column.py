"""A kernel's array for Numba: an address and a size, as on the GPU.

Numba's own has seven fields and tests every index for counting from the end. This one compiles
faster and runs faster.
"""

import operator
from typing import Any

from numba.core import cgutils, types
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import (
    intrinsic,
    lower_builtin,
    make_attribute_wrapper,
    models,
    register_model,
)


class Column(types.Type):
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
