#include "core/json.h"

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/file.h"

namespace godwit {
namespace {

// Copying and printing a value recurse, so depth is bounded before one is built.
void require_shallow(std::string_view text, std::string_view name) {
  int depth = 0;
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (in_string) {
      if (c == '\\') ++i;
      in_string = c != '"';
    } else if (c == '"') {
      in_string = true;
    } else if (c == '[' || c == '{') {
      require(++depth <= kMaxJsonDepth, "{}: JSON nested deeper than {}", name, kMaxJsonDepth);
    } else if ((c == ']' || c == '}') && depth > 0) {
      --depth;
    }
  }
}

}  // namespace

void reject_placeholder(std::string_view head, std::string_view name) {
  require(!head.empty(), "{}: the file is empty", name);
  require(!head.starts_with("version https://git-lfs"),
          "{}: this is a Git LFS pointer, not the file itself (run `git lfs pull`)", name);
  head = head.substr(0, 256);
  head.remove_prefix(std::min(head.size(), head.find_first_not_of(" \t\r\n\xef\xbb\xbf")));
  for (const std::string_view tag : {"<!DOCTYPE", "<!doctype", "<html", "<HTML"}) {
    require(!head.starts_with(tag), "{}: this is an HTML page, not the file itself", name);
  }
}

nlohmann::json parse_json(std::string_view text, std::string_view name) {
  require_shallow(text, name);
  try {
    return nlohmann::json::parse(text);
  } catch (const nlohmann::json::exception& error) {
    const std::string_view what = error.what();
    fail("{}: invalid JSON: {}", name, what.substr(what.find("] ") + 2, 200));
  }
}

nlohmann::json read_json_file(const std::filesystem::path& path) {
  const std::string text = read_text_file(path);
  reject_placeholder(text, path.string());
  return parse_json(text, path.string());
}

}  // namespace godwit
