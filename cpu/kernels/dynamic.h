// Dynamic quantization: one pass over a row for its range, and one for its codes.
#pragma once

#include "cpu/kernels/values.h"

namespace jq::cpu {
namespace {

// As signed integers, the bits of positive floats order by size; as unsigned ones, those of
// negative floats lie above them all and order by magnitude.
template <DType kType>
Reach reach_of(const void* x, int64_t first, int64_t length) {
  I32 highest{};
  U32 lowest{};
  for (int64_t i = 0; i < length; i += kWidth) {
    const I32 bits = I32(load_values<kType>(x, first + i, lanes_left(length - i)));
    highest = bits > highest ? bits : highest;
    lowest = U32(bits) > lowest ? U32(bits) : lowest;
  }
  int32_t above = 0;
  uint32_t below = 0x80000000;
  for (int lane = 0; lane < kWidth; ++lane) {
    above = highest[lane] > above ? highest[lane] : above;
    below = lowest[lane] > below ? lowest[lane] : below;
  }
  Reach reach{};
  reach.include(bit_cast<float>(above));
  reach.include(bit_cast<float>(below));
  return reach;
}

template <DType kType>
void quantize_rows(const DynamicRows p, int64_t begin, int64_t end) {
  const int lo = p.code_type == DType::kS8 ? -128 : 0;
  for (int64_t row = begin; row < end; ++row) {
    const int64_t first = row * p.length;
    RowEncoding(reach_of<kType>(p.x, first, p.length), p.symmetric, p.code_type).store(p, row);
    // As in `RowEncoding::code`, an infinity saturates even under an infinite scale.
    const auto quantizer = Quantizer::of(splat(clamp(p.scales[row], 0, FLT_MAX)),
                                         splat(p.zeros ? p.zeros[row] : 0), lo, lo + 255);
    for (int64_t i = 0; i < p.length; i += kWidth) {
      const int lanes = lanes_left(p.length - i);
      store_lanes(p.codes, first + i, lanes,
                  quantizer.codes(load_values<kType>(p.x, first + i, lanes)));
    }
  }
}

std::unique_ptr<Job> plan_dynamic(const DynamicRows& p, int threads) {
  const auto run = p.x_type == DType::kF32    ? quantize_rows<DType::kF32>
                   : p.x_type == DType::kBF16 ? quantize_rows<DType::kBF16>
                                              : quantize_rows<DType::kF16>;
  return range_job(p.rows, p.rows * (50 + 8.0 * p.length / kWidth), threads,
                   [p, run](int64_t begin, int64_t end) { run(p, begin, end); });
}

}  // namespace
}  // namespace jq::cpu
