// Reads `jaxquant.kernels.grid.Grid.words`, checking all that keeps a kernel in bounds.
#pragma once

#include "common/grid.h"
#include "common/require.h"

namespace jq {

// The settings of a schedule that the grid's tables depend on.
struct GridSettings {
  int rows, halo;  // of a stage of x, and those of them beyond its tile
  int fold = 1, interleave = 1, stack = 1;
};

inline void read_pitch(Grid& grid, const int32_t* pitch, const GridSettings& s) {
  const Problem& p = grid.problem;
  require(p.in_pixels() <= INT32_MAX && p.out_pixels() <= INT32_MAX, "too many pixels");
  grid.in_order = true;
  int64_t positions = p.batch;
  for (int axis = 0; axis < kAxes; ++axis) {
    const int interleave = axis == kAxes - 1 ? s.interleave : 1;
    grid.in_step[axis] = p.axes[axis].stride * interleave;
    grid.out_step[axis] = p.axes[axis].input_dilation * interleave;
    require(pitch[axis] >= ceil_div(p.axes[axis].out, grid.out_step[axis]),
            "the grid does not cover the output");
    grid.pitch[axis] = Divisor(pitch[axis]);
    grid.in_order &= pitch[axis] == p.axes[axis].out && grid.out_step[axis] == 1;
    positions *= pitch[axis];
    require(positions <= INT32_MAX - 2 * s.rows, "too many positions");
  }
  grid.positions = positions;
}

inline void read_entries(Grid& grid, const int32_t* words, int count) {
  for (int i = 0; i < count; ++i, words += 4) {
    Entry& entry = grid.entries[i];
    const bool is_phase = i <= grid.phase_count, starts_list = i == 0 || i == grid.phase_count + 1;
    for (int axis = 0; axis < kAxes; ++axis) {
      entry.origin[axis] = static_cast<int16_t>(words[axis]);
      require(entry.origin[axis] == words[axis] && (!is_phase || words[axis] >= 0), "an origin of ",
              words[axis], " is out of range");
    }
    // A phase may have no passes, but a pass has a tap.
    const int lowest = starts_list ? 0 : grid.entries[i - 1].first + !is_phase;
    require(words[3] >= lowest && words[3] <= (is_phase ? grid.pass_count : grid.tap_count),
            "the schedule's tables are out of order");
    entry.first = words[3];
  }
}

inline void read_taps(Grid& grid, const int32_t* words, int stacked_taps, const GridSettings& s) {
  const int weight_taps = least(grid.problem.taps() / s.fold, Grid::kNoWeight);
  for (int i = 0, pass = 0; i < grid.tap_count; ++i, words += 2) {
    require(words[0] >= 0 && (words[0] < weight_taps || s.stack > 1) && words[1] >= 0 &&
                words[1] <= s.halo,
            "tap ", i, " is out of range");
    pass += i == grid.pass(pass + 1).first;
    grid.taps[i] = Tap(words[0], words[1], i + 1 == grid.pass(pass + 1).first);
  }
  for (int i = 0; i < stacked_taps; ++i) {
    require(words[i] >= -1 && words[i] < weight_taps, "stacked tap ", i, " is out of range");
    grid.taps[grid.tap_count + i] = Tap(words[i] < 0 ? Grid::kNoWeight : words[i], 0, false);
  }
}

inline void read_grid(Grid& grid, const int32_t* words, size_t count, const GridSettings& s) {
  constexpr int kHeader = kAxes + 3;
  require(count >= kHeader, "the schedule is too short");
  read_pitch(grid, words, s);
  const int64_t phases = grid.phase_count = words[kAxes];
  const int64_t passes = grid.pass_count = words[kAxes + 1];
  const int64_t taps = grid.tap_count = words[kAxes + 2];
  const int64_t entries = phases + passes + 2, stacked_taps = s.stack > 1 ? s.stack * taps : 0;
  require(phases >= 1 && passes >= 0 && taps >= 0 && entries <= Grid::kMaxEntries &&
              taps + stacked_taps <= Grid::kMaxTaps &&
              static_cast<int64_t>(count) == kHeader + 4 * entries + 2 * taps + stacked_taps,
          "the schedule's tables have the wrong size");
  read_entries(grid, words + kHeader, entries);
  read_taps(grid, words + kHeader + 4 * entries, stacked_taps, s);
}

}  // namespace jq
