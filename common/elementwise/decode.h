// Checks the buffers of the elementwise custom calls and turns them into problems.
#pragma once

#include <algorithm>
#include <optional>
#include <string_view>
#include <vector>

#include "common/elementwise/dynamic.h"
#include "common/elementwise/pool.h"
#include "common/ffi.h"

namespace jq {

// One set of attributes serves pointwise functions, concatenation and pooling.
struct ElementwiseAttributes {
  // For each input and then the output: 0 if it has no encoding, 1 for a scale alone, 2 for a scale
  // and a zero point. The operands are the inputs, each followed by those, then those of the
  // output.
  ffi::Span<const int32_t> encodings;
  int32_t code_lo, code_hi;
  Activation activation;
  ffi::Span<const int64_t> settings;  // see the decoder of each call
  std::string_view kernel;
};

using Shape = std::vector<int64_t>;

inline Shape shape_of(const ffi::AnyBuffer& buffer) {
  return {buffer.dimensions().begin(), buffer.dimensions().end()};
}

// Result `index` as scratch memory of at least `bytes`.
inline void* workspace(const ffi::RemainingRets& results, size_t index, size_t bytes) {
  const ffi::AnyBuffer buffer = *unwrap(results.get<ffi::AnyBuffer>(index));
  require(buffer.size_bytes() >= bytes && is_aligned(buffer.untyped_data(), 16),
          "the kernel needs ", bytes, " bytes of aligned workspace");
  return buffer.untyped_data();
}

// Gathers buffers over an iteration space, then merges the axes that every one runs through evenly.
class MapBuilder {
 public:
  MapBuilder(Shape shape, const ElementwiseAttributes& attributes, Function function)
      : shape_(std::move(shape)), strides_(shape_.size()) {
    map_.function = function;
    map_.activation = attributes.activation;
    map_.code_lo = attributes.code_lo;
    map_.code_hi = attributes.code_hi;
    map_.b_type = DType::kU8;
  }

  // Broadcasts `buffer` over the space. If `axis` is given, the space is the part of a longer axis
  // that begins at `start`.
  void bind(int slot, const ffi::AnyBuffer& buffer, int axis = -1, int64_t start = 0) {
    const auto sizes = buffer.dimensions();
    require(sizes.size() == shape_.size(), "an operand has rank ", sizes.size(), ", not ",
            shape_.size());
    int64_t stride = 1, offset = 0;
    for (int i = static_cast<int>(sizes.size()) - 1; i >= 0; --i) {
      if (sizes[i] == 1) continue;
      require(i == axis ? start + shape_[i] <= sizes[i] : sizes[i] == shape_[i], "axis ", i,
              " of an operand has size ", sizes[i], ", which does not broadcast to ", shape_[i]);
      strides_[i].of[slot] = stride;
      if (i == axis) offset = start * stride;
      stride *= sizes[i];
    }
    point(slot, buffer, offset);
  }

  void point(int slot, const ffi::AnyBuffer& buffer, int64_t offset = 0) {
    const DType type = dtype_of(buffer);
    map_.data[slot] = static_cast<char*>(buffer.untyped_data()) + offset * size_of(type);
    if (slot == kA) map_.a_type = type;
    if (slot == kB) map_.b_type = type;
    if (slot == kResult) map_.out_type = type;
  }

  Map build() const {
    Map map = map_;
    map.count = 1;
    for (const int64_t size : shape_) map.count *= size;
    for (size_t i = 0; i < shape_.size() && map.count; ++i) {
      if (shape_[i] == 1) continue;
      bool merges = map.rank > 0;
      for (int slot = 0; slot < kSlots && merges; ++slot) {
        merges = map.stride[map.rank - 1].of[slot] == strides_[i].of[slot] * shape_[i];
      }
      require(merges || map.rank < kMaxRank, "the operands broadcast along over ", kMaxRank,
              " axes");
      if (!merges) map.size[map.rank++] = 1;
      map.size[map.rank - 1] *= shape_[i];
      map.stride[map.rank - 1] = strides_[i];
    }
    if (map.rank == 0) map.size[map.rank++] = map.count;
    return map;
  }

