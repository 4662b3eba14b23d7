// What the attention kernels share.
#pragma once

#include <algorithm>

#include "backends/cuda/kernels.h"
#include "backends/cuda/mma.cuh"

namespace godwit::cuda {

inline constexpr int kTileKeys = 16;

/// Below every score, yet finite, so that a query that has seen no key needs no special case.
inline constexpr float kNoScore = -1e30f;

/// Turns a dot product into a score in base 2.
__device__ constexpr float score_scale(int dim) {
  return 1.44269504f / (dim == 64 ? 8 : dim == 128 ? 11.3137085f : 16);
}

/// exp2f without its care for subnormal results.
__device__ inline float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float log_base_two(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

/// Rounds a pair of bf16 to f16, and saturates as the cache does.
__device__ inline uint32_t query_to_f16(uint32_t pair) {
  const float2 x = unpack_bf16(pair);
  asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(x.y), "f"(x.x));
  return pair;
}

/// Where what a copy fetches is worth keeping.
enum class Reuse { kNone, kL2, kL1 };

/// copy_async with a predicate in place of a size, which takes a third of the instructions.
template <Reuse kReuse>
__device__ void copy_or_clear(void* to, const void* from, bool valid) {
#define GODWIT_COPY(copy, ...)                                       \
  asm volatile("{.reg .pred p; setp.eq.b32 p, %2, 0; cp.async." copy \
               ";}" ::"r"(shared_address(to)),                       \
               "l"(from), "r"(int{valid})__VA_OPT__(, ) __VA_ARGS__  \
               : "memory")
  if constexpr (kReuse == Reuse::kL1) {
    GODWIT_COPY("ca.shared.global [%0], [%1], 16, p");
  } else if constexpr (kReuse == Reuse::kL2) {
    GODWIT_COPY("cg.shared.global [%0], [%1], 16, p");
  } else {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    GODWIT_COPY("cg.shared.global.L2::cache_hint [%0], [%1], 16, p, %3", "l"(policy));
  }
#undef GODWIT_COPY
}

/// Combines the four lanes that hold one row of an MMA's sums.
template <class Combine>
__device__ float row_reduce(float value, Combine combine) {
  value = combine(value, __shfl_xor_sync(kAllLanes, value, 1));
  return combine(value, __shfl_xor_sync(kAllLanes, value, 2));
}

/// The keys that a row sees, in order: those of its selected blocks, and then the latest.
struct KeyList {
  uint32_t position, block_tokens;
  uint32_t reciprocal;  ///< of block_tokens, times 2^31, rounded up
  int selected;         ///< none in a dense row
  int count;

  __device__ KeyList(const Selection& selection, int position)
      : position(position),
        block_tokens(selection.block_tokens),
        reciprocal((1u << 31) / block_tokens + 1) {
    const int budget = selection.blocks.cols * block_tokens;
    const bool is_sparse = selection.blocks && position + 1 >= budget + block_tokens;
    selected = is_sparse ? budget : 0;
    count = is_sparse ? budget + (position + 1) % block_tokens : position + 1;
  }

  /// `block` is the id at key / block_tokens, if that is selected. No id leads past the position.
  __device__ int token(int key, uint32_t block) const {
    const uint32_t token =
        key < selected ? (block - rank(key)) * block_tokens + key : key + (position + 1 - count);
    return min(token, position);
  }

  __device__ uint32_t block(const Selection& selection, int row, int key) const {
    return key < selected ? selection.blocks.row<uint32_t>(row)[rank(key)] : 0;
  }

 private:
  /// key / block_tokens
  __device__ uint32_t rank(uint32_t key) const {
    const uint32_t about = __umulhi(2 * key, reciprocal);
    return about - (about * block_tokens > key);
  }
};

/// A token's place in a plane, counted in entries of one head from the start of the plane.
__device__ inline uint32_t find_entry(const Attention& op, int slot, int cache_head, int token) {
  const int shift = op.keys.page_shift;
  const uint32_t page = op.table.pages[int64_t{slot} * op.table.pages_per_slot + (token >> shift)];
  return ((page * op.keys.heads + cache_head) << shift) + (token & ((1 << shift) - 1));
}

/// Sixteen keys or values in shared memory. Rows are swizzled rather than padded, since copies into
/// rows that start between multiples of 128 bytes take half as long again.
template <int kDim>
struct CacheTile {
  static constexpr int kPieces = kDim / 8;

