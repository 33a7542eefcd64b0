// A contraction with its buffers: what every kernel is given.
#pragma once

#include "common/epilogue.h"
#include "common/packing.h"

namespace jq {

constexpr int kAxes = 3;  // fewer spatial axes are padded at the front with ones of size 1

struct Axis {
  int32_t in = 1, out = 1, taps = 1;
  int32_t stride = 1, dilation = 1, input_dilation = 1, pad_lo = 0, flip = 0;

  // The input position under a tap, or -1 for padding and the gaps of a dilated input.
  JQ_INLINE int source(int position, int tap) const {
    const int64_t at = int64_t{position} * stride + int64_t{tap} * dilation - pad_lo;
    if (at < 0 || at > int64_t{in - 1} * input_dilation) return -1;
    if (input_dilation == 1) return static_cast<int>(at);
    const auto dilated = static_cast<uint32_t>(at);
    return dilated % input_dilation ? -1 : static_cast<int>(dilated / input_dilation);
  }

  JQ_INLINE int weight_tap(int tap) const { return flip ? taps - 1 - tap : tap; }
};

// The blocks of the weights that are not 0; `jaxquant/blocks.py` describes the arrays.
struct Blocks {
  const int32_t* table;  // null if there is no such index
  const uint8_t* entries;
  int32_t height, capacity;
};

// The tables of `jaxquant.winograd`. With them, the weights have a tap for each position of a tile.
struct Winograd {
  static constexpr int kPositions = 16;
  const float *x_gain, *x_zero;  // [kPositions, in_channels]
  const float* gain;             // [kPositions, out_channels], or null for ordinary weights
};

struct Problem {
  Axis axes[kAxes];
  int64_t batch;
  int32_t in_channels, out_channels;  // of all groups
  int32_t group_in, group_out;        // of one group
  int32_t group_size, scale_groups;   // input channels under one weight scale, and how many scales

  const void* x;
  DType x_type;
  Encoding x_encoding;

  PackedWeights weights;
  const float* w_scale;  // these three are [scale_groups, out_channels]
  const int32_t* w_zero;
  const float* w_offset;
  const float* w_unit;
  const uint8_t* w_two_four;  // the same codes as `jaxquant/two_four.py` packs them, or null

  Epilogue epilogue;

  // Only the CPU reads these.
  Blocks blocks;
  Winograd winograd;

  JQ_INLINE int taps() const { return axes[0].taps * axes[1].taps * axes[2].taps; }
  JQ_INLINE int64_t in_pixels() const { return batch * axes[0].in * axes[1].in * axes[2].in; }
  JQ_INLINE int64_t out_pixels() const { return batch * axes[0].out * axes[1].out * axes[2].out; }
};

}  // namespace jq
