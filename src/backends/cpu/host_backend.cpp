#include "backends/cpu/host_backend.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <optional>
#include <string_view>

#include "core/error.h"

namespace godwit::cpu {
namespace {

/// The number after the word `key` in one of the kernel's files, or its first if there is no key.
std::optional<size_t> kernel_figure(const char* path, std::string_view key = {}) {
  std::ifstream file(path);
  std::string word;
  while (word != key && file >> word) {
  }
  size_t figure = 0;
  return file >> figure ? std::optional(figure) : std::nullopt;
}

size_t container_room(const char* limit_path, const char* stat_path, std::string_view used_key) {
  const size_t limit = kernel_figure(limit_path).value_or(SIZE_MAX);
  return limit - std::min(limit, kernel_figure(stat_path, used_key).value_or(0));
}

}  // namespace

size_t HostBackend::free_bytes() const {
  const auto available_kib = kernel_figure("/proc/meminfo", "MemAvailable:");
  const size_t available =
      available_kib ? *available_kib * 1024 : size_t{1} * sysconf(_SC_PHYS_PAGES) * getpagesize();
  // Versions 2 and 1 of cgroups. Cached files give way, so only anonymous memory counts as used.
  return std::min(
      {available, container_room("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory.stat", "anon"),
       container_room("/sys/fs/cgroup/memory/memory.limit_in_bytes",
                      "/sys/fs/cgroup/memory/memory.stat", "total_rss")});
}

Buffer HostBackend::allocate(size_t bytes) {
  // Every token streams all the weights, and would miss the TLB once per small page.
  constexpr size_t kHugePage = 2 << 20;
  const bool huge = bytes >= kHugePage;
  void* memory = nullptr;
  const int error = posix_memalign(&memory, huge ? kHugePage : Arena::kAlignment, bytes);
  require(error == 0, "cannot allocate {} bytes of host memory", bytes);
  if (huge) madvise(memory, bytes, MADV_HUGEPAGE);
  return {static_cast<std::byte*>(memory), std::free};
}

void HostBackend::upload(void* to, const void* from, size_t bytes) {
  std::copy_n(static_cast<const std::byte*>(from), bytes, static_cast<std::byte*>(to));
}

void HostBackend::download(void* to, const void* from, size_t bytes) { upload(to, from, bytes); }

void HostBackend::pack_random(const MatrixShape& shape, RandomWeights random, void* to) {
  pack(random_matrix(shape, random, pool_), to);
}

void HostBackend::fill_random(const MatrixShape& shape, RandomWeights random, std::byte* pinned) {
  godwit::fill_random(shape, random, pinned, pool_);
}

}  // namespace godwit::cpu
