"""A small computation with a known answer, which uses the compiler, a sort and a product."""

import numpy as np

from jfmerge.compute.device import Device
from jfmerge.compute.kernel import SumKernel
from jfmerge.records.arrays import F64


def self_test(device: Device) -> bool:
    values = np.arange(1000.0)
    keys = (np.arange(1000) % 7).astype(np.int32)
    resident = device.upload(values)
    count, squares = _count_and_square(device.group_by(device.upload(keys), 7), resident)
    return bool(
        (count == np.bincount(keys)).all()
        and (squares == np.bincount(keys, values**2)).all()
        and device.gram(resident.reshape(-1, 1))[0, 0] == squares.sum()
    )


@SumKernel
def _count_and_square(i: int, values: F64) -> tuple[float, float]:
    return 1.0, values[i] * values[i]
