#include "engine/offload/offload.h"

#include <algorithm>
#include <utility>

namespace godwit {
namespace {

/// A prefill kernel reads an expert again for each tile of its rows. Below this many rows on
/// average, few experts have a second tile, and reading across the link is as good as staging.
constexpr int kStagedRowsPerExpert = 8;

/// From this many on, few experts go unchosen, and copying them all ahead of the router gains more
/// in overlap than it wastes.
constexpr int kStreamedRowsPerExpert = 64;

/// A step in parts, each of which but the last ends where an offloaded layer has been routed.
struct StepParts {
  struct Part {
    std::unique_ptr<Executable> executable;
    int layer;
    Tensor ids;
  };

  std::vector<Part> routed;
  std::unique_ptr<Executable> rest;

  StepParts(Backend& backend, const ExpertCache& cache, std::span<const Op> ops, void* workspace) {
    auto first = ops.begin();
    for (auto op = first; op != ops.end(); ++op) {
      const auto* experts = std::get_if<Experts>(&*op);
      const int layer = experts ? cache.layer_of(experts->routed) : -1;
      if (layer < 0) continue;
      routed.push_back({backend.compile({first, op}, workspace), layer, experts->ids});
      first = op;
    }
    rest = backend.compile({first, ops.end()}, workspace);
  }
};

/// Waits after each router, while the experts that it chose are brought over.
class StagedStep final : public Executable {
 public:
  StagedStep(Backend& backend, ExpertCache& cache, std::span<const Op> ops, void* workspace)
      : backend_(backend), cache_(cache), parts_(backend, cache, ops, workspace) {}

  void run() override {
    for (const auto& [executable, layer, ids] : parts_.routed) {
      executable->run();
      ids_.resize(size_t{1} * ids.rows * ids.cols);
      backend_.download(ids_.data(), ids.data, ids.bytes());
      cache_.stage(layer, ids_);
    }
    parts_.rest->run();
    cache_.unstage();
  }

 private:
  Backend& backend_;
  ExpertCache& cache_;
  StepParts parts_;
  std::vector<int32_t> ids_;
};

/// Copies a layer's experts during the part that leads up to them.
class StreamedStep final : public Executable {
 public:
  StreamedStep(Backend& backend, ExpertCache& cache, std::span<const Op> ops, void* workspace)
      : backend_(backend), cache_(cache), parts_(backend, cache, ops, workspace) {}

  void run() override {
    for (const StepParts::Part& part : parts_.routed) {
      backend_.join_copies();
      part.executable->run();  // first, since asking for so many copies takes a while
      cache_.stream(part.layer);
    }
    backend_.join_copies();
    parts_.rest->run();
    cache_.unstage();
  }

 private:
  Backend& backend_;
  ExpertCache& cache_;
  StepParts parts_;
};

}  // namespace

Offload::Offload(Backend& backend, const Model& model, const Capacity& capacity, int32_t* routed)
    : backend_(backend),
      model_(model),
      moe_(model.config.moe.value()),
      cached_(capacity.cached_experts),
      routed_(routed),
      cache_(backend, model, capacity) {}

void Offload::impose_skew() {
  skew_.emplace(cache_.layers(), moe_.experts, moe_.experts_used, cached_);
}

void Offload::adapt(const StepShape& shape, std::span<Op> ops) const {
  Route* route = nullptr;
  for (Op& op : ops) {
    if (auto* found = std::get_if<Route>(&op)) route = found;
    auto* experts = std::get_if<Experts>(&op);
    const int layer = experts ? cache_.layer_of(experts->routed) : -1;
    if (layer < 0) continue;
    cache_.redirect(layer, experts->routed);
    if (shape.phase != Phase::kDecode) continue;
    experts->ids.data = routed_ + first_id(shape, layer);
    if (!skew_) route->ids = experts->ids;
  }
}

std::unique_ptr<Executable> Offload::compile(const StepShape& shape, std::span<const Op> ops,
                                             void* workspace) {
  const bool is_prompt = shape.phase == Phase::kPrefill && shape.pass == Pass::kTrunk;
  const int rows_per_expert = is_prompt ? shape.rows * moe_.experts_used / moe_.experts : 0;
  if (rows_per_expert < kStagedRowsPerExpert) return compile(ops, workspace);
  if (rows_per_expert >= kStreamedRowsPerExpert && cache_.can_stream()) {
    return std::make_unique<StreamedStep>(backend_, cache_, ops, workspace);
  }
  return std::make_unique<StagedStep>(backend_, cache_, ops, workspace);
}

std::unique_ptr<Executable> Offload::compile(std::span<const Op> ops, void* workspace) {
  if (!cache_.is_mapped()) return backend_.compile(ops, workspace);
  return std::make_unique<StagedStep>(backend_, cache_, ops, workspace);
}

void Offload::prepare(const StepShape& shape) {
  cache_.mend();
  const auto [first, end] = kept_layers(shape);
  unlearned_ = first < end ? std::optional(shape) : std::nullopt;
  if (!skew_ || !unlearned_) return;
  imposed_.resize(ids_to_learn());
  for (int layer = first; layer < end; ++layer) {
    skew_->draw(layer, std::span(imposed_).subspan(first_id(shape, layer),
                                                   size_t{1} * shape.rows * moe_.experts_used));
  }
  backend_.upload(routed_, imposed_.data(), imposed_.size() * sizeof(int32_t));
}

size_t Offload::ids_to_learn() const {
  return unlearned_ ? first_id(*unlearned_, kept_layers(*unlearned_).end) : 0;
}

void Offload::learn(std::span<const int32_t> routed) {
  const StepShape shape = std::exchange(unlearned_, std::nullopt).value();
  const auto [first, end] = kept_layers(shape);
  for (int layer = first; layer < end; ++layer) {
    cache_.note(layer,
                routed.subspan(first_id(shape, layer), size_t{1} * shape.rows * moe_.experts_used));
  }
  if (shape.pass == Pass::kTrunk) cache_.end_step();
}

Offload::LayerRange Offload::kept_layers(const StepShape& shape) const {
  if (shape.phase != Phase::kDecode || shape.pass == Pass::kLogits) return {};
  const int trunk = std::min<int>(cache_.layers(), model_.layers.size());
  if (shape.pass == Pass::kTrunk) return {0, trunk};
  return {trunk, shape.outputs > 0 ? cache_.layers() : trunk};
}

size_t Offload::first_id(const StepShape& shape, int layer) const {
  return layer * StepMemory::padded_ids(size_t{1} * shape.rows * moe_.experts_used);
}

}  // namespace godwit
