#include "backends/vulkan/shaders/args/mix_streams.h"

#include "backends/vulkan/fusions.h"
#include "backends/vulkan/kernels/products.h"
#include "backends/vulkan/kernels/quads.h"

namespace godwit::vulkan {
namespace {

Streams streams_of(const MixStreams& op, const Accumulate& update = {}) {
  need(op.out.cols % 8 == 0, "streams whose width is a multiple of 8");
  return {op.residual.data,    op.gain,     update.update.data,
          update.weights.data, op.out.cols, op.epsilon};
}

Address inject_weights_of(const MixStreams& op) {
  return op.inject ? op.inject_weights.data : nullptr;
}

void decode(const Accumulate& update, const MixStreams& op, Launcher& launcher) {
  need(op.down.rows <= kMaxRank, "a hyper-connection of rank 1,024 or less");
  Products products(launcher, op.arithmetic);
  const Streams input = streams_of(op, update);
  const int rows = op.out.rows;
  const Teams::Rows tokens = Teams::sharing_weights(rows);
  const int streams = op.streams();
  const std::array constants = {streams, update.update ? 1 : 0};
  const auto rank = static_cast<int>(op.down.rows);
  const Tensor terms =
      products.scratch(DType::kF32, rows * streams, rank + round_up(streams + 1, 4));

  const auto add_terms = [&](const Weight& weight, int first_term) {
    const int outputs = rows == 1 && weight.rows <= MixStreams::kMaxStreams ? 1 : 4;
    const Teams teams(launcher.traits(), tokens, op.out.cols, {.outputs = outputs, .octets = 2});
    products.dispatch(
        teams.kernel("mix_down", weight.type, weight.type, constants),
        ceil_div(weight.rows, teams.slots()) * streams * ceil_div(rows, teams.tokens()),
        MixDownArgs{mirror(weight, launcher), input, mirror(terms), first_term, rows});
  };
  add_terms(op.down, 0);
  if (op.inject) add_terms(op.inject, rank);
  products.next_stage();

  const Teams teams(launcher.traits(), tokens, rank, {.outputs = rows == 1 ? 1 : 4, .octets = 6},
                    streams);
  products.dispatch(
      teams.kernel("mix_up", op.up.type, op.up.type, constants),
      int64_t{ceil_div(op.out.cols, teams.slots() / streams)} * ceil_div(rows, teams.tokens()),
      MixUpArgs{mirror(op.up, launcher), input, mirror(terms), mirror_f32(op.out),
                inject_weights_of(op), rank, rows});
}

void prefill(const MixStreams& op, Launcher& launcher) {
  Products products(launcher, op.arithmetic);
  const int rows = op.out.rows;
  const int streams = op.streams();
  const Tensor scales = products.scratch(DType::kF32, rows, streams);
  const Tensor low = products.scratch(DType::kF32, rows, op.down.rows);
  const Tensor gates = products.scratch(products.carried(), rows, op.up.rows);

  const Operands normed = products.operands(
      {kNormed, op.residual, scales, op.gain, streams, op.epsilon}, {op.down, op.inject});
  products.next_stage();
  products.matmul(op.down, normed, low);
  if (op.inject) products.matmul(op.inject, normed, op.inject_weights);
  products.next_stage();
  const Operands hidden =
      products.operands({.kind = kLowRank, .x = low, .streams = streams}, {op.up});
  products.next_stage();
  products.matmul(op.up, hidden, gates);
  products.next_stage();
  products.for_octets("mix_gates", {streams}, op.out,
                      MixGatesArgs{streams_of(op), mirror(gates), mirror(scales), mirror(op.out),
                                   inject_weights_of(op)});
}

}  // namespace

template <>
void queue_op(const MixStreams& op, Launcher& launcher) {
  if (op.arithmetic.phase == Phase::kDecode) {
    decode({}, op, launcher);
  } else {
    prefill(op, launcher);
  }
}

bool can_fuse(const Accumulate& update, const MixStreams& mix) {
  const bool is_chained = mix.residual.data == update.residual.data &&
                          mix.out.rows == update.update.rows && mix.out.cols == update.update.cols;
  const bool overwrites =
      mix.out.data == update.update.data || inject_weights_of(mix) == update.weights.data;
  return mix.arithmetic.phase == Phase::kDecode && update.weights &&
         update.update.type == DType::kF32 && is_chained && !overwrites;
}

void queue_fused(const Accumulate& update, const MixStreams& mix, Launcher& launcher) {
  decode(update, mix, launcher);
}

}  // namespace godwit::vulkan
