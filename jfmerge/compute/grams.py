"""`Device.grams` as one kernel, since cuBLAS has no single call for runs of different lengths."""

import numpy as np

from jfmerge.compute.device import Device
from jfmerge.compute.kernel import ItemKernel
from jfmerge.records.arrays import F64, I64


def grams_by_element(device: Device, matrix: F64, columns: int, starts: I64) -> F64:
    """Returns `Device.grams`, with one item for every four elements of the result."""
    runs = len(starts) - 1
    products = device.empty(runs * columns**2, np.float64)
    _gram_elements(device, runs * -(-columns // 4) * columns, matrix, columns, starts, products)
    return products


@ItemKernel
def _gram_elements(item: int, matrix: F64, columns: int, starts: I64, products: F64) -> None:
    """Sums four rows of one column. Neighbouring items share the four, so a card reads little."""
    fours = (columns + 3) // 4
    run, row, column = item // (fours * columns), item // columns % fours * 4, item % columns
    if column < row:
        return
    second, third, fourth = min(row + 1, column), min(row + 2, column), min(row + 3, column)
    a, b, c, d = 0.0, 0.0, 0.0, 0.0
    for at in range(starts[run] - starts[0], starts[run + 1] - starts[0]):
        value = matrix[at * columns + column]
        a += value * matrix[at * columns + row]
        b += value * matrix[at * columns + second]
        c += value * matrix[at * columns + third]
        d += value * matrix[at * columns + fourth]
    for n in range(min(4, column + 1 - row)):
        total = a if n == 0 else b if n == 1 else c if n == 2 else d
        products[(run * columns + row + n) * columns + column] = total
        products[(run * columns + column) * columns + row + n] = total
