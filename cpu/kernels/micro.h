// The micro-kernels: a few rows of the panel times a few slabs, with the sums in registers. They
// read the packed weights as they lie, and reorder or convert them in registers.
#pragma once

#include "cpu/kernels/values.h"

namespace jq::cpu {
namespace {

constexpr int kTileSlabs = 4, kTileChannels = kTileSlabs * kSlab;
constexpr int kMostRows = 12, kShortRows = 6;  // of a micro-kernel; the short ones span a tile
constexpr int kParts = kSlab / kWidth;         // vectors in a slab
constexpr int kLaneTerms = 4 / sizeof(Code);   // bytes of weights in a lane
constexpr int kBlockSteps = 16 / kLaneTerms;

// Alternates the elements of the two halves.
template <int kCount, typename T>
JQ_ALWAYS_INLINE void interleave(T* to, const T* from) {
  T halves[kCount];
  memcpy(halves, from, sizeof(halves));
  for (int i = 0; i < kCount / 2; ++i) {
    to[2 * i] = halves[i];
    to[2 * i + 1] = halves[kCount / 2 + i];
  }
}

// Where `load_weights` puts a channel of its slab.
constexpr int lane_of(int channel) {
  return kParts == 1 ? channel : channel % 2 * (kSlab / 2) + channel / 2;
}

template <int kFirst, typename V, int... kLane>
JQ_ALWAYS_INLINE V alternate(V even, V odd, std::integer_sequence<int, kLane...>) {
  return V{(kLane % 2 ? odd : even)[kFirst + kLane / 2]...};
}

// Undoes `lane_of`: the vector at `index` if the slabs' channels were in order.
template <typename V>
JQ_ALWAYS_INLINE V in_order(const V* vectors, int index) {
  if constexpr (kParts == 1) return vectors[index];
  const V* even = vectors + index / kParts * kParts + index % kParts / 2;
  constexpr auto kLanes = std::make_integer_sequence<int, kWidth>{};
  return index % 2 ? alternate<kWidth / 2>(even[0], even[kParts / 2], kLanes)
                   : alternate<0>(even[0], even[kParts / 2], kLanes);
}

// A weight is (code - zero) * scale + offset. In the order of `lane_of`.
struct alignas(kCacheLine) Dequantization {
  float zero[kSlab], scale[kSlab], offset[kSlab];
};

// What the micro-kernels of a strip share.
struct Depth {
  int64_t pitch;  // from one row of the panel to the next
  int64_t slab_bytes;
  const PanelLayout::Run *runs, *runs_end;
  // Later weights to fetch into the cache meanwhile, so many bytes with each block.
  const uint8_t* all_weights;
  int64_t fetched, fetch_end, fetch_bytes;
};

JQ_ALWAYS_INLINE void prefetch(Depth& depth) {
  if (depth.fetched >= depth.fetch_end) return;
  const int64_t end = std::min(depth.fetched + depth.fetch_bytes, depth.fetch_end);
  for (int64_t i = depth.fetched; i < end; i += kCacheLine) {
    __builtin_prefetch(depth.all_weights + i, 0, 2);
  }
  depth.fetched = end;
}

// Weights as `packing` has them.
struct PackedProduct {
  static constexpr int kSteps = kBlockSteps, kBytes = kBlockBytes;  // of a block

  static JQ_ALWAYS_INLINE I32 load(const uint8_t* block, int part, int step) {
    return load_weights(block, part, step);
  }
};

// Codes times weights. The input to four-bit weights has the halves of each block interleaved,
// which lines it up with the low nibbles and then the high ones.
template <int kWeightBits>
struct IntegerProduct : PackedProduct {
  using Term = Code;
  using Sum = int32_t;
  static constexpr int kBits = kWeightBits, kPlanes = 8 / kBits, kUnrolled = 4;
  static constexpr int kWantedRows = kShortRows;

  static JQ_ALWAYS_INLINE int term(int step, int plane) { return 16 * plane + kLaneTerms * step; }
  static JQ_ALWAYS_INLINE I32 input(const Code* x) { return splat(read<int32_t>(x)); }
  static JQ_ALWAYS_INLINE I32 add(I32 sums, I32 x, I32 w) { return dot(sums, x, w); }

  // A nibble moves to the top of its byte, which keeps its sign and multiplies it by 16.
  static JQ_ALWAYS_INLINE I32 weights(I32 raw, int plane, const Dequantization*, int) {
    if constexpr (kBits == 8) {
      return raw;
    } else if constexpr (kLaneTerms == 4) {
      return I32((U32(raw) << (plane ? 0 : 4)) & 0xf0f0f0f0);
    } else {
      using Halves = Vector<int16_t, 2 * kWidth>;
      return plane ? I32(U32(raw) & 0xfff0fff0) : I32(Halves((U32(raw) << 12) & 0xf000f000) >> 8);
    }
  }

