#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>

struct pcre2_real_code_8;

namespace godwit {

/// The ways to cut text into the words that merges stay within.
enum class SplitRule : uint8_t {
  kGpt2,
  /// Each digit alone, then GPT-2's rule on what lies between.
  kSmolLm,
  kQwen2,
  kQwen35,
  kLlama3,
};

/// The rule that a tokenizer.json means by `pattern`. Only known patterns are run: another could
/// take exponential time, or mean something else to PCRE2 than to the engine it was written for.
std::optional<SplitRule> find_split_rule(std::string_view pattern);

class WordSplitter {
 public:
  explicit WordSplitter(SplitRule rule);

  /// Visits the words of `text` in order. Together they hold every byte, valid UTF-8 or not.
  void split(std::string_view text, const std::function<void(std::string_view)>& visit) const;

 private:
  std::shared_ptr<pcre2_real_code_8> code_;
};

}  // namespace godwit
