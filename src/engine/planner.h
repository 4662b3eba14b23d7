#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "engine/memory_plan.h"

namespace godwit {

/// Where routed experts live.
enum class ExpertHome : uint8_t {
  kDevice,
  kPinned,  ///< for as many layers as the host has room for, which may be none
  kMapped,  ///< in their files
};

/// Fits a plan's defaults to the device, once its drafts and the home of its experts are chosen.
class Planner {
 public:
  Planner(const Model& model, const Backend& backend, const PlanOptions& options, int drafts,
          ExpertHome home = ExpertHome::kDevice);

  bool fits_everything() const { return fits(longest(), wanted_chunk()); }
  /// With a default context that leaves room for most uses.
  bool fits_comfortably() const;
  bool fits_at_all() const { return fits(shortest(), smallest_good_chunk()); }

  /// Throws if nothing fits.
  MemoryPlan plan() const;
  /// The free host memory with which offloading would fit, if any amount would do.
  std::optional<size_t> host_bytes_needed() const;

 private:
  bool offloads() const { return home_ != ExpertHome::kDevice; }
  void offload_experts();
  bool pins_ngram_table() const;
  void reserve_for_driver();
  size_t pinned_bytes() const;
  size_t budget() const;
  /// What the weights leave of the device.
  size_t room() const;
  ByteRanges one_page() const;
  size_t most_pages() const;

  int longest() const;
  int shortest() const;
  int wanted_chunk() const;
  int smallest_good_chunk() const;

  MemoryPlan measure(int context, int chunk) const;
  bool can_allocate(const MemoryPlan& plan) const;
  bool fits(const MemoryPlan& plan) const;
  bool fits(int context, int chunk) const { return fits(measure(context, chunk)); }

  MemoryPlan shrink_to_fit() const;
  MemoryPlan with_more_pages(const MemoryPlan& plan) const;
  bool can_offload_embedding(size_t bytes) const;
  MemoryPlan with_expert_cache(MemoryPlan plan) const;

  [[noreturn]] void refuse(const MemoryPlan& plan) const;
  [[noreturn]] void refuse_piece(const MemoryPlan& plan) const;
  std::string remedy(const MemoryPlan& plan) const;
  std::string smaller_cache() const;

  const Model& model_;
  const Backend& backend_;
  const PlanOptions& options_;
  ExpertHome home_;
  size_t free_;
  MemoryPlan base_;
};

}  // namespace godwit
