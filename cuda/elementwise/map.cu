// Pointwise functions computed directly: by a walk where the strides allow, else one by one.
#include "common/elementwise/walk.h"
#include "cuda/elementwise/launch.h"

namespace jq {
namespace {

constexpr int kThreads = 128;

// Room for only four blocks leaves every walker the registers that it needs.
template <typename Walker>
__global__ void __launch_bounds__(kThreads, 4) map_walk(const __grid_constant__ Walk walk) {
  Walker::run(walk, global_thread());
}

__global__ void __launch_bounds__(kThreads) map_strided(const __grid_constant__ Map map) {
  const int64_t index = global_thread();
  if (index < map.count) map_element(map, index);
}

}  // namespace

void launch_map(const Map& map, cudaStream_t stream) {
  // One wave of long walks spreads the cost of reading the encodings.
  constexpr int kMinSteps = 4;
  std::optional<Walk> walk = plan_walk(map, 1, kMinSteps);
  if (walk) {
    // How many threads fill the device depends on the kernel, and the kernel on the plan.
    with_walker(*walk, [&](auto walker) {
      const auto kernel = map_walk<decltype(walker)>;
      const int64_t target = int64_t{kThreads} * resident_blocks(kernel, kThreads);
      if (!(walk = plan_walk(map, target, kMinSteps))) return;
      kernel<<<blocks_for(walk->slabs * walk->threads, kThreads), kThreads, 0, stream>>>(*walk);
    });
  }
  if (!walk) map_strided<<<blocks_for(map.count, kThreads), kThreads, 0, stream>>>(map);
  check(cudaGetLastError(), "launching a pointwise kernel");
}

}  // namespace jq