 private:
  Shape shape_;
  std::vector<Offsets> strides_;
  Map map_{};
};

struct Tensor {
  ffi::AnyBuffer data;
  std::optional<ffi::AnyBuffer> scale, zero;

  void bind_encoding(MapBuilder& builder, Slot slot, int axis = -1, int64_t start = 0) const {
    if (scale) builder.bind(slot + kScale, *scale, axis, start);
    if (zero) builder.bind(slot + kZero, *zero, axis, start);
  }

  void bind(MapBuilder& builder, Slot slot, int axis = -1, int64_t start = 0) const {
    builder.bind(slot, data, axis, start);
    bind_encoding(builder, slot, axis, start);
  }
};

// The inputs, then the output.
inline std::vector<Tensor> decode_tensors(const ffi::RemainingArgs& args,
                                          const ffi::RemainingRets& results,
                                          const ElementwiseAttributes& attributes) {
  require(attributes.encodings.size() >= 2, "there must be an input and an output");
  std::vector<Tensor> tensors;
  size_t next = 0;
  const auto take = [&] { return unwrap(args.get<ffi::AnyBuffer>(next++)); };
  for (const int32_t leaves : attributes.encodings) {
    const bool is_output = tensors.size() + 1 == attributes.encodings.size();
    Tensor tensor{is_output ? *unwrap(results.get<ffi::AnyBuffer>(0)) : take()};
    if (leaves > 0) tensor.scale = take();
    if (leaves > 1) tensor.zero = take();
    const DType type = dtype_of(tensor.data);
    require(is_code(type) || (!leaves && (is_float(type) || (is_output && type == DType::kBool))),
            "tensor ", tensors.size(), " must hold 8-bit codes, or floats with no encoding");
    require((!tensor.scale || dtype_of(*tensor.scale) == DType::kF32) &&
                (!tensor.zero || dtype_of(*tensor.zero) == DType::kS32),
            "scales must be float32 and zero points int32");
    tensors.push_back(tensor);
  }
  require(next == args.size(), "expected ", next, " operands, got ", args.size());
  return tensors;
}

// Settings: the function.
inline Map decode_map(const std::vector<Tensor>& tensors, const ElementwiseAttributes& attributes) {
  const auto settings = attributes.settings;
  require(settings.size() == 1 && settings[0] >= 0 && settings[0] < kFunctions, "unknown function");
  const auto function = static_cast<Function>(settings[0]);
  const bool binary = function != Function::kIdentity;
  require(tensors.size() == (binary ? 3 : 2), "the function takes ", 1 + binary, " inputs");
  MapBuilder builder(shape_of(tensors.back().data), attributes, function);
  tensors[0].bind(builder, kA);
  if (binary) tensors[1].bind(builder, kB);
  tensors.back().bind(builder, kResult);
  return builder.build();
}

// Settings: the axis, from the end. Each input becomes a map onto its part of the output.
inline std::vector<Map> decode_concatenation(const std::vector<Tensor>& tensors,
                                             const ElementwiseAttributes& attributes) {
  const Shape whole = shape_of(tensors.back().data);
  const auto settings = attributes.settings;
  const int64_t rank = whole.size();
  require(settings.size() == 1 && -rank <= settings[0] && settings[0] < 0, "unknown axis");
  const int axis = rank + settings[0];
  std::vector<Map> maps;
  int64_t start = 0;
  for (size_t i = 0; i + 1 < tensors.size(); ++i) {
    const Shape own = shape_of(tensors[i].data);
    Shape part = whole;
    if (own.size() == whole.size()) part[axis] = own[axis];
    require(own == part, "input ", i, " differs from the output along another axis");
    MapBuilder builder(part, attributes, Function::kIdentity);
    tensors[i].bind(builder, kA);
    tensors.back().bind(builder, kResult, axis, start);
    maps.push_back(builder.build());
    start += part[axis];
  }
  require(start == whole[axis], "the inputs add up to ", start, ", not ", whole[axis]);
  return maps;
}

// Settings: the mode, then taps, stride, low and high padding of each spatial axis.
inline Pool decode_pool(const std::vector<Tensor>& tensors,
                        const ElementwiseAttributes& attributes) {
  const auto settings = attributes.settings;
  require(tensors.size() == 2 && settings.size() % 4 == 1 && settings[0] >= 0 && settings[0] <= 2,
          "pooling takes one input and a known mode");
  const Tensor &x = tensors[0], &out = tensors[1];
  const Shape out_shape = shape_of(out.data);
  Shape expected = shape_of(x.data);
  const size_t rank = settings.size() / 4;
  require(rank <= kPoolAxes && rank < expected.size(), "x cannot be pooled along ", rank, " axes");

  Pool pool{};
  pool.mode = static_cast<PoolMode>(settings[0]);
  pool.channels = expected.back();
  int64_t taps = 1;
  for (size_t i = 0; i < rank; ++i) {
    const int64_t* field = settings.begin() + 1 + 4 * i;
    require(field[0] > 0 && field[0] <= kMaxPoolTaps / taps && field[1] > 0, "a window has 1 to ",
            kMaxPoolTaps, " taps and positive strides");
    taps *= field[0];
    int64_t& size = expected[expected.size() - 1 - rank + i];
    const int64_t room = size + field[2] + field[3] - field[0];
    PoolAxis& axis = pool.axes[kPoolAxes - rank + i];
    axis = {size, room < 0 ? 0 : room / field[1] + 1, field[0], field[1], field[2]};
    size = axis.out;
  }
  require(out_shape == expected, "the output's shape does not follow from the window");
  const DType type = dtype_of(x.data);
  require(is_code(type) && (pool.mode != PoolMode::kMax || dtype_of(out.data) == type),
          "x must hold codes, and their maximum has their type");

  MapBuilder builder(out_shape, attributes, Function::kIdentity);
  builder.point(kA, x.data);
  x.bind_encoding(builder, kA);
  out.bind(builder, kResult);
  pool.map = builder.build();
  return pool;
}

// The results are codes, scales, zero points unless the encoding is symmetric int8, then workspace.
// The scales' count says how many rows x is cut into.
inline DynamicRows decode_dynamic(const ffi::AnyBuffer& x, const ffi::RemainingRets& results,
                                  bool symmetric) {
  const auto result = [&](size_t index) { return *unwrap(results.get<ffi::AnyBuffer>(index)); };
  const ffi::AnyBuffer codes = result(0), scales = result(1);
  DynamicRows p{x.untyped_data(), static_cast<uint8_t*>(codes.untyped_data()),
                static_cast<float*>(scales.untyped_data())};
  p.rows = scales.element_count();
  p.length = p.rows ? x.element_count() / p.rows : 0;
  p.x_type = dtype_of(x);
  p.code_type = dtype_of(codes);
  p.symmetric = symmetric;
  require(is_float(p.x_type) && is_code(p.code_type) && dtype_of(scales) == DType::kF32,
          "floats become 8-bit codes and float32 scales");
  require(
      shape_of(codes) == shape_of(x) && static_cast<size_t>(p.rows * p.length) == x.element_count(),
      "the codes must have the shape of x, and ", p.rows, " rows must divide it");
  if (!symmetric || p.code_type == DType::kU8) {
    const ffi::AnyBuffer zeros = result(2);
    require(dtype_of(zeros) == DType::kS32 && shape_of(zeros) == shape_of(scales),
            "the zero points must be int32, in the scales' shape");
    p.zeros = static_cast<int32_t*>(zeros.untyped_data());
  }
  return p;
}

}  // namespace jq

XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jq::ElementwiseAttributes,
                                      StructMember<Span<const int32_t>>("encodings"),
                                      StructMember<int32_t>("code_lo"),
                                      StructMember<int32_t>("code_hi"),
                                      StructMember<jq::Activation>("activation"),
                                      StructMember<Span<const int64_t>>("settings"),
                                      StructMember<std::string_view>("kernel"));
