#pragma once

#include <chrono>
#include <filesystem>
#include <functional>
#include <string>
#include <string_view>

#include "core/progress.h"

namespace godwit {

struct HubOptions {
  std::string endpoint = "https://huggingface.co";
  std::filesystem::path cache;      ///< the folder that holds `models--OWNER--NAME`
  std::string token;                ///< sent to the endpoint's scheme, host and port alone
  std::string http_proxy;           ///< for plain HTTP; libcurl finds the other proxies itself
  std::filesystem::path ca_bundle;  ///< replaces the system's trusted certificates
  std::chrono::seconds stall_timeout{30};  ///< a connection silent for this long is given up
  bool offline = false;                    ///< use the cache and nothing else
  bool refresh = false;  ///< look for a newer revision even when the cache has the whole model

  /// Told, in one line, of what the user should know but is no error, such as a wait for another
  /// process. May be empty.
  std::function<void(std::string_view)> notify;

  /// Reads the variables that huggingface_hub reads (see docs/hub.md).
  static HubOptions from_environment();
};

/// Turns a MODEL argument into a checkpoint folder or a GGUF file (the first, if it is split).
/// A path that exists is returned as it is. Anything else is a hub name, `OWNER/NAME[:QUANT]`,
/// whose missing files are downloaded into the cache and checked against their hashes. `progress`
/// counts the bytes of all those files together, and is not called when there are none.
std::filesystem::path resolve_model(std::string_view model, const HubOptions& options,
                                    const Progress& progress = {});

}  // namespace godwit
