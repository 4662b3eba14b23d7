#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "core/thread_pool.h"
#include "engine/offload/expert_policy.h"
#include "engine/step.h"

namespace godwit {

/// What decoding has asked of offloaded layers.
struct ExpertTraffic {
  int64_t hits = 0, misses = 0;
  size_t missed_bytes = 0;  ///< read by kernels across the link
  size_t moved_bytes = 0;   ///< copied into the cache

  void add(bool is_hit, size_t expert_bytes) {
    ++(is_hit ? hits : misses);
    if (!is_hit) missed_bytes += expert_bytes;
  }
  size_t link_bytes() const { return missed_bytes + moved_bytes; }
  double hit_rate() const {
    return static_cast<double>(hits) / static_cast<double>(std::max<int64_t>(hits + misses, 1));
  }
};

/// Copies of some offloaded experts on the device, and address tables that stand in for the
/// model's. An entry leads to the same bytes whether they are in a slot or in pinned memory, so no
/// result depends on what is cached. Mapped experts have no entry until they are cached or staged.
/// Slots are lent to prefill, as scratch or for staging, and stay vacant until they are refilled.
/// Except for moves and stream(), a change waits for the steps queued before it, and is complete on
/// return.
class ExpertCache {
 public:
  /// The device memory that it allocates, given the sizes of its shared ranges.
  static size_t bytes(const Model& model, const Capacity& capacity,
                      std::vector<size_t> shared = {});

  /// It fills `shared` before memory of its own. That, `backend` and `model` must outlive it.
  ExpertCache(Backend& backend, const Model& model, const Capacity& capacity, ByteRanges shared);
  ExpertCache(const ExpertCache&) = delete;
  ExpertCache& operator=(const ExpertCache&) = delete;
  ~ExpertCache();

  bool is_mapped() const { return readers_ != nullptr; }
  int layers() const { return static_cast<int>(layers_.size()); }
  /// Which of its layers has these experts, by the model's tables or its own. -1 if none does.
  int layer_of(const SwiGlu<ExpertWeights>& experts) const;
  /// Points a layer's experts at this cache's tables.
  void redirect(int layer, SwiGlu<ExpertWeights>& experts) const;

  /// Takes note of what a layer chose in a decode step.
  void note(int layer, std::span<const int32_t> ids);
  /// Empties the slots that the policy reassigns, and takes those that it reassigned last time into
  /// use. The step must be over.
  void end_step();
  /// Copies the new occupants beside the step that was just queued, which leaves the link idle
  /// between its misses.
  void start_moves();
  ExpertTraffic& traffic() { return traffic_; }

  /// Vacates the slots in memory that a step is about to write.
  void lend(const ByteRanges& ranges);
  /// Vacates the first slots, to make one bank for stage() or two for stream(). Mapped experts,
  /// which every step stages, have a bank of their own for a whole layer.
  void open_banks(int count);
  /// Brings the experts that a layer has chosen to the device, as far as there is room, until the
  /// next call. The policy never hears of it.
  void stage(int layer, std::span<const int32_t> ids);
  /// Starts bringing all of a layer's experts by Backend::copy_aside. They stay until the call
  /// after the next.
  void stream(int layer);
  bool can_stream() const { return !banks_[1].empty(); }
  /// Ends a step that staged or streamed.
  void close_banks();
  /// Fills the vacant slots, which overwrites what prefill left in shared memory.
  void refill();

  /// Vacates every slot if a copy failed, or a staged step did. Must come before each step.
  void mend();

 private:
  /// Places for one layer's cold experts.
  using Bank = std::vector<std::byte*>;

  struct Slot {
    std::byte* address = nullptr;
    size_t offset = SIZE_MAX;  ///< in `memory_`, unless it is in shared memory
    bool is_filled = false;
  };

  /// Layers whose experts have one size share their slots.
  struct Pool {
    size_t expert_bytes;
    std::vector<int> layers;
    ExpertPolicy policy;
    std::vector<Slot> slots;
  };

  struct Arrival {
    Pool* pool;
    int slot;
  };

  struct Member {
    int pool, index;
  };

  void form_pools(int cached);
  void lay_out(Pieces& memory, int cached);
  void place_banks(Pieces memory);
  /// Brings experts to a bank in this order, but for those that are in their slots.
  void berth(int layer, std::span<const int> ids, const Bank& bank);
  /// Vacates the slots for which is_lent(slot, its size) holds.
  void vacate(const std::function<bool(const Slot&, size_t)>& is_lent);
  /// Comes before the host's tables change, since queued copies may still be reading them. Slots
  /// that were being filled stay vacant.
  void finish_copies();

  size_t entry(int layer, int stack, int id) const;
  const void** host_tables() const { return reinterpret_cast<const void**>(host_tables_.get()); }
  const void* const* tables() const { return reinterpret_cast<const void**>(tables_.get()); }
  /// Null unless the expert is in a slot now.
  const std::byte* cached(int layer, int id) const;

  // These take effect at commit().
  void point_at(int layer, int id, const std::byte* copy);
  void fetch(int layer, int id, std::byte* to);
  void point_at(const Pool& pool, int expert, const std::byte* copy);
  void copy(int layer, int id, std::byte* to);
  void fill(Pool& pool, int slot);
  void point_at_slots();
  Transfer table_transfer(int first_layer, int layer_count) const;
  void commit(int first_layer, int layer_count);
  void pack_mapped();

  Backend& backend_;
  const Model& model_;
  int experts_;
  std::vector<Pool> pools_;
  std::vector<Member> layers_;
  std::array<Bank, 2> banks_;
  std::array<size_t, 2> bank_ends_{};  ///< how much of the slots' memory they borrow
  ByteRanges shared_;
  Pieces memory_;
  Buffer tables_, host_tables_;  ///< [layer, stack, expert]
  std::vector<Transfer> transfers_;
  std::vector<Arrival> arrivals_;  ///< slots that are being filled
  bool have_moves_started_ = true;
  std::vector<Placement> placements_;    ///< of mapped experts
  std::unique_ptr<ThreadPool> readers_;  ///< of mapped experts
  bool is_sound_ = false;  ///< the device's tables lead to the filled slots, and no further
  bool has_vacancies_ = false;
  ExpertTraffic traffic_;
};

}  // namespace godwit
