// A hyper-connection's read side, when decoding.
//
// Decoding runs it twice per layer on 7 MB of weights, so trips to memory cost more than bytes. It
// takes two launches of one trip each: the previous block's update and the norm ride in the first
// product's prologue, and the gates in the second's epilogue.
#include "backends/cuda/products.cuh"
#include "backends/cuda/residual.cuh"
#include "backends/cuda/weight_stream.cuh"

namespace godwit::cuda {
namespace {

/// With eight values each, the threads cover a stream of 2,560 at once.
constexpr int kWarps = 10;
constexpr int kThreads = kWarps * kWarp;
constexpr int kMaxInjectPieces = 4;

struct Eight {
  Quad half[2];

  __device__ static Eight at(const float* from) { return {load_quad(from), load_quad(from + 4)}; }
  __device__ float& operator[](int i) { return half[i / 4][i % 4]; }
  __device__ float operator[](int i) const { return half[i / 4][i % 4]; }
};

/// Eight values of a stream, and what is still to be added to them.
struct Pending {
  Eight residual;
  Fragment update;
  float weight;

  __device__ Eight updated() const {
    Eight x;
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      const float2 added = unpack_bf16(update[i / 2]);
      x[i] = fmaf(weight, added.x, residual[i]);
      x[i + 1] = fmaf(weight, added.y, residual[i + 1]);
    }
    return x;
  }
};

struct DecodeMix {
  Tensor residual, out, inject_weights;
  const float* gain;
  float epsilon;
  Tensor update, update_weights;  ///< a bf16 update, if any
  int streams, rank;
  float per_stream, per_col;  ///< the reciprocals of the streams' number and width
  int inject_pieces;  ///< blocks that share a stream's columns of `inject`, which is often f32
  /// Per (row, stream), each over the number of streams: its share of `down N`, each piece's of
  /// `inject N`, then its inverse rms.
  Tensor shares;
  TokenGroups groups;
  Fetching fetching;

  __device__ float* share(int row, int stream) const {
    return shares.row<float>(row * streams + stream);
  }
  __device__ int inject_col(int piece) const { return rank + piece * MixStreams::kMaxStreams; }

  /// `first` lies in the first stream's share.
  __device__ Quad sum_shares(const float* first) const {
    Quad sum = {};
    int left = streams;
#pragma unroll 1
    do {
      Quad each[4] = {};
#pragma unroll
      for (int i = 0; i < 4; ++i, first += shares.cols) {
        if (i < left) each[i] = load_quad(first);
      }
#pragma unroll
      for (const Quad& one : each) sum.add(1, one);
    } while ((left -= 4) > 0);
    return sum;
  }
};

/// Where eight values of a stream and their update lie in some row.
class PendingPlace {
 public:
  __device__ PendingPlace(const DecodeMix& mix, int row, int stream, int col)
      : mix_(mix),
        residual_(settled_global(mix.residual.row<float>(row) + stream * mix.out.cols + col)),
        update_(settled_global(mix.update.row<BFloat16>(row) + col)),
        weight_(settled_global(mix.update_weights.row<float>(row) + stream)) {}

  /// So many rows and columns further on.
  __device__ float* residual(int rows, int cols = 0) const {
    return residual_ + (rows * mix_.residual.cols + cols);
  }
  __device__ Pending load(int rows, int cols = 0) const {
    Pending loaded{Eight::at(residual(rows, cols)), {}, 1};
    if (mix_.update) {
      loaded.update = *reinterpret_cast<const Fragment*>(update_ + (rows * mix_.out.cols + cols));
    }
    if (mix_.update_weights) loaded.weight = weight_[rows * mix_.streams];
    return loaded;
  }

