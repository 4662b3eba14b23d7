#include "library/targets.h"

#include <atomic>
#include <cstdlib>
#include <map>
#include <new>

#include "emulation.h"

namespace {

std::atomic<int64_t> allocations = 0;

}  // namespace

void* operator new(size_t bytes) {
  ++allocations;
  if (void* memory = std::malloc(std::max<size_t>(bytes, 1))) return memory;
  throw std::bad_alloc();
}

void* operator new(size_t bytes, const std::nothrow_t& /*tag*/) noexcept {
  ++allocations;
  return std::malloc(std::max<size_t>(bytes, 1));
}

void operator delete(void* memory) noexcept { std::free(memory); }
void operator delete(void* memory, size_t /*bytes*/) noexcept { std::free(memory); }

namespace godwit::test {

const std::vector<std::string>& target_names() {
  static const std::vector<std::string> names = {"reference",     "cpu_portable", "cpu_avx2",
                                                 "cpu_avx512",    "cpu_neon",     "cuda",
                                                 "cuda_portable", "vulkan"};
  return names;
}

Device open_target(const std::string& name, int threads) {
  if (name == "reference") return Device::reference();
  if (name.starts_with("cuda")) return Device::cuda({.portable = name == "cuda_portable"});
  if (name == "vulkan") return vulkan_device();
  const std::map<std::string, Isa> sets = {{"cpu_portable", Isa::kPortable},
                                           {"cpu_avx2", Isa::kAvx2},
                                           {"cpu_avx512", Isa::kAvx512},
                                           {"cpu_neon", Isa::kNeon}};
  return Device::cpu({threads, sets.at(name)});
}

void OnDevice::SetUp() {
  try {
    device_ = open_target(GetParam());
  } catch (const Error& error) {
    GTEST_SKIP() << "unusable: " << error.what();
  }
}

bool may_allocate(const Device& device) {
  return device.name() == "reference" || is_vulkan(device);
}

bool is_emulated(const Device& device) { return names_emulated_gpu(device.name()); }

int64_t count_allocations(const std::function<void()>& work) {
  const int64_t before = allocations;
  work();
  return allocations - before;
}

}  // namespace godwit::test
