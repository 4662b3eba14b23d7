#pragma once

#include "backends/backend.h"
#include "core/thread_pool.h"

namespace godwit::cpu {

/// The part of a back end that follows from its memory being the host's.
class HostBackend : public Backend {
 public:
  explicit HostBackend(int threads) : pool_(threads) {}

  bool is_host() const final { return true; }
  size_t free_bytes() const final;
  Buffer allocate(size_t bytes) final;
  void upload(void* to, const void* from, size_t bytes) final;
  void download(void* to, const void* from, size_t bytes) final;
  void pack_random(const MatrixShape& shape, RandomWeights random, void* to) final;
  void fill_random(const MatrixShape& shape, RandomWeights random, std::byte* pinned) final;

 protected:
  mutable ThreadPool pool_;
};

}  // namespace godwit::cpu