 private:
  const DecodeMix& mix_;
  float* residual_;
  const BFloat16* update_;
  const float* weight_;
};

struct Lowering {
  const std::byte* matrices[2];  ///< down and inject
  Slicing slicings[2];           ///< of one stream's columns
  int down_strips;
};

// A block multiplies one stream by its columns of one strip. The product is linear, so the rms is
// divided out afterwards and the prologue needs no reduction. kBatch tokens share a trip to memory.
template <class Formats, int kBatch>
__global__ void __maxnreg__(kBatch > 1 ? 96 : 64)
    project_down(const __grid_constant__ DecodeMix mix, const __grid_constant__ Lowering lowering) {
  __shared__ float squares[kMatvecTokens][kWarps];
  const int width = mix.out.cols;
  const int stream = blockIdx.y;
  const int piece = blockIdx.x - lowering.down_strips;
  const bool is_inject = piece >= 0;
  const Slicing& slicing = lowering.slicings[is_inject];
  const int run = (is_inject ? 0 : blockIdx.x * mix.streams) + stream;
  const int warp = uniform_warp();
  WeightStream<Formats> weights(mix.fetching, slicing, warp, max(piece, 0) * kWarps + warp);
  weights.start_early(lowering.matrices[is_inject] + slicing.strip_offset(run));

  const int first_row = mix.groups.first(blockIdx.z);
  const int count = kBatch > 1 ? mix.groups.tokens(blockIdx.z) : 1;
  const int first_col = threadIdx.x * 8;
  const float* gain = mix.gain + stream * width + first_col;
  Eight gains = Eight::at(first_col < width ? gain : mix.gain);
  const PendingPlace place(mix, first_row, stream, first_col);
  BFloat16* const tokens = settled_shared(token_space(mix.fetching) + first_col);
  weights.aim(token_space(mix.fetching), width, count);

  const int token = threadIdx.x / kStripRows;
  const int row = threadIdx.x % kStripRows;
  const int col = (is_inject ? mix.inject_col(piece) : blockIdx.x * kStripRows) + row;
  const bool finishes = settled(token < count && col < mix.inject_col(is_inject ? piece + 1 : 0));
  const StripSums sums(mix.fetching, 0, token, row);
  float* const to = settled_global(mix.share(first_row + token, stream) + col);
  await_earlier_kernels();

#pragma unroll 1
  for (int first = 0; first < count; first += kBatch) {
    float own_squares[kBatch] = {};
#pragma unroll 1
    for (int at = 0; first_col + at < width; at += kThreads * 8) {
      if (width > kThreads * 8) gains = Eight::at(gain + at);
      Pending loaded[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) loaded[i] = place.load(min(first + i, count - 1), at);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const Eight x = loaded[i].updated();
        const auto pair = [&](int j) {
          return pack_bf16(x[j] * gains[j], x[j + 1] * gains[j + 1]);
        };
        store_shared_if(first + i < count, tokens + (first + i) * (width + 8) + at,
                        {pair(0), pair(2), pair(4), pair(6)});
#pragma unroll
        for (int j = 0; j < 8; ++j) own_squares[i] = fmaf(x[j], x[j], own_squares[i]);
      }
    }
#pragma unroll
    for (int i = 0; i < kBatch; ++i) squares[first + i][warp_id()] = warp_sum(own_squares[i]);
  }
  __syncthreads();
  weights.multiply();
  __syncthreads();

  if (!finishes) return;
  float sum = 0;
  for (const float part : squares[token]) sum += part;
  const float scale = rsqrtf(fmaf(sum, mix.per_col, mix.epsilon)) * mix.per_stream;
  *to = scale * sums.total<kWarps>();
  if (col == 0) to[mix.shares.cols - 1] = scale;
}

__device__ void finish_inject(const DecodeMix& mix, int first_row, int count) {
  const int token = threadIdx.x / (2 * kMaxInjectPieces);
  const int first = threadIdx.x / kMaxInjectPieces % 2 * 4;
  const int piece = threadIdx.x % kMaxInjectPieces;
  const bool has_work = token < count && piece < mix.inject_pieces;
  await_inputs();
  const float* shares = mix.share(first_row + token, 0) + mix.inject_col(piece) + first;
  const Quad part = has_work ? mix.sum_shares(shares) : Quad{};
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    float logit = part[j];
    for (int step = 1; step < kMaxInjectPieces; step *= 2) {
      logit += __shfl_xor_sync(kAllLanes, logit, step);
    }
    if (has_work && piece == 0 && first + j < mix.streams) {
      mix.inject_weights.row<float>(first_row + token)[first + j] = 2 * sigmoid(logit);
    }
  }
}

constexpr int kUpdateThreads = 2 * kWarp;

struct Gating {
  const std::byte* up;
  Slicing slicing;
  int strips_shift;                   ///< a block has one strip of each stream, or two
  int token_threads, tokens_at_once;  ///< that prepare the gates' input
};

/// By token, then stream, then the block's columns.
using Normed = float[kMatvecTokens][kMatvecWarps * kStripRows];

