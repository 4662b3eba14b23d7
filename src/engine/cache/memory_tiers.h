#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "engine/cache/host_pool.h"
#include "engine/cache/key.h"
#include "engine/engine.h"

namespace godwit {

/// The prefix cache's entries in device and host memory. On the device they live in pages that no
/// sequence needs, snapshots too, so they cost nothing. The least recently used move to the host
/// when pages run out, and are dropped when the host's share does.
class MemoryTiers {
 public:
  MemoryTiers(Engine& engine, size_t host_limit);
  MemoryTiers(const MemoryTiers&) = delete;
  MemoryTiers& operator=(const MemoryTiers&) = delete;
  ~MemoryTiers() { clear(); }

  size_t entry_bytes(CacheKey::Kind kind) const;
  size_t host_bytes() const { return host_bytes_; }
  HostPool& pool() { return pool_; }

  bool has(const CacheKey& key) const { return entries_.contains(key); }
  /// See add_variants.
  void find_variants(const PageName& name, std::vector<PageName>& found) const;
  /// Where a page is, if it is on the device.
  std::optional<int> device_page(const PageName& name) const;
  /// The entry must exist. On the device, its bytes stay only until room is next made.
  EntryBytes bytes(const CacheKey& key) const;
  /// The same in host memory, copied if need be. Nothing if there is no memory for that.
  std::optional<EntryBytes> bytes_on_host(const CacheKey& key);
  std::optional<EntryBytes> copy_to_host(const ByteRanges& from);

  // Each of these makes its entry the most recently used.
  void touch(const CacheKey& key);
  /// Keeps a sequence's page, unless the device has one of that name.
  void keep_page(const PageName& name, int page);
  /// Copies a snapshot, if there is room anywhere. The engine must have settled.
  void keep_state(const PageName& name, const ByteRanges& state);

  void erase(const CacheKey& key);
  void clear();
  /// Moves entries off the device until it has this many free pages. Returns whether it has.
  bool make_room(int pages);
  /// Pins some of the memory that the next snapshots may need, so that no request waits for
  /// that. Returns whether there may be more to do.
  bool prepare();

 private:
  struct Entry {
    uint64_t used = 0;
    std::vector<int> pages;  ///< if it is on the device
    EntryBytes host;
  };
  using Entries = std::map<CacheKey, Entry>;
  using ByUse = std::map<uint64_t, Entries::iterator>;

  void insert(const CacheKey& key, Entry entry);
  ByUse& tier_of(const Entry& entry) { return entry.pages.empty() ? on_host_ : on_device_; }
  size_t footprint(const CacheKey& key) const { return pool_.footprint(entry_bytes(key.kind)); }
  ByteRanges ranges_of(const std::vector<int>& pages) const;
  bool make_host_room(size_t bytes, uint64_t used);

  Engine& engine_;
  SequencePool& sequences_;
  size_t page_bytes_, state_bytes_;
  HostPool pool_;
  size_t host_limit_;
  size_t host_bytes_ = 0;
  uint64_t clock_ = 0;
  Entries entries_;
  ByUse on_device_, on_host_;
};

}  // namespace godwit
