#include "backends/cuda/cuda_backend.h"

#include <algorithm>
#include <vector>

#include "backends/cuda/executable.h"
#include "backends/cuda/kernels.h"
#include "backends/cuda/pinned_memory.h"
#include "backends/cuda/schedule.h"
#include "backends/cuda/side_queue.h"
#include "backends/cuda/transfer.h"
#include "backends/cuda/weight_stage.h"
#include "core/error.h"
#include "core/thread_pool.h"

namespace godwit::cuda {
namespace {

constexpr int kGatherThreads = 8;  // they wait on page faults more than they compute
constexpr size_t kTransferBytes = size_t{64} << 10;  // for one block
constexpr size_t kTransfersAtOnce = 8192;
constexpr size_t kListBytes = kTransfersAtOnce * sizeof(Transfer);
/// Less is pinned quickly enough, and without taking every core from a running model.
constexpr size_t kHugePinnedBytes = size_t{1} << 30;

Buffer checked_buffer(cudaError_t status, void* memory, cudaError_t (*release)(void*), size_t bytes,
                      const char* where) {
  if (status != cudaSuccess) {
    check(status,
          fmt::format("allocating {:.2f} GB {}", static_cast<double>(bytes) / 1e9, where).c_str());
  }
  return {static_cast<std::byte*>(memory), release};
}

struct DeviceMemory {
  size_t free = 0, total = 0;
};

DeviceMemory device_memory() {
  DeviceMemory memory;
  check(cudaMemGetInfo(&memory.free, &memory.total), "reading free memory");
  return memory;
}

/// CUDA tells only how much of the card is taken, not by whom. Before anything is allocated that is
/// the context, unless the card has other users. So no more is counted than a context can need: a
/// stack for every thread that the card can hold, and the driver's own structures.
size_t context_bytes(int multiprocessors) {
  constexpr size_t kStackBytes = 1024;
  constexpr size_t kDriverBytes = size_t{288} << 20;  // 262 MiB on an H100
  int ordinal = 0;
  int threads = 0;
  check(cudaGetDevice(&ordinal), "finding the GPU");
  check(cudaDeviceGetAttribute(&threads, cudaDevAttrMaxThreadsPerMultiProcessor, ordinal),
        "reading the GPU's properties");
  const auto [free, total] = device_memory();
  return std::min(total - free, kDriverBytes + kStackBytes * threads * multiprocessors);
}

class CudaBackend final : public Backend {
 public:
  explicit CudaBackend(const Options& options)
      : host_threads_(std::min(kGatherThreads, available_cores())),
        name_(gpu_name()),
        queue_(describe_gpu(options.portable)) {
    queue_.host_threads = &host_threads_;
    check(cudaStreamCreateWithFlags(&queue_.stream, cudaStreamNonBlocking), "creating a stream");
    overhead_bytes_ = context_bytes(queue_.multiprocessors) + WeightStage::kBytes + kListBytes;
    stage_ = std::make_unique<WeightStage>(*this, queue_);
    transfers_ = allocate(kListBytes);
  }
  CudaBackend(const CudaBackend&) = delete;
  CudaBackend& operator=(const CudaBackend&) = delete;

  ~CudaBackend() override {
    cudaStreamSynchronize(queue_.stream);
    cudaStreamDestroy(queue_.stream);
  }

  std::string name() const override { return name_; }
  bool is_host() const override { return false; }

  size_t free_bytes() const override { return device_memory().free; }
  size_t overhead_bytes() const override { return overhead_bytes_; }

  // bf16 has float32's range, so no activation overflows. The cache wants f16's finer steps.
  Numerics numerics(Precision precision) const override {
    return precision == Precision::kFast ? Numerics{precision, DType::kBF16, DType::kF16}
                                         : Numerics{};
  }

  Buffer allocate(size_t bytes) override {
    void* memory = nullptr;
    const cudaError_t status = cudaMalloc(&memory, std::max<size_t>(bytes, 1));
    return checked_buffer(status, memory, cudaFree, bytes, "on the GPU");
  }

  Buffer allocate_pinned(size_t bytes) override {
    if (Buffer huge = bytes >= kHugePinnedBytes ? pin_huge_pages(bytes) : nullptr) return huge;
    void* memory = nullptr;
    const cudaError_t status = cudaMallocHost(&memory, std::max<size_t>(bytes, 1));
    return checked_buffer(status, memory, cudaFreeHost, bytes, "of pinned host memory");
  }