  uint4 pieces[kTileKeys][kPieces];

  __device__ uint4* piece(uint32_t row, uint32_t index) { return &pieces[row][index ^ row % 8]; }

  /// A warp starts the copy, and its lane i names entry i. Rows from `count` on become zeros.
  template <Reuse kReuse>
  __device__ void fetch(const CachePlane& plane, uint32_t entry, int count) {
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter)
      fetch_quarter<kReuse>(plane, entry, count, quarter);
  }

  template <Reuse kReuse>
  __device__ void fetch_quarter(const CachePlane& plane, uint32_t entry, int count, int quarter) {
    const uint32_t row = 4 * quarter + lane_id() / 8u, piece = lane_id() % 8u;
    const uint64_t its_entry = __shfl_sync(kAllLanes, entry, row);
    const uint4* from = static_cast<const uint4*>(plane.data) + piece + its_entry * kPieces;
    uint4* to = &pieces[row][piece ^ row % 8];
#pragma unroll
    for (int i = 0; i < kPieces; i += 8) copy_or_clear<kReuse>(to + i, from + i, int(row) < count);
  }

  /// Sixteen queries (rows) by these keys (columns).
  __device__ Square dots(const Fragment (&q)[kDim / 16]) const {
    const uint32_t lane = lane_id();
    Square chains[2] = {};  // of dependent products
#pragma unroll
    for (int d = 0; d < kDim / 16; ++d) {
      chains[d % 2].add_f16(q[d], load_matrices(at(lane % 8 + lane / 16 * 8, d, lane / 8 % 2)));
    }
    chains[0].add_each(chains[1], [](int, int) { return 1.0f; });
    return chains[0];
  }

  /// The columns from 16 * square on, as two B.
  __device__ Fragment as_values(int square) const {
    return load_matrices_transposed(at(lane_id() % 16u, square, lane_id() / 16u));
  }

 private:
  __device__ const uint4* at(uint32_t row, uint32_t square, uint32_t half) const {
    return &pieces[row][(square % 4 * 2 + half) ^ row % 8] + square / 4 * 8;
  }
};

/// The online softmax of the two queries that a lane has a share in.
struct RunningSoftmax {
  /// A reference moves only when a score exceeds it by this much, which spares most steps the
  /// rescaling of the output. Weights then reach 256, well within f16.
  static constexpr float kSlack = 8;

  float reference[2] = {kNoScore, kNoScore};
  float total[2] = {};  ///< this lane's share

  /// Makes room for this lane's `top` scores, and rescales output(0) to output(kDim / 8 - 1).
  template <int kDim, class Output>
  __device__ void follow(const float (&top)[2], Output output) {
    if (__any_sync(kAllLanes, top[0] > reference[0] + kSlack || top[1] > reference[1] + kSlack)) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float largest = row_reduce(top[half], Larger{}), before = reference[half];
        if (largest > before + kSlack) reference[half] = largest;
        const float rescale = power_of_two(before - reference[half]);
        total[half] *= rescale;
#pragma unroll
        for (int i = 0; i < kDim / 4; ++i) output(i / 2)[2 * half + i % 2] *= rescale;
      }
    }
  }

  /// Turns dot products into weights, and rescales the output to suit them.
  template <int kDim, int kTiles, class Output>
  __device__ void weigh(const Sums (&dots)[2 * kTiles], Fragment (&weights)[kTiles],
                        Output output) {
    float top[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      float tops[2] = {dots[0][2 * half], dots[0][2 * half + 1]};
#pragma unroll
      for (int i = 2; i < 4 * kTiles; ++i) {
        tops[i % 2] = fmaxf(tops[i % 2], dots[i / 2][2 * half + i % 2]);
      }
      top[half] = fmaxf(tops[0], tops[1]) * score_scale(kDim);
    }
    follow<kDim>(top, output);
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) {
      const int half = i % 2;
      const auto weight = [&](int j) {
        return power_of_two(fmaf(dots[i / 2][2 * half + j], score_scale(kDim), -reference[half]));
      };
      const float2 pair = {weight(0), weight(1)};
      total[half] += pair.x + pair.y;
      weights[i / 4][i % 4] = pack_f16(pair.x, pair.y);
    }
  }

  /// What the finished output is multiplied by.
  __device__ float scale(int half) const { return 1 / row_reduce(total[half], Plus{}); }
};

