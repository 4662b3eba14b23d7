// The expert mixture in two launches, when decoding. The first also serves a dense MLP.
// Mapping:  a block of `expand` owns a few matching strips of one expert's gate and up, for one
//           row, whose routing it works out for itself. A block of `contract` owns one strip of
//           one row's output, and its warps take the experts.
// Sync:     one more block for each row writes where its down matrices lie, and only then lets
//           `contract` start, which fetches them while `expand` finishes.
// Roofline: memory bound: 11 us for the 33 MB of ten experts and the shared one.
#include "backends/cuda/products.cuh"
#include "backends/cuda/route.cuh"
#include "backends/cuda/schedule.h"
#include "backends/cuda/weight_stream.cuh"

namespace godwit::cuda {
namespace {

constexpr int kThreads = kMatvecWarps * kWarp;
constexpr int kHalf = kMatvecWarps / 2;
static_assert(Routing::kThreads == kThreads);

/// hidden = silu(gate x) * up x, for a dense MLP or for the routed experts.
struct Widening {
  const void* matrices[2] = {};  ///< gate and up, or their tables
  Slicing slicings[2];
  Tensor hidden;
  int parts_shift = 0, blocks = 0;

  Widening() = default;
  Widening(const SwiGlu<Strips>& weights, const Tensor& out, double launch_bytes,
           const Queue& queue)
      : hidden(out),
        parts_shift(strip_parts_shift(weights.gate.strip_bytes(), launch_bytes, kHalf, queue)),
        blocks(ceil_div(weights.gate.count() << parts_shift, kHalf)) {
    for (int side = 0; const Strips& weight : {weights.gate, weights.up}) {
      matrices[side] = weight.table ? weight.table : weight.data;
      slicings[side++] = slice(weight, 1 << parts_shift);
    }
  }
};

struct Expansion {
  Tensor x;
  TokenGroups groups;
  Widening widenings[2];  ///< dense, and routed with a hidden of [rows * used, width]
  Route route;            ///< without logits if the ids are given
  int experts = 0;
  const void* const* down_table = nullptr;
  const void** chosen_downs = nullptr;  ///< [rows * used]
  Fetching fetching;
  int dense_blocks = 0;
};

/// Starts copying a table of addresses to shared memory, with half the block.
__device__ void request_table(const void** to, const void* const* from, int count) {
#pragma unroll 1
  for (int i = threadIdx.x % (kThreads / 2); i < count; i += kThreads / 2) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 8;" ::"r"(shared_address(to + i)),
                 "l"(from + i)
                 : "memory");
  }
}

__device__ void announce_choices(const Expansion& op, Routing& routing, int row) {
  prefetch(op.down_table, op.experts * sizeof(void*));
  await_earlier_kernels();
  if (op.route.logits) routing.choose(op.route, row);
  if (warp_id() == 1 && op.route.logits) routing.write(op.route, row);
  if (warp_id() != 0) return;
  const int used = op.route.ids.cols;
  if (const int slot = lane_id(); slot < used) {
    const int expert =
        op.route.logits ? routing.chosen[slot] : op.route.ids.row<int32_t>(row)[slot];
    op.chosen_downs[row * used + slot] = op.down_table[expert];
  }
  __threadfence();
}

