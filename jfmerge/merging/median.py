"""For kernels: a weighted median that needs no scratch memory."""

from math import inf, sqrt

from jfmerge.records.arrays import F32, U8
from jfmerge.scaling.fates import KEPT

# Values whose variance is within this factor of the smallest count equally.
_EQUAL_VARIANCES = 4.0


def weighted_median(values: F32, variances: F32, fates: U8, first: int, stop: int) -> float:
    """The median of the kept values. Those far less precise than the best count as 1/σ.

    A quickselect that narrows a range of values instead of moving rows. Where the weight divides
    evenly between two values it returns the larger: a lost spot is likelier than a false one.
    """
    good = inf
    pivot = 0.0
    for i in range(first, stop):
        if fates[i] == KEPT:
            good = min(good, _EQUAL_VARIANCES * variances[i])
            pivot = float(values[i])
    low = -inf
    high = inf
    for _ in range(first, stop):
        total = 0.0
        below = 0.0
        above = 0.0
        lower_pivot = pivot
        upper_pivot = pivot
        for i in range(first, stop):
            if fates[i] == KEPT:
                value = float(values[i])
                weight = 1.0 if variances[i] <= good else sqrt(good / variances[i])
                total += weight
                if value < pivot:
                    below += weight
                    lower_pivot = value if value > low else lower_pivot
                elif value > pivot:
                    above += weight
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
    return pivot
