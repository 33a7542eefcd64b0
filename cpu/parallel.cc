#include "cpu/parallel.h"

#include <chrono>

namespace jq::cpu {
namespace {

// Waiting this long for tasks that are under way costs less than resuming on another thread.
constexpr std::chrono::microseconds kPatience{100};

// Helpers share this, and may first look at it after the call has ended. They touch the call's
// buffers only while they hold a task.
class Run {
 public:
  explicit Run(std::unique_ptr<Job> job)
      : job_(std::move(job)),
        ranges_(job_->tasks, std::clamp<int64_t>(job_->tasks, 1, job_->threads)),
        pending_(job_->tasks + 1) {}

  int threads() const { return ranges_.count(); }
  ffi::Future future() { return ffi::Future(promise_); }

  void help(int thread) {
    if (const int64_t done = work(thread)) retire(done);
  }

  // The caller's share of `pending_` keeps the promise for it to fulfil, unless it runs out of
  // patience.
  void lead() {
    pending_ -= work(0);
    if (pending_ > 1) {
      const auto deadline = std::chrono::steady_clock::now() + kPatience;
      while (pending_ > 1 && std::chrono::steady_clock::now() < deadline) continue;
    }
    retire(1);
  }

 private:
  int64_t work(int thread) {
    std::unique_ptr<Worker> worker;
    int64_t done = 0;
    for (int range = thread; range < thread + threads(); ++range) {
      for (int64_t task; (task = ranges_.claim(range)) >= 0; ++done) {
        try {
          if (!worker) worker = job_->worker();
          worker->run(task);
        } catch (const std::bad_alloc&) {
          out_of_memory_ = true;
        }
      }
    }
    return done;
  }

  void retire(int64_t count) {
    if (pending_.fetch_sub(count) != count) return;
    if (!out_of_memory_) return promise_.SetAvailable();
    promise_.SetError({ffi::ErrorCode::kResourceExhausted, "jaxquant: no memory for a tile"});
  }

  std::unique_ptr<Job> job_;
  TaskRanges ranges_;
  std::atomic<int64_t> pending_;
  std::atomic<bool> out_of_memory_ = false;
  ffi::Promise promise_;
};

}  // namespace

ffi::Future run(ffi::ThreadPool& pool, std::unique_ptr<Job> job) {
  const auto shared = std::make_shared<Run>(std::move(job));
  ffi::Future future = shared->future();
  for (int thread = 1; thread < shared->threads(); ++thread) {
    pool.Schedule([shared, thread] { shared->help(thread); });
  }
  shared->lead();
  return future;
}

ffi::Future failed(ffi::Error error) {
  ffi::Promise promise;
  ffi::Future future(promise);
  promise.SetError(std::move(error));
  return future;
}

}  // namespace jq::cpu