// The announcing blocks come first, then the dense ones, which need not wait for the router to ask
// for their weights.
template <class Formats>
__global__ void __launch_bounds__(kThreads, 3) expand(const __grid_constant__ Expansion op) {
  BFloat16* const token_rows = token_space(op.fetching);
  auto& routing = *settled_shared(reinterpret_cast<Routing*>(token_rows + token_stride(op.x.cols)));
  const int place = blockIdx.x - op.route.ids.rows;
  if (place < 0) return announce_choices(op, routing, blockIdx.x);

  const bool is_routed = place >= op.dense_blocks;
  const Widening& own = op.widenings[is_routed];
  const unsigned sharers = is_routed ? own.hidden.rows : op.groups.count;
  const unsigned number = is_routed ? place - op.dense_blocks : place;
  const int block = number / sharers;
  const int choice = number % sharers;
  const int first_row = is_routed ? unsigned(choice) / op.route.ids.cols : op.groups.first(choice);
  const int count = is_routed ? 1 : op.groups.tokens(choice);

  const unsigned warp_in_block = uniform_warp();
  const int side = warp_in_block / kHalf;
  const int warp = warp_in_block % kHalf;
  const int parts = 1 << own.parts_shift;
  const int strip = (block * kHalf + warp) >> own.parts_shift;
  const int64_t offset = own.slicings[side].strip_offset(strip);
  WeightStream<Formats> stream(op.fetching, own.slicings[side], warp_in_block,
                               strip * kStripRows < own.hidden.cols ? warp & parts - 1 : parts);
  const auto* table = static_cast<const void* const*>(own.matrices[side]);
  auto* const near_table =
      settled_shared(reinterpret_cast<const void**>(&routing + 1) + side * op.experts);
  if (!is_routed) {
    stream.start_early(static_cast<const std::byte*>(own.matrices[side]) + offset);
  } else if (op.route.logits) {
    request_table(near_table, table, op.experts);
  }
  const TokenCopy tokens(token_rows, op.x, first_row, count, threadIdx.x, kThreads);
  stream.aim(token_rows, op.x.cols, count);

  // The warps of a strip of gate and of up finish them, two tokens each at a time.
  const int first_token = (threadIdx.x / kStripRows & 2 * parts - 1) + side * 2 * parts;
  const int col = strip * kStripRows + threadIdx.x % kStripRows;
  StripSums sums(op.fetching, warp & -parts, first_token, threadIdx.x % kStripRows);
  const int out_step = settled(4 * parts * own.hidden.cols);
  auto* to = settled_global(
      own.hidden.row<uint16_t>((is_routed ? choice : first_row) + first_token) + col);
  int left = settled(col < own.hidden.cols ? count - first_token : 0);
  const int slot = settled(choice - first_row * op.route.ids.cols);
  await_earlier_kernels();

  tokens.start();
  const void* matrix = nullptr;
  if (is_routed && op.route.logits) {
    routing.choose(op.route, first_row);
  } else if (is_routed) {
    matrix = table[op.route.ids.row<int32_t>(0)[choice]];
  }
  await_copies<0>();
  __syncthreads();
  if (is_routed) {
    if (op.route.logits) matrix = near_table[routing.chosen[slot]];
    stream.start(static_cast<const std::byte*>(matrix) + offset);
  }
  stream.multiply();
  __syncthreads();
#pragma unroll 1
  for (; left > 0; left -= 4 * parts, to += out_step, sums.skip_tokens(4 * parts)) {
    *to = pack_bf16(silu(sums.total<kHalf>(parts)) * sums.total<kHalf>(parts, kHalf), 0);
  }
}

constexpr int kMaxSlotWarps = 12;
constexpr int kMaxSharedParts = 2;

struct Contraction {
  struct Kind {
    Slicing slicing;
    Tensor hidden, weights;
  };

  Kind kinds[2];  ///< routed and shared
  const void* const* chosen_downs;
  const void* shared_down;
  Tensor out;
  int slots;  ///< the routed experts, then the parts of the shared one
  int token_stride;
  Fetching fetching;
};

template <class Formats>
__global__ void __maxnreg__(kRegisters<Formats>) contract(const __grid_constant__ Contraction op) {
  const int row = blockIdx.x;
  const int strip = blockIdx.y;
  const int used = op.kinds[0].weights.cols;
  const int warp = uniform_warp();
  BFloat16* const token_row = token_space(op.fetching) + warp * op.token_stride;
  auto* const product = reinterpret_cast<float*>(warp_buffer(op.fetching, warp)) + lane_id();
  const StripSums sums(op.fetching, 0, 0, lane_id());
  const int col = strip * kStripRows + threadIdx.x;
  auto* const to = settled_global(op.out.row<uint16_t>(row) + col);

  float sum = 0;
#pragma unroll 1
  for (int slot = warp;;) {
    const bool is_shared = slot >= used;
    const Contraction::Kind& own = op.kinds[is_shared];
    const int choice = is_shared ? row : row * used + slot;
    const void* down = op.shared_down;
    if (!is_shared) {
      down = reinterpret_cast<const void*>(
          __ldcg(reinterpret_cast<const unsigned long long*>(op.chosen_downs) + choice));
    }
    WeightStream<Formats> stream(op.fetching, own.slicing, warp, max(slot - used, 0));
    const TokenCopy hidden(token_row, own.hidden, choice, 1, lane_id(), kWarp);
    stream.aim(token_row, own.hidden.cols, 1);
    const float* weight = settled_global(own.weights.row<float>(0) + choice);
    stream.start_early(static_cast<const std::byte*>(down) + own.slicing.strip_offset(strip));
    await_earlier_kernels();

    const float given = *weight;
    hidden.start();
    await_copies<0>();
    __syncwarp();
    stream.multiply();
    __syncwarp();
    sum = fmaf(is_shared ? sigmoid(given) : given, *product, sum);
    slot += op.fetching.warps;
    if (Formats::kUsual || slot >= op.slots) break;
    stream.close();
  }
  *product = sum;
  __syncthreads();
  if (threadIdx.x < kStripRows && col < op.out.cols) {
    *to = pack_bf16(sums.total<kMaxSlotWarps>(op.fetching.warps), 0);
  }
}

double widening_bytes(const SwiGlu<Strips>& weights) {
  return double(weights.gate.strip_bytes() + weights.up.strip_bytes()) * weights.gate.count();
}

