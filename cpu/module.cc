#include <nanobind/nanobind.h>

#include "cpu/instruction_sets.h"
#include "xla/ffi/api/ffi.h"

XLA_FFI_DECLARE_HANDLER_SYMBOL(jaxquant_contraction);
XLA_FFI_DECLARE_HANDLER_SYMBOL(jaxquant_map);
XLA_FFI_DECLARE_HANDLER_SYMBOL(jaxquant_concatenate);
XLA_FFI_DECLARE_HANDLER_SYMBOL(jaxquant_pool);
XLA_FFI_DECLARE_HANDLER_SYMBOL(jaxquant_quantize_dynamic);

NB_MODULE(_cpu, module) {
  const auto add = [&](const char* name, XLA_FFI_Handler* handler) {
    module.attr(name) = nanobind::capsule(reinterpret_cast<void*>(handler));
  };
  add("jaxquant_contraction", jaxquant_contraction);
  add("jaxquant_map", jaxquant_map);
  add("jaxquant_concatenate", jaxquant_concatenate);
  add("jaxquant_pool", jaxquant_pool);
  add("jaxquant_quantize_dynamic", jaxquant_quantize_dynamic);
  module.def("instruction_sets", [] {
    nanobind::list names;
    for (const auto* set : jq::cpu::available_instruction_sets()) {
      names.append(nanobind::str(set->name.data(), set->name.size()));
    }
    return names;
  });
}
