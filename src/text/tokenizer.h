#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string_view>
#include <vector>

namespace godwit {

struct TokenizerSpec;

/// The bytes [begin, end) of a text.
struct ByteRange {
  size_t begin = 0;
  size_t end = 0;
};

/// Byte-level BPE. Copies share one immutable vocabulary, and every method is thread-safe.
class Tokenizer {
 public:
  explicit Tokenizer(const TokenizerSpec& spec);

  /// The ids of a raw prompt or document, as the `tokenizers` library gives them: spelled-out
  /// control tokens are recognised, and BOS is added if the model wants it. Any bytes are accepted.
  std::vector<int32_t> encode(std::string_view text) const;

  /// The ids of `text` alone, without BOS. A control token that overlaps one of `plain_ranges`
  /// (sorted and disjoint) is encoded as ordinary text.
  std::vector<int32_t> encode_fragment(std::string_view text,
                                       std::span<const ByteRange> plain_ranges = {}) const;

  /// A token's bytes, which may be part of a character. Empty for an id outside the vocabulary,
  /// such as a padding row of the logits.
  std::string_view bytes(int32_t id) const;

  /// Whether `id` frames a conversation, like <|im_end|>, rather than being part of its text.
  bool is_control(int32_t id) const;

  std::optional<int32_t> find_control(std::string_view spelling) const;

  /// One more than the highest id.
  int32_t size() const;

 private:
  struct Pipeline;
  std::shared_ptr<const Pipeline> pipeline_;
};

}  // namespace godwit
