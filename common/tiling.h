// The index maps of the tensor-core kernels; docs/kernels.md explains the scheme.
//
// Output pixels of one phase are numbered along a virtual grid whose rows are `pitch` long. A tile
// is a range of those positions times a block of output channels. A pass brings one row of input
// for each position into shared memory, and each of its taps reads these rows from its own offset.
#pragma once

#include "common/problem.h"

namespace jq {

constexpr int kConsumerChannels = 64;  // output channels of one warpgroup

constexpr int kLoaderWarps = 3;  // for x; the producer warpgroup's other warp loads the weights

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

enum class Loader : int32_t { kTma, kIm2col, kGather, kUnaligned, kWindow };

// Resident weights are loaded once for all of a block's tiles. Rebuilt ones are resident too, and
// are spread out element by element from the compact packed form.
enum class WeightMode : int32_t { kStreamed, kResident, kRebuilt };

// Two consumers share each tile, or take alternate tiles: in turn, or each at its own pace.
enum class Sharing : int32_t { kCooperative, kInTurn, kIndependent };

// Which of the epilogue's routines serves the output; see cuda/core/convert.cuh.
enum class Route : int32_t { kClampedCodes, kClampedHalves, kPasses };

// Mirrors `jaxquant.kernels.schedule.Schedule`, which documents the fields.
struct Schedule {
  Loader loader;
  WeightMode weight_mode;
  Sharing sharing;
  int32_t split, band, max_blocks;
  int32_t steps, rows, x_stages, w_stages, shared_bytes;
  int32_t span_in, span_out, fold, interleave, run, patches_padding, stack;
  int32_t pitch[kAxes];
  int32_t phases, passes, taps;
};

// A phase with its first output position and pass, or a pass with its first input position and tap.
// Each list ends with one more entry, for its `first`.
struct alignas(8) Entry {
  int16_t origin[kAxes];
  uint16_t first;
};

// One word, so that it takes one load.
class Tap {
 public:
  Tap() = default;
  Tap(uint32_t weight, uint32_t row, bool ends_pass) : bits_(row << 16 | weight << 1 | ends_pass) {}

  JQ_INLINE int row() const { return bits_ >> 16; }
  JQ_INLINE int weight() const { return bits_ >> 1 & 0x7fff; }
  JQ_INLINE bool ends_pass() const { return bits_ & 1; }

 private:
  uint32_t bits_;
};

// Byte offsets and sizes in shared memory. The weights' ring starts at 0.
struct SharedLayout {
  int32_t slab_bytes, scale_rows, scale_array_bytes, w_stage_bytes;
  int32_t x_ring, row_bytes, planes, plane_bytes, x_stage_bytes;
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
  static constexpr int kMaxEntries = 184, kMaxTaps = 256, kMaxStack = 16;
  static constexpr int kNoWeight = 0x7fff;

  Problem problem;
  Schedule schedule;
  SharedLayout shared;
  Divisor pitch[kAxes];
  int32_t in_step[kAxes], out_step[kAxes];  // pixels from one position to the next
  Divisor band_tiles, band, last_band, phases, span_blocks, group_size, group_out, rebuilt_length;
  Divisor x_stages, w_stages;
  int32_t positions, tiles, blocks, full_bands, split_shift;
  int32_t in_order;         // positions are output pixels
  int32_t x_writers;        // arrivals that fill a stage of x
  int32_t resident_stride;  // positions from one tile of a block to its next, in the same column
  int32_t spatial_rank,
      corner[kAxes];  // of the im2col loader: its axes, and the least origin of a pass
  int32_t scales_by_tma;
  int32_t resident_codes;    // the weights stay in shared memory and have no scales there
  int32_t window_mask;       // elements in 16 bytes less one for the window loader, and otherwise 0
  int32_t pixels, width;     // of a tile
  int32_t run_blocks;        // stages that the run takes
  int32_t scale_step_shift;  // a row of weight scales serves 2^this steps
  int32_t store_unit;        // bytes of output that can be moved at once, or 0 for no staging
  int32_t staged_size;       // of an output element if that unit is 16 bytes, or else 0
  int32_t watches_nan;
  Route route;
  int32_t box_rows;                 // that TMA writes in a stage
  int32_t stack_pixels[kMaxStack];  // from a position's output pixel to that of each stacked phase
  Entry entries[kMaxEntries];
  Tap taps[kMaxTaps + 1];  // then the weights of stacked phases; the mainloop looks one ahead

