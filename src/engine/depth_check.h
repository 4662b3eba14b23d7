// Compares selection and attention with the scalar references, at a depth that only a real prefill
// reaches.
#pragma once

#include "core/thread_pool.h"
#include "engine/engine.h"
#include "engine/layer_check.h"

namespace godwit {

struct DepthCheck {
  Phase phase = Phase::kDecode;
  int position = 0;
  double error = 0;  ///< the largest |fast - reference| / |reference| of a head's output
  Agreement blocks;
};

/// Replays the engine's latest step, which spoils its recurrent state, and checks the last row in
/// the first and the last layer with attention. The references read the engine's own cache.
DepthCheck check_latest_step(Engine& engine, ThreadPool& pool);

/// Throws if the error reaches 2%, or if less than 90% of the blocks are the reference's.
void require_accurate(const DepthCheck& check);

}  // namespace godwit
