// What all XLA handlers share: element types, the activation attribute and error reporting.
#pragma once

#include <string>

#include "common/epilogue.h"
#include "common/require.h"
#include "xla/ffi/api/ffi.h"

XLA_FFI_REGISTER_ENUM_ATTR_DECODING(jq::ActivationKind);
XLA_FFI_REGISTER_STRUCT_ATTR_DECODING(jq::Activation, StructMember<jq::ActivationKind>("kind"),
                                      StructMember<float>("lo"), StructMember<float>("hi"),
                                      StructMember<float>("slope"));

namespace jq {

namespace ffi = xla::ffi;

inline DType dtype_of(const ffi::AnyBuffer& buffer) {
  switch (buffer.element_type()) {
    case ffi::F32:
      return DType::kF32;
    case ffi::BF16:
      return DType::kBF16;
    case ffi::F16:
      return DType::kF16;
    case ffi::S8:
      return DType::kS8;
    case ffi::U8:
      return DType::kU8;
    case ffi::S32:
      return DType::kS32;
    case ffi::PRED:
      return DType::kBool;
    default:
      fail("XLA element type ", static_cast<int>(buffer.element_type()), " is not supported");
  }
}

template <typename T>
T unwrap(ffi::ErrorOr<T> result) {
  if (result.has_error()) fail(result.error().message());
  return *std::move(result);
}

// Runs a handler's body, and reports what it throws.
template <typename Body>
ffi::Error guarded(const char* handler, Body body) {
  try {
    body();
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    return ffi::Error::InvalidArgument(std::string(handler) + ": " + error.what());
  }
}

}  // namespace jq
