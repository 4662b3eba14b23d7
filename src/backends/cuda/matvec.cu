// Linear, when decoding.
// Mapping:  a block owns a few strips of one projection for up to 8 tokens, and a warp a whole
//           strip or a part of its columns. Blocks that read the same strips are neighbours, so
//           more tokens cost no more memory traffic.
// Sync:     a barrier once the tokens are staged, and one before a strip's parts are added.
// Roofline: every weight is read once, so memory bound: 15 us for the 45 MB of a delta-net input.
#include "backends/cuda/products.cuh"
#include "backends/cuda/weight_stream.cuh"

namespace godwit::cuda {
namespace {

constexpr int kThreads = kMatvecWarps * kWarp;

struct Projection {
  const std::byte* weight = nullptr;
  Slicing slicing;
  int parts_shift = 0;
  int first_block = 0;
  Tensor out;
};

struct Projections {
  Tensor x;
  TokenGroups groups;
  Fetching fetching;
  int block_ends[Linear::kMaxProjections];
  Projection each[Linear::kMaxProjections];
};

template <class Formats>
__global__ void __maxnreg__(kRegisters<Formats>) project(const __grid_constant__ Projections op) {
  const int place = blockIdx.y + gridDim.y * blockIdx.z;
  int which = 0;
#pragma unroll
  for (int i = 0; i < Linear::kMaxProjections - 1; ++i) which += place >= op.block_ends[i];
  const Projection& own = op.each[which];
  const int shift = own.parts_shift;
  const int parts = 1 << shift;
  const int first_strip = (place - own.first_block) * kMatvecWarps >> shift;
  const int warp = uniform_warp();
  const int strip = first_strip + (warp >> shift);
  const bool has_strip = strip * kStripRows < own.out.cols;

  WeightStream<Formats> stream(op.fetching, own.slicing, warp,
                               has_strip ? warp & parts - 1 : parts);
  stream.start_early(own.weight + own.slicing.strip_offset(strip));
  const int first_row = op.groups.first(blockIdx.x);
  const int count = op.groups.tokens(blockIdx.x);
  const TokenCopy tokens(token_space(op.fetching), op.x, first_row, count, threadIdx.x, kThreads);
  stream.aim(token_space(op.fetching), op.x.cols, count);

  // A strip's warps finish it, two tokens each at a time.
  const int first_token = threadIdx.x / kStripRows & 2 * parts - 1;
  const int col = strip * kStripRows + threadIdx.x % kStripRows;
  StripSums sums(op.fetching, warp_id() & -parts, first_token, threadIdx.x % kStripRows);
  const int out_shift = settled(own.out.type == DType::kF32 ? 2 : 1);
  const int out_step = settled(2 * parts * own.out.cols << out_shift);
  std::byte* to =
      settled_global(static_cast<std::byte*>(own.out.data) +
                     (int64_t{first_row + first_token} * own.out.cols + col << out_shift));
  int left = settled(col < own.out.cols ? count - first_token : 0);
  await_earlier_kernels();

  tokens.start();
  await_copies<0>();
  __syncthreads();
  stream.multiply();
  __syncthreads();
#pragma unroll 1
  for (; left > 0; left -= 2 * parts, to += out_step, sums.skip_tokens(2 * parts)) {
    const float sum = sums.total<kMatvecWarps>(parts);
    if (out_shift == 2) *reinterpret_cast<float*>(to) = sum;
    if (out_shift == 1) *reinterpret_cast<uint16_t*>(to) = pack_bf16(sum, 0);
  }
}

}  // namespace

void matvec(const Linear& op, Launcher& launcher) {
  const Queue& queue = launcher.queue();
  Projections projections{op.x, {op.x.rows, op.x.cols, queue}};
  double bytes = 0;
  for (int i = 0; i < op.count(); ++i) bytes += packed_bytes(op.projections[i].weight);

  Slicing* slicings[Linear::kMaxProjections];
  int count = 0;
  for (int i = 0; i < Linear::kMaxProjections; ++i) {
    slicings[i] = &projections.each[i].slicing;
    projections.block_ends[i] = INT32_MAX;
    if (i >= op.count()) continue;
    if (i > 0) projections.block_ends[i - 1] = count;
    const Strips weight = op.projections[i].weight;
    const int shift = strip_parts_shift(weight.strip_bytes(), bytes, kMatvecWarps, queue);
    projections.each[i] = {static_cast<const std::byte*>(weight.data), slice(weight, 1 << shift),
                           shift, count, op.projections[i].out};
    count += ceil_div(weight.count() << shift, kMatvecWarps);
  }
  const TokenGroups& groups = projections.groups;
  projections.fetching =
      plan_fetching({kMatvecWarps, groups.shared_bytes, int64_t{count} * groups.count, op.x.rows},
                    slicings, queue);
  // Blocks past the last find no strip.
  const int layers = ceil_div(count, UINT16_MAX);
  const size_t shared_bytes = projections.fetching.shared_bytes + groups.shared_bytes;
  const bool is_usual = suits<UsualDense>(projections.fetching, slicings);
  launcher.launch(is_usual ? project<UsualDense> : project<AnyFormat>,
                  {blocks(groups.count, ceil_div(count, layers), layers), kThreads, shared_bytes},
                  projections);
}

}  // namespace godwit::cuda