  static JQ_ALWAYS_INLINE I32 result(I32 sums) { return sums >> (8 - kBits); }
};

// Floats times codes, or if kAffine times dequantized weights: taking a zero point or an offset out
// of the sum would turn an infinite input into NaN.
template <int kWeightBits, bool kAffine>
struct FloatProduct : PackedProduct {
  using Term = float;
  using Sum = float;
  static constexpr int kBits = kWeightBits, kPlanes = kLaneTerms * 8 / kBits, kUnrolled = 1;
  static constexpr int kWantedRows = kMostRows;

  static JQ_ALWAYS_INLINE int term(int step, int plane) {
    if (kBits == 8) return kLaneTerms * step + plane;
    return kLaneTerms / 2 * step + plane / 4 + plane % 4 * 8;
  }
  static JQ_ALWAYS_INLINE F32 input(const float* x) { return splat(*x); }
  static JQ_ALWAYS_INLINE F32 add(F32 sums, F32 x, F32 w) { return multiply_add(x, w, sums); }

  static JQ_ALWAYS_INLINE F32 weights(I32 raw, int plane, const Dequantization* slabs, int vector) {
    constexpr int kByteBits = 32 / kLaneTerms;
    const F32 codes = kBits == 8 ? to_float(signed_field(raw, plane * kByteBits, 8))
                                 : nibble_to_float(raw, plane / 2 * kByteBits + plane % 2 * 4);
    if constexpr (!kAffine) return codes;
    const Dequantization& d = slabs[vector / kParts];
    const int lane = vector % kParts * kWidth;
    return multiply_add(codes - read<F32>(d.zero + lane), read<F32>(d.scale + lane),
                        read<F32>(d.offset + lane));
  }

  static JQ_ALWAYS_INLINE F32 result(F32 sums) { return sums; }
};

// A FloatProduct whose weights `decode` has written out. The terms keep their order, and so the
// sums their bits.
template <typename Packed>
struct DecodedProduct : Packed {
  static constexpr int kStepBytes = Packed::kPlanes * kSlab * sizeof(float);
  static constexpr int kBytes = kBlockSteps * kStepBytes;

  static JQ_ALWAYS_INLINE const uint8_t* load(const uint8_t* block, int part, int step) {
    return block + step * kStepBytes + part * sizeof(F32);
  }
  static JQ_ALWAYS_INLINE F32 weights(const uint8_t* from, int plane, const Dequantization*, int) {
    return read<F32>(from + plane * kParts * sizeof(F32));
  }
};

// Writes one slab's runs as a single one.
template <typename Packed>
void decode(const Depth& depth, const uint8_t* slab, const Dequantization* affine, float* to) {
  for (const PanelLayout::Run* run = depth.runs; run != depth.runs_end; ++run) {
    for (int64_t block = run->begin; block < run->end; ++block) {
      for (int step = 0; step < kBlockSteps; ++step, to += Packed::kPlanes * kSlab) {
        JQ_UNROLL_ALL
        for (int part = 0; part < kParts; ++part) {
          const I32 raw = Packed::load(slab + block * kBlockBytes, part, step);
          JQ_UNROLL_ALL
          for (int plane = 0; plane < Packed::kPlanes; ++plane) {
            write(to + plane * kSlab + part * kWidth, Packed::weights(raw, plane, affine, part));
          }
        }
      }
    }
  }
}

template <typename Product, int kRows, int kSlabs>
struct MicroKernel {
  using Term = typename Product::Term;
  using Sum = typename Product::Sum;
  static constexpr int kVectors = kSlabs * kParts;
  using Sums = Vector<Sum>[kRows][kVectors];

  static JQ_ALWAYS_INLINE void add_step(Sums& sums, const Term* x, int64_t pitch,
                                        const uint8_t* block, int64_t slab_bytes,
                                        const Dequantization* affine, int step) {
    decltype(Product::load(block, 0, 0)) raw[kVectors];
    JQ_UNROLL_ALL
    for (int v = 0; v < kVectors; ++v) {
      raw[v] = Product::load(block + v / kParts * slab_bytes, v % kParts, step);
    }
    JQ_UNROLL_ALL
    for (int plane = 0; plane < Product::kPlanes; ++plane) {
      Vector<Sum> weights[kVectors];
      JQ_UNROLL_ALL
      for (int v = 0; v < kVectors; ++v) {
        weights[v] = Product::weights(raw[v], plane, affine, v);
      }
      JQ_UNROLL_ALL
      for (int row = 0; row < kRows; ++row) {
        const auto input = Product::input(x + row * pitch + Product::term(step, plane));
        JQ_UNROLL_ALL
        for (int v = 0; v < kVectors; ++v) {
          sums[row][v] = Product::add(sums[row][v], input, weights[v]);
        }
      }
    }
  }

