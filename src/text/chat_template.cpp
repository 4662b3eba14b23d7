#include "text/chat_template.h"

#include <algorithm>

#include "core/error.h"
#include "text/jinja/interpreter.h"
#include "text/jinja/json.h"
#include "text/jinja/parser.h"
#include "text/reasoning_splitter.h"

namespace godwit {
namespace {

using jinja::Author;
using jinja::Dict;
using jinja::Text;
using jinja::Value;

// The limits grow with this, so that no chat is too long for an ordinary template.
int64_t size_of(const Chat& chat) {
  size_t bytes = chat.extra_json.size();
  for (const ChatMessage& message : chat.messages) {
    bytes += message.role.size() + message.content.size() + message.extra_json.size() + 64;
    if (message.reasoning_content) bytes += message.reasoning_content->size();
  }
  return static_cast<int64_t>(bytes);
}

void merge_json(Dict& fields, const std::string& json) {
  if (json.empty()) return;
  const Value object = jinja::from_json(json);
  require(object.dict() != nullptr, "a chat's extra fields must be a JSON object");
  for (const auto& [key, value] : object.dict()->entries()) fields.set(key, value);
}

// Some templates build a control token from the role, as in '<|' + role + '|>'.
Author author_of_role(std::string_view role) {
  const auto is_plain = [](char c) { return (c >= 'a' && c <= 'z') || c == '_'; };
  return std::all_of(role.begin(), role.end(), is_plain) ? Author::kTemplate : Author::kUser;
}

Value message_value(const ChatMessage& message) {
  Dict fields;
  fields.set("role", Text(message.role, author_of_role(message.role)));
  fields.set("content", Text(message.content));
  if (message.reasoning_content) fields.set("reasoning_content", Text(*message.reasoning_content));
  merge_json(fields, message.extra_json);
  return fields;
}

Dict variables_of(const Chat& chat) {
  jinja::Items messages;
  for (const ChatMessage& message : chat.messages) messages.push_back(message_value(message));
  Dict variables;
  variables.set("messages", Value(std::move(messages)));
  variables.set("add_generation_prompt", chat.add_generation_prompt);
  variables.set("tools", jinja::None{});
  variables.set("documents", jinja::None{});
  if (chat.enable_thinking) variables.set("enable_thinking", *chat.enable_thinking);
  if (chat.reasoning_effort) variables.set("reasoning_effort", Text(*chat.reasoning_effort));
  merge_json(variables, chat.extra_json);
  return variables;
}

std::vector<ByteRange> user_ranges(const Text& text) {
  std::vector<ByteRange> ranges;
  for (size_t at = 0; at < text.size(); ++at) {
    if (text.author(at) != Author::kUser) continue;
    if (ranges.empty() || ranges.back().end != at) ranges.push_back({.begin = at});
    ranges.back().end = at + 1;
  }
  return ranges;
}

}  // namespace

ChatPrompt ChatTemplate::apply(const Chat& chat, const Tokenizer& tokenizer) const {
  require(source.size() <= kMaxTemplateBytes, "{}: larger than the limit of {} bytes", origin,
          kMaxTemplateBytes);
  const int64_t size = size_of(chat);
  const jinja::Budget budget({.steps = 20'000'000 + 4 * size, .memory = 64 * ((1 << 20) + size)});
  Dict variables = variables_of(chat);
  for (const auto& [name, spelling] : special_tokens) {
    if (variables.find(name) == nullptr) variables.set(name, Text(spelling, Author::kTemplate));
  }
  Text text;
  try {
    text = jinja::render(jinja::parse(source), variables);
  } catch (const Error& error) {
    fail("{}: {}", origin, error.what());
  }
  const int64_t max_output = (1 << 20) + 8 * size;
  require(std::ssize(text) <= max_output, "{}: the template writes over {} bytes", origin,
          max_output);

  const std::vector<ByteRange> ranges = user_ranges(text);
  const size_t user_end = ranges.empty() ? 0 : ranges.back().end;
  return {.text = std::string(text.view()),
          .ids = tokenizer.encode_fragment(text.view(), ranges),
          .opens_reasoning = ends_inside_reasoning(text.view().substr(user_end))};
}

}  // namespace godwit
