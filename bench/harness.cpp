#include "harness.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <map>

#include "core/error.h"
#include "core/numeric.h"
#include "core/thread_pool.h"

namespace godwit::bench {
namespace {

// What an H100 80GB HBM3 reaches in a large copy and a large bf16 product, per microsecond.
constexpr double kPeakBytes = 3.02e6;
constexpr double kPeakFlops = 798e6;
constexpr double kRotatedBytes = 200e6;  // four times its L2
constexpr int kReplays = 15;

template <class Run>
std::multimap<std::string, Run*>& cases() {
  static std::multimap<std::string, Run*> registered;
  return registered;
}

/// What Vulkan's times are compared with, by name.
std::map<std::string, double> cuda_times;

double median_us(const test::Recording& recording, int replays) {
  recording.replay();
  std::vector<double> times(replays);
  for (double& time : times) time = recording.replay();
  std::ranges::sort(times);
  return times[times.size() / 2];
}

/// Runs the cases whose names hold `wanted`, and returns how many failed.
template <class Run, class... Args>
int run_cases(std::string_view wanted, const Args&... args) {
  int matches = 0;
  int failures = 0;
  std::string names;
  for (const auto& [name, run] : cases<Run>()) {
    names += (names.empty() ? "" : "; ") + name;
    if (name.find(wanted) == std::string::npos) continue;
    ++matches;
    try {
      run(args...);
    } catch (const Error& error) {
      fmt::print("{} FAILED: {}\n", name, error.what());
      ++failures;
    }
  }
  require(matches > 0, "no case's name holds '{}'. The cases are: {}", wanted, names);
  return failures;
}

int run_gpu_cases(const Device& gpu, std::string_view wanted) {
  fmt::print("{}\n{:58}{:>9}{:>9}{:>9}{:>10}{:>9}{:>9}\n", gpu.name(), "Work (us)", "Time",
             "Target", "Floor", "Roofline", "Early", cuda_times.empty() ? "" : "To CUDA");
  return run_cases<void(const Device&)>(wanted, gpu);
}

int run_cpu_cases(std::string_view wanted) {
  fmt::print("{}\n{:58}{:>11}{:>10}{:>8}{:>11}{:>9}\n", Device::cpu().name(), "Work (us)",
             "Reference", "1 thread", "Gain", "All cores", "Scaling");
  return run_cases<void()>(wanted);
}

}  // namespace

GpuCase::GpuCase(const char* name, void (*run)(const Device&)) {
  cases<void(const Device&)>().emplace(name, run);
}

CpuCase::CpuCase(const char* name, void (*run)()) { cases<void()>().emplace(name, run); }

DType activation_type(const Device& device) {
  return device.is_host() || test::is_vulkan(device) ? DType::kF32 : DType::kBF16;
}

int sets_for(double bytes) {
  return std::max(2, static_cast<int>(std::ceil(kRotatedBytes / bytes)));
}

void time_on_gpu(const Device& device, const std::string& name, Work work, double target_us,
                 int sets, const Call& call, bool has_constants) {
  const int calls = round_up(4, sets);
  const auto time = [&](bool constants_ready) {
    const test::Recording recording(device, [&](const Stream& stream) {
      for (int i = 0; i < calls; ++i) call(i % sets, {stream.handle, constants_ready});
    });
    return median_us(recording, kReplays) / calls;
  };
  const double us = time(false);
  const double floor = std::max(work.bytes / kPeakBytes, work.flops / kPeakFlops);
  const bool is_cuda = !test::is_vulkan(device);
  if (is_cuda) cuda_times[name] = us;
  const bool compares = !is_cuda && cuda_times.contains(name);
  fmt::print("{:58}{:9.1f}{:>9}{:9.1f}{:9.0f}%{:>9}{:>9}\n", name, us,
             is_cuda && target_us > 0 ? fmt::format("{}", target_us) : "", floor, 100 * floor / us,
             is_cuda && has_constants ? fmt::format("{:.1f}", time(true)) : "",
             compares ? fmt::format("{:.2f}x", us / cuda_times[name]) : "");
  std::fflush(stdout);
}

void time_on_cpu(const std::string& name,
                 const std::function<std::function<void()>(const Device&)>& prepare) {
  const auto time = [&](const Device& device, int replays) {
    const std::function<void()> call = prepare(device);
    return median_us({device, [&](const Stream&) { call(); }}, replays);
  };
  const double reference = time(Device::reference(), 3);
  const double one = time(Device::cpu({.threads = 1}), kReplays);
  const double all = time(Device::cpu(), kReplays);
  fmt::print("{:58}{:11.0f}{:10.0f}{:7.1f}x{:11.0f}{:8.1f}x\n", name, reference, one,
             reference / one, all, one / all);
  std::fflush(stdout);
}

void require_close(const std::string& what, const std::vector<float>& found,
                   const std::vector<float>& expected, double tolerance) {
  require(found.size() == expected.size() && !found.empty(), "{}: sizes differ", what);
  double error = 0;
  double norm = 0;
  for (size_t i = 0; i < found.size(); ++i) {
    error += std::pow(double{found[i]} - expected[i], 2);
    norm += std::pow(double{expected[i]}, 2);
  }
  const double relative = std::sqrt(error / norm);
  require(relative <= tolerance, "{}: relative error {:.3g} exceeds {}", what, relative, tolerance);
}

}  // namespace godwit::bench

int main(int argc, char** argv) {
  const std::string_view device = argc > 1 ? argv[1] : "";
  if (argc > 3 ||
      (device != "cpu" && device != "cuda" && device != "vulkan" && device != "cuda,vulkan")) {
    fmt::print(stderr, "usage: kernel_bench cpu|cuda|vulkan|cuda,vulkan [PART_OF_A_CASE_NAME]\n");
    return 2;
  }
  const std::string_view wanted = argc > 2 ? argv[2] : "";
  try {
    using namespace godwit::bench;
    int failures = device == "cpu" ? run_cpu_cases(wanted) : 0;
    if (device.starts_with("cuda")) failures += run_gpu_cases(godwit::Device::cuda(), wanted);
    if (device.ends_with("vulkan"))
      failures += run_gpu_cases(godwit::test::vulkan_device(), wanted);
    return failures > 0 ? 1 : 0;
  } catch (const godwit::Error& error) {
    fmt::print(stderr, "kernel_bench: {}\n", error.what());
    return 1;
  }
}
