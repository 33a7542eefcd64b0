// Pointwise functions by look-up. One kernel computes the table once for the whole device, and each
// block of a second copies it to shared memory while its first operands are on their way.
#include "common/elementwise/table.h"
#include "cuda/elementwise/launch.h"

namespace jq {
namespace {

constexpr int kThreads = 1024;
constexpr int kVector = sizeof(Words<4>);
constexpr int kDepth = 2;  // vectors in flight for each operand

__global__ void map_tabulate(const __grid_constant__ Map map, uint8_t* table) {
  const int index = static_cast<int>(global_thread());
  table[index] = table_entry(map, index);
}

__global__ void __launch_bounds__(kThreads)
    map_look_up(const __grid_constant__ Map map, const uint8_t* table) {
  extern __shared__ uint4 shared[];
  const int64_t stride = int64_t{gridDim.x} * kThreads * kVector,
                end = map.count / kVector * kVector;
  Words<4> a[kDepth] = {}, b[kDepth] = {};
  const auto fetch = [&](int k, int64_t index) {
    if (index >= end) return;
    load_words<4>(a[k], static_cast<const char*>(map.data[kA]) + index);
    load_words<4>(b[k], static_cast<const char*>(map.data[kB]) + index);
  };
  int64_t index = global_thread() * kVector;
#pragma unroll
  for (int k = 0; k < kDepth; ++k) fetch(k, index + k * stride);
#pragma unroll
  for (int i = 0; i < kTableSize / kVector; i += kThreads) {
    shared[i + threadIdx.x] = __ldg(reinterpret_cast<const uint4*>(table) + i + threadIdx.x);
  }
  __syncthreads();

  const auto* results = reinterpret_cast<const uint8_t*>(shared);
  while (index < end) {
#pragma unroll
    for (int k = 0; k < kDepth; ++k, index += stride) {
      const Words<4> x = a[k], y = b[k];
      fetch(k, index + kDepth * stride);
      if (index < end)
        store_words(static_cast<char*>(map.data[kResult]) + index, look_up(results, x, y));
    }
  }
  if (end + global_thread() < map.count) look_up_element(results, map, end + global_thread());
}

}  // namespace

void launch_table(const Map& map, uint8_t* table, cudaStream_t stream) {
  map_tabulate<<<kTableSize / 256, 256, 0, stream>>>(map, table);
  allow_all_shared_memory<map_look_up>();
  const int blocks = std::min<int>(blocks_for(map.count, kThreads * kVector), multiprocessors());
  map_look_up<<<blocks, kThreads, kTableSize, stream>>>(map, table);
  check(cudaGetLastError(), "launching the look-up kernels");
}

}  // namespace jq
