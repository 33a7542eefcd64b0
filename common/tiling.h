// The index maps of the tensor-core kernels; docs/kernels.md explains the scheme.
//
// Output pixels of one phase are numbered along a virtual grid whose rows are `pitch` long. A tile
// is a range of those positions times a block of output channels. A pass brings one row of input
// for each position into shared memory, and each of its taps reads these rows from its own offset.
#pragma once

#include "common/problem.h"

namespace jq {

constexpr int kConsumerChannels = 64;  // output channels of one warpgroup

// Division of numbers below 2^31 by a constant.
class Divisor {
 public:
  Divisor() = default;
  explicit Divisor(int32_t value) : value_(value), shift_(0) {
    while ((int64_t{1} << shift_) < value) ++shift_;
    multiplier_ = (((uint64_t{1} << shift_) - value) << 32) / value + 1;
  }

  JQ_INLINE int value() const { return value_; }

  JQ_INLINE int divide(uint32_t n) const {
    return (static_cast<uint32_t>(uint64_t{n} * multiplier_ >> 32) + n) >> shift_;
  }

  // Returns the remainder and leaves the quotient in `n`.
  JQ_INLINE int take(int& n) const {
    const int whole = n;
    n = divide(whole);
    return whole - n * value_;
  }

 private:
  int32_t value_;
  uint32_t multiplier_, shift_;
};

// How sums of codes are kept: as they are, scaled group by group, or with the sums of x beside
// them, which weight zero points and offsets need.
enum class Sum : int32_t { kPlain, kGrouped, kAffine };

// What a kernel is compiled for: a row of `jaxquant/kernels/table.py`.
struct KernelShape {
  int32_t arch;
  DType x_type;
  int32_t bits;
  Sum sum;
  int32_t pixels, consumers, max_steps;
};

enum class Loader : int32_t { kGather, kTma, kUnaligned };

// Resident weights are loaded once for all of a block's tiles. Rebuilt ones are resident too, and
// are spread out element by element from the compact packed form.
enum class WeightMode : int32_t { kStreamed, kResident, kRebuilt };

// Mirrors `jaxquant.kernels.schedule.Schedule`, which documents the fields.
struct Schedule {
  Loader loader;
  WeightMode weight_mode;
  int32_t cooperative, split, band, max_blocks;
  int32_t steps, rows, x_stages, w_stages, shared_bytes;
  int32_t span_in, span_out, fold;
  int32_t pitch[kAxes];
  int32_t phases, passes, taps;
};

// A phase with its first output position and pass, or a pass with its first input position and tap.
// Each list ends with one more entry, for its `first`.
struct alignas(8) Entry {
  int16_t origin[kAxes];
  uint16_t first;
};

struct alignas(4) Tap {
  uint16_t row, weight;
};

// Byte offsets and sizes in shared memory. The weights' ring starts at 0.
struct SharedLayout {
  int32_t slab_bytes, scale_rows, scale_array_bytes, w_stage_bytes;
  int32_t x_ring, row_bytes, plane_bytes, x_stage_bytes;
  uint32_t descriptor_high;  // wgmma's swizzle mode and distance between groups of eight rows
  int32_t staging, staging_bytes, tables, tables_bytes, barriers, total;
};

struct Tile {
  int32_t position;  // on the virtual grid
  int32_t phase;
  int32_t channel;                     // of the tile's first row of weights
  int32_t channel_begin, channel_end;  // the span's output channels; all others are dropped
  int32_t x_channel;
};

struct GridPoint {
  int32_t sample;
  int32_t at[kAxes];
};

// A stage's row holds x's elements `first + [0, run)`. Those outside [lo, hi) are padding.
struct RowSource {
  int64_t first;
  int32_t sample, lo, hi;
};

struct Plan {
  static constexpr int kMaxEntries = 272, kMaxTaps = 256;

  Problem problem;
  Schedule schedule;
  SharedLayout shared;
  Divisor pitch[kAxes];
  Divisor band_tiles, band, last_band, phases, span_blocks, group_size, group_out, rebuilt_length;
  Divisor x_stages, w_stages;
  int32_t tiles, blocks, full_bands;
  int32_t pixels, width;     // of a tile
  int32_t run, run_blocks;   // elements that one tap sums over, and the stages that they take
  int32_t scale_step_shift;  // a row of weight scales serves 2^this steps
  int32_t store_unit;        // bytes of output that can be moved at once, or 0 for no staging
  Entry entries[kMaxEntries];
  Tap taps[kMaxTaps];

  JQ_INLINE const Entry& phase(int index) const { return entries[index]; }
  JQ_INLINE const Entry& pass(int index) const { return entries[schedule.phases + 1 + index]; }
  JQ_INLINE int depth() const { return schedule.steps * kStep; }
  JQ_INLINE bool rebuilt() const { return schedule.weight_mode == WeightMode::kRebuilt; }
  JQ_INLINE bool streamed() const { return schedule.weight_mode == WeightMode::kStreamed; }
  JQ_INLINE bool merges_groups() const { return schedule.span_out > problem.group_out; }

