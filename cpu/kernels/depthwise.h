// Convolutions with one input and one output channel in each group. Lanes are channels, and the
// input is read where it lies, through a table with a pointer for each tap of each pixel.
#pragma once

#include "cpu/kernels/requantize.h"

namespace jq::cpu {
namespace {

// Sums of this many products of 255 by 255 fit 32 bits. Also in `jaxquant.kernels.cpu`.
constexpr int kMostDepthwiseTaps = 32768;

class DepthwisePlan : public Job {
 public:
  static constexpr int kMostRows = 8 * kStripRows;

  DepthwisePlan(const Problem& p, int available) : problem(p), phases(p) {
    if (phases.count() == 0) return;
    const double vectors = 1.0 * p.out_pixels() * ceil_div<int64_t>(p.out_channels, kWidth);
    choose_threads(vectors * (4 + p.taps() / phases.count()), available);
    // Each tile of channels passes over a block's input, which should stay in the cache.
    constexpr int64_t kBlockBytes = 32 << 10, kMostPointers = 8 << 10;
    const int64_t pixel_bytes = int64_t{p.in_channels} * size_of(p.x_type);
    const int64_t strips = std::min({kBlockBytes / pixel_bytes, kMostPointers / p.taps(),
                                     phases.most_rows() / wanted_tasks()}) / kStripRows;
    block_rows = std::clamp<int64_t>(strips * kStripRows, kStripRows, kMostRows);
    blocks = ceil_div<int64_t>(phases.most_rows(), block_rows);
    tasks = phases.count() * blocks;
  }

  Problem problem;
  Phases phases;
  int block_rows = 0;
  int64_t blocks = 0;
};

template <DType kType>
class DepthwiseWorker final : public Worker {
 public:
  explicit DepthwiseWorker(const DepthwisePlan& plan)
      : plan_(plan),
        p_(plan.problem),
        pixel_bytes_(int64_t{p_.in_channels} * size_of(kType)),
        sources_(int64_t{plan.block_rows + kPixels} * p_.taps()),
        weights_(int64_t{p_.taps()} * kTileChannels),
        padding_(pixel_bytes_ + sizeof(F32)),
        last_pixels_(pixel_bytes_ + 2 * sizeof(F32)) {
    std::fill_n(padding_.data(), pixel_bytes_ + sizeof(F32), 0);
    // A pixel's last vector may reach into the next ones, so those at the end are read from a copy.
    const int64_t excess = -p_.in_channels & (kWidth - 1);
    const int64_t copied = std::min(ceil_div<int64_t>(excess, p_.in_channels), p_.in_pixels());
    first_copied_ = p_.in_pixels() - copied;
    std::fill_n(last_pixels_.data(), pixel_bytes_ + 2 * sizeof(F32), 0);
    std::copy_n(input(first_copied_), copied * pixel_bytes_, last_pixels_.data());
  }

