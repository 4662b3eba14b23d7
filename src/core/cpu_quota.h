#pragma once

#include <cstdint>
#include <filesystem>
#include <fstream>
#include <optional>

namespace godwit {

/// How many cores' worth of time a container may use, rounded up, if it has a limit.
inline std::optional<int> cpu_quota(const std::filesystem::path& cgroup = "/sys/fs/cgroup") {
  // Without a limit, version 2 of cgroups has "max" for the quota, and version 1 has -1.
  int64_t quota = 0;
  int64_t period = 0;
  if (!(std::ifstream(cgroup / "cpu.max") >> quota >> period)) {
    std::ifstream(cgroup / "cpu/cpu.cfs_quota_us") >> quota;
    std::ifstream(cgroup / "cpu/cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return std::nullopt;
  return static_cast<int>((quota - 1) / period + 1);
}

}  // namespace godwit
