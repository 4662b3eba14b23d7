// A warp's products with 16 keys or values of a compressed cache. Each lane loads whole chunks, and
// decodes them straight into the B operands that it owes the tensor cores.
#pragma once

#include "backends/cuda/attention.cuh"
#include "backends/cuda/codes.cuh"

namespace godwit::cuda {

/// A tile's entries, in units of 8 bytes from `data`. Lane i has the i-th.
struct Places {
  const void* data;
  uint32_t eights;

  __device__ const std::byte* own() const {
    return static_cast<const std::byte*>(data) + uint64_t{eights} * 8;
  }
  __device__ const std::byte* operator[](int i) const {
    return Places{data, __shfl_sync(kAllLanes, eights, i)}.own();
  }
};

/// The same for entries that lie in several arrays.
struct Addresses {
  const std::byte* own;

  __device__ const std::byte* operator[](int i) const {
    const auto* its = bits_as<const std::byte*>(__shfl_sync(kAllLanes, bits_as<uint64_t>(own), i));
    __builtin_assume(__isGlobal(its));
    return its;
  }
};

/// How the four lanes of a group share a key. A lane has one or two stretches of steps, and pairs
/// the first half of each with the second.
template <int kDim>
struct KeyShare {
  static constexpr uint32_t kChunks = kDim / kv::kChunk;
  static constexpr int kSteps = std::min(kv::kChunk, kDim / 4), kStretches = kDim / 4 / kSteps;

  __device__ static uint32_t chunk(int stretch) { return threadIdx.x % 4 % kChunks + 4 * stretch; }
  __device__ static uint32_t first() { return threadIdx.x % 4 / kChunks * kSteps; }
};

/// Sixteen queries in shared memory, as A operands with their columns in KeyShare's order.
template <int kDim>
struct SharedQueries {
  Fragment squares[kDim / 16][kWarp];

  /// A warp's part on its way here: 64 columns, or none.
  class Part {
   public:
    __device__ Part(const BFloat16* queries, int heads) {
      using Share = KeyShare<kDim>;
      constexpr int kParts = Share::kSteps / 16;
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int head = sum_row(j % 2 * 2);
        const int step = Share::first() + warp_id() % kParts * 8 + j / 2 * Share::kSteps / 2;
        const int col = kv::element_at(Share::kChunks, Share::chunk(warp_id() / kParts), step);
        if (head < heads && warp_id() < kDim / 64) {
          pieces_[j] = *reinterpret_cast<const Fragment*>(queries + head * kDim + col);
        }
      }
    }

    __device__ void store(SharedQueries& to) const {
      if (warp_id() >= kDim / 64) return;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        Fragment square;
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          square[j] = query_to_f16(
              __byte_perm(pieces_[j % 2][i], pieces_[j % 2 + 2][i], j < 2 ? 0x5410 : 0x7632));
        }
        to.squares[4 * warp_id() + i][lane_id()] = square;
      }
    }

   private:
    Fragment pieces_[4] = {};
  };

  __device__ Fragment operator[](int i) const { return squares[i][lane_id()]; }

  /// Of the columns of queries g and g + 8.
  __device__ float2 sums() const {
    constexpr uint32_t kOnes = 0x3c003c00;
    Sums chains[2] = {};
#pragma unroll
    for (int i = 0; i < kDim / 16; ++i) mma_f16(chains[i % 2], (*this)[i], kOnes, kOnes);
    return {chains[0][0] + chains[1][0], chains[0][2] + chains[1][2]};
  }
};

/// A lane has its share of keys g and g + 8.
template <int kBits, int kDim>
class KeyTile {
  using Share = KeyShare<kDim>;
  using Stretch = Codes<kBits, kDim, Share::kSteps>;

 public:
  static constexpr float kUnit = Stretch::kUnit;

  template <class Entries>
  __device__ void load(const Entries& entries) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const std::byte* own =
          entries[lane_group() + 8 * half] + Stretch::offset(Share::chunk(0), Share::first());
#pragma unroll
      for (int i = 0; i < Share::kStretches; ++i)
        codes_[i][half].load(own + Stretch::offset(4 * i, 0));
    }
  }

  /// The queries (rows) by these keys (columns).
  __device__ Square dots(const SharedQueries<kDim>& queries) const {
    constexpr int kPairs = Share::kSteps / 2;
    Square dots = {};
#pragma unroll
    for (int i = 0; i < Share::kStretches; ++i) {
      uint32_t pairs[2][kPairs];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Stretch::pairs(codes_[i][half], 0, codes_[i][half], kPairs, Share::first(), pairs[half]);
      }
#pragma unroll
      for (int j = 0; j < kPairs; j += 2) {
        dots.add_f16(queries[(i * kPairs + j) / 2],
                     {pairs[0][j], pairs[0][j + 1], pairs[1][j], pairs[1][j + 1]});
      }
    }
    return dots;
  }

 private:
  Stretch codes_[Share::kStretches][2];
};

/// How the eight columns of an MMA share a value: each has one stretch of steps, and product i
/// takes step i of each.
template <int kDim>
struct ValueShare {
  static constexpr uint32_t kChunks = kDim / kv::kChunk;
  static constexpr int kSteps = kDim / 8;

  __device__ static uint32_t chunk(uint32_t column) { return column % kChunks; }
  __device__ static uint32_t first(uint32_t column) { return column % 8 / kChunks * kSteps; }
  __device__ static int element(uint32_t column, int step) {
    return kv::element_at(kChunks, chunk(column), first(column) + step);
  }
};

/// A lane has column g's share of the four values whose keys it scored, and pairs them up.
template <int kBits, int kDim>
class ValueTile {
  using Share = ValueShare<kDim>;
  using Stretch = Codes<kBits, kDim, Share::kSteps>;

 public:
  static constexpr float kUnit = Stretch::kUnit;

  template <class Entries>
  __device__ void load(const Entries& entries) {
    const uint32_t offset = Stretch::offset(Share::chunk(lane_group()), Share::first(lane_group()));
#pragma unroll
    for (int i = 0; i < 4; ++i) codes_[i].load(entries[i / 2 * 8 + sum_col(i)] + offset);
  }

  __device__ void add(const Fragment& weights, Sums (&out)[Share::kSteps]) const {
    constexpr int kPairs = std::min(Share::kSteps, 16);
#pragma unroll
    for (int step = 0; step < Share::kSteps; step += kPairs) {
      uint32_t pairs[2][kPairs];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Stretch::pairs(codes_[2 * half], step, codes_[2 * half + 1], step,
                       Share::first(lane_group()), pairs[half]);
      }
#pragma unroll
      for (int i = 0; i < kPairs; ++i) mma_f16(out[step + i], weights, pairs[0][i], pairs[1][i]);
    }
  }

 private:
  Stretch codes_[4];
};

}  // namespace godwit::cuda
