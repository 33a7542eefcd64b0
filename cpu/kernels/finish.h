// The epilogue step by step, for any output but int32.
#pragma once

#include "cpu/kernels/activations.h"
#include "cpu/kernels/strip.h"

namespace jq::cpu {
namespace {

// What a strip's sums stand for: those of raw codes, or totals with the weights' scales applied.
enum class Sums { kRaw, kScaled };

// For the channels of one tile.
class Finisher {
 public:
  void prepare(const Problem& p, const Channels& channels, Sums sums) {
    problem_ = &p;
    channels_ = channels;
    for (int i = 0; i < channels.columns(); ++i) {
      const Channels column = channels.column(i);
      Constants& c = constants_[i];
      c.w_scale = sums == Sums::kRaw ? column.load(p.w_scale) : splat(1.f);
      c.x_scale = column.x_scale(p, 0);
      c.bias = column.bias(p.epilogue);
      load_encodings(i, 0);
    }
  }

  template <typename Sum>
  void run(const Sum* sums, const I32* excess, const Rows rows) {
    int column = 0;
    for (; (column + kPacked) * kWidth <= channels_.count; column += kPacked) {
      run_columns<kPacked>(column, sums, excess, rows);
    }
    for (; column < channels_.columns(); ++column) run_columns<1>(column, sums, excess, rows);
  }

 private:
  struct Constants {
    F32 w_scale, x_scale, bias, residual_scale, residual_zero;
    Quantizer out;
  };

  void load_encodings(int index, int64_t sample) {
    const Epilogue& e = problem_->epilogue;
    const Channels column = channels_.column(index);
    Constants& c = constants_[index];
    if (e.residual) {
      c.residual_scale = column.parameter(e.residual_encoding.scales, sample, 1.f);
      c.residual_zero = to_float(column.parameter(e.residual_encoding.zeros, sample, 0));
    }
    if (is_code(e.out_type)) {
      c.out =
          Quantizer::of(column.parameter(e.out_encoding.scales, sample, 1.f),
                        column.parameter(e.out_encoding.zeros, sample, 0), e.code_lo, e.code_hi);
    }
  }

  // Several columns at a time must all be full.
  template <int kCount, typename Sum>
  void run_columns(int first, const Sum* sums, const I32* excess, const Rows rows) {
    const Problem& p = *problem_;
    const Epilogue e = p.epilogue;  // which no store can alias
    const Channels column = channels_.column(first);
    const int lanes = kCount > 1 ? kWidth : column.count;
    const int64_t pitch = p.out_channels;
    const bool x_varies = p.x_encoding.scales.sample_stride;
    const bool others_vary =
        varies_by_sample(e.residual_encoding) || varies_by_sample(e.out_encoding);
    const Constants* c = constants_ + first;
    sums += first * kWidth;
    for (int row = 0; row < rows.count; ++row, sums += kTileChannels) {
      const int64_t index = rows.pixels[row] * pitch + column.first, sample = rows.samples[row];
      if (others_vary && (row == 0 || sample != rows.samples[row - 1])) {
        for (int v = 0; v < kCount; ++v) load_encodings(first + v, sample);
      }
      F32 values[kCount];
      JQ_UNROLL_ALL
      for (int v = 0; v < kCount; ++v) {
        const Channels own{column.first + v * kWidth, lanes, column.x_channel};
        const F32 total = corrected(sums + v * kWidth, excess[first + v]) * c[v].w_scale;
        values[v] =
            multiply_add(total, x_varies ? own.x_scale(p, sample) : c[v].x_scale, c[v].bias);
      }
      if (e.residual) {
        with_type(e.residual_type, [&](auto tag) __attribute__((always_inline)) {
          JQ_UNROLL_ALL
          for (int v = 0; v < kCount; ++v) {
            const F32 value = load_values<tag()>(e.residual, index + v * kWidth, lanes);
            values[v] +=
                is_code(tag()) ? (value - c[v].residual_zero) * c[v].residual_scale : value;
          }
        });
      }
      activate<kCount>(values, e.activation);
      with_type(e.out_type, [&](auto tag) __attribute__((always_inline)) {
        JQ_UNROLL_ALL
        for (int v = 0; v < kCount; ++v) {
          store_values<tag()>(e.out, index + v * kWidth, lanes, values[v], c[v].out);
        }
      });
    }
  }

  Constants constants_[kColumns];
  const Problem* problem_;
  Channels channels_;
};

}  // namespace
}  // namespace jq::cpu
