#include "cpu/phases.h"

namespace jq::cpu {
namespace {

struct AxisTap {
  int64_t offset, weight;
};

std::vector<AxisTap> taps_of_phase(const Axis& axis, int64_t origin) {
  std::vector<AxisTap> taps;
  for (int weight = 0; weight < axis.taps; ++weight) {
    const int64_t at =
        origin * axis.stride + int64_t{axis.weight_tap(weight)} * axis.dilation - axis.pad_lo;
    if (at % axis.input_dilation == 0) taps.push_back({at / axis.input_dilation, weight});
  }
  return taps;
}

bool is_pointwise(const Axis& axis) {
  return axis.taps == 1 && axis.stride == 1 && axis.input_dilation == 1 && axis.pad_lo == 0 &&
         axis.in == axis.out;
}

}  // namespace

Phases::Phases(const Problem& p) {
  const int64_t pixels = p.out_pixels();
  if (pixels == 0) return;
  if (std::all_of(p.axes, p.axes + kAxes, is_pointwise)) {  // then all samples make one line
    axes_[kAxes - 1] = {pixels, pixels};
    phases_.push_back({{}, {1, 1, pixels}, pixels, {Tap{{}, 0, 0, pixels}}});
    return;
  }
  for (int i = 0; i < kAxes; ++i) {
    const Axis& axis = p.axes[i];
    axes_[i] = {axis.in, axis.out, axis.stride, axis.input_dilation};
  }
  const auto count = [&](int i) { return std::min(axes_[i].phases, axes_[i].out); };
  for (int64_t z = 0; z < count(0); ++z) {
    for (int64_t y = 0; y < count(1); ++y) {
      for (int64_t x = 0; x < count(2); ++x) add_phase(p, {z, y, x});
    }
  }
}

void Phases::add_phase(const Problem& p, const int64_t (&origin)[kAxes]) {
  Phase& phase = phases_.emplace_back();
  std::vector<AxisTap> along[kAxes];
  phase.rows = p.batch;
  for (int i = 0; i < kAxes; ++i) {
    phase.origin[i] = origin[i];
    phase.size[i] = ceil_div(axes_[i].out - origin[i], axes_[i].phases);
    phase.rows *= phase.size[i];
    along[i] = taps_of_phase(p.axes[i], origin[i]);
  }
  const auto steps_to = [&](int64_t distance) {
    return ceil_div(std::max<int64_t>(distance, 0), line_stride());
  };
  phase.taps.reserve(along[0].size() * along[1].size() * along[2].size());
  for (const AxisTap& z : along[0]) {
    for (const AxisTap& y : along[1]) {
      for (const AxisTap& x : along[2]) {
        phase.taps.push_back({{z.offset, y.offset, x.offset},
                              (z.weight * p.axes[1].taps + y.weight) * p.axes[2].taps + x.weight,
                              steps_to(-x.offset),
                              steps_to(line_length() - x.offset)});
      }
    }
  }
}

int Phases::lines(const Phase& phase, int64_t first, int count, Line* lines) const {
  Line line{};
  for (int i = kAxes - 1; i >= 0; --i) {
    line.at[i] = first % phase.size[i];
    first /= phase.size[i];
  }
  line.sample = first;
  int made = 0;
  for (; line.row < count; line.row += line.count) {
    line.count = std::min<int64_t>(count - line.row, phase.size[kAxes - 1] - line.at[kAxes - 1]);
    lines[made++] = line;
    line.at[kAxes - 1] = 0;
    int axis = kAxes - 2;
    while (axis >= 0 && ++line.at[axis] == phase.size[axis]) line.at[axis--] = 0;
    line.sample += axis < 0;
  }
  return made;
}

}  // namespace jq::cpu
