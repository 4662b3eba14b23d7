#include "core/thread_pool.h"

#include <sched.h>

#include <algorithm>
#include <utility>

namespace godwit {
namespace {

constexpr int kSpins = 1 << 12;

void relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

template <class T>
void wait_for_change(const std::atomic<T>& value, T old) {
  for (int spin = 0; spin < kSpins; ++spin) {
    if (value.load(std::memory_order_acquire) != old) return;
    relax();
  }
  value.wait(old, std::memory_order_acquire);
}

}  // namespace

int available_cores() {
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof(cores), &cores) == 0) return CPU_COUNT(&cores);
  return std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
}

ThreadPool::ThreadPool(int threads) {
  if (threads <= 0) threads = available_cores();
  for (int thread = 1; thread < threads; ++thread) {
    workers_.emplace_back(&ThreadPool::serve, this, thread);
  }
}

ThreadPool::~ThreadPool() {
  stopping_ = true;
  ++generation_;
  generation_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::run(int64_t count, const void* context, Call call) {
  if (count <= 1 || workers_.empty()) {
    for (int64_t index = 0; index < count; ++index) call(context, index, 0);
    return;
  }
  context_ = context;
  call_ = call;
  count_ = count;
  next_.store(0, std::memory_order_relaxed);
  busy_.store(size() - 1, std::memory_order_relaxed);
  ++generation_;
  generation_.notify_all();
  drain(0);
  while (const int busy = busy_.load(std::memory_order_acquire)) wait_for_change(busy_, busy);
  if (failed_.load(std::memory_order_relaxed)) {
    failed_ = false;
    std::rethrow_exception(std::exchange(failure_, nullptr));
  }
}

void ThreadPool::drain(int thread) {
  try {
    for (int64_t index = next_++; index < count_; index = next_++) call_(context_, index, thread);
  } catch (...) {
    next_ = count_;
    if (!failed_.exchange(true)) failure_ = std::current_exception();
  }
}

void ThreadPool::serve(int thread) {
  for (uint32_t seen = 0;; ++seen) {
    wait_for_change(generation_, seen);
    if (stopping_) return;
    drain(thread);
    if (--busy_ == 0) busy_.notify_one();
  }
}

}  // namespace godwit
