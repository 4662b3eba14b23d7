// Reading one sequence's prompt, a chunk at a time.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>

#include "engine/engine.h"

namespace godwit {

/// The next step of a prompt.
struct Chunk {
  Phase phase;
  int rows;
};

/// A chunk of 64 rows or more ends at a multiple of 64 positions, unless it ends the prompt, and a
/// smaller one never crosses such a multiple, so that results do not depend on where reading
/// started. A chunk of 1 takes the decode phase.
Chunk next_chunk(const Capacity& capacity, size_t position, size_t remaining);

/// Told after each step how many tokens have been fed. Returns false to stop.
using PrefillObserver = std::function<bool(size_t done)>;

/// Appends `prompt` to its sequence a chunk at a time. Returns the token that follows, if it
/// samples and the last chunk was reached.
std::optional<int32_t> prefill(Engine& engine, const Feed& prompt,
                               const PrefillObserver& observer = {});

}  // namespace godwit