  JQ_INLINE const Entry& phase(int index) const { return entries[index]; }
  JQ_INLINE const Entry& pass(int index) const { return entries[schedule.phases + 1 + index]; }
  JQ_INLINE int depth() const { return schedule.steps * kStep; }
  JQ_INLINE bool cooperative() const { return schedule.sharing == Sharing::kCooperative; }
  JQ_INLINE bool uses_tma() const { return schedule.loader <= Loader::kIm2col; }
  JQ_INLINE bool stacked() const { return schedule.stack > 1; }
  JQ_INLINE bool rebuilt() const { return schedule.weight_mode == WeightMode::kRebuilt; }
  JQ_INLINE bool streamed() const { return schedule.weight_mode == WeightMode::kStreamed; }
  // Whether zero weights meet real values that are not the output's own.
  JQ_INLINE bool has_strangers() const {
    return schedule.span_out > problem.group_out || window_mask || stacked();
  }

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
    t.channel_end =
        least(t.channel_begin + schedule.span_out, problem.out_channels) * schedule.stack;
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
    bool inside = p.sample < static_cast<int>(problem.batch);
    uint32_t pixel = p.sample;
    for (int axis = 0; axis < kAxes; ++axis) {
      const Axis& a = problem.axes[axis];
      const int at = p.at[axis] * out_step[axis] + phase.origin[axis];
      inside &= at < a.out;
      pixel = pixel * a.out + at;
    }
    return inside ? static_cast<int>(pixel) : -1;
  }

  JQ_INLINE uint32_t input_at(const GridPoint& p, const Entry& pass, int axis) const {
    return p.at[axis] * in_step[axis] + pass.origin[axis];
  }

  JQ_INLINE bool is_padding(const GridPoint& p, const Entry& pass) const {
    bool outside = p.sample >= static_cast<int>(problem.batch);
    for (int axis = 0; axis < kAxes; ++axis) {
      outside |= input_at(p, pass, axis) >= static_cast<uint32_t>(problem.axes[axis].in);
    }
    return outside;
  }

  // The input pixel of a position, or -1 for padding.
  JQ_INLINE int input_pixel(const GridPoint& p, const Entry& pass) const {
    uint32_t pixel = p.sample;
    for (int axis = 0; axis < kAxes; ++axis)
      pixel = pixel * problem.axes[axis].in + input_at(p, pass, axis);
    return is_padding(p, pass) ? -1 : static_cast<int>(pixel);
  }

  // Moves a point to the start of its line, and returns where along the line it was.
  JQ_INLINE int leave_last_axis(GridPoint& p, Entry& pass) const {
    const int x = input_at(p, pass, kAxes - 1);
    p.at[kAxes - 1] = pass.origin[kAxes - 1] = 0;
    return x;
  }

  JQ_INLINE int real_sample(const GridPoint& p) const {
    return least(p.sample, static_cast<int>(problem.batch) - 1);
  }

  // As `input_pixel`, for rows that may hold `fold` neighbouring pixels.
  JQ_INLINE RowSource row_source(GridPoint p, Entry pass, const Tile& t) const {
    const int x = leave_last_axis(p, pass), line = input_pixel(p, pass);
    const int channels = least(schedule.span_in, problem.in_channels - t.x_channel);
    const int lo = least(most(-x, 0), schedule.fold);
    const int hi = line < 0 ? 0 : least(most(problem.axes[kAxes - 1].in - x, 0), schedule.fold);
    return {(int64_t{line} + x) * problem.in_channels + t.x_channel, real_sample(p), lo * channels,
            hi * channels};
  }

