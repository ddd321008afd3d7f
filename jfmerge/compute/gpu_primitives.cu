// The kernels of gpu_primitives.py.

struct Columns { struct { const char* from; char* to; long long width; } each[24]; };

template <typename T> __device__ void copy(const char* from, long long row, char* to, long long i) {
  ((T*)to)[i] = ((const T*)from)[row];
}

extern "C" __global__ void gather(long long count, const int* rows, Columns columns) {
  long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x;
  if (i >= count) return;
  auto column = columns.each[blockIdx.y];
  if (column.width == 8) copy<long long>(column.from, rows[i], column.to, i);
  else if (column.width == 4) copy<int>(column.from, rows[i], column.to, i);
  else if (column.width == 2) copy<short>(column.from, rows[i], column.to, i);
  else copy<char>(column.from, rows[i], column.to, i);
}

extern "C" __global__ void find_starts(long long rows, long long count, const int* keys,
                                       const long long* sorted, int* order, int* starts) {
  long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x;
  if (i < rows) order[i] = sorted[i];
  if (i > count) return;
  long long low = 0, high = rows;
  while (low < high) {
    long long middle = (low + high) / 2;
    if (keys[sorted[middle]] < i) low = middle + 1; else high = middle;
  }
  starts[i] = low;
}

extern "C" __global__ void link_neighbours(long long rows, long long reach, const int* keys,
                                           const long long* sorted, int* earlier) {
  long long at = blockIdx.x * (long long)blockDim.x + threadIdx.x;
  if (at >= rows) return;
  long long row = sorted[at], before = at > 0 ? sorted[at - 1] : -1;
  earlier[row] = at > 0 && keys[before] == keys[row] && row - before <= reach ? before : -1;
}

__device__ long long whole(const void* values, long long width, long long i) {
  return width == 1 ? ((const unsigned char*)values)[i] : width == 2 ? ((const short*)values)[i]
      : width == 4 ? ((const int*)values)[i] : ((const long long*)values)[i];
}

// Each block of threads counts the first cells for itself, since most rows can fall into a few.
extern "C" __global__ void count_values(long long rows, long long count, long long width,
                                        const void* values, unsigned long long* counts) {
  __shared__ unsigned own[256];
  for (int cell = threadIdx.x; cell < 256; cell += blockDim.x) own[cell] = 0;
  __syncthreads();
  long long step = gridDim.x * (long long)blockDim.x;
  for (long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x; i < rows; i += step) {
    long long value = whole(values, width, i);
    if (value < 0 || value >= count) continue;
    if (value < 256) atomicAdd(own + value, 1u); else atomicAdd(counts + value, 1ull);
  }
  __syncthreads();
  for (int cell = threadIdx.x; cell < 256; cell += blockDim.x)
    if (own[cell]) atomicAdd(counts + cell, (unsigned long long)own[cell]);
}

// Each block of threads takes one tile of the rows, and flags those that are not 0 or begin a run.
struct Flags { const void* values; long long width, runs, rows, tile; };

__device__ bool is_flagged(Flags flags, long long i) {
  if (i >= flags.rows) return false;
  long long value = whole(flags.values, flags.width, i);
  return flags.runs ? i == 0 || value != whole(flags.values, flags.width, i - 1) : value != 0;
}

extern "C" __global__ void count_flags(Flags flags, int* counts) {
  int count = 0;
  for (long long at = 0; at < flags.tile; at += blockDim.x)
    count += __syncthreads_count(is_flagged(flags, blockIdx.x * flags.tile + at + threadIdx.x));
  if (threadIdx.x == 0) counts[blockIdx.x] = count;
}

