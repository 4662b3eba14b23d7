// A small trained model, which is not part of the repository.
#pragma once

#include <cstdlib>
#include <filesystem>

namespace godwit {

/// The environment's GODWIT_SHARED overrides the build's. The folder may be absent.
inline std::filesystem::path trained_model() {
  const char* shared = std::getenv("GODWIT_SHARED");  // NOLINT(concurrency-mt-unsafe)
  return std::filesystem::path(shared ? shared : GODWIT_SHARED) / "models/tiny-flash-next";
}

}  // namespace godwit
