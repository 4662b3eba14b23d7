#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "text/hash_index.h"

namespace godwit {

struct TokenizerSpec;

/// A byte-level vocabulary and its merges.
class Bpe {
 public:
  explicit Bpe(const TokenizerSpec& spec);

  /// The bytes of each token, by id, added tokens included.
  const std::vector<std::string>& tokens() const { return tokens_; }

  /// Encodes words one after another, reusing its memory.
  class Encoder {
   public:
    explicit Encoder(const Bpe& bpe) : bpe_(&bpe) {}

    /// Appends the ids of `word` in O(n log n). A byte that has no token is dropped.
    void encode(std::string_view word, std::vector<int32_t>& ids);

   private:
    struct Symbol {
      int32_t id;
      int32_t previous;
      int32_t next;
    };
    struct Candidate {
      int32_t rank;
      int32_t left;
      auto operator<=>(const Candidate&) const = default;
    };

    void propose(int32_t left);

    const Bpe* bpe_;
    std::vector<Symbol> symbols_;  // a linked list, in which a merge empties the right symbol
    std::vector<Candidate> heap_;
  };

 private:
  static constexpr int32_t kNone = HashIndex::kNone;

  struct Merge {
    int32_t left;
    int32_t right;
    int32_t result;

    bool joins(int32_t first, int32_t second) const { return left == first && right == second; }
  };

  void read_vocabulary(const TokenizerSpec& spec);
  void read_merges(const TokenizerSpec& spec);

  int32_t find(std::string_view bytes) const;
  int32_t find_rank(int32_t left, int32_t right) const;

  std::vector<std::string> tokens_;
  HashIndex ids_;  // into tokens_, without those that are only added
  std::array<int32_t, 256> byte_ids_{};
  std::vector<Merge> merges_;  // by rank
  HashIndex ranks_;            // into merges_
  bool ignore_merges_;
};

}  // namespace godwit
