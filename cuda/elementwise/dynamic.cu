// Dynamic quantization in one launch. A team of threads takes a row: part of a warp, a block, or
// several blocks that meet at a grid-wide barrier. A row that fits the team's registers is read
// once.
#include <cooperative_groups.h>

#include "cuda/elementwise/launch.h"

namespace jq {
namespace {

constexpr int kWarp = 32, kMaxThreads = 1024;
constexpr int kHeld = 4;               // chunks in each thread's registers
constexpr int kSharingThreads = 512;   // of a block that shares its row
constexpr int kPlentyOfThreads = 512;  // on one multiprocessor

// The least and greatest of packed floats, or NaN.
template <DType kType>
struct PackedRange {
  Words<2> bounds{};

  __device__ void include(const Words<4>& chunk) {
    uint32_t &lo = bounds.word[0], &hi = bounds.word[1];
#pragma unroll
    for (const uint32_t word : chunk.word) {
      if constexpr (kType == DType::kF32) {
        asm("min.NaN.f32 %0, %0, %2;\n max.NaN.f32 %1, %1, %2;" : "+&r"(lo), "+r"(hi) : "r"(word));
      } else if constexpr (kType == DType::kBF16) {
        asm("min.NaN.bf16x2 %0, %0, %2;\n max.NaN.bf16x2 %1, %1, %2;"
            : "+&r"(lo), "+r"(hi)
            : "r"(word));
      } else {
        asm("min.NaN.f16x2 %0, %0, %2;\n max.NaN.f16x2 %1, %1, %2;"
            : "+&r"(lo), "+r"(hi)
            : "r"(word));
      }
    }
  }

  __device__ Reach reach() const {
    Reach reach{};
#pragma unroll
    for (int i = 0; i < 8 / size_of(kType); ++i) reach.include(float_at(bounds, kType, i));
    return reach;
  }
};

__device__ Reach across_warp(const Reach& reach) {
  return {__reduce_max_sync(~0u, reach.below), __reduce_max_sync(~0u, reach.above)};
}

// Over threadIdx.x, whose extent is a power of two below a warp or a whole number of warps.
__device__ Reach across_block(Reach reach) {
  __shared__ Reach of_warp[kMaxThreads / kWarp];
  if (blockDim.x < kWarp) {
    for (int distance = 1; distance < blockDim.x; distance *= 2) {
      reach.include({__shfl_xor_sync(~0u, reach.below, distance),
                     __shfl_xor_sync(~0u, reach.above, distance)});
    }
    return reach;
  }
  reach = across_warp(reach);
  if (blockDim.x == kWarp) return reach;
  const int lane = threadIdx.x % kWarp;
  if (lane == 0) of_warp[threadIdx.x / kWarp] = reach;
  __syncthreads();
  return across_warp(lane < blockDim.x / kWarp ? of_warp[lane] : Reach{});
}

__device__ Reach across_grid(const Reach& of_block, Reach* partials) {
  if (threadIdx.x == 0) partials[blockIdx.y] = of_block;
  cooperative_groups::this_grid().sync();
  Reach reach{};
  for (int i = threadIdx.x; i < gridDim.y; i += blockDim.x) {
    reach.include({__ldcg(&partials[i].below), __ldcg(&partials[i].above)});
  }
  return across_block(reach);
}

// Rows run along threadIdx.y and blockIdx.x, and a row's team along threadIdx.x and blockIdx.y.
template <DType kType>
__global__ void __launch_bounds__(kMaxThreads)
    quantize_dynamic(const __grid_constant__ DynamicRows p, Reach* partials) {
  const int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const int thread = blockIdx.y * blockDim.x + threadIdx.x, team = gridDim.y * blockDim.x;
  // Threads past the last row repeat it without writing, because their warp's shuffles need them.
  const RowChunks<kType> chunks(p, std::min(row, p.rows - 1));

  Words<4> held[kHeld];
  const auto fetch = [&](int64_t first) {
#pragma unroll
    for (int k = 0; k < kHeld; ++k) {
      held[k] = first + k * team < chunks.count ? chunks.read(p, first + k * team) : Words<4>{};
    }
  };
  PackedRange<kType> range;
  int64_t first = thread;
#pragma unroll 1
  for (;; first += kHeld * team) {
    fetch(first);
#pragma unroll
    for (const Words<4>& chunk : held) range.include(chunk);
    if (first + kHeld * team >= chunks.count) break;
  }
  Reach reach = range.reach();
#pragma unroll 1
  for (int64_t i = thread; i < chunks.loose_count(); i += team) {
    reach.include(load(p.x, kType, chunks.loose(i)));
  }
  reach = across_block(reach);
  if (gridDim.y > 1) reach = across_grid(reach, partials + row * gridDim.y);
  if (row >= p.rows) return;

  const RowEncoding encoding(reach, p.symmetric, p.code_type);
  if (thread == 0) encoding.store(p, row);
  // Backwards: the last chunks are still in registers, and those before them most likely in L2.
#pragma unroll 1
  while (encoding.is_usual()) {
#pragma unroll
    for (int k = 0; k < kHeld; ++k) {
      if (first + k * team < chunks.count) chunks.write(p, first + k * team, held[k], encoding);
    }
    if ((first -= kHeld * team) < 0) break;
    fetch(first);
  }
  chunks.write_rest(p, thread, team, encoding);
}

// Few rows are spread thin for latency; many fill each thread's registers for throughput.
int team_size(int64_t rows, int64_t chunks) {
  const int64_t plenty = int64_t{multiprocessors()} * kPlentyOfThreads;
  const int64_t each = std::clamp<int64_t>(ceil_div(rows * chunks, plenty), 1, kHeld);
  const int64_t wanted = std::min<int64_t>(ceil_div(chunks, each), kMaxThreads);
  int threads = 1;
  while (threads < wanted) threads += std::min(threads, kWarp);
  return threads;
}

template <DType kType>
void launch(const DynamicRows& p, Reach* partials, cudaStream_t stream) {
  const auto kernel = quantize_dynamic<kType>;
  const int64_t chunks = ceil_div<int64_t>(p.length, RowChunks<kType>::kElements);
  const int threads = team_size(p.rows, chunks), rows = threads > kWarp ? 1 : 4 * kWarp / threads;
  cudaLaunchConfig_t config{dim3(blocks_for(p.rows, rows)), dim3(threads, rows), 0, stream};
  cudaLaunchAttribute cooperative{cudaLaunchAttributeCooperative};
  if (partials) {
    const int64_t resident = std::min(resident_blocks(kernel, kSharingThreads), kMaxPartials);
    const int64_t parts = std::min(resident / p.rows, ceil_div<int64_t>(chunks, kSharingThreads));
    if (parts > 1) {
      cooperative.val.cooperative = 1;
      config = {dim3(p.rows, parts), dim3(kSharingThreads), 0, stream, &cooperative, 1};
    }
  }
  check(cudaLaunchKernelEx(&config, kernel, p, partials), "launching dynamic quantization");
}

}  // namespace

void launch_dynamic(const DynamicRows& rows, Reach* partials, cudaStream_t stream) {
  with_float_type(rows.x_type,
                  [&](auto type) { launch<decltype(type)::value>(rows, partials, stream); });
}

}  // namespace jq
