// The handlers that each back end defines, and `jaxquant.native` registers with XLA.
#pragma once

#include <nanobind/nanobind.h>

#include "xla/ffi/api/ffi.h"

XLA_FFI_DECLARE_HANDLER_SYMBOL(jaxquant_contraction);
XLA_FFI_DECLARE_HANDLER_SYMBOL(jaxquant_map);
XLA_FFI_DECLARE_HANDLER_SYMBOL(jaxquant_concatenate);
XLA_FFI_DECLARE_HANDLER_SYMBOL(jaxquant_pool);
XLA_FFI_DECLARE_HANDLER_SYMBOL(jaxquant_quantize_dynamic);

namespace jq {

inline void export_handlers(nanobind::module_& module) {
  const auto add = [&](const char* name, XLA_FFI_Handler* handler) {
    module.attr(name) = nanobind::capsule(reinterpret_cast<void*>(handler));
  };
  add("jaxquant_contraction", jaxquant_contraction);
  add("jaxquant_map", jaxquant_map);
  add("jaxquant_concatenate", jaxquant_concatenate);
  add("jaxquant_pool", jaxquant_pool);
  add("jaxquant_quantize_dynamic", jaxquant_quantize_dynamic);
}

}  // namespace jq
