"""`Device.grams` as one kernel, since cuBLAS has no single call for runs of different lengths."""

import numpy as np

from jfmerge.compute.device import Device
from jfmerge.compute.kernel import ItemKernel
from jfmerge.records.arrays import F64, I64


def grams_by_element(device: Device, matrix: F64, columns: int, starts: I64) -> F64:
    """Returns `Device.grams`, with one item for each element of the result."""
    products = device.empty((len(starts) - 1) * columns**2, np.float64)
    _gram_element(device, len(products), matrix, columns, starts, products)
    return products


@ItemKernel
def _gram_element(item: int, matrix: F64, columns: int, starts: I64, products: F64) -> None:
    run, row, column = item // (columns * columns), item // columns % columns, item % columns
    if column >= row:
        total = 0.0
        for at in range(starts[run] - starts[0], starts[run + 1] - starts[0]):
            total += matrix[at * columns + row] * matrix[at * columns + column]
        products[item] = total
        products[(run * columns + column) * columns + row] = total