void launch_expand(Expansion op, Launcher& launcher) {
  const Queue& queue = launcher.queue();
  auto& [dense, routed] = op.widenings;
  op.dense_blocks = dense.blocks * op.groups.count;
  const int routed_blocks = routed.hidden.rows * routed.blocks;
  const size_t routing_bytes =
      token_bytes(op.x.cols) + sizeof(Routing) + 2 * op.experts * sizeof(void*);
  const int other_bytes =
      std::max<int>(op.groups.shared_bytes, op.route.logits ? routing_bytes : 0);
  Slicing* const slicings[] = {&dense.slicings[0], &dense.slicings[1], &routed.slicings[0],
                               &routed.slicings[1]};
  op.fetching = plan_fetching(
      {kMatvecWarps, other_bytes, op.dense_blocks, op.x.rows, routed_blocks}, slicings, queue);
  const int count = op.route.ids.rows + op.dense_blocks + routed_blocks;
  const size_t shared_bytes = op.fetching.shared_bytes + other_bytes;
  const bool is_usual = suits<UsualGates>(op.fetching, slicings);
  launcher.launch(is_usual ? expand<UsualGates> : expand<AnyFormat>,
                  {blocks(count), kThreads, shared_bytes}, op);
}

void launch_contract(const Experts& op, const Expansion& expansion, Launcher& launcher) {
  const Queue& queue = launcher.queue();
  const Strips routed = op.routed.down;
  const Strips shared = op.shared.down;
  const int parts = shared.strip_bytes() > routed.strip_bytes() ? kMaxSharedParts : 1;
  const int widest = std::max(routed.cols, shared.cols);
  Contraction contraction{
      .kinds = {{slice(routed, 1), expansion.widenings[1].hidden, op.weights},
                {slice(shared, parts), expansion.widenings[0].hidden, op.shared_logit}},
      .chosen_downs = expansion.chosen_downs,
      .shared_down = shared.data,
      .out = op.out,
      .slots = op.ids.cols + parts,
      .token_stride = token_stride(widest)};
  const int warps =
      std::clamp<int>(queue.shared_bytes / (max_warp_stride(queue) + token_bytes(widest)), 1,
                      std::min(contraction.slots, kMaxSlotWarps));
  const int other_bytes = warps * token_bytes(widest);
  Slicing* const slicings[] = {&contraction.kinds[0].slicing, &contraction.kinds[1].slicing};
  contraction.fetching = plan_fetching(
      {warps, other_bytes, int64_t{op.out.rows} * shared.count(), op.out.rows}, slicings, queue);
  const size_t shared_bytes = contraction.fetching.shared_bytes + other_bytes;
  const bool is_usual =
      warps == contraction.slots && suits<UsualDowns>(contraction.fetching, slicings);
  launcher.launch(is_usual ? contract<UsualDowns> : contract<AnyFormat>,
                  {blocks(op.out.rows, shared.count()), warps * kWarp, shared_bytes}, contraction);
}

}  // namespace

void matvec_swiglu(const Tensor& x, const SwiGlu<Weight>& weights, const Tensor& hidden,
                   Launcher& launcher) {
  const Queue& queue = launcher.queue();
  const SwiGlu<Strips> strips = strips_of(weights);
  launch_expand({x, {x.rows, x.cols, queue}, {{strips, hidden, widening_bytes(strips), queue}}},
                launcher);
}

void route_and_mix_experts(const Route& route, const Experts& op, Launcher& launcher) {
  // Every block has room for the shared expert's tokens, and more would leave none for a second.
  // Up to a group's worth of rows, it is faster still to give each row blocks of its own.
  const int token_room = op.x.rows > kMatvecTokens ? 21 << 10 : 0;
  const Queue& queue = launcher.queue();
  const int choices = op.x.rows * op.ids.cols;
  const SwiGlu<Strips> shared = strips_of(op.shared);
  const SwiGlu<Strips> routed = strips_of(op.routed);
  const double bytes = (widening_bytes(shared) + op.ids.cols * widening_bytes(routed));
  const auto widening = [&](const SwiGlu<Strips>& weights, int rows) {
    return Widening(weights, workspace_tensor(launcher, DType::kBF16, rows, weights.gate.rows),
                    bytes, queue);
  };
  const Expansion expansion{.x = op.x,
                            .groups = {op.x.rows, op.x.cols, token_room},
                            .widenings = {widening(shared, op.x.rows), widening(routed, choices)},
                            .route = route,
                            .experts = op.routed.gate.count,
                            .down_table = op.routed.down.table,
                            .chosen_downs = launcher.workspace().take<const void*>(choices)};
  launch_expand(expansion, launcher);
  launch_contract(op, expansion, launcher);
}

void matvec(const Experts& op, Launcher& launcher) {
  route_and_mix_experts({.ids = op.ids}, op, launcher);
}

}  // namespace godwit::cuda
