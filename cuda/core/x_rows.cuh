// The ways in which warps fill a stage of x themselves. A stage is one or two planes, each of rows
// that are at most 128 bytes long.
#pragma once

#include "cuda/core/pipeline.cuh"

namespace jq {

template <typename Kernel>
class RowWriter {
  static constexpr DType kType = Kernel::kType;
  static constexpr int kSize = size_of(kType), kMaxPlanes = Kernel::kSteps * kSize / 4;

 public:
  // `warp` is this one's among the `warps` that share the rows.
  JQ_DEVICE RowWriter(const Block& block, int warp, int warps)
      : block_(block),
        plan_(block.plan),
        p_(block.plan.problem),
        warp_(warp),
        sweep_(warps * 32),
        first_zero_(is_code(kType) ? p_.x_encoding.zero(0, 0) : 0) {}

  // Each lane finds the pixel of one row, then the warp copies those 32 rows together.
  template <int kRowBytes>
  JQ_DEVICE void gather(const Tile& tile, const Walk& walk, uint32_t stage) const {
    constexpr int kLanes = kRowBytes / 16, kRowsAtOnce = 32 / kLanes;
    const Entry pass = plan_.pass(walk.pass);
    const int channel = tile.x_channel + walk.run_block * plan_.depth();
    const int bytes = least(walk.elements(plan_), p_.in_channels - channel) * kSize;
    const int row_count = rows(walk),
              plane_count = kRowBytes == 128 && kMaxPlanes > 1 ? plan_.shared.planes : 1;
    const int own_row = block_.lane / kLanes, column = block_.lane % kLanes * 16;
    const uint32_t pixel_bytes = p_.in_channels * kSize;
    const char* x = static_cast<const char*>(p_.x);
    // cp.async fills with zero bytes, which serves unless x has a zero point.
    const bool fill_later = is_code(kType) && p_.x_encoding.zeros.data;
    uint32_t padded_sweeps = 0;
#pragma unroll 1
    for (int row = warp_ * 32, sweep = 1; row < row_count; row += sweep_, sweep <<= 1) {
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
    if (fill_later) pad(tile, walk, stage, padded_sweeps);
  }

  // Fills this lane's row of each marked sweep with the zero point.
  JQ_DEVICE void pad(const Tile& tile, const Walk& walk, uint32_t stage,
                     uint32_t padded_sweeps) const {
    const auto each_row = [&](auto fill) {
      for (; padded_sweeps; padded_sweeps &= padded_sweeps - 1) {
        fill((__ffs(padded_sweeps) - 1) * sweep_ + warp_ * 32 + block_.lane);
      }
    };
    // Past the run the weights are zero, so what lies there matters only to the sums of x.
    if (JQ_RARELY(zero_varies() ||
                  (Kernel::kSum == Sum::kAffine && walk.elements(plan_) < plan_.depth()))) {
      const int channel = tile.x_channel + walk.run_block * plan_.depth();
      each_row([&](int row) {
        const int sample = plan_.real_sample(plan_.point(tile.position + row));
#pragma unroll 1
        for (int byte = 0; byte < plan_.depth(); byte += 4) {
          ptx::shared<uint32_t>(place(stage, row, byte)) =
              byte < walk.elements(plan_) ? padding(sample, channel + byte) : 0;
        }
      });
      return;
    }
    const uint32_t zero = __byte_perm(first_zero_, 0, 0);
    const int depth = plan_.depth();
    each_row([&](int row) {
#pragma unroll 1
      for (int plane = 0; plane < (kMaxPlanes > 1 ? depth : 1); plane += 128) {
        const uint32_t to = place(stage, row, plane);
#pragma unroll
        for (int byte = 0; byte < 128; byte += 16) ptx::fill_if(byte < depth, to ^ byte, zero);
      }
    });
  }

  // Each lane copies its own row, whose 16-byte pieces are each all input or all padding.
  template <int kRowBytes>
  JQ_DEVICE void copy_windows(const Tile& tile, const Walk& walk, uint32_t stage) const {
    const Entry pass = plan_.pass(walk.pass);
    const int skipped = walk.run_block * plan_.depth(), run_bytes = walk.elements(plan_) * kSize;
    const int row_count = rows(walk);
    const uint32_t zero = __byte_perm(first_zero_, 0, 0);
#pragma unroll 1
    for (int first = warp_ * 32 + block_.lane; first < row_count; first += 2 * sweep_) {
      // Two rows at once, to have independent work. Writing the last row twice is harmless.
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int row = i == 0 || first + sweep_ >= row_count ? first : first + sweep_;
        const RowSource source = plan_.window_source(plan_.point(tile.position + row), pass);
        const char* from = static_cast<const char*>(p_.x) + (source.first + skipped) * kSize;
        const int lo = (source.lo - skipped) * kSize,
                  hi = least((source.hi - skipped) * kSize, run_bytes);
        const uint32_t to = swizzle(stage + row * kRowBytes, kRowBytes);
#pragma unroll
        for (int byte = 0; byte < kRowBytes; byte += 16) {
          ptx::copy_async_or_fill(byte >= lo && byte < hi, to ^ byte, from + byte,
                                  byte < run_bytes ? zero : 0);
        }
      }
    }
  }

