#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "hub/http.h"

namespace godwit::hub {

struct RemoteFile {
  std::string path;
  std::string hash;  ///< the SHA-256 of an LFS file, or git's SHA-1 of another
  uint64_t size = 0;
};

/// The newest commit of a repository's main branch, as the hub describes it. Every path, hash and
/// commit that it returns is safe to use in a file name.
class Repository {
 public:
  /// `probe` is a file that should exist. It is asked for if the hub, as some mirrors do, will not
  /// list the files. `timeout` is that of a Request, for this first contact.
  Repository(std::string name, const std::string& probe, const HubOptions& options,
             std::chrono::seconds timeout);

  const std::string& name() const { return name_; }
  const std::string& commit() const { return commit_; }

  bool listed() const { return listed_; }
  /// Every file; or, from a hub without a listing, those found so far.
  std::vector<std::string> paths() const;
  bool has(const std::string& path);
  RemoteFile describe(const std::string& path);

  /// Sends `request` for the file, and throws unless the hub grants it.
  void get(const std::string& path, Request request);

 private:
  bool read_listing(std::string_view text);
  Response head(const std::string& revision, const std::string& path,
                std::chrono::seconds timeout = {});
  std::string file_url(const std::string& revision, const std::string& path) const;
  [[noreturn]] void fail_with(const Response& response, const std::string& subject) const;

  std::string name_;
  std::string endpoint_;
  bool has_token_;
  HttpClient http_;
  std::string commit_;
  bool listed_ = false;
  std::map<std::string, std::optional<RemoteFile>> files_;  ///< empty until described
};

}  // namespace godwit::hub
