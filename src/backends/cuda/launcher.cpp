#include "backends/cuda/launcher.h"

#include "core/error.h"

namespace godwit::cuda {

void check(cudaError_t status, const char* step) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // so that a later call is not blamed
  fail("CUDA failed while {}: {}", step, cudaGetErrorString(status));
}

void need(bool condition, const char* requirement) {
  require(condition, "the CUDA kernels need {}; --device cpu has no such limit", requirement);
}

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
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(grid.shared_bytes)),
          "reserving shared memory");
  }
  cudaLaunchAttribute overlap{.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  overlap.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config{.gridDim = grid.blocks,
                                  .blockDim = blocks(grid.threads),
                                  .dynamicSmemBytes = grid.shared_bytes,
                                  .stream = queue_.stream,
                                  .attrs = &overlap,
                                  .numAttrs = queue_.dependent_launch && follows_kernel_ ? 1u : 0u};
  check(cudaLaunchKernelExC(&config, kernel, params), "launching a kernel");
  follows_kernel_ = true;
}

}  // namespace godwit::cuda
