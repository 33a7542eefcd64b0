// The epilogue of a strip: up to kStripRows rows of a tile's sums, still in the first-level cache.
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

inline void find_samples(const Problem& p, const int64_t* pixels, int count, int64_t* samples) {
  if (!varies_by_sample(p)) return void(std::fill_n(samples, count, 0));
  const int64_t sample_pixels = p.out_pixels() / p.batch;
  for (int row = 0; row < count; ++row) samples[row] = pixels[row] / sample_pixels;
}

template <DType kType>
void add_residual(const Problem& p, const Channels column, const Rows rows, F32* values) {
  const Encoding& encoding = p.epilogue.residual_encoding;
  const void* residual = p.epilogue.residual;
  const int64_t pitch = p.out_channels;
  F32 scale{}, zero{};
  for (int row = 0; row < rows.count; ++row) {
    F32 value = load_values<kType>(residual, rows.pixels[row] * pitch + column.first, column.count);
    if constexpr (is_code(kType)) {
      if (row == 0 || rows.samples[row] != rows.samples[row - 1]) {
        scale = column.parameter(encoding.scales, rows.samples[row], 1.f);
        zero = to_float(column.parameter(encoding.zeros, rows.samples[row], 0));
      }
      value = (value - zero) * scale;
    }
    values[row] += value;
  }
}

template <DType kType>
void store_column(const Problem& p, const Channels column, const Rows rows, const F32* values) {
  const Epilogue& e = p.epilogue;
  void* out = e.out;
  const int64_t pitch = p.out_channels;
  Quantizer quantizer{};
  for (int row = 0; row < rows.count; ++row) {
    const int64_t index = rows.pixels[row] * pitch + column.first;
    if constexpr (is_float(kType)) {
      store_floats<kType>(out, index, column.count, values[row]);
    } else {
      if (row == 0 || rows.samples[row] != rows.samples[row - 1]) {
        quantizer = Quantizer::of(column.parameter(e.out_encoding.scales, rows.samples[row], 1.f),
                                  column.parameter(e.out_encoding.zeros, rows.samples[row], 0),
                                  e.code_lo, e.code_hi);
      }
      store_lanes(out, index, column.count, quantizer.codes(values[row]));
    }
  }
}

// From one vector for each row, in real units but for the input's scale. Overwrites them.
inline void finish_column(const Problem& p, const Channels column, const Rows rows, F32* values) {
  const Epilogue& e = p.epilogue;
  const bool by_sample = p.x_encoding.scales.sample_stride;
  const F32 bias = column.bias(e), shared_scale = column.x_scale(p, 0);
  for (int row = 0; row < rows.count; ++row) {
    const F32 scale = by_sample ? column.x_scale(p, rows.samples[row]) : shared_scale;
    values[row] = multiply_add(values[row], scale, bias);
  }
  if (e.residual) {
    with_type(e.residual_type, [&](auto tag) { add_residual<tag()>(p, column, rows, values); });
  }
  activate_all(reinterpret_cast<float*>(values), rows.count, e.activation);
  with_type(e.out_type, [&](auto tag) { store_column<tag()>(p, column, rows, values); });
}

JQ_ALWAYS_INLINE void store_sums(const Problem& p, const Channels& column, int64_t pixel,
                                 I32 sums) {
  store_lanes(p.epilogue.out, pixel * p.out_channels + column.first, column.count, sums);
}

}  // namespace
}  // namespace jq::cpu