  void run(int64_t task) override {
    const Phase& phase = plan_.phases[task / plan_.blocks];
    int64_t first = task % plan_.blocks * plan_.block_rows;
    const int64_t end = std::min(first + plan_.block_rows, phase.rows);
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
  static constexpr int kPixels = 4, kVectors = kAccumulators >= 16 ? 4 : 2;

  const char* input(int64_t pixel) const {
    return static_cast<const char*>(p_.x) + pixel * pixel_bytes_;
  }

  JQ_ALWAYS_INLINE I32 input_zeros(const Channels& column) const {
    return column.parameter(p_.x_encoding.zeros, sample_, 0);
  }

  void fill_padding() {
    for (int64_t channel = 0; channel < p_.in_channels; channel += kWidth) {
      const I32 zeros = input_zeros({static_cast<int>(channel), lanes_left(p_.in_channels - channel), Channels::kOwn});
      write(&padding_[channel], narrow_to_bytes(zeros));
    }
  }

  void run_rows(const Phase& phase, int64_t first, int rows) {
    taps_ = phase.taps.size();
    height_ = ceil_div(rows, kPixels) * kPixels;
    const int count = plan_.phases.lines(phase, first, rows, lines_);
    for (int tap = 0; tap < taps_; ++tap) {
      const char** sources = &sources_[int64_t{tap} * height_];
      for (int i = 0; i < count; ++i) point(lines_[i], phase.taps[tap], sources + lines_[i].row);
      std::fill(sources + rows, sources + height_, padding_.data());
    }
    for (int i = 0; i < count; ++i) plan_.phases.output_pixels(phase, lines_[i], pixels_);
    find_samples(p_, pixels_, rows, samples_);
    for (int64_t tile = 0; tile < p_.out_channels; tile += kTileChannels) {
      load_tile(phase, tile);
      for (int top = 0; top < rows; top += kStripRows) {
        run_strip(tile, top, {pixels_ + top, samples_ + top, std::min(kStripRows, rows - top)});
      }
    }
  }

  JQ_ALWAYS_INLINE void point(const Line& line, const Tap& tap, const char** sources) const {
    const int64_t start = plan_.phases.input_line(line, tap), stride = plan_.phases.line_stride();
    const int begin = line.row_at(tap.begin), end = start < 0 ? begin : line.row_at(tap.end);
    const int64_t origin = start + plan_.phases.input_position(line, tap, 0);
    std::fill(sources, sources + begin, padding_.data());
    std::fill(sources + end, sources + line.count, padding_.data());
    if (begin == end) return;
    const char* first = input(origin + begin * stride);
    const int64_t step = stride * pixel_bytes_;
    for (int row = begin; row < end; ++row) sources[row] = first + (row - begin) * step;
    for (int row = end - 1; row >= begin && origin + row * stride >= first_copied_; --row) {
      sources[row] = &last_pixels_[(origin + row * stride - first_copied_) * pixel_bytes_];
    }
  }

  // One tap's codes for a slab, in the order of the channels.
  JQ_ALWAYS_INLINE void load_slab(const uint8_t* slab, int64_t tap, int32_t* codes) const {
    const int bits = p_.weights.bits;
    const int64_t bit = depth_bit(bits, tap);
    // As in cpu/panel_layout.h, with eight rows of 16-bit units in each half of a block.
    const int byte = bit / 128 % 8 * 2 + bit / 8 % 2;
    for (int part = 0; part < kParts; ++part) {
      const I32 raw = load_weights(slab + (bit >> 11) * kBlockBytes, part, byte / kLaneTerms);
      const int first = byte % kLaneTerms * (32 / kLaneTerms) + bit % 8;
      write(codes + part * kWidth, signed_field(raw, first, bits));
    }
    if (kParts > 1) interleave<kSlab>(codes, codes);
  }

  void load_tile(const Phase& phase, int tile) {
    const int channels = std::min(kTileChannels, p_.out_channels - tile);
    channels_ = {tile, channels, Channels::kOwn};
    requantizes_ = may_requantize_ && requantizer_.prepare(p_, channels_);
    for (int i = 0; i < ceil_div(channels, kSlab); ++i) {
      const uint8_t* slab = p_.weights.data + (tile / kSlab + i) * p_.weights.slab_bytes;
      for (int tap = 0; tap < taps_; ++tap) {
        load_slab(slab, phase.taps[tap].weight, &weights_[tap * kTileChannels + i * kSlab]);
      }
    }
    for (int i = 0; i < channels_.columns(); ++i) {
      const Channels column = channels_.column(i);
      const I32 zero = column.load(p_.w_zero);
      const F32 scale = column.load(p_.w_scale), offset = column.load(p_.w_offset);
      U32 total{};
      for (int tap = 0; tap < taps_; ++tap) {
        int32_t* place = &weights_[tap * kTileChannels + i * kWidth];
        const I32 centered = read<I32>(place) - zero;
        total += U32(centered);
        write(place, kInteger ? centered & 0xffff : I32(multiply_add(to_float(centered), scale, offset)));
      }
      corrections_[i] = I32(total * U32(input_zeros(column)));
      requantizer_.correct(i, corrections_[i]);
    }
  }

  template <int kCount>
  void multiply(int tile, int column, int top, int rows) {
    const int64_t channel = tile + column * kWidth, height = height_;
    const int taps = taps_;
    for (int row = 0; row < rows; row += kPixels) {
      Vector<Sum> sums[kPixels][kCount];
      JQ_UNROLL_ALL
      for (int i = 0; i < kPixels * kCount; ++i) sums[i / kCount][i % kCount] = Vector<Sum>{};
      for (int tap = 0; tap < taps; ++tap) {
        const char* const* sources = &sources_[tap * height + top + row];
        const int32_t* weights = &weights_[tap * kTileChannels + column * kWidth];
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
    for (; done + kVectors <= channels_.columns(); done += kVectors) multiply<kVectors>(tile, done, top, rows.count);
    for (; done < channels_.columns(); ++done) multiply<1>(tile, done, top, rows.count);
    if constexpr (kInteger) {
      if (requantizes_) return requantizer_.run(sums_, rows.pixels, rows.count);
    }
    for (int i = 0; i < channels_.columns(); ++i) {
      const Sum* sums = sums_ + i * kWidth;
      if constexpr (kInteger) {
        finish_integers(channels_.column(i), sums, corrections_[i], top, rows);
      } else {
        F32 totals[kStripRows];
        for (int row = 0; row < rows.count; ++row) totals[row] = read<F32>(sums + row * kTileChannels);
        finish_column(p_, channels_.column(i), rows, totals);
      }
    }
  }

  void finish_integers(const Channels column, const int32_t* sums, I32 correction, int top,
                       const Rows& rows) const {
    const auto centered = [&](int row) {
      return I32(read<U32>(sums + row * kTileChannels) - U32(correction));
    };
    if (p_.epilogue.out_type == DType::kS32) {
      for (int row = 0; row < rows.count; ++row) store_sums(p_, column, rows.pixels[row], centered(row));
      return;
    }
    F32 totals[kStripRows];
    const F32 scale = column.load(p_.w_scale), offset = column.load(p_.w_offset);
    for (int row = 0; row < rows.count; ++row) totals[row] = to_float(centered(row)) * scale;
    for (int row = 0; row < rows.count && p_.w_offset; ++row) {
      I32 inputs = -taps_ * input_zeros(column);
      for (int64_t tap = 0; tap < taps_; ++tap) {
        inputs += load(sources_[tap * height_ + top + row], column.first);
      }
      totals[row] = multiply_add(to_float(inputs), offset, totals[row]);
    }
    finish_column(p_, column, rows, totals);
  }

  alignas(kCacheLine) Sum sums_[kStripSize];
  I32 corrections_[kColumns];
  Requantizer requantizer_;

  const DepthwisePlan& plan_;
  const Problem& p_;
  const bool may_requantize_ = may_requantize(p_);
  bool requantizes_ = false;
  Channels channels_{};
  const int64_t pixel_bytes_;
  Scratch<const char*> sources_;  // [taps, height_]
  Scratch<int32_t> weights_;      // [taps, kTileChannels], as Sum
  Scratch<char> padding_, last_pixels_;
  int64_t first_copied_, sample_ = kInteger ? -1 : 0;
  int taps_ = 0, height_ = 0;
  Line lines_[DepthwisePlan::kMostRows];
  int64_t pixels_[DepthwisePlan::kMostRows], samples_[DepthwisePlan::kMostRows];
};

struct Depthwise final : DepthwisePlan {
  using DepthwisePlan::DepthwisePlan;
  std::unique_ptr<Worker> worker() const override {
    std::unique_ptr<Worker> made;
    with_type(problem.x_type, [&](auto tag) { made = std::make_unique<DepthwiseWorker<tag()>>(*this); });
    return made;
  }
};

std::unique_ptr<Job> plan_depthwise(const Problem& p, int threads) {
  require(p.group_in == 1 && p.group_out == 1 && p.taps() <= kMostDepthwiseTaps,
          "the depthwise kernel takes groups of one channel and up to ", kMostDepthwiseTaps, " taps");
  return std::make_unique<Depthwise>(p, threads);
}

}  // namespace
}  // namespace jq::cpu
