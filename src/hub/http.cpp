#include "hub/http.h"

#include <curl/curl.h>

#include <algorithm>
#include <array>
#include <exception>
#include <thread>

#include "hub/names.h"

namespace godwit::hub {
namespace {

constexpr int kMaxRedirects = 10;
constexpr size_t kMaxHeaders = 1000;
constexpr long kReceiveBufferBytes = 512 << 10;
constexpr std::chrono::seconds kConnectTimeout{15};

/// A part of the URL that results from following `steps`, or empty if one of them is malformed.
std::string url_part(std::initializer_list<std::string> steps, CURLUPart part) {
  const std::unique_ptr<CURLU, void (*)(CURLU*)> url(curl_url(), curl_url_cleanup);
  for (const std::string& step : steps) {
    if (curl_url_set(url.get(), CURLUPART_URL, step.c_str(), 0) != CURLUE_OK) return {};
  }
  char* text = nullptr;
  curl_url_get(url.get(), part, &text, part == CURLUPART_PORT ? CURLU_DEFAULT_PORT : 0);
  const std::unique_ptr<char, void (*)(void*)> owner(text, curl_free);
  return text != nullptr ? text : "";
}

/// "scheme://host:port" with the default port spelled out, or empty if `url` is not HTTP(S).
std::string origin_of(const std::string& url) {
  const auto part = [&](CURLUPart which) { return lower_case(url_part({url}, which)); };
  const std::string scheme = part(CURLUPART_SCHEME);
  if (scheme != "http" && scheme != "https") return {};
  return scheme + "://" + part(CURLUPART_HOST) + ':' + part(CURLUPART_PORT);
}

bool is_busy(int status) {
  return status == 429 || status == 500 || (status >= 502 && status <= 504);
}

/// The state that libcurl's callbacks share. They return to C, so an exception waits here.
struct Transfer {
  const Request& request;
  Response response;
  std::exception_ptr exception;

  template <class F>
  bool attempt(const F& action) noexcept {
    try {
      action();
    } catch (...) {
      exception = std::current_exception();
    }
    return !exception;
  }

  void add_header(std::string_view line) {
    if (line.starts_with("HTTP/")) {  // an interim response may have come before
      const std::string_view code = line.substr(line.find(' ') + 1);
      response = {.status = static_cast<int>(leading_number(code).value_or(0))};
    } else if (const size_t colon = line.find(':'); colon != std::string_view::npos) {
      require(response.headers.size() < kMaxHeaders, "{}: too many HTTP headers", request.subject);
      response.headers[lower_case(line.substr(0, colon))] = trim(line.substr(colon + 1));
    }
  }

  static size_t on_header(char* data, size_t /*one*/, size_t size, Transfer* self) {
    return self->attempt([&] { self->add_header({data, size}); }) ? size : 0;
  }

  // Stops at the body of a failure, which is of no use and need not end.
  static size_t on_body(char* data, size_t /*one*/, size_t size, Transfer* self) {
    const auto deliver = [&] { self->request.on_body(self->response, {data, size}); };
    return self->response.ok() && self->attempt(deliver) ? size : 0;
  }

