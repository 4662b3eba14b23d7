// Compares the fast path with f32 at a model's real widths, which small models never reach.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "core/progress.h"
#include "core/thread_pool.h"
#include "engine/memory_plan.h"

namespace godwit {

inline constexpr int kCheckedPrefillRows = 8192;
/// The context that the check needs for that many rows and the decode steps after them.
inline constexpr int kCheckedContext = kCheckedPrefillRows + 3;

inline constexpr double kMaxCheckedError = 0.02;
inline constexpr double kMinAgreement = 0.9;

/// How many of the fast path's choices f32 also made.
struct Agreement {
  int64_t same = 0;
  int64_t total = 0;

  double share() const {
    return total > 0 ? static_cast<double>(same) / static_cast<double>(total) : 1;
  }
  Agreement& operator+=(const Agreement& other) {
    same += other.same;
    total += other.total;
    return *this;
  }
};

/// The largest relative error over layers.
struct LayerError {
  double value = 0;
  int layer = 0;
};

/// Errors are |fast - f32| / |f32| in the Euclidean norm, of what a layer adds to its input.
struct CheckedStep {
  Phase phase = Phase::kDecode;
  int rows = 0;
  int sequences = 0;
  LayerError error;      ///< of all rows together
  LayerError row_error;  ///< of the worst row
  double logits_error = 0;
  Agreement experts, blocks;
};

/// Runs each layer both ways on the same input, experts and blocks: a long prefill, a prefill of
/// many short sequences, then decode steps of 1, 4 and 32 rows that continue them. It holds one
/// layer's state at a time, in the memory that `plan` leaves for an engine not yet made.
std::vector<CheckedStep> check_layers(Backend& backend, const Model& model, const MemoryPlan& plan,
                                      ThreadPool& pool, const Progress& progress = {});

/// Throws if an error reaches 2%, or 25% in one row, or if in either phase the two ways agree on
/// less than 90% of their choices.
void require_accurate(std::span<const CheckedStep> steps);

}  // namespace godwit
