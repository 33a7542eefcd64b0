// The kernels of each instruction set, and which sets this processor has.
#pragma once

#include <string_view>

#include "common/elementwise/dynamic.h"
#include "common/elementwise/pool.h"
#include "common/problem.h"
#include "cpu/job.h"

namespace jq::cpu {

// Each plans a job for at most `threads` threads, or throws if it cannot take the problem.
struct InstructionSet {
  template <typename T>
  using Planner = std::unique_ptr<Job> (*)(const T& problem, int threads);

  std::string_view name;
  Planner<Problem> gemm, depthwise, narrow, blocks, winograd, exact_winograd;
  Planner<Map> map;
  Planner<Pool> pool;
  Planner<DynamicRows> dynamic;
};

// "scalar" runs the code in common/ that the CUDA kernels are made of, one thread after another.
extern const InstructionSet kAvx512, kAvx2, kNeon, kPortable, kScalar;

// Fastest first.
const std::vector<const InstructionSet*>& available_instruction_sets();

// A kernel is named "<instruction set>_<family>", where "cpu" stands for the fastest set.
struct KernelName {
  explicit KernelName(std::string_view name);

  const InstructionSet* set = nullptr;
  std::string_view family;
};

}  // namespace jq::cpu
