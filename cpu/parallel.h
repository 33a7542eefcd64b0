// Splits a range over XLA's thread pool.
#pragma once

#include <algorithm>

#include "common/ffi.h"

namespace jq {

// Runs `body(begin, end)` over [0, count), in pieces of at least `grain`. The body is copied and
// may outlive the handler, because a handler must never block on the pool.
template <typename Body>
ffi::Future parallel_for(ffi::ThreadPool& pool, int64_t count, int64_t grain, Body body) {
  const int64_t threads = std::max<int64_t>(pool.num_threads(), 1);
  const int64_t pieces = std::clamp<int64_t>(count / grain, 1, threads);
  ffi::CountDownPromise done(pieces);
  ffi::Future future(done);
  const auto run = [=](int64_t piece) mutable {
    body(count * piece / pieces, count * (piece + 1) / pieces);
    done.CountDown();
  };
  for (int64_t piece = 1; piece < pieces; ++piece) {
    pool.Schedule([run = run, piece]() mutable { run(piece); });
  }
  auto own = run;
  own(0);
  return future;
}

inline ffi::Future failed(ffi::Error error) {
  ffi::Promise promise;
  ffi::Future future(promise);
  promise.SetError(std::move(error));
  return future;
}

}  // namespace jq
