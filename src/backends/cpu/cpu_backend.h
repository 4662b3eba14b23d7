#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "backends/backend.h"

namespace godwit::cpu {

/// The instruction sets that the kernels are built for.
enum class Isa : uint8_t { kPortable, kAvx2, kAvx512, kNeon };

/// Whether this build has the kernels, and this processor can run them.
bool is_usable(Isa isa);

struct Options {
  int threads = 0;         ///< 0 means every available core
  std::optional<Isa> isa;  ///< by default, the fastest usable one
};

std::unique_ptr<Backend> make_backend(const Options& options = {});

}  // namespace godwit::cpu
