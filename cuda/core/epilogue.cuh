// From a warpgroup's sums to the output.
//
// The usual path works on all of a thread's sums in place, one pass for each option in use, and
// goes through a staging area of [pixel][64 channels] so that global accesses are wide. Whatever it
// cannot do exactly goes through `Epilogue::finish`, one element at a time.
#pragma once

#include "common/direct.h"
#include "cuda/core/tables.cuh"

namespace jq {

template <typename Kernel>
class TileEpilogue {
  static constexpr int kPixels = Kernel::kPixels, kSums = kPixels / 2;
  static constexpr float kRoundingMagic = 0x1.8p23f;
  // The sums go through the passes a part at a time, which keeps the code short.
  static constexpr int kPart = kSums <= 32       ? kSums
                               : kSums % 32 == 0 ? 32
                               : kSums % 16 == 0 ? kSums / 4
                                                 : kSums / 2;

  using C = const ChannelConstants&;
  struct Passes {
    bool late_zero, lo, hi;
  };

 public:
  JQ_DEVICE TileEpilogue(const Block& block, const Tables& tables, int consumer, int thread)
      : block_(block),
        plan_(block.plan),
        e_(block.plan.problem.epilogue),
        tables_(tables),
        consumer_(consumer),
        thread_(thread) {}

  // Before the sum, so that the residual and the constants arrive behind it.
  JQ_DEVICE void prepare(const Tile& tile, bool is_first) {
    thread_ = ptx::opaque(thread_);
    if (!is_first) sync();
    const int channel =
        tile.channel + (plan_.schedule.cooperative ? consumer_ * kConsumerChannels : 0);
    row_begin_ = most(tile.channel_begin - channel, 0);
    row_end_ = least(tile.channel_end - channel, kConsumerChannels);
#pragma unroll 1
    for (int column = thread_; column < kPixels; column += kWarpgroup) {
      tables_.fill_column(tile, column, block_.rank());
    }
    if (e_.residual || Kernel::kSum == Sum::kAffine) sync();
    const bool same_channels = !is_first && channel == channel_;
    channel_ = channel;
    if (e_.residual && plan_.store_unit) transfer<true>();
    const int row = thread_ - (kWarpgroup - kConsumerChannels);
    if (!same_channels && row >= 0) {
      tables_.fill_channel<Kernel>(row, least(channel + row, plan_.problem.out_channels - 1));
    }
  }

  JQ_DEVICE void finish(uint32_t (&sums)[kSums]) {
    if (row_end_ <= row_begin_) return;
    thread_ = ptx::opaque(thread_);
    if (e_.residual) ptx::wait_for_copies();
    bool usual = plan_.store_unit;
    if (thread_ >= kWarpgroup - kConsumerChannels && e_.out_type != DType::kS32) {
      usual &= !isnan(tables_.channel(thread_ % kConsumerChannels).multiplier);
    }
    // A code needs NaN mapped to the zero point, and merged groups must not pass it to each other.
    if (is_float(Kernel::kType) && (is_code(e_.out_type) || plan_.merges_groups())) {
      float probe[4] = {};
#pragma unroll
      for (int i = 0; i < kSums; ++i) probe[i % 4] += __uint_as_float(sums[i]);
      usual &= isfinite(probe[0] + probe[1] + probe[2] + probe[3]);
    }
    if (by_sample() && is_code(e_.out_type)) {
      for (int i = thread_; i < kPixels; i += kWarpgroup) usual &= isfinite(tables_.x_scale(i));
    }
    if (!ptx::named_all(kConsumerBarrier + consumer_, kWarpgroup, usual)) {
      finish_by_element(sums);
      return;
    }
    if (thread_ / 32 * kSlab < row_end_) stage(sums);
    sync();
    transfer<false>();
  }

 private:
  JQ_DEVICE void sync() const { ptx::named_sync(kConsumerBarrier + consumer_, kWarpgroup); }
  JQ_DEVICE int own_row() const { return thread_ / 4 * 2; }
  JQ_DEVICE int own_column(int i) const { return i / 4 * 8 + thread_ % 4 * 2 + i % 2; }

