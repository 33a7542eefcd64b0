// Pooling. Where outputs are few and windows large, the lanes of a warp share a window.
#include "cuda/elementwise/launch.h"

namespace jq {
namespace {

constexpr int kThreads = 128, kWarp = 32;

// A warp takes `1 << log_windows` windows, and its lanes are [slices, windows].
template <typename Window>
__global__ void __launch_bounds__(kThreads)
    pool_windows(const __grid_constant__ Pool pool, int log_windows) {
  const int lane = threadIdx.x % kWarp, windows = 1 << log_windows, slice = lane >> log_windows;
  const int64_t index =
      (global_thread() / kWarp * windows + (lane & (windows - 1))) * Window::kChannels;
  Window window;
  if (index < pool.map.count) window.gather(pool, index, slice, kWarp >> log_windows);
#pragma unroll 1
  for (int distance = windows; distance < kWarp; distance *= 2) {
#pragma unroll
    for (uint32_t& total : window.totals) {
      total = Window::combine(total, __shfl_xor_sync(~0u, total, distance));
    }
  }
  if (index < pool.map.count && slice == 0) window.store(pool, index);
}

}  // namespace

void launch_pool(const Pool& pool, cudaStream_t stream) {
  with_window(pool, [&](auto window) {
    constexpr int kMinSharedTaps = 16, kEnoughThreads = 512;
    const int64_t windows = pool.map.count / window.kChannels;
    const int64_t enough = int64_t{kEnoughThreads} * multiprocessors();
    int slices = 1, log_windows = 5;
    while (slices < std::min<int64_t>(kWarp, pool.axes[kPoolAxes - 1].taps) &&
           pool.taps() >= kMinSharedTaps && windows * slices < enough) {
      slices *= 2;
      --log_windows;
    }
    pool_windows<decltype(window)>
        <<<blocks_for(windows * slices, kThreads), kThreads, 0, stream>>>(pool, log_windows);
  });
  check(cudaGetLastError(), "launching the pooling kernel");
}

}  // namespace jq
