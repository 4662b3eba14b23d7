// Times the steps that generation takes, on tokens that give caches and routing no easy ride.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "core/progress.h"
#include "engine/depth_check.h"
#include "engine/profile.h"
#include "engine/routing_spread.h"

namespace godwit {

struct BenchmarkOptions {
  int prefill_tokens = 0;  ///< in one sequence; 0 leaves prefill out
  int decode_tokens = 0;   ///< in each sequence; 0 leaves decoding out
  std::vector<int> depths = {0};
  int batch = 1;
  int drafts = 0;  ///< above 0, `decode_tokens` cycles of drafting and verifying are timed too
  int warm_ups = 1;
  int repeats = 1;
  Sampler sampler;
  bool skew = false;  ///< see Offload::impose_skew
  bool profile = false;
  ThreadPool* checkers = nullptr;  ///< if set, each phase is checked at each depth
  std::optional<Ceilings> ceilings;

  /// The longest that the first sequence gets.
  int64_t context() const;
  /// The cache that the other sequences need besides.
  int64_t extra_cache_tokens() const;
  /// How far decoding goes past the depth.
  int decode_reach() const { return decode_tokens + (drafts > 0 ? 1 + drafts : 0); }
};

/// Median rates in tokens a second. Both start with exactly `depth` tokens in each sequence.
struct Rates {
  int depth = 0;
  std::optional<double> prefill;
  std::optional<double> decode;  ///< of the whole batch
  std::optional<double> draft_cycle_ms;
  /// In plain decoding with a cache of experts. The bytes are of misses and of moves.
  std::optional<double> expert_hit_rate, link_bytes_per_token;
  std::optional<Profile> prefill_profile, decode_profile, verify_profile;  ///< of the first step
  std::vector<DepthCheck> checks;
};

/// Bytes a second, when pinned memory is copied to the device in blocks of at most `room` bytes.
double measure_link(Backend& backend, size_t room);

/// Reports each depth in ascending order. `progress` follows the prefill that leads to a depth.
void run_benchmark(Engine& engine, const BenchmarkOptions& options,
                   const std::function<void(const Rates&)>& report, const Progress& progress = {});

}  // namespace godwit
