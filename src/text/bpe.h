#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace godwit {

struct TokenizerSpec;

/// A byte-level vocabulary and its merges.
class Bpe {
 public:
  explicit Bpe(const TokenizerSpec& spec);
  Bpe(const Bpe&) = delete;  // ids_ points into tokens_
  Bpe& operator=(const Bpe&) = delete;
  ~Bpe() = default;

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
  static constexpr int32_t kNone = -1;

  struct Merge {
    int32_t left;
    int32_t right;
    int32_t result;
  };

  int32_t find(std::string_view bytes) const;

  std::vector<std::string> tokens_;
  std::unordered_map<std::string_view, int32_t> ids_;  // without the added tokens
  std::array<int32_t, 256> byte_ids_{};
  std::vector<Merge> merges_;                    // by rank
  std::unordered_map<uint64_t, int32_t> ranks_;  // by pair of ids
  bool ignore_merges_;
};

}  // namespace godwit
