// Per-layer embedding. The table is in host memory: the device reads a pinned one itself, and sends
// the row numbers of a mapped one to host threads, which copy those rows to a pinned buffer.
#include "backends/vulkan/shaders/args/ngram.h"

#include <cstring>

#include "backends/vulkan/decoders.h"
#include "backends/vulkan/kernels/quads.h"
#include "core/thread_pool.h"
#include "ops/ngram_ops.h"

namespace godwit::vulkan {
namespace {

constexpr int kThreadUnit = 64;

Ngrams ngrams_of(const NgramEmbed& op) {
  const NgramHash& hash = op.hash;
  Ngrams ngrams{.rows = op.table.rows,
                .head_sizes = hash.head_sizes,
                .head_offsets = hash.head_offsets,
                .heads = hash.heads,
                .heads_per_size = hash.heads / (hash.size - 1),
                .boundary_token = hash.boundary_token,
                .count = op.out.rows * hash.heads};
  static_assert(sizeof(ngrams.multipliers) == sizeof(hash.multipliers));
  std::ranges::copy(hash.multipliers, ngrams.multipliers);
  return ngrams;
}

/// Returns where the rows then lie.
Address gather_on_host(const NgramTable& table, const Ngrams& ngrams, Launcher& launcher) {
  const int count = ngrams.count;
  const int64_t bytes = table.row_bytes();
  const auto* indices = reinterpret_cast<int64_t*>(launcher.pinned(count * sizeof(int64_t)));
  std::byte* const rows = launcher.pinned(count * bytes);
  const NgramHashArgs args{ngrams, launcher.address_of(indices)};
  const auto hash = [&](Launcher& ahead) {
    ahead.dispatch({"ngram_hash", kThreadUnit}, ceil_div(count, kThreadUnit), args);
  };
  launcher.ask_host(hash, [=](ThreadPool& threads) {
    threads.for_each(count, [&](int64_t i, int /*thread*/) {
      std::memcpy(rows + i * bytes, table.row(indices[i]), bytes);
    });
  });
  return launcher.address_of(rows);
}

}  // namespace

template <>
void queue_op(const NgramEmbed& op, Launcher& launcher) {
  const NgramTable& table = op.embeddings;
  const Ngrams ngrams = ngrams_of(op);
  const auto cols = static_cast<int>(table.cols);
  const Address rows =
      table.pinned ? launcher.address_of(table.shards[0]) : gather_on_host(table, ngrams, launcher);
  launcher.dispatch(
      {"ngram_embed",
       std::min(round_up(cols, kThreadUnit), kMaxThreads),
       {static_cast<int32_t>(table.type)}},
      ngrams.count,
      NgramEmbedArgs{ngrams, rows, codebook(table.type, launcher), mirror_f32(op.out).data, cols,
                     static_cast<int>(table.row_bytes()), table.scale, table.pinned ? 0 : 1});
}

template <>
void queue_op(const NgramGate& op, Launcher& launcher) {
  const int width = op.value.cols;
  const NgramGateArgs args{.residual = op.residual.data,
                           .key = mirror_f32(op.key).data,
                           .value = mirror_f32(op.value).data,
                           .key_gain = op.key_gain,
                           .query_gain = op.query_gain,
                           .out_gain = op.out_gain,
                           .gated = mirror_f32(op.gated).data,
                           .normed = mirror_f32(op.normed).data,
                           .streams = op.residual.cols / width,
                           .width = width,
                           .epsilon = op.epsilon};
  const int32_t whole =
      whole_quads(width, {args.residual, args.key, args.value, args.key_gain, args.query_gain,
                          args.out_gain, args.gated, args.normed});
  launcher.dispatch({"ngram_gate", kMaxThreads, {whole}}, int64_t{op.value.rows} * args.streams,
                    args);
}

}  // namespace godwit::vulkan
