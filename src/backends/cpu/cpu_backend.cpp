#include "backends/cpu/cpu_backend.h"

#include "backends/cpu/host_backend.h"
#include "ops/reference.h"

namespace godwit::cpu {
namespace {

class ScalarExecutable final : public Executable {
 public:
  explicit ScalarExecutable(std::span<const Op> ops) : ops_(ops.begin(), ops.end()) {}

  void run() override {
    for (const Op& op : ops_) std::visit([](const auto& args) { reference::run(args); }, op);
  }

 private:
  std::vector<Op> ops_;
};

class ScalarBackend final : public HostBackend {
 public:
  using HostBackend::HostBackend;

  std::string name() const override { return "CPU (scalar)"; }
  Numerics numerics(Precision precision) const override {
    return {precision, DType::kF32, precision == Precision::kFast ? DType::kF16 : DType::kF32};
  }
  size_t packed_bytes(const MatrixShape& shape) const override { return shape.bytes(); }
  void pack(const StoredMatrix& matrix, void* to) override {
    upload(to, matrix.data, matrix.bytes());
  }
  size_t workspace_bytes(std::span<const Op> /*ops*/) const override { return 0; }
  std::unique_ptr<Executable> compile(std::span<const Op> ops, void* /*workspace*/) override {
    return std::make_unique<ScalarExecutable>(ops);
  }
};

}  // namespace

bool is_usable(Isa isa) { return isa == Isa::kPortable; }

std::unique_ptr<Backend> make_backend(const Options& options) {
  return std::make_unique<ScalarBackend>(options.threads);
}

}  // namespace godwit::cpu
