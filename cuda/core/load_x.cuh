// The producer of x's stages.
#pragma once

#include "cuda/core/x_rows.cuh"

namespace jq {

// Calls `load(tile, walk, ring)` for each stage in turn.
template <typename Load>
JQ_DEVICE void for_each_stage(const Block& block, Load load) {
  Ring ring = block.x_ring();
  block.for_each_tile(1, [&](int, const Tile& tile, Walk walk) {
#pragma unroll 1
    for (; walk.stages > 0; walk.next_stage(), ring.advance()) load(tile, walk, ring);
  });
}

// TMA takes x as a matrix of pixels, or walks the virtual grid itself in its im2col mode.
template <typename Kernel>
JQ_DEVICE void copy_boxes(const Block& block, const void* map) {
  constexpr int kSize = size_of(Kernel::kType);
  const Plan& plan = block.plan;
  const auto each_plane = [&](const Tile& tile, const Walk& walk, const Ring& ring, auto copy) {
    const uint32_t landed =
        plan.schedule.patches_padding ? block.landed_barrier(ring) : ring.full();
    const int channel = tile.x_channel + walk.run_block * plan.depth();
    ring.wait_until_empty();
    ptx::barrier_expect(landed, plan.box_rows * plan.depth() * kSize);
    copy(block.x_stage(ring), channel, landed);
    if (Kernel::kSteps * kSize > 4 && plan.shared.planes > 1) {
      copy(block.x_stage(ring) + plan.shared.plane_bytes, channel + 128 / kSize, landed);
    }
  };
  if (plan.schedule.loader == Loader::kTma) {
    for_each_stage(block, [&](const Tile& tile, const Walk& walk, const Ring& ring) {
      each_plane(tile, walk, ring, [&](uint32_t to, int channel, uint32_t landed) {
        ptx::copy_box(to, map, channel, tile.position, landed);
      });
    });
    return;
  }
  for_each_stage(block, [&](const Tile& tile, const Walk& walk, const Ring& ring) {
    const GridPoint point = plan.point(tile.position);
    int at[kAxes];
    uint16_t offset[kAxes];
#pragma unroll
    for (int axis = 0; axis < kAxes; ++axis) {
      at[axis] = plan.corner[axis] + point.at[axis] * plan.in_step[axis];
      offset[axis] = plan.pass(walk.pass).origin[axis] - plan.corner[axis];
    }
    each_plane(tile, walk, ring, [&](uint32_t to, int channel, uint32_t landed) {
      ptx::copy_columns(plan.spatial_rank, to, map, channel, at, point.sample, offset, landed);
    });
  });
}

// TMA pads with code 0, so two warps put the zero point there once a stage has landed.
template <typename Kernel>
JQ_DEVICE void patch_padding(const Block& block, int warp) {
  constexpr int kThreads = (kLoaderWarps - 1) * 32, kKnown = ceil_div(Kernel::kPixels, kThreads);
  const Plan& plan = block.plan;
  const RowWriter<Kernel> writer(block, warp, kLoaderWarps - 1);
  const int own = warp * 32 + block.lane;
  Ring ring = block.x_ring();
  block.for_each_tile(1, [&](int, const Tile& tile, Walk walk) {
    GridPoint points[kKnown];  // of the rows that every pass has
#pragma unroll
    for (int i = 0; i < kKnown; ++i) points[i] = plan.point(tile.position + own + i * kThreads);
#pragma unroll 1
    for (; walk.stages > 0; walk.next_stage(), ring.advance()) {
      const Entry pass = plan.pass(walk.pass);
      uint32_t padded = 0;
#pragma unroll
      for (int i = 0; i < kKnown; ++i) {
        padded |= (own + i * kThreads < plan.schedule.rows && plan.is_padding(points[i], pass))
                  << i;
      }
#pragma unroll 1
      for (int i = kKnown; own + i * kThreads < plan.schedule.rows; ++i) {
        padded |= plan.is_padding(plan.point(tile.position + own + i * kThreads), pass) << i;
      }
      ptx::barrier_wait(block.landed_barrier(ring), ring.lap());
      writer.pad(tile, walk, block.x_stage(ring), padded);
      ptx::barrier_arrive(ring.full());
    }
  });
}

template <typename Kernel>
JQ_DEVICE void load_x(const Block& block, int warp, const void* map) {
  constexpr int kSize = size_of(Kernel::kType);
  const Plan& plan = block.plan;
  if constexpr (ptx::kHopper) {
    if (plan.uses_tma()) {
      if (warp == 0 && ptx::elect_one()) copy_boxes<Kernel>(block, map);
      if (is_code(Kernel::kType) && warp > 0 && plan.schedule.patches_padding)
        patch_padding<Kernel>(block, warp - 1);
      return;
    }
  }
  const RowWriter<Kernel> writer(block, warp, kLoaderWarps);
  const auto write_all = [&](auto write) {
    for_each_stage(block, [&](const Tile& tile, const Walk& walk, const Ring& ring) {
      ring.wait_until_empty();
      write(tile, walk, block.x_stage(ring));
      ptx::barrier_track_copies(ring.full());
      ptx::barrier_arrive(ring.full());
    });
  };
  const auto copy_rows = [&](auto row_bytes) {
    constexpr int kRowBytes = decltype(row_bytes)::value;
    if (Kernel::kBits == 8 && plan.schedule.loader == Loader::kWindow) {
      write_all([&](const auto&... where) { writer.template copy_windows<kRowBytes>(where...); });
    } else {
      write_all([&](const auto&... where) { writer.template gather<kRowBytes>(where...); });
    }
  };
  if (plan.schedule.loader == Loader::kUnaligned) {
    write_all([&](const auto&... where) { writer.load_unaligned(where...); });
  } else if (kSize == 1 && plan.shared.row_bytes == 32) {
    copy_rows(std::integral_constant<int, 32>{});
  } else if (kSize <= 2 && plan.shared.row_bytes == 64) {
    copy_rows(std::integral_constant<int, 64>{});
  } else {
    copy_rows(std::integral_constant<int, 128>{});
  }
  ptx::wait_for_copies();
}

}  // namespace jq
