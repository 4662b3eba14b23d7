// What the fuzzers and the seeded tests do with an input.
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "text/jinja/interpreter.h"
#include "text/jinja/json.h"
#include "text/jinja/parser.h"
#include "text/tokenizer.h"
#include "text/tokenizer_spec.h"
#include "text/utf8.h"

namespace godwit {

inline constexpr SplitRule kSplitRules[] = {SplitRule::kGpt2, SplitRule::kSmolLm, SplitRule::kQwen2,
                                            SplitRule::kQwen35, SplitRule::kLlama3};

/// Ids 0 to 255 are the bytes, then come "ab" (256), two spaces, four spaces, the control tokens
/// <|im_end|> (259) and <|user|>, and <think> (261).
inline TokenizerSpec small_spec(SplitRule rule = SplitRule::kQwen35) {
  TokenizerSpec spec{.origin = "small", .split = rule};
  char32_t next_unprintable = 256;
  for (char32_t byte = 0; byte < 256; ++byte) {
    const bool unprintable = byte <= 0x20 || (byte >= 0x7f && byte <= 0xa0) || byte == 0xad;
    spec.vocabulary.push_back(encode_utf8(unprintable ? next_unprintable++ : byte));
  }
  spec.merges = {{"a", "b"}, {"Ġ", "Ġ"}, {"ĠĠ", "ĠĠ"}};
  for (const auto& [left, right] : spec.merges) spec.vocabulary.push_back(left + right);
  spec.added = {{.id = 259, .text = "<|im_end|>", .control = true},
                {.id = 260, .text = "<|user|>", .control = true},
                {.id = 261, .text = "<think>"}};
  return spec;
}

inline std::string decode(const Tokenizer& tokenizer, const std::vector<int32_t>& ids) {
  std::string bytes;
  for (const int32_t id : ids) bytes += tokenizer.bytes(id);
  return bytes;
}

/// Renders with a short chat as variables, under limits small enough to reach in milliseconds.
inline std::string render_briefly(std::string_view source) {
  const jinja::Budget budget({.steps = 200'000, .memory = 4 << 20});
  const jinja::Value variables = jinja::from_json(R"({
    "messages": [
      {"role": "user", "content": " Olá 🦤\n"},
      {"role": "assistant", "content": "", "tool_calls": [
        {"function": {"name": "f", "arguments": {"x": [1, 2.5, null], "y": "z"}}}]},
      {"role": "tool", "content": "4"}],
    "tools": [{"function": {"name": "f", "parameters": {"maximum": 18446744073709551615}}}],
    "add_generation_prompt": true, "bos_token": "<s>", "eos_token": "</s>"})");
  return std::string(jinja::render(jinja::parse(source), *variables.dict()).view());
}

}  // namespace godwit
