"""Translating a kernel to CUDA C++, and compiling that with NVRTC. Nothing here needs a card.

This is the only module that uses CuPy's private transpiler. The public `jit.rawkernel` takes no
compiler options and no records, and costs 120 µs a launch.
"""

import re
import warnings
from typing import Any

import cupy
import cupyx.scipy.special
import numpy as np
from cupy_backends.cuda.libs import nvrtc
from cupyx import jit
from cupyx.jit import _compile, _cuda_types
from cupyx.jit._internal_types import BuiltinFunc, Data

from jfmerge.compute.kernel_source import (
    MATH_FUNCTIONS,
    ArgumentType,
    ArrayType,
    KernelSource,
    RecordType,
    ScalarType,
    float_bits,
)

# Without fused multiply-add the GPU rounds as the CPU does.
_COMPILER_OPTIONS = ("--std=c++17", "--fmad=false")

_RENAMED = {"atan2": cupy.arctan2, "erf": cupyx.scipy.special.erf}
_UFUNCS = {abs: cupy.absolute} | {
    function: _RENAMED.get(function.__name__) or getattr(cupy, function.__name__)
    for function in MATH_FUNCTIONS
}

# All that the transpiler's output needs. CuPy's own headers take 2 s to compile, for each kernel.
_HEADER = """\
#define CUDART_INF __longlong_as_double(0x7ff0000000000000LL)
#define CUDART_NAN __longlong_as_double(0x7ff8000000000000LL)
template <typename T> struct Column {
  T* data;
  long long size;
  __device__ T& operator[](long long i) const { return data[i]; }
};
__device__ inline long long _floor_divide(long long x, long long y) {
  return x / y - ((x < 0) != (y < 0) && x % y != 0);
}
__device__ inline double _floor_divide(double x, double y) { return floor(x / y); }
namespace STD {
template <typename... T> struct tuple {};
template <typename H, typename... T> struct tuple<H, T...> { H head; tuple<T...> tail; };
template <typename A, typename B> using pair = tuple<A, B>;
__device__ inline tuple<> make_tuple() { return {}; }
template <typename H, typename... T> __device__ tuple<H, T...> make_tuple(H head, T... tail) {
  return {head, make_tuple(tail...)};
}
template <typename A, typename B> __device__ pair<A, B> make_pair(A a, B b) {
  return make_tuple(a, b);
}
template <int N, typename T> __device__ auto get(const T& items) {
  if constexpr (N == 0) return items.head; else return get<N - 1>(items.tail);
}
}
"""

_ITEM_ENTRY = """
struct Words {{ {parameters}; }};
extern "C" __global__ void {name}(long long items, Words words) {{
  long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x;
  if (i < items) {body}(i, {arguments});
}}
"""

# The lanes that have the same cell add to it once, since most rows can fall into a few cells.
_COUNT_ENTRY = """
struct Words {{ {parameters}; }};
extern "C" __global__ void {name}(long long items, unsigned long long* counts, Words words) {{
  long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x;
  long long cell = i < items ? (long long){body}(i, {arguments}) : -1;
  unsigned same = __match_any_sync(0xffffffffu, cell);
  if (cell >= 0 && threadIdx.x % 32 == __ffs(same) - 1)
    atomicAdd(counts + cell, (unsigned long long)__popc(same));
}}
"""

# The warps of a key stride through its rows, and a shuffle tree adds each warp's lanes.
_SUM_ENTRY = """
struct Words {{ {parameters}; }};
extern "C" __global__ void {name}(long long keys, long long warps_per_key, const int* order,
                                  const int* starts, double* sums, Words words) {{
  long long warp = (blockIdx.x * (long long)blockDim.x + threadIdx.x) / 32;
  long long key = warp / warps_per_key;
  if (key >= keys) return;
  int lane = threadIdx.x % 32;
  double total[{terms}] = {{}};
  long long first = starts[key] + (warp % warps_per_key) * 32 + lane;
  for (long long at = first; at < starts[key + 1]; at += 32 * warps_per_key) {{
    auto values = {body}(order ? (long long)order[at] : at, {arguments});
    {additions}
  }}
  #pragma unroll
  for (int term = 0; term < {terms}; ++term) {{
    for (unsigned distance = 16; distance > 0; distance /= 2)
      total[term] += __shfl_down_sync(0xffffffffu, total[term], distance);
    if (lane == 0) sums[warp * {terms} + term] = total[term];
  }}
}}
"""


