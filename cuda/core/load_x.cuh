// The producer of x's stages.
#pragma once

#include "cuda/core/pipeline.cuh"

namespace jq {

// A stage is one or two planes, each of rows that are at most 128 bytes long.
template <typename Kernel>
class XLoader {
  static constexpr DType kType = Kernel::kType;
  static constexpr int kSize = size_of(kType), kMaxPlanes = Kernel::kSteps * kSize / 4;
  static constexpr bool kRebuilds = Kernel::kBits == 8;

 public:
  JQ_DEVICE XLoader(const Block& block, int warp)
      : block_(block), plan_(block.plan), p_(block.plan.problem), warp_(warp) {}

  JQ_DEVICE void run(const void* tensor_map) {
    const Loader loader = plan_.schedule.loader;
    if (loader == Loader::kTma) {
      if constexpr (ptx::kHopper) {
        if (warp_ > 0 || !ptx::elect_one()) return;
        for_each_stage([&](const Tile& tile, const Walk& walk, uint32_t stage, uint32_t full) {
          load_box(tile, walk, stage, full, tensor_map);
        });
      }
      return;
    }
    if (is_code(kType)) first_zero_ = p_.x_encoding.zero(0, 0);
    if (loader == Loader::kUnaligned) {
      for_each_stage([&](const Tile& tile, const Walk& walk, uint32_t stage, uint32_t full) {
        load_unaligned(tile, walk, stage);
        ptx::barrier_arrive(full);
      });
    } else if (kRebuilds && loader == Loader::kWindow) {
      copy_all([&](const Tile& tile, const Walk& walk, uint32_t stage) {
        load_windows(tile, walk, stage);
      });
    } else if (kSize == 1 && plan_.shared.row_bytes == 32) {
      gather_all<32>();
    } else if (kSize <= 2 && plan_.shared.row_bytes == 64) {
      gather_all<64>();
    } else {
      gather_all<128>();
    }
  }

 private:
  template <typename Load>
  JQ_DEVICE void for_each_stage(Load load) const {
    Ring ring = block_.x_ring();
#pragma unroll 1
    for (int index = block_.first_tile(); index < plan_.tiles; index += block_.tile_stride()) {
      const Tile tile = plan_.tile(index);
#pragma unroll 1
      for (Walk walk(plan_, tile, block_.rank()); walk.stages > 0; walk.next_stage()) {
        ring.wait_until_empty();
        load(tile, walk, block_.x_stage(ring), ring.full());
        ring.advance();
      }
    }
  }

  template <typename Copy>
  JQ_DEVICE void copy_all(Copy copy) const {
    for_each_stage([&](const Tile& tile, const Walk& walk, uint32_t stage, uint32_t full) {
      copy(tile, walk, stage);
      ptx::barrier_track_copies(full);
      ptx::barrier_arrive(full);
    });
    ptx::wait_for_copies();
  }

  template <int kRowBytes>
  JQ_DEVICE void gather_all() const {
    copy_all([&](const Tile& tile, const Walk& walk, uint32_t stage) {
      gather<kRowBytes>(tile, walk, stage);
    });
  }

  JQ_DEVICE bool has_two_planes() const { return kMaxPlanes > 1 && plan_.depth() * kSize > 128; }
  JQ_DEVICE int planes() const { return 1 + has_two_planes(); }

  // The rows that a pass's taps reach; its last tap starts furthest down.
  JQ_DEVICE int rows(const Walk& walk) const {
    return plan_.pixels + plan_.taps[plan_.pass(walk.pass + 1).first - 1].row();
  }

  JQ_DEVICE void load_box(const Tile& tile, const Walk& walk, uint32_t stage, uint32_t barrier,
                          const void* tensor_map) const {
    const int channel = tile.x_channel + walk.run_block * plan_.depth();
    ptx::barrier_expect(barrier, plan_.pixels * plan_.depth() * kSize);
    ptx::copy_box(stage, tensor_map, channel, tile.position, barrier);
    if (has_two_planes()) {
      ptx::copy_box(stage + plan_.shared.plane_bytes, tensor_map, channel + 128 / kSize,
                    tile.position, barrier);
    }
  }

