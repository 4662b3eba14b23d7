#pragma once

#include <filesystem>
#include <nlohmann/json_fwd.hpp>
#include <string_view>

namespace godwit {

inline constexpr int kMaxJsonDepth = 128;

/// Parses untrusted JSON. Errors start with `name`.
nlohmann::json parse_json(std::string_view text, std::string_view name);

nlohmann::json read_json_file(const std::filesystem::path& path);

/// Throws if `head`, the start of a model file, is what a failed download leaves in its place:
/// nothing, an HTML page or a Git LFS pointer.
void reject_placeholder(std::string_view head, std::string_view name);

}  // namespace godwit
