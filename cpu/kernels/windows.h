// For kernels that read the input where it lies: a pointer for each tap of a block of output
// pixels.
#pragma once

#include "cpu/kernels/strip.h"

namespace jq::cpu {
namespace {

constexpr int kWindowPixels = 4;  // of a micro-kernel

// A task is a block of one phase's rows, with all their channels.
class WindowPlan : public Job {
 public:
  // `tap_cycles` is the cost of one tap of one pixel.
  WindowPlan(const Problem& p, int available, double tap_cycles) : problem(p), phases(p) {
    if (phases.count() == 0 || p.in_channels == 0) return;
    choose_threads(p.out_pixels() * tap_cycles * (4 + p.taps() / phases.count()), available);
    // Each tile of channels passes over a block's input, which should stay in the cache.
    constexpr int64_t kInputBytes = 64 << 10, kMostPointers = 8 << 10;
    const int64_t pixel_bytes = int64_t{p.in_channels} * size_of(p.x_type);
    const int64_t rows = std::min(
        {kInputBytes / pixel_bytes, kMostPointers / p.taps(), phases.most_rows() / wanted_tasks()});
    block_rows = std::clamp<int64_t>(rows / kStripRows * kStripRows, kStripRows, kMostBlockRows);
    blocks = ceil_div<int64_t>(phases.most_rows(), block_rows);
    tasks = phases.count() * blocks;
  }

  const Phase& phase(int64_t task) const { return phases[task / blocks]; }
  int64_t first_row(int64_t task) const { return task % blocks * block_rows; }
  int64_t end_row(int64_t task) const {
    return std::min(first_row(task) + block_rows, phase(task).rows);
  }

  Problem problem;
  Phases phases;
  int block_rows = 0;
  int64_t blocks = 0;
};

// Whole vectors may be read from every pointer, up to the one that holds the last channel.
class Windows {
 public:
  Windows(const WindowPlan& plan, int vector_channels)
      : phases_(plan.phases),
        p_(plan.problem),
        pixel_bytes_(int64_t{p_.in_channels} * size_of(p_.x_type)),
        sources_(int64_t{plan.block_rows} * p_.taps()),
        padding_(pixel_bytes_ + sizeof(F32)),
        last_pixels_(pixel_bytes_ + 2 * sizeof(F32)) {
    std::fill_n(padding_.data(), pixel_bytes_ + sizeof(F32), 0);
    // A pixel's last vector may reach into the next ones, so those at the end are read from a copy.
    const int64_t excess = -p_.in_channels & (vector_channels - 1);
    const int64_t copied = std::min(ceil_div<int64_t>(excess, p_.in_channels), p_.in_pixels());
    first_copied_ = p_.in_pixels() - copied;
    std::fill_n(last_pixels_.data(), pixel_bytes_ + 2 * sizeof(F32), 0);
    std::copy_n(input(first_copied_), copied * pixel_bytes_, last_pixels_.data());
  }

  // The pixel that stands for all padding. It starts as zeros.
  char* padding() const { return padding_.data(); }

  // Rows up to a multiple of kWindowPixels get pointers to the padding.
  void move_to(const Phase& phase, int64_t first, int rows) {
    taps = phase.taps.size();
    height = ceil_div(rows, kWindowPixels) * kWindowPixels;
    const int count = phases_.lines(phase, first, rows, lines_);
    for (int64_t tap = 0; tap < taps; ++tap) {
      const char** sources = &sources_[tap * height];
      for (int i = 0; i < count; ++i) point(lines_[i], phase.taps[tap], sources + lines_[i].row);
      std::fill(sources + rows, sources + height, padding());
    }
    for (int i = 0; i < count; ++i) phases_.output_pixels(phase, lines_[i], pixels_);
    find_samples(p_, pixels_, rows, samples_);
    rows_ = rows;
  }

  const char* const* sources() const { return sources_.data(); }  // [taps, height]

  Rows strip(int top) const {
    return {pixels_ + top, samples_ + top, std::min(kStripRows, rows_ - top)};
  }

  int taps = 0;
  int64_t height = 0;

 private:
  const char* input(int64_t pixel) const {
    return static_cast<const char*>(p_.x) + pixel * pixel_bytes_;
  }

  JQ_ALWAYS_INLINE void point(const Line& line, const Tap& tap, const char** sources) const {
    const int64_t start = phases_.input_line(line, tap), stride = phases_.line_stride();
    const int begin = line.row_at(tap.begin), end = start < 0 ? begin : line.row_at(tap.end);
    const int64_t origin = start + phases_.input_position(line, tap, 0);
    std::fill(sources, sources + begin, padding());
    std::fill(sources + end, sources + line.count, padding());
    if (begin == end) return;
    const char* first = input(origin + begin * stride);
    const int64_t step = stride * pixel_bytes_;
    for (int row = begin; row < end; ++row) sources[row] = first + (row - begin) * step;
    for (int row = end - 1; row >= begin && origin + row * stride >= first_copied_; --row) {
      sources[row] = &last_pixels_[(origin + row * stride - first_copied_) * pixel_bytes_];
    }
  }

  const Phases& phases_;
  const Problem& p_;
  const int64_t pixel_bytes_;
  Scratch<const char*> sources_;
  Scratch<char> padding_, last_pixels_;
  int64_t first_copied_;
  int rows_ = 0;
  Line lines_[kMostBlockRows];
  int64_t pixels_[kMostBlockRows], samples_[kMostBlockRows];
};

// Makes the worker for the input's type.
template <template <DType> typename TypedWorker>
struct WindowJob final : WindowPlan {
  using WindowPlan::WindowPlan;
  std::unique_ptr<Worker> worker() const override {
    std::unique_ptr<Worker> made;
    with_type(problem.x_type, [&](auto tag) { made.reset(new TypedWorker<tag()>(*this)); });
    return made;
  }
};

}  // namespace
}  // namespace jq::cpu
