#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "backends/backend.h"

namespace godwit {

/// How many pages hold `tokens` tokens.
int pages_for(int64_t tokens);

/// Tokens to append to the sequence in a slot. It becomes one run of a step.
struct Feed {
  static constexpr int32_t kDrawn = -1;

  int slot = 0;
  std::span<const int32_t> tokens;
  bool sample = false;  ///< draw the token that follows the last
  /// All tokens but the first are guesses. Each stays only if it is what the row before it draws.
  bool drafted = false;
  std::span<const uint32_t> masks;  ///< for each output, or none: see Sample
  bool logprobs = false;
  /// The token that the next step is expected to feed it, or kDrawn. The engine may then queue that
  /// step before this one ends. If another follows instead, only time is lost.
  std::optional<int32_t> next;

  int outputs() const { return drafted ? static_cast<int>(tokens.size()) : (sample ? 1 : 0); }
};

/// A sequence, and the token that it will be fed next.
struct Lead {
  int slot = 0;
  int32_t token = 0;
};

/// The host's record of which tokens each slot holds, and in which pages of the cache. Slots may
/// share full pages, and a page is free when no slot holds it and it is not kept.
class SequencePool {
 public:
  SequencePool(int slots, int context, int pages);

  std::span<const int32_t> tokens(int slot) const { return tokens_.at(slot); }
  int free_pages() const { return static_cast<int>(free_pages_.size()); }
  int pages_in_use() const { return pages_in_use_; }
  bool is_in_use(int page) const { return pages_.at(page).holders > 0; }
  int page(int slot, int index) const { return page_table_.at(entry(slot, index)); }
  int length(int slot) const { return static_cast<int>(tokens(slot).size()); }
  /// How many tokens can be appended to a sequence, if it has an equal share of the free pages with
  /// others, `sharers` in all.
  int room(int slot, int sharers) const;

  /// Throws if the feeds share a slot, or pass the end of the context or of the cache.
  void require_room(std::span<const Feed> feeds) const;
  /// Appends each feed to its sequence, and describes it in `rows` and `runs`. There must be room.
  void append(std::span<const Feed> feeds, Row* rows, Run* runs);

  /// Appends up to a page of tokens, which `page` already holds, to a sequence of whole pages.
  void share(int slot, std::span<const int32_t> tokens, int page);

  /// Keeps a sequence's first `length` tokens, and gives up the pages that it no longer needs. It
  /// must not go on from within a page that is shared or kept.
  void truncate(int slot, int length);

  /// Keeps a free page, of which there must be one, and returns it.
  int keep_free_page();
  void keep(int page) { pages_.at(page).kept = true; }
  void let_go(int page);

  /// Brings the device's page table up to date: one copy, or none if no page has been taken.
  void upload_changes(Backend& backend, int32_t* device_table);

 private:
  struct Page {
    int holders = 0;
    bool kept = false;
  };

  int take_free_page();
  void hold_next(int slot, int page);
  Row append_token(int slot, int32_t token, int run);
  size_t entry(int slot, int page) const;

  int context_;
  std::vector<std::vector<int32_t>> tokens_;
  std::vector<int32_t> page_table_;
  std::vector<Page> pages_;
  std::vector<int32_t> free_pages_;
  int pages_in_use_ = 0;
  size_t changed_begin_ = 0, changed_end_;
};

}  // namespace godwit
