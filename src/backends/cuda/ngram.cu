// Per-layer embedding. The table is in host memory: the device reads a pinned one itself, and
// sends the row numbers of a mapped one to host threads, which copy the rows to a pinned slot.
#include <cstring>
#include <new>

#include "backends/cuda/device.cuh"
#include "backends/cuda/kernels.h"
#include "backends/cuda/residual.cuh"
#include "core/thread_pool.h"
#include "formats/weight_formats.h"

namespace godwit::cuda {
namespace {

constexpr int kThreads = 256;

__global__ void hash_rows(NgramEmbed op, int64_t* indices) {
  await_inputs();
  const int i = blockIdx.x * kThreads + threadIdx.x;
  if (i >= op.out.rows * op.hash.heads) return;
  indices[i] = op.hash.table_row(op.table.rows[i / op.hash.heads], i % op.hash.heads);
}

struct HostGather {
  NgramTable embeddings;
  int count;
  int64_t* indices;
  std::byte* rows;
  ThreadPool* threads;

  static void CUDART_CB run(void* context) {
    const auto& gather = *static_cast<const HostGather*>(context);
    const int64_t bytes = gather.embeddings.row_bytes();
    gather.threads->for_each(gather.count, [&](int64_t i, int /*thread*/) {
      std::memcpy(gather.rows + i * bytes, gather.embeddings.row(gather.indices[i]), bytes);
    });
  }
};

// A block decodes one head's row, from the whole table or from rows gathered in order. The
// trip to host memory is long, so it is made before the wait.
__global__ void decode_rows(NgramEmbed op, const std::byte* rows, bool gathered) {
  const int row = blockIdx.x;
  const int head = blockIdx.y;
  const int width = op.embeddings.cols;
  const int64_t index =
      gathered ? row * op.hash.heads + head : op.hash.table_row(op.table.rows[row], head);
  let_next_kernel_start();
  with_format(op.embeddings.type, [&]<class F>(F) {
    const auto* blocks =
        reinterpret_cast<const typename F::Block*>(rows) + index * ceil_div(width, F::kWeights);
    for (int i = threadIdx.x; i < width; i += blockDim.x) {
      float value = F::decode(blocks[i / F::kWeights], i % F::kWeights) * op.embeddings.scale;
      asm volatile("" : "+f"(value));
      await_earlier_kernels();
      op.out.store(row, head * width + i, value);
    }
  });
}

// A block owns one stream of one row.
__global__ void gate(NgramGate op) {
  const int row = blockIdx.x;
  const int width = op.value.cols;
  const int first = blockIdx.y * width;
  for (const float* gain : {op.key_gain, op.query_gain, op.out_gain}) {
    prefetch(gain + first, width * sizeof(float));
  }
  await_inputs();
  float match = 0, key_squares = 0, query_squares = 0, value_squares = 0;
#pragma unroll 1
  for (int col = threadIdx.x * 4; col < width; col += blockDim.x * 4) {
    const Quad query = load_quad(op.residual.row<float>(row) + first + col);
    const Quad key_gain = load_quad(op.key_gain + first + col);
    const Quad query_gain = load_quad(op.query_gain + first + col);
    const Quad key = load_quad(op.key, row, first + col);
    value_squares += load_quad(op.value, row, col).squares();
    key_squares += key.squares();
    query_squares += query.squares();
    for (int i = 0; i < 4; ++i) match += key[i] * key_gain[i] * query[i] * query_gain[i];
  }
  match = block_sum(match) * rsqrtf(width);
  match *= inverse_rms(block_sum(key_squares), width, op.epsilon);
  match *= inverse_rms(block_sum(query_squares), width, op.epsilon);
  const float root = copysignf(sqrtf(fabsf(match) < 1e-6f ? 1e-6f : fabsf(match)), match);
  const float share = sigmoid(match == 0 ? 0 : root);
  const float scale = inverse_rms(share * share * block_sum(value_squares), width, op.epsilon);
#pragma unroll 1
  for (int col = threadIdx.x * 4; col < width; col += blockDim.x * 4) {
    Quad normed = load_quad(op.out_gain + first + col);
    Quad gated = load_quad(op.value, row, col);
    for (int i = 0; i < 4; ++i) normed[i] *= (gated[i] *= share) * scale;
    store_quad(op.gated, row, first + col, gated);
    store_quad(op.normed, row, first + col, normed);
  }
}

}  // namespace

void run(const NgramEmbed& op, Launcher& launcher) {
  const int threads = std::min<int>(kThreads, round_up(op.embeddings.cols, kWarp));
  const Grid grid{blocks(op.out.rows, op.hash.heads), threads};
  if (op.embeddings.pinned) {
    const std::byte* table = launcher.measuring() ? nullptr : op.embeddings.shards[0];
    return launcher.launch(decode_rows, grid, op, table, false);
  }
  Arena& pinned = launcher.pinned();
  const int count = op.out.rows * op.hash.heads;
  const HostGather gather{op.embeddings, count, pinned.take<int64_t>(count),
                          pinned.take(count * op.embeddings.row_bytes()),
                          launcher.queue().host_threads};
  auto* context = pinned.take<HostGather>(1);
  if (!launcher.measuring()) new (context) HostGather(gather);
  launcher.launch(hash_rows, {blocks(ceil_div(count, kThreads)), kThreads}, op, gather.indices);
  launcher.call_host(HostGather::run, context);
  launcher.launch(decode_rows, grid, op, gather.rows, true);
}

void run(const NgramGate& op, Launcher& launcher) {
  const int width = op.value.cols;
  launcher.launch(gate, {blocks(op.value.rows, op.residual.cols / width), quad_threads(width)}, op);
}

}  // namespace godwit::cuda
