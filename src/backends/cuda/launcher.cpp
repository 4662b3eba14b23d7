#include "backends/cuda/launcher.h"

#include <mutex>

#include "backends/cuda/kernels.h"
#include "core/error.h"

namespace godwit::cuda {
namespace {

constexpr int kPortableCluster = 8;

cudaDeviceProp gpu_properties() {
  int ordinal = 0;
  cudaDeviceProp properties{};
  check(cudaGetDevice(&ordinal), "finding the GPU");
  check(cudaGetDeviceProperties(&properties, ordinal), "reading the GPU's properties");
  return properties;
}

/// The limit belongs to the kernel, which other threads may be launching, so it only ever grows.
void allow_shared_bytes(const void* kernel, int bytes) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, kernel), "reserving shared memory");
  if (attributes.maxDynamicSharedSizeBytes >= bytes) return;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
        "reserving shared memory");
}

}  // namespace

void check(cudaError_t status, const char* step) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that a later call is not blamed
  fail("CUDA failed while {}: {}", step, cudaGetErrorString(status));
}

void need(bool condition, const char* requirement) {
  require(condition, "the CUDA kernels need {}; the CPU has no such limit", requirement);
}

Queue describe_gpu(bool portable) {
  const cudaDeviceProp gpu = gpu_properties();
  const bool hopper_features = !portable && compiled_architecture() >= 90;
  return {.multiprocessors = gpu.multiProcessorCount,
          .shared_bytes = portable ? kPortableSharedBytes : gpu.sharedMemPerBlockOptin,
          .dependent_launch = hopper_features,
          .clusters = hopper_features && gpu.major == 9,
          .warpgroup_mma = hopper_features && gpu.major == 9};
}

std::string gpu_name() { return gpu_properties().name; }

void Launcher::call_host(cudaHostFn_t function, void* context) {
  if (measuring_) return;
  check(cudaLaunchHostFunc(queue_.stream, function, context), "queueing host work");
  follows_kernel_ = false;
}

void Launcher::launch_untyped(const void* kernel, const Grid& grid, void** params) {
  need(grid.shared_bytes <= queue_.shared_bytes, "rows that fit in the GPU's shared memory");
  need(grid.blocks.y <= 65535 && grid.blocks.z <= 65535, "fewer rows in a step");
  if (measuring_) return;
  if (grid.shared_bytes > size_t{32} << 10) {
    allow_shared_bytes(kernel, static_cast<int>(grid.shared_bytes));
    // A multiprocessor changes its split with L1 only when idle. With less than the most, it would
    // turn away the next kernel's blocks, and they would crowd onto a few others.
    if (queue_.dependent_launch) {
      check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                                 cudaSharedmemCarveoutMaxShared),
            "reserving shared memory");
    }
  }
  if (grid.cluster > kPortableCluster) {
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
          "allowing large clusters");
  }
  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (queue_.dependent_launch && follows_kernel_) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (grid.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  }
  const cudaLaunchConfig_t config{.gridDim = grid.blocks,
                                  .blockDim = blocks(grid.threads),
                                  .dynamicSmemBytes = grid.shared_bytes,
                                  .stream = queue_.stream,
                                  .attrs = attributes,
                                  .numAttrs = count};
  check(cudaLaunchKernelExC(&config, kernel, params), "launching a kernel");
  follows_kernel_ = true;
}

}  // namespace godwit::cuda
