// Convolutions with one input and one output channel in each group. Lanes are channels.
#pragma once

#include "cpu/kernels/epilogue.h"
#include "cpu/kernels/windows.h"

namespace jq::cpu {
namespace {

// Sums of this many products of 255 by 255 fit 32 bits. Also in `jaxquant.kernels.cpu`.
constexpr int kMostDepthwiseTaps = 32768;

template <DType kType>
class DepthwiseWorker final : public Worker {
 public:
  explicit DepthwiseWorker(const WindowPlan& plan)
      : plan_(plan),
        p_(plan.problem),
        windows_(plan, kWidth),
        weights_(tile_size_ * ceil_div<int64_t>(p_.out_channels, kTileChannels)) {}

  void run(int64_t task) override {
    const Phase& phase = plan_.phase(task);
    int64_t first = plan_.first_row(task);
    const int64_t end = plan_.end_row(task);
    // The padding holds one sample's zero points.
    const int64_t span = p_.x_encoding.zeros.sample_stride ? phase.rows / p_.batch : phase.rows;
    while (first < end) {
      const int64_t sample = first / span, stop = std::min(end, (sample + 1) * span);
      if (kInteger && std::exchange(sample_, sample) != sample) fill_padding();
      run_rows(phase, first, stop - first);
      first = stop;
    }
  }

 private:
  static constexpr bool kInteger = is_code(kType);
  using Sum = std::conditional_t<kInteger, int32_t, float>;
  // The micro-kernel's pixels and columns.
  static constexpr int kPixels = kWindowPixels, kVectors = kAccumulators >= 16 ? 4 : 2;

  JQ_ALWAYS_INLINE I32 input_zeros(const Channels& column) const {
    return column.parameter(p_.x_encoding.zeros, sample_, 0);
  }

  void fill_padding() {
    for (int64_t channel = 0; channel < p_.in_channels; channel += kWidth) {
      const I32 zeros = input_zeros(
          {static_cast<int>(channel), lanes_left(p_.in_channels - channel), Channels::kOwn});
      write(windows_.padding() + channel, narrow_to_bytes(zeros));
    }
  }

  void run_rows(const Phase& phase, int64_t first, int rows) {
    windows_.move_to(phase, first, rows);
    const bool is_new_phase = std::exchange(phase_, &phase) != &phase;
    for (int64_t tile = 0; tile < p_.out_channels; tile += kTileChannels) {
      channels_ = {static_cast<int>(tile), std::min<int>(kTileChannels, p_.out_channels - tile),
                   Channels::kOwn};
      tile_weights_ = &weights_[tile / kTileChannels * tile_size_];
      if (is_new_phase) decode_tile();
      prepare_epilogue();
      for (int top = 0; top < rows; top += kStripRows) run_strip(tile, top, windows_.strip(top));
    }
  }

  // One tap's codes for a slab, in the order of the channels.
  JQ_ALWAYS_INLINE void load_slab(const uint8_t* slab, int64_t tap, int32_t* codes) const {
    const int bits = p_.weights.bits;
    const int64_t bit = depth_bit(bits, tap);
    // As in cpu/panel_layout.h, with eight rows of 16-bit units in each half of a block.
    const int byte = bit / 128 % 8 * 2 + bit / 8 % 2;
    I32 parts[kParts];
    for (int part = 0; part < kParts; ++part) {
      const I32 raw = load_weights(slab + (bit >> 11) * kBlockBytes, part, byte / kLaneTerms);
      const int first = byte % kLaneTerms * (32 / kLaneTerms) + bit % 8;
      parts[part] = signed_field(raw, first, bits);
    }
    for (int part = 0; part < kParts; ++part) write(codes + part * kWidth, in_order(parts, part));
  }

  int32_t* weights_at(int64_t tap, int column) const {
    return tile_weights_ + tap * kTileChannels + column * kWidth;
  }

  void decode_tile() {
    for (int i = 0; i < ceil_div(channels_.count, kSlab); ++i) {
      const uint8_t* slab = p_.weights.data + (channels_.first / kSlab + i) * p_.weights.slab_bytes;
      for (int tap = 0; tap < windows_.taps; ++tap) {
        load_slab(slab, phase_->taps[tap].weight, weights_at(tap, i * kParts));
      }
    }
    for (int i = 0; i < channels_.columns(); ++i) {
      const Channels column = channels_.column(i);
      const I32 zero = column.load(p_.w_zero);
      const F32 scale = column.load(p_.w_scale), offset = column.load(p_.w_offset);
      U32 total{};
      for (int tap = 0; tap < windows_.taps; ++tap) {
        int32_t* place = weights_at(tap, i);
        const I32 centered = read<I32>(place) - zero;
        total += U32(centered);
        write(place,
              kInteger ? centered & 0xffff : I32(multiply_add(to_float(centered), scale, offset)));
      }
      write(weights_at(windows_.taps, i), total);
    }
  }

