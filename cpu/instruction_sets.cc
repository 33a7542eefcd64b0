#include "cpu/instruction_sets.h"

#include "common/require.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace jq::cpu {
namespace {

using Sets = std::vector<const InstructionSet*>;

#if defined(__x86_64__)

Sets vector_extensions() {
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return {};
  const bool vnni = __builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
                    __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq");
  return vnni ? Sets{&kAvx512, &kAvx2} : Sets{&kAvx2};
}

#elif defined(__aarch64__) && defined(__linux__)

Sets vector_extensions() { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? Sets{&kNeon} : Sets{}; }

#elif defined(__aarch64__) && defined(__APPLE__)

// Every Apple silicon Mac has the dot product.
Sets vector_extensions() { return {&kNeon}; }

#else

Sets vector_extensions() { return {}; }

#endif

}  // namespace

const Sets& available_instruction_sets() {
  static const Sets sets = [] {
    Sets found = vector_extensions();
    found.insert(found.end(), {&kPortable, &kScalar});
    return found;
  }();
  return sets;
}

KernelName::KernelName(std::string_view name) {
  const size_t cut = name.find('_');
  require(cut != name.npos, "no kernel is named ", name);
  const std::string_view prefix = name.substr(0, cut);
  family = name.substr(cut + 1);
  for (const InstructionSet* candidate : available_instruction_sets()) {
    if (!set && (prefix == "cpu" || prefix == candidate->name)) set = candidate;
  }
  require(set, "this processor cannot run the kernel ", name);
}

}  // namespace jq::cpu
