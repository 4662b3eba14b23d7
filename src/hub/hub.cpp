#include "hub/hub.h"

#include <algorithm>
#include <optional>

#include "hub/cache.h"
#include "hub/download.h"
#include "hub/repository.h"
#include "hub/selection.h"

namespace godwit {
namespace hub {
namespace {

namespace fs = std::filesystem;

// How long the hub may keep us waiting when the cache could serve instead.
constexpr std::chrono::seconds kBriefWait{3};

struct CachedModel {
  fs::path path;
  bool complete = false;  ///< if not, the hub may have optional files that another client skipped
};

fs::path entry_point(const fs::path& snapshot, const Selection& selection) {
  return selection.gguf.empty() ? snapshot : snapshot / selection.gguf;
}

std::optional<CachedModel> find_in_snapshot(const ModelName& name, const Cache& cache,
                                            const std::string& commit) {
  const fs::path snapshot = cache.snapshot(commit);
  const std::vector<std::string> paths = cache.paths(commit);
  const FileSource source{
      .paths = paths,
      .has = [&](const std::string& path) { return std::ranges::count(paths, path) > 0; },
      .fetch = [&](const std::string& path) { return snapshot / path; }};
  const auto known_absent = [&](const std::string& path) {
    return cache.known_absent(commit, path);
  };
  try {
    const Selection selection = select_files(name, source);
    return CachedModel{.path = entry_point(snapshot, selection),
                       .complete = std::ranges::all_of(selection.absent, known_absent)};
  } catch (const Error&) {
    return std::nullopt;
  }
}

// Pulling one quantization moves main past the snapshots that hold the others.
std::optional<CachedModel> find_in_cache(const ModelName& name, const Cache& cache) {
  for (const std::string& commit : cache.commits()) {
    if (auto cached = find_in_snapshot(name, cache, commit)) return cached;
  }
  return std::nullopt;
}

fs::path pull(const ModelName& name, Repository& repository, const Cache& cache,
              const HubOptions& options, const Progress& progress) {
  require(repository.listed() || name.variant.empty() || name.variant == probe_file(name),
          "{}: this hub does not list files, so name the one you want: OWNER/NAME:FILE.gguf",
          name.repository);
  const fs::path snapshot = cache.snapshot(repository.commit());
  const auto has = [&](const std::string& path) { return repository.has(path); };
  const auto fetch = [&](const std::string& path) {
    download(repository, {path}, cache, options, {});
    return snapshot / path;
  };
  const Selection selection = select_files(name, {repository.paths(), has, fetch});
  download(repository, selection.files, cache, options, progress);
  cache.record(repository.commit(), selection.absent);
  return entry_point(snapshot, selection);
}

fs::path resolve(std::string_view text, const ModelName& name, const HubOptions& options,
                 const Progress& progress) {
  const Cache cache(options.cache, name.repository);
  const std::optional<CachedModel> cached = find_in_cache(name, cache);
  if (cached && (options.offline || (cached->complete && !options.refresh))) return cached->path;
  require(!options.offline,
          "{}: no such file or folder, not complete in the cache {}, and HF_HUB_OFFLINE is set",
          text, options.cache.string());

  std::optional<Repository> repository;
  try {
    repository.emplace(name.repository, probe_file(name), options,
                       cached ? kBriefWait : options.stall_timeout);
  } catch (const Error& error) {
    if (!cached) throw;
    if (options.notify) options.notify(fmt::format("{}; using the cached copy", error.what()));
    return cached->path;
  }
  return pull(name, *repository, cache, options, progress);
}

}  // namespace
}  // namespace hub

std::filesystem::path resolve_model(std::string_view model, const HubOptions& options,
                                    const Progress& progress) {
  std::error_code error;
  if (std::filesystem::exists(model, error)) return model;
  const std::optional<hub::ModelName> name = hub::parse_model_name(model);
  if (!name) {
    require(!error, "{}: {}", hub::printable(model), error.message());
    fail("{}: no such file or folder, and not a hub name (OWNER/NAME or OWNER/NAME:QUANT)",
         hub::printable(model));
  }
  return hub::resolve(model, *name, options, progress);
}

}  // namespace godwit
