#pragma once

#include <filesystem>
#include <string>
#include <vector>

namespace godwit::hub {

/// One repository's part of the cache that huggingface_hub defines:
///   models--OWNER--NAME/blobs/HASH              contents; HASH.incomplete while they arrive
///   models--OWNER--NAME/snapshots/COMMIT/PATH   a relative link to a blob
///   models--OWNER--NAME/.no_exist/COMMIT/PATH   an empty file: the commit has no PATH
///   models--OWNER--NAME/refs/main               the branch's commit
///   .locks/models--OWNER--NAME/HASH.lock        held with flock() by the blob's writer
class Cache {
 public:
  Cache(const std::filesystem::path& root, const std::string& repository);

  std::filesystem::path blobs() const { return folder_ / "blobs"; }
  std::filesystem::path blob(const std::string& hash) const { return blobs() / hash; }
  std::filesystem::path partial_blob(const std::string& hash) const;
  std::filesystem::path lock(const std::string& hash) const { return locks_ / (hash + ".lock"); }
  std::filesystem::path snapshot(const std::string& commit) const;

  /// The commits that have a snapshot: that of main, then the others from the newest.
  std::vector<std::string> commits() const;
  std::vector<std::string> paths(const std::string& commit) const;
  bool known_absent(const std::string& commit, const std::string& path) const;

  void link(const std::string& commit, const std::string& path, const std::string& hash) const;

  /// Notes that main is at `commit`, which lacks `absent`. A cache that cannot be written goes
  /// without: these notes only save questions to the hub.
  void record(const std::string& commit, const std::vector<std::string>& absent) const;

 private:
  std::filesystem::path folder_;
  std::filesystem::path locks_;
};

/// Like create_directories(), but throws an Error.
void make_folder(const std::filesystem::path& path);

}  // namespace godwit::hub