extern "C" __global__ void place_flags(Flags flags, const int* counts, long long end, int* places) {
  __shared__ int before, in_warp[32];
  if (threadIdx.x == 0) before = 0;
  __syncthreads();
  int own = 0;
  for (int tile = threadIdx.x; tile < blockIdx.x; tile += blockDim.x) own += counts[tile];
  if (own) atomicAdd(&before, own);
  __syncthreads();
  int first = before, warp = threadIdx.x / 32, lane = threadIdx.x % 32;
  for (long long at = 0; at < flags.tile; at += blockDim.x) {
    long long i = blockIdx.x * flags.tile + at + threadIdx.x;
    bool flagged = is_flagged(flags, i);
    unsigned lanes = __ballot_sync(0xffffffffu, flagged);
    if (lane == 0) in_warp[warp] = __popc(lanes);
    int count = __syncthreads_count(flagged), place = first + __popc(lanes & ((1u << lane) - 1));
    for (int other = 0; other < warp; ++other) place += in_warp[other];
    if (flagged) places[place] = i;
    first += count;
    __syncthreads();
  }
  if (end >= 0 && blockIdx.x == 0 && threadIdx.x == 0) places[end] = flags.rows;
}

template <typename T, typename Read> __device__ void extremes(long long rows, Read read, T* found) {
  long long i = blockIdx.x * (long long)blockDim.x + threadIdx.x;
  T least = read(0), most = least;
  for (long long at = i; at < rows; at += gridDim.x * (long long)blockDim.x) {
    T value = read(at);
    least = min(least, value), most = max(most, value);
  }
  for (unsigned distance = 16; distance > 0; distance /= 2) {
    least = min(least, __shfl_down_sync(0xffffffffu, least, distance));
    most = max(most, __shfl_down_sync(0xffffffffu, most, distance));
  }
  if (i % 32 == 0) found[i / 16] = least, found[i / 16 + 1] = most;
}

extern "C" __global__ void whole_extremes(long long rows, long long width, const void* values,
                                          long long* found) {
  extremes(rows, [=](long long i) { return whole(values, width, i); }, found);
}

extern "C" __global__ void real_extremes(long long rows, long long width, const void* values,
                                         double* found) {
  extremes(rows, [=](long long i) {
    return width == 4 ? ((const float*)values)[i] : ((const double*)values)[i];
  }, found);
}

extern "C" __global__ void add_parts(long long count, long long parts, long long terms,
                                     const double* partial, double* sums) {
  long long i = (blockIdx.x * (long long)blockDim.x + threadIdx.x) / 32;
  if (i >= count) return;
  double total = 0;
  for (long long part = threadIdx.x % 32; part < parts; part += 32)
    total += partial[(i / terms * parts + part) * terms + i % terms];
  for (unsigned distance = 16; distance > 0; distance /= 2)
    total += __shfl_down_sync(0xffffffffu, total, distance);
  if (threadIdx.x % 32 == 0) sums[i] = total;
}

// A block of 16 by 16 threads sums a tile of 64 by 64 elements of one run's product, row by row.
extern "C" __global__ void __launch_bounds__(256)
    gram_tiles(long long columns, const double* matrix, const long long* starts, double* products) {
  if (blockIdx.y > blockIdx.z) return;
  __shared__ double sides[2][32][64];
  int top = 64 * blockIdx.y, left = 64 * blockIdx.z, y = threadIdx.x / 16, x = threadIdx.x % 16;
  long long stop = starts[blockIdx.x + 1] - starts[0];
  double sums[4][4] = {};
  for (long long first = starts[blockIdx.x] - starts[0]; first < stop; first += 32) {
#pragma unroll
    for (int n = 0; n < 16; ++n) {
      int side = n / 8, row = n % 8 * 4 + threadIdx.x / 64, own = threadIdx.x % 64;
      int column = (side == 0 ? top : left) + own;
      bool inside = first + row < stop && column < columns;
      sides[side][row][own] = inside ? matrix[(first + row) * columns + column] : 0.0;
    }
    __syncthreads();
    for (int row = 0; row < 32; ++row)
#pragma unroll
      for (int n = 0; n < 16; ++n)
        sums[n / 4][n % 4] = fma(sides[0][row][y + n / 4 * 16], sides[1][row][x + n % 4 * 16],
                                 sums[n / 4][n % 4]);
    __syncthreads();
  }
  double* product = products + blockIdx.x * columns * columns;
#pragma unroll
  for (int n = 0; n < 16; ++n) {
    int row = top + y + n / 4 * 16, column = left + x + n % 4 * 16;
    if (row <= column && column < columns)
      product[row * columns + column] = product[column * columns + row] = sums[n / 4][n % 4];
  }
}
