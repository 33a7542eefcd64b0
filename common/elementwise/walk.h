// The fast way through a Map: each thread keeps the encodings of four lanes in registers.
//
// The last two axes of the map form slabs of [rows, columns], and no encoding varies along the
// rows. The threads of a slab cover its first `4 * threads` elements, and step on by as many. That
// step is a whole number of rows, so a lane never leaves its column.
#pragma once

#include <numeric>
#include <optional>
#include <type_traits>
#include <utility>

#include "common/elementwise/quads.h"

namespace jq {

struct Walk {
  Map map;
  int64_t slabs, length;
  int32_t columns;
  int64_t threads;  // for each slab
  Motion a, b, out;

  // Whether all that moves is codes, and the activation merges with the output's saturation.
  bool moves_only_codes() const {
    return (is_code(map.a_type) || !a.advance) && (is_code(map.b_type) || !b.advance) &&
           !is_float(map.out_type) && map.activation.kind == ActivationKind::kClamp;
  }
};

// Whether every quad of a slab is one aligned run of the tensor's memory.
inline bool has_whole_quads(const Map& map, Slot tensor) {
  const int rows = map.rank - 2;
  const int64_t columns = map.size[rows + 1], row_stride = map.stride[rows].of[tensor];
  for (int axis = 0; axis < rows; ++axis) {
    if (map.stride[axis].of[tensor] % kLanes) return false;
  }
  return is_aligned(map.data[tensor], kLanes * size_of(map.type(tensor))) &&
         (columns == 1 || map.stride[rows + 1].of[tensor] == 1) &&
         (row_stride == columns || (columns % kLanes == 0 && row_stride % kLanes == 0));
}

inline bool can_walk(const Map& map) {
  if (map.rank < 2 || map.size[map.rank - 1] > INT32_MAX) return false;
  const Offsets &row = map.stride[map.rank - 2], &column = map.stride[map.rank - 1];
  if (*std::max_element(column.of, column.of + kSlots) > 1) return false;
  for (const Slot tensor : {kA, kB, kResult}) {
    if (row.of[tensor + kScale] || row.of[tensor + kZero]) return false;
    if ((row.of[tensor] || tensor == kResult) && !has_whole_quads(map, tensor)) return false;
  }
  return true;
}

// A walk by about `target` threads of at least `min_steps` steps, if the strides allow one.
inline std::optional<Walk> plan_walk(Map map, int64_t target, int min_steps) {
  if (!can_walk(map)) {
    map.size[map.rank] = 1;
    map.stride[map.rank++] = {};
    if (!can_walk(map)) return std::nullopt;
  }
  const int64_t columns = map.size[map.rank - 1], length = map.size[map.rank - 2] * columns;
  const int64_t slabs = map.count / length, quads = ceil_div<int64_t>(length, kLanes);
  constexpr int64_t kWarp = 32;
  const int64_t wanted = std::max(std::min(target / slabs, ceil_div<int64_t>(quads, min_steps)),
                                  std::min(quads, kWarp));
  // Whole warps keep every access within one cache line, where there are threads enough.
  const int64_t period = columns / std::gcd(columns, int64_t{kLanes});
  const int64_t granule = std::lcm(period, kWarp) <= wanted ? std::lcm(period, kWarp) : period;
  const int64_t threads = std::max(wanted / granule, int64_t{1}) * granule;
  Walk walk{map, slabs, length, static_cast<int32_t>(columns), threads};
  for (const auto& [tensor, motion] :
       {std::pair{kA, &walk.a}, {kB, &walk.b}, {kResult, &walk.out}}) {
    const DType type = map.type(tensor);
    const int64_t advance =
        threads * kLanes / columns * map.stride[map.rank - 2].of[tensor] * size_of(type);
    if (advance > UINT32_MAX) return std::nullopt;
    const bool flips = tensor == kResult ? type != DType::kS8 : advance && type == DType::kS8;
    *motion = {static_cast<uint32_t>(advance), flips ? kSignBits : 0};
  }
  return walk;
}

template <Function kFunction, bool kOnlyCodes>
class Walker {
 public:
  static JQ_INLINE void run(const Walk& walk, int64_t thread) {
    const int64_t slab = thread / walk.threads, step = walk.threads * kLanes;
    int64_t position = (thread - slab * walk.threads) * kLanes;
    if (slab >= walk.slabs) return;
    if (position + kLanes <= walk.length) {
      const int steps = static_cast<int>((walk.length - kLanes - position) / step + 1);
      if (try_quads(walk, slab, position, steps)) position += steps * step;
    }
    // What is left is the end of a slab, or everything if an encoding is extreme.
    for (; position < walk.length; position += step) {
      JQ_ROLLED
      for (int64_t i = position; i < position + kLanes && i < walk.length; ++i) {
        map_element<kFunction>(walk.map, slab * walk.length + i);
      }
    }
  }

