// Matrix products of many rows, dense or grouped by expert.
#pragma once

#include "backends/cuda/packed.cuh"

namespace godwit::cuda {

/// Consecutive output rows that one matrix multiplies.
struct RowGroup {
  /// A group starts on a multiple of this, and a product may overwrite the rows up to the next.
  static constexpr int kAlignment = 8;
  static constexpr int kMaxRows = 128;  ///< but see max_group_rows()

  int expert, first, count;
};

/// What lets blocks share out groups as they go.
struct GroupTally {
  int groups;        ///< that are not empty
  unsigned tickets;  ///< zero between launches
};

/// Output rows sorted by expert. Without `groups` there is one matrix, and row i reads x[i].
struct Grouping {
  const RowGroup* groups = nullptr;  ///< those not needed come last, and are empty
  int capacity = 0;
  GroupTally* tally = nullptr;
  const int32_t* source_rows = nullptr;  ///< optional: the row of x behind each output row

  int count(int rows) const { return groups ? capacity : ceil_div(rows, RowGroup::kMaxRows); }

  __device__ RowGroup group(int index, int rows) const {
    const int first = index * RowGroup::kMaxRows;
    return groups ? groups[index] : RowGroup{0, first, min(RowGroup::kMaxRows, rows - first)};
  }
  __device__ int source_row(int row) const { return source_rows ? source_rows[row] : row; }
};

/// out = x weight^T, or with `up`, of the same type and shape, silu(x weight^T) * x up^T.
struct Product {
  Strips weight;
  Tensor out;
  Strips up;  ///< only for x in bf16

  GODWIT_HOST_DEVICE bool gated() const { return up.rows > 0; }
};

/// At most Linear::kMaxProjections products of one input, at its precision.
void matmul(const Tensor& x, std::span<const Product> products, const Grouping& grouping,
            Launcher& launcher);

/// The largest group that matmul() takes for this input.
int max_group_rows(const Tensor& x, const Queue& queue);

/// out = F(x) by matrix products.
void matmul_feed_forward(const Tensor& x, const SwiGlu<Strips>& weights, const Tensor& out,
                         Grouping grouping, Launcher& launcher);

// The kernels that matmul() chooses from.

void matmul_f32(const Tensor& x, const Product& product, const Grouping& grouping,
                Launcher& launcher);
void matmul_by_warps(const Tensor& x, const Product& product, const Grouping& grouping,
                     Launcher& launcher);

inline constexpr int kWarpgroupRows = 176;
void matmul_by_warpgroups(const Tensor& x, std::span<const Product> products,
                          const Grouping& grouping, Launcher& launcher);

}  // namespace godwit::cuda
