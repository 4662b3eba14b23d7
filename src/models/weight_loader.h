#pragma once

#include <functional>
#include <string>
#include <vector>

#include "core/thread_pool.h"
#include "models/pieces.h"
#include "models/weights.h"

namespace godwit {

struct WeightMemory {
  Pieces device, pinned;
};

/// Gives each tensor that is asked for an address in `memory`, and moves the bytes there later.
class WeightLoader {
 public:
  /// What quantising at load may do to a matrix.
  enum class Role : uint8_t {
    kBulk,       ///< anything
    kSensitive,  ///< no fewer than 8 bits
    kExact,      ///< nothing: it is small, and makes choices or sets gates
  };

  WeightLoader(const Checkpoint& checkpoint, const Backend& backend, const LoadOptions& options,
               WeightMemory& memory);

  Weight matrix(const std::string& name, int64_t rows, int64_t cols, Role role = Role::kBulk);
  /// A matrix of which a token reads one row.
  Weight lookup_matrix(const std::string& name, int64_t rows, int64_t cols);
  /// The routed experts of the next layer, whose tensors' names start with `prefix`.
  SwiGlu<ExpertWeights> experts(const std::string& prefix, int64_t width, int64_t hidden);
  const float* values(const std::string& name, int64_t count);
  NgramTable ngram_table();

  template <class T>
  const T* constants(std::vector<T> items) {
    const size_t bytes = items.size() * sizeof(T);
    T* address = memory_.device.take<T>(items.size());
    tasks_.push_back({bytes, [=, held = std::move(items)](Backend& backend, ThreadPool&) {
                        backend.upload(static_cast<void*>(address),
                                       static_cast<const void*>(held.data()), bytes);
                      }});
    return address;
  }

  WeightSizes sizes() const;
  const std::vector<LayerExperts>& layer_experts() const { return layer_experts_; }

  /// Moves everything to `backend`, and returns the host memory that must stay alive.
  std::shared_ptr<const void> transfer(Backend& backend, const Progress& progress);

 private:
  struct Task {
    size_t bytes;
    std::function<void(Backend&, ThreadPool&)> run;
  };

  /// The n-gram table's home. NgramTable::shards points into `addresses`.
  struct HostTable {
    std::vector<StoredMatrix> mapped;
    std::vector<const std::byte*> addresses;
    Buffer copy;
  };

  /// Matrices wait here until there are enough to keep every thread reading.
  void enqueue(Placement placement, Backend& backend, ThreadPool& pool);
  void pack_waiting(Backend& backend, ThreadPool& pool);

  /// Back ends pack into device memory, so an offloaded matrix passes through some. Returns where
  /// to pack one that belongs at `pinned`.
  std::byte* pass_through(std::byte* pinned, size_t bytes, Backend& backend, ThreadPool& pool);
  void send_home(Backend& backend, ThreadPool& pool);

  Weight place(const StoredMatrix& stored, Role role, bool is_offloaded = false);
  ExpertWeights expert_stack(const std::string& name, int64_t rows, int64_t cols,
                             LayerExperts::Stack& stack);
  void copy_table(Backend& backend, ThreadPool& pool, const MatrixShape& whole);

  const Checkpoint& checkpoint_;
  const Backend& backend_;
  LoadOptions options_;
  WeightMemory& memory_;
  WeightSizes sizes_;
  size_t mapped_bytes_ = 0;  ///< what the experts that stay in their files would take
  std::vector<Task> tasks_;
  std::vector<Placement> waiting_;
  int64_t waiting_bytes_ = 0;
  std::vector<LayerExperts> layer_experts_;

  struct {
    Buffer memory;
    size_t size = 0, used = 0;
    std::vector<Transfer> homeward;
  } passage_;
  std::shared_ptr<HostTable> table_ = std::make_shared<HostTable>();
};

}  // namespace godwit
