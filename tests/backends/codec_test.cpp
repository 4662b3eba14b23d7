// Attention over each type of compressed cache.
#include <fmt/core.h>

#include <cmath>

#include "backends/suite.h"
#include "formats/kv_encoder.h"

namespace godwit::test {
namespace {

using enum KvType;

struct Setup {
  KvType type;
  int heads, cached, dim;
  Window window = {.first = 4, .span = 128, .grain = 64, .ring = 131};
  int blocks = 0;  ///< of four tokens; none for dense attention
  Distribution entries = normal;
  bool gates_early = false;  ///< in Attention, rather than in LeaveCodec
};

constexpr Window kShort{.first = 4, .span = 8, .grain = 4, .ring = 8};

Codec make_codec(Rig& rig, const Setup& setup) {
  const int dim = setup.dim;
  std::vector<float> tables(size_t{kv::Basis<float>::kRows} * setup.cached * dim);
  for (size_t i = 0; i < tables.size(); ++i) {
    const bool is_mirror = i / dim % kv::Basis<float>::kRows == 2;
    const float size = is_mirror ? std::sqrt(2.0f / float(dim)) : 0.75f + float(i % 5) / 8;
    tables[i] = (hash64(1, i) % 2 == 0 ? 1.0f : -1.0f) * (setup.type == kTurbo ? 1 : size);
  }
  return {rig.array(tables), rig.floats(setup.type == kQjl ? qjl::kKeyDim * qjl::kSketchDim : 1),
          0.8f / std::sqrt(float(dim))};
}

/// Every back end must store the same bytes.
Case attend(const Setup& setup) {
  return [=](Rig& rig) {
    const int width = setup.heads * setup.dim;
    const int cols = setup.cached * setup.dim;
    const RecordFormats formats = formats_of(setup.type);
    const ExactCache exact{setup.window, rig.exact_entries(setup.window, cols, setup.entries),
                           rig.exact_entries(setup.window, cols, setup.entries)};
    const EnterCodec enter{
        .table = rig.table(),
        .codec = make_codec(rig, setup),
        .q = rig.input(width, setup.entries == normal ? normal : zero),
        .k = exact.keys.fresh,
        .v = exact.values.fresh,
        .keys = rig.records(setup.cached, setup.dim, formats.keys),
        .values = rig.records(setup.cached, setup.dim, formats.values),
        .q_out = rig.output("q_out", setup.heads * formats.keys.features(setup.dim), kExact)};
    rig.watch_state("keys", enter.keys, kExact);
    rig.watch_state("values", enter.values, kExact);

    Selection selection;
    if (setup.blocks > 0) {
      const auto candidates = [&](int position) {
        return (position + 1) / 4 > setup.blocks ? (position + 1) / 4 : 0;
      };
      selection = {rig.choices(setup.blocks, candidates, true), 4};
    }
    const Tensor out = rig.output("out", width, kOneProduct);
    const Tensor gate = setup.blocks > 0 ? rig.input(2 * width) : Tensor{};
    return std::vector<Op>{enter,
                           Attention{rig.table(), enter.q_out, enter.keys, enter.values, selection,
                                     setup.gates_early ? gate : Tensor{}, out, exact},
                           LeaveCodec{rig.table(), enter.codec, setup.dim, exact,
                                      setup.gates_early ? Tensor{} : gate, out}};
  };
}

/// From the projections on. Unless `adjacent`, another op comes between each two.
Case prepare_and_attend(const Setup& setup, bool adjacent) {
  return [=](Rig& rig) {
    std::vector<Op> ops = attend(setup)(rig);
    const EnterCodec enter = std::get<EnterCodec>(ops.front());
    const auto unpaged = [&](const Tensor& x) {
      return CachePlane{x.data, x.type, setup.cached, setup.dim};
    };
    ops.insert(ops.begin(), PrepareAttention{.table = rig.table(),
                                             .q = rig.input(enter.q.cols),
                                             .k = rig.input(enter.k.cols),
                                             .v = rig.input(enter.v.cols),
                                             .q_gain = rig.gain(setup.dim),
                                             .k_gain = rig.gain(setup.dim),
                                             .rope = {rig.floats(16), 16},
                                             .keys = unpaged(enter.k),
                                             .values = unpaged(enter.v),
                                             .q_out = enter.q,
                                             .paged = false});
    const Norm other{rig.input(DType::kF32, 64), rig.gain(64), 1e-6f, rig.scratch(64)};
    for (size_t i = 1; !adjacent && i < ops.size(); i += 2) ops.insert(ops.begin() + i, other);
    return ops;
  };
}

}  // namespace

TEST_P(Ops, CompressedDenseAttention) {
  check_sequences("k4v4, real heads", {{190, 4}}, attend({kK4V4, 24, 2, 256}));
  check_sequences("k4v4, past the ring", {{0, 200}}, attend({kK4V4, 3, 1, 64}));
  shorten_emulated_runs();
  check_sequences("k3v2", {{128, 70}, {61, 9}}, attend({kK3V2, 2, 2, 128}));
  check_sequences("k3v2, no window", {{0, 40}, {700, 1}}, attend({kK3V2, 2, 1, 256, {}}));
  check_sequences("q8", {{0, 40}, {61, 9}}, attend({kQ8, 2, 1, 256, kShort}));
  check_sequences("group of 20", {{61, 9}}, attend({kQ8, 20, 1, 64, kShort}));
  check_sequences("heads of 32", {{0, 40}}, attend({kK4V4, 4, 2, 32, kShort}));
  check_sequences("long", {{11000, 1}}, attend({kK4V4, 1, 1, 64}));
}

TEST_P(Ops, CompressedSparseAttention) {
  shorten_emulated_runs();
  check_sequences("k4v4, real budget", {{2200, 1}},
                  attend({.type = kK4V4, .heads = 2, .cached = 1, .dim = 256, .blocks = 512}));
  check_sequences("k4v4", {{0, 70}, {1001, 5}}, attend({kK4V4, 12, 1, 64, kShort, 5}));
  check_sequences("k3v2", {{64, 70}, {300, 5}},
                  attend({.type = kK3V2, .heads = 4, .cached = 2, .dim = 256, .blocks = 8}));
  check_sequences("q8", {{0, 40}, {1001, 5}}, attend({kQ8, 8, 1, 128, {}, 5}));
  check_sequences("far", {{70001, 2}}, attend({kK3V2, 12, 1, 128, kShort, 40}));
}

// CUDA has a kernel for each type and head size, and these rows give its warps several tiles.
TEST_P(Ops, CompressedAttentionInEachSize) {
  if (backend_->is_host() || is_emulated()) GTEST_SKIP() << "slow, and adds no kernel here";
  for (const KvType type : {kQ8, kK4V4, kK3V2}) {
    for (const int dim : {64, 128, 256}) {
      const std::string name = fmt::format("{} of {}", name_of(type), dim);
      check_sequences(name, {{17990, 1}}, attend({type, 1, 1, dim}));
      check_sequences(name + ", sparse", {{5000, 3}},
                      attend({.type = type, .heads = 12, .cached = 1, .dim = dim, .blocks = 60}));
    }
  }
  check_sequences("fewer blocks than splits", {{9000, 9}}, attend({kK4V4, 2, 2, 64}));
  check_sequences("gated early", {{0, 20}, {700, 3}},
                  attend({kK4V4, 20, 1, 64, kShort, 8, normal, true}));
}

// On Hopper, teams of blocks share their unpacking, through rings that these contexts go round.
// Some members have no rows, and some fewer steps than the rest.
TEST_P(Ops, CompressedAttentionInTeamsOfTiles) {
  if (backend_->is_host() || is_emulated()) GTEST_SKIP() << "slow, and adds no kernel here";
  check_sequences("k4v4", {{440, 50}, {0, 3}}, attend({kK4V4, 4, 1, 256}));
  check_sequences("q8", {{320, 30}}, attend({kQ8, 12, 1, 128}));
  check_sequences("k3v2, no window", {{0, 150}}, attend({kK3V2, 2, 1, 128, {}}));
  check_sequences("round the relay", {{700, 140}}, attend({kK4V4, 1, 1, 256}));
  check_sequences("more sets than teams", {{200, 3}, {0, 2}, {330, 1}},
                  attend({kK4V4, 24, 24, 64, kShort}));
}

TEST_P(Ops, CompressedAttentionIsTheSameFusedOrApart) {
  if (backend_->is_host() || is_emulated()) GTEST_SKIP() << "nothing is fused here";
  const Schedule schedule = {{GetParam().phase, {{0, 300, 3}, {1, 0, 1}}}};
  for (const test::Setup& setup : {test::Setup{kK4V4, 24, 2, 256, kShort, 8},
                                   test::Setup{kK3V2, 4, 2, 128}, test::Setup{kQ8, 3, 1, 64}}) {
    EXPECT_EQ(exact_differences(observe(schedule, prepare_and_attend(setup, true)),
                                observe(schedule, prepare_and_attend(setup, false))),
              "");
  }
}

TEST_P(Ops, CompressedAttentionInBorrowedCodecs) {
  const Runs runs = {{0, 20}, {61, 5}};
  check_sequences("turbo", runs, attend({kTurbo, 4, 2, 64, kShort}));
  check_sequences("turbo, sparse", runs, attend({kTurbo, 2, 1, 256, kShort, 3}));
  check_sequences("qjl", runs, attend({kQjl, 2, 1, 64, kShort}));
  check_sequences("qjl, sparse", runs, attend({kQjl, 1, 1, 256, kShort, 3}));
}

TEST_P(Ops, CompressedAttentionAtExtremes) {
  const auto huge = [](float x) { return x * 1e5f; };
  check_sequences("zero", {{0, 20}}, attend({kK4V4, 1, 1, 64, kShort, 0, zero}));
  check_sequences("small", {{0, 40}},
                  attend({kK4V4, 1, 1, 64, kShort, 0, [](float x) { return x / 64; }}));
  check_sequences("huge", {{0, 20}}, attend({kK3V2, 1, 1, 64, kShort, 0, huge}));
}

}  // namespace godwit::test
