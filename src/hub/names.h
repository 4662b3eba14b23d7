#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

// Text from the user and from the server is checked here before it enters a path or a message.
namespace godwit::hub {

struct ModelName {
  std::string repository;  ///< OWNER/NAME
  std::string variant;     ///< what follows the colon: a quantization, a GGUF file, or nothing
};

/// Empty if `text` cannot be a hub name.
std::optional<ModelName> parse_model_name(std::string_view text);

/// True for a relative path that stays inside its folder and has no control characters.
bool is_safe_path(std::string_view path);

inline constexpr size_t kSha1Digits = 40;
inline constexpr size_t kSha256Digits = 64;

bool is_commit(std::string_view text);

/// True for a SHA-1 or a SHA-256 in lower-case hexadecimal.
bool is_hash(std::string_view text);

/// Shortens a server's text and blanks its control characters, for use in a one-line message.
std::string printable(std::string_view text);

/// The decimal number that `text` starts with.
std::optional<uint64_t> leading_number(std::string_view text);

std::string lower_case(std::string_view text);

std::string_view trim(std::string_view text, std::string_view characters = " \t\r\n");

}  // namespace godwit::hub
