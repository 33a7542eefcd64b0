// Multiplies A fragments with rows of a stage of x, by wgmma on Hopper and by mma.sync elsewhere.
// Both leave a thread with sums[4j + 2 * odd + e] for channel 2 * (lane / 4) + odd of its warp's
// slab and pixel 8j + 2 * (lane % 4) + e.
#pragma once

#include "cuda/core/pipeline.cuh"

namespace jq {

template <DType kType>
JQ_DEVICE void mma_sync(uint32_t* d, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define JQ_MMA(instruction)                             \
  asm("mma.sync.aligned." instruction                   \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, " \
      "{%0, %1, %2, %3};"                               \
      : "+r"(d[0]), "+r"(d[1]), "+r"(d[2]), "+r"(d[3])  \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kType == DType::kS8) JQ_MMA("m16n8k32.row.col.s32.s8.s8.s32");
  if constexpr (kType == DType::kU8) JQ_MMA("m16n8k32.row.col.s32.s8.u8.s32");
  if constexpr (kType == DType::kBF16) JQ_MMA("m16n8k16.row.col.f32.bf16.bf16.f32");
  if constexpr (kType == DType::kF16) JQ_MMA("m16n8k16.row.col.f32.f16.f16.f32");
  if constexpr (kType == DType::kF32) JQ_MMA("m16n8k8.row.col.f32.tf32.tf32.f32");
#undef JQ_MMA
}

// Adds the product of instruction `index` of a stage to `sums`, or with `keep` unset, sets them.
template <typename Kernel, int kRowBytes>
JQ_DEVICE void multiply(const Block& block, uint32_t (&sums)[Kernel::kPixels / 2],
                        const uint32_t (&a)[4], uint32_t rows, int index, bool keep) {
  const int plane_bytes = block.plan.shared.plane_bytes;
  if constexpr (ptx::kHopper) {
    // The swizzle mode, and the distance between groups of eight rows.
    constexpr uint64_t kHigh = (kRowBytes == 128  ? 1u
                                : kRowBytes == 64 ? 2u
                                                  : 3u)
                                   << 30 |
                               kRowBytes / 2;
    const uint32_t low = (rows >> 4 & 0x3fff) + index / 4 * (plane_bytes >> 4) + index % 4 * 2;
    Kernel::wgmma(sums, a, kHigh << 32 | low, keep);
  } else {
    const uint32_t lane = block.lane, row = lane / 16 * 8 + lane % 8;
    const uint32_t first =
        swizzle(rows + index / 4 * plane_bytes + index % 4 * 32 + row * kRowBytes + (lane & 8) * 2,
                kRowBytes);
#pragma unroll
    for (int i = 0; i < Kernel::kPixels / 2; ++i) sums[i] = keep ? sums[i] : 0;
#pragma unroll
    for (int j = 0; j < Kernel::kPixels / 16; ++j) {
      uint32_t b[4];
      ptx::load_matrices(b, first + j * 16 * kRowBytes);
      mma_sync<Kernel::kType>(sums + 8 * j, a, b[0], b[1]);
      mma_sync<Kernel::kType>(sums + 8 * j + 4, a, b[2], b[3]);
    }
  }
}

}  // namespace jq
