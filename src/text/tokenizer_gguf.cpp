// Reads the tokenizer in a GGUF's metadata, where one name stands for the whole pipeline.

#include "core/error.h"
#include "formats/gguf.h"
#include "text/tokenizer_spec.h"

namespace godwit {
namespace {

enum TokenType : int64_t { kNormal = 1, kUnknown = 2, kControl = 3, kUserDefined = 4, kUnused = 5 };

SplitRule read_split_rule(const Gguf& file) {
  constexpr std::pair<std::string_view, SplitRule> kNames[] = {
      {"qwen35", SplitRule::kQwen35},          {"qwen2", SplitRule::kQwen2},
      {"deepseek-r1-qwen", SplitRule::kQwen2}, {"llama-bpe", SplitRule::kLlama3},
      {"llama3", SplitRule::kLlama3},          {"llama-v3", SplitRule::kLlama3},
      {"smollm", SplitRule::kSmolLm},          {"gpt-2", SplitRule::kGpt2},
  };
  const auto pre = file.string("tokenizer.ggml.pre");
  require(pre.has_value(), "{}: tokenizer.ggml.pre is missing; convert the model again",
          file.name());
  for (const auto& [name, rule] : kNames) {
    if (name == *pre) return rule;
  }
  fail("{}: the pre-tokenizer '{:.80}' is not supported", file.name(), *pre);
}

void read_tokens(const Gguf& file, TokenizerSpec& spec) {
  const auto tokens = file.strings("tokenizer.ggml.tokens");
  require(tokens.has_value(), "{}: tokenizer.ggml.tokens is missing", file.name());
  require(tokens->size() <= kMaxVocabulary, "{}: {} tokens exceed the limit of {}", file.name(),
          tokens->size(), kMaxVocabulary);
  const auto types = file.integers("tokenizer.ggml.token_type")
                         .value_or(std::vector<int64_t>(tokens->size(), kNormal));
  require(types.size() == tokens->size(), "{}: {} token types for {} tokens", file.name(),
          types.size(), tokens->size());

  for (int32_t id = 0; id < std::ssize(types); ++id) {
    const std::string_view token = types[id] == kUnused ? "" : (*tokens)[id];
    spec.vocabulary.emplace_back(token);
    const bool control = types[id] == kControl || types[id] == kUnknown;
    if (!token.empty() && (control || types[id] == kUserDefined)) {
      spec.added.push_back({.id = id, .text = std::string(token), .control = control});
    }
  }
}

std::vector<int32_t> framing_token(const Gguf& file, std::string_view key) {
  const int64_t id = file.integer(key).value_or(-1);
  require(id >= 0 && id < kMaxVocabulary, "{}: {} is missing or out of range", file.name(), key);
  return {static_cast<int32_t>(id)};
}

}  // namespace

TokenizerSpec read_gguf_tokenizer(const Gguf& file) {
  const std::string_view model = file.string("tokenizer.ggml.model").value_or("none");
  require(model != "none" && model != "no_vocab", "{}: the file has no tokenizer", file.name());
  require(model == "gpt2",
          "{}: the '{:.80}' tokenizer is not supported, only byte-level BPE (gpt2)", file.name(),
          model);

  TokenizerSpec spec{.origin = file.name(), .split = read_split_rule(file)};
  const bool llama = spec.split == SplitRule::kLlama3;
  spec.nfc = spec.split == SplitRule::kQwen2 || spec.split == SplitRule::kQwen35;
  spec.ignore_merges = llama;
  read_tokens(file, spec);

  const auto merges = file.strings("tokenizer.ggml.merges");
  require(merges.has_value(), "{}: tokenizer.ggml.merges is missing", file.name());
  for (const std::string_view merge : *merges) spec.merges.push_back(split_merge(merge));

  if (file.boolean("tokenizer.ggml.add_bos_token").value_or(llama)) {
    spec.prefix = framing_token(file, "tokenizer.ggml.bos_token_id");
  }
  if (file.boolean("tokenizer.ggml.add_eos_token").value_or(false)) {
    spec.suffix = framing_token(file, "tokenizer.ggml.eos_token_id");
  }
  return spec;
}

}  // namespace godwit
