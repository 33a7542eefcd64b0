// A strip: up to kStripRows rows of a tile's sums, still in the first-level cache.
#pragma once

#include "cpu/kernels/micro.h"

namespace jq::cpu {
namespace {

constexpr int kStripRows = 24, kMostBlockRows = 8 * kStripRows;
constexpr int kColumns = kTileChannels / kWidth;  // vectors across a tile
// A group's channels can start anywhere in a tile, so its vectors can pass the last row's end.
constexpr int kStripSize = (kStripRows + 1) * kTileChannels;

struct Rows {
  const int64_t* pixels;
  const int64_t* samples;  // all 0 unless an encoding varies by sample
  int count;
};

// Neighbouring output channels: those of a tile, or of one of its columns.
struct Channels {
  int first, count;
  int x_channel;  // whose encoding applies, or kOwn for each channel's own

  static constexpr int kOwn = -1;

  int columns() const { return ceil_div(count, kWidth); }
  Channels column(int i) const {
    return {first + i * kWidth, lanes_left(count - i * kWidth), x_channel};
  }

  // The rest are for a column. An absent table reads as 0.
  template <typename T>
  JQ_ALWAYS_INLINE Vector<T> load(const T* table, int64_t offset = 0) const {
    return load_parameter(table, offset + first, 1, count, T{});
  }

  template <typename T>
  JQ_ALWAYS_INLINE Vector<T> parameter(const Parameter<T>& p, int64_t sample, T absent) const {
    const int64_t index = sample * p.sample_stride + first * p.channel_stride;
    return load_parameter(p.data, index, p.channel_stride, count, absent);
  }

  JQ_ALWAYS_INLINE F32 x_scale(const Problem& p, int64_t sample) const {
    return x_channel == kOwn ? parameter(p.x_encoding.scales, sample, 1.f)
                             : splat(p.x_encoding.scale(sample, x_channel));
  }

  JQ_ALWAYS_INLINE F32 bias(const Epilogue& e) const {
    if (!e.bias) return F32{};
    if (e.bias_type == DType::kF32) return load_values<DType::kF32>(e.bias, first, count);
    if (e.bias_type == DType::kF16) return load_values<DType::kF16>(e.bias, first, count);
    return load_values<DType::kBF16>(e.bias, first, count);
  }
};

inline bool varies_by_sample(const Encoding& encoding) {
  return encoding.scales.sample_stride || encoding.zeros.sample_stride;
}

inline bool varies_by_sample(const Problem& p) {
  return varies_by_sample(p.x_encoding) || varies_by_sample(p.epilogue.residual_encoding) ||
         varies_by_sample(p.epilogue.out_encoding);
}

inline void require_exact_sums(const Problem& p) {
  const int64_t depth = int64_t{p.taps()} * std::min(p.group_size, p.group_in);
  require(depth <= 65536, "a sum of ", depth, " codes could overflow");
}

inline void find_samples(const Problem& p, const int64_t* pixels, int count, int64_t* samples) {
  if (!varies_by_sample(p)) return void(std::fill_n(samples, count, 0));
  const int64_t sample_pixels = p.out_pixels() / p.batch;
  for (int row = 0; row < count; ++row) samples[row] = pixels[row] / sample_pixels;
}

// Float sums have had their correction.
JQ_ALWAYS_INLINE F32 corrected(const float* sums, I32) { return read<F32>(sums); }
JQ_ALWAYS_INLINE F32 corrected(const int32_t* sums, I32 excess) {
  return to_float(I32(read<U32>(sums) - U32(excess)));
}

JQ_ALWAYS_INLINE void store_sums(const Problem& p, const Channels& column, int64_t pixel,
                                 I32 sums) {
  store_lanes(p.epilogue.out, pixel * p.out_channels + column.first, column.count, sums);
}

}  // namespace
}  // namespace jq::cpu