/// Nothing else reads the block's columns of the streams now, so this stores the pending update.
__device__ void update_and_norm(const DecodeMix& mix, int strips_shift, int first_row, int count,
                                Normed& normed) {
  constexpr int kPlaces = kMatvecWarps * kStripRows / 8;
  const int at = threadIdx.x % kPlaces * 8;
  const int stream = at / kStripRows >> strips_shift;
  const int col =
      (blockIdx.x * kStripRows << strips_shift) + (at & (kStripRows << strips_shift) - 1);
  const int first_token = (threadIdx.x - kThreads) / kPlaces;
  const Eight gains = Eight::at(mix.gain + min(stream, mix.streams - 1) * mix.out.cols + col);
  const PendingPlace place(mix, first_row, stream, col);
  const float* scales = settled_global(mix.share(first_row, stream) + mix.shares.cols - 1);
  if (stream >= mix.streams) count = 0;
  await_earlier_kernels();
#pragma unroll 1
  for (int token = first_token; token < count; token += kUpdateThreads / kPlaces) {
    const float scale = scales[token * mix.streams * mix.shares.cols];
    Eight x = place.load(token).updated();
    *reinterpret_cast<Eight*>(place.residual(token)) = x;
#pragma unroll
    for (int j = 0; j < 8; ++j) x[j] *= scale * gains[j];
    *reinterpret_cast<Eight*>(&normed[token][at]) = x;
  }
}

/// Leaves the gates' logits, a strip's for each warp.
template <class Formats>
__device__ void project_up(const DecodeMix& mix, const Gating& gating, int first_row, int count) {
  const int shift = gating.strips_shift;
  const int warp = uniform_warp();
  const int strip =
      (warp >> shift) * (mix.out.cols / kStripRows) + (blockIdx.x << shift) + (warp & shift);
  const int first_token = threadIdx.x / gating.token_threads;
  const int first_col = threadIdx.x % gating.token_threads * 4;
  const int stride = token_stride(mix.rank);
  const auto prepare_input = [&] {
    const float* shares = settled_global(mix.share(first_row + first_token, 0));
    BFloat16* to = settled_shared(token_space(mix.fetching) + first_token * stride);
    int left = settled(first_token < gating.tokens_at_once ? count - first_token : 0);
    await_earlier_kernels();
#pragma unroll 1
    for (; left > 0; left -= gating.tokens_at_once) {
      int col = first_col;
#pragma unroll 1
      do {
        Quad low = mix.sum_shares(shares + min(col, mix.rank - 4));
        for (int j = 0; j < 4; ++j) low[j] = silu(low[j]);
        store_quad(to + col, low);
      } while ((col += 4 * kThreads) < stride - 8);
      shares += gating.tokens_at_once * mix.streams * mix.shares.cols;
      to += gating.tokens_at_once * stride;
    }
    asm volatile("bar.sync 1, %0;" ::"n"(kThreads) : "memory");
  };
  const bool multiplies = warp < mix.fetching.warps;
  WeightStream<Formats> weights(mix.fetching, gating.slicing, warp, 0, multiplies);
  if (multiplies) weights.start_early(gating.up + gating.slicing.strip_offset(strip));
  weights.aim(token_space(mix.fetching), mix.rank, count);
  prepare_input();
  if (multiplies) weights.multiply();
}

// A block owns one or two strips' worth of columns of the output and of every stream. Its last two
// warps norm those while the others work out the gates. One more block finishes `inject`.
template <class Formats>
__global__ void __maxnreg__(kRegisters<Formats>)
    gate_streams(const __grid_constant__ DecodeMix mix, const __grid_constant__ Gating gating) {
  __shared__ alignas(16) Normed normed;
  const int first_row = mix.groups.first(blockIdx.y);
  const int count = mix.groups.tokens(blockIdx.y);
  const int shift = gating.strips_shift;
  const int cols = kStripRows << shift;
  if (blockIdx.x * cols == mix.out.cols) return finish_inject(mix, first_row, count);

  const int token = warp_id();
  const int col = lane_id();
  const StripSums gates(mix.fetching, col / kStripRows, token, col % kStripRows);
  const float* values = settled_shared(&normed[0][0] + token * std::size(normed[0]) + col);
  auto* const to =
      settled_global(mix.out.row<uint16_t>(first_row + token) + blockIdx.x * cols + col);
  if (uniform_warp() < kWarps) {
    project_up<Formats>(mix, gating, first_row, count);
  } else {
    update_and_norm(mix, shift, first_row, count, normed);
  }
  __syncthreads();

  if (token >= count || col >= cols) return;
  float sum = 0;
  int first = 0;
#pragma unroll 1
  do {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int stream = min(first + i, mix.streams - 1);
      const float gated = sigmoid(gates.of(stream << shift)) * values[stream * cols];
      sum += first + i < mix.streams ? gated : 0;
    }
  } while ((first += 4) < mix.streams);
  *to = pack_bf16(sum, 0);
}