  // Four codes of real zero.
  JQ_DEVICE uint32_t padding(int sample, int channel) const {
    if constexpr (!is_code(kType)) return 0;
    const Parameter<int32_t>& zeros = p_.x_encoding.zeros;
    if (!(zeros.sample_stride | zeros.channel_stride)) return __byte_perm(first_zero_, 0, 0);
    uint32_t word = 0;
#pragma unroll 1
    for (int i = 3; i >= 0; --i) {
      word = word << 8 | (zeros.at(sample, least(channel + i, p_.in_channels - 1), 0) & 255);
    }
    return word;
  }

  // Each lane finds the pixel of one row, then the warp copies those 32 rows together.
  template <int kRowBytes>
  JQ_DEVICE void gather(const Tile& tile, const Walk& walk, uint32_t stage) const {
    constexpr int kLanes = kRowBytes / 16, kRowsAtOnce = 32 / kLanes, kSweep = kLoaderWarps * 32;
    const Entry pass = plan_.pass(walk.pass);
    const int channel = tile.x_channel + walk.run_block * plan_.depth();
    const int bytes = least(walk.elements(plan_), p_.in_channels - channel) * kSize;
    const int row_count = rows(walk), plane_count = (kRowBytes == 128 ? planes() : 1);
    const int own_row = block_.lane / kLanes, column = block_.lane % kLanes * 16;
    const uint32_t pixel_bytes = p_.in_channels * kSize;
    const char* x = static_cast<const char*>(p_.x);
    // cp.async fills with zero bytes, which serves unless x has a zero point.
    const bool fill_later = is_code(kType) && p_.x_encoding.zeros.data;
    uint32_t padded_sweeps = 0;
#pragma unroll 1
    for (int row = warp_ * 32, sweep = 1; row < row_count; row += kSweep, sweep <<= 1) {
      const int pixel = plan_.input_pixel(plan_.point(tile.position + row + block_.lane), pass);
      if (pixel < 0 && row + block_.lane < row_count) padded_sweeps |= sweep;
      int pixels[kLanes];
#pragma unroll
      for (int i = 0; i < kLanes; ++i) {
        pixels[i] = __shfl_sync(kAllLanes, pixel, own_row + i * kRowsAtOnce);
      }
#pragma unroll 1
      for (int plane = 0; plane < plane_count; ++plane) {
        const bool in_run = plane * 128 + column < bytes;
        const char* from = in_run ? x + channel * kSize + plane * 128 + column : x;
        const uint32_t to =
            stage + plane * plan_.shared.plane_bytes + (row + own_row) * kRowBytes + column;
#pragma unroll
        for (int i = 0; i < kLanes; ++i) {
          const bool real = pixels[i] >= 0;
          if (row + own_row + i * kRowsAtOnce < row_count && (real || !fill_later)) {
            ptx::copy_async_16(swizzle(to + i % 2 * 512, kRowBytes) + i / 2 * 1024,
                               from + uint64_t{pixel_bytes} * uint32_t(most(pixels[i], 0)),
                               real && in_run ? 16 : 0);
          }
        }
      }
    }
    // After the copies, so that they never wait for the zero point to arrive.
    while (fill_later && padded_sweeps) {
      const int row = (__ffs(padded_sweeps) - 1) * kSweep + warp_ * 32 + block_.lane;
      padded_sweeps &= padded_sweeps - 1;
      fill_row<kRowBytes>(tile.position + row, channel, bytes, plane_count,
                          stage + row * kRowBytes);
    }
  }

  template <int kRowBytes>
  JQ_DEVICE void fill_row(int position, int channel, int bytes, int plane_count,
                          uint32_t row) const {
    const Parameter<int32_t>& zeros = p_.x_encoding.zeros;
    const auto address = [&](int byte) {
      return swizzle(row + (byte >> 7) * plan_.shared.plane_bytes + (byte & 127), kRowBytes);
    };
    if (zeros.sample_stride | zeros.channel_stride) {
      const int sample = plan_.real_sample(plan_.point(position));
#pragma unroll 1
      for (int byte = 0; byte < plane_count * kRowBytes; byte += 4) {
        ptx::shared<uint32_t>(address(byte)) = byte < bytes ? padding(sample, channel + byte) : 0;
      }
      return;
    }
    const uint32_t zero = __byte_perm(first_zero_, 0, 0);
#pragma unroll 1
    for (int plane = 0; plane < plane_count * 128; plane += 128) {
#pragma unroll
      for (int byte = 0; byte < kRowBytes; byte += 16) {
        const uint32_t word = plane + byte < bytes ? zero : 0;
        ptx::shared<uint4>(address(plane + byte)) = make_uint4(word, word, word, word);
      }
    }
  }

