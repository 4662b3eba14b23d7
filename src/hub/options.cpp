#include <pwd.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <initializer_list>

#include "core/error.h"
#include "core/file.h"
#include "hub/hub.h"
#include "hub/names.h"

namespace godwit {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxTokenBytes = 1 << 16;
constexpr uint64_t kMaxTimeout = 3600;

/// The value of the first variable that is set to more than white space.
std::string variable(std::initializer_list<const char*> names) {
  for (const char* name : names) {
    const char* value = std::getenv(name);
    if (value != nullptr && !hub::trim(value).empty()) return std::string(hub::trim(value));
  }
  return {};
}

bool flag(std::initializer_list<const char*> names) {
  const std::string value = hub::lower_case(variable(names));
  return value == "1" || value == "true" || value == "yes" || value == "on";
}

fs::path home_folder() {
  if (std::string home = variable({"HOME"}); !home.empty()) return home;
  const passwd* user = getpwuid(getuid());
  return user != nullptr ? user->pw_dir : ".";
}

// A service file or a Dockerfile leaves "~" unexpanded.
fs::path path_variable(std::initializer_list<const char*> names, const fs::path& fallback) {
  std::string value = variable(names);
  if (value.empty()) return fallback;
  if (value == "~" || value.starts_with("~/")) return home_folder().string() + value.substr(1);
  return value;
}

std::string read_token(const fs::path& file) {
  try {
    return std::string(hub::trim(read_text_file(file, kMaxTokenBytes)));
  } catch (const Error&) {
    return {};  // absent, or another user's in a shared HF_HOME: public models need none
  }
}

}  // namespace

HubOptions HubOptions::from_environment() {
  HubOptions options;
  const fs::path user_cache = path_variable({"XDG_CACHE_HOME"}, home_folder() / ".cache");
  const fs::path home = path_variable({"HF_HOME"}, user_cache / "huggingface");
  options.cache = path_variable({"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}, home / "hub");

  if (const std::string endpoint = variable({"HF_ENDPOINT"}); !endpoint.empty()) {
    options.endpoint = endpoint;
  }
  options.token = variable({"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"});
  if (options.token.empty()) {
    options.token = read_token(path_variable({"HF_TOKEN_PATH"}, home / "token"));
  }
  options.offline = flag({"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"});
  options.http_proxy = variable({"http_proxy", "HTTP_PROXY"});
  options.ca_bundle = variable({"SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"});

  const uint64_t timeout = hub::leading_number(variable({"HF_HUB_DOWNLOAD_TIMEOUT"})).value_or(0);
  if (timeout > 0) options.stall_timeout = std::chrono::seconds(std::min(timeout, kMaxTimeout));
  return options;
}

}  // namespace godwit
