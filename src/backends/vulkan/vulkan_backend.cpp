#include "backends/vulkan/vulkan_backend.h"

#include <algorithm>

#include "backends/vulkan/decoders.h"
#include "backends/vulkan/executable.h"
#include "backends/vulkan/random_weights.h"
#include "backends/vulkan/recorder.h"
#include "core/error.h"
#include "core/thread_pool.h"
#include "ops/standalone_ops.h"

namespace godwit::vulkan {
namespace {

constexpr int kHostThreads = 8;      // they wait on page faults more than they compute
constexpr size_t kVectorBytes = 16;  // kernels may read a whole vector past a matrix's end
constexpr int64_t kPassageBytes = 4 << 20;

class VulkanBackend final : public Backend {
 public:
  explicit VulkanBackend(std::shared_ptr<Gpu> gpu)
      : queue_(std::make_shared<Queue>(std::move(gpu))),
        passage_(queue_->allocate(kPassageBytes)),
        host_threads_(std::min(kHostThreads, available_cores())) {}

  std::string name() const override { return queue_->gpu().name(); }
  bool is_host() const override { return false; }
  size_t free_bytes() const override { return queue_->gpu().free_bytes(); }
  size_t overhead_bytes() const override { return queue_->gpu().overhead_bytes() + kPassageBytes; }
  size_t largest_allocation() const override { return queue_->gpu().largest_allocation(); }

  // Few devices compute in bf16, and an f16 activation could overflow.
  Numerics numerics(Precision precision) const override {
    return precision == Precision::kFast ? Numerics{precision, DType::kF32, DType::kF16}
                                         : Numerics{};
  }

  Buffer allocate(size_t bytes) override { return queue_->allocate(bytes); }
  Buffer allocate_pinned(size_t bytes) override { return queue_->allocate(bytes, Where::kHost); }
  const void* address_of(const void* pinned) const override { return queue_->address_of(pinned); }

  void upload(void* to, const void* from, size_t bytes) override {
    queue_->upload(to, from, bytes);
  }
  void download(void* to, const void* from, size_t bytes) override {
    queue_->download(to, from, bytes);
  }
  void copy_all(std::span<const Transfer> transfers) override { queue_->copy_all(transfers); }

  size_t packed_bytes(const MatrixShape& shape) const override {
    return round_up(static_cast<size_t>(vulkan::packed_bytes(shape)), kVectorBytes) + kVectorBytes;
  }

  void pack(const StoredMatrix& matrix, void* to) override {
    if (!is_regrouped(matrix.type)) return upload(to, matrix.data, matrix.bytes());
    const int64_t most_rows = kPassageBytes / matrix.row_bytes();
    need(most_rows > 0, "rows of weights of at most 4 MB");
    for (int64_t first = 0; first < matrix.rows; first += most_rows) {
      const MatrixShape part{matrix.type, std::min(most_rows, matrix.rows - first), matrix.cols};
      std::byte* const packed = static_cast<std::byte*>(to) + first * packed_row_bytes(part);
      upload(passage_.get(), matrix.row(first), part.bytes());
      queue_->record(part.bytes(), [&](VkCommandBuffer commands) {
        Recorder recorder(queue_->gpu(), commands, nullptr);
        queue_op(Pack{part, passage_.get(), packed}, recorder);
      });
    }
  }

  void pack_random(const MatrixShape& shape, RandomWeights random, void* to) override {
    bool is_drawn = false;
    queue_->record(shape.bytes(), [&](VkCommandBuffer commands) {
      Recorder recorder(queue_->gpu(), commands, nullptr);
      is_drawn = draw_weights(shape, random, to, recorder);
    });
    if (!is_drawn) pack(random_matrix(shape, random, host_threads_), to);
  }

  void fill_random(const MatrixShape& shape, RandomWeights random, std::byte* pinned) override {
    godwit::fill_random(shape, random, pinned, host_threads_);
  }

  size_t workspace_bytes(std::span<const Op> ops) const override {
    return vulkan::workspace_bytes(ops, queue_->gpu());
  }

  std::unique_ptr<Executable> compile(std::span<const Op> ops, void* workspace) override {
    return make_executable(ops, queue_, host_threads_, workspace);
  }

 private:
  std::shared_ptr<Queue> queue_;
  Buffer passage_;  ///< holds stored rows until they are regrouped
  ThreadPool host_threads_;
};

}  // namespace

std::vector<DeviceInfo> list_devices() {
  const Api api;
  std::vector<DeviceInfo> devices;
  for (const Adapter& adapter : list_adapters(api)) {
    devices.push_back({adapter.name, adapter.driver, adapter.memory_bytes(),
                       adapter.type == VK_PHYSICAL_DEVICE_TYPE_CPU, adapter.obstacle});
  }
  require(!devices.empty(), "there is no Vulkan device");
  return devices;
}

std::shared_ptr<Gpu> open_gpu(const Options& options) { return Gpu::open(options); }

bool has_optional_kernels(const Gpu& gpu) {
  return gpu.traits().integer_dot || gpu.traits().cooperative_matrices;
}

std::unique_ptr<Backend> make_backend(std::shared_ptr<Gpu> gpu) {
  return std::make_unique<VulkanBackend>(std::move(gpu));
}

}  // namespace godwit::vulkan