  // Swizzled, so that neither the threads' pairs nor whole rows meet in a bank.
  JQ_DEVICE uint32_t staged(int column, int byte, int size) const {
    return block_.base + plan_.shared.staging + consumer_ * plan_.shared.staging_bytes +
           column * kConsumerChannels * size + (byte ^ (column & 6) * least(size, 2) * 8);
  }

  // Calls `visit(pair in the staging area, even channel's value, odd channel's value)`.
  template <typename Pair, typename Value, int kCount, typename Visit>
  JQ_DEVICE void for_each_pair(Value (&v)[kCount], int part, Visit visit) const {
    constexpr int kSize = sizeof(Pair) / 2;
    const uint32_t first = staged(own_column(0), own_row() * kSize, kSize) +
                           part * 2 * kCount * kConsumerChannels * kSize;
#pragma unroll
    for (int pair = 0; pair < kCount / 2; ++pair) {
      const int i = pair / 2 * 4 + pair % 2, column = pair / 2 * 8 + pair % 2;
      visit(ptx::shared<Pair>(first + column * kConsumerChannels * kSize), v[i], v[i + 2]);
    }
  }

  JQ_DEVICE void stage(uint32_t (&sums)[kSums]) const {
    if (is_code(Kernel::kType) && e_.out_type == DType::kS32) {
      for_each_pair<uint2>(sums, 0, [](uint2& pair, uint32_t a, uint32_t b) { pair = {a, b}; });
      return;
    }
    const ChannelConstants c[2] = {tables_.channel(own_row()), tables_.channel(own_row() + 1)};
    const auto either = [&](auto test) -> bool {
      return __any_sync(kAllLanes, test(c[0]) || test(c[1]));
    };
    // Packing saturates, so a clamp to the range of int8 is free.
    const float top = is_code(e_.out_type) ? 127 : INFINITY;
    const Passes passes{either([](C k) { return k.late_zero != 0; }),
                        either([&](C k) { return k.lo > -top - 1; }),
                        either([&](C k) { return k.hi < top; })};
    const float addend[2] = {by_sample() ? 0 : c[0].addend, by_sample() ? 0 : c[1].addend};
#pragma unroll 1
    for (int part = 0; part < kSums / kPart; ++part) {
      float v[kPart];
      scale_part<0>(v, part, sums, c, addend);
      evaluate(v, part, c, passes);
      if (is_code(e_.out_type)) {
        for_each_pair<uint16_t>(v, part,
                                [](auto& pair, float a, float b) { pair = ptx::pack_int8(a, b); });
      } else if (e_.out_type == DType::kBF16) {
        for_each_pair<__nv_bfloat162>(
            v, part, [](auto& pair, float a, float b) { pair = __floats2bfloat162_rn(a, b); });
      } else if (e_.out_type == DType::kF16) {
        for_each_pair<__half2>(
            v, part, [](auto& pair, float a, float b) { pair = __floats2half2_rn(a, b); });
      } else {
        for_each_pair<float2>(v, part, [](float2& pair, float a, float b) { pair = {a, b}; });
      }
    }
  }

  // Registers cannot be indexed, so each part has its own copy of this first pass.
  template <int kIndex>
  JQ_DEVICE void scale_part(float (&v)[kPart], int part, const uint32_t (&sums)[kSums],
                            const ChannelConstants (&c)[2], const float (&addend)[2]) const {
    if constexpr ((kIndex + 1) * kPart < kSums) {
      if (part > kIndex) return scale_part<kIndex + 1>(v, part, sums, c, addend);
    }
#pragma unroll
    for (int i = 0; i < kPart; ++i) {
      uint32_t sum[1] = {sums[kIndex * kPart + i]};
      ptx::pin(sum);  // or all parts would be worked out ahead of the loop, and spill
      v[i] = fmaf(real(sum[0]), c[i / 2 % 2].multiplier, addend[i / 2 % 2]);
    }
  }

  JQ_DEVICE bool by_sample() const {
    return is_code(Kernel::kType) && plan_.problem.x_encoding.scales.sample_stride;
  }