  JQ_DEVICE uint32_t place(uint32_t stage, int row, int byte) const {
    const int row_bytes = plan_.shared.row_bytes;
    const int plane = kMaxPlanes > 1 ? (byte >> 7) * plan_.shared.plane_bytes : 0;
    return swizzle(stage + plane + row * row_bytes + (byte & 127), row_bytes);
  }

  // Each lane copies its own row, whose 16-byte pieces are each all input or all padding.
  JQ_DEVICE void load_windows(const Tile& tile, const Walk& walk, uint32_t stage) const {
    const Entry pass = plan_.pass(walk.pass);
    const int skipped = walk.run_block * plan_.depth(), run_bytes = walk.elements(plan_) * kSize;
    const int row_count = rows(walk), depth_bytes = plan_.depth() * kSize;
#pragma unroll 1
    for (int row = warp_ * 32 + block_.lane; row < row_count; row += kLoaderWarps * 32) {
      const RowSource source = plan_.window_source(plan_.point(tile.position + row), pass);
      const char* from = static_cast<const char*>(p_.x) + (source.first + skipped) * kSize;
      const int lo = (source.lo - skipped) * kSize,
                hi = least((source.hi - skipped) * kSize, run_bytes);
      const uint32_t zero = padding(source.sample, 0);
#pragma unroll 1
      for (int pair = 0; pair < depth_bytes; pair += 32) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const int byte = pair + 16 * i;
          const uint32_t to = place(stage, row, pair) ^ 16 * i, word = byte < run_bytes ? zero : 0;
          ptx::copy_async_or_fill(byte >= lo && byte < hi, to, from + byte, word);
        }
      }
    }
  }

  // The bytes of a word that lie below `count`.
  static JQ_DEVICE uint32_t low_bytes(int count) {
    return __funnelshift_lc(0xffffffff, 0, most(count, 0) * 8);
  }

  // Each lane assembles its own row from aligned words, 32 bytes at a time.
  JQ_DEVICE void load_unaligned(const Tile& tile, const Walk& walk, uint32_t stage) const {
    const Entry pass = plan_.pass(walk.pass);
    const int skipped = walk.run_block * plan_.depth();
    const int run_bytes = walk.elements(plan_) * kSize, row_count = rows(walk);
#pragma unroll 1
    for (int row = warp_ * 32 + block_.lane; row < row_count; row += kLoaderWarps * 32) {
      const RowSource source = plan_.row_source(plan_.point(tile.position + row), pass, tile);
      const uintptr_t first = reinterpret_cast<uintptr_t>(p_.x) + (source.first + skipped) * kSize;
      const int lead = first % 4;
#pragma unroll 1
      for (int byte = 0; byte < plan_.depth() * kSize; byte += 32) {
        const int lo = (source.lo - skipped) * kSize - byte;
        const int hi = (source.hi - skipped) * kSize - byte;
        const auto* words = reinterpret_cast<const uint32_t*>(first - lead + byte);
        uint32_t loaded[9], out[8];
#pragma unroll
        for (int i = 0; i < 9; ++i) {
          const bool wanted = lo < hi && 4 * i + 4 > lo + lead && 4 * i < hi + lead;
          loaded[i] = wanted ? __ldg(words + i) : 0;
        }
#pragma unroll
        for (int i = 0; i < 8; ++i) out[i] = __funnelshift_r(loaded[i], loaded[i + 1], lead * 8);
        if (lo > 0 || hi < least(run_bytes - byte, 32)) {
#pragma unroll
          for (int i = 0; i < 8; ++i) {
            const uint32_t real = low_bytes(hi - 4 * i) & ~low_bytes(lo - 4 * i);
            const uint32_t zero = padding(source.sample, tile.x_channel + skipped + byte + 4 * i);
            out[i] = (out[i] & real) | (zero & ~real);
          }
        }
#pragma unroll
        for (int i = 0; i < 8; ++i) out[i] &= low_bytes(run_bytes - byte - 4 * i);
        const uint32_t to = place(stage, row, byte);
        ptx::shared<uint4>(to) = make_uint4(out[0], out[1], out[2], out[3]);
        ptx::shared<uint4>(to ^ 16) = make_uint4(out[4], out[5], out[6], out[7]);
      }
    }
  }

  const Block& block_;
  const Plan& plan_;
  const Problem& p_;
  int warp_;
  int first_zero_ = 0;
};

}  // namespace jq
