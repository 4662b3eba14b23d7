#include "backends/cuda/side_queue.h"

namespace godwit::cuda {

Event make_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "creating an event");
  return {event, cudaEventDestroy};
}

SideQueue::SideQueue() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "creating a stream");
  stream_ = {stream, cudaStreamDestroy};
}

void SideQueue::copy(std::span<const Transfer> transfers) {
  for (const auto& [to, from, bytes] : transfers) {
    check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_.get()), "copying to the GPU");
  }
}

void SideQueue::join(cudaStream_t other) {
  const auto follow = [&](cudaStream_t follower, cudaStream_t leader) {
    check(cudaEventRecord(reached_.get(), leader), "joining streams");
    check(cudaStreamWaitEvent(follower, reached_.get()), "joining streams");
  };
  follow(other, stream_.get());
  follow(stream_.get(), other);
}

}  // namespace godwit::cuda
