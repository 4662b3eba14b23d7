#include "hub/cache.h"

#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <functional>
#include <tuple>

#include "core/error.h"
#include "hub/names.h"

namespace godwit::hub {

namespace fs = std::filesystem;

Cache::Cache(const fs::path& root, const std::string& repository) {
  std::string name = "models--" + repository;
  name.replace(name.find('/'), 1, "--");
  folder_ = root / name;
  locks_ = root / ".locks" / name;
}

fs::path Cache::partial_blob(const std::string& hash) const { return blob(hash + ".incomplete"); }

fs::path Cache::snapshot(const std::string& commit) const { return folder_ / "snapshots" / commit; }

std::vector<std::string> Cache::commits() const {
  std::string main;
  std::ifstream(folder_ / "refs" / "main") >> main;

  std::vector<std::tuple<bool, fs::file_time_type, std::string>> ranked;
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(folder_ / "snapshots", ignored)) {
    const std::string commit = entry.path().filename();
    if (is_commit(commit))
      ranked.emplace_back(commit == main, entry.last_write_time(ignored), commit);
  }
  std::sort(ranked.begin(), ranked.end(), std::greater());

  std::vector<std::string> commits;
  commits.reserve(ranked.size());
  for (const auto& entry : ranked) commits.push_back(std::get<std::string>(entry));
  return commits;
}

std::vector<std::string> Cache::paths(const std::string& commit) const {
  const fs::path folder = snapshot(commit);
  std::vector<std::string> paths;
  std::error_code ignored;
  for (const auto& entry : fs::recursive_directory_iterator(
           folder, fs::directory_options::skip_permission_denied, ignored)) {
    if (entry.is_regular_file(ignored)) paths.push_back(entry.path().lexically_relative(folder));
  }
  return paths;
}

bool Cache::known_absent(const std::string& commit, const std::string& path) const {
  std::error_code ignored;
  return fs::exists(folder_ / ".no_exist" / commit / path, ignored);
}

void Cache::link(const std::string& commit, const std::string& path,
                 const std::string& hash) const {
  const fs::path link = snapshot(commit) / path;
  make_folder(link.parent_path());
  std::error_code error;
  fs::remove(link, error);
  fs::create_symlink(blob(hash).lexically_relative(link.parent_path()), link, error);
  if (error == std::errc::operation_not_permitted || error == std::errc::operation_not_supported ||
      error == std::errc::function_not_supported) {
    fs::rename(blob(hash), link, error);  // a file system without links, such as exFAT
  }
  require(!error, "{}: {}", link.string(), error.message());
}

void Cache::record(const std::string& commit, const std::vector<std::string>& absent) const {
  const auto write = [](const fs::path& path, const std::string& text) {
    std::error_code ignored;
    fs::create_directories(path.parent_path(), ignored);
    return static_cast<bool>(std::ofstream(path) << text << std::flush);
  };
  for (const std::string& path : absent) write(folder_ / ".no_exist" / commit / path, "");

  // Renamed into place, so that a reader or a full disk never leaves half a commit.
  const fs::path draft = folder_ / fmt::format(".main.{}", getpid());
  std::error_code ignored;
  fs::create_directories(folder_ / "refs", ignored);
  if (write(draft, commit)) fs::rename(draft, folder_ / "refs" / "main", ignored);
  fs::remove(draft, ignored);
}

void make_folder(const fs::path& path) {
  std::error_code error;
  fs::create_directories(path, error);
  require(!error, "{}: cannot create this cache folder: {}; HF_HOME chooses another place",
          path.string(), error.message());
}

}  // namespace godwit::hub
