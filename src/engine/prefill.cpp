#include "engine/prefill.h"

#include <algorithm>

namespace godwit {

Chunk next_chunk(const Capacity& capacity, size_t position, size_t remaining) {
  size_t rows = std::min<size_t>(remaining, capacity.chunk);
  if (capacity.chunk < kChunkTokens) {
    rows = std::min(rows, kChunkTokens - position % kChunkTokens);
  } else if (rows < remaining) {
    rows -= (position + rows) % kChunkTokens;
  }
  return {capacity.chunk == 1 ? Phase::kDecode : Phase::kPrefill, static_cast<int>(rows)};
}

std::optional<int32_t> prefill(Engine& engine, const Feed& prompt,
                               const PrefillObserver& observer) {
  const size_t start = engine.sequences().tokens(prompt.slot).size();
  const size_t total = prompt.tokens.size();
  std::optional<int32_t> next;
  for (size_t done = 0; done < total;) {
    const auto [phase, rows] = next_chunk(engine.capacity(), start + done, total - done);
    const Feed feed{prompt.slot, prompt.tokens.subspan(done, rows),
                    prompt.sample && done + rows == total};
    const std::span<const int32_t> sampled = engine.step(phase, {&feed, 1});
    if (feed.sample) next = sampled[0];
    done += rows;
    if (observer && !observer(done)) break;
  }
  return next;
}

}  // namespace godwit
