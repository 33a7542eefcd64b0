// Runs a job on XLA's thread pool.
#pragma once

#include "common/ffi.h"
#include "cpu/job.h"

namespace jq::cpu {

// The calling thread works too. The result is pending only if another thread is slow to finish.
ffi::Future run(ffi::ThreadPool& pool, std::unique_ptr<Job> job);

ffi::Future failed(ffi::Error error);

// The body of a handler: `plan(threads)` checks the call and returns its job.
template <typename Plan>
ffi::Future handle(const char* handler, ffi::ThreadPool& pool, Plan plan) {
  std::unique_ptr<Job> job;
  ffi::Error error = guarded(handler, [&] { job = plan(std::max<int>(pool.num_threads(), 1)); });
  return error.failure() ? failed(std::move(error)) : run(pool, std::move(job));
}

}  // namespace jq::cpu
