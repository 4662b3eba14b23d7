#include "backends/vulkan/shaders/args/recurrent.h"

#include "backends/vulkan/fusions.h"
#include "backends/vulkan/kernels/history.h"
#include "backends/vulkan/kernels/quads.h"

namespace godwit::vulkan {
namespace {

constexpr int kThreads = 128;
constexpr int kMostTaps = 32;
constexpr int kWidestKey = 128;
constexpr int kWidestHead = 1024;

/// Teams of eight read whole lines of the cache, and no desktop GPU has smaller subgroups.
int team_lanes(const Launcher& launcher) { return std::min(launcher.traits().subgroup_size, 8); }

int longest_run(const RowTable& table) { return table.row_count - table.run_count + 1; }

DeltaRule rule_of(const GatedDelta& op) {
  return {.runs = op.table.runs,
          .a = op.a.data,
          .b = op.b.data,
          .decay_rate = op.decay_rate,
          .a_bias = op.a_bias,
          .state = op.state,
          .journal = op.journal.entries.data,
          .positions = op.journal.positions};
}

static_assert(kJournalGrain == DeltaJournal::kGrain && kWidestKey <= kJournalGrain);

int ring_rows(const DeltaJournal& journal) { return journal ? journal.entries.length : 0; }

}  // namespace

template <>
void queue_op(const Conv& op, Launcher& launcher) {
  need(op.taps <= kMostTaps, "a convolution of at most 32 taps");
  const RowTable& table = op.table;
  const int32_t whole = whole_quads(op.x.cols, {op.x.data, op.out.data, op.history.data});
  const int64_t strips =
      longest_run(table) > op.reach() ? ceil_div(table.row_count, kConvStripRows) : 0;
  launcher.dispatch({"conv", kThreads, {whole, op.taps}},
                    (table.run_count + strips) * ceil_div(op.x.cols, 4 * kThreads),
                    ConvArgs{mirror(table), mirror_f32(op.x), mirror_f32(op.out),
                             mirror(op.history), op.kernel, op.dilation, table.run_count});
}

template <>
void queue_op(const GatedDelta& op, Launcher& launcher) {
  const DeltaHeads& heads = op.heads;
  need(heads.key_dim <= kWidestKey, "delta-net keys at most 128 wide");
  const int32_t whole = whole_quads(heads.key_dim, {op.qkv.data}) &
                        whole_quads(heads.value_dim, {op.state, op.out.data});
  const int lanes = team_lanes(launcher);
  launcher.dispatch(
      {"gated_delta",
       kDeltaTeams * lanes,
       {whole, heads.key_dim, heads.value_dim, lanes, op.snapshot_slots ? 1 : 0,
        ring_rows(op.journal), heads.key_heads, heads.value_heads, heads.tiled}},
      int64_t{op.table.run_count} * heads.value_heads * ceil_div(heads.value_dim, 2 * kDeltaTeams),
      GatedDeltaArgs{mirror_f32(op.qkv), mirror_f32(op.out), rule_of(op), op.snapshot_slots,
                     op.source_slots});
}

template <>
void queue_op(const ReplayDelta& op, Launcher& launcher) {
  const DeltaHeads& heads = op.heads;
  need(heads.key_dim <= kWidestKey, "delta-net keys at most 128 wide");
  launcher.dispatch({"delta_replay", kMaxThreads, {ring_rows(op.journal)}},
                    ceil_div(heads.state_offset(1, 0), kMaxThreads),
                    ReplayDeltaArgs{op.run, op.state, op.journal.entries.data, op.journal.positions,
                                    heads.value_heads, heads.key_dim, heads.value_dim});
}

template <>
void queue_op(const GatedNorm& op, Launcher& launcher) {
  need(op.head_dim <= kWidestHead, "gated heads at most 1,024 wide");
  const int32_t whole = whole_quads(op.head_dim, {op.x.data, op.gate.data, op.gain, op.out.data});
  const int lanes = team_lanes(launcher);
  const int heads = op.x.rows * (op.x.cols / op.head_dim);
  launcher.dispatch({"gated_norm", kThreads, {whole, lanes, ceil_div(op.head_dim, 4 * lanes)}},
                    ceil_div(heads, kThreads / lanes),
                    GatedNormArgs{mirror_f32(op.x).data, mirror_f32(op.gate).data, op.gain,
                                  mirror_f32(op.out).data, heads, op.head_dim, op.epsilon,
                                  op.sigmoid_gate ? 1 : 0});
}

bool can_fuse(const Conv& conv, const GatedDelta& delta, const GatedNorm& norm) {
  const bool is_chained = conv.out.data == delta.qkv.data && delta.out.data == norm.x.data;
  const bool has_shape = conv.taps == kDeltaNetTaps && conv.dilation == 1 &&
                         delta.heads.key_dim == kDeltaNetDim &&
                         delta.heads.value_dim == kDeltaNetDim && norm.head_dim == kDeltaNetDim;
  return delta.table.phase == Phase::kDecode && is_chained && has_shape && !delta.snapshot_slots &&
         !delta.source_slots && norm.out.data != conv.x.data &&
         whole_quads(kDeltaNetDim, {conv.x.data, conv.kernel, conv.history.data, delta.state,
                                    norm.gate.data, norm.gain, norm.out.data});
}

void queue_fused(const Conv& conv, const GatedDelta& delta, const GatedNorm& norm,
                 Launcher& launcher) {
  const DeltaHeads& heads = delta.heads;
  const bool has_room = conv.reach() + longest_run(conv.table) <= conv.history.length;
  launcher.dispatch({"delta_net",
                     kMaxThreads,
                     {heads.key_heads, heads.value_heads, heads.tiled, norm.sigmoid_gate,
                      conv.history.length, has_room, ring_rows(delta.journal)}},
                    int64_t{delta.table.run_count} * heads.value_heads,
                    DeltaNetArgs{.x = mirror_f32(conv.x).data,
                                 .taps = conv.kernel,
                                 .history = conv.history.data,
                                 .rule = rule_of(delta),
                                 .gate = mirror_f32(norm.gate).data,
                                 .gain = norm.gain,
                                 .y = mirror_f32(norm.out).data,
                                 .epsilon = norm.epsilon});
  // A longer run would overwrite what another head has yet to read, so its history is left for
  // the plain convolution to store.
  if (!has_room) queue_op(conv, launcher);
}

}  // namespace godwit::vulkan
