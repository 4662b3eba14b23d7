#include "backends/cuda/weight_stage.h"

#include <algorithm>
#include <cstring>
#include <utility>
#include <vector>

#include "backends/cuda/kernels.h"
#include "core/thread_pool.h"

namespace godwit::cuda {
namespace {

constexpr int64_t kTaskBytes = int64_t{512} << 10;

/// Calls visit(piece, first_row) for runs of whole strips that fit the stage.
template <class Visit>
void in_pieces(const MatrixShape& shape, const Visit& visit) {
  const int64_t rows = WeightStage::kBytes / shape.row_bytes() / kStripRows * kStripRows;
  need(rows > 0, "matrix rows of at most 4 MB");
  for (int64_t first = 0; first < shape.rows; first += rows) {
    visit(MatrixShape{shape.type, std::min(rows, shape.rows - first), shape.cols}, first);
  }
}

std::byte* packed_row(const MatrixShape& shape, void* packed, int64_t row) {
  return static_cast<std::byte*>(packed) + packed_bytes({shape.type, row, shape.cols});
}

}  // namespace

struct WeightStage::Piece {
  MatrixShape shape;
  const std::byte* from;
  std::byte* to;
  int64_t offset;  ///< in the stage

  int64_t end() const { return offset + shape.bytes(); }
};

WeightStage::WeightStage(Backend& backend, const Queue& queue)
    : backend_(backend), queue_(queue), staged_(backend.allocate(kBytes)) {}

void WeightStage::pack(std::span<const Placement> placements, ThreadPool& pool) {
  std::vector<Piece> pieces;
  for (const Placement& placement : placements) {
    in_pieces(placement.matrix, [&](const MatrixShape& shape, int64_t first_row) {
      int64_t offset = pieces.empty() ? 0 : round_up(pieces.back().end(), int64_t{16});
      if (offset + shape.bytes() > kBytes) {
        send(std::exchange(pieces, {}), pool);
        offset = 0;
      }
      pieces.push_back({shape, placement.matrix.row(first_row),
                        packed_row(shape, placement.to, first_row), offset});
    });
  }
  if (!pieces.empty()) send(pieces, pool);
}

void WeightStage::send(std::span<const Piece> pieces, ThreadPool& pool) {
  Shuttle& shuttle = shuttles_.front();
  if (!shuttle.pinned) shuttle = {backend_.allocate_pinned(kBytes), make_event()};
  check(cudaEventSynchronize(shuttle.unloaded.get()), "copying weights to the GPU");

  const int64_t bytes = pieces.back().end();
  pool.for_each(ceil_div(bytes, kTaskBytes), [&](int64_t task, int /*thread*/) {
    for (const Piece& piece : pieces) {
      const int64_t first = std::max(piece.offset, task * kTaskBytes);
      const int64_t end = std::min(piece.end(), (task + 1) * kTaskBytes);
      if (first >= end) continue;
      std::memcpy(shuttle.pinned.get() + first, piece.from + (first - piece.offset), end - first);
    }
  });
  backend_.upload(staged_.get(), shuttle.pinned.get(), bytes);
  check(cudaEventRecord(shuttle.unloaded.get(), queue_.stream), "copying weights to the GPU");
  std::swap(shuttles_.front(), shuttles_.back());

  Launcher launcher(queue_, nullptr, nullptr);
  for (const Piece& piece : pieces) {
    cuda::pack(piece.shape, staged_.get() + piece.offset, piece.to, launcher);
  }
}

void WeightStage::pack_random(const MatrixShape& shape, RandomWeights random, void* to) {
  if (!has_random_block(shape.type)) {
    return backend_.pack(random_matrix(shape, random, *queue_.host_threads), to);
  }
  Launcher launcher(queue_, nullptr, nullptr);
  in_pieces(shape, [&](const MatrixShape& piece, int64_t first_row) {
    draw_random(piece, first_row, random, staged_.get(), launcher);
    cuda::pack(piece, staged_.get(), packed_row(shape, to, first_row), launcher);
  });
}

void WeightStage::fill_random(const MatrixShape& shape, RandomWeights random, std::byte* pinned) {
  if (!has_random_block(shape.type)) {
    return godwit::fill_random(shape, random, pinned, *queue_.host_threads);
  }
  in_pieces(shape, [&](const MatrixShape& piece, int64_t first_row) {
    Launcher launcher(queue_, nullptr, nullptr);
    draw_random(piece, first_row, random, staged_.get(), launcher);
    backend_.download(pinned + first_row * shape.row_bytes(), staged_.get(), piece.bytes());
  });
}

}  // namespace godwit::cuda
