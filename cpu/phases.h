// A contraction's output pixels as phases, each an ordinary convolution with a strided store.
#pragma once

#include <algorithm>
#include <vector>

#include "common/problem.h"

namespace jq::cpu {

struct Tap {
  int64_t offset[kAxes];  // the input position under it, for the phase's first pixel
  int64_t weight;         // its place among the weights' taps
  int64_t begin, end;     // the pixels of a line for which it is within the last axis
};

// Its pixels are numbered from 0, samples included, and called rows.
struct Phase {
  int64_t origin[kAxes], size[kAxes];
  int64_t rows;
  std::vector<Tap> taps;  // in the weights' order
};

// Rows that are neighbours along the last axis.
struct Line {
  int64_t sample, at[kAxes];
  int row, count;  // `row` counts from the start of the range that was asked for

  // Which of its rows, from 0 to `count`, is at a position along the last axis.
  int row_at(int64_t position) const {
    return static_cast<int>(std::clamp<int64_t>(position - at[kAxes - 1], 0, count));
  }
};

class Phases {
 public:
  explicit Phases(const Problem& problem);

  int64_t count() const { return phases_.size(); }
  const Phase& operator[](int64_t index) const { return phases_[index]; }
  int64_t most_rows() const { return phases_.empty() ? 0 : phases_[0].rows; }
  int64_t line_length() const { return axes_[kAxes - 1].in; }
  int64_t line_stride() const { return axes_[kAxes - 1].stride; }

  // Cuts a range of rows into lines, and returns how many there are.
  int lines(const Phase& phase, int64_t first, int count, Line* lines) const;

  // Writes the output pixel of each row of a line, at its `row`.
  void output_pixels(const Phase& phase, const Line& line, int64_t* pixels) const {
    int64_t pixel = line.sample;
    for (int i = 0; i < kAxes; ++i) {
      pixel = pixel * axes_[i].out + phase.origin[i] + line.at[i] * axes_[i].phases;
    }
    const int64_t step = axes_[kAxes - 1].phases;
    for (int i = 0, count = line.count; i < count; ++i) pixels[line.row + i] = pixel + i * step;
  }

  // The first pixel of the input line under a tap, or -1 if all of that line is padding.
  int64_t input_line(const Line& line, const Tap& tap) const {
    int64_t pixel = line.sample;
    for (int i = 0; i < kAxes - 1; ++i) {
      const int64_t at = line.at[i] * axes_[i].stride + tap.offset[i];
      if (at < 0 || at >= axes_[i].in) return -1;
      pixel = pixel * axes_[i].in + at;
    }
    return pixel * line_length();
  }

  // Where along that line the tap lies for one of the rows; it may be outside.
  int64_t input_position(const Line& line, const Tap& tap, int row) const {
    return (line.at[kAxes - 1] + row) * line_stride() + tap.offset[kAxes - 1];
  }

 private:
  struct Extent {
    int64_t in = 1, out = 1, stride = 1, phases = 1;
  };

  void add_phase(const Problem& problem, const int64_t (&origin)[kAxes]);

  Extent axes_[kAxes];
  std::vector<Phase> phases_;
};

}  // namespace jq::cpu