/// What a pair of bf16 gates multiplies by.
__device__ inline float2 gate_factors(uint32_t pair) {
  const float2 gates = unpack_bf16(pair);
  return {sigmoid(gates.x), sigmoid(gates.y)};
}

/// Starts moving into L2 what leads to the keys. An earlier kernel may still be writing the slot,
/// so it feeds nothing but a hint.
__device__ inline void prefetch_tables(const Attention& op, int row) {
  const int slot = __ldcg(&op.table.rows[row].slot);
  prefetch(op.table.pages + int64_t{slot} * op.table.pages_per_slot,
           op.table.pages_per_slot * sizeof(int32_t));
  prefetch(op.selection.blocks.row<int32_t>(row), op.selection.blocks.cols * sizeof(int32_t));
}

/// For decode rows, whose keys are spread over several blocks: each split's own attention output,
/// and the base-2 logarithm of its softmax's denominator. An output is a mean of f16 values, so f16
/// holds it, to an eighth of the final rounding error.
struct Splits {
  uint32_t* outputs = nullptr;  ///< [rows, heads, capacity, dim / 2] pairs
  float* log_totals = nullptr;  ///< [rows, heads, capacity]
  int capacity = 0;

  Splits() = default;
  Splits(const Attention& op, int capacity, Launcher& launcher) : capacity(capacity) {
    const size_t count = size_t{1} * op.table.row_count * op.heads() * capacity;
    outputs = launcher.workspace().take<uint32_t>(count * op.keys.dim / 2);
    log_totals = launcher.workspace().take<float>(count);
  }

  /// The blocks for each row and 16 heads: enough to fill the GPU and to share out one long row,
  /// yet few that find nothing to do.
  int spread(const Attention& op, const Queue& queue) const {
    const int jobs = op.table.row_count * op.keys.heads * ceil_div(op.group(), 16);
    return std::min(capacity, std::max(16, ceil_div(8 * queue.multiprocessors, jobs)));
  }
};

/// No row sees more tokens than this, and rows at lower positions see all of theirs.
inline int dense_positions(const Attention& op) {
  const Selection& selection = op.selection;
  if (!selection.blocks) return op.table.max_context;
  return std::min(op.table.max_context, (selection.blocks.cols + 1) * selection.block_tokens - 1);
}

/// Calls visit.operator()<dim>() for a head size that the tensor-core kernels take.
template <class Visit>
void with_head_size(int dim, Visit visit) {
  if (dim == 64) visit.template operator()<64>();
  if (dim == 128) visit.template operator()<128>();
  if (dim == 256) visit.template operator()<256>();
}

// For bf16 activations and those head sizes, over an f16 cache or one in our own codecs.

/// Takes the rows below `end_position`, none of which is sparse.
void attention_prefill_causal(const Attention& op, int end_position, Launcher& launcher);
/// Takes the rows below `end_position`, and needs Queue::warpgroup_mma.
void attention_prefill_wgmma(const Attention& op, int end_position, Launcher& launcher);

// For an f16 cache alone.

void attention_decode(const Attention& op, Launcher& launcher);
/// Takes the rows from `first_position` on.
void attention_prefill_gathered(const Attention& op, int first_position, Launcher& launcher);

// For our own codecs alone.

/// Also runs `leave`, if that has an output. It must be the op's, which then has no gate.
void attention_decode_records(const Attention& op, const LeaveCodec& leave, Launcher& launcher);
/// Takes the rows from `first_position` on.
void attention_prefill_records(const Attention& op, int first_position, Launcher& launcher);

/// For any types, codecs and head sizes.
void attention_f32(const Attention& op, Launcher& launcher);

}  // namespace godwit::cuda
