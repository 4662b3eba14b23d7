#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "backends/suite.h"

namespace godwit::test {
namespace {

using enum Rig::Filled;

constexpr float kEpsilon = 1e-6f;

struct Heads {
  int queries, cached, dim;
};

constexpr Heads kRealHeads{24, 2, 256};

/// How many blocks a row keeps, and of how many tokens. Dense attention has no budget.
struct Budget {
  int blocks = 0;
  int block_tokens = 4;
};

constexpr Budget kRealBudget{512};

Rope rope(Rig& rig, int pairs, float amplitude) {
  std::vector<float> frequencies(pairs);
  for (int i = 0; i < pairs; ++i) frequencies[i] = std::pow(1e7f, -float(i) / float(pairs));
  return {rig.array(frequencies), pairs, amplitude};
}

/// The hybrid models gate and norm their heads, and turn only part of each.
PrepareAttention prepare(Rig& rig, Heads heads, int pairs, bool hybrid, Distribution v = normal) {
  const int width = heads.queries * heads.dim;
  const PrepareAttention op{.table = rig.table(),
                            .q = rig.input(hybrid ? 2 * width : width),
                            .k = rig.input(heads.cached * heads.dim),
                            .v = rig.input(heads.cached * heads.dim, v),
                            .q_gain = hybrid ? rig.gain(heads.dim) : nullptr,
                            .k_gain = hybrid ? rig.gain(heads.dim) : nullptr,
                            .epsilon = kEpsilon,
                            .rope = rope(rig, pairs, hybrid ? 1.0f : 1.14f),
                            .keys = rig.plane(heads.cached, heads.dim, 1, kBeforeSteps),
                            .values = rig.plane(heads.cached, heads.dim, 1, kBeforeSteps),
                            .q_out = rig.output("q_out", width, kFloat)};
  rig.watch_state("keys", op.keys, kFloat);
  rig.watch_state("values", op.values, kExact);
  return op;
}

Case prepare_alone(Heads heads, int pairs, bool hybrid, Distribution v = normal) {
  return [=](Rig& rig) { return std::vector<Op>{prepare(rig, heads, pairs, hybrid, v)}; };
}

/// Keys and values on their way to a codec need no cache, so any depth is cheap to reach.
Case prepare_unpaged(Heads heads, int pairs) {
  return [=](Rig& rig) {
    const auto fresh = [&](const char* name, Noise noise) {
      const Tensor rows = rig.f32_output(name, heads.cached * heads.dim, noise);
      return CachePlane{rows.data, rows.type, heads.cached, heads.dim};
    };
    const int width = heads.queries * heads.dim;
    return std::vector<Op>{PrepareAttention{.table = rig.table(),
                                            .q = rig.input(width),
                                            .k = rig.input(heads.cached * heads.dim),
                                            .v = rig.input(heads.cached * heads.dim),
                                            .rope = rope(rig, pairs, 1.0f),
                                            .keys = fresh("keys", kFloat),
                                            .values = fresh("values", kExact),
                                            .q_out = rig.output("q_out", width, kFloat),
                                            .paged = false}};
  };
}

Case prepare_index(int heads, int dim, int pairs, int block_tokens) {
  return [=](Rig& rig) {
    const PrepareIndex op{.table = rig.table(),
                          .q = rig.input(heads * dim),
                          .k = rig.input(dim),
                          .q_gain = rig.gain(dim),
                          .k_gain = rig.gain(dim),
                          .epsilon = kEpsilon,
                          .rope = rope(rig, pairs, 1.14f),
                          .block_tokens = block_tokens,
                          .pending = rig.history(block_tokens, dim, block_tokens - 1),
                          .block_keys = rig.plane(1, dim, block_tokens, kBeforeSteps),
                          .q_out = rig.output("index q_out", heads * dim, kFloat)};
    rig.watch_state("pending", op.pending, kExact);
    rig.watch_state("block_keys", op.block_keys, kFloat);
    return std::vector<Op>{op};
  };
}

// Scores made of these are exact in every type and order of summation, so selections must be equal.
float sixteenths(float x) { return std::round(std::clamp(x, -4.0f, 4.0f) * 16) / 16; }
float mostly_zero(float x) { return std::trunc(x / 2); }
float rarely_one(float x) { return x > 4 ? 1 : 0; }
float one(float /*x*/) { return 1; }
float minute(float /*x*/) { return 0x1p-14f; }

Case select(Budget budget, Distribution q, Distribution keys, int heads = 4, int dim = 128) {
  return [=](Rig& rig) {
    const int first_sparse = (budget.blocks + 1) * budget.block_tokens - 1;
    const Tensor blocks = rig.scratch(DType::kI32, budget.blocks);
    return std::vector<Op>{
        SelectBlocks{rig.table(),
                     rig.input(heads * dim, q),
                     rig.plane(1, dim, budget.block_tokens, kThroughSteps, keys),
                     {rig.watch("blocks", blocks, kExact, first_sparse), budget.block_tokens}}};
  };
}

Selection random_selection(Rig& rig, Budget budget) {
  if (budget.blocks == 0) return {};
  const auto candidates = [&](int position) {
    const int complete = (position + 1) / budget.block_tokens;
    return complete > budget.blocks ? complete : 0;
  };
  return {rig.choices(budget.blocks, candidates, true), budget.block_tokens};
}

Case attend(Heads heads, Budget budget, bool gated, Distribution q = normal) {
  return [=](Rig& rig) {
    const int width = heads.queries * heads.dim;
    return std::vector<Op>{Attention{
        rig.table(), rig.input(width, q), rig.plane(heads.cached, heads.dim, 1, kThroughSteps),
        rig.plane(heads.cached, heads.dim, 1, kThroughSteps), random_selection(rig, budget),
        gated ? rig.input(2 * width) : Tensor{}, rig.output("out", width, kOneProduct)}};
  };
}

/// Unlike `attend`, this leaves NaN in every entry past a step's last row.
Case prepare_then_attend(Heads heads, Budget budget) {
  return [=](Rig& rig) {
    const PrepareAttention first = prepare(rig, heads, heads.dim / 8, true);
    return std::vector<Op>{first, Attention{rig.table(), first.q_out, first.keys, first.values,
                                            random_selection(rig, budget), first.q,
                                            rig.output("out", first.q_out.cols, kOneProduct)}};
  };
}

}  // namespace

TEST_P(Ops, PrepareAttention) {
  const Runs runs = {{0, 70}, {61, 9}, {300, 1}};
  check_sequences("real", {{0, 3}, {61, 9}}, prepare_alone(kRealHeads, 32, true));
  check_sequences("9/3 heads of 64", runs, prepare_alone({9, 3, 64}, 32, false));
  check_sequences("4/4 heads of 128", runs, prepare_alone({4, 4, 128}, 64, true));
  check_sequences("far", {{65530, 9}}, prepare_alone({2, 1, 64}, 32, false));
  check_sequences("unpaged, very far", {{0, 3}, {1048570, 9}}, prepare_unpaged({4, 2, 128}, 64));
  check_sequences("past the range of f16", {{0, 3}},
                  prepare_alone({1, 1, 64}, 8, true, [](float x) { return x * 1e5f; }));
}

TEST_P(Ops, PrepareIndex) {
  const Runs runs = {{0, 300}, {61, 9}, {3, 1}, {2050, 3}};
  check_sequences("real", runs, prepare_index(4, 128, 32, 4));
  check_sequences("blocks of 16", runs, prepare_index(2, 64, 32, 16));
  check_sequences("blocks of 1", runs, prepare_index(1, 64, 8, 1));
  check_sequences("far", {{65530, 9}}, prepare_index(4, 128, 32, 4));
}

TEST_P(Ops, PrepareAttentionThenPrepareIndex) {
  check_sequences("real", {{0, 3}, {61, 9}}, [](Rig& rig) {
    return std::vector<Op>{prepare(rig, kRealHeads, 32, true),
                           prepare_index(4, 128, 32, 4)(rig).front()};
  });
}

TEST_P(Ops, SelectBlocks) {
  check_sequences("real", {{2048, 70}, {0, 3}, {2049, 1}, {9001, 3}},
                  select(kRealBudget, sixteenths, sixteenths));
  check_sequences("small budget", {{0, 300}, {33, 9}}, select({8}, sixteenths, sixteenths));
  check_sequences("blocks of 16", {{64, 70}, {200, 1}},
                  select({5, 16}, sixteenths, sixteenths, 2, 64));
  check_sequences("far", {{70001, 2}, {2051, 1}}, select(kRealBudget, sixteenths, sixteenths));
}

TEST_P(Ops, SelectBlocksAmongTies) {
  const Runs runs = {{2051, 1}, {20001, 1}};
  check_sequences("few distinct scores", runs, select(kRealBudget, mostly_zero, mostly_zero));
  check_sequences("mostly zero scores", runs, select(kRealBudget, one, rarely_one));
  check_sequences("all zero", runs, select(kRealBudget, zero, sixteenths));
  check_sequences("all equal", runs, select(kRealBudget, one, one));
  check_sequences("equal and minute", runs, select(kRealBudget, minute, minute));
}

TEST_P(Ops, DenseAttention) {
  shorten_emulated_runs();
  const Runs runs = {{0, 70}, {61, 9}, {700, 1}};
  check_sequences("real", {{0, 9}, {130, 3}}, attend(kRealHeads, {}, true));
  check_sequences("9/3 heads of 64", runs, attend({9, 3, 64}, {}, false));
  check_sequences("4/2 heads of 128", runs, attend({4, 2, 128}, {}, false));
  check_sequences("group of 1", {{0, 300}}, attend({2, 2, 64}, {}, true));
  check_sequences("group of 20", {{128, 9}}, attend({20, 1, 64}, {}, false));
  check_sequences("sharp", runs, attend({2, 1, 64}, {}, false, [](float x) { return 4 * x; }));
  check_sequences("far", {{is_emulated() ? 16500 : 65534, 1}}, attend({2, 1, 64}, {}, false));
}

TEST_P(Ops, SparseAttention) {
  shorten_emulated_runs();
  check_sequences("real", {{2049, 3}}, attend(kRealHeads, kRealBudget, true));
  check_sequences("real budget", {{2048, 70}, {5, 1}}, attend({2, 1, 64}, kRealBudget, true));
  check_sequences("small budget", {{0, 140}, {1001, 9}}, attend({6, 2, 256}, {8}, true));
  check_sequences("blocks of 16", {{64, 70}}, attend({2, 2, 128}, {5, 16}, false));
  check_sequences("blocks of 1", {{0, 70}}, attend({2, 1, 64}, {37, 1}, false));
  check_sequences("far", {{70001, 2}}, attend({12, 1, 128}, kRealBudget, true));
}

// Hopper's prefill masks the keys of early rows and gathers those of late ones. These runs pass
// from dense rows to the first kind, and from that to the second.
TEST_P(Ops, SparseAttentionAtEachDepth) {
  if (is_emulated()) GTEST_SKIP() << "slow to emulate, and Vulkan has one kernel at every depth";
  check_sequences("real budget", {{2048, 20}, {10870, 20}}, attend({12, 1, 64}, kRealBudget, true));
  check_sequences("real heads", {{0, 70}, {121, 13}}, attend(kRealHeads, {8}, true));
  check_sequences("group of 8", {{64, 140}, {7, 20}, {90, 1}}, attend({8, 1, 128}, {5}, false));
  check_sequences("group of 20", {{64, 70}, {2001, 3}}, attend({20, 1, 64}, {20}, true));
  check_sequences("many rows", {{640, 700}}, attend({4, 2, 64}, {5}, false));
  check_sequences("neighbours agree", {{170, 30}}, attend({64, 1, 64}, {40}, false));
  check_sequences("sharp", {{820, 20}, {3000, 3}},
                  attend({12, 1, 64}, {40}, false, [](float x) { return 8 * x; }));
}

TEST_P(Ops, PrepareAttentionThenAttention) {
  shorten_emulated_runs();
  const Runs runs = {{0, 70}, {61, 9}, {128, 1}};
  check_sequences("dense", runs, prepare_then_attend({4, 2, 128}, {}));
  check_sequences("sparse", runs, prepare_then_attend({12, 1, 256}, {8}));
}

TEST_P(Ops, AttentionWithOddHeads) {
  shorten_emulated_runs();
  const Runs runs = {{0, 70}, {61, 9}};
  check_sequences("96 wide", runs, prepare_then_attend({5, 1, 96}, {}));
  check_sequences("44 wide", runs, prepare_then_attend({6, 2, 44}, {8}));
  check_sequences("index", runs, prepare_index(3, 44, 5, 4));
  check_sequences("selection", runs, select({8}, sixteenths, sixteenths, 3, 44));
}

}  // namespace godwit::test
