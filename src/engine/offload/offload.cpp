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

/// What a step is made from.
struct StepSource {
  Backend& backend;
  ExpertCache& cache;
  std::span<const Op> ops;
  std::span<std::byte> scratch;
  std::byte* workspace;
};

/// Leaves the kernels to read cold experts across the link.
class DirectStep final : public Executable {
 public:
  explicit DirectStep(const StepSource& source)
      : cache_(source.cache),
        written_{source.scratch, {source.workspace, source.backend.workspace_bytes(source.ops)}},
        executable_(source.backend.compile(source.ops, source.workspace)) {}

  void run() override {
    cache_.lend(written_);
    executable_->run();
    cache_.start_moves();
  }

 private:
  ExpertCache& cache_;
  ByteRanges written_;
  std::unique_ptr<Executable> executable_;
};

/// A step in parts, each of which but the last ends where an offloaded layer has been routed.
struct StepParts {
  struct Part {
    std::unique_ptr<Executable> executable;
    int layer;
    Tensor ids;
  };

  std::vector<Part> routed;
  std::unique_ptr<Executable> rest;
  ByteRanges written;

  explicit StepParts(const StepSource& source) {
    size_t workspace_bytes = 0;
    const auto compile = [&](std::span<const Op> part) {
      workspace_bytes = std::max(workspace_bytes, source.backend.workspace_bytes(part));
      return source.backend.compile(part, source.workspace);
    };
    auto first = source.ops.begin();
    for (auto op = first; op != source.ops.end(); ++op) {
      const auto* experts = std::get_if<Experts>(&*op);
      const int layer = experts ? source.cache.layer_of(experts->routed) : -1;
      if (layer < 0) continue;
      routed.push_back({compile({first, op}), layer, experts->ids});
      first = op;
    }
    rest = compile({first, source.ops.end()});
    written = {source.scratch, {source.workspace, workspace_bytes}};
  }
};

/// Waits after each router, while the experts that it chose are brought over.
class StagedStep final : public Executable {
 public:
  explicit StagedStep(const StepSource& source)
      : backend_(source.backend), cache_(source.cache), parts_(source) {}

  void run() override {
    cache_.lend(parts_.written);
    cache_.open_banks(1);
    for (const auto& [executable, layer, ids] : parts_.routed) {
      executable->run();
      ids_.resize(size_t{1} * ids.rows * ids.cols);
      backend_.download(ids_.data(), ids.data, ids.bytes());
      cache_.stage(layer, ids_);
    }
    parts_.rest->run();
    cache_.close_banks();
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
  explicit StreamedStep(const StepSource& source)
      : backend_(source.backend), cache_(source.cache), parts_(source) {}

  void run() override {
    cache_.lend(parts_.written);
    cache_.open_banks(2);
    for (const StepParts::Part& part : parts_.routed) {
      backend_.join_copies();
      part.executable->run();  // first, since asking for so many copies takes a while
      cache_.stream(part.layer);
    }
    backend_.join_copies();
    parts_.rest->run();
    cache_.close_banks();
  }

 private:
  Backend& backend_;
  ExpertCache& cache_;
  StepParts parts_;
};

}  // namespace

Offload::Offload(Backend& backend, const Model& model, const Capacity& capacity, int32_t* routed,
                 ByteRanges shared)
    : backend_(backend),
      model_(model),
      moe_(model.config.moe.value()),
      cached_(capacity.cached_experts),
      routed_(routed),
      cache_(backend, model, capacity, std::move(shared)) {}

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
                                             std::span<std::byte> scratch, std::byte* workspace) {
  const bool is_prompt = shape.phase == Phase::kPrefill && shape.pass == Pass::kTrunk;
  const int rows_per_expert = is_prompt ? shape.rows * moe_.experts_used / moe_.experts : 0;
  if (rows_per_expert < kStagedRowsPerExpert) return compile(ops, scratch, workspace);
  const StepSource source{backend_, cache_, ops, scratch, workspace};
  if (rows_per_expert >= kStreamedRowsPerExpert && cache_.can_stream()) {
    return std::make_unique<StreamedStep>(source);
  }
  return std::make_unique<StagedStep>(source);
}

std::unique_ptr<Executable> Offload::compile(std::span<const Op> ops, std::span<std::byte> scratch,
                                             std::byte* workspace) {
  const StepSource source{backend_, cache_, ops, scratch, workspace};
  if (cache_.is_mapped()) return std::make_unique<StagedStep>(source);
  return std::make_unique<DirectStep>(source);
}

void Offload::prepare(const StepShape& shape) {
  cache_.mend();
  // Until then, later passes need what the trunk left in scratch, and later chunks need the room.
  if (shape.phase == Phase::kDecode) cache_.refill();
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
