#include "core/thread_pool.h"

#include <sched.h>

#include <algorithm>
#include <chrono>
#include <system_error>
#include <utility>

#include "core/cpu_quota.h"
#include "core/error.h"

namespace godwit {
namespace {

/// Longer than the serial gaps within and between decode steps.
constexpr std::chrono::microseconds kSpinTime{500};
constexpr int kSpinsPerClockReading = 256;

void relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

void wait_for_change(const std::atomic<uint32_t>& value, uint32_t old) {
  const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
  do {
    for (int spin = 0; spin < kSpinsPerClockReading; ++spin) {
      if (value.load(std::memory_order_acquire) != old) return;
      relax();
    }
  } while (std::chrono::steady_clock::now() < deadline);
  value.wait(old);
}

}  // namespace

int available_cores() {
  cpu_set_t cores;
  const int visible = sched_getaffinity(0, sizeof(cores), &cores) == 0
                          ? CPU_COUNT(&cores)
                          : std::max(1, static_cast<int>(std::thread::hardware_concurrency()));
  // A container may see all the host's cores. Threads beyond its quota would spin that away.
  return std::min(visible, cpu_quota().value_or(visible));
}

ThreadPool::ThreadPool(int threads) : stretches_(threads > 0 ? threads : available_cores()) {
  try {
    for (int thread = 1; thread < size(); ++thread) {
      workers_.emplace_back(&ThreadPool::serve, this, thread);
    }
  } catch (const std::system_error& error) {
    stop();
    fail("cannot start {} threads: {}", size(), error.what());
  }
}

ThreadPool::~ThreadPool() { stop(); }

void ThreadPool::stop() {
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
  for (int thread = 0; thread < size(); ++thread) {
    stretches_[thread].next.store(count * thread / size(), std::memory_order_relaxed);
    stretches_[thread].end = count * (thread + 1) / size();
  }
  context_ = context;
  call_ = call;
  gate_ += kOpen;
  ++generation_;
  generation_.notify_all();
  drain(0);
  for (uint32_t inside = gate_ -= kOpen; inside > 0; inside = gate_) wait_for_change(gate_, inside);
  if (failed_.load(std::memory_order_relaxed)) {
    failed_ = false;
    std::rethrow_exception(std::exchange(failure_, nullptr));
  }
}

void ThreadPool::drain(int thread) {
  const void* const context = context_;
  const Call call = call_;
  try {
    for (int i = 0; i < size(); ++i) {
      auto& [next, end] = stretches_[(thread + i) % size()];
      while (next.load(std::memory_order_relaxed) < end) {
        if (const int64_t index = next++; index < end) call(context, index, thread);
      }
    }
  } catch (...) {
    for (auto& [next, end] : stretches_) next = end;
    if (!failed_.exchange(true)) failure_ = std::current_exception();
  }
}

void ThreadPool::serve(int thread) {
  for (uint32_t seen = 0;;) {
    wait_for_change(generation_, seen);
    seen = generation_;
    if (stopping_) return;
    if (++gate_ & kOpen) drain(thread);
    if (--gate_ == 0) gate_.notify_one();
  }
}

}  // namespace godwit