  // Tiles run down a band of positions, then across phases and channels, then to the next band.
  JQ_INLINE Tile tile(int index) const {
    int column = band_tiles.take(index);
    const int row = index < full_bands ? band.take(column) : last_band.take(column);
    Tile t;
    t.position = (index * schedule.band + row) * pixels;
    const int block = span_blocks.take(column);
    t.phase = phases.take(column);
    const int span = column;
    t.channel_begin = span * schedule.span_out;
    t.channel_end = least(t.channel_begin + schedule.span_out, problem.out_channels);
    t.channel = (rebuilt() ? t.channel_begin : t.channel_begin / kSlab * kSlab) + block * width;
    t.x_channel = span * schedule.span_in;
    return t;
  }

  JQ_INLINE GridPoint point(int position) const {
    GridPoint p;
    for (int axis = kAxes - 1; axis >= 0; --axis) p.at[axis] = pitch[axis].take(position);
    p.sample = position;
    return p;
  }

  // The output pixel of a position, or -1 where the grid is larger than the output.
  JQ_INLINE int output_pixel(const GridPoint& p, const Entry& phase) const {
    bool inside = p.sample < problem.batch;
    uint32_t pixel = p.sample;
    for (int axis = 0; axis < kAxes; ++axis) {
      const Axis& a = problem.axes[axis];
      const int at = p.at[axis] * a.input_dilation + phase.origin[axis];
      inside &= at < a.out;
      pixel = pixel * a.out + at;
    }
    return inside ? static_cast<int>(pixel) : -1;
  }

  // The input pixel of a position, or -1 for padding.
  JQ_INLINE int input_pixel(const GridPoint& p, const Entry& pass) const {
    bool inside = p.sample < problem.batch;
    uint32_t pixel = p.sample;
    for (int axis = 0; axis < kAxes; ++axis) {
      const Axis& a = problem.axes[axis];
      const uint32_t at = p.at[axis] * a.stride + pass.origin[axis];
      inside &= at < static_cast<uint32_t>(a.in);
      pixel = pixel * a.in + at;
    }
    return inside ? static_cast<int>(pixel) : -1;
  }

  // As `input_pixel`, for rows that may hold `fold` neighbouring pixels.
  JQ_INLINE RowSource row_source(GridPoint p, Entry pass, const Tile& t) const {
    const Axis& last = problem.axes[kAxes - 1];
    const int x = p.at[kAxes - 1] * last.stride + pass.origin[kAxes - 1];
    p.at[kAxes - 1] = pass.origin[kAxes - 1] = 0;
    const int line = input_pixel(p, pass);
    const int channels = least(schedule.span_in, problem.in_channels - t.x_channel);
    const int lo = least(most(-x, 0), schedule.fold);
    const int hi = line < 0 ? 0 : least(most(last.in - x, 0), schedule.fold);
    return {(int64_t{line} + x) * problem.in_channels + t.x_channel,
            least(p.sample, static_cast<int>(problem.batch) - 1), lo * channels, hi * channels};
  }

  // Where along the run a channel's rebuilt weights start; they are `fold * group_in` long.
  JQ_INLINE int rebuilt_start(const Tile& t, int channel) const {
    return group_out.divide(channel - t.channel_begin) * problem.group_in;
  }

  JQ_INLINE int rebuilt_code(int channel, int tap, int element) const {
    const int length = rebuilt_length.value();
    return problem.weights.code(channel, taps[tap].weight * length + element);
  }
};

// The stages of x that one block of a cluster sums over: all passes of each part of the run.
struct Walk {
  int32_t first_pass, end_pass;
  int32_t run_block, pass, left;

  JQ_INLINE Walk(const Plan& plan, const Tile& tile, int rank)
      : first_pass(plan.phase(tile.phase).first),
        end_pass(plan.phase(tile.phase + 1).first),
        run_block(0),
        pass(first_pass),
        left(plan.run_blocks * (end_pass - first_pass)) {
    if (plan.schedule.split == 1 || left == 0) return;
    const uint32_t split = plan.schedule.split, passes = end_pass - first_pass;
    const uint32_t begin = left * rank / split;
    left = left * (rank + 1) / split - begin;
    run_block = begin / passes;
    pass += begin % passes;
  }

  JQ_INLINE void next() {
    --left;
    if (++pass == end_pass) pass = first_pass, ++run_block;
  }

  // Elements of the run in this stage, and the steps that hold them.
  JQ_INLINE int elements(const Plan& plan) const {
    return least(plan.run - run_block * plan.depth(), plan.depth());
  }
  JQ_INLINE int steps(const Plan& plan) const { return (elements(plan) + kStep - 1) >> 5; }

  JQ_INLINE int first_tap(const Plan& plan) const { return plan.pass(first_pass).first; }
  JQ_INLINE int taps(const Plan& plan) const { return plan.pass(end_pass).first - first_tap(plan); }
};

}  // namespace jq
