// Float input and fewer output channels than a slab, as in a decoder's last layer. The GEMM would
// leave most lanes idle, so here they are input channels, and are added up at the end.
#pragma once

#include "cpu/kernels/epilogue.h"
#include "cpu/kernels/windows.h"

namespace jq::cpu {
namespace {

template <int kCount>
JQ_ALWAYS_INLINE float sum_of_lanes(Vector<float, kCount> lanes) {
  if constexpr (kCount == 4) {
    return (lanes[0] + lanes[2]) + (lanes[1] + lanes[3]);
  } else {
    const auto halves = read<std::array<Vector<float, kCount / 2>, 2>>(&lanes);
    return sum_of_lanes<kCount / 2>(halves[0] + halves[1]);
  }
}

template <DType kType>
class NarrowWorker final : public Worker {
 public:
  explicit NarrowWorker(const WindowPlan& plan)
      : plan_(plan),
        p_(plan.problem),
        windows_(plan),
        pitch_(ceil_div<int64_t>(p_.in_channels, kWidth) * kWidth),
        weights_(p_.taps() * pitch_ * p_.out_channels) {
    epilogue_.prepare({0, p_.out_channels, 0}, Sums::kScaled);
  }

  void run(int64_t task) override {
    const Phase& phase = plan_.phase(task);
    const int rows = plan_.end_row(task) - plan_.first_row(task);
    if (plan_.end_row(task) <= plan_.first_row(task)) return;
    if (std::exchange(phase_, &phase) != &phase) load_weights_of_phase();
    windows_.move_to(phase, plan_.first_row(task), rows);
    for (int top = 0; top < rows; top += kStripRows) run_strip(top, windows_.strip(top));
  }

 private:
  static constexpr int kTogether = 3;  // output channels of the micro-kernel

  void load_weights_of_phase() {
    float* to = weights_.data();
    for (const Tap& tap : phase_->taps) {
      for (int out = 0; out < p_.out_channels; ++out, to += pitch_) {
        for (int64_t first = 0, entry = out; first < p_.in_channels; first += p_.group_size) {
          const int zero = p_.w_zero ? p_.w_zero[entry] : 0;
          const float scale = p_.w_scale[entry], offset = p_.w_offset ? p_.w_offset[entry] : 0;
          const int64_t end = std::min<int64_t>(first + p_.group_size, p_.in_channels);
          for (int64_t in = first; in < end; ++in) {
            const int code = p_.weights.code(out, tap.weight * p_.weights.tap_pitch + in);
            to[in] = (code - static_cast<float>(zero)) * scale + offset;
          }
          entry += p_.out_channels;
        }
        std::fill(to + p_.in_channels, to + pitch_, 0.f);
      }
    }
  }

  void run_strip(int top, const Rows& rows) {
    for (int row = 0; row < rows.count; row += kWindowPixels) {
      int out = 0;
      for (; out + kTogether <= p_.out_channels; out += kTogether)
        multiply<kTogether>(top, row, out);
      for (; out < p_.out_channels; ++out) multiply<1>(top, row, out);
    }
    epilogue_.run(totals_, rows);
  }

  template <int kCount>
  void multiply(int top, int row, int out) {
    const int64_t pitch = pitch_, whole = p_.in_channels / kWidth * kWidth;
    F32 sums[kWindowPixels * kCount];
    JQ_UNROLL_ALL
    for (F32& sum : sums) sum = F32{};
    for (int64_t tap = 0; tap < windows_.taps; ++tap) {
      const char* const* sources = windows_.sources() + tap * windows_.height + top + row;
      const float* weights = &weights_[(tap * p_.out_channels + out) * pitch];
      const auto add = [&](int64_t in, I32 keep) __attribute__((always_inline)) {
        JQ_UNROLL_ALL
        for (int i = 0; i < kWindowPixels * kCount; ++i) {
          const F32 x = F32(I32(load_values<kType>(sources[i / kCount], in, kWidth)) & keep);
          sums[i] = multiply_add(x, read<F32>(weights + i % kCount * pitch + in), sums[i]);
        }
      };
      for (int64_t in = 0; in < whole; in += kWidth) add(in, splat(-1));
      // The lanes past the end hold the next pixel, which may be infinite.
      if (whole < pitch) add(whole, lane_indices() < p_.in_channels % kWidth);
    }
    JQ_UNROLL_ALL
    for (int i = 0; i < kWindowPixels * kCount; ++i) {
      totals_[(row + i / kCount) * kTileChannels + out + i % kCount] =
          sum_of_lanes<kWidth>(sums[i]);
    }
  }

  alignas(kCacheLine) float totals_[kStripSize] = {};
  const WindowPlan& plan_;
  const Problem& p_;
  TileEpilogue epilogue_{p_};
  Windows windows_;
  const int64_t pitch_;
  Scratch<float> weights_;  // [the phase's taps, output channels, pitch_]
  const Phase* phase_ = nullptr;
};

std::unique_ptr<Job> plan_narrow(const Problem& p, int threads) {
  require(is_float(p.x_type) && p.group_in == p.in_channels && p.in_channels > 0 &&
              p.out_channels <= kSlab,
          "the narrow kernel takes floats, one group, and up to ", kSlab, " output channels");
  const double tap_cycles = 0.5 * p.in_channels * p.out_channels / kWidth;
  return std::make_unique<WindowJob<NarrowWorker, false>>(p, threads, tap_cycles);
}

}  // namespace
}  // namespace jq::cpu
