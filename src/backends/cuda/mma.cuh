// Tensor-core fragments of mma.m16n8k16. With g = lane / 4 and t = lane % 4, a lane holds:
//   A, 16 x 16    register j: row g + 8 (j % 2), columns 2t, 2t + 1 plus 8 (j / 2)
//   B, 16 x 8     register j: column g, rows 2t, 2t + 1 plus 8 j
//   sums, 16 x 8  element j:  row g + 8 (j / 2), column 2t + j % 2
#pragma once

#include "backends/cuda/device.cuh"

namespace godwit::cuda {

__device__ inline int lane_group() { return lane_id() / 4; }
__device__ inline int lane_in_group() { return lane_id() % 4; }

/// Where element j of a lane's sums lies.
__device__ inline int sum_row(int j) { return lane_group() + 8 * (j / 2); }
__device__ inline int sum_col(int j) { return 2 * lane_in_group() + j % 2; }

using Sums = float[4];

/// Four 8 x 8 matrices of 16-bit values: one A, or two B.
struct alignas(16) Fragment {
  uint32_t pairs[4];

  __device__ uint32_t& operator[](int j) { return pairs[j]; }
  __device__ const uint32_t& operator[](int j) const { return pairs[j]; }
};

#define GODWIT_MMA(type)                                           \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type       \
      ".f32 "                                                      \
      "{%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"      \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))

__device__ inline void mma_bf16(Sums& sums, const Fragment& a, uint32_t b0, uint32_t b1) {
  GODWIT_MMA("bf16");
}
__device__ inline void mma_f16(Sums& sums, const Fragment& a, uint32_t b0, uint32_t b1) {
  GODWIT_MMA("f16");
}
#undef GODWIT_MMA

/// Lanes 8j to 8j + 7 name the rows of matrix j in shared memory.
__device__ inline Fragment load_matrices(const void* row) {
  Fragment f;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(f[0]), "=r"(f[1]), "=r"(f[2]), "=r"(f[3])
               : "r"(shared_address(row))
               : "memory");
  return f;
}

__device__ inline Fragment load_matrices_transposed(const void* row) {
  Fragment f;
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(f[0]), "=r"(f[1]), "=r"(f[2]), "=r"(f[3])
               : "r"(shared_address(row))
               : "memory");
  return f;
}

/// Needs Hopper.
__device__ inline void store_matrices_transposed(void* row, const Fragment& f) {
  GODWIT_SM90("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1,%2,%3,%4};" ::"r"(
                  shared_address(row)),
              "r"(f[0]), "r"(f[1]), "r"(f[2]), "r"(f[3]) : "memory");
}

__device__ inline uint32_t transpose_matrix(uint32_t pair) {
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
  return pair;
}

/// A row-major tile in shared memory. Rows are padded so that ldmatrix meets no bank conflict.
/// Each loader reads the 16 x 16 square M whose corner is (row, col).
template <class T, int kRows, int kCols>
struct alignas(16) SharedTile {
  T at[kRows][kCols + 8];

  __device__ Fragment as_a(int row, int col) const { return load_matrices(down_first(row, col)); }
  /// M as two B, for its left and right halves.
  __device__ Fragment as_b(int row, int col) const {
    return load_matrices_transposed(down_first(row, col));
  }
  /// M^T as two B, for M's upper and lower halves.
  __device__ Fragment transposed_as_b(int row, int col) const {
    return load_matrices(across_first(row, col));
  }

 private:
  __device__ const T* down_first(int row, int col) const {
    return &at[row + lane_id() % 16][col + lane_id() / 16 * 8];
  }
  __device__ const T* across_first(int row, int col) const {
    return &at[row + lane_id() % 8 + lane_id() / 16 * 8][col + lane_id() / 8 % 2 * 8];
  }
};

/// A 16 x 16 square of sums: its left and right halves.
struct Square {
  Sums half[2];

  __device__ void add_bf16(const Fragment& a, const Fragment& b) {
    mma_bf16(half[0], a, b[0], b[1]);
    mma_bf16(half[1], a, b[2], b[3]);
  }
  __device__ void add_f16(const Fragment& a, const Fragment& b) {
    mma_f16(half[0], a, b[0], b[1]);
    mma_f16(half[1], a, b[2], b[3]);
  }

  /// Calls visit(element, row, column) for each element that this lane holds.
  template <class Visit>
  __device__ void for_each(Visit visit) {
#pragma unroll
    for (int i = 0; i < 8; ++i) visit(half[i / 4][i % 4], sum_row(i % 4), i / 4 * 8 + sum_col(i));
  }

  /// this += other * factor(row, column), element by element.
  template <class Factor>
  __device__ void add_each(const Square& other, Factor factor) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      half[i / 4][i % 4] +=
          other.half[i / 4][i % 4] * factor(sum_row(i % 4), i / 4 * 8 + sum_col(i));
    }
  }

  __device__ static Square from_a(const Fragment& bf16) {
    Square square;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      const float2 pair = unpack_bf16(bf16[j]);
      square.half[j / 2][j % 2 * 2] = pair.x;
      square.half[j / 2][j % 2 * 2 + 1] = pair.y;
    }
    return square;
  }

  /// The square as A, rounded by pack_bf16 or pack_f16.
  template <uint32_t (*kPack)(float, float) = pack_bf16>
  __device__ Fragment as_a() const {
    return {kPack(half[0][0], half[0][1]), kPack(half[0][2], half[0][3]),
            kPack(half[1][0], half[1][1]), kPack(half[1][2], half[1][3])};
  }
  __device__ Fragment transposed_as_b() const {
    const Fragment a = as_a();
    return {a[0], a[2], a[1], a[3]};
  }
};

}  // namespace godwit::cuda
