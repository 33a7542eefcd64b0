// What the tensor-core kernels are compiled for, and where they find the weights' scales.
#pragma once

#include <numeric>
#include <utility>

#include "common/problem.h"
#include "common/require.h"

namespace jq {

// How sums of codes are kept: as they are, scaled group by group, or with the sums of x beside
// them, which weight zero points and offsets need.
enum class Sum : int32_t { kPlain, kGrouped, kAffine };

// A row of `jaxquant/kernels/table.py`.
struct KernelShape {
  int32_t arch;
  DType x_type;
  int32_t bits;
  Sum sum;
  int32_t pixels, consumers, max_steps;
  int32_t slabs;  // of each warp of a skinny kernel; 0 for the core
};

// In a stage, the weights' rows of scales are followed by those of zero points and of offsets.
struct ScaleLayout {
  int32_t rows, row_bytes;
  int32_t step_shift;      // a row serves 2^this steps
  int32_t zeros, offsets;  // bytes from the scales, or 0 where the weights have none
  int32_t bytes;

  ScaleLayout() = default;

  // For stages of `depth` elements and `width` channels.
  ScaleLayout(const Problem& p, int depth, int width) {
    const int row_depth = p.scale_groups > 1 ? std::gcd(p.group_size, depth) : depth;
    require(row_depth >= (is_code(p.x_type) ? depth : kStep), "scale groups of ", p.group_size,
            " do not suit stages of ", depth);
    rows = p.w_unit ? depth / row_depth : 0;
    row_bytes = width * 4;
    step_shift = __builtin_ctz(row_depth / kStep);
    bytes = rows * row_bytes;
    const auto append = [&](const void* array) {
      return array ? std::exchange(bytes, bytes + rows * row_bytes) : 0;
    };
    zeros = append(p.w_zero);
    offsets = append(p.w_offset);
  }

  JQ_INLINE bool is_one_row() const { return bytes == row_bytes; }
};

}  // namespace jq
