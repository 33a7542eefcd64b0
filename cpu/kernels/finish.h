// The epilogue of a strip: up to kStripRows rows of a tile's sums, still in the first-level cache.
#pragma once

#include "cpu/kernels/micro.h"

namespace jq::cpu {
namespace {

constexpr int kStripRows = 24;
// A group's channels can start anywhere in a tile, so its last vector can pass the last row's end.
constexpr int kStripSize = kStripRows * kTileChannels + kWidth;

struct Rows {
  const int64_t* pixels;
  const int64_t* samples;  // all 0 unless an encoding varies by sample
  int count;
};

// Up to one vector of output channels.
struct Column {
  int channel, lanes;
  int x_channel;      // whose encoding applies
  bool is_depthwise;  // each lane then has the encoding of its own input channel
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

// Whether the problem allows `Finisher::requantize`, which has all scales folded into one.
inline bool may_fold(const Problem& p) {
  const Epilogue& e = p.epilogue;
  return is_code(p.x_type) && is_code(e.out_type) && (!e.residual || is_code(e.residual_type)) &&
         e.activation.kind == ActivationKind::kClamp && p.scale_groups == 1 && !p.w_offset &&
         !varies_by_sample(p);
}

class Finisher {
 public:
  void prepare(const Problem& p, const Column& column, bool wants_folding) {
    problem_ = &p;
    column_ = column;
    const Epilogue& e = p.epilogue;
    bias_ = F32{};
    if (e.bias) {
      with_type(e.bias_type, [&](auto tag) {
        bias_ = load_values<tag()>(e.bias, column.channel, column.lanes);
      });
    }
    is_folded_ = wants_folding && fold();
  }

  const Column& column() const { return column_; }
  bool is_folded() const { return is_folded_; }

  // If `is_folded`: from integer sums that lack only `correction` straight to codes.
  void requantize(const int32_t* sums, I32 correction, const Rows& rows) const {
    const Epilogue& e = problem_->epilogue;
    if (!e.residual) return requantize<DType::kF32>(sums, correction, rows);
    if (e.residual_type == DType::kS8) return requantize<DType::kS8>(sums, correction, rows);
    requantize<DType::kU8>(sums, correction, rows);
  }

  // From one vector for each row, in real units but for the input's scale. Overwrites them.
  void finish(F32* values, const Rows& rows) const {
    const Epilogue& e = problem_->epilogue;
    const bool by_sample = problem_->x_encoding.scales.sample_stride;
    const F32 bias = bias_, shared_scale = x_scale(0);
    for (int row = 0; row < rows.count; ++row) {
      const F32 scale = by_sample ? x_scale(rows.samples[row]) : shared_scale;
      values[row] = multiply_add(values[row], scale, bias);
    }
    if (e.residual) with_type(e.residual_type, [&](auto tag) { add_residual<tag()>(values, rows); });
    activate_all(reinterpret_cast<float*>(values), rows.count, e.activation);
    with_type(e.out_type, [&](auto tag) { store<tag()>(values, rows); });
  }

  JQ_ALWAYS_INLINE void store_sums(int64_t pixel, I32 sums) const {
    const int64_t index = pixel * problem_->out_channels + column_.channel;
    store_lanes(problem_->epilogue.out, index, column_.lanes, sums);
  }

 private:
  template <typename T>
  JQ_ALWAYS_INLINE Vector<T> parameter(const Parameter<T>& p, int64_t sample, T absent) const {
    return load_parameter(p, sample, column_.channel, column_.lanes, absent);
  }

  JQ_ALWAYS_INLINE F32 x_scale(int64_t sample) const {
    const Encoding& encoding = problem_->x_encoding;
    return column_.is_depthwise ? parameter(encoding.scales, sample, 1.f)
                                : splat(encoding.scale(sample, column_.x_channel));
  }

  JQ_ALWAYS_INLINE Quantizer quantizer(int64_t sample) const {
    const Epilogue& e = problem_->epilogue;
    return Quantizer::of(parameter(e.out_encoding.scales, sample, 1.f),
                         parameter(e.out_encoding.zeros, sample, 0), e.code_lo, e.code_hi);
  }

