#include <fmt/core.h>

#include "backends/suite.h"

namespace godwit::test {
namespace {

constexpr float kEpsilon = 1e-6f;

Norm norm(Rig& rig, const Tensor& x) {
  return {x, rig.gain(x.cols), kEpsilon, rig.output("out", x.cols, kFloat)};
}

Accumulate accumulate(Rig& rig, int streams, int width, DType update_type) {
  return {rig.watch("residual", rig.input(DType::kF32, streams * width), kFloat),
          rig.input(update_type, width), streams > 1 ? rig.input(DType::kF32, streams) : Tensor{}};
}

struct Mixer {
  int streams, width, rank;
  WeightType down, up;
  std::optional<WeightType> inject;
};

MixStreams mix(Rig& rig, const Mixer& mixer, const Tensor& residual) {
  MixStreams op{.arithmetic = rig.arithmetic(),
                .residual = residual,
                .gain = rig.gain(residual.cols),
                .epsilon = kEpsilon,
                .down = rig.weight(mixer.down, mixer.rank, residual.cols),
                .up = rig.weight(mixer.up, residual.cols, mixer.rank),
                .out = rig.output("out", mixer.width, kOneProduct)};
  if (mixer.inject) {
    op.inject = rig.weight(*mixer.inject, mixer.streams, residual.cols);
    op.inject_weights = rig.f32_output("inject_weights", mixer.streams, kOneProduct);
  }
  return op;
}

Case mix_alone(const Mixer& mixer) {
  return [=](Rig& rig) {
    return std::vector<Op>{mix(rig, mixer, rig.input(DType::kF32, mixer.streams * mixer.width))};
  };
}

Case accumulate_then_mix(const Mixer& mixer) {
  return [=](Rig& rig) {
    const Accumulate first = accumulate(rig, mixer.streams, mixer.width, rig.activation());
    return std::vector<Op>{first, mix(rig, mixer, first.residual)};
  };
}

Case ngram_embed(WeightType type, int width, int size, int heads, bool pinned,
                 const char* name = "out") {
  return [=](Rig& rig) {
    std::vector<uint64_t> sizes;
    std::vector<uint64_t> offsets;
    int64_t rows = 0;
    for (int head = 0; head < heads; ++head) {
      offsets.push_back(rows);
      rows += static_cast<int64_t>(sizes.emplace_back(11 + 2 * head));
    }
    const NgramHash hash{
        .size = size,
        .heads = heads,
        .boundary_token = 5,
        .multipliers = {23703573157769, 20109073645365, 8052911324071, 31415926535897},
        .head_sizes = rig.array(sizes),
        .head_offsets = rig.array(offsets)};
    NgramTable table = rig.ngram_table({type, rows, width}, pinned ? 1 : 5, pinned);
    if (type == kF8_E4M3) table.scale = 0.3f;
    return std::vector<Op>{
        NgramEmbed{rig.table(), hash, table, rig.output(name, heads * width, kExact)}};
  };
}

Case ngram_gate(int streams, int width, Distribution keys) {
  // The gate's square root is steep near zero, where it magnifies the rounding of its argument.
  static constexpr Noise kSteep{4 * kFloat.f32, 4 * kFloat.fast};
  return [=](Rig& rig) {
    const int all = streams * width;
    return std::vector<Op>{NgramGate{rig.input(DType::kF32, all), rig.input(all, keys),
                                     rig.input(width), rig.gain(all), rig.gain(all), rig.gain(all),
                                     kEpsilon, rig.output("gated", all, kSteep),
                                     rig.output("normed", all, kFloat)}};
  };
}

}  // namespace

TEST_P(Ops, Norm) {
  const auto alone = [](int width, Distribution distribution) {
    return [=](Rig& rig) {
      return std::vector<Op>{norm(rig, rig.input(DType::kF32, width, distribution))};
    };
  };
  for (const int width : {8, 72, 576, 2560}) {
    check_rows(fmt::format("D = {}", width), {}, alone(width, normal));
  }
  check_rows("zero", {3}, alone(256, zero));
  check_rows("near epsilon", {3}, alone(256, [](float x) { return x * 1e-3f; }));
}

TEST_P(Ops, Accumulate) {
  for (const auto& shape : {std::pair(1, 10240), {4, 2560}, {3, 72}}) {
    for (const bool f32 : {false, true}) {
      check_rows(fmt::format("{} x {}, f32 {}", shape.first, shape.second, f32), {15},
                 [&](Rig& rig) {
                   const DType type = f32 ? DType::kF32 : rig.activation();
                   return std::vector<Op>{accumulate(rig, shape.first, shape.second, type)};
                 });
    }
  }
}

TEST_P(Ops, AccumulateThenNorm) {
  for (const int width : {72, 2560}) {
    check_rows(fmt::format("D = {}", width), {300}, [&](Rig& rig) {
      const Accumulate first = accumulate(rig, 1, width, rig.activation());
      return std::vector<Op>{first, norm(rig, first.residual)};
    });
  }
}

TEST_P(Ops, StreamsNotInFours) {
  if (std::string_view(GetParam().target.name).starts_with("cuda")) {
    GTEST_SKIP() << "CUDA refuses such streams";
  }
  check_rows("accumulate, then norm", {5}, [](Rig& rig) {
    const Accumulate first = accumulate(rig, 3, 37, DType::kF32);
    return std::vector<Op>{first, norm(rig, first.residual)};
  });
  check_rows("gate", {5}, ngram_gate(3, 37, normal));
}

TEST_P(Ops, MixStreams) {
  for (const WeightType type : formats()) {
    check_rows(std::string(type_name(type)), {15, 6}, mix_alone({2, 128, 256, type, type, type}));
  }
  check_rows("mixed", {300, 16}, mix_alone({4, 64, 32, kQ4_K, kIQ4_NL, kF32}));
  check_rows("eight streams", {}, mix_alone({8, 32, 64, kBF16, kQ4_0, kQ6_K}));
  check_rows("odd, no inject", {}, mix_alone({3, 72, 24, kF16, kBF16}));
  check_rows("a rank that ends inside a block with no zero", {9, 3},
             mix_alone({2, 128, 96, kBF16, kIQ2_XS}));
  check_rows("real", costly(3), mix_alone({4, 2560, 320, kBF16, kBF16, kBF16}));
}

TEST_P(Ops, AccumulateThenMixStreams) {
  check_rows("small", {300, 16}, accumulate_then_mix({4, 256, 32, kBF16, kBF16, kBF16}));
  check_rows("an update in f32, no inject", {}, [](Rig& rig) {
    const Accumulate first = accumulate(rig, 4, 64, DType::kF32);
    return std::vector<Op>{first, mix(rig, {4, 64, 24, kQ4_0, kBF16}, first.residual)};
  });
  check_rows("odd, no inject", {}, accumulate_then_mix({3, 72, 24, kF32, kF16}));
  check_rows("real", costly(3), accumulate_then_mix({4, 2560, 320, kQ8_0, kQ8_0, kF32}));
}

TEST_P(Ops, GatherRows) {
  for (const int width : {7, 10240}) {
    check(fmt::format("width {}", width), {{GetParam().phase, {{0, 0, 9}}}}, [&](Rig& rig) {
      const Tensor x = rig.input(DType::kF32, width);
      Tensor out = rig.f32_output("out", width, kExact);
      out.rows = 4;
      return std::vector<Op>{GatherRows{x, rig.step_array<int32_t>({8, 0, 3, 3}), out}};
    });
  }
}

TEST_P(Ops, NgramEmbed) {
  GODWIT_EMULATE_ONE_PRECISION();
  const Runs runs = {{0, 300}, {1, 1}, {70, 9}};
  for (const bool pinned : {true, false}) {
    const char* mode = pinned ? "pinned" : "mapped";
    for (const WeightType type : formats()) {
      check_sequences(fmt::format("{}, {}", mode, type_name(type)), {{0, 9}, {70, 3}},
                      ngram_embed(type, std::max(block_weights(type), 160), 3, 16, pinned));
    }
    check_sequences(fmt::format("{}, 4-grams", mode), runs, ngram_embed(kQ8_0, 32, 4, 6, pinned));
    check_sequences(fmt::format("{}, 2-grams", mode), runs, ngram_embed(kBF16, 12, 2, 2, pinned));
  }
}

// A back end may send for a mapped table's rows before the ops that come first.
TEST_P(Ops, NgramEmbedAmongOtherOps) {
  GODWIT_EMULATE_ONE_PRECISION();
  check_sequences("two tables", {{0, 9}, {70, 3}}, [](Rig& rig) {
    return std::vector<Op>{norm(rig, rig.input(DType::kF32, 72)),
                           ngram_embed(kQ8_0, 32, 4, 6, false, "first")(rig).front(),
                           accumulate(rig, 1, 72, DType::kF32),
                           ngram_embed(kBF16, 12, 2, 2, false, "second")(rig).front()};
  });
}

TEST_P(Ops, NgramGate) {
  check_rows("real", {15}, ngram_gate(4, 2560, normal));
  check_rows("odd", {}, ngram_gate(3, 72, normal));
  check_rows("zero keys", {3}, ngram_gate(2, 256, zero));
}

}  // namespace godwit::test