  // Writes rows of kTileChannels sums.
  __attribute__((noinline)) static void run(Depth& depth, const Term* x, const uint8_t* weights,
                                            const Dequantization* affine, Sum* out) {
    const int64_t pitch = depth.pitch, slab_bytes = depth.slab_bytes;
    Sums sums;
    JQ_UNROLL_ALL
    for (int row = 0; row < kRows; ++row) {
      JQ_UNROLL_ALL
      for (int v = 0; v < kVectors; ++v) sums[row][v] = Vector<Sum>{};
    }
    for (const PanelLayout::Run* run = depth.runs; run != depth.runs_end; ++run) {
      const uint8_t *block = weights + run->begin * Product::kBytes,
                    *end = weights + run->end * Product::kBytes;
      do {
        prefetch(depth);
        JQ_PRAGMA(GCC unroll 1)
        for (int step = 0; step < Product::kSteps; step += Product::kUnrolled) {
          JQ_UNROLL_ALL
          for (int i = 0; i < Product::kUnrolled; ++i)
            add_step(sums, x, pitch, block, slab_bytes, affine, step + i);
        }
        x += block_terms(Product::kBits);
      } while ((block += Product::kBytes) != end);
    }
    JQ_UNROLL_ALL
    for (int row = 0; row < kRows; ++row) {
      JQ_UNROLL_ALL
      for (int v = 0; v < kVectors; ++v) {
        write(out + row * kTileChannels + v * kWidth, Product::result(in_order(sums[row], v)));
      }
    }
  }
};

constexpr int most_rows(int slabs) { return least(kMostRows, kAccumulators / (slabs * kParts)); }

// Covers `rows` with the tallest micro-kernels that fit. Those that span a tile come in every
// height, and the others in the full height and powers of two.
template <typename Product, int kSlabs, int kRows = most_rows(kSlabs)>
JQ_ALWAYS_INLINE void multiply_rows(Depth& depth, const typename Product::Term* x, int rows,
                                    const uint8_t* weights, const Dequantization* affine,
                                    typename Product::Sum* out) {
  for (; rows >= kRows; rows -= kRows) {
    MicroKernel<Product, kRows, kSlabs>::run(depth, x, weights, affine, out);
    x += kRows * depth.pitch;
    out += kRows * kTileChannels;
  }
  if constexpr (kRows > 1) {
    constexpr int kFewer = kSlabs == kTileSlabs ? kRows - 1 : kRows > 4 ? 4 : kRows > 2 ? 2 : 1;
    if (rows) multiply_rows<Product, kSlabs, kFewer>(depth, x, rows, weights, affine, out);
  }
}

// Any number of rows times up to kTileSlabs slabs. Wide micro-kernels load less input for each
// product, and tall ones decode fewer weights.
template <typename Product, int kSlabs = kTileSlabs>
void multiply(Depth& depth, const typename Product::Term* x, int rows, const uint8_t* weights,
              int slabs, const Dequantization* affine, typename Product::Sum* out) {
  if constexpr (most_rows(kSlabs) > 0) {
    const bool is_tall = kSlabs == 1 || most_rows(kSlabs) >= least(rows, Product::kWantedRows);
    while (is_tall && slabs >= kSlabs) {
      multiply_rows<Product, kSlabs>(depth, x, rows, weights, affine, out);
      if ((slabs -= kSlabs) == 0) return;
      weights += kSlabs * depth.slab_bytes;
      affine += kSlabs;
      out += kSlabs * kSlab;
    }
  }
  if constexpr (kSlabs > 1)
    multiply<Product, kSlabs / 2>(depth, x, rows, weights, slabs, affine, out);
}

// As `multiply`, for one slab that `decode` has written out.
template <int kBits>
void multiply_decoded(Depth& depth, const float* x, int rows, const float* weights, int64_t terms,
                      float* out) {
  const PanelLayout::Run run{0, terms / block_terms(kBits)};
  Depth decoded = depth;
  decoded.runs = &run;
  decoded.runs_end = &run + (terms > 0);
  multiply_rows<DecodedProduct<FloatProduct<kBits, false>>, 1>(
      decoded, x, rows, reinterpret_cast<const uint8_t*>(weights), nullptr, out);
  depth.fetched = decoded.fetched;
}

}  // namespace
}  // namespace jq::cpu
