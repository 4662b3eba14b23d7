// Many copies in one launch. A page of the cache is dozens of small ranges, and a call to the
// driver for each would take several times as long as the bus.
// Mapping:  a block makes one copy, with four loads in flight in each thread.
// Roofline: the bus to or from pinned memory, and device memory otherwise.
#include "backends/cuda/device.cuh"
#include "backends/cuda/transfer.h"

namespace godwit::cuda {
namespace {

constexpr int kThreads = 256;

template <class Word>
__device__ void copy_words(Word* __restrict__ to, const Word* __restrict__ from, int count) {
#pragma unroll 4
  for (int i = threadIdx.x; i < count; i += kThreads) to[i] = from[i];
}

template <class Word>
__device__ void copy_as(const Transfer& job) {
  copy_words(static_cast<Word*>(job.to), static_cast<const Word*>(job.from),
             static_cast<int>(job.bytes / sizeof(Word)));
}

__global__ void __launch_bounds__(kThreads) copy_each(const Transfer* transfers) {
  await_inputs();
  const Transfer job = transfers[blockIdx.x];
  const uintptr_t bits =
      reinterpret_cast<uintptr_t>(job.to) | reinterpret_cast<uintptr_t>(job.from) | job.bytes;
  if (bits % sizeof(uint4) == 0) {
    copy_as<uint4>(job);
  } else if (bits % sizeof(uint32_t) == 0) {
    copy_as<uint32_t>(job);
  } else {
    copy_as<uint8_t>(job);
  }
}

__global__ void copy_tokens(const int32_t* drawn, int count, int32_t* pinned, Row* rows) {
  await_inputs();
  for (int i = threadIdx.x; i < count; i += blockDim.x) {
    pinned[i] = drawn[i];
    if (rows) rows[i].token = max(drawn[i], 0);
  }
}

}  // namespace

void relay(const int32_t* drawn, int count, int32_t* pinned, Row* rows, Launcher& launcher) {
  launcher.launch(copy_tokens, {blocks(1), kWarp}, drawn, count, pinned, rows);
}

void transfer(std::span<const Transfer> transfers, Launcher& launcher) {
  launcher.launch(copy_each, {blocks(std::ssize(transfers)), kThreads}, transfers.data());
}

}  // namespace godwit::cuda
