#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "text/word_splitter.h"

namespace godwit {

class Gguf;

/// Token ids lie below this, sixteen times the largest vocabulary in use.
inline constexpr int32_t kMaxVocabulary = 1 << 22;

/// A token that is cut out of the text before the rest is split and merged.
struct AddedToken {
  int32_t id = 0;
  std::string text;
  bool control = false;
  /// Looked for after normalisation, in what the other added tokens leave.
  bool normalized = false;
};

/// A tokenizer as its file describes it, whatever the format.
struct TokenizerSpec {
  /// The file that errors name.
  std::string origin;
  /// Tokens by id, with each byte spelled as a printable character in GPT-2's way. An unused id has
  /// an empty string.
  std::vector<std::string> vocabulary;
  /// Pairs of tokens, in the order in which they merge.
  std::vector<std::pair<std::string, std::string>> merges;
  std::vector<AddedToken> added;
  SplitRule split = SplitRule::kGpt2;
  bool nfc = false;
  /// A word that is a token becomes that token, whether or not the merges lead to it.
  bool ignore_merges = false;
  /// The ids that go before and after a whole text.
  std::vector<int32_t> prefix;
  std::vector<int32_t> suffix;
};

/// Splits a merge that is written as two tokens with a space between. With no space, the second is
/// empty, and so in no vocabulary.
inline std::pair<std::string, std::string> split_merge(std::string_view joined) {
  const size_t space = joined.find(' ');
  if (space == std::string_view::npos) return {std::string(joined), ""};
  return {std::string(joined.substr(0, space)), std::string(joined.substr(space + 1))};
}

/// Reads the text of a tokenizer.json, which errors call `origin`.
TokenizerSpec parse_tokenizer_json(std::string_view text, const std::string& origin);

TokenizerSpec read_gguf_tokenizer(const Gguf& file);

}  // namespace godwit
