#pragma once

#include "common/problem.h"
#include "cuda/runtime.h"

namespace jq {

void launch_direct(const Problem& problem, cudaStream_t stream);

}  // namespace jq