  // Each lane assembles its own row from aligned words, 32 bytes at a time.
  JQ_DEVICE void load_unaligned(const Tile& tile, const Walk& walk, uint32_t stage) const {
    const Entry pass = plan_.pass(walk.pass);
    const int skipped = walk.run_block * plan_.depth();
    const int run_bytes = walk.elements(plan_) * kSize, row_count = rows(walk);
    // The last word of x may be cut short, so it is read by bytes.
    const auto* end = static_cast<const uint8_t*>(p_.x) + p_.in_pixels() * p_.in_channels * kSize;
    const int spare = reinterpret_cast<uintptr_t>(end) % 4;
    const auto* tail = reinterpret_cast<const uint32_t*>(end - spare);
    uint32_t tail_word = 0;
#pragma unroll
    for (int i = 1; i < 4; ++i)
      tail_word = i <= spare ? tail_word << 8 | __ldg(end - i) : tail_word;
#pragma unroll 1
    for (int row = warp_ * 32 + block_.lane; row < row_count; row += sweep_) {
      const RowSource source = plan_.row_source(plan_.point(tile.position + row), pass, tile);
      const uintptr_t first = reinterpret_cast<uintptr_t>(p_.x) + (source.first + skipped) * kSize;
      const int lead = first % 4;
#pragma unroll 1
      for (int byte = 0; byte < plan_.depth() * kSize; byte += 32) {
        const int lo = (source.lo - skipped) * kSize - byte;
        const int hi = (source.hi - skipped) * kSize - byte;
        const auto* words = reinterpret_cast<const uint32_t*>(first - lead + byte);
        const int whole = static_cast<int>(min(tail - words, ptrdiff_t{9}));
        uint32_t loaded[9], out[8];
#pragma unroll
        for (int i = 0; i < 9; ++i) {
          const bool wanted = lo < hi && 4 * i + 4 > lo + lead && 4 * i < hi + lead;
          loaded[i] = wanted && i < whole ? __ldg(words + i) : tail_word;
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

 private:
  // The rows that a pass's taps reach; its last tap starts furthest down.
  JQ_DEVICE int rows(const Walk& walk) const {
    return plan_.pixels + plan_.taps[plan_.pass(walk.pass + 1).first - 1].row();
  }

  JQ_DEVICE uint32_t place(uint32_t stage, int row, int byte) const {
    const int row_bytes = plan_.shared.row_bytes;
    const int plane = kMaxPlanes > 1 ? (byte >> 7) * plan_.shared.plane_bytes : 0;
    return swizzle(stage + plane + row * row_bytes + (byte & 127), row_bytes);
  }

  JQ_DEVICE bool zero_varies() const {
    return p_.x_encoding.zeros.sample_stride | p_.x_encoding.zeros.channel_stride;
  }

  // Four codes of real zero.
  JQ_DEVICE uint32_t padding(int sample, int channel) const {
    if constexpr (!is_code(kType)) return 0;
    const Parameter<int32_t>& zeros = p_.x_encoding.zeros;
    if (!zero_varies()) return __byte_perm(first_zero_, 0, 0);
    uint32_t word = 0;
#pragma unroll 1
    for (int i = 3; i >= 0; --i) {
      word = word << 8 | (zeros.at(sample, least(channel + i, p_.in_channels - 1), 0) & 255);
    }
    return word;
  }

  // The bytes of a word that lie below `count`.
  static JQ_DEVICE uint32_t low_bytes(int count) {
    return __funnelshift_lc(0xffffffff, 0, most(count, 0) * 8);
  }

  const Block& block_;
  const Plan& plan_;
  const Problem& p_;
  int warp_, sweep_, first_zero_;
};

}  // namespace jq
