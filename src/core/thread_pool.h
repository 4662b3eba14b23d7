#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <thread>
#include <vector>

namespace godwit {

/// Cores that this process may use.
int available_cores();

/// Runs loops on a fixed set of threads, the caller's included. Each thread starts on its own
/// stretch of the indices, so that it streams through adjacent memory, and then helps the others. A
/// loop never waits for a thread that has not joined it. Idle workers spin briefly before they
/// sleep, since a decode step starts hundreds of loops that each last microseconds.
class ThreadPool {
 public:
  /// 0 means every available core.
  explicit ThreadPool(int threads = 0);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  int size() const { return static_cast<int>(stretches_.size()); }

  /// Calls `task(index, thread)` for each index below `count`, with `thread` below size(), and
  /// rethrows the first exception. Allocates nothing. Not reentrant.
  template <class Task>
  void for_each(int64_t count, const Task& task) {
    run(count, &task, [](const void* context, int64_t index, int thread) {
      (*static_cast<const Task*>(context))(index, thread);
    });
  }

 private:
  using Call = void (*)(const void* context, int64_t index, int thread);

  struct alignas(64) Stretch {
    std::atomic<int64_t> next = 0;
    int64_t end = 0;
  };

  /// In `gate_`, whose other bits count the workers inside the current loop.
  static constexpr uint32_t kOpen = 1u << 31;

  void run(int64_t count, const void* context, Call call);
  void drain(int thread);
  void serve(int thread);
  void stop();

  std::vector<Stretch> stretches_;
  std::vector<std::thread> workers_;
  std::atomic<bool> stopping_ = false;
  std::atomic<bool> failed_ = false;
  std::exception_ptr failure_;
  // One cache line tells a worker all about a new loop.
  alignas(64) std::atomic<uint32_t> generation_ = 0;
  std::atomic<uint32_t> gate_ = 0;
  const void* context_ = nullptr;
  Call call_ = nullptr;
};

}  // namespace godwit