  // A copy from pageable memory returns once the driver has staged it.
  void upload(void* to, const void* from, size_t bytes) override {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, queue_.stream), "copying to the GPU");
  }

  void download(void* to, const void* from, size_t bytes) override {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, queue_.stream),
          "copying from the GPU");
    wait();
  }

  void copy_all(std::span<const Transfer> transfers) override {
    std::vector<Transfer> pieces;
    const auto queue_pieces = [&] {
      upload(transfers_.get(), pieces.data(), pieces.size() * sizeof(Transfer));
      Launcher launcher(queue_, nullptr, nullptr);
      transfer({reinterpret_cast<const Transfer*>(transfers_.get()), pieces.size()}, launcher);
      pieces.clear();
    };
    for (const auto& [to, from, bytes] : transfers) {
      for (size_t at = 0; at < bytes; at += kTransferBytes) {
        pieces.push_back({static_cast<std::byte*>(to) + at,
                          static_cast<const std::byte*>(from) + at,
                          std::min(bytes - at, kTransferBytes)});
        if (pieces.size() == kTransfersAtOnce) queue_pieces();
      }
    }
    if (!pieces.empty()) queue_pieces();
    wait();
  }

  void copy_aside(std::span<const Transfer> transfers) override { aside_.copy(transfers); }
  void join_copies() override { aside_.join(queue_.stream); }

  bool relays_tokens() const override { return true; }
  void relay_tokens(const int32_t* drawn, int count, int32_t* pinned, Row* rows) override {
    Launcher launcher(queue_, nullptr, nullptr);
    relay(drawn, count, pinned, rows, launcher);
    check(cudaEventRecord(relayed_.get(), queue_.stream), "relaying tokens");
  }
  void await_relay() override { check(cudaEventSynchronize(relayed_.get()), "running kernels"); }

  size_t packed_bytes(const MatrixShape& shape) const override { return cuda::packed_bytes(shape); }

  void pack(const StoredMatrix& matrix, void* to) override {
    const Placement placement{matrix, to};
    pack_all({&placement, 1}, host_threads_);
  }

  void pack_all(std::span<const Placement> placements, ThreadPool& pool) override {
    stage_->pack(placements, pool);
  }

  void pack_random(const MatrixShape& shape, RandomWeights random, void* to) override {
    stage_->pack_random(shape, random, to);
  }

  void fill_random(const MatrixShape& shape, RandomWeights random, std::byte* pinned) override {
    stage_->fill_random(shape, random, pinned);
  }

  size_t workspace_bytes(std::span<const Op> ops) const override {
    return measure(ops).workspace().peak();
  }

  std::unique_ptr<Executable> compile(std::span<const Op> ops, void* workspace) override {
    const size_t pinned_bytes = measure(ops).pinned().peak();
    return make_executable(ops, queue_, workspace,
                           pinned_bytes > 0 ? allocate_pinned(pinned_bytes) : nullptr);
  }

 private:
  void wait() const { check(cudaStreamSynchronize(queue_.stream), "running kernels"); }

  Launcher measure(std::span<const Op> ops) const {
    Launcher launcher(queue_);
    queue_program(ops, launcher);
    return launcher;
  }

  ThreadPool host_threads_;
  std::string name_;
  Queue queue_;
  SideQueue aside_;
  Event relayed_ = make_event();
  std::unique_ptr<WeightStage> stage_;
  Buffer transfers_;
  size_t overhead_bytes_ = 0;
};

}  // namespace

std::optional<std::string> why_unusable(int ordinal) {
  int driver = 0;
  if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0)
    return "there is no NVIDIA driver";
  int major = 0;
  const cudaError_t status =
      cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, ordinal);
  if (status != cudaSuccess) {
    cudaGetLastError();  // so that a later call is not blamed
    return cudaGetErrorString(status);
  }
  if (major < 8) return "the GPU is older than compute capability 8.0";
  return std::nullopt;
}

std::unique_ptr<Backend> make_backend(const Options& options) {
  return std::make_unique<CudaBackend>(options);
}

}  // namespace godwit::cuda
