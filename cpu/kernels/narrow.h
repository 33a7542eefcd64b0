// Fewer output channels than a slab, as in a decoder's last layer. The GEMM would leave most lanes
// idle, so here they are input channels, and are added up at the end.
#pragma once

#include "cpu/kernels/epilogue.h"
#include "cpu/kernels/windows.h"

namespace jq::cpu {
namespace {

template <typename T, int kCount>
JQ_ALWAYS_INLINE T sum_of_lanes(Vector<T, kCount> lanes) {
  if constexpr (kCount == 4) {
    return (lanes[0] + lanes[2]) + (lanes[1] + lanes[3]);
  } else {
    const auto halves = read<std::array<Vector<T, kCount / 2>, 2>>(&lanes);
    return sum_of_lanes<T, kCount / 2>(halves[0] + halves[1]);
  }
}

template <DType kType>
class NarrowWorker final : public Worker {
 public:
  explicit NarrowWorker(const WindowPlan& plan)
      : plan_(plan),
        p_(plan.problem),
        windows_(plan, kTerms),
        pitch_(ceil_div<int64_t>(p_.in_channels, kTerms) * kTerms),
        weights_(p_.taps() * pitch_ * p_.out_channels) {
    epilogue_.prepare({0, p_.out_channels, 0}, kInteger ? Sums::kRaw : Sums::kScaled);
    if (kInteger) memset(windows_.padding(), p_.x_encoding.zero(0, 0), p_.in_channels);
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
  static constexpr bool kInteger = is_code(kType);
  using Sum = std::conditional_t<kInteger, int32_t, float>;
  using Weight = std::conditional_t<kInteger, std::make_signed_t<Code>, float>;
  static constexpr int kTerms = sizeof(F32) / sizeof(Weight);  // in a vector
  static constexpr int kTogether = 3;  // output channels of the micro-kernel

  void load_weights_of_phase() {
    uint32_t excess[kSlab] = {};
    const uint32_t x_zero = p_.x_encoding.zero(0, 0) + code_shift(kType);
    Weight* to = weights_.data();
    for (const Tap& tap : phase_->taps) {
      for (int out = 0; out < p_.out_channels; ++out, to += pitch_) {
        for (int64_t first = 0, entry = out; first < p_.in_channels; first += p_.group_size) {
          const int zero = p_.w_zero ? p_.w_zero[entry] : 0;
          const float scale = p_.w_scale[entry], offset = p_.w_offset ? p_.w_offset[entry] : 0;
          const int64_t end = std::min<int64_t>(first + p_.group_size, p_.in_channels);
          for (int64_t in = first; in < end; ++in) {
            const int code = p_.weights.code(out, tap.weight * p_.weights.tap_pitch + in);
            if constexpr (kInteger) {
              to[in] = code;
              excess[out] += x_zero * code;
            } else {
              to[in] = (code - static_cast<float>(zero)) * scale + offset;
            }
          }
          entry += p_.out_channels;
        }
        std::fill(to + p_.in_channels, to + pitch_, 0);
      }
    }
    for (int i = 0; i < kParts; ++i) epilogue_.correct(i, read<I32>(excess + i * kWidth));
  }

  void run_strip(int top, const Rows& rows) {
    for (int row = 0; row < rows.count; row += kWindowPixels) {
      int out = 0;
      for (; out + kTogether <= p_.out_channels; out += kTogether)
        multiply<kTogether>(top, row, out);
      for (; out < p_.out_channels; ++out) multiply<1>(top, row, out);
    }
    epilogue_.run(sums_, rows);
  }

  template <int kCount>
  void multiply(int top, int row, int out) {
    const int64_t pitch = pitch_, whole = p_.in_channels / kTerms * kTerms;
    Vector<Sum> sums[kWindowPixels * kCount];
    JQ_UNROLL_ALL
    for (Vector<Sum>& sum : sums) sum = Vector<Sum>{};
    for (int64_t tap = 0; tap < windows_.taps; ++tap) {
      const char* const* sources = windows_.sources() + tap * windows_.height + top + row;
      const Weight* weights = &weights_[(tap * p_.out_channels + out) * pitch];
      const auto add = [&](int64_t in, I32 keep) __attribute__((always_inline)) {
        JQ_UNROLL_ALL
        for (int pixel = 0; pixel < kWindowPixels; ++pixel) {
          const Vector<Sum> x = load(sources[pixel], in, keep);
          JQ_UNROLL_ALL
          for (int i = 0; i < kCount; ++i) {
            add_product(sums[pixel * kCount + i], x, read<Vector<Sum>>(weights + i * pitch + in));
          }
        }
      };
      for (int64_t in = 0; in < whole; in += kTerms) add(in, splat(-1));
      if (whole < pitch) add(whole, lane_indices() < p_.in_channels % kTerms);
    }
    JQ_UNROLL_ALL
    for (int i = 0; i < kWindowPixels * kCount; ++i) {
      sums_[(row + i / kCount) * kTileChannels + out + i % kCount] =
          sum_of_lanes<Sum, kWidth>(sums[i]);
    }
  }

  // The lanes past the end hold the next pixel, and meet weights of 0; a float may be infinite.
  static JQ_ALWAYS_INLINE Vector<Sum> load(const char* pixel, int64_t in, I32 keep) {
    if constexpr (kInteger) {
      return I32(codes_as_terms<kTerms>(pixel + in, code_shift(kType)));
    } else {
      return F32(I32(load_values<kType>(pixel, in, kWidth)) & keep);
    }
  }

  static JQ_ALWAYS_INLINE void add_product(I32& sum, I32 x, I32 w) { sum = dot(sum, x, w); }
  static JQ_ALWAYS_INLINE void add_product(F32& sum, F32 x, F32 w) {
    sum = multiply_add(x, w, sum);
  }

  alignas(kCacheLine) Sum sums_[kStripSize] = {};
  const WindowPlan& plan_;
  const Problem& p_;
  TileEpilogue epilogue_{p_};
  Windows windows_;
  const int64_t pitch_;
  Scratch<Weight> weights_;  // [the phase's taps, output channels, pitch_]
  const Phase* phase_ = nullptr;
};

std::unique_ptr<Job> plan_narrow(const Problem& p, int threads) {
  require(p.group_in == p.in_channels && p.in_channels > 0 && p.out_channels <= kSlab,
          "the narrow kernel takes one group, and up to ", kSlab, " output channels");
  if (is_code(p.x_type)) {
    require(!p.w_unit && !p.x_encoding.zeros.sample_stride,
            "on codes, the narrow kernel takes plain weights and one zero point");
    require_exact_sums(p);
  }
  const int terms = kWidth * (is_code(p.x_type) ? kLaneTerms : 1);
  const double tap_cycles = 0.5 * p.in_channels * p.out_channels / terms;
  return std::make_unique<WindowJob<NarrowWorker>>(p, threads, tap_cycles);
}

}  // namespace
}  // namespace jq::cpu
