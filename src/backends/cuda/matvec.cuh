// The core of every decode product: one warp multiplies part of a strip by up to 8 tokens.
//
// Weights take the tensor core's M side and tokens its N side, so 8 tokens cost what one does and
// each token's sum has the same order whatever its neighbours. A warp starts copying its weights
// into shared memory before it waits for its input, so that in a chain of short kernels they are
// already there. Dynamic shared memory holds a buffer for each warp, then the tokens.
#pragma once

#include "backends/cuda/packed.cuh"

namespace godwit::cuda {

inline constexpr int kMatvecTokens = 8;
inline constexpr int kMatvecWarps = 8;
inline constexpr int kMatvecThreads = kMatvecWarps * kWarp;
/// An eighth of a Q8_0 strip 2,560 wide, or a quarter of a Q4_0 one.
inline constexpr int kBufferBytes = 5760;

struct Range {
  int first, end;

  __device__ int size() const { return end - first; }
  __device__ Range share(int part, int parts) const {
    return {first + size() * part / parts, first + size() * (part + 1) / parts};
  }
};

/// Rows of bf16 in shared memory, padded to whole tiles with finite values.
struct StagedTokens {
  BFloat16* data;
  int stride, count;

  GODWIT_HOST_DEVICE static int stride_for(int cols) { return round_up(cols, kTileCols) + 8; }

  /// At `offset` elements past the buffers.
  __device__ StagedTokens(int cols, int tokens, int offset = 0)
      : data(reinterpret_cast<BFloat16*>(dynamic_shared<std::byte>() +
                                         blockDim.x / kWarp * kBufferBytes) +
             offset),
        stride(stride_for(cols)),
        count(tokens) {}

  /// Copies rows of `x` with `threads` threads, of which the caller is number `thread`.
  __device__ void fill(const Tensor& x, int first_row, int thread, int threads) const {
    constexpr int kBatch = 3;
    const int pieces = stride / 8 - 1;
#pragma unroll 1
    for (int token = 0; token < count; ++token) {
      const auto* from = reinterpret_cast<const uint4*>(x.row<BFloat16>(first_row + token));
#pragma unroll 1
      for (int first = thread; first < pieces; first += kBatch * threads) {
        uint4 loaded[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) loaded[i] = from[min(first + i * threads, x.cols / 8 - 1)];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          const int piece = first + i * threads;
          store_shared_if(piece < pieces, data + token * stride + 8 * piece, loaded[i]);
        }
      }
    }
  }
};

/// How the rows of a step are dealt to blocks, and the shared memory that takes.
struct TokenGroups {
  int rows = 0, size = 1, count = 0;
  size_t shared_bytes = 0;

  TokenGroups() = default;
  TokenGroups(int step_rows, int cols) : rows(step_rows) {
    constexpr int kBuffers = kMatvecWarps * kBufferBytes;
    constexpr int kRoom = 46 << 10;
    const int row_bytes = StagedTokens::stride_for(cols) * sizeof(BFloat16);
    size = std::clamp(kRoom / row_bytes, 1, std::min(rows, kMatvecTokens));
    count = ceil_div(rows, size);
    shared_bytes = kBuffers + size * row_bytes;
  }

  __device__ Range operator[](int index) const {
    return {index * size, min(rows, (index + 1) * size)};
  }
};

/// Some spans of a strip on their way through the calling warp's buffer. Those that do not fit yet
/// wait in L2.
class WeightStream {
 public:
  __device__ WeightStream(const Strips& weight, const std::byte* strip, Range spans)
      : type_(weight.type),
        first_tile_(spans.first * weight.span_tiles),
        bytes_(spans.size() * weight.span_bytes),
        source_(strip + spans.first * weight.span_bytes) {
    request(0);
    prefetch(source_ + kBufferBytes, bytes_ - kBufferBytes, lane_id(), kWarp);
  }

  /// The product with tokens whose first column is that of tile `origin`.
  __device__ void multiply(const StagedTokens& tokens, Sums& sums, int origin = 0) const {
    // Absent tokens repeat the last one.
    const BFloat16* x = tokens.data + min(lane_id() % 8, tokens.count - 1) * tokens.stride +
                        (first_tile_ - origin) * kTileCols + lane_id() / 8 * 8;
    Sums chains[2] = {};
#pragma unroll 1
    for (int done = 0; done < bytes_;) {
      if (done > 0) request(done);
      await_copies<0>();
      __syncwarp();
      with_format(type_, [&]<class F>(F) {
        constexpr int kSpanBytes = Packed<F>::tile_offset(Packed<F>::kSpanTiles);
        const int spans = unsigned(min(bytes_ - done, kBufferBytes)) / kSpanBytes;
        done += spans * kSpanBytes;
        auto next = Packed<F>::load(buffer(), 0, lane_id());
        const int tiles = spans * Packed<F>::kSpanTiles;
#pragma unroll 1
        for (int tile = 1; tile <= tiles; ++tile, x += kTileCols) {
          const Fragment b[2] = {load_matrices(x), load_matrices(x + 32)};
          Fragment a[4];
#pragma unroll
          for (int step = 0; step < 4; ++step) a[step] = decode_fragment<F>(next, step);
          next = Packed<F>::load(buffer(), min(tile, tiles - 1), lane_id());
#pragma unroll
          for (int step = 0; step < 4; ++step) {
            mma_bf16(chains[step % 2], a[step], b[step / 2][step % 2 * 2],
                     b[step / 2][step % 2 * 2 + 1]);
          }
        }
      });
      __syncwarp();
    }
#pragma unroll
    for (int j = 0; j < 4; ++j) sums[j] = chains[0][j] + chains[1][j];
  }

 private:
  __device__ static std::byte* buffer() {
    return dynamic_shared<std::byte>() + warp_id() * kBufferBytes;
  }

  __device__ void request(int first) const {
    std::byte* to = buffer() + lane_id() * 16;
    const std::byte* from = source_ + first + lane_id() * 16;
    const int left = min(bytes_ - first, kBufferBytes) - lane_id() * 16;
#pragma unroll
    for (int at = 0; at < kBufferBytes; at += kWarp * 16) {
      if (at < left) copy_async(to + at, from + at);
    }
    commit_copies();
  }

  WeightType type_;
  int first_tile_, bytes_;
  const std::byte* source_;
};

/// Each warp's sums for one strip, in shared memory.
struct PartialSums {
  float at[kMatvecWarps][kMatvecTokens][kStripRows];

  __device__ void put(const Sums& sums) {
#pragma unroll
    for (int j = 0; j < 4; ++j) at[warp_id()][sum_col(j)][sum_row(j)] = sums[j];
  }

  __device__ float total(int token, int row, Range warps = {0, kMatvecWarps}) const {
    float sum = 0;
    for (int warp = warps.first; warp < warps.end; ++warp) sum += at[warp][token][row];
    return sum;
  }
};

/// The output of a strip that this thread finishes, if the group has that token.
__device__ inline int finished_token() { return threadIdx.x / kStripRows; }
__device__ inline int finished_row() { return threadIdx.x % kStripRows; }

}  // namespace godwit::cuda