  static int on_tick(Transfer* self, curl_off_t, curl_off_t, curl_off_t, curl_off_t) {
    return !self->request.on_tick || self->attempt(self->request.on_tick) ? 0 : 1;
  }
};

}  // namespace

std::string Response::header(const std::string& name) const {
  const auto found = headers.find(name);
  return found != headers.end() ? found->second : std::string();
}

void back_off(int retry) { std::this_thread::sleep_for(std::chrono::milliseconds(250 << retry)); }

std::string escape_path(std::string_view path) {
  std::string escaped;
  for (const char c : path) {
    const bool plain = (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') ||
                       std::string_view("/-._~").find(c) != std::string_view::npos;
    escaped += plain ? std::string(1, c) : fmt::format("%{:02X}", static_cast<unsigned char>(c));
  }
  return escaped;
}

HttpClient::HttpClient(const HubOptions& options)
    : options_(options),
      hub_origin_(origin_of(options.endpoint)),
      curl_(curl_easy_init(), curl_easy_cleanup) {
  require(curl_ != nullptr, "libcurl could not start");
  require(!hub_origin_.empty(), "HF_ENDPOINT: '{}' is not an http:// or https:// address",
          printable(options.endpoint));
  require(std::ranges::all_of(options.token, [](char c) { return c > ' ' && c <= '~'; }),
          "the hub token (HF_TOKEN or the token file) has a space or a character outside ASCII");
}

Response HttpClient::send(const Request& request) {
  std::string url = request.url;
  std::map<std::string, std::string> described;
  for (int hop = 0; hop <= kMaxRedirects; ++hop) {
    Response response = exchange(url, request);
    for (int retry = 0; retry < kRetries && is_busy(response.status); ++retry) {
      back_off(retry);
      response = exchange(url, request);
    }
    for (const auto& [name, value] : described) response.headers[name] = value;

    const std::string location = response.header("location");
    if (response.status / 100 != 3 || location.empty()) return response;
    if (!request.on_body && response.headers.contains("x-linked-etag") &&
        response.headers.contains("x-linked-size")) {
      response.status = 200;
      return response;
    }
    const std::string target = url_part({url, location}, CURLUPART_URL);
    const std::string origin = origin_of(target);
    require(!origin.empty(), "{}: redirected to an address that is not HTTP", request.subject);
    require(origin.starts_with("https:") || !origin_of(url).starts_with("https:"),
            "{}: redirected from HTTPS to {}, which is not encrypted", request.subject, origin);
    for (const auto& header : response.headers) {
      if (header.first.starts_with("x-")) described.insert(header);
    }
    url = target;
  }
  fail("{}: more than {} redirects", request.subject, kMaxRedirects);
}

Response HttpClient::exchange(const std::string& url, const Request& request) {
  const std::string origin = origin_of(url);
  const auto timeout = request.timeout.count() > 0 ? request.timeout : options_.stall_timeout;
  Transfer transfer{.request = request};
  std::array<char, CURL_ERROR_SIZE> cause{};

  curl_easy_reset(curl_.get());  // keeps open connections
  const auto set = [&](CURLoption option, auto value) {
    curl_easy_setopt(curl_.get(), option, value);
  };
  set(CURLOPT_URL, url.c_str());
  set(CURLOPT_USERAGENT, "godwit");
  set(CURLOPT_NOBODY, request.on_body ? 0L : 1L);
  if (request.first_byte > 0) set(CURLOPT_RANGE, fmt::format("{}-", request.first_byte).c_str());
  if (origin == hub_origin_ && !options_.token.empty()) {
    set(CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
    set(CURLOPT_XOAUTH2_BEARER, options_.token.c_str());
  }
  if (origin.starts_with("http:") && !options_.http_proxy.empty()) {
    set(CURLOPT_PROXY, options_.http_proxy.c_str());
  }
  if (!options_.ca_bundle.empty()) set(CURLOPT_CAINFO, options_.ca_bundle.c_str());
  set(CURLOPT_CONNECTTIMEOUT, static_cast<long>(std::min(timeout, kConnectTimeout).count()));
  set(CURLOPT_LOW_SPEED_LIMIT, 1L);
  set(CURLOPT_LOW_SPEED_TIME, static_cast<long>(timeout.count()));
  set(CURLOPT_BUFFERSIZE, kReceiveBufferBytes);
  set(CURLOPT_ERRORBUFFER, cause.data());
  set(CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
  set(CURLOPT_HEADERFUNCTION, Transfer::on_header);
  set(CURLOPT_HEADERDATA, &transfer);
  set(CURLOPT_WRITEFUNCTION, Transfer::on_body);
  set(CURLOPT_WRITEDATA, &transfer);
  set(CURLOPT_XFERINFOFUNCTION, Transfer::on_tick);
  set(CURLOPT_XFERINFODATA, &transfer);
  set(CURLOPT_NOPROGRESS, 0L);

  const CURLcode result = curl_easy_perform(curl_.get());
  // Closing a connection later must not call back into this frame.
  set(CURLOPT_NOPROGRESS, 1L);
  set(CURLOPT_ERRORBUFFER, static_cast<char*>(nullptr));

  if (transfer.exception) std::rethrow_exception(transfer.exception);
  if (result != CURLE_OK && result != CURLE_WRITE_ERROR) {
    throw NetworkError(
        fmt::format("{}: the connection to {} failed: {}", request.subject, origin,
                    printable(cause[0] != 0 ? cause.data() : curl_easy_strerror(result))));
  }
  return std::move(transfer.response);
}

}  // namespace godwit::hub
