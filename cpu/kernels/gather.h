// Fills the panel: for each of a block of output pixels, a row of the input under its window.
#pragma once

#include "cpu/kernels/values.h"

namespace jq::cpu {
namespace {

// `rows` runs of `count` elements.
template <typename Term>
struct Copy {
  Term* to;
  int64_t from;  // an index into x, for the first group
  int count, rows;
};

// In elements, from one run to the next.
struct Pitches {
  int64_t to, from;
};

// In steps of the largest power of two that fits, of which the last overlaps the one before.
template <int kStep = sizeof(I32) / sizeof(Code)>
JQ_ALWAYS_INLINE void copy_codes(const Copy<Code> c, const char* x, Pitches pitch, int shift) {
  if constexpr (kStep > 1) {
    if (c.count < kStep) return copy_codes<kStep / 2>(c, x, pitch, shift);
  }
  const auto copy = [&](int row, int i) __attribute__((always_inline)) {
    write(c.to + row * pitch.to + i,
          codes_as_terms<kStep>(x + c.from + row * pitch.from + i, shift));
  };
  const int last = c.count - kStep;
  if (last == 0) {
    JQ_PRAGMA(GCC unroll 4)
    for (int row = 0; row < c.rows; ++row) copy(row, 0);
    return;
  }
  for (int row = 0; row < c.rows; ++row) {
    for (int i = 0; i < last; i += kStep) copy(row, i);
    copy(row, last);
  }
}

template <DType kType>
JQ_ALWAYS_INLINE void copy_floats(const Copy<float> c, const char* x, Pitches pitch) {
  const int whole = c.count / kWidth * kWidth, rest = c.count - whole;
  for (int row = 0; row < c.rows; ++row) {
    float* to = c.to + row * pitch.to;
    const int64_t from = c.from + row * pitch.from;
    for (int i = 0; i < whole; i += kWidth) write(to + i, load_values<kType>(x, from + i, kWidth));
    if (rest) store_lanes(to, whole, rest, load_values<kType>(x, from + whole, rest));
  }
}

template <typename Term>
class Gather {
 public:
  Gather(const Problem& problem, const Phases& phases, Term* panel, int64_t pitch)
      : p_(problem), phases_(phases), panel_(panel), pitch_(pitch) {}

  // Writes the padding and lists the copies, which then serve every group of the convolution.
  void prepare(const Line* lines, int count, const PanelLayout& layout, int channel) {
    copies_.clear();
    for (const Line* line = lines; line != lines + count; ++line) {
      Term padding = 0;
      if (is_code(p_.x_type)) {
        padding = p_.x_encoding.zero(line->sample, channel) + code_shift(p_.x_type);
      }
      for (const PanelLayout::Piece& piece : layout.pieces) prepare(*line, piece, padding);
    }
  }

  // Of the group that starts at `channel`.
  void copy(int channel) const {
    if (copies_.empty()) return;
    const char* x = static_cast<const char*>(p_.x) + int64_t{channel} * size_of(p_.x_type);
    const Pitches pitch{pitch_, phases_.line_stride() * p_.in_channels};
    if constexpr (std::is_same_v<Term, float>) {
      with_type(p_.x_type, [&](auto tag) {
        if constexpr (is_float(tag())) {
          for (const Copy<float>& c : copies_) copy_floats<tag()>(c, x, pitch);
        }
      });
    } else {
      const int shift = code_shift(p_.x_type);
      for (const Copy<Code>& c : copies_) copy_codes(c, x, pitch, shift);
    }
  }

 private:
  JQ_ALWAYS_INLINE void prepare(const Line& line, const PanelLayout::Piece& piece, Term padding) {
    const int64_t source = phases_.input_line(line, piece.tap);
    const auto target = [&](int row) {
      return panel_ + (line.row + row) * pitch_ + piece.position;
    };
    const auto list = [&](int row, int rows, int first_tap, int taps) {
      const int64_t pixel = source + phases_.input_position(line, piece.tap, row) + first_tap;
      copies_.push_back({target(row) + first_tap * piece.channels,
                         pixel * p_.in_channels + piece.channel, taps * piece.channels, rows});
    };
    const auto pad = [&](int row) {
      std::fill_n(target(row), int64_t{piece.taps} * piece.channels, padding);
      const int64_t position = phases_.input_position(line, piece.tap, row);
      const int64_t first = std::max<int64_t>(-position, 0);
      const int64_t end = std::min<int64_t>(phases_.line_length() - position, piece.taps);
      if (source >= 0 && first < end) list(row, 1, first, end - first);
    };
    const int begin = line.row_at(piece.tap.begin);
    const int end = source < 0 ? begin : std::max(begin, line.row_at(piece.tap.end));
    for (int row = 0; row < begin; ++row) pad(row);
    if (begin < end) list(begin, end - begin, 0, piece.taps);
    for (int row = end; row < line.count; ++row) pad(row);
  }

  const Problem& p_;
  const Phases& phases_;
  Term* const panel_;
  const int64_t pitch_;
  std::vector<Copy<Term>> copies_;
};

}  // namespace
}  // namespace jq::cpu
