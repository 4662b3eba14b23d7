#include "engine/planner.h"

#include <algorithm>
#include <bit>

#include "core/error.h"
#include "engine/offload/expert_cache.h"
#include "engine/step_runner.h"

namespace godwit {
namespace {

constexpr int kHostChunk = 512;
constexpr int kDeviceChunk = 8192;
/// Offloaded experts cross the link once for each chunk, however long it is.
constexpr int kOffloadChunk = 16384;
constexpr int kShortestDefaultContext = 1024;
constexpr int kComfortableContext = 32768;
/// What a driver takes as it goes: kernel images, and for each layer of each compiled step.
constexpr size_t kImageBytes = size_t{48} << 20;
constexpr size_t kCompiledLayerBytes = size_t{144} << 10;
/// The device's page tables have 8 bytes for every 4 KiB that is pinned.
constexpr size_t kPinnedPerTableByte = 512;
/// For drivers that take more than they tell.
constexpr size_t kLeastReserve = size_t{576} << 20;

/// What else takes memory, a cache of experts lacks, or must fetch again. So by default a step and
/// the pages each take no more than one part in so many of what the weights leave.
constexpr size_t kStepShare = 5;
constexpr size_t kPagesShare = 8;

/// Pinned memory cannot be reclaimed, so an eighth is left for everything else.
size_t pinnable(size_t free_host_bytes) { return free_host_bytes / 8 * 7; }
size_t free_to_pin(size_t bytes) { return ceil_div(bytes, 7) * 8; }

/// Judged by the MLP or the experts, which hold most of any model's weights.
bool shrinks_to_q4_0(const Model& model) {
  const auto shrinks = [](const MatrixShape& matrix) {
    return matrix.cols % block_weights(WeightType::kQ4_0) == 0 &&
           stored_bytes(WeightType::kQ4_0, matrix.cols) < matrix.row_bytes();
  };
  const auto& mlp = model.layers.front().mlp;
  const auto* moe = std::get_if<MoeWeights>(&mlp);
  return moe ? shrinks(moe->routed.up) : shrinks(std::get<SwiGlu<Weight>>(mlp).up);
}

}  // namespace

Planner::Planner(const Model& model, const Backend& backend, const PlanOptions& options, int drafts,
                 ExpertHome home)
    : model_(model),
      backend_(backend),
      options_(options),
      home_(home),
      free_(backend.free_bytes()) {
  base_.capacity = {.numerics = backend.numerics(options.precision),
                    .slots = options.slots,
                    .drafts = drafts,
                    .adapts_drafts = !options.drafts,
                    .draft_head = drafts > 0 && model.draft_head,
                    .kv = options.kv};
  base_.weights = model.sizes.device_bytes - (drafts > 0 ? 0 : model.sizes.draft_head_bytes);
  base_.ngram_table = model.sizes.ngram_table_bytes;
  if (offloads()) offload_experts();
  base_.pin_ngram_table = pins_ngram_table();
  if (backend.is_host() && base_.pin_ngram_table) free_ -= std::min(free_, base_.ngram_table);
  base_.available = std::min(free_, options.memory_limit.value_or(free_));
  if (!backend.is_host()) reserve_for_driver();
}

void Planner::reserve_for_driver() {
  const size_t steps = StepRunner::kMaxCompiledSteps * model_.layers.size() * kCompiledLayerBytes;
  const size_t page_tables = pinned_bytes() / kPinnedPerTableByte;
  const size_t overhead = backend_.overhead_bytes();
  base_.reserve = std::max(kLeastReserve, overhead + kImageBytes + steps + page_tables);

  // The overhead is not free any more, so the card need not find it again. But the least reserve
  // stays free, for the card's other users too.
  const size_t extra = base_.reserve - kLeastReserve;
  const size_t at_most = base_.available + extra;
  free_ += std::min(overhead, extra);
  base_.available = std::min(free_, options_.memory_limit.value_or(free_));
  base_.leeway = at_most - base_.available;
}

size_t Planner::budget() const {
  return base_.available + (options_.takes_leeway ? base_.leeway : 0);
}

size_t Planner::pinned_bytes() const {
  return (home_ == ExpertHome::kPinned ? base_.offloaded : 0) +
         (base_.pin_ngram_table ? base_.ngram_table : 0);
}

/// A decode step reads far more from experts than from the n-gram table, so they are pinned first.
void Planner::offload_experts() {
  const size_t table = options_.ngram_table == NgramPlacement::kPinned ? base_.ngram_table : 0;
  const size_t layers = model_.layers.size() + (base_.capacity.draft_head ? 1 : 0);
  const bool maps = base_.capacity.maps_experts = home_ == ExpertHome::kMapped;
  for (const LayerExperts& layer : std::span(model_.experts).first(layers)) {
    const size_t bytes = layer.bytes() * model_.config.moe.value().experts;
    if (!maps && table + base_.offloaded + bytes > pinnable(options_.free_host_bytes)) break;
    base_.offloaded += bytes;
    ++base_.capacity.offloaded_layers;
  }
  base_.weights -= base_.offloaded;
}

bool Planner::pins_ngram_table() const {
  const size_t table = base_.ngram_table;
  if (table == 0 || options_.ngram_table == NgramPlacement::kMapped) return false;
  const bool is_one_piece = table <= backend_.largest_allocation();
  if (options_.ngram_table == NgramPlacement::kAuto) {
    return !backend_.is_host() && is_one_piece &&
           base_.offloaded + table <= pinnable(options_.free_host_bytes);
  }
  require(is_one_piece,
          "the n-gram table takes {}, and {} pins at most {} at once; use --ngram-table mapped",
          format_bytes(table), backend_.name(), format_bytes(backend_.largest_allocation()));
  require(table <= options_.free_host_bytes,
          "pinning the n-gram table needs {} of host memory, and {} is free; use --ngram-table "
          "mapped",
          format_bytes(table), format_bytes(options_.free_host_bytes));
  return true;
}

size_t Planner::room() const {
  return budget() - std::min(budget(), base_.weights + base_.reserve);
}

ByteRanges Planner::one_page() const {
  StateShape shape = base_.capacity.state_shape();
  shape.pages = 1;
  Pieces counter;
  return page_ranges(place_state(model_.config, shape, counter), 0);
}

/// A plane of the cache is one allocation.
size_t Planner::most_pages() const {
  size_t pages = kMaxCacheTokens / kPageTokens;
  for (const auto plane : one_page()) {
    pages = std::min(pages, backend_.largest_allocation() / plane.size());
  }
  return std::max<size_t>(pages, 1);
}

int Planner::longest() const {
  const int context = longest_context(model_.config, options_);
  if (options_.context) return context;
  int limit = static_cast<int>(most_pages()) * kPageTokens;
  if (offloads() && !options_.cache_tokens) {
    const size_t pages = room() / kPagesShare / std::max<size_t>(total_bytes(one_page()), 1);
    const size_t tokens =
        std::max<size_t>(std::bit_floor(pages) * kPageTokens, kComfortableContext);
    limit = static_cast<int>(std::min<size_t>(limit, tokens));
  }
  return std::min(context, std::max(limit, options_.needed_context));
}

int Planner::shortest() const {
  if (options_.context) return longest();
  return std::min(longest(), std::max(options_.needed_context, kShortestDefaultContext));
}

int Planner::wanted_chunk() const {
  if (options_.chunk) return *options_.chunk;
  const auto is_too_large = [&](int chunk) {
    const MemoryPlan plan = measure(longest(), chunk);
    // Where few experts are cold, a short chunk already hides their copies.
    const size_t cold =
        plan.offloaded - std::min(plan.offloaded, room() - std::min(room(), plan.cache));
    const bool crowds_experts = offloads() && chunk > kDeviceChunk / 4 &&
                                plan.scratch + plan.workspace > std::min(room(), cold) / kStepShare;
    return crowds_experts || !can_allocate(plan);
  };
  int chunk = offloads() ? kOffloadChunk : (backend_.is_host() ? kHostChunk : kDeviceChunk);
  while (chunk > kChunkTokens && is_too_large(chunk)) chunk /= 2;
  return chunk;
}

/// Prefill loses little down to a quarter of its chunk, so that goes before any context does.
int Planner::smallest_good_chunk() const {
  return options_.chunk ? *options_.chunk : std::max(wanted_chunk() / 4, kChunkTokens);
}

MemoryPlan Planner::measure(int context, int chunk) const {
  const int slots = options_.slots;
  MemoryPlan plan = base_;
  plan.capacity.context = context;
  plan.capacity.pages = pages_for(options_.cache_tokens.value_or(context));
  plan.capacity.chunk = static_cast<int>(std::min<int64_t>(chunk, int64_t{slots} * context));
  measure_memory(plan, model_, backend_);
  return plan;
}

bool Planner::can_allocate(const MemoryPlan& plan) const {
  return plan.largest_piece <= backend_.largest_allocation();
}

bool Planner::fits(const MemoryPlan& plan) const {
  return plan.total() <= budget() && can_allocate(plan);
}

bool Planner::fits_comfortably() const {
  return fits(std::clamp(kComfortableContext, shortest(), longest()), smallest_good_chunk());
}

MemoryPlan Planner::plan() const { return with_expert_cache(shrink_to_fit()); }

MemoryPlan Planner::shrink_to_fit() const {
  const int longest = this->longest();
  const int shortest = this->shortest();
  int chunk = wanted_chunk();
  if (!options_.chunk) {
    const int good = smallest_good_chunk();
    while (chunk > good && !fits(longest, chunk)) chunk /= 2;
    while (chunk > kChunkTokens && !fits(shortest, chunk)) chunk /= 2;
  }
  if (fits(longest, chunk)) return with_more_pages(measure(longest, chunk));
  if (!fits(shortest, chunk)) refuse(measure(shortest, chunk));

  int fitting = shortest;
  for (int too_long = longest; too_long - fitting > 1;) {
    const int middle = (fitting + too_long) / 2;
    (fits(middle, chunk) ? fitting : too_long) = middle;
  }
  return measure(fitting, chunk);
}

/// Unless its size is given, the cache grows from one context towards one for each slot. The
/// prefix cache fills it in time, so on the host it leaves half of the room to other programs.
MemoryPlan Planner::with_more_pages(const MemoryPlan& plan) const {
  if (options_.cache_tokens || options_.slots == 1) return plan;
  size_t spare = (budget() - plan.total()) / (backend_.is_host() ? 2 : 1);
  if (offloads()) spare = std::min(spare, std::max(room() / kPagesShare, plan.cache) - plan.cache);
  const size_t pages = plan.capacity.pages;
  const size_t page_bytes = std::max<size_t>(ceil_div(plan.cache, pages), 1);
  const size_t wanted = std::min(pages * options_.slots, most_pages());
  PlanOptions grown = options_;
  grown.cache_tokens = static_cast<int>(std::min(wanted, pages + spare / page_bytes)) * kPageTokens;
  const MemoryPlan larger = Planner(model_, backend_, grown, plan.capacity.drafts, home_)
                                .measure(plan.capacity.context, plan.capacity.chunk);
  return fits(larger) ? larger : plan;
}

bool Planner::can_offload_embedding(size_t bytes) const {
  return home_ == ExpertHome::kPinned && !model_.config.tied_embeddings &&
         pinned_bytes() + bytes <= pinnable(options_.free_host_bytes);
}

MemoryPlan Planner::with_expert_cache(MemoryPlan plan) const {
  Capacity& capacity = plan.capacity;
  if (capacity.offloaded_layers == 0) return plan;
  const auto cache_at_most = [&](int experts) {
    const size_t spare = budget() - plan.total() + plan.expert_cache;
    capacity.cached_experts = experts;
    const std::vector shared = {plan.shared_scratch, plan.shared_workspace};
    while (ExpertCache::bytes(model_, capacity, shared) > spare) --capacity.cached_experts;
  };
  const int experts = model_.config.moe.value().experts;
  cache_at_most(experts);
  // A full cache says that nothing needs offloading, so what follows must not make it full.
  const bool wants_more = capacity.cached_experts < experts - 1;
  // A token reads one row of the embedding, so experts make better use of its room. It moves only
  // once the rest fits, as it passes through the device while loading.
  const size_t embedding = round_up(backend_.packed_bytes(model_.embedding), Arena::kAlignment);
  if (wants_more && can_offload_embedding(embedding)) {
    plan.offloaded_embedding = embedding;
    plan.weights -= embedding;
  }
  if (wants_more && home_ == ExpertHome::kPinned) {
    capacity.shares_scratch = true;
    measure_memory(plan, model_, backend_);
    cache_at_most(experts - 1);
    capacity.shares_scratch = capacity.has_expert_cache();
  }
  measure_memory(plan, model_, backend_);
  return plan;
}

std::optional<size_t> Planner::host_bytes_needed() const {
  PlanOptions options = options_;
  options.free_host_bytes = SIZE_MAX;
  const Planner ample(model_, backend_, options, base_.capacity.drafts, ExpertHome::kPinned);
  const MemoryPlan plan = ample.measure(ample.shortest(), ample.smallest_good_chunk());
  if (!fits(plan)) return std::nullopt;

  // The last layers may stay on the device, in place of a cache.
  size_t kept = 0;
  for (int layer = plan.capacity.offloaded_layers; layer-- > 0;) {
    const size_t bytes = model_.experts[layer].bytes() * model_.config.moe.value().experts;
    if (plan.total() + kept + bytes > plan.available) break;
    kept += bytes;
  }
  const size_t table = options_.ngram_table == NgramPlacement::kPinned ? plan.ngram_table : 0;
  return free_to_pin(table + plan.offloaded - kept);
}

void Planner::refuse(const MemoryPlan& plan) const {
  if (plan.total() <= plan.available) refuse_piece(plan);
  std::string parts;
  for (const auto& [name, bytes] : plan.parts()) {
    parts += fmt::format("{}{} {}", parts.empty() ? "" : ", ", name, format_bytes(bytes));
  }
  fail("a context of {} needs {} ({}), and {} {}; {}{}", plan.capacity.context,
       format_bytes(plan.total()), parts,
       plan.available < free_ ? "--gpu-memory allows" : backend_.name() + " has",
       format_bytes(plan.available), remedy(plan), smaller_cache());
}

void Planner::refuse_piece(const MemoryPlan& plan) const {
  const bool is_step = plan.largest_piece == std::max(plan.scratch, plan.workspace);
  std::string_view remedy = options_.slots > 1 ? "run fewer sequences at once" : "lower --ctx";
  if (static_cast<size_t>(plan.capacity.pages) > most_pages()) {
    remedy = options_.cache_tokens ? "lower --cache-tokens" : "lower --ctx";
  } else if (is_step && plan.capacity.chunk > kChunkTokens) {
    remedy = "lower --chunk";
  }
  fail("a context of {} needs {} in one piece, and {} allocates at most {} at once; {}",
       plan.capacity.context, format_bytes(plan.largest_piece), backend_.name(),
       format_bytes(backend_.largest_allocation()), remedy);
}

/// Names the option behind the largest part that could cover the shortfall.
std::string Planner::remedy(const MemoryPlan& plan) const {
  const size_t shortfall = plan.total() - plan.available;
  const size_t per_step = plan.scratch + plan.workspace;
  const bool batch_sizes_step = options_.slots >= plan.capacity.chunk;
  const size_t step = !batch_sizes_step && plan.capacity.chunk > kChunkTokens ? per_step : 0;
  const size_t slots = options_.slots > 1 ? plan.state + (batch_sizes_step ? per_step : 0) : 0;
  // Block selection makes the workspace grow with the context too.
  const int chunk = plan.capacity.chunk;
  const size_t short_workspace = measure(std::min(plan.capacity.context, chunk), chunk).workspace;
  const size_t length = plan.cache + plan.workspace - std::min(plan.workspace, short_workspace);
  const size_t largest = std::max({length, step, slots});

  const std::string raise = plan.total() <= free_ ? "raise --gpu-memory, or " : "";
  if (plan.capacity.drafts > 0 && Planner(model_, backend_, options_, 0, home_).fits_at_all()) {
    return raise + "lower --draft";
  }
  if (length + step + slots < shortfall) {
    return raise + (shrinks_to_q4_0(model_) ? "use smaller weights, such as with --quantize q4_0"
                                            : "use a smaller model");
  }
  if (largest == step) return raise + "lower --chunk";
  if (largest == slots) return raise + "run fewer sequences at once";
  return raise + (options_.cache_tokens ? "lower --cache-tokens" : "lower --ctx");
}

/// Names the most faithful type of cache that would fit, if there is one.
std::string Planner::smaller_cache() const {
  const int dim = model_.config.attention.head_dim;
  if (!RecordFormat::takes(dim)) return "";
  PlanOptions options = options_;
  for (const KvType type : {KvType::kQ8, KvType::kK4V4, KvType::kK3V2}) {
    options.kv.type = type;
    if (bits_per_element(type, dim) < bits_per_element(options_.kv.type, dim) &&
        Planner(model_, backend_, options, base_.capacity.drafts, home_).fits_at_all()) {
      return fmt::format("; it would fit with --kv {}", name_of(type));
    }
  }
  return "";
}

}  // namespace godwit