void launch_project_down(DecodeMix mix, const Strips& down, const Strips& inject,
                         Launcher& launcher) {
  const int rows = mix.out.rows;
  const int per_stream = down.count() + mix.inject_pieces;
  Lowering lowering{
      {static_cast<const std::byte*>(down.data), static_cast<const std::byte*>(inject.data)},
      {slice(down, kWarps, mix.streams),
       slice(inject, std::max(mix.inject_pieces, 1) * kWarps, mix.streams)},
      down.count()};
  mix.groups = {rows, mix.out.cols, static_cast<int>(launcher.queue().shared_bytes / 3)};
  Slicing* const slicings[] = {&lowering.slicings[0], &lowering.slicings[1]};
  const int64_t count = int64_t{per_stream} * mix.streams * mix.groups.count;
  mix.fetching =
      plan_fetching({kWarps, mix.groups.shared_bytes, count, rows}, slicings, launcher.queue());
  size_t shared_bytes = mix.fetching.shared_bytes + mix.groups.shared_bytes;
  // There is room to spread only one of the two kernels. This one's prologue grows with the rows.
  if (rows > 1) shared_bytes = bytes_to_spread(shared_bytes, count, launcher.queue());
  const auto usual = rows > 1 ? project_down<UsualDense, 4> : project_down<UsualDense, 1>;
  launcher.launch(suits<UsualDense>(mix.fetching, slicings) ? usual : project_down<AnyFormat, 4>,
                  {blocks(per_stream, mix.streams, mix.groups.count), kThreads, shared_bytes}, mix,
                  lowering);
}

void launch_gate_streams(DecodeMix mix, const Strips& up, Launcher& launcher) {
  const int rows = mix.out.rows;
  const int shift = 2 * mix.streams <= kMatvecWarps;
  const int token_threads = std::min(up.tiles() * kTileCols / 4, kThreads);
  Gating gating{static_cast<const std::byte*>(up.data), slice(up, 1), shift, token_threads,
                kThreads / token_threads};
  const int count = (mix.out.cols / kStripRows >> shift) + (mix.inject_pieces > 0);
  mix.groups = {rows, mix.rank, launcher.queue()};
  Slicing* const slicings[] = {&gating.slicing};
  mix.fetching = plan_fetching(
      {mix.streams << shift, mix.groups.shared_bytes, int64_t{count} * mix.groups.count, rows},
      slicings, launcher.queue());
  size_t shared_bytes = mix.fetching.shared_bytes + mix.groups.shared_bytes;
  if (rows == 1) shared_bytes = bytes_to_spread(shared_bytes, count, launcher.queue());
  const bool is_usual = suits<UsualDense>(mix.fetching, slicings);
  launcher.launch(is_usual ? gate_streams<UsualDense> : gate_streams<AnyFormat>,
                  {blocks(count, mix.groups.count), kThreads + kUpdateThreads, shared_bytes}, mix,
                  gating);
}

}  // namespace

bool mixes_in_two_launches(const MixStreams& op) {
  const auto splits_by_stream = [&](const Strips& weight) {
    return op.out.cols % (weight.span_tiles * kTileCols) == 0;
  };
  // project_up() fills the last tile with repeats of the rank's last values, so the weights there
  // must be zeros. Only whole blocks of padding are sure to be.
  const bool pads_with_zeros =
      op.up.cols % kTileCols == 0 || op.up.cols % block_weights(op.up.type) == 0;
  return takes_matvec(op.arithmetic) && splits_by_stream(op.down) && splits_by_stream(op.inject) &&
         pads_with_zeros;
}

void mix_in_two_launches(const MixStreams& op, const Accumulate& pending, Launcher& launcher) {
  const Strips down = op.down;
  const Strips inject = op.inject;
  const bool rides_along = pending.update && pending.update.type == DType::kBF16;
  if (pending.update && !rides_along) run(pending, launcher);
  const int pieces = std::min(ceil_div(inject.strip_bytes(), down.strip_bytes()), kMaxInjectPieces);
  const DecodeMix mix{.residual = op.residual,
                      .out = op.out,
                      .inject_weights = op.inject_weights,
                      .gain = op.gain,
                      .epsilon = op.epsilon,
                      .update = rides_along ? pending.update : Tensor{},
                      .update_weights = rides_along ? pending.weights : Tensor{},
                      .streams = op.streams(),
                      .rank = down.rows,
                      .per_stream = 1 / float(op.streams()),
                      .per_col = 1 / float(op.out.cols),
                      .inject_pieces = pieces,
                      .shares = workspace_tensor(launcher, DType::kF32, op.out.rows * op.streams(),
                                                 down.rows + pieces * MixStreams::kMaxStreams + 4)};
  launch_project_down(mix, down, inject, launcher);
  launch_gate_streams(mix, op.up, launcher);
}

}  // namespace godwit::cuda
