"""For kernels: a weighted median that needs no scratch memory."""

from math import inf, pi, sqrt

from jfmerge.records.arrays import F32, U8
from jfmerge.scaling.fates import KEPT


def weighted_median(
    values: F32, variances: F32, fates: U8, first: int, stop: int
) -> tuple[float, float]:
    """The median of the kept values with weights 1/σ, and its variance.

    A quickselect that narrows a range of values instead of moving rows. Where the weight divides
    evenly between two values it returns the larger: a lost spot is likelier than a false one.
    """
    total = 0.0
    count = 0
    pivot = 0.0
    for i in range(first, stop):
        if fates[i] == KEPT:
            total += 1.0 / sqrt(float(variances[i]))
            count += 1
            pivot = float(values[i])
    low = -inf
    high = inf
    for _ in range(count):
        below = 0.0
        above = 0.0
        lower_pivot = pivot
        upper_pivot = pivot
        for i in range(first, stop):
            value = float(values[i])
            if fates[i] == KEPT and value < pivot:
                below += 1.0 / sqrt(float(variances[i]))
                lower_pivot = value if value > low else lower_pivot
            elif fates[i] == KEPT and value > pivot:
                above += 1.0 / sqrt(float(variances[i]))
                upper_pivot = value if value < high else upper_pivot
        # The margins keep rounding from deciding between the two halves of an even split.
        if below > 0.500001 * total:
            high = pivot
            pivot = lower_pivot
        elif above > 0.499999 * total:
            low = pivot
            pivot = upper_pivot
        else:
            break
    return pivot, 0.5 * pi * count / (total * total)