  void prepare_epilogue() {
    epilogue_.prepare(channels_, kInteger && !p_.w_offset ? Sums::kRaw : Sums::kScaled);
    for (int i = 0; kInteger && i < channels_.columns(); ++i) {
      const U32 total = read<U32>(weights_at(windows_.taps, i));
      corrections_[i] = I32(total * U32(input_zeros(channels_.column(i))));
      epilogue_.correct(i, corrections_[i]);
    }
  }

  template <int kCount>
  void multiply(int tile, int column, int top, int rows) {
    const int64_t channel = tile + column * kWidth, height = windows_.height;
    const int taps = windows_.taps;
    for (int row = 0; row < rows; row += kPixels) {
      Vector<Sum> sums[kPixels][kCount];
      JQ_UNROLL_ALL
      for (int i = 0; i < kPixels * kCount; ++i) sums[i / kCount][i % kCount] = Vector<Sum>{};
      const int32_t* weights = weights_at(0, column);
      for (int tap = 0; tap < taps; ++tap, weights += kTileChannels) {
        const char* const* sources = windows_.sources() + tap * height + top + row;
        JQ_UNROLL_ALL
        for (int i = 0; i < kPixels * kCount; ++i) {
          const int pixel = i / kCount, v = i % kCount;
          sums[pixel][v] = multiply_add(load(sources[pixel], channel + v * kWidth),
                                        read<Vector<Sum>>(weights + v * kWidth), sums[pixel][v]);
        }
      }
      JQ_UNROLL_ALL
      for (int i = 0; i < kPixels * kCount; ++i) {
        const int pixel = i / kCount, v = i % kCount;
        write(sums_ + (row + pixel) * kTileChannels + (column + v) * kWidth, sums[pixel][v]);
      }
    }
  }

  static JQ_ALWAYS_INLINE Vector<Sum> load(const char* pixel, int64_t channel) {
    if constexpr (kInteger) {
      return load_codes<kType>(pixel, channel, kWidth);
    } else {
      return load_values<kType>(pixel, channel, kWidth);
    }
  }

  void run_strip(int tile, int top, const Rows& rows) {
    int done = 0;
    for (; done + kVectors <= channels_.columns(); done += kVectors)
      multiply<kVectors>(tile, done, top, rows.count);
    for (; done < channels_.columns(); ++done) multiply<1>(tile, done, top, rows.count);
    if constexpr (kInteger) {
      if (p_.w_offset) return finish_with_offsets(top, rows);
    }
    epilogue_.run(sums_, rows);
  }

  void finish_with_offsets(int top, const Rows& rows) {
    alignas(kCacheLine) float totals[kStripSize];
    for (int i = 0; i < channels_.columns(); ++i) {
      const Channels column = channels_.column(i);
      const F32 scale = column.load(p_.w_scale), offset = column.load(p_.w_offset);
      for (int row = 0; row < rows.count; ++row) {
        I32 inputs = -windows_.taps * input_zeros(column);
        for (int64_t tap = 0; tap < windows_.taps; ++tap) {
          inputs += load(windows_.sources()[tap * windows_.height + top + row], column.first);
        }
        const int place = row * kTileChannels + i * kWidth;
        const F32 total = corrected(sums_ + place, corrections_[i]) * scale;
        write(totals + place, multiply_add(to_float(inputs), offset, total));
      }
    }
    epilogue_.run(totals, rows);
  }

  alignas(kCacheLine) Sum sums_[kStripSize];
  I32 corrections_[kColumns];

  const WindowPlan& plan_;
  const Problem& p_;
  TileEpilogue epilogue_{p_};
  Channels channels_{};
  Windows windows_;
  // Of the phase, as Sum. A tile has a row for each tap, and one for their totals.
  const int64_t tile_size_ = (int64_t{p_.taps()} + 1) * kTileChannels;
  Scratch<int32_t> weights_;
  int32_t* tile_weights_ = nullptr;
  const Phase* phase_ = nullptr;
  int64_t sample_ = kInteger ? -1 : 0;
};

std::unique_ptr<Job> plan_depthwise(const Problem& p, int threads) {
  require(p.group_in == 1 && p.group_out == 1 && p.taps() <= kMostDepthwiseTaps,
          "the depthwise kernel takes groups of one channel and up to ", kMostDepthwiseTaps,
          " taps");
  return std::make_unique<WindowJob<DepthwiseWorker>>(p, threads, 1.0 * p.in_channels / kWidth + 1);
}

}  // namespace
}  // namespace jq::cpu
