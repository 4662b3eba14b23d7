#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "text/tokenizer.h"

namespace godwit {

inline constexpr size_t kMaxTemplateBytes = 1 << 20;

struct ChatMessage {
  std::string role;
  std::string content;
  std::optional<std::string> reasoning_content;
  /// Empty, or a JSON object of further fields, such as `tool_calls` or a `content` made of parts.
  std::string extra_json;
};

struct Chat {
  std::vector<ChatMessage> messages;
  bool add_generation_prompt = true;
  std::optional<bool> enable_thinking;
  std::optional<std::string> reasoning_effort;
  /// Empty, or a JSON object of further template variables, such as `tools`.
  std::string extra_json;
};

struct ChatPrompt {
  std::string text;
  /// The ids of `text`. Only the template writes control tokens: one that a message or a variable
  /// spells out is encoded as ordinary text.
  std::vector<int32_t> ids;
  /// Whether the template has opened <think>, so that the reply starts inside its reasoning.
  bool opens_reasoning = false;
};

/// A model's Jinja chat template, rendered as transformers renders it.
struct ChatTemplate {
  /// The file that errors name.
  std::string origin;
  std::string source;
  /// Template variables such as `bos_token`, each with its spelling.
  std::vector<std::pair<std::string, std::string>> special_tokens;

  /// Throws if the template is malformed, rejects the chat or exceeds a limit.
  ChatPrompt apply(const Chat& chat, const Tokenizer& tokenizer) const;
};

}  // namespace godwit
