#include "hub/names.h"

#include <algorithm>
#include <charconv>

namespace godwit::hub {
namespace {

constexpr size_t kMaxNameBytes = 96;
constexpr size_t kMaxPathBytes = 1024;
constexpr size_t kMaxQuotedBytes = 200;

bool is_control(char c) { return static_cast<unsigned char>(c) < ' ' || c == '\x7f'; }

bool consists_of(std::string_view text, std::string_view characters) {
  return text.find_first_not_of(characters) == std::string_view::npos;
}

bool contains(std::string_view text, std::string_view part) {
  return text.find(part) != std::string_view::npos;
}

// "--" is ruled out because it stands for the slash in the cache's folder names.
bool is_owner_or_name(std::string_view text) {
  return !text.empty() && text.size() <= kMaxNameBytes && trim(text, ".-") == text &&
         consists_of(lower_case(text), "abcdefghijklmnopqrstuvwxyz0123456789._-") &&
         !contains(text, "--") && !contains(text, "..");
}

}  // namespace

std::optional<ModelName> parse_model_name(std::string_view text) {
  const size_t colon = text.find(':');
  const std::string_view repository = text.substr(0, colon);
  const size_t slash = repository.find('/');
  if (slash == std::string_view::npos || !is_owner_or_name(repository.substr(0, slash)) ||
      !is_owner_or_name(repository.substr(slash + 1))) {
    return std::nullopt;
  }
  if (colon == std::string_view::npos) {
    // "models/qwen.gguf" is a mistyped path, which the hub need not hear of.
    if (text.ends_with(".gguf") || text.ends_with(".safetensors")) return std::nullopt;
    return ModelName{.repository = std::string(repository)};
  }
  const std::string_view variant = text.substr(colon + 1);
  if (!is_safe_path(variant)) return std::nullopt;
  return ModelName{.repository = std::string(repository), .variant = std::string(variant)};
}

bool is_safe_path(std::string_view path) {
  const std::string enclosed = '/' + std::string(path) + '/';
  return path.size() <= kMaxPathBytes && std::ranges::none_of(path, is_control) &&
         !contains(path, "\\") && !contains(enclosed, "//") && !contains(enclosed, "/./") &&
         !contains(enclosed, "/../");
}

bool is_commit(std::string_view text) { return text.size() == kSha1Digits && is_hash(text); }

bool is_hash(std::string_view text) {
  return (text.size() == kSha1Digits || text.size() == kSha256Digits) &&
         consists_of(text, "0123456789abcdef");
}

std::string printable(std::string_view text) {
  std::string result(text.substr(0, kMaxQuotedBytes));
  std::ranges::replace_if(result, is_control, ' ');
  return result;
}

std::optional<uint64_t> leading_number(std::string_view text) {
  uint64_t number = 0;
  const auto result = std::from_chars(text.data(), text.data() + text.size(), number);
  return result.ec == std::errc() ? std::optional(number) : std::nullopt;
}

std::string lower_case(std::string_view text) {
  std::string result(text);
  for (char& c : result) {
    if (c >= 'A' && c <= 'Z') c = static_cast<char>(c - 'A' + 'a');
  }
  return result;
}

std::string_view trim(std::string_view text, std::string_view characters) {
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(characters)));
  return text.substr(0, text.find_last_not_of(characters) + 1);
}

}  // namespace godwit::hub
