#include <fmt/core.h>

#include <cmath>

#include "backends/suite.h"

namespace godwit::test {
namespace {

constexpr int kTaps = 4;
constexpr DeltaHeads kRealHeads{16, 48, 128, 128};

/// Decay rates from a memory of hundreds of tokens to none.
float decay_rate(float x) { return -std::exp(2 * x - 2); }

Conv conv(Rig& rig, int taps, int dilation, int spare_rows, const Tensor& out) {
  const int reach = (taps - 1) * dilation;
  const Conv op{.table = rig.table(),
                .x = rig.input(out.cols),
                .kernel = rig.floats(out.cols * taps, [](float x) { return x / 2; }),
                .taps = taps,
                .dilation = dilation,
                .history = rig.history(reach + spare_rows, out.cols, reach),
                .out = out};
  rig.watch_state("history", op.history, kExact);
  return op;
}

/// The chunked form multiplies keys by keys, and the result by values.
GatedDelta delta(Rig& rig, const DeltaHeads& heads, const Tensor& qkv, const Tensor& out,
                 Distribution gates = normal) {
  const int size = heads.key_dim * heads.value_dim;
  const GatedDelta op{.precision = rig.precision(),
                      .table = rig.table(),
                      .heads = heads,
                      .qkv = qkv,
                      .a = rig.input(DType::kF32, heads.value_heads, gates),
                      .b = rig.input(DType::kF32, heads.value_heads, gates),
                      .decay_rate = rig.floats(heads.value_heads, decay_rate),
                      .a_bias = rig.floats(heads.value_heads),
                      .state = rig.slot_state(heads.value_heads * size),
                      .out = out};
  rig.watch_state("state", Tensor{op.state, DType::kF32, rig.slots(), heads.value_heads * size},
                  kTwoProducts);
  return op;
}

Case delta_alone(const DeltaHeads& heads, Distribution qkv = normal, Distribution gates = normal) {
  return [=](Rig& rig) {
    const Tensor x = rig.input(heads.qkv_width(), qkv);
    const Tensor out = rig.output("out", heads.value_heads * heads.value_dim, kTwoProducts);
    return std::vector<Op>{delta(rig, heads, x, out, gates)};
  };
}

GatedNorm gated_norm(Rig& rig, const Tensor& x, int head_dim, bool sigmoid_gate, Noise noise) {
  return {x,
          rig.input(x.cols),
          rig.gain(head_dim),
          head_dim,
          1e-6f,
          sigmoid_gate,
          rig.output("out", x.cols, noise)};
}

/// A back end may fuse the three ops, and then leaves the tensors between them unwritten.
Case delta_net(const DeltaHeads& heads, bool sigmoid_gate, int spare_rows = 1) {
  return [=](Rig& rig) {
    const Tensor qkv = rig.scratch(heads.qkv_width());
    const Tensor recalled = rig.scratch(heads.value_heads * heads.value_dim);
    return std::vector<Op>{conv(rig, kTaps, 1, spare_rows, qkv), delta(rig, heads, qkv, recalled),
                           gated_norm(rig, recalled, heads.value_dim, sigmoid_gate, kTwoProducts)};
  };
}

template <class T>
std::vector<T> downloaded(const Rig& rig, const T* data, int count) {
  std::vector<T> values(count);
  rig.backend().download(values.data(), data, count * sizeof(T));
  return values;
}

/// Gives each sequence of a case a ring of snapshots, indexed by position, and starts every run
/// from there. The sequences must start at position 0, which gets no snapshot.
Case with_snapshots(const Case& record) {
  constexpr int kRing = 4;
  return [=](Rig& rig) {
    const RowTable& table = rig.table();
    const auto snapshot = [&](int slot, int position) {
      return rig.slots() + slot * kRing + position % kRing;
    };
    std::vector<int32_t> snapshots, sources;
    for (const Row& row : downloaded(rig, table.rows, table.row_count)) {
      snapshots.push_back(row.position > 0 ? snapshot(row.slot, row.position) : -1);
    }
    for (const Run& run : downloaded(rig, table.runs, table.run_count)) {
      sources.push_back(run.position > 1 ? snapshot(run.slot, run.position - 1) : run.slot);
    }

    std::vector<Op> ops = record(rig);
    auto& op = std::get<GatedDelta>(ops[ops.size() / 2]);
    const int slots = rig.slots() * (1 + kRing);
    const auto size = static_cast<int>(op.heads.state_offset(1, 0));
    op.state = rig.array(std::vector<float>(size_t{1} * slots * size, NAN));
    op.source_slots = rig.step_array(sources);
    op.snapshot_slots = rig.step_array(snapshots);
    if (table.phase == Phase::kPrefill) op.snapshot_slots = nullptr;
    rig.watch_state("state", Tensor{op.state, DType::kF32, slots, size}, kTwoProducts);
    return ops;
  };
}

/// A run, and where its state stands in the pool before and after it.
struct Journaled {
  Span span;
  StatePositions positions;
};

/// Gives a case a journal of 9 entries. A prefill replays it first.
Case with_journal(const Case& record, const std::vector<std::vector<Journaled>>& steps) {
  return [=](Rig& rig) {
    const RowTable& table = rig.table();
    const Run first = downloaded(rig, table.runs, 1)[0];
    const auto step = std::ranges::find(steps, first.position,
                                        [](const auto& runs) { return runs[0].span.position; });
    std::vector<StatePositions> positions;
    for (const Journaled& run : *step) positions.push_back(run.positions);

    std::vector<Op> ops = record(rig);
    auto& op = std::get<GatedDelta>(ops[ops.size() / 2]);
    const int width = DeltaJournal::entry_width(op.heads);
    const History entries = rig.history(9, width, 0);
    if (table.phase == Phase::kDecode) {
      op.journal = {entries, rig.step_array(positions)};
      return ops;
    }
    for (size_t i = 0; i < positions.size(); ++i) positions[i].to = (*step)[i].span.position;
    const StatePositions* replayed = rig.step_array(positions);
    std::vector<Op> all;
    all.reserve(positions.size() + ops.size());
    for (int i = 0; i < table.run_count; ++i) {
      all.emplace_back(ReplayDelta{table.runs + i, op.heads, op.state, {entries, replayed + i}});
    }
    all.insert(all.end(), ops.begin(), ops.end());
    return all;
  };
}

/// Decodes each sequence a token at a time, up to where `last` takes it on.
Schedule stepwise_up_to(const Step& last) {
  Schedule schedule;
  for (const Span& span : last.spans) {
    for (int at = 0; at < span.position; ++at) {
      schedule.push_back({Phase::kDecode, {{span.sequence, at, 1}}});
    }
  }
  schedule.push_back(last);
  return schedule;
}

}  // namespace

TEST_P(Ops, Conv) {
  const auto alone = [](int channels, int taps, int dilation, int spare_rows) {
    return [=](Rig& rig) {
      const Tensor out = rig.output("out", channels, kFloat);
      return std::vector<Op>{conv(rig, taps, dilation, spare_rows, out)};
    };
  };
  const Runs runs = {{0, 1}, {0, 300}, {2, 3}, {65600, 70}, {11, 9}};
  check_sequences("plain", runs, alone(256, kTaps, 1, 1));
  check_sequences("dilated", runs, alone(72, kTaps, 3, 1));
  check_sequences("no spare row", runs, alone(40, 3, 2, 0));
  check_sequences("many spare rows", runs, alone(40, 2, 1, 5));
  check_sequences("real", {{0, 9}, {20, 1}}, alone(10240, kTaps, 3, 1));
}

TEST_P(Ops, GatedDelta) {
  GODWIT_EMULATE_ONE_PRECISION();
  check_sequences("grouped", {{0, 1}, {64, 200}, {5, 3}, {0, 70}}, delta_alone({1, 2, 128, 128}));
  check_sequences("tiled", {{65601, 9}, {0, 65}}, delta_alone({2, 6, 128, 128, true}));
  check_sequences("long, five to a key head", {{64, 330}}, delta_alone({1, 5, 128, 128}));
  check_sequences("real", {{0, 3}, {7, 1}}, delta_alone(kRealHeads));
  check_sequences("saturated gates", {{0, 70}},
                  delta_alone({2, 4, 128, 128}, normal, [](float x) { return 40 * x; }));
  check_sequences("zero", {{0, 3}}, delta_alone({1, 1, 128, 128}, zero));
}

TEST_P(Ops, GatedDeltaWithOddHeads) {
  const Runs runs = {{0, 70}, {5, 3}};
  check_sequences("64 x 64", runs, delta_alone({2, 4, 64, 64}));
  check_sequences("24 x 44", runs, delta_alone({3, 6, 24, 44, true}));
}

TEST_P(Ops, GatedDeltaInChunksMatchesStepwise) {
  GODWIT_EMULATE_ONE_PRECISION();
  constexpr int kTokens = 150;
  Schedule stepwise;
  for (int at = 0; at < kTokens; ++at) stepwise.push_back({Phase::kDecode, {{0, at, 1}}});
  const Case record = delta_alone({1, 3, 128, 128});
  EXPECT_EQ(differences(observe({{GetParam().phase, {{0, 0, kTokens}}}}, record),
                        observe(stepwise, record), GetParam().precision),
            "");
}

TEST_P(Ops, GatedDeltaTakesDraftsBack) {
  GODWIT_EMULATE_ONE_PRECISION();
  // In the second and third steps a run overwrites the snapshot that it starts from.
  const Step last{GetParam().phase, {{0, 6, 70}, {1, 3, 2}}};
  const Schedule drafted = {{Phase::kDecode, {{0, 0, 4}, {1, 0, 1}}},
                            {Phase::kDecode, {{0, 2, 4}, {1, 1, 2}}},
                            {Phase::kDecode, {{0, 5, 4}, {1, 2, 4}}},
                            last};
  std::vector<std::pair<const char*, Case>> cases = {{"alone", delta_alone({1, 2, 128, 128})},
                                                     {"odd heads", delta_alone({1, 2, 24, 44})}};
  // Snapshots keep a GPU from fusing the three ops. Only on Vulkan does that change the rounding.
  if (!std::string_view(GetParam().target.name).starts_with("vulkan")) {
    cases.emplace_back("three ops", delta_net({2, 4, 128, 128}, true, 80));
  }
  for (const auto& [name, record] : cases) {
    check(fmt::format("{}, phase {}", name, static_cast<int>(last.phase)), drafted,
          with_snapshots(record));
    Observations plain = observe(stepwise_up_to(last), record);
    plain.erase("history");  // whose spare rows still hold the drafts
    EXPECT_EQ(exact_differences(observe(drafted, with_snapshots(record)), plain), "") << name;
  }
}

TEST_P(Ops, GatedDeltaLagsBehindItsJournal) {
  GODWIT_EMULATE_ONE_PRECISION();
  // Sequence 0 takes drafts back and laps the ring. Sequence 1 has a run of more than four rows in
  // the journal, and one that bypasses it. Sequence 2 does not store its state before the last
  // step.
  const std::vector<std::vector<Journaled>> steps = {
      {{{0, 0, 4}, {0, 0}}, {{1, 0, 6}, {0, 0}}},
      {{{0, 2, 4}, {0, 0}}, {{1, 5, 9}, {0, 14}}},
      {{{0, 5, 4}, {0, 5}}, {{1, 14, 1}, {14, 14}}, {{2, 0, 2}, {0, 0}}},
      {{{0, 6, 1}, {5, 5}}, {{1, 15, 1}, {14, 15}}},
      {{{0, 7, 3}, {5, 5}}},
      {{{0, 10, 1}, {5, 10}}},
      {{{0, 11, 70}, {10, 81}}, {{1, 16, 2}, {15, 18}}, {{2, 2, 1}, {0, 3}}}};
  Schedule lagging;
  for (const auto& runs : steps) {
    lagging.push_back({Phase::kDecode});
    for (const Journaled& run : runs) lagging.back().spans.push_back(run.span);
  }
  const Phase phase = lagging.back().phase = GetParam().phase;

  std::vector<std::pair<const char*, Case>> cases = {{"alone", delta_alone({1, 2, 128, 128})},
                                                     {"odd heads", delta_alone({2, 4, 24, 44})}};
  // No op may come before a fused one that touches its state, as the replay would.
  if (phase == Phase::kDecode) {
    cases.emplace_back("fused", delta_net({2, 4, 128, 128}, true, 80));
    cases.emplace_back("real", delta_net(kRealHeads, true, 80));
  } else {
    cases.emplace_back("real", delta_alone(kRealHeads));
  }
  for (const auto& [name, record] : cases) {
    check(fmt::format("{}, phase {}", name, static_cast<int>(phase)), lagging,
          with_journal(record, steps));
    Observations plain = observe(stepwise_up_to(lagging.back()), record);
    plain.erase("history");  // whose spare rows still hold the drafts
    EXPECT_EQ(exact_differences(observe(lagging, with_journal(record, steps)), plain), "") << name;
  }
}

TEST_P(Ops, GatedNorm) {
  for (const bool sigmoid_gate : {true, false}) {
    for (const auto& shape : {std::pair(48, 128), {3, 44}}) {
      check_rows(fmt::format("{} x {}, sigmoid {}", shape.first, shape.second, sigmoid_gate), {15},
                 [&](Rig& rig) {
                   const Tensor x = rig.input(shape.first * shape.second);
                   return std::vector<Op>{gated_norm(rig, x, shape.second, sigmoid_gate, kFloat)};
                 });
    }
  }
}

TEST_P(Ops, DeltaNetWithHeadsNotInFours) {
  if (std::string_view(GetParam().target.name).starts_with("cuda")) {
    GTEST_SKIP() << "CUDA refuses such heads";
  }
  check_sequences("21 x 35", {{0, 19}, {5, 3}}, delta_net({1, 3, 21, 35}, true));
}

TEST_P(Ops, ConvThenGatedDeltaThenGatedNorm) {
  GODWIT_EMULATE_ONE_PRECISION();
  check_sequences("grouped", {{0, 1}, {128, 70}, {2, 3}, {0, 9}},
                  delta_net({2, 4, 128, 128}, true));
  check_sequences("tiled, silu", {{0, 1}, {1, 1}, {70, 1}},
                  delta_net({2, 6, 128, 128, true}, false));
  check_sequences("long, silu", {{64, 400}, {0, 2}}, delta_net({1, 1, 128, 128}, false));
  check_sequences("many runs", {{0, 2}, {3, 1}, {0, 1}, {9, 4}, {1, 1}},
                  delta_net({1, 2, 128, 128}, true));
  check_sequences("real", {{9, 1}, {0, 1}}, delta_net(kRealHeads, true));
  // The second run just fits beside the history that it reads, and the third does not.
  const Schedule longer = {{Phase::kDecode, {{0, 0, 1}}},
                           {Phase::kDecode, {{0, 1, 3}}},
                           {Phase::kDecode, {{0, 4, 4}}},
                           {Phase::kDecode, {{0, 8, 1}}}};
  check_fusion("ever longer runs", longer, delta_net({2, 4, 128, 128}, true, 3));
}

}  // namespace godwit::test
