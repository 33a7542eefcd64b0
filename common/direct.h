// One output element straight from the definition. It takes every valid problem.
#pragma once

#include "common/problem.h"

namespace jq {

struct OutputElement {
  int64_t sample;
  int32_t position[kAxes];
  int32_t channel;
};

template <typename Index>
JQ_INLINE OutputElement locate(const Problem& p, Index pixel, int channel) {
  OutputElement at;
  for (int axis = kAxes - 1; axis >= 0; --axis) {
    at.position[axis] = static_cast<int>(pixel % p.axes[axis].out);
    pixel /= p.axes[axis].out;
  }
  at.sample = pixel;
  at.channel = channel;
  return at;
}

// Calls `term(index into x, weight code)` for the terms under one scale that are not padding.
template <typename Term>
JQ_INLINE void for_each_term(const Problem& p, const OutputElement& at, int scale_group,
                             Term term) {
  const Axis &d = p.axes[0], &h = p.axes[1], &w = p.axes[2];
  const int begin = scale_group * p.group_size;
  const int end = p.group_in - begin < p.group_size ? p.group_in : begin + p.group_size;
  const int first_channel = at.channel / p.group_out * p.group_in;
  JQ_ROLLED
  for (int i = 0; i < d.taps; ++i) {
    const int z = d.source(at.position[0], i);
    JQ_ROLLED
    for (int j = 0; z >= 0 && j < h.taps; ++j) {
      const int y = h.source(at.position[1], j);
      JQ_ROLLED
      for (int k = 0; y >= 0 && k < w.taps; ++k) {
        const int x = w.source(at.position[2], k);
        if (x < 0) continue;
        const int64_t pixel = ((at.sample * d.in + z) * h.in + y) * w.in + x;
        const int64_t tap = (d.weight_tap(i) * h.taps + h.weight_tap(j)) * w.taps + w.weight_tap(k);
        JQ_ROLLED
        for (int c = begin; c < end; ++c) {
          term(pixel * p.in_channels + first_channel + c,
               p.weights.code(at.channel, tap * p.weights.tap_pitch + c));
        }
      }
    }
  }
}

JQ_INLINE void contract_element(const Problem& p, int64_t index) {
  const OutputElement at = locate(p, index / p.out_channels, index % p.out_channels);
  // x's encoding varies by channel only where a group has one channel.
  const int x_channel = at.channel / p.group_out * p.group_in;
  const int x_zero = p.x_encoding.zero(at.sample, x_channel);
  int64_t exact = 0;
  double total = 0;
  for (int group = 0; group < p.scale_groups; ++group) {
    const int64_t entry = int64_t{group} * p.out_channels + at.channel;
    const float scale = p.w_scale[entry], offset = p.w_offset ? p.w_offset[entry] : 0;
    const int w_zero = p.w_zero ? p.w_zero[entry] : 0;
    if (is_code(p.x_type)) {
      int64_t sum = 0, x_sum = 0;
      for_each_term(p, at, group, [&](int64_t i, int code) {
        const int x = load_code(p.x, p.x_type, i) - x_zero;
        sum += x * (code - w_zero);
        x_sum += x;
      });
      exact += sum;
      total += static_cast<double>(sum) * scale + static_cast<double>(x_sum) * offset;
    } else {
      float sum = 0;
      for_each_term(p, at, group, [&](int64_t i, int code) {
        sum += load(p.x, p.x_type, i) * (static_cast<float>(code - w_zero) * scale + offset);
      });
      total += sum;
    }
  }
  const Epilogue& e = p.epilogue;
  const double value = total * p.x_encoding.scale(at.sample, x_channel) + e.bias_at(at.channel);
  store_bits(e.out, e.out_type, index,
             e.out_type == DType::kS32
                 ? static_cast<uint32_t>(exact)
                 : e.finish(static_cast<float>(value), at.sample, at.channel, index));
}

}  // namespace jq
