// A kernel's work as numbered tasks, which any threads may run in any order.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <new>
#include <vector>

namespace jq::cpu {

constexpr int kCacheLine = 64;

// Each thread starts on a range of its own, so that it meets the same data in every call, and then
// helps with the others. A thread that wakes late therefore delays nothing.
class TaskRanges {
 public:
  TaskRanges(int64_t tasks, int threads) : ranges_(threads) {
    for (int i = 0; i < threads; ++i) {
      ranges_[i].next = tasks * i / threads;
      ranges_[i].end = tasks * (i + 1) / threads;
    }
  }

  int count() const { return ranges_.size(); }

  // The next task of a range, or -1.
  int64_t claim(int index) {
    Range& range = ranges_[index % count()];
    const int64_t task = range.next.fetch_add(1, std::memory_order_relaxed);
    return task < range.end ? task : -1;
  }

 private:
  struct alignas(kCacheLine) Range {
    std::atomic<int64_t> next;
    int64_t end;
  };
  std::vector<Range> ranges_;
};

// One thread's state during a job.
class Worker {
 public:
  virtual ~Worker() = default;
  virtual void run(int64_t task) = 0;
};

// Its results never depend on how many threads it was planned for, or on who runs which task.
class Job {
 public:
  virtual ~Job() = default;
  virtual std::unique_ptr<Worker> worker() const = 0;

  int64_t tasks = 0;
  int threads = 1;

 protected:
  // Uses as many threads as repay waking them, given a rough count of one core's cycles.
  void choose_threads(double cycles, int available) {
    constexpr double kCyclesPerThread = 30'000;
    threads = static_cast<int>(std::clamp<double>(cycles / kCyclesPerThread, 1, available));
  }

  // Enough that threads end close together.
  int64_t wanted_tasks() const { return threads == 1 ? 1 : 12 * threads; }
};

// A job over `count` independent items, where `body(begin, end)` needs no state between tasks.
template <typename Body>
class RangeJob final : public Job {
 public:
  RangeJob(int64_t count, double cycles, int available, Body body)
      : count_(count), body_(std::move(body)) {
    choose_threads(cycles, available);
    share_ = count / wanted_tasks() + (count % wanted_tasks() != 0);
    tasks = count ? (count + share_ - 1) / share_ : 0;
  }

  std::unique_ptr<Worker> worker() const override { return std::make_unique<Runner>(*this); }

 private:
  struct Runner final : Worker {
    explicit Runner(const RangeJob& job) : job(job) {}
    void run(int64_t task) override {
      job.body_(task * job.share_, std::min((task + 1) * job.share_, job.count_));
    }
    const RangeJob& job;
  };

  int64_t count_, share_;
  Body body_;
};

template <typename Body>
std::unique_ptr<Job> range_job(int64_t count, double cycles, int available, Body body) {
  return std::make_unique<RangeJob<Body>>(count, cycles, available, std::move(body));
}

// Uninitialized memory that starts on a cache line.
template <typename T>
class Scratch {
 public:
  explicit Scratch(int64_t count)
      : data_(static_cast<T*>(operator new(count * sizeof(T), std::align_val_t{kCacheLine}))) {}
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() { operator delete(data_, std::align_val_t{kCacheLine}); }

  T* data() const { return data_; }
  T& operator[](int64_t index) const { return data_[index]; }

 private:
  T* data_;
};

}  // namespace jq::cpu
