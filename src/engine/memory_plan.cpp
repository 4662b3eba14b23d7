#include "engine/memory_plan.h"

#include <algorithm>

#include "core/error.h"
#include "engine/offload/expert_cache.h"
#include "engine/planner.h"
#include "models/kv_basis.h"

namespace godwit {
namespace {

/// With their first token, seven drafts fill the tensor cores' narrow side. Three give most of the
/// gain. In a larger batch, drafts take more time than they save.
constexpr int kRoomyDrafts = 7;
constexpr int kTightDrafts = 3;
constexpr int kMaxDraftingSlots = 8;

void require_count(std::string_view name, int count, int limit) {
  require(count >= 1 && count <= limit, "{} must be from 1 to {}, not {}", name, limit, count);
}

Planner with_best_drafts(const Model& model, const Backend& backend, const PlanOptions& options,
                         ExpertHome home) {
  const auto with = [&](int drafts) { return Planner(model, backend, options, drafts, home); };
  if (options.drafts || options.slots > kMaxDraftingSlots) return with(options.drafts.value_or(0));
  // Every draft brings experts of its own across the link.
  if (home == ExpertHome::kDevice && with(kRoomyDrafts).fits_everything())
    return with(kRoomyDrafts);
  return with(with(kTightDrafts).fits_at_all() ? kTightDrafts : 0);
}

/// The page cache should have room for one layer's experts at least.
bool can_map_experts(const Model& model, const PlanOptions& options) {
  const size_t layer_bytes = model.experts.front().bytes() * model.config.moe.value().experts;
  return options.has_files && options.free_host_bytes >= layer_bytes;
}

MemoryPlan plan_offload(const Planner& planner, size_t free_host_bytes) {
  try {
    return planner.plan();
  } catch (const Error& error) {
    const std::optional<size_t> needed = planner.host_bytes_needed();
    if (!needed) throw;
    fail("{}; with experts offloaded it would fit, given {} of free host memory, and there is {}",
         error.what(), format_bytes(*needed), format_bytes(free_host_bytes));
  }
}

MemoryPlan best_plan(const Model& model, const Backend& backend, const PlanOptions& options) {
  const Planner resident = with_best_drafts(model, backend, options, ExpertHome::kDevice);
  const bool can_offload = !backend.is_host() && !model.experts.empty();
  if (!can_offload || resident.fits_comfortably()) return resident.plan();
  const Planner offloaded = with_best_drafts(model, backend, options, ExpertHome::kPinned);
  if (!offloaded.fits_comfortably() && resident.fits_at_all()) return resident.plan();
  if (!offloaded.fits_at_all() && can_map_experts(model, options)) {
    const Planner mapped = with_best_drafts(model, backend, options, ExpertHome::kMapped);
    if (mapped.fits_at_all()) return mapped.plan();
  }
  const MemoryPlan plan = plan_offload(offloaded, options.free_host_bytes);
  // A smaller chunk may have made room for every expert.
  if (plan.capacity.cached_experts == model.config.moe.value().experts) return resident.plan();
  if (options.drafts || plan.offloaded == 0) return plan;
  // Drafts that were not asked for are no reason to offload.
  const Planner undrafted(model, backend, options, 0);
  return undrafted.fits_comfortably() ? undrafted.plan() : plan;
}

std::optional<MemoryPlan> plan_with_leeway(const Model& model, const Backend& backend,
                                           PlanOptions options) {
  if (backend.is_host()) return std::nullopt;
  options.takes_leeway = true;
  try {
    return best_plan(model, backend, options);
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace

std::vector<MemoryPlan::Part> MemoryPlan::parts() const {
  std::vector<Part> all = {
      {"weights", weights}, {"expert cache", expert_cache}, {"cache", cache},    {"state", state},
      {"scratch", scratch}, {"workspace", workspace},       {"reserve", reserve}};
  std::erase_if(all, [](const Part& part) { return part.bytes == 0; });
  return all;
}

size_t MemoryPlan::total() const {
  size_t sum = 0;
  for (const Part& part : parts()) sum += part.bytes;
  return sum;
}

MemoryPlan plan_memory(const Model& model, const Backend& backend, const PlanOptions& options) {
  const int context = longest_context(model.config, options);
  const int cache_tokens = options.cache_tokens.value_or(context);
  require_count("the number of sequences", options.slots, kMaxSlots);
  require_count("--ctx", context, kMaxContext);
  require_count("--cache-tokens", cache_tokens, kMaxCacheTokens);
  require_count("--chunk", options.chunk.value_or(1), kMaxChunk);
  require(context <= cache_tokens,
          "a context of {} does not fit in a cache of {} tokens; raise --cache-tokens", context,
          cache_tokens);
  require_kv_type(model.config, options.kv.type);
  require(options.kv.window >= 0 && options.kv.window <= KvOptions::kMaxWindow,
          "--kv-window must be from 0 to {}, not {}", KvOptions::kMaxWindow, options.kv.window);
  if (options.drafts) {
    require(*options.drafts >= 0 && *options.drafts <= kMaxDrafts,
            "--draft must be from 0 to {}, not {}", kMaxDrafts, *options.drafts);
  }

  try {
    return best_plan(model, backend, options);
  } catch (const Error&) {
    const std::optional<MemoryPlan> larger = plan_with_leeway(model, backend, options);
    if (!larger) throw;
    return *larger;
  }
}

void measure_memory(MemoryPlan& plan, const Model& model, const Backend& backend) {
  Pieces cache;
  StateShape pages_alone = plan.capacity.state_shape();
  pages_alone.slots = 0;
  place_state(model.config, pages_alone, cache);
  Pieces lasting(backend.largest_allocation());
  const StepMemory memory(model, plan.capacity, lasting);
  plan.cache = cache.used();
  plan.state = lasting.used() - plan.cache;

  size_t decode_scratch = 0;
  size_t decode_workspace = 0;
  for (const StepShape& shape : plan.capacity.largest_steps()) {
    const Program program = memory.record(shape, Arena()).program;
    const size_t workspace = backend.workspace_bytes(program.ops());
    plan.scratch = std::max(plan.scratch, program.scratch_bytes());
    plan.workspace = std::max(plan.workspace, workspace);
    if (shape.phase != Phase::kDecode) continue;
    decode_scratch = std::max(decode_scratch, program.scratch_bytes());
    decode_workspace = std::max(decode_workspace, round_up(workspace, Arena::kAlignment));
  }
  const auto shared = [&](size_t all, size_t decoding) {
    return plan.capacity.shares_scratch ? all - std::min(all, decoding) : 0;
  };
  plan.shared_scratch = shared(plan.scratch, decode_scratch);
  plan.shared_workspace = shared(plan.workspace, decode_workspace);
  plan.expert_cache =
      ExpertCache::bytes(model, plan.capacity, {plan.shared_scratch, plan.shared_workspace});
  plan.largest_piece = std::max({lasting.largest_piece(), plan.scratch, plan.workspace});
}

int longest_context(const ModelConfig& config, const PlanOptions& options) {
  if (options.context) return *options.context;
  return static_cast<int>(
      std::min<int64_t>({config.trained_context, options.useful_context,
                         options.cache_tokens.value_or(kMaxContext), kMaxContext}));
}

}  // namespace godwit
