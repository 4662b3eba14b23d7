#include "formats/random_weights.h"

#include <algorithm>

#include "core/thread_pool.h"

namespace godwit {

void fill_random(const MatrixShape& shape, RandomWeights random, std::byte* out, ThreadPool& pool) {
  with_format(shape.type, [&]<class F>(F) {
    constexpr int64_t kBlocksPerTask = (1 << 16) / F::kWeights;
    const int64_t count = shape.rows * (shape.cols / F::kWeights);
    auto* blocks = reinterpret_cast<typename F::Block*>(out);
    pool.for_each(ceil_div(count, kBlocksPerTask), [&](int64_t task, int /*thread*/) {
      const int64_t end = std::min(count, (task + 1) * kBlocksPerTask);
      for (int64_t i = task * kBlocksPerTask; i < end; ++i) blocks[i] = random_block<F>(random, i);
    });
  });
}

StoredMatrix random_matrix(const MatrixShape& shape, RandomWeights random, ThreadPool& pool) {
  StoredMatrix matrix{shape};
  matrix.origin = "random weights";
  fill_random(shape, random, matrix.allocate(), pool);
  return matrix;
}

}  // namespace godwit
