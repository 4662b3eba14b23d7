#include "backends/cpu/cpu_backend.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__)
#include <sys/auxv.h>
#endif

#include <algorithm>

#include "backends/cpu/host_backend.h"
#include "backends/cpu/packing.h"
#include "backends/cpu/planner.h"
#include "core/error.h"

namespace godwit::cpu {
namespace {

struct KernelSet {
  Isa isa;
  const char* name;
  PlanOp* plan;
};

/// What this processor can run, fastest first.
std::vector<KernelSet> usable_kernel_sets() {
  std::vector<KernelSet> sets;
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512vnni") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    sets.push_back({Isa::kAvx512, "AVX-512 VNNI", avx512::plan_op});
  }
  unsigned features = 0;
  unsigned unused = 0;
  __get_cpuid(1, &unused, &unused, &features, &unused);
  if (__builtin_cpu_supports("avx2") && (features & bit_FMA) && (features & bit_F16C)) {
    sets.push_back({Isa::kAvx2, "AVX2", avx2::plan_op});
  }
#elif defined(__aarch64__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) sets.push_back({Isa::kNeon, "NEON", neon::plan_op});
#endif
  sets.push_back({Isa::kPortable, "portable", portable::plan_op});
  return sets;
}

std::optional<KernelSet> find_kernel_set(std::optional<Isa> wanted) {
  for (const KernelSet& set : usable_kernel_sets()) {
    if (!wanted || set.isa == wanted) return set;
  }
  return std::nullopt;
}

struct KernelList final : Executable {
  void run() override {
    for (const Kernel& kernel : kernels) kernel();
  }

  std::vector<Kernel> kernels;
  size_t workspace_bytes = 0;
};

class CpuBackend final : public HostBackend {
 public:
  CpuBackend(const KernelSet& set, int threads) : HostBackend(threads), set_(set) {}

  std::string name() const override {
    const int threads = pool_.size();
    return fmt::format("CPU ({}, {} thread{})", set_.name, threads, threads == 1 ? "" : "s");
  }

  Numerics numerics(Precision precision) const override {
    return {precision, DType::kF32, precision == Precision::kFast ? DType::kF16 : DType::kF32};
  }

  size_t packed_bytes(const MatrixShape& shape) const override {
    return panel_count(shape) * panel_bytes(shape);
  }

  void pack(const StoredMatrix& matrix, void* to) override { cpu::pack(matrix, to, pool_); }

  size_t workspace_bytes(std::span<const Op> ops) const override {
    return plan(ops, Arena()).workspace_bytes;
  }

  std::unique_ptr<Executable> compile(std::span<const Op> ops, void* workspace) override {
    return std::make_unique<KernelList>(plan(ops, Arena(workspace)));
  }

 private:
  KernelList plan(std::span<const Op> ops, const Arena& workspace) const {
    KernelList list;
    for (const Op& op : ops) {
      Planner planner{&pool_, workspace};
      list.kernels.push_back(set_.plan(op, planner));
      list.workspace_bytes = std::max(list.workspace_bytes, planner.workspace.peak());
    }
    return list;
  }

  KernelSet set_;
};

}  // namespace

bool is_usable(Isa isa) { return find_kernel_set(isa).has_value(); }

std::unique_ptr<Backend> make_backend(const Options& options) {
  const std::optional<KernelSet> set = find_kernel_set(options.isa);
  require(set.has_value(), "this processor lacks the instruction set that was asked for");
  return std::make_unique<CpuBackend>(*set, options.threads);
}

}  // namespace godwit::cpu