class _Column(_cuda_types.ArrayBase):  # type: ignore[misc]
    def __init__(self, dtype: np.dtype[Any]) -> None:
        # The transpiler refuses to store a signed number in a byte, which Numba and C++ both do.
        super().__init__(_cuda_types.Scalar(np.int16 if dtype == np.uint8 else dtype), 1)
        self.element = _cuda_types.Scalar(dtype)

    def size(self, instance: Any) -> Any:
        return Data(f"{instance.code}.size", _cuda_types.Scalar(np.int64))

    def __str__(self) -> str:
        return f"Column<{self.element}>"

    def __eq__(self, other: object) -> bool:
        return str(self) == str(other)

    def __hash__(self) -> int:
        return hash(str(self))


class _FloatBits(BuiltinFunc):  # type: ignore[misc]
    def call(self, environment: Any, value: Any) -> Any:
        code = Data.init(value, environment).code
        return Data(f"__double_as_longlong({code})", _cuda_types.Scalar(np.int64))


def cuda_source(source: KernelSource) -> str:
    """Returns CUDA C++ whose function `entry_NAME` takes the words of `kernel_source.Packer` as
    one value. The name is for profilers.
    """
    structs: dict[type[Any], Any] = {}
    names = _UFUNCS | {float_bits: _FloatBits()}
    types = [_cuda_type(kind, structs) for _, kind in source.parameters]
    with warnings.catch_warnings():
        # That the transpiler is experimental, and that it does not know our decorators.
        warnings.simplefilter("ignore")
        body = source.rebuilt(names, jit.rawkernel(mode="numpy", device=True))
        index = _cuda_types.Scalar(np.int64)
        result = _compile.transpile(body, ["__device__"], "numpy", [index, *types], None)
    parameters: list[str] = []
    arguments = [_initialiser(kind, parameters) for _, kind in source.parameters]
    template = _SUM_ENTRY if source.terms else _COUNT_ENTRY if source.counts else _ITEM_ENTRY
    entry = template.format(
        name=f"entry_{source.name}",
        body=result.func_name,
        parameters="; ".join(parameters),
        arguments=", ".join(arguments),
        terms=source.terms,
        additions=" ".join(f"total[{n}] += STD::get<{n}>(values);" for n in range(source.terms)),
    )
    functions = re.sub(r"^#include .*$", "", result.code, flags=re.MULTILINE)
    return _HEADER + "".join(struct.definition for struct in structs.values()) + functions + entry


def compile_without_card(text: str, architecture: str = "90") -> bytes:
    """Returns the cubin that NVRTC makes of CUDA C++, or raises RuntimeError with the compiler's
    log.
    """
    options = [*_COMPILER_OPTIONS, f"-arch=sm_{architecture}"]
    program = nvrtc.createProgram(text, "kernel.cu", [], [])
    try:
        nvrtc.compileProgram(program, options)
        return nvrtc.getCUBIN(program)
    except nvrtc.NVRTCError as error:
        raise RuntimeError(nvrtc.getProgramLog(program)) from error
    finally:
        nvrtc.destroyProgram(program)


def _cuda_type(kind: ArgumentType, structs: dict[type[Any], Any]) -> Any:
    if isinstance(kind, ScalarType):
        return _cuda_types.Scalar(np.int64 if kind.python is int else np.float64)
    if isinstance(kind, ArrayType):
        return _Column(kind.dtype)
    if kind.python not in structs:
        structs[kind.python] = _struct(kind, structs)
    return structs[kind.python]


def _struct(kind: RecordType, structs: dict[type[Any], Any]) -> Any:
    """The transpiler reads `record.field` by calling the method `field` of the record's type."""
    name = f"Record{kind.python.__name__}"
    fields = {label: _cuda_type(field, structs) for label, field in kind.fields}

    def reader(label: str) -> Any:
        return lambda _, instance: Data(f"{instance.code}.{label}", fields[label])

    members = " ".join(f"{field} {label};" for label, field in fields.items())
    methods = {label: reader(label) for label in fields}
    methods |= {"__str__": lambda _: name, "definition": f"struct {name} {{ {members} }};\n"}
    return type(name, (_cuda_types.TypeBase,), methods)()


def _initialiser(kind: ArgumentType, parameters: list[str]) -> str:
    """Returns the C++ that builds one argument, and appends the members of `Words` that it uses."""
    if isinstance(kind, RecordType):
        return "{" + ", ".join(_initialiser(field, parameters) for _, field in kind.fields) + "}"
    name = f"p{len(parameters)}"
    cuda_type = _cuda_type(kind, {})
    if isinstance(kind, ScalarType):
        parameters.append(f"{cuda_type} {name}")
        return f"words.{name}"
    parameters.append(f"{cuda_type.element}* {name}; long long {name}_size")
    return f"{{words.{name}, words.{name}_size}}"
