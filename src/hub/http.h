#pragma once

#include <chrono>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>

#include "core/error.h"
#include "hub/hub.h"

namespace godwit::hub {

/// The connection failed or broke, so another try may succeed.
class NetworkError : public Error {
 public:
  using Error::Error;
};

struct Response {
  int status = 0;
  std::map<std::string, std::string> headers;  ///< by lower-case name

  bool ok() const { return status == 200 || status == 206; }
  /// Empty when absent.
  std::string header(const std::string& name) const;
};

struct Request {
  std::string url;
  std::string subject;  ///< what errors start with
  uint64_t first_byte = 0;
  /// Given each piece of a successful response's body. Without it the request is a HEAD.
  std::function<void(const Response&, std::string_view)> on_body;
  /// Called at least once a second, data or not. May be empty, and may throw to cancel.
  std::function<void()> on_tick;
  std::chrono::seconds timeout{0};  ///< if not zero, replaces the options' stall timeout
};

/// How often a failure that may pass is tried again, and the pause before retry 0, 1, ...
inline constexpr int kRetries = 3;
void back_off(int retry);

/// Percent-encodes all but the slashes.
std::string escape_path(std::string_view path);

/// Talks to a hub and to the hosts that it redirects to. Redirects are followed here and not by
/// libcurl, so that each hop is checked before it is given the token.
class HttpClient {
 public:
  explicit HttpClient(const HubOptions& options);

  /// Returns the last hop's response, with the "x-" headers of earlier hops: the hub describes a
  /// file in its redirect. A HEAD stops at a redirect that has the whole description.
  Response send(const Request& request);

 private:
  Response exchange(const std::string& url, const Request& request);

  const HubOptions& options_;
  std::string hub_origin_;
  std::unique_ptr<void, void (*)(void*)> curl_;
};

}  // namespace godwit::hub