  // Fails for scales so extreme that their product could overflow or underflow, and for NaN.
  bool fold() {
    const Epilogue& e = problem_->epilogue;
    const F32 w_scale = load_lanes<F32>(problem_->w_scale, column_.channel, column_.lanes);
    const F32 in_scale = x_scale(0), residual_scale = parameter(e.residual_encoding.scales, 0, 1.f);
    const Quantizer out = quantizer(0);
    gain_ = w_scale * in_scale / out.scale;
    offset_ = bias_ / out.scale;
    residual_gain_ = residual_scale / out.scale;
    residual_zero_ = parameter(e.residual_encoding.zeros, 0, 0);
    // Rounding keeps order, so the activation's bounds can join those of the codes.
    folded_ = {out.scale, out.bounded(e.activation.lo / out.scale),
               out.bounded(e.activation.hi / out.scale), out.zero};

    // Positive floats order as their bits do. Underflow in `gain_` then changes no code.
    const auto above = [&](F32 v, float bound) { return I32(splat(bound)) - (I32(v) & INT32_MAX); };
    const I32 extreme = above(w_scale, 0x1p40f) | above(in_scale, 0x1p40f) | above(gain_, 0x1p60f) |
                        above(offset_, 0x1p60f) | above(residual_gain_, 0x1p60f) |
                        I32(U32(out.scale) - U32(splat(0x1p-60f)));
    int32_t any = 0;
    for (int lane = 0; lane < kWidth; ++lane) any |= lane < column_.lanes ? extreme[lane] : 0;
    return any >= 0;
  }

  // A float type stands for no residual.
  template <DType kResidual>
  void requantize(const int32_t* sums, I32 correction, const Rows rows) const {
    const F32 gain = gain_, offset = offset_, residual_gain = residual_gain_;
    const I32 residual_zero = residual_zero_;
    const Quantizer quantizer = folded_;
    const void* residual = problem_->epilogue.residual;
    void* out = problem_->epilogue.out;
    const int64_t channels = problem_->out_channels, channel = column_.channel;
    const auto all_rows = [&](int lanes) __attribute__((always_inline)) {
      JQ_PRAGMA(GCC unroll 2)
      for (int row = 0; row < rows.count; ++row) {
        const int64_t index = rows.pixels[row] * channels + channel;
        const I32 sum = I32(read<U32>(sums + row * kTileChannels) - U32(correction));
        F32 scaled = multiply_add(to_float(sum), gain, offset);
        if constexpr (is_code(kResidual)) {
          const I32 centered = load_codes<kResidual>(residual, index, lanes) - residual_zero;
          scaled = multiply_add(to_float(centered), residual_gain, scaled);
        }
        store_lanes(out, index, lanes, quantizer.round(scaled));
      }
    };
    column_.lanes == kWidth ? all_rows(kWidth) : all_rows(column_.lanes);
  }

  template <DType kType>
  void add_residual(F32* values, const Rows rows) const {
    const Encoding encoding = problem_->epilogue.residual_encoding;
    const void* residual = problem_->epilogue.residual;
    const int64_t channels = problem_->out_channels;
    const Column column = column_;
    F32 scale{}, zero{};
    for (int row = 0; row < rows.count; ++row) {
      const int64_t index = rows.pixels[row] * channels + column.channel;
      F32 value = load_values<kType>(residual, index, column.lanes);
      if constexpr (is_code(kType)) {
        if (row == 0 || rows.samples[row] != rows.samples[row - 1]) {
          scale = parameter(encoding.scales, rows.samples[row], 1.f);
          zero = to_float(parameter(encoding.zeros, rows.samples[row], 0));
        }
        value = (value - zero) * scale;
      }
      values[row] += value;
    }
  }

  template <DType kType>
  void store(const F32* values, const Rows rows) const {
    void* out = problem_->epilogue.out;
    const int64_t channels = problem_->out_channels;
    const Column column = column_;
    Quantizer encoding{};
    for (int row = 0; row < rows.count; ++row) {
      const int64_t index = rows.pixels[row] * channels + column.channel;
      if constexpr (is_float(kType)) {
        store_floats<kType>(out, index, column.lanes, values[row]);
      } else {
        if (row == 0 || rows.samples[row] != rows.samples[row - 1]) {
          encoding = quantizer(rows.samples[row]);
        }
        store_lanes(out, index, column.lanes, encoding.codes(values[row]));
      }
    }
  }

  F32 bias_, gain_, offset_, residual_gain_;
  I32 residual_zero_;
  Quantizer folded_;
  const Problem* problem_;
  Column column_;
  bool is_folded_;
};

}  // namespace
}  // namespace jq::cpu
