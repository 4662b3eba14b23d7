#pragma once

#include <memory>
#include <span>

#include "backends/backend.h"
#include "backends/cuda/launcher.h"

namespace godwit::cuda {

using Event = std::shared_ptr<CUevent_st>;

Event make_event();

/// A stream for the copy engines, which leave the multiprocessors to another stream's kernels.
class SideQueue {
 public:
  SideQueue();

  void copy(std::span<const Transfer> transfers);
  /// Makes what either stream is given from now on wait for what both have been given so far.
  void join(cudaStream_t other);

 private:
  std::shared_ptr<CUstream_st> stream_;
  Event reached_ = make_event();
};

}  // namespace godwit::cuda
