// Fills the panel: for each of a block of output pixels, a row of the input under its window.
#pragma once

#include "cpu/kernels/values.h"

namespace jq::cpu {
namespace {

// `rows` runs of `count` elements.
template <typename Term>
struct Copy {
  Term* to;
  const char* from;
  int64_t to_pitch, from_bytes;
  int64_t count;
  int rows;
};

// What the panel adds to the input's codes.
constexpr int code_shift(DType type) { return kCodeShift - (type == DType::kU8 ? 128 : 0); }

// In steps of the largest power of two that fits, of which the last overlaps the one before.
template <int kStep = sizeof(I32) / sizeof(Code)>
void copy_rows(const Copy<Code> c, DType type) {
  if constexpr (kStep > 1) {
    if (c.count < kStep) return copy_rows<kStep / 2>(c, type);
  }
  using Chunk = Vector<int8_t, kStep>;
  const Chunk flip = Chunk{} + static_cast<int8_t>(code_shift(type));
  const int64_t last = c.count - kStep;
  for (int row = 0; row < c.rows; ++row) {
    Code* to = c.to + row * c.to_pitch;
    const char* from = c.from + row * c.from_bytes;
    const auto copy = [&](int64_t i) {
      write(to + i, __builtin_convertvector(read<Chunk>(from + i) ^ flip, Vector<Code, kStep>));
    };
    for (int64_t i = 0; i < last; i += kStep) copy(i);
    copy(last);
  }
}

inline void copy_rows(const Copy<float> c, DType type) {
  with_type(type, [c](auto tag) {
    for (int row = 0; is_float(tag()) && row < c.rows; ++row) {
      float* to = c.to + row * c.to_pitch;
      const char* from = c.from + row * c.from_bytes;
      for (int64_t i = 0; i < c.count; i += kWidth) {
        const int lanes = lanes_left(c.count - i);
        store_lanes(to, i, lanes, load_values<tag()>(from, i, lanes));
      }
    }
  });
}

template <typename Term>
struct Gather {
  const Problem& problem;
  const Phases& phases;
  int channel;  // the first of the convolution's group
  Term* panel;
  int64_t pitch;

  void fill(const Line& line, const PanelLayout& layout) const {
    Term padding = 0;
    if (is_code(problem.x_type)) {
      padding = problem.x_encoding.zero(line.sample, channel) + code_shift(problem.x_type);
    }
    for (const PanelLayout::Piece& piece : layout.pieces) fill(line, piece, padding);
  }

 private:
  JQ_ALWAYS_INLINE void fill(const Line& line, const PanelLayout::Piece& piece, Term padding) const {
    const int64_t source = phases.input_line(line, piece.tap);
    const int64_t pixel_bytes = int64_t{problem.in_channels} * size_of(problem.x_type);
    const auto target = [&](int row) { return panel + (line.row + row) * pitch + piece.position; };
    const auto copy = [&](int row, int rows, int64_t first_tap, int64_t taps) {
      const int64_t pixel = source + phases.input_position(line, piece.tap, row) + first_tap;
      const int64_t index = pixel * problem.in_channels + channel + piece.channel;
      copy_rows(Copy<Term>{target(row) + first_tap * piece.channels,
                           static_cast<const char*>(problem.x) + index * size_of(problem.x_type),
                           pitch, phases.line_stride() * pixel_bytes, taps * piece.channels, rows},
                problem.x_type);
    };
    const auto fill_border = [&](int row) {
      std::fill_n(target(row), int64_t{piece.taps} * piece.channels, padding);
      const int64_t position = phases.input_position(line, piece.tap, row);
      const int64_t first = std::max<int64_t>(-position, 0);
      const int64_t end = std::min<int64_t>(phases.line_length() - position, piece.taps);
      if (source >= 0 && first < end) copy(row, 1, first, end - first);
    };
    const int begin = line.row_at(piece.tap.begin);
    const int end = source < 0 ? begin : std::max(begin, line.row_at(piece.tap.end));
    for (int row = 0; row < begin; ++row) fill_border(row);
    if (begin < end) copy(begin, end - begin, 0, piece.taps);
    for (int row = end; row < line.count; ++row) fill_border(row);
  }
};

}  // namespace
}  // namespace jq::cpu
