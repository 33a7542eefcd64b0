// Max and average pooling of channels-last codes.
#pragma once

#include "common/elementwise/map.h"

namespace jq {

constexpr int kPoolAxes = 3;
constexpr int64_t kMaxPoolTaps = 1 << 23;  // so that a window's sum fits an int32

struct PoolAxis {
  int64_t in = 1, out = 1, taps = 1, stride = 1, pad_lo = 0;
};

// The last leaves padding out of the count.
enum class PoolMode : int32_t { kMax, kAverage, kAverageInside };

struct Pool {
  Map map;  // over the output: the encodings, with x in place of operand a
  PoolAxis axes[kPoolAxes];
  int64_t channels;
  PoolMode mode;

  JQ_INLINE int taps() const { return axes[0].taps * axes[1].taps * axes[2].taps; }
};

// The window of kWidth neighbouring channels of one output pixel.
template <int kWidth, bool kMax>
struct Window {
  static constexpr int kChannels = kWidth;
  static constexpr int kWords = (kWidth + 3) / 4;

  // Of codes made unsigned: the sum, or the maximum in the top byte.
  uint32_t totals[kWidth] = {};
  int inside = 1;

  static JQ_INLINE uint32_t combine(uint32_t a, uint32_t b) {
    return kMax ? std::max(a, b) : a + b;
  }

  // Takes in the taps whose place along the last spatial axis is `slice` modulo `slices`.
  JQ_INLINE void gather(const Pool& p, int64_t index, int slice, int slices) {
    int64_t rest = index / p.channels, begin[kPoolAxes];
    const int64_t channel = index - rest * p.channels;
    int extent[kPoolAxes];
    JQ_UNROLLED
    for (int i = kPoolAxes - 1; i >= 0; --i) {
      const PoolAxis& axis = p.axes[i];
      const int64_t next = axis.out == 1 ? rest : rest / axis.out;
      const int64_t corner = (rest - next * axis.out) * axis.stride - axis.pad_lo;
      begin[i] = std::max<int64_t>(corner, 0);
      extent[i] = std::max<int64_t>(std::min(corner + axis.taps, axis.in) - begin[i], 0);
      inside *= extent[i];
      rest = next;
    }
    const int64_t row = p.axes[2].in * p.channels, plane = p.axes[1].in * row;
    const uint8_t* first = static_cast<const uint8_t*>(p.map.data[kA]) + channel +
                           (rest * p.axes[0].in + begin[0]) * plane + begin[1] * row +
                           begin[2] * p.channels;
    const uint32_t flip = flip_of(p);
    JQ_ROLLED
    for (int z = 0; z < extent[0]; ++z) {
      JQ_ROLLED
      for (int y = 0; y < extent[1]; ++y) {
        gather_row(first + z * plane + y * row, p.channels, slice, slices, extent[2], flip);
      }
    }
  }

  JQ_INLINE void store(const Pool& p, int64_t index) const {
    char* out = static_cast<char*>(p.map.data[kResult]);
    if constexpr (kMax) {
      Words<kWords> codes{};
      JQ_UNROLLED
      for (int i = 0; i < kWidth; ++i) codes.word[i / 4] |= totals[i] >> 24 << 8 * (i % 4);
      JQ_UNROLLED
      for (int i = 0; i < kWords; ++i) codes.word[i] ^= flip_of(p);
      kWidth == 1 ? store_bits(out, DType::kU8, index, codes.word[0])
                  : store_words(out + index, codes);
    } else {
      const Offsets first = p.map.locate(index, p.map.rank);
      const DType type = p.map.out_type;
      JQ_UNROLLED
      for (int quad = 0; quad < kWords; ++quad) {
        Words<kLanes> bits;
        JQ_UNROLLED
        for (int i = 0; i < (kWidth == 1 ? 1 : kLanes); ++i) {
          const int lane = quad * kLanes + i;
          bits.word[i] = average(p, p.map.moved(first, p.map.rank - 1, lane), totals[lane]);
        }
        kWidth == 1 ? store_bits(out, type, index, bits.word[0])
                    : store_quad(out + (index + quad * kLanes) * size_of(type), type, bits);
      }
    }
  }

 private:
  static JQ_INLINE uint32_t flip_of(const Pool& p) {
    return p.map.a_type == DType::kS8 ? kSignBits : 0;
  }

  JQ_INLINE void gather_row(const uint8_t* row, int64_t pitch, int from, int step, int end,
                            uint32_t flip) {
    constexpr int kInFlight = 3;
    JQ_ROLLED
    for (int x = from; x < end; x += kInFlight * step) {
      Words<kWords> taps[kInFlight];
      JQ_UNROLLED
      for (int k = 0; k < kInFlight; ++k) {
        if (x + k * step >= end) break;
        const uint8_t* tap = row + (x + k * step) * pitch;
        if (kWidth == 1) taps[k].word[0] = *tap;
        if (kWidth > 1) load_words<kWords>(taps[k], tap);
      }
      JQ_UNROLLED
      for (int k = 0; k < kInFlight; ++k) {
        if (x + k * step >= end) break;
        JQ_UNROLLED
        for (int i = 0; i < kWidth; ++i) {
          const uint32_t word = taps[k].word[i / 4] ^ flip;
          const int shift = 8 * (i % 4);
          totals[i] = combine(totals[i], kMax ? word << (24 - shift) : word >> shift & 255);
        }
      }
    }
  }

  JQ_INLINE uint32_t average(const Pool& p, const Offsets& at, uint32_t total) const {
    const int zero = p.map.zero(kA, at) + (flip_of(p) ? 128 : 0);
    const float sum = static_cast<int>(total - static_cast<uint32_t>(inside) * zero);
    const float mean = sum / (p.mode == PoolMode::kAverage ? p.taps() : inside);
    return p.map.encode(at, mean * p.map.scale(kA, at));
  }
};

// Calls `visit` with the widest Window that the channels and the buffers allow.
template <typename Visit>
void with_window(const Pool& p, Visit visit) {
  const auto with_width = [&](auto width) {
    if (p.mode == PoolMode::kMax) return visit(Window<width(), true>{});
    visit(Window<width(), false>{});
  };
  const bool aligned = is_aligned(p.map.data[kA], 16) && is_aligned(p.map.data[kResult], 16);
  if (aligned && p.channels % 16 == 0) return with_width(std::integral_constant<int, 16>{});
  if (aligned && p.channels % 4 == 0) return with_width(std::integral_constant<int, 4>{});
  with_width(std::integral_constant<int, 1>{});
}

}  // namespace jq
