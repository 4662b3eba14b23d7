#pragma once

#include <cstdint>
#include <functional>
#include <span>

#include "core/progress.h"
#include "core/thread_pool.h"
#include "engine/engine.h"

namespace godwit {

struct Perplexity {
  double value = 0;
  int64_t scored = 0;
  int64_t windows = 0;
};

/// Given whole rows of logits, one for every token, in order.
using LogitSink = std::function<void(std::span<const float> rows)>;

/// Cuts `tokens` into windows as long as the context. Each starts from empty state in slot 0, and
/// all its tokens but the first are scored. With none scored, the value is NaN.
Perplexity measure_perplexity(Engine& engine, std::span<const int32_t> tokens, ThreadPool& pool,
                              const LogitSink& sink = {}, const Progress& progress = {});

}  // namespace godwit