  JQ_DEVICE void evaluate(float (&v)[kPart], int part, const ChannelConstants (&c)[2],
                          const Passes& passes) const {
    const auto pass = [&](auto update) {
#pragma unroll
      for (int i = 0; i < kPart; ++i) v[i] = update(v[i], c[i / 2 % 2], i);
    };
    if (by_sample()) {
      pass([&](float x, C k, int i) {
        return fmaf(x, tables_.x_scale(part * 2 * kPart + own_column(i)), k.addend);
      });
    }
    if (e_.residual) add_residual(v, part, c);

    const Activation& activation = e_.activation;
    if (activation.kind == ActivationKind::kLeakyRelu) {
      pass([&](float x, C k, int) { return leaky_relu(x, activation.slope) * k.after_activation; });
    } else if (activation.kind == ActivationKind::kHardSwish) {
      pass([](float x, C k, int) { return hard_swish(x) * k.after_activation; });
    } else if (activation.kind != ActivationKind::kClamp) {
      const bool gelu = activation.kind == ActivationKind::kGelu;
      pass([&](float x, C k, int) { return gated(x, gelu) * k.after_activation; });
    }

    if (passes.late_zero) {
      pass([](float x, C k, int) { return (x + kRoundingMagic) + (k.late_zero - kRoundingMagic); });
    }
    if (passes.lo) {
      pass([](float x, C k, int) { return ptx::max_or_nan(x, k.lo); });
    }
    if (passes.hi) {
      pass([](float x, C k, int) { return ptx::min_or_nan(x, k.hi); });
    }
  }

  static JQ_DEVICE float real(uint32_t sum) {
    return Kernel::kIntegerSums ? static_cast<float>(static_cast<int>(sum)) : __uint_as_float(sum);
  }

  JQ_DEVICE void add_residual(float (&v)[kPart], int part, const ChannelConstants (&c)[2]) const {
    if (is_code(e_.out_type)) {
      // A byte placed in the significand of 2^23 converts without an instruction of its own.
      const uint32_t flip = e_.residual_type == DType::kS8 ? 0x4b008080 : 0x4b000000;
      const float zero[2] = {0x1p23f + c[0].residual_zero, 0x1p23f + c[1].residual_zero};
      for_each_pair<uint16_t>(v, part, [&](uint32_t pair, float& a, float& b) {
        a = fmaf(__uint_as_float(__byte_perm(pair ^ flip, 0, 0x3440)) - zero[0],
                 c[0].residual_scale, a);
        b = fmaf(__uint_as_float(__byte_perm(pair ^ flip, 0, 0x3441)) - zero[1],
                 c[1].residual_scale, b);
      });
    } else if (e_.out_type == DType::kBF16) {
      for_each_pair<uint32_t>(v, part, [](uint32_t pair, float& a, float& b) {
        a += __uint_as_float(pair << 16), b += __uint_as_float(pair & 0xffff0000);
      });
    } else if (e_.out_type == DType::kF16) {
      for_each_pair<__half2>(v, part, [](__half2 pair, float& a, float& b) {
        a += __low2float(pair), b += __high2float(pair);
      });
    } else {
      for_each_pair<float2>(v, part,
                            [](float2 pair, float& a, float& b) { a += pair.x, b += pair.y; });
    }
  }

