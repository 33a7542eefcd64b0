// Pointwise functions, a chunk at a time: decode, apply, activate, encode.
//
// A chunk is part of the last axis or, where that is short, whole rows of it. An operand or
// encoding that is not contiguous over the chunk is spread into a buffer, and stays there for as
// long as the following chunks need the same values.
#pragma once

#include "cpu/kernels/activations.h"
#include "cpu/kernels/arithmetic.h"

namespace jq::cpu {
namespace {

constexpr int kChunk = 512;

struct Chunks {
  explicit Chunks(const Map& m) : map(m) {
    if (map.rank == 1) {
      map.size[1] = map.size[0];
      map.stride[1] = map.stride[0];
      map.size[0] = 1;
      map.stride[0] = {};
      map.rank = 2;
    }
    rows = map.size[map.rank - 2];
    columns = map.size[map.rank - 1];
    if (map.count == 0) return;
    chunk_rows = std::max<int64_t>(kChunk / columns, 1);
    across = ceil_div<int64_t>(columns, kChunk);
    down = ceil_div(rows, chunk_rows);
    count = map.count / (rows * columns) * down * across;
  }

  Map map;
  int64_t rows, columns;
  int64_t chunk_rows = 1, across = 1, down = 1, count = 0;
};

template <Function kFunction>
void apply_all(float* __restrict a, const float* __restrict b, int count) {
  for (int i = 0; i < count; ++i) a[i] = apply(kFunction, a[i], b[i]);
}

template <int... kIndex>
void apply_all(Function function, float* a, const float* b, int count,
               std::integer_sequence<int, kIndex...>) {
  static constexpr void (*kLoops[])(float*, const float*, int) = {apply_all<Function{kIndex}>...};
  kLoops[static_cast<int>(function)](a, b, count);
}

class Mapper {
 public:
  explicit Mapper(const Chunks& chunks) : chunks_(chunks), map_(chunks.map) {
    for (int slot = 0; slot < kSlots; ++slot) {
      is_uniform_[slot] =
          !map_.stride[map_.rank - 2].of[slot] && !map_.stride[map_.rank - 1].of[slot];
    }
  }

  void run(int64_t begin, int64_t end) {
    const Chunks& c = chunks_;
    int64_t column = begin % c.across * kChunk, row = begin / c.across % c.down * c.chunk_rows;
    int64_t slab = begin / c.across / c.down;
    Offsets corner = map_.locate(slab, map_.rank - 2);
    for (int64_t chunk = begin; chunk < end; ++chunk) {
      at_ = map_.moved(map_.moved(corner, map_.rank - 2, row), map_.rank - 1, column);
      rows_ = std::min(c.chunk_rows, c.rows - row);
      columns_ = std::min<int64_t>(kChunk, c.columns - column);
      run_chunk();
      if ((column += kChunk) < c.columns) continue;
      column = 0;
      if ((row += c.chunk_rows) < c.rows) continue;
      row = 0;
      corner = map_.locate(++slab, map_.rank - 2);
    }
  }

 private:
  // A scale or zero point over the chunk. A uniform one is a single vector, with a step of 0.
  template <typename T>
  struct Stream {
    const T* data;
    int step;
    JQ_ALWAYS_INLINE Vector<T> at(int index, int lanes) const {
      return load_lanes<Vector<T>>(data, index * step, lanes);
    }
  };

  template <typename Body>
  JQ_ALWAYS_INLINE void for_each_vector(Body body) const {
    const int count = rows_ * columns_;
    int i = 0;
    for (; i + kWidth <= count; i += kWidth) body(i, kWidth);
    if (i < count) body(i, count - i);
  }

  void run_chunk() {
    const int count = rows_ * columns_;
    decode(kA, a_);
    if (map_.data[kB]) {
      decode(kB, b_);
      apply_all(map_.function, a_, b_, count, std::make_integer_sequence<int, kFunctions>{});
    }
    activate_all(a_, ceil_div(count, kPackedLanes), map_.activation);
    with_type(map_.out_type, [&](auto tag) { encode<tag()>(); });
  }

  bool is_contiguous(int slot) const {
    return (columns_ == 1 || map_.stride[map_.rank - 1].of[slot] == 1) &&
           (rows_ == 1 || map_.stride[map_.rank - 2].of[slot] == columns_);
  }

  template <int kSize>
  char* address(int slot) const {
    return static_cast<char*>(map_.data[slot]) + at_.of[slot] * kSize;
  }

