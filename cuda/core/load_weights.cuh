// The producer of the weights' stages. A stage is the tile's slabs, then its rows of scales, of
// zero points and of offsets, as far as the weights have them.
#pragma once

#include "cuda/core/pipeline.cuh"

namespace jq {

JQ_DEVICE void copy_scale_rows(const Block& block, const Tile& tile, const Walk& walk,
                               uint32_t to) {
  const Plan& plan = block.plan;
  const Problem& p = plan.problem;
#pragma unroll 1
  for (int row = 0; row < plan.shared.scale_rows; ++row) {
    const int k = walk.run_block * plan.depth() + (row * kStep << plan.scale_step_shift);
    const int group = least(plan.group_size.divide(k), p.scale_groups - 1);
#pragma unroll 2
    for (int i = block.lane; i < plan.width; i += 32) {
      const bool exists = tile.channel + i < p.out_channels;
      const int64_t entry = exists ? int64_t{group} * p.out_channels + tile.channel + i : 0;
      uint32_t slot = to + (row * plan.width + i) * 4;
      ptx::copy_async_4(slot, p.w_scale + entry, exists ? 4 : 0);
      if (p.w_zero) {
        ptx::copy_async_4(slot += plan.shared.scale_array_bytes, p.w_zero + entry, exists ? 4 : 0);
      }
      if (p.w_offset) {
        ptx::copy_async_4(slot + plan.shared.scale_array_bytes, p.w_offset + entry, exists ? 4 : 0);
      }
    }
  }
}

template <int kBits>
JQ_DEVICE void load_weights(const Block& block) {
  const Plan& plan = block.plan;
  const PackedWeights& weights = plan.problem.weights;
  Ring ring = block.w_ring();
  for (int index = block.first_tile(); index < plan.tiles; index += block.tile_stride()) {
    const Tile tile = plan.tile(index);
    const int channels = least(tile.channel_end - tile.channel, plan.width);
    const int slabs = plan.rebuilt() ? 0 : most(channels + kSlab - 1, 0) / kSlab;
    const uint8_t* first_slab = weights.data + tile.channel / kSlab * weights.slab_bytes;
    for (Walk walk(plan, tile, block.rank()); walk.left > 0; walk.next()) {
      const int bytes = walk.steps(plan) * step_bytes(kBits);
      const int end = plan.pass(walk.pass + 1).first;
#pragma unroll 1
      for (int tap = plan.pass(walk.pass).first; tap < end; ++tap, ring.advance()) {
        const int64_t k =
            int64_t{plan.taps[tap].weight} * weights.tap_pitch + walk.run_block * plan.depth();
        const uint8_t* from = first_slab + k * (kSlab * kBits / 8);
        const uint32_t stage = block.w_stage(ring);
        ring.wait_until_empty();
        if (plan.shared.scale_rows) {
          copy_scale_rows(block, tile, walk, stage + plan.width / kSlab * plan.shared.slab_bytes);
        }
        if constexpr (ptx::kHopper) {
          if (plan.shared.scale_rows) ptx::barrier_track_copies(ring.full());
          __syncwarp();
          if (ptx::elect_one()) {
            ptx::barrier_expect(ring.full(), slabs * bytes);
#pragma unroll 4
            for (int slab = 0; slab < slabs; ++slab) {
              ptx::copy_bulk(stage + slab * plan.shared.slab_bytes,
                             from + slab * weights.slab_bytes, bytes, ring.full());
            }
          }
        } else {
          for (int byte = block.lane * 16; byte < bytes; byte += 32 * 16) {
#pragma unroll 4
            for (int slab = 0; slab < slabs; ++slab) {
              ptx::copy_async_16(stage + slab * plan.shared.slab_bytes + byte,
                                 from + slab * weights.slab_bytes + byte);
            }
          }
          ptx::barrier_track_copies(ring.full());
          block.arrive(ring.full());
        }
      }
    }
    if (!plan.streamed()) break;
  }
  ptx::wait_for_copies();
}

// Spreads compact weights over the resident stages as 8-bit codes, block-diagonally where the span
// merges groups. The consumers do this, since they have to wait for x anyway.
template <int kThreads>
JQ_DEVICE void rebuild_weights(const Block& block, int thread) {
  const Plan& plan = block.plan;
  const Tile tile = plan.tile(block.first_tile());
  const Walk walk(plan, tile, 0);
  const int taps = walk.taps(plan), code_bytes = plan.width / kSlab * plan.shared.slab_bytes;
  for (int stage = 0; stage < taps * plan.run_blocks; ++stage) {
    for (int byte = thread * 16; byte < code_bytes; byte += kThreads * 16) {
      ptx::shared<uint4>(block.base + stage * plan.shared.w_stage_bytes + byte) =
          make_uint4(0, 0, 0, 0);
    }
  }
  ptx::named_sync(kRebuildBarrier, kThreads);
  const int row = thread & (plan.width - 1), channel = tile.channel + row;
  const int length = plan.rebuilt_length.value();
  const int count = channel < tile.channel_end ? taps * length : 0;
  const int start = plan.rebuilt_start(tile, channel), stride = kThreads / plan.width;
  const int depth_shift = __ffs(plan.depth()) - 1;
  // In batches, so that the loads of a batch are in flight together.
  constexpr int kBatch = 4;
  for (int first = thread / plan.width; first < count; first += kBatch * stride) {
    int codes[kBatch];
    uint32_t to[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      int tap = least(first + i * stride, count - 1);
      const int element = plan.rebuilt_length.take(tap), k = start + element;
      codes[i] = plan.rebuilt_code(channel, walk.first_tap(plan) + tap, element);
      to[i] = block.base + ((k >> depth_shift) * taps + tap) * plan.shared.w_stage_bytes +
              row / kSlab * plan.shared.slab_bytes +
              bit_in_slab(8, row, k & (plan.depth() - 1)) / 8;
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) ptx::store_byte(to[i], codes[i]);
  }
  ptx::named_sync(kRebuildBarrier, kThreads);
}

}  // namespace jq
