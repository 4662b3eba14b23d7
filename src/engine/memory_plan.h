// Decides, before any weight is read, how much of everything there will be room for.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

#include "core/format_bytes.h"
#include "engine/step.h"

namespace godwit {

inline constexpr int kMaxContext = 1 << 24;
inline constexpr int kMaxCacheTokens = 1 << 30;
inline constexpr int kMaxChunk = 1 << 16;
inline constexpr int kMaxSlots = 1024;
inline constexpr int kMaxDrafts = 15;

enum class NgramPlacement : uint8_t { kAuto, kPinned, kMapped };

/// What is given is kept or refused. What is left out takes a default, which shrinks to fit.
struct PlanOptions {
  Precision precision = Precision::kFast;
  int slots = 1;
  std::optional<int> context;       ///< by default, the trained length
  std::optional<int> cache_tokens;  ///< by default, from one context to one for each slot
  std::optional<int> chunk;
  std::optional<int> drafts;         ///< by default, as many as pay
  int needed_context = 1;            ///< the default context does not shrink below this
  int useful_context = kMaxContext;  ///< nor is it longer than this

  std::optional<size_t> memory_limit;  ///< on the device, with what the driver takes
  bool takes_leeway = false;           ///< see MemoryPlan
  NgramPlacement ngram_table = NgramPlacement::kAuto;
  size_t free_host_bytes = 0;
  bool has_files = false;  ///< in which experts can stay if the host cannot pin them
  KvOptions kv;
};

struct MemoryPlan {
  struct Part {
    std::string_view name;
    size_t bytes;
  };

  Capacity capacity;
  bool pin_ngram_table = false;

  size_t weights = 0;  ///< but for what is offloaded
  size_t expert_cache = 0;
  size_t cache = 0;                ///< pages
  size_t state = 0;                ///< recurrent state, and the tables that describe a step
  size_t scratch = 0;              ///< tensors between ops
  size_t workspace = 0;            ///< memory within ops
  size_t reserve = 0;              ///< left to the driver and the back end
  size_t ngram_table = 0;          ///< on the host, and not part of total()
  size_t offloaded = 0;            ///< experts that are pinned or mapped, nor part of total()
  size_t offloaded_embedding = 0;  ///< pinned too
  size_t available = 0;            ///< on the device
  size_t largest_piece = 0;  ///< of cache, state, scratch and workspace, as they are allocated

  /// The ends of the scratch and the workspace: see Capacity::shares_scratch.
  size_t shared_scratch = 0, shared_workspace = 0;
  /// The reserve is for the worst case. Sooner than refuse, a plan passes `available` by this much.
  size_t leeway = 0;

  /// Those that make up total().
  std::vector<Part> parts() const;
  size_t total() const;
};

/// `model` may be an outline. Throws, with the numbers and the options that would help, if what
/// was asked for cannot fit. See MemoryPlan::leeway.
MemoryPlan plan_memory(const Model& model, const Backend& backend, const PlanOptions& options);

/// Fills in what a plan's capacity takes: its caches, state, scratch and workspace.
void measure_memory(MemoryPlan& plan, const Model& model, const Backend& backend);

/// The longest context that `options` allow, memory aside.
int longest_context(const ModelConfig& config, const PlanOptions& options);

}  // namespace godwit
