#include "engine/offload/expert_cache.h"

#include <algorithm>
#include <functional>
#include <map>
#include <numeric>
#include <utility>

#include "core/error.h"
#include "core/file.h"

namespace godwit {
namespace {

constexpr int kStacks = LayerExperts::kStacks;

/// They wait for the disk more than they compute.
constexpr int kReaderThreads = 8;
/// Bounds the host memory of mapped matrices that are assembled or quantised on their way.
constexpr size_t kMatricesAtOnce = 96;

size_t table_bytes(int layers, int experts) { return sizeof(void*) * layers * kStacks * experts; }

size_t largest_expert(const Model& model, size_t layers) {
  size_t bytes = 0;
  for (const LayerExperts& layer : std::span(model.experts).first(layers)) {
    bytes = std::max(bytes, layer.bytes());
  }
  return bytes;
}

bool overlaps(std::span<const std::byte> range, const ByteRanges& others) {
  return std::ranges::any_of(others, [&](std::span<const std::byte> other) {
    return std::max(range.data(), other.data()) <
           std::min(range.data() + range.size(), other.data() + other.size());
  });
}

}  // namespace

size_t ExpertCache::bytes(const Model& model, const Capacity& capacity,
                          std::vector<size_t> shared) {
  if (!capacity.has_expert_cache()) return 0;
  const int layers = capacity.offloaded_layers;
  const int experts = model.config.moe.value().experts;
  size_t total =
      table_bytes(layers, experts) + capacity.cached_experts * model.bytes_per_expert(layers);
  for (int slot = 0; slot < capacity.cached_experts * layers; ++slot) {
    const size_t bytes = model.experts[slot % layers].bytes();
    while (!shared.empty() && shared.back() < bytes) shared.pop_back();
    if (shared.empty()) break;
    shared.back() -= bytes;
    total -= bytes;
  }
  return total + (capacity.maps_experts ? experts * largest_expert(model, layers) : 0);
}

ExpertCache::ExpertCache(Backend& backend, const Model& model, const Capacity& capacity,
                         ByteRanges shared)
    : backend_(backend),
      model_(model),
      experts_(model.config.moe.value().experts),
      layers_(capacity.offloaded_layers),
      shared_(std::move(shared)),
      tables_(backend.allocate(table_bytes(layers(), experts_))),
      host_tables_(backend.allocate_pinned(table_bytes(layers(), experts_))),
      readers_(capacity.maps_experts ? std::make_unique<ThreadPool>(kReaderThreads) : nullptr) {
  const LayerExperts::Stack& last = model.experts.at(layers() - 1).stacks.front();
  require(is_mapped() ? !last.mapped.empty() : !last.pinned.empty(),
          "the plan offloads experts that the model has elsewhere");
  form_pools(capacity.cached_experts);
  Pieces counter(backend.largest_allocation());
  lay_out(counter, capacity.cached_experts);
  memory_ = counter.allocate(backend);
  const Pieces untouched = memory_;
  lay_out(memory_, capacity.cached_experts);
  if (!is_mapped()) place_banks(untouched);
  mend();
  refill();
}

ExpertCache::~ExpertCache() {
  try {
    finish_copies();
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a device that has failed copies no more
  }
}

void ExpertCache::form_pools(int cached) {
  std::map<size_t, std::vector<int>> by_size;
  for (int layer = 0; layer < layers(); ++layer) {
    by_size[model_.experts[layer].bytes()].push_back(layer);
  }
  for (const auto& [bytes, members] : by_size) {
    const auto count = static_cast<int>(members.size());
    for (int index = 0; index < count; ++index) {
      layers_[members[index]] = {static_cast<int>(pools_.size()), index};
    }
    pools_.push_back({bytes, members, ExpertPolicy(count, experts_, cached)});
  }
}

/// The layers take turns, so that whatever is lent comes from all of them alike.
void ExpertCache::lay_out(Pieces& memory, int cached) {
  ByteRanges unused = shared_;
  for (Pool& pool : pools_) pool.slots.clear();
  for (int slot = 0; slot < cached * layers(); ++slot) {
    Pool& pool = pools_[layers_[slot % layers()].pool];
    const size_t bytes = pool.expert_bytes;
    while (!unused.empty() && unused.back().size() < bytes) unused.pop_back();
    if (unused.empty()) {
      pool.slots.push_back({.address = memory.take(bytes), .offset = memory.used() - bytes});
    } else {
      pool.slots.push_back({.address = unused.back().data()});
      unused.back() = unused.back().subspan(bytes);
    }
  }
  if (!is_mapped()) return;
  banks_[0].resize(experts_);
  for (std::byte*& berth : banks_[0]) berth = memory.take(largest_expert(model_, layers()));
}

/// A bank takes twice the average layer's cold experts, since layers hold unequal shares of a pool.
/// The first may be short of that, but the second is whole or empty.
void ExpertCache::place_banks(Pieces memory) {
  const auto cached = static_cast<int>(memory_.used() / model_.bytes_per_expert(layers()));
  const size_t bytes = largest_expert(model_, std::min(layers_.size(), model_.layers.size()));
  const int wanted = std::min(experts_, 2 * (experts_ - cached));
  for (int index = 0; Bank& bank : banks_) {
    while (std::ssize(bank) < wanted && memory.has_room(bytes)) bank.push_back(memory.take(bytes));
    bank_ends_[index++] = memory.used();
  }
  if (std::ssize(banks_[1]) < wanted) banks_[1].clear();
}

int ExpertCache::layer_of(const SwiGlu<ExpertWeights>& experts) const {
  for (int layer = 0; layer < layers(); ++layer) {
    if (experts.gate.table == model_.experts[layer].stacks.front().table ||
        experts.gate.table == tables() + entry(layer, 0, 0)) {
      return layer;
    }
  }
  return -1;
}

void ExpertCache::redirect(int layer, SwiGlu<ExpertWeights>& experts) const {
  for (int stack = 0; ExpertWeights* weights : {&experts.gate, &experts.up, &experts.down}) {
    weights->table = tables() + entry(layer, stack++, 0);
  }
}

void ExpertCache::note(int layer, std::span<const int32_t> ids) {
  Pool& pool = pools_[layers_[layer].pool];
  for (const int32_t id : pool.policy.note(layers_[layer].index, ids)) {
    traffic_.add(cached(layer, id) != nullptr, pool.expert_bytes);
  }
}

void ExpertCache::end_step() {
  start_moves();
  is_sound_ = false;
  bool has_changed = !arrivals_.empty();
  if (has_changed) backend_.join_copies();
  for (const auto [pool, slot] : std::exchange(arrivals_, {})) {
    pool->slots[slot].is_filled = true;
    point_at(*pool, pool->policy.occupants()[slot], pool->slots[slot].address);
  }
  for (Pool& pool : pools_) {
    for (const ExpertPolicy::Move& move : pool.policy.end_step()) {
      pool.slots[move.slot].is_filled = false;
      point_at(pool, move.evicted, nullptr);
      arrivals_.push_back({&pool, move.slot});
      traffic_.moved_bytes += pool.expert_bytes;
      has_changed = true;
    }
  }
  if (is_mapped() && has_changed) {  // its steps pause for copies anyway
    for (const auto [pool, slot] : std::exchange(arrivals_, {})) fill(*pool, slot);
    commit(0, layers());
  } else if (has_changed) {
    const auto [to, from, bytes] = table_transfer(0, layers());
    backend_.upload(to, from, bytes);
    if (!arrivals_.empty()) backend_.join_copies();
  }
  have_moves_started_ = arrivals_.empty();
  is_sound_ = true;
}

void ExpertCache::start_moves() {
  if (std::exchange(have_moves_started_, true)) return;
  is_sound_ = false;
  for (const auto [pool, slot] : arrivals_) {
    const int expert = pool->policy.occupants()[slot];
    copy(pool->layers[expert / experts_], expert % experts_, pool->slots[slot].address);
  }
  backend_.copy_aside(std::exchange(transfers_, {}));
  is_sound_ = true;
}

void ExpertCache::lend(const ByteRanges& ranges) {
  if (std::ranges::none_of(ranges, [&](auto range) { return overlaps(range, shared_); })) return;
  vacate([&](const Slot& slot, size_t bytes) { return overlaps({slot.address, bytes}, ranges); });
}

void ExpertCache::open_banks(int count) {
  vacate([&](const Slot& slot, size_t /*bytes*/) { return slot.offset < bank_ends_[count - 1]; });
}

void ExpertCache::vacate(const std::function<bool(const Slot&, size_t)>& is_lent) {
  mend();
  if (!arrivals_.empty()) finish_copies();
  for (Pool& pool : pools_) {
    for (int index = 0; Slot& slot : pool.slots) {
      const int expert = pool.policy.occupants()[index++];
      if (!slot.is_filled || !is_lent(slot, pool.expert_bytes)) continue;
      if (std::exchange(is_sound_, false)) finish_copies();
      slot.is_filled = false;
      point_at(pool, expert, nullptr);
    }
  }
  if (is_sound_) return;
  commit(0, layers());
  is_sound_ = has_vacancies_ = true;
}

void ExpertCache::stage(int layer, std::span<const int32_t> ids) {
  std::vector<int> rows(experts_);
  for (const int32_t id : ids) ++rows.at(id);
  std::vector<int> busiest_first;
  for (int id = 0; id < experts_; ++id) {
    if (rows[id] > 0) busiest_first.push_back(id);
  }
  std::ranges::stable_sort(busiest_first, std::greater(), [&](int id) { return rows[id]; });
  berth(layer, busiest_first, banks_[0]);
  commit(layer, 1);
}

void ExpertCache::stream(int layer) {
  std::vector<int> all(experts_);
  std::iota(all.begin(), all.end(), 0);
  berth(layer, all, banks_[layer % 2]);
  transfers_.push_back(table_transfer(layer, 1));
  backend_.copy_aside(std::exchange(transfers_, {}));
}

void ExpertCache::berth(int layer, std::span<const int> ids, const Bank& bank) {
  is_sound_ = false;
  for (auto place = bank.begin(); const int id : ids) {
    if (place != bank.end() && !cached(layer, id)) fetch(layer, id, *place++);
  }
}

void ExpertCache::close_banks() {
  finish_copies();
  point_at_slots();
  commit(0, layers());
  is_sound_ = true;
}

void ExpertCache::refill() {
  mend();
  if (!has_vacancies_) return;
  is_sound_ = false;
  finish_copies();
  for (Pool& pool : pools_) {
    for (int slot = 0; slot < std::ssize(pool.slots); ++slot) {
      if (!pool.slots[slot].is_filled) fill(pool, slot);
    }
  }
  commit(0, layers());
  has_vacancies_ = false;
  is_sound_ = true;
}

void ExpertCache::mend() {
  if (is_sound_) return;
  transfers_.clear();
  placements_.clear();
  for (Pool& pool : pools_) {
    for (Slot& slot : pool.slots) slot.is_filled = false;
  }
  has_vacancies_ = true;
  close_banks();
}

void ExpertCache::finish_copies() {
  has_vacancies_ |= !std::exchange(arrivals_, {}).empty();
  have_moves_started_ = true;
  backend_.join_copies();
  backend_.copy_all({});
}

size_t ExpertCache::entry(int layer, int stack, int id) const {
  return (size_t{1} * layer * kStacks + stack) * experts_ + id;
}

const std::byte* ExpertCache::cached(int layer, int id) const {
  const Pool& pool = pools_[layers_[layer].pool];
  const int slot = pool.policy.slot_of(layers_[layer].index * experts_ + id);
  return slot != ExpertPolicy::kNoSlot && pool.slots[slot].is_filled ? pool.slots[slot].address
                                                                     : nullptr;
}

/// A copy has its three matrices side by side. With none, the entries lead to pinned memory, if
/// any.
void ExpertCache::point_at(int layer, int id, const std::byte* copy) {
  for (int index = 0; const LayerExperts::Stack& stack : model_.experts[layer].stacks) {
    host_tables()[entry(layer, index++, id)] =
        copy || is_mapped() ? copy : backend_.address_of(stack.pinned[id]);
    if (copy) copy += stack.bytes;
  }
}

void ExpertCache::point_at(const Pool& pool, int expert, const std::byte* copy) {
  point_at(pool.layers[expert / experts_], expert % experts_, copy);
}

void ExpertCache::fetch(int layer, int id, std::byte* to) {
  point_at(layer, id, to);
  copy(layer, id, to);
}

void ExpertCache::copy(int layer, int id, std::byte* to) {
  for (const LayerExperts::Stack& stack : model_.experts[layer].stacks) {
    if (is_mapped()) {
      const StoredMatrix& matrix = stack.mapped[id];
      if (matrix.data) read_ahead({matrix.data, static_cast<size_t>(matrix.bytes())});
      placements_.push_back({ready_to_pack(matrix, stack.type, *readers_), to});
    } else {
      transfers_.push_back({to, stack.pinned[id], stack.bytes});
    }
    to += stack.bytes;
  }
  if (placements_.size() >= kMatricesAtOnce) pack_mapped();
}

void ExpertCache::fill(Pool& pool, int slot) {
  const int expert = pool.policy.occupants()[slot];
  fetch(pool.layers[expert / experts_], expert % experts_, pool.slots[slot].address);
  pool.slots[slot].is_filled = true;
}

void ExpertCache::point_at_slots() {
  for (int layer = 0; layer < layers(); ++layer) {
    for (int id = 0; id < experts_; ++id) point_at(layer, id, cached(layer, id));
  }
}

Transfer ExpertCache::table_transfer(int first_layer, int layer_count) const {
  const size_t start = table_bytes(first_layer, experts_);
  return {tables_.get() + start, host_tables_.get() + start, table_bytes(layer_count, experts_)};
}

void ExpertCache::commit(int first_layer, int layer_count) {
  pack_mapped();
  transfers_.push_back(table_transfer(first_layer, layer_count));
  backend_.copy_all(transfers_);
  transfers_.clear();
}

void ExpertCache::pack_mapped() {
  if (!placements_.empty()) check_and_pack(backend_, std::exchange(placements_, {}), *readers_);
}

}  // namespace godwit