  // Copies the chunk from a slot to its buffer, or for the result the other way.
  template <int kSize>
  void transfer(int slot) {
    const int64_t row_bytes = map_.stride[map_.rank - 2].of[slot] * kSize;
    const int64_t step = map_.stride[map_.rank - 1].of[slot] * kSize;
    const int columns = columns_;
    for (int row = 0; row < rows_; ++row) {
      char *near = buffers_[slot] + row * columns * kSize,
           *far = address<kSize>(slot) + row * row_bytes;
      if (step == kSize && columns >= kWidth) {
        slot == kResult ? memcpy(far, near, columns * kSize) : memcpy(near, far, columns * kSize);
      } else if (slot == kResult) {
        for (int i = 0; i < columns; ++i) memcpy(far + i * step, near + i * kSize, kSize);
      } else if (step == 0) {
        const auto value = read<std::array<char, kSize>>(far);
        for (int i = 0; i < columns; ++i) write(near + i * kSize, value);
      } else {
        for (int i = 0; i < columns; ++i) memcpy(near + i * kSize, far + i * step, kSize);
      }
    }
  }

  template <int kSize>
  const void* contiguous(int slot) {
    if (is_contiguous(slot)) return address<kSize>(slot);
    const std::pair<int64_t, int> wanted{at_.of[slot], rows_ * columns_};
    if (std::exchange(buffered_[slot], wanted) != wanted) transfer<kSize>(slot);
    return buffers_[slot];
  }

  template <typename T>
  JQ_ALWAYS_INLINE Stream<T> stream(int slot, T absent) {
    if (!is_uniform_[slot]) return {static_cast<const T*>(contiguous<sizeof(T)>(slot)), 1};
    write(buffers_[slot], splat(map_.data[slot] ? read<T>(address<sizeof(T)>(slot)) : absent));
    return {reinterpret_cast<const T*>(buffers_[slot]), 0};
  }

  void decode(Slot tensor, float* values) {
    with_type(map_.type(tensor), [&](auto tag) { decode<tag()>(tensor, values); });
  }

  template <DType kType>
  void decode(Slot tensor, float* values) {
    const void* data = contiguous<size_of(kType)>(tensor);
    if constexpr (is_float(kType)) {
      for_each_vector(
          [=](int i, int lanes) { write(values + i, load_values<kType>(data, i, lanes)); });
    } else {
      const Stream<float> scales = stream(tensor + kScale, 1.f);
      const Stream<int32_t> zeros = stream(tensor + kZero, 0);
      const auto run = [=](auto scale, auto zero) {
        for_each_vector([=](int i, int lanes) {
          const U32 centered = U32(load_codes<kType>(data, i, lanes)) - U32(zero(i, lanes));
          write(values + i, to_float(I32(centered)) * scale(i, lanes));
        });
      };
      if (scales.step || zeros.step) {
        return run([=](int i, int lanes) { return scales.at(i, lanes); },
                   [=](int i, int lanes) { return zeros.at(i, lanes); });
      }
      const F32 scale = scales.at(0, kWidth);
      const I32 zero = zeros.at(0, kWidth);
      run([&](int, int) { return scale; }, [&](int, int) { return zero; });
    }
  }

  template <DType kType>
  void encode() {
    constexpr int kSize = size_of(kType);
    const bool in_place = is_contiguous(kResult);
    void* out = in_place ? address<kSize>(kResult) : buffers_[kResult];
    const float* values = a_;
    if constexpr (is_float(kType)) {
      for_each_vector(
          [=](int i, int lanes) { store_floats<kType>(out, i, lanes, read<F32>(values + i)); });
    } else {
      const Stream<float> scales = stream(kResult + kScale, 1.f);
      const Stream<int32_t> zeros = stream(kResult + kZero, 0);
      const int lo = map_.code_lo, hi = map_.code_hi;
      if (scales.step || zeros.step) {
        for_each_vector([=](int i, int lanes) {
          const auto own = Quantizer::of(scales.at(i, lanes), zeros.at(i, lanes), lo, hi);
          store_lanes(out, i, lanes, own.codes(read<F32>(values + i)));
        });
      } else {
        const auto shared = Quantizer::of(scales.at(0, kWidth), zeros.at(0, kWidth), lo, hi);
        for_each_vector([&shared, out, values](int i, int lanes) {
          store_lanes(out, i, lanes, shared.codes(read<F32>(values + i)));
        });
      }
    }
    if (!in_place) transfer<kSize>(kResult);
  }

  alignas(kCacheLine) float a_[kChunk], b_[kChunk];
  alignas(kCacheLine) char buffers_[kSlots][kChunk * sizeof(float)];
  const Chunks& chunks_;
  const Map& map_;
  bool is_uniform_[kSlots];
  std::pair<int64_t, int> buffered_[kSlots];  // the offset and the count of what a buffer holds
  Offsets at_;
  int rows_, columns_;
};

std::unique_ptr<Job> plan_map(const Map& map, int threads) {
  if (is_plain_arithmetic(map)) return plan_arithmetic(map, threads);
  const Chunks chunks(map);
  const Function f = map.function;
  const bool calls_libm = f == Function::kPower || f == Function::kArctan2 || f == Function::kMod ||
                          f == Function::kFloorDivide;
  const double cycles = map.count * (calls_libm ? 30 : 8.0 / kWidth);
  return range_job(chunks.count, cycles, threads,
                   [chunks](int64_t begin, int64_t end) { Mapper(chunks).run(begin, end); });
}

}  // namespace
}  // namespace jq::cpu
