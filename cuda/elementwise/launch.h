// The launchers of the elementwise kernels. None takes an empty problem.
#pragma once

#include "common/elementwise/dynamic.h"
#include "common/elementwise/pool.h"
#include "cuda/runtime.h"

namespace jq {

void launch_map(const Map& map, cudaStream_t stream);

// `table` is scratch memory for kTableSize bytes.
void launch_table(const Map& map, uint8_t* table, cudaStream_t stream);

void launch_pool(const Pool& pool, cudaStream_t stream);

// With `partials`, which is scratch memory for kMaxPartials entries, blocks may share a row.
constexpr int kMaxPartials = 1024;
void launch_dynamic(const DynamicRows& rows, Reach* partials, cudaStream_t stream);

inline int multiprocessors() { return device_attribute(cudaDevAttrMultiProcessorCount); }

// How many blocks of a kernel the current device runs at once.
template <typename Kernel>
int resident_blocks(Kernel kernel, int threads, int shared_bytes = 0) {
  int blocks;
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&blocks, kernel, threads, shared_bytes),
        "cudaOccupancyMaxActiveBlocksPerMultiprocessor");
  return blocks * multiprocessors();
}

inline unsigned blocks_for(int64_t items, int per_block) {
  const int64_t blocks = ceil_div<int64_t>(items, per_block);
  require(blocks <= INT32_MAX, "the problem needs ", blocks, " blocks, more than a grid holds");
  return static_cast<unsigned>(blocks);
}

#ifdef __CUDACC__
__device__ inline int64_t global_thread() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }
#endif

}  // namespace jq
