#pragma once

#include <atomic>
#include <cstdint>
#include <exception>
#include <thread>
#include <vector>

namespace godwit {

/// Cores that this process may use.
int available_cores();

/// Runs loops on a fixed set of threads, the caller's included. Idle workers spin briefly before
/// they sleep, since a decode step starts hundreds of loops that each last microseconds.
class ThreadPool {
 public:
  /// 0 means every available core.
  explicit ThreadPool(int threads = 0);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  int size() const { return static_cast<int>(workers_.size()) + 1; }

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

  void run(int64_t count, const void* context, Call call);
  void drain(int thread);
  void serve(int thread);

  std::vector<std::thread> workers_;
  const void* context_ = nullptr;
  Call call_ = nullptr;
  int64_t count_ = 0;
  bool stopping_ = false;
  std::atomic<bool> failed_ = false;
  std::exception_ptr failure_;
  alignas(64) std::atomic<uint32_t> generation_ = 0;
  alignas(64) std::atomic<int64_t> next_ = 0;
  alignas(64) std::atomic<int> busy_ = 0;
};

}  // namespace godwit
