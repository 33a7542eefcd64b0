#include <nanobind/nanobind.h>

#include "common/handlers.h"
#include "cpu/instruction_sets.h"

NB_MODULE(_cpu, module) {
  jq::export_handlers(module);
  module.def("instruction_sets", [] {
    nanobind::list names;
    for (const auto* set : jq::cpu::available_instruction_sets()) {
      names.append(nanobind::str(set->name.data(), set->name.size()));
    }
    return names;
  });
}
