#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "engine/offload/expert_cache.h"
#include "engine/offload/skewed_routing.h"

namespace godwit {

/// Runs steps over a cache of experts. Decode steps teach the cache what to hold. Prefill steps
/// only borrow from it, and long ones bring each layer's experts to the device before using them.
class Offload {
 public:
  /// `routed` is StepMemory's. For the others, see ExpertCache.
  Offload(Backend& backend, const Model& model, const Capacity& capacity, int32_t* routed,
          ByteRanges shared);

  ExpertTraffic& traffic() { return cache_.traffic(); }
  void refill() { cache_.refill(); }
  /// From now on, decode steps that are adapted use made-up choices in place of their routers'.
  void impose_skew();

  /// Makes a step use the cache and, if it decodes, keep each layer's choices.
  void adapt(const StepShape& shape, std::span<Op> ops) const;
  /// For adapted ops whose tensors lie in `scratch`. The result refers to this object.
  std::unique_ptr<Executable> compile(const StepShape& shape, std::span<const Op> ops,
                                      std::span<std::byte> scratch, std::byte* workspace);
  /// The same for any run of them. It stages only experts that kernels cannot reach otherwise.
  std::unique_ptr<Executable> compile(std::span<const Op> ops, std::span<std::byte> scratch,
                                      std::byte* workspace);

  /// Comes before each step is queued.
  void prepare(const StepShape& shape);
  /// How many ids of `routed` learn() needs from the latest step.
  size_t ids_to_learn() const;
  /// The step must be over.
  void learn(std::span<const int32_t> routed);

 private:
  struct LayerRange {
    int first = 0, end = 0;
  };

  /// The offloaded layers whose choices a step keeps.
  LayerRange kept_layers(const StepShape& shape) const;
  size_t first_id(const StepShape& shape, int layer) const;

  Backend& backend_;
  const Model& model_;
  MoeConfig moe_;
  int cached_;
  int32_t* routed_;
  ExpertCache cache_;
  std::optional<StepShape> unlearned_;
  std::optional<SkewedRouting> skew_;
  std::vector<int32_t> imposed_;
};

}  // namespace godwit
