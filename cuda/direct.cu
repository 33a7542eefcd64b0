// The general kernel: a thread for each output element.
#include <algorithm>

#include "common/direct.h"
#include "cuda/direct.h"

namespace jq {

constexpr int kThreads = 128;

__global__ void __launch_bounds__(kThreads, 4)
    jaxquant_direct(const __grid_constant__ Problem problem, int64_t count) {
  const int64_t stride = int64_t{gridDim.x} * kThreads;
  for (int64_t i = int64_t{blockIdx.x} * kThreads + threadIdx.x; i < count; i += stride) {
    contract_element(problem, i);
  }
}

void launch_direct(const Problem& problem, cudaStream_t stream) {
  const int64_t count = problem.out_pixels() * problem.out_channels;
  const int64_t blocks = std::min<int64_t>(ceil_div<int64_t>(count, kThreads), 1 << 20);
  jaxquant_direct<<<blocks, kThreads, 0, stream>>>(problem, count);
  check(cudaGetLastError(), "launching the direct kernel");
}

}  // namespace jq
