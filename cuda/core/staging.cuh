// A warpgroup's [pixel][64 channels] of shared memory, through which the residual comes and the
// output goes, so that accesses to global memory are wide.
#pragma once

#include "cuda/core/tables.cuh"

namespace jq {

// The channels of a warpgroup that belong to the output.
struct ChannelRange {
  int first;       // the channel of row 0
  int begin, end;  // rows
};

template <int kPixels>
class Staging {
 public:
  JQ_DEVICE Staging(const Block& block, const Tables& tables, int consumer, int thread)
      : plan_(block.plan),
        tables_(tables),
        base_(block.base + plan_.shared.staging + consumer * plan_.shared.staging_bytes),
        thread_(ptx::opaque(thread)) {}

  // The thread's even channel, and the column of its sum `i`.
  JQ_DEVICE int own_row() const { return thread_ / 4 * 2; }
  JQ_DEVICE int own_column(int i) const { return i / 4 * 8 + thread_ % 4 * 2 + i % 2; }

  // Where a lane points ldmatrix and stmatrix for the codes of sixteen columns.
  JQ_DEVICE uint32_t matrix_row() const { return address(thread_ % 16, thread_ / 32 * kSlab, 1); }

  // Calls `visit(pair in the staging area, even channel's value, odd channel's value)`.
  template <typename Pair, typename Value, int kCount, typename Visit>
  JQ_DEVICE void for_each_pair(Value (&v)[kCount], int part, Visit visit) const {
    constexpr int kSize = sizeof(Pair) / 2, kRowBytes = kConsumerChannels * kSize;
    const uint32_t first =
        address(own_column(0), own_row() * kSize, kSize) + part * 2 * kCount * kRowBytes;
#pragma unroll
    for (int pair = 0; pair < kCount / 2; ++pair) {
      const int i = pair / 2 * 4 + pair % 2, column = pair / 2 * 8 + pair % 2;
      visit(ptx::shared<Pair>(first + column * kRowBytes), v[i], v[i + 2]);
    }
  }

  // Fetches the residual, or else stores the output.
  template <bool kResidual>
  JQ_DEVICE void transfer(const ChannelRange& channels) const {
    const Epilogue& e = plan_.problem.epilogue;
    char* global = static_cast<char*>(kResidual ? const_cast<void*>(e.residual) : e.out);
    switch (plan_.staged_size) {
      case 1:
        return transfer_wide<kResidual, 1>(global, channels);
      case 2:
        return transfer_wide<kResidual, 2>(global, channels);
      case 4:
        return transfer_wide<kResidual, 4>(global, channels);
      default:
        return transfer_narrow<kResidual>(global, channels);
    }
  }

 private:
  // Swizzled, so that neither the threads' pairs nor whole rows meet in a bank.
  JQ_DEVICE uint32_t address(uint32_t column, uint32_t byte, int size) const {
    return base_ + column * kConsumerChannels * size + (byte ^ (column & 6) * least(size, 2) * 8);
  }

  template <bool kResidual, int kSize>
  JQ_DEVICE void transfer_wide(char* global, const ChannelRange& channels) const {
    constexpr int kLanes = 4 * kSize, kStride = kWarpgroup / kLanes;
    constexpr int kSweeps = ceil_div(kPixels, kStride), kBatch = least(kSweeps, 8);
    const int byte = thread_ % kLanes * 16, own = thread_ / kLanes;
    const bool wanted = byte >= channels.begin * kSize && byte < channels.end * kSize;
    const uint32_t pixel_bytes = plan_.problem.out_channels * kSize,
                   slot = address(own, byte, kSize);
    global += int64_t{channels.first} * kSize + byte;
#pragma unroll(kSize == 4 ? 1 : 2)
    for (int first = 0; first < kSweeps; first += kBatch) {
      int pixels[kBatch];
      uint4 data[kBatch];
      const auto staged = [&](int i) {
        return slot + (first + i) * kStride * kConsumerChannels * kSize;
      };
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int column = own + (first + i) * kStride;
        const bool exists = kPixels % (kBatch * kStride) == 0 || column < kPixels;
        pixels[i] = wanted && exists ? tables_.pixel(column) : -1;
        if (!kResidual) data[i] = ptx::shared<uint4>(exists ? staged(i) : base_);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        char* far = global + uint64_t{pixel_bytes} * static_cast<uint32_t>(pixels[i]);
        if constexpr (kResidual) {
          if (pixels[i] >= 0) ptx::copy_async_16(staged(i), far);
        } else {
          ptx::store_if(pixels[i] >= 0, far, data[i]);
        }
      }
    }
  }

  template <bool kResidual>
  JQ_DEVICE void transfer_narrow(char* global, const ChannelRange& channels) const {
    const int size = size_of(plan_.problem.epilogue.out_type), unit = plan_.store_unit;
    const int begin = channels.begin * size, end = channels.end * size;
    // A power of two of threads share a pixel.
    const int shift = 32 - __clz((end - begin - 1) >> (__ffs(unit) - 1));
    const int byte = begin + (thread_ & ((1 << shift) - 1)) * unit;
    const uint32_t pixel_bytes = plan_.problem.out_channels * size;
    if (byte >= end) return;
    int channel = channels.first + (byte >> size / 2);
    const int64_t later_pixels = plan_.stack_pixels[plan_.unstack(channel)];
    global += later_pixels * pixel_bytes + channel * size;
    const auto move_all = [&](auto zero) {
      using Unit = decltype(zero);
      constexpr int kBatch = 4;
      const int stride = kWarpgroup >> shift;
#pragma unroll 1
      for (int first = thread_ >> shift; first < kPixels; first += kBatch * stride) {
        int pixels[kBatch] = {};
        uint32_t slots[kBatch];
        Unit data[kBatch];
        const auto far = [&](int i) {
          return reinterpret_cast<Unit*>(global +
                                         uint64_t{pixel_bytes} * static_cast<uint32_t>(pixels[i]));
        };
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const int column = first + i * stride < kPixels ? first + i * stride : first;
          pixels[i] = tables_.pixel(column), slots[i] = address(column, byte, size);
          data[i] = !kResidual ? ptx::load<Unit>(slots[i]) : pixels[i] >= 0 ? *far(i) : zero;
        }
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          if (kResidual) ptx::store(slots[i], data[i]);
          if (!kResidual && pixels[i] >= 0) *far(i) = data[i];
        }
      }
    };
    unit == 1 ? move_all(uint8_t{}) : unit == 2 ? move_all(uint16_t{}) : move_all(uint32_t{});
  }

  const Plan& plan_;
  const Tables& tables_;
  uint32_t base_, thread_;
};

}  // namespace jq
