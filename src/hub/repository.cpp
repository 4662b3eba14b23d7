#include "hub/repository.h"

#include <nlohmann/json.hpp>
#include <utility>

#include "core/json.h"
#include "hub/names.h"

namespace godwit::hub {
namespace {

using nlohmann::json;

constexpr size_t kMaxListingBytes = size_t{32} << 20;
constexpr uint64_t kMaxFileBytes = uint64_t{1} << 46;

std::string text_field(const json& object, const char* key) {
  const auto found = object.find(key);
  return found != object.end() && found->is_string() ? found->get<std::string>() : std::string();
}

std::optional<RemoteFile> checked(const std::string& path, std::string_view hash,
                                  std::optional<uint64_t> size) {
  if (!is_hash(hash) || !size || *size > kMaxFileBytes) return std::nullopt;
  return RemoteFile{.path = path, .hash = std::string(hash), .size = *size};
}

// Mirrors list names alone, and the hub masks the hashes of a gated model.
std::optional<RemoteFile> from_listing(const std::string& path, const json& entry) {
  const auto size = entry.find("size");
  if (size == entry.end() || !size->is_number_unsigned()) return std::nullopt;
  const auto lfs = entry.find("lfs");
  const bool in_lfs = lfs != entry.end() && lfs->is_object();
  return checked(path, in_lfs ? text_field(*lfs, "sha256") : text_field(entry, "blobId"),
                 size->get<uint64_t>());
}

std::optional<RemoteFile> from_headers(const std::string& path, const Response& response) {
  const auto either = [&](const char* linked, const char* plain) {
    return response.header(response.headers.contains(linked) ? linked : plain);
  };
  const std::string etag = either("x-linked-etag", "etag");
  return checked(path, trim(etag, "W/\""),
                 leading_number(either("x-linked-size", "content-length")));
}

bool is_refusal(int status) { return status == 401 || status == 403 || status == 404; }

}  // namespace

Repository::Repository(std::string name, const std::string& probe, const HubOptions& options,
                       std::chrono::seconds timeout)
    : name_(std::move(name)),
      endpoint_(trim(options.endpoint, "/")),
      has_token_(!options.token.empty()),
      http_(options) {
  std::string listing;
  const auto append = [&](const Response&, std::string_view piece) {
    require(listing.size() + piece.size() <= kMaxListingBytes,
            "{}: the hub's list of files is over the limit of {} bytes", name_, kMaxListingBytes);
    listing += piece;
  };
  const Response answer =
      http_.send({.url = fmt::format("{}/api/models/{}/revision/main?blobs=true", endpoint_, name_),
                  .subject = name_,
                  .on_body = append,
                  .timeout = timeout});
  listed_ = answer.ok() && read_listing(listing);
  if (!listed_) {
    const Response probed = head("main", probe, timeout);
    if (!probed.ok())
      fail_with(answer.status == 429 || answer.status > 501 ? answer : probed, name_);
    commit_ = probed.header("x-repo-commit");
    files_[probe] = from_headers(probe, probed);
  }
  require(is_commit(commit_), "{}: {} names no valid commit; is it a model hub?", name_,
          printable(endpoint_));
}

bool Repository::read_listing(std::string_view text) {
  if (!trim(text).starts_with('{')) return false;
  const json listing = parse_json(text, name_ + ": the hub's list of files");
  const auto siblings = listing.find("siblings");
  if (siblings == listing.end() || !siblings->is_array()) return false;
  commit_ = text_field(listing, "sha");
  for (const json& entry : *siblings) {
    const std::string path = text_field(entry, "rfilename");
    if (is_safe_path(path)) files_[path] = from_listing(path, entry);
  }
  return true;
}

std::vector<std::string> Repository::paths() const {
  std::vector<std::string> paths;
  paths.reserve(files_.size());
  for (const auto& [path, file] : files_) paths.push_back(path);
  return paths;
}

bool Repository::has(const std::string& path) {
  if (listed_ || files_.contains(path)) return files_.contains(path);
  const Response response = head(commit_, path);
  if (response.status == 404) return false;
  if (!response.ok()) fail_with(response, name_ + '/' + path);
  files_[path] = from_headers(path, response);
  return true;
}

RemoteFile Repository::describe(const std::string& path) {
  std::optional<RemoteFile>& file = files_.at(path);
  if (!file) {
    const Response response = head(commit_, path);
    if (!response.ok()) fail_with(response, name_ + '/' + path);
    file = from_headers(path, response);
    require(file.has_value(), "{}/{}: the hub gives no valid hash and size for it", name_, path);
  }
  return *file;
}

void Repository::get(const std::string& path, Request request) {
  request.url = file_url(commit_, path);
  const Response response = http_.send(request);
  if (!response.ok()) fail_with(response, request.subject);
}

Response Repository::head(const std::string& revision, const std::string& path,
                          std::chrono::seconds timeout) {
  return http_.send(
      {.url = file_url(revision, path), .subject = name_ + '/' + path, .timeout = timeout});
}

std::string Repository::file_url(const std::string& revision, const std::string& path) const {
  return fmt::format("{}/{}/resolve/{}/{}", endpoint_, name_, revision, escape_path(path));
}

void Repository::fail_with(const Response& response, const std::string& subject) const {
  std::string status = fmt::format("HTTP {}", response.status);
  if (const std::string said = response.header("x-error-message"); !said.empty()) {
    status += ": " + printable(said);
  }
  require(is_refusal(response.status), "{}: the hub failed ({}); try again later", subject, status);

  // The hub answers a stranger with 401 whether a model is private or does not exist.
  const char* access =
      has_token_ ? "that your token may read it" : "set HF_TOKEN if the model is gated or private";
  if (commit_.empty()) {
    fail("{}: no such file or folder here, and the hub refused it ({}); check the name, and {}",
         subject, status, access);
  }
  fail("{}: the hub refused it ({}); check the model's terms, and {}", subject, status, access);
}

}  // namespace godwit::hub