 private:
  using Reader = QuadReader<kOnlyCodes>;
  using Writer = QuadWriter<kOnlyCodes>;
  static constexpr bool kBinary = kFunction != Function::kIdentity;
  // Quads in flight for each operand. Arithmetic hides the latency of the costly functions.
  static constexpr int kDepth = kFunction == Function::kAny || is_estimated(kFunction) ? 2 : 4;

  // Leaves the results in `a`.
  static JQ_INLINE void compute(const Map& map, const Writer& out, float (&a)[kLanes],
                                const float (&b)[kLanes]) {
    if constexpr (kOnlyCodes) {
      JQ_UNROLLED
      for (int i = 0; i < kLanes; ++i) {
        const Estimate quick = shortcut(kFunction, a[i], b[i]);
        const bool in_doubt = is_estimated(kFunction) && out.is_near_tie(i, quick);
        a[i] = in_doubt ? apply(kFunction, a[i], b[i]) : quick.value;
      }
    } else if constexpr (kBinary) {
      // Branching once for the quad leaves the cheap functions cheap.
      const auto all_lanes = [&](Function function) {
        JQ_UNROLLED
        for (int i = 0; i < kLanes; ++i) a[i] = apply(function, a[i], b[i]);
      };
      map.function == Function::kAdd        ? all_lanes(Function::kAdd)
      : map.function == Function::kMultiply ? all_lanes(Function::kMultiply)
                                            : all_lanes(map.function);
      JQ_UNROLLED
      for (float& value : a) value = activate(value, map.activation);
    }
  }

  static JQ_INLINE bool try_quads(const Walk& walk, int64_t slab, int64_t position, int steps) {
    const Map& map = walk.map;
    const int64_t row = position / walk.columns;
    Lanes lanes{map.moved(map.locate(slab, map.rank - 2), map.rank - 2, row)};
    lanes.column[0] = static_cast<int32_t>(position - row * walk.columns);
    JQ_UNROLLED
    for (int i = 1; i < kLanes; ++i) {
      lanes.column[i] = lanes.column[i - 1] + 1 == walk.columns ? 0 : lanes.column[i - 1] + 1;
    }
    Reader a(map, kA, lanes, walk.a), b(map, kB, lanes, kBinary ? walk.b : Motion{});
    Writer out(map, lanes, walk.out);

    // Every load is under way before anything waits for one.
    const LaneEncodings of_a(map, kA, lanes), of_b(map, kB, lanes), of_out(map, kResult, lanes);
    // Steps past the last repeat it, which costs less than a branch around each.
    const int last = steps - 1;
    typename Reader::Raw raw_a[kDepth] = {}, raw_b[kDepth] = {};
    JQ_UNROLLED
    for (int k = 0; k < kDepth; ++k) {
      a.read(raw_a[k], std::min(k, last));
      b.read(raw_b[k], std::min(k, last));
    }

    a.set_encodings(map, kA, lanes, of_a);
    b.set_encodings(map, kB, lanes, of_b);
    bool usual = out.set_encodings(map, of_out);
    JQ_UNROLLED
    for (int i = 0; i < kLanes; ++i) usual &= has_shortcut(kFunction, a.scale[i], b.scale[i]);
    if (!usual) return false;

    JQ_ROLLED
    for (int step = 0; step < steps; step += kDepth) {
      typename Reader::Raw now_a[kDepth], now_b[kDepth];
      JQ_UNROLLED
      for (int k = 0; k < kDepth; ++k) {
        now_a[k] = raw_a[k];
        now_b[k] = raw_b[k];
        a.read(raw_a[k], std::min(step + k + kDepth, last));
        b.read(raw_b[k], std::min(step + k + kDepth, last));
      }
      JQ_UNROLLED
      for (int k = 0; k < kDepth; ++k) {
        float x[kLanes], y[kLanes];
        a.decode(now_a[k], x);
        b.decode(now_b[k], y);
        compute(map, out, x, y);
        out.write(x, std::min(step + k, last));
      }
    }
    return true;
  }
};

// Calls `visit` with the most specialized Walker that can take the walk.
template <typename Visit, int... kIndex>
void with_walker(const Walk& walk, Visit visit, std::integer_sequence<int, kIndex...>) {
  const Map& map = walk.map;
  if (walk.moves_only_codes()) {
    ((map.function == Function{kIndex} ? visit(Walker<Function{kIndex}, true>{}) : void()), ...);
  } else if (map.function == Function::kIdentity) {
    visit(Walker<Function::kIdentity, false>{});
  } else {
    visit(Walker<Function::kAny, false>{});
  }
}

template <typename Visit>
void with_walker(const Walk& walk, Visit visit) {
  with_walker(walk, visit, std::make_integer_sequence<int, kFunctions>{});
}

}  // namespace jq
