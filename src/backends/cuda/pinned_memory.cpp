#include "backends/cuda/pinned_memory.h"

#include <cuda_runtime_api.h>
#include <sys/mman.h>

#include <algorithm>

#include "core/numeric.h"
#include "core/thread_pool.h"

namespace godwit::cuda {
namespace {

constexpr size_t kPageBytes = 4096;
constexpr size_t kTaskBytes = size_t{16} << 20;

bool keeps_host_addresses() {
  int ordinal = 0;
  int keeps = 0;
  return cudaGetDevice(&ordinal) == cudaSuccess &&
         cudaDeviceGetAttribute(&keeps, cudaDevAttrCanUseHostPointerForRegisteredMem, ordinal) ==
             cudaSuccess &&
         keeps != 0;
}

Buffer map_huge_pages(size_t bytes) {
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) return nullptr;
  madvise(pages, bytes, MADV_HUGEPAGE);  // small pages are only slower
  madvise(pages, bytes, MADV_DONTFORK);  // or a fork would copy every pinned page
  return {static_cast<std::byte*>(pages), [bytes](std::byte* start) { munmap(start, bytes); }};
}

}  // namespace

Buffer pin_huge_pages(size_t bytes) {
  const Buffer pages = keeps_host_addresses() ? map_huge_pages(bytes) : nullptr;
  if (!pages) return nullptr;
  ThreadPool().for_each(static_cast<int64_t>(ceil_div(bytes, kTaskBytes)),
                        [&](int64_t task, int /*thread*/) {
                          const size_t end = std::min(bytes, (task + 1) * kTaskBytes);
                          for (size_t at = task * kTaskBytes; at < end; at += kPageBytes)
                            pages.get()[at] = std::byte{0};
                        });
  if (cudaHostRegister(pages.get(), bytes, cudaHostRegisterMapped) != cudaSuccess) {
    cudaGetLastError();  // so that a later call is not blamed
    return nullptr;
  }
  return {pages.get(), [pages](std::byte* start) {
            cudaDeviceSynchronize();  // as cudaFreeHost does
            cudaHostUnregister(start);
          }};
}

}  // namespace godwit::cuda
