#include "engine/cache/memory_tiers.h"

#include <algorithm>
#include <utility>

namespace godwit {

MemoryTiers::MemoryTiers(Engine& engine, size_t host_limit)
    : engine_(engine),
      sequences_(engine.sequences()),
      page_bytes_(total_bytes(engine.runner().memory().page(0))),
      state_bytes_(total_bytes(engine.runner().memory().recurrent_state(0))),
      pool_(engine.runner().backend(), page_bytes_ > 0 ? page_bytes_ : state_bytes_),
      host_limit_(host_limit) {}

size_t MemoryTiers::entry_bytes(CacheKey::Kind kind) const {
  return kind == CacheKey::Kind::kPage ? page_bytes_ : state_bytes_;
}

void MemoryTiers::find_variants(const PageName& name, std::vector<PageName>& found) const {
  add_variants(entries_, name, found);
}

std::optional<int> MemoryTiers::device_page(const PageName& name) const {
  const auto found = entries_.find(CacheKey::page(name));
  if (found == entries_.end() || found->second.pages.empty()) return std::nullopt;
  return found->second.pages.front();
}

EntryBytes MemoryTiers::bytes(const CacheKey& key) const {
  const Entry& entry = entries_.at(key);
  return entry.pages.empty() ? entry.host : EntryBytes{ranges_of(entry.pages)};
}

std::optional<EntryBytes> MemoryTiers::bytes_on_host(const CacheKey& key) {
  const Entry& entry = entries_.at(key);
  if (entry.pages.empty()) return entry.host;
  std::optional<EntryBytes> copy = pool_.take(entry_bytes(key.kind));
  if (copy) copy_ranges(engine_.runner().backend(), copy->ranges, ranges_of(entry.pages));
  return copy;
}

std::optional<EntryBytes> MemoryTiers::copy_to_host(const ByteRanges& from) {
  std::optional<EntryBytes> copy = pool_.take(total_bytes(from));
  if (copy) copy_ranges(engine_.runner().backend(), copy->ranges, from);
  return copy;
}

void MemoryTiers::touch(const CacheKey& key) {
  const auto found = entries_.find(key);
  if (found == entries_.end()) return;
  ByUse& tier = tier_of(found->second);
  auto node = tier.extract(found->second.used);
  node.key() = found->second.used = ++clock_;
  tier.insert(tier.end(), std::move(node));
}

void MemoryTiers::keep_page(const PageName& name, int page) {
  const CacheKey key = CacheKey::page(name);
  if (device_page(name)) return touch(key);
  erase(key);
  sequences_.keep(page);
  insert(key, {++clock_, {page}});
}

void MemoryTiers::keep_state(const PageName& name, const ByteRanges& state) {
  const CacheKey key = CacheKey::state(name);
  if (has(key)) return touch(key);
  Entry entry{++clock_};
  // Making room on the device would send as many bytes to the host as this does.
  const int pages = engine_.capacity().pages;
  const int needed =
      page_bytes_ > 0 ? static_cast<int>(ceil_div(state_bytes_, page_bytes_)) : pages + 1;
  if (needed > sequences_.free_pages() && make_host_room(footprint(key), entry.used)) {
    std::optional<EntryBytes> copy = copy_to_host(state);
    if (!copy) return;
    entry.host = std::move(*copy);
  } else {
    if (needed > pages - sequences_.pages_in_use() || !make_room(needed)) return;
    entry.pages.resize(needed);
    std::ranges::generate(entry.pages, [&] { return sequences_.keep_free_page(); });
    copy_ranges(engine_.runner().backend(), ranges_of(entry.pages), state);
  }
  insert(key, std::move(entry));
}

void MemoryTiers::erase(const CacheKey& key) {
  const auto found = entries_.find(key);
  if (found == entries_.end()) return;
  const Entry& entry = found->second;
  for (const int page : entry.pages) sequences_.let_go(page);
  if (entry.pages.empty()) host_bytes_ -= footprint(key);
  tier_of(entry).erase(entry.used);
  entries_.erase(found);
}

void MemoryTiers::clear() {
  while (!entries_.empty()) erase(CacheKey(entries_.begin()->first));
}

bool MemoryTiers::make_room(int pages) {
  for (auto next = on_device_.begin(); sequences_.free_pages() < pages;) {
    if (next == on_device_.end()) return false;
    const auto [used, entry] = *next++;
    if (sequences_.is_in_use(entry->second.pages.front())) continue;
    const CacheKey key = entry->first;
    std::optional<EntryBytes> copy;
    if (make_host_room(footprint(key), used)) copy = bytes_on_host(key);
    erase(key);
    if (copy) insert(key, {.used = used, .host = std::move(*copy)});
  }
  return true;
}

bool MemoryTiers::prepare() {
  constexpr size_t kSnapshotsInATurn = 3;
  if (engine_.runner().backend().is_host()) return false;
  return pool_.stock(std::min(kSnapshotsInATurn * state_bytes_, host_limit_ - host_bytes_));
}

void MemoryTiers::insert(const CacheKey& key, Entry entry) {
  if (entry.pages.empty()) host_bytes_ += footprint(key);
  const auto at = entries_.emplace(key, std::move(entry)).first;
  tier_of(at->second).emplace(at->second.used, at);
}

ByteRanges MemoryTiers::ranges_of(const std::vector<int>& pages) const {
  ByteRanges all;
  for (const int page : pages) {
    const ByteRanges ranges = engine_.runner().memory().page(page);
    all.insert(all.end(), ranges.begin(), ranges.end());
  }
  return all;
}

/// Drops only entries that were used before `used`.
bool MemoryTiers::make_host_room(size_t bytes, uint64_t used) {
  if (bytes > host_limit_) return false;
  while (host_bytes_ + bytes > host_limit_) {
    const auto [oldest, entry] = *on_host_.begin();
    if (oldest > used) return false;
    erase(CacheKey(entry->first));
  }
  return true;
}

}  // namespace godwit
