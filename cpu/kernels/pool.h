// Max and average pooling, with channels along the lanes.
#pragma once

#include "cpu/kernels/values.h"

namespace jq::cpu {
namespace {

// The part of one output pixel's window that lies inside the input.
class PoolWindow {
 public:
  PoolWindow(const Pool& p, int64_t pixel) : p_(p) {
    for (int i = kPoolAxes - 1; i >= 0; --i) {
      at_[i] = pixel % p.axes[i].out;
      pixel /= p.axes[i].out;
    }
    sample_ = pixel;
    locate();
  }

  JQ_ALWAYS_INLINE void advance() {
    int axis = kPoolAxes - 1;
    while (axis >= 0 && ++at_[axis] == p_.axes[axis].out) at_[axis--] = 0;
    sample_ += axis < 0;
    locate();
  }

  int inside() const { return extent_[0] * extent_[1] * extent_[2]; }

  // Calls `visit` with the index in x of each tap's first channel.
  template <typename Visit>
  JQ_ALWAYS_INLINE void for_each_tap(Visit visit) const {
    const int64_t channels = p_.channels, row = p_.axes[2].in * channels,
                  plane = p_.axes[1].in * row;
    for (int z = 0; z < extent_[0]; ++z) {
      for (int y = 0; y < extent_[1]; ++y) {
        for (int x = 0; x < extent_[2]; ++x) visit(first_ + z * plane + y * row + x * channels);
      }
    }
  }

 private:
  JQ_ALWAYS_INLINE void locate() {
    first_ = sample_;
    for (int i = 0; i < kPoolAxes; ++i) {
      const PoolAxis& axis = p_.axes[i];
      const int64_t corner = at_[i] * axis.stride - axis.pad_lo,
                    begin = std::max<int64_t>(corner, 0);
      extent_[i] = std::max<int64_t>(std::min(corner + axis.taps, axis.in) - begin, 0);
      first_ = first_ * axis.in + begin;
    }
    first_ *= p_.channels;
  }

  const Pool& p_;
  int64_t sample_, at_[kPoolAxes], first_;
  int extent_[kPoolAxes];
};

inline void max_pool(const Pool p, int64_t begin, int64_t end) {
  constexpr int kBytes = sizeof(Bytes);
  const auto* x = static_cast<const uint8_t*>(p.map.data[kA]);
  const int8_t flip = p.map.a_type == DType::kS8 ? 0 : -128;
  auto* out = static_cast<uint8_t*>(p.map.data[kResult]);
  int64_t x_size = p.map.count;
  for (const PoolAxis& axis : p.axes) x_size = x_size / axis.out * axis.in;
  PoolWindow window(p, begin);
  for (int64_t pixel = begin; pixel < end; ++pixel, window.advance()) {
    // A vector runs on into the next pixels where it can; those of the output are written later.
    for (int64_t channel = 0; channel < p.channels; channel += kBytes) {
      Bytes largest = Bytes{} + int8_t{-128};
      window.for_each_tap([&](int64_t index) {
        const int64_t left = x_size - (index += channel);
        const Bytes codes =
            (left >= kBytes ? read<Bytes>(x + index) : load_first<Bytes>(x + index, left)) ^ flip;
        largest = codes > largest ? codes : largest;
      });
      largest ^= flip;
      const int64_t index = pixel * p.channels + channel, room = end * p.channels - index;
      room >= kBytes ? write(out + index, largest) : store_first(out + index, largest, room);
    }
  }
}

// Those of a vector of the output's channels.
struct PoolEncodings {
  I32 x_zero;
  F32 x_scale;
  Quantizer out;

  // `at` is the place of their pixel.
  static JQ_ALWAYS_INLINE PoolEncodings of(const Map& map, const Offsets& at, int64_t channel,
                                           int lanes) {
    const auto parameter = [&](int slot, auto absent) __attribute__((always_inline)) {
      const int64_t stride = map.stride[map.rank - 1].of[slot];
      return load_parameter(static_cast<const decltype(absent)*>(map.data[slot]),
                            at.of[slot] + channel * stride, stride, lanes, absent);
    };
    return {parameter(kA + kZero, 0), parameter(kA + kScale, 1.f),
            Quantizer::of(parameter(kResult + kScale, 1.f), parameter(kResult + kZero, 0),
                          map.code_lo, map.code_hi)};
  }
};

inline bool has_one_encoding_each(const Map& map) {
  return std::all_of(map.stride, map.stride + map.rank, [](const Offsets& stride) {
    return !(stride.of[kA + kScale] | stride.of[kA + kZero] | stride.of[kResult + kScale] |
             stride.of[kResult + kZero]);
  });
}

template <DType kType>
void average_pool(const Pool p, int64_t begin, int64_t end) {
  const Map& map = p.map;
  const bool is_shared = has_one_encoding_each(map);
  const PoolEncodings shared = PoolEncodings::of(map, {}, 0, 1);
  PoolWindow window(p, begin);
  Offsets at{};
  for (int64_t pixel = begin; pixel < end; ++pixel, window.advance()) {
    if (!is_shared) at = map.locate(pixel * p.channels, map.rank);
    const float taps = p.mode == PoolMode::kAverage ? p.taps() : window.inside();
    // Several vectors at a time share the walk over the taps.
    const auto average = [&](auto vectors, int64_t first,
                             int lanes) __attribute__((always_inline)) {
      constexpr int kCount = decltype(vectors)::value;
      U32 sums[kCount] = {};
      window.for_each_tap([&](int64_t index) __attribute__((always_inline)) {
        JQ_UNROLL_ALL
        for (int v = 0; v < kCount; ++v) {
          sums[v] += U32(load_codes<kType>(map.data[kA], index + first + v * kWidth, lanes));
        }
      });
      JQ_UNROLL_ALL
      for (int v = 0; v < kCount; ++v) {
        const int64_t channel = first + v * kWidth, index = pixel * p.channels + channel;
        const PoolEncodings e = is_shared ? shared : PoolEncodings::of(map, at, channel, lanes);
        const U32 centered = sums[v] - U32(e.x_zero) * static_cast<uint32_t>(window.inside());
        const F32 means = to_float(I32(centered)) / taps * e.x_scale;
        with_type(map.out_type, [&](auto tag) __attribute__((always_inline)) {
          store_values<tag()>(map.data[kResult], index, lanes, means, e.out);
        });
      }
    };
    int64_t channel = 0;
    for (; channel + kPackedLanes <= p.channels; channel += kPackedLanes) {
      average(std::integral_constant<int, kPacked>{}, channel, kWidth);
    }
    for (; channel < p.channels; channel += kWidth) {
      average(std::integral_constant<int, 1>{}, channel, lanes_left(p.channels - channel));
    }
  }
}

std::unique_ptr<Job> plan_pool(const Pool& p, int threads) {
  const bool is_max = p.mode == PoolMode::kMax;
  const auto run = is_max                       ? max_pool
                   : p.map.a_type == DType::kS8 ? average_pool<DType::kS8>
                                                : average_pool<DType::kU8>;
  const int64_t pixels = p.map.count ? p.map.count / p.channels : 0;
  const double vectors = ceil_div<int64_t>(p.channels, is_max ? sizeof(I32) : kWidth);
  return range_job(pixels, pixels * (20 + vectors * (10 + 2 * p.taps())), threads,
                   [p, run](int64_t begin, int64_t end) { run(p, begin, end); });
}

}  // namespace
}  // namespace jq::cpu
