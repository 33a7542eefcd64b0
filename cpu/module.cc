#include <nanobind/nanobind.h>

#include "xla/ffi/api/ffi.h"

XLA_FFI_DECLARE_HANDLER_SYMBOL(jaxquant_contraction);

NB_MODULE(_cpu, module) {
  const auto add = [&](const char* name, XLA_FFI_Handler* handler) {
    module.attr(name) = nanobind::capsule(reinterpret_cast<void*>(handler));
  };
  add("jaxquant_contraction", jaxquant_contraction);
}