  // Brings the residual into the staging area, or sends that area to the output.
  template <bool kResidual>
  JQ_DEVICE void transfer() const {
    const int size = size_of(e_.out_type), unit = plan_.store_unit;
    const int begin = row_begin_ * size, end = row_end_ * size;
    if (end <= begin) return;
    // A power of two of threads share a pixel.
    const int shift = least(32 - __clz((end - begin - 1) >> (__ffs(unit) - 1)), 7);
    const int first_byte = begin + (thread_ & ((1 << shift) - 1)) * unit;
    const uint32_t pixel_bytes = plan_.problem.out_channels * size;
    const uint32_t flip = e_.out_type == DType::kU8 ? 0x80808080 : 0;
    char* global = static_cast<char*>(kResidual ? const_cast<void*>(e_.residual) : e_.out) +
                   int64_t{channel_} * size + first_byte;
    if (first_byte >= end) return;
    const int stride = kWarpgroup >> shift;
    if (unit == 16) {
      constexpr int kBatch = kPixels >= 64 ? 4 : 1;
#pragma unroll 1
      for (int column = thread_ >> shift; column < kPixels; column += kBatch * stride) {
        int pixels[kBatch];
        uint4 data[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const int at = least(column + i * stride, kPixels - 1);
          pixels[i] = column + i * stride < kPixels ? tables_.pixel(at) : -1;
          if (!kResidual) data[i] = ptx::shared<uint4>(staged(at, first_byte, size));
        }
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          char* address = global + uint64_t{pixel_bytes} * static_cast<uint32_t>(pixels[i]);
          if (pixels[i] < 0) continue;
          if (kResidual) {
            ptx::copy_async_16(staged(column + i * stride, first_byte, size), address);
          } else {
            const uint4 d = data[i];
            *reinterpret_cast<uint4*>(address) = {d.x ^ flip, d.y ^ flip, d.z ^ flip, d.w ^ flip};
          }
        }
      }
      return;
    }
#pragma unroll 1
    for (int column = thread_ >> shift; column < kPixels; column += stride) {
      const int pixel = tables_.pixel(column);
      if (pixel < 0) continue;
      char* address = global + uint64_t{pixel_bytes} * static_cast<uint32_t>(pixel);
      const uint32_t slot = staged(column, first_byte, size);
      const auto move = [&](auto zero) {
        using Unit = decltype(zero);
        Unit& far = *reinterpret_cast<Unit*>(address);
        if (kResidual) {
          ptx::shared<Unit>(slot) = far;
        } else {
          far = ptx::shared<Unit>(slot) ^ static_cast<Unit>(flip * 0x100000001ull);
        }
      };
      if (unit > 1) {
        unit == 8 ? move(uint64_t{}) : unit == 4 ? move(uint32_t{}) : move(uint16_t{});
      } else if (kResidual) {
        ptx::store_byte(slot, *address);
      } else {
        *address = ptx::load_byte(slot) ^ flip;
      }
    }
  }

  JQ_DEVICE void finish_by_element(uint32_t (&sums)[kSums]) const {
    const Problem& p = plan_.problem;
    const uint32_t sample_pixels = p.axes[0].out * p.axes[1].out * p.axes[2].out;
#pragma unroll 1
    for (int i = 0; i < kSums; ++i) {
      // Registers cannot be indexed, so each group of four moves to the front in its turn.
      const uint32_t sum = i % 4 == 0   ? sums[0]
                           : i % 4 == 1 ? sums[1]
                           : i % 4 == 2 ? sums[2]
                                        : sums[3];
      if (i % 4 == 3) {
#pragma unroll
        for (int j = 4; j < kSums; ++j) sums[j - 4] = sums[j];
      }
      const int row = own_row() + i / 2 % 2, pixel = tables_.pixel(own_column(i));
      if (row < row_begin_ || row >= row_end_ || pixel < 0) continue;
      const int channel = channel_ + row, sample = pixel / sample_pixels;
      const int64_t index = int64_t{pixel} * p.out_channels + channel;
      float value = real(sum);
      if constexpr (is_float(Kernel::kType) && Kernel::kBits == 8) {
        // It may be zero times another group's infinity.
        if (plan_.merges_groups() && isnan(value)) {
          value = 0;
          for_each_term(p, locate<uint32_t>(p, pixel, channel), 0, [&](int64_t term, int code) {
            value += load(p.x, Kernel::kType, term) * code;
          });
        }
      }
      const double scale = static_cast<double>(tables_.weight_factor<Kernel>(channel)) *
                           p.x_encoding.scale(sample, plan_.group_out.divide(channel));
      value = static_cast<float>(value * scale + e_.bias_at(channel));
      store_bits(e_.out, e_.out_type, index, e_.finish(value, sample, channel, index));
    }
  }

  const Block& block_;
  const Plan& plan_;
  const Epilogue& e_;
  const Tables& tables_;
  int consumer_, thread_;
  int channel_ = 0;          // of the warpgroup's first row
  int row_begin_, row_end_;  // the rows that are stored
};

}  // namespace jq
