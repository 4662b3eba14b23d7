// The boundary between the back end and the kernels that are built for each instruction set.
#pragma once

#include <functional>

#include "core/thread_pool.h"
#include "ops/program.h"

namespace godwit::cpu {

/// An op bound to its threads and workspace. Running it allocates nothing.
using Kernel = std::function<void()>;

template <class T>
struct PerThread {
  T* first;
  size_t stride;

  T* operator[](int thread) const { return first + thread * stride; }
};

/// What an op may claim while it is planned.
struct Planner {
  ThreadPool* pool;
  Arena workspace;

  template <class T = float>
  T* take(size_t rows, size_t cols = 1) {
    return workspace.take<T>(rows * cols);
  }

  template <class T = float>
  PerThread<T> take_per_thread(size_t count) {
    const size_t stride = round_up(count, Arena::kAlignment / sizeof(T));
    return {take<T>(pool->size(), stride), stride};
  }
};

using PlanOp = Kernel(const Op& op, Planner& planner);

// clang-format off
namespace portable { PlanOp plan_op; }
namespace avx2 { PlanOp plan_op; }
namespace avx512 { PlanOp plan_op; }
namespace neon { PlanOp plan_op; }
// clang-format on

}  // namespace godwit::cpu
