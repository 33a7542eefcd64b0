// The producer of x's stages.
#pragma once

#include "cuda/core/pipeline.cuh"

namespace jq {

template <DType kType>
class XLoader {
  static constexpr int kSize = size_of(kType);

 public:
  JQ_DEVICE XLoader(const Block& block, int warp)
      : block_(block), plan_(block.plan), p_(block.plan.problem), warp_(warp) {}

  JQ_DEVICE void run(const void* tensor_map) {
    const Loader loader = plan_.schedule.loader;
    if (loader == Loader::kTma && warp_ > 0) return;
    if (is_code(kType) && loader != Loader::kTma) first_zero_ = p_.x_encoding.zero(0, 0);
    Ring ring = block_.x_ring();
    for (int index = block_.first_tile(); index < plan_.tiles; index += block_.tile_stride()) {
      const Tile tile = plan_.tile(index);
      for (Walk walk(plan_, tile, block_.rank()); walk.left > 0; walk.next(), ring.advance()) {
        ring.wait_until_empty();
        const uint32_t stage = block_.x_stage(ring);
        if (loader == Loader::kTma) {
          if constexpr (ptx::kHopper) load_box(tile, walk, stage, ring.full(), tensor_map);
          continue;
        }
        if (loader == Loader::kUnaligned) {
          load_unaligned(tile, walk, stage);
        } else {
          if (kSize < 4 && plan_.shared.row_bytes < 128) {
            if (kSize == 1 && plan_.shared.row_bytes == 32) {
              gather<32>(tile, walk, stage);
            } else {
              gather<64>(tile, walk, stage);
            }
          } else {
            gather<128>(tile, walk, stage);
          }
          ptx::barrier_track_copies(ring.full());
        }
        block_.arrive(ring.full());
      }
    }
    ptx::wait_for_copies();
  }

 private:
  JQ_DEVICE int planes(const Walk& walk) const {
    return (walk.steps(plan_) * kStep * kSize + 127) >> 7;
  }

  // The rows that a pass's taps reach; its last tap starts furthest down.
  JQ_DEVICE int rows(const Walk& walk) const {
    return plan_.pixels + plan_.taps[plan_.pass(walk.pass + 1).first - 1].row;
  }

  JQ_DEVICE void load_box(const Tile& tile, const Walk& walk, uint32_t stage, uint32_t barrier,
                          const void* tensor_map) const {
    if (!ptx::elect_one()) return;
    const int channel = tile.x_channel + walk.run_block * plan_.depth();
    ptx::barrier_expect(barrier, planes(walk) * plan_.pixels * plan_.shared.row_bytes);
#pragma unroll 1
    for (int plane = 0; plane < planes(walk); ++plane) {
      ptx::copy_box(stage + plane * plan_.shared.plane_bytes, tensor_map,
                    channel + plane * (128 / kSize), tile.position, barrier);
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
    const int row_count = rows(walk), plane_count = planes(walk);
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
      const int sample = least(plan_.point(position).sample, static_cast<int>(p_.batch) - 1);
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

  // The bytes of a word that lie below `count`.
  static JQ_DEVICE uint32_t low_bytes(int count) {
    return __funnelshift_lc(0xffffffff, 0, most(count, 0) * 8);
  }

  // Each lane assembles its own row from aligned words, 32 bytes at a time.
  JQ_DEVICE void load_unaligned(const Tile& tile, const Walk& walk, uint32_t stage) const {
    const Entry pass = plan_.pass(walk.pass);
    const int skipped = walk.run_block * plan_.depth(), row_bytes = plan_.shared.row_bytes;
    const int run_bytes = walk.elements(plan_) * kSize, row_count = rows(walk);
#pragma unroll 1
    for (int row = warp_ * 32 + block_.lane; row < row_count; row += kLoaderWarps * 32) {
      const RowSource source = plan_.row_source(plan_.point(tile.position + row), pass, tile);
      const uintptr_t first = reinterpret_cast<uintptr_t>(p_.x) + (source.first + skipped) * kSize;
      const int lead = first % 4;
#pragma unroll 1
      for (int byte = 0; byte < walk.steps(plan_) * kStep * kSize; byte += 32) {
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
        const uint32_t to =
            stage + (byte >> 7) * plan_.shared.plane_bytes + row * row_bytes + (byte & 127);
        ptx::shared<uint4>(swizzle(to, row_bytes)) = {out[0], out[1], out[2], out[3]};
        ptx::shared<uint4>(swizzle(to + 16, row_bytes)) = {out[4], out[5], out[6], out[7]};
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
