#pragma once

#include <array>
#include <span>

#include "backends/backend.h"
#include "backends/cuda/launcher.h"
#include "backends/cuda/side_queue.h"

namespace godwit::cuda {

/// Whether random_block() serves the type, so that the device can draw it. The host draws the
/// others.
constexpr bool has_random_block(WeightType type) {
  using enum WeightType;
  return type != kIQ1_M && type != kMXFP4 && type != kNVFP4 && type != kFP8 && type != kF8_E4M3;
}

/// A buffer on the device through which weights pass as they are stored, to be packed there. Host
/// threads fill one pinned buffer for it while another crosses the bus.
class WeightStage {
 public:
  static constexpr int64_t kBytes = int64_t{64} << 20;

  /// Takes its memory from `backend`. The queue must be idle when the stage is destroyed.
  WeightStage(Backend& backend, const Queue& queue);

  /// These do what Backend's of the same names do.
  void pack(std::span<const Placement> placements, ThreadPool& pool);
  void pack_random(const MatrixShape& shape, RandomWeights random, void* to);
  void fill_random(const MatrixShape& shape, RandomWeights random, std::byte* pinned);

 private:
  struct Piece;

  struct Shuttle {
    Buffer pinned;
    Event unloaded;
  };

  void send(std::span<const Piece> pieces, ThreadPool& pool);

  Backend& backend_;
  Queue queue_;
  Buffer staged_;
  std::array<Shuttle, 2> shuttles_;  ///< made when first needed; the first is the next to be filled
};

}  // namespace godwit::cuda
