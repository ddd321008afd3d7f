"""A stand-in for the GPU, which shows on any machine whether data stay on the card.

It computes with the CPU's kernels, but keeps its arrays in a class of their own. As with CuPy's,
they mix with no host array, and NumPy cannot convert them. `tally` counts what crosses over.

    python -m pytest -p tests.stand_in_gpu -m gpu tests/merging
"""

import sys
import time
from collections import Counter
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from types import ModuleType, SimpleNamespace

import numpy as np
import scipy.fft

from jfmerge.compute import hardware
from jfmerge.compute.blocks import array_bytes
from jfmerge.compute.cpu import Cpu
from jfmerge.compute.device import Device, Grouping

tally = Counter()
"""Calls of the device, waits for it, bytes up and down, and the seconds spent inside it."""
downloads = []
"""The bytes of each download."""

_WAITING_FUNCTIONS = {"flatnonzero", "nonzero", "unique", "argsort", "sort", "bincount", "repeat"}
_WAITING_METHODS = {"where", "segment_starts", "run_starts", "unique", "sort_order", "group_by"}
_TO_HOST = {"download", "download_record", "extremes", "histogram"}
_VIEWS = {"reshape", "ravel", "view", "transpose", "empty", "empty_like", "empty_record"}


class CardArray(np.lib.mixins.NDArrayOperatorsMixin):
    __hash__ = None

    def __init__(self, values):
        self.values = values

    def __array__(self, *_, **__):
        raise TypeError("an array on the card cannot be converted; use device.download")

    def __array_ufunc__(self, ufunc, method, *args, **kwargs):
        return _on_card(getattr(ufunc, method), ufunc.__name__)(*args, **kwargs)

    def __array_function__(self, function, _, args, kwargs):
        return _on_card(function, function.__name__)(*args, **kwargs)

    def __getattr__(self, name):
        if name.startswith("_") or name == "values":
            raise AttributeError(name)
        if name in ("item", "tolist"):
            return getattr(_download(self), name)
        found = getattr(self.values, name)
        return _on_card(found, name) if callable(found) else _wrapped(found, scalars=False)

    def __getitem__(self, index):
        index = _index(index)
        with _counted(launches=not _is_slice(index)):
            return _wrapped(self.values[index])

    def __setitem__(self, index, value):
        with _counted():
            self.values[_index(index)] = _bare(value)

    def __len__(self):
        return len(self.values)

    def __iter__(self):
        return map(_wrapped, self.values)

    def __bool__(self):
        return bool(_download(self))

    def __int__(self):
        return int(_download(self))

    def __float__(self):
        return float(_download(self))


def _download(array):
    tally.update(waits=1, bytes_down=array.nbytes)
    downloads.append(array.nbytes)
    return array.values


def _is_slice(index):
    return not any(isinstance(x, np.ndarray) for x in (index if type(index) is tuple else [index]))


def _index(index):
    """As CuPy, this uploads an index that is on the host, and waits for the size of a mask."""
    if isinstance(index, tuple):
        return tuple(map(_index, index))
    if isinstance(index, np.ndarray):
        tally.update(uploads=1, bytes_up=index.nbytes)
    elif isinstance(index, CardArray):
        tally.update(waits=int(index.dtype == bool))
        return index.values
    return index


def _each(convert, value):
    if isinstance(value, tuple | list):
        return getattr(value, "_make", type(value))(_each(convert, item) for item in value)
    if isinstance(value, dict):
        return {name: _each(convert, item) for name, item in value.items()}
    if isinstance(value, Grouping):
        return replace(value, arrays=_each(convert, value.arrays))
    return convert(value)


def _bare(value, from_host=False):
    def convert(item):
        if isinstance(item, np.ndarray) and item.ndim:
            if not from_host:
                raise TypeError("a host array was given to the card; use device.upload")
            tally["bytes_up"] += item.nbytes
        return item.values if isinstance(item, CardArray) else item

    return _each(convert, value)


def _wrapped(value, scalars=True):
    kinds = np.ndarray | np.generic if scalars else np.ndarray
    return _each(lambda x: CardArray(np.asarray(x)) if isinstance(x, kinds) else x, value)


@contextmanager
def _counted(launches=True, waits=False):
    start = time.thread_time()
    yield
    tally.update(calls=int(launches), waits=int(waits), seconds=time.thread_time() - start)


def _on_card(function, name):
    def call(*args, **kwargs):
        with _counted(name not in _VIEWS, name in _WAITING_FUNCTIONS):
            args, kwargs = _bare((args, kwargs), from_host=name in ("asarray", "array"))
            return _wrapped(function(*args, **kwargs))

    return call


class _Arrays(ModuleType):
    """NumPy's functions for arrays on the card."""

    ndarray = CardArray

    def __init__(self, module):
        self._module = module

    def __getattr__(self, name):
        found = getattr(self._module, name)
        if isinstance(found, ModuleType):
            return _Arrays(found)
        return _on_card(found, name) if callable(found) and not isinstance(found, type) else found


class StandInGpu:
    name = "gpu"
    xp = _Arrays(np)
    sort_bytes, group_bytes = 33, 25

    def __init__(self):
        self._cpu = Cpu()
        self.memory = self._cpu.memory
        spill = self.memory.spill
        self.memory.spill = lambda array: spill(array.values)
        self.memory.identity += "-stand-in"

    def describe(self):
        return "stand-in for a GPU"

    def __getattr__(self, name):
        if not callable(getattr(Device, name)) or name.endswith("_bytes"):
            return getattr(self._cpu, name)

        def call(*args):
            is_upload = name.startswith("upload")
            with _counted(name not in _VIEWS, name in _WAITING_METHODS | _TO_HOST):
                args = [self._for(self._cpu, arg) for arg in _bare(args, is_upload)]
                result = getattr(self._cpu, name)(*args)
                if name in _TO_HOST:
                    downloads.append(array_bytes(result))
                    tally["bytes_down"] += downloads[-1]
                    return _each(lambda x: x.copy() if isinstance(x, np.ndarray) else x, result)
                tally["uploads"] += is_upload
                return self._for(self, _wrapped(result, scalars=False))

        return call

    @staticmethod
    def _for(device, value):
        return replace(value, device=device) if isinstance(value, Grouping) else value


def install():
    """Makes the stand-in this process's GPU."""
    sys.modules["jfmerge.compute.gpu"] = module = ModuleType("jfmerge.compute.gpu")
    module.Gpu = StandInGpu
    # Its FFT is SciPy's, and has no plans.
    sys.modules["cupyx.scipy.fft"] = _Arrays(scipy.fft)
    sys.modules["cupyx.scipy.fftpack"] = SimpleNamespace(get_fft_plan=lambda *_: nullcontext())
    plans = SimpleNamespace(get_size=lambda: 0, set_size=lambda _: None)
    StandInGpu.xp.fft = SimpleNamespace(config=SimpleNamespace(get_plan_cache=lambda: plans))
    hardware._find_card = hardware._make_context = lambda: None


def pytest_configure():
    install()