  // As `row_source`, but from the 16-byte boundary before the first pixel, `window_lead` earlier.
  JQ_INLINE RowSource window_source(GridPoint p, Entry pass) const {
    const int start = leave_last_axis(p, pass) * problem.in_channels & ~window_mask;
    const int line = input_pixel(p, pass);
    const int hi = line < 0 ? -start : problem.axes[kAxes - 1].in * problem.in_channels - start;
    return {int64_t{line} * problem.in_channels + start, real_sample(p), -start, hi};
  }

  JQ_INLINE int window_lead(int phase_index) const {
    return pass(phase(phase_index).first).origin[kAxes - 1] * problem.in_channels & window_mask;
  }

  // Where phases are stacked, a tile's rows are the output channels once for each phase. Returns
  // the phase of such a row and leaves its channel.
  JQ_INLINE int unstack(int& row) const {
    int phase = row;
    if (!stacked()) return 0;
    row = group_out.take(phase);
    return phase;
  }

  // Where along the run a channel's rebuilt weights start; they are `fold * group_in` long.
  JQ_INLINE int rebuilt_start(const Tile& t, int channel) const {
    return group_out.divide(channel - t.channel_begin) * problem.group_in + window_lead(t.phase);
  }

  // The tap of the packed weights, or `kNoWeight` where a stacked phase does not use this one.
  JQ_INLINE int weight_tap(int tap, int stacked_phase) const {
    return taps[stacked() ? (1 + stacked_phase) * schedule.taps + tap : tap].weight();
  }

  JQ_INLINE int rebuilt_element(int weight_tap, int element) const {
    return weight_tap * schedule.fold * problem.weights.tap_pitch + element;
  }
};

// One block's share of a tile's sum, which runs over all passes of each part of the run. It can be
// followed by stages of x, with `next_stage`, or by chunks, which are single taps of those stages.
struct Walk {
  int32_t first_pass, end_pass, first_tap, end_tap;
  int32_t run_block = 0, pass, tap, stages, chunks;

  JQ_INLINE Walk(const Plan& plan, const Tile& tile)
      : first_pass(plan.phase(tile.phase).first),
        end_pass(plan.phase(tile.phase + 1).first),
        first_tap(plan.pass(first_pass).first),
        end_tap(plan.pass(end_pass).first),
        pass(first_pass),
        tap(first_tap),
        stages(plan.run_blocks * (end_pass - first_pass)),
        chunks(plan.run_blocks * taps()) {}

  JQ_INLINE Walk(const Plan& plan, const Tile& tile, int rank) : Walk(plan, tile) {
    if (plan.split_shift == 0) return;
    const uint32_t passes = end_pass - first_pass;
    const uint32_t begin = stages * rank >> plan.split_shift;
    const uint32_t end = stages * (rank + 1) >> plan.split_shift;
    stages = end - begin;
    run_block = begin;
    chunks = stages * taps();
    if (passes <= 1) return;
    run_block = begin / passes;
    pass += begin % passes;
    tap = plan.pass(pass).first;
    chunks = (end / passes - run_block) * taps() + plan.pass(first_pass + end % passes).first - tap;
  }

  JQ_INLINE int taps() const { return end_tap - first_tap; }

  JQ_INLINE void next_stage() {
    --stages;
    if (++pass == end_pass) pass = first_pass, ++run_block;
  }

  JQ_INLINE void next_chunk() {
    --chunks;
    const bool wraps = ++tap == end_tap;
    tap = wraps ? first_tap : tap;
    run_block += wraps;
  }

  // Elements of the run in this stage; zeros follow them.
  JQ_INLINE int elements(const Plan& plan) const {
    return least(plan.schedule.run - run_block * plan.depth(), plan.depth());
  }
};

}  // namespace jq
