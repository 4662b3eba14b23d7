#include <gtest/gtest.h>

#include <array>
#include <numeric>

#include "core/error.h"
#include "ops/program.h"

namespace godwit {
namespace {

class Shapes : public testing::Test {
 protected:
  Tensor f32(int rows, int cols) { return program_.tensor(DType::kF32, rows, cols); }
  Tensor i32(int rows, int cols) { return program_.tensor(DType::kI32, rows, cols); }
  Weight weight(int rows, int cols) { return {{WeightType::kF32, rows, cols}, f32(1, 1).data}; }

  std::string refusal(const Op& op) {
    try {
      program_.add(op);
    } catch (const Error& error) {
      return error.what();
    }
    return "accepted";
  }

  Program program_{{}};
  const RowTable table_{.row_count = 2, .run_count = 1};
  const CachePlane plane_{.heads = 2, .dim = 8};
};

TEST_F(Shapes, ProductsNameTheArgumentAndBothShapes) {
  EXPECT_EQ(refusal(Linear{{}, f32(2, 16), {{weight(5, 16), f32(2, 5)}}}), "accepted");
  EXPECT_EQ(refusal(Linear{{}, f32(2, 16), {{weight(5, 24), f32(2, 5)}}}),
            "linear: weight: expected [5, 16], found [5, 24]");
  EXPECT_EQ(refusal(Linear{{}, f32(2, 16), {{weight(5, 16), f32(3, 5)}}}),
            "linear: out: expected [2, 5], found [3, 5]");
  EXPECT_EQ(refusal(Linear{{}, f32(2, 12), {{weight(5, 12), f32(2, 5)}}}),
            "linear: weight has 12 columns, not a multiple of 8");
  EXPECT_EQ(refusal(Linear{{}, f32(2, 16)}), "linear: there is no projection");
  EXPECT_EQ(
      refusal(FeedForward{{}, f32(2, 8), {weight(16, 8), weight(24, 8), weight(8, 16)}, f32(2, 8)}),
      "feed_forward: up: expected [16, 8], found [24, 8]");
  EXPECT_EQ(program_.ops().size(), 1);
}

TEST_F(Shapes, TypesAndMissingTensorsAreRefused) {
  EXPECT_EQ(refusal(Route{f32(2, 8), true, f32(2, 3), f32(2, 3)}), "route: ids must be i32");
  EXPECT_EQ(refusal(Route{f32(2, 8), true, i32(2, 3)}), "route: weights is missing");
  EXPECT_EQ(refusal(Accumulate{program_.tensor(DType::kBF16, 2, 8), f32(2, 8)}),
            "accumulate: residual must be f32");
}

TEST_F(Shapes, LimitsAreRefused) {
  EXPECT_EQ(refusal(Route{f32(2, 1025), true, i32(2, 3), f32(2, 3)}), "route: too many experts");
  EXPECT_EQ(refusal(Route{f32(2, 2), true, i32(2, 3), f32(2, 3)}),
            "route: too many experts are used");
  EXPECT_EQ(refusal(MixStreams{.residual = f32(2, 72), .out = f32(2, 8)}),
            "mix_streams: too many streams");
  EXPECT_EQ(refusal(SelectBlocks{table_, f32(2, 16), plane_, {i32(2, 513), 4}}),
            "select_blocks: too many blocks are kept");
}

TEST_F(Shapes, StateMustFitItsOp) {
  EXPECT_EQ(refusal(Conv{table_, f32(2, 8), nullptr, 4, 3, {nullptr, 8, 8}, f32(2, 8)}),
            "conv: history is shorter than the kernel");
  EXPECT_EQ(refusal(GatedDelta{.table = table_, .heads = {2, 3, 8, 8}}),
            "gated_delta: key heads must divide value heads");
  EXPECT_EQ(refusal(Attention{table_, f32(2, 24), plane_, plane_}),
            "attention: q must hold as many heads for each cache head");
  EXPECT_EQ(refusal(Attention{table_, f32(2, 32), plane_, {.heads = 2, .dim = 4}}),
            "attention: keys and values must have one layout");
}

TEST(Program, ScopesReuseScratchMemory) {
  Program program({});
  const auto scoped_tensor = [&](int cols) {
    const Program::Scope scope(program);
    return program.activation(1, cols).data;
  };
  EXPECT_EQ(scoped_tensor(1024), scoped_tensor(64));
  EXPECT_EQ(program.scratch_bytes(), 1024 * sizeof(float));
}

TEST(NgramHash, MatchesTheReleasedModel) {
  std::array<uint64_t, 16> sizes = {3,  23, 33,  47,  59,  63,  69,  77,
                                    81, 93, 107, 147, 153, 159, 161, 171};
  for (uint64_t& size : sizes) size += 20'000'000;
  std::array<uint64_t, 16> offsets{};
  std::exclusive_scan(sizes.begin(), sizes.end(), offsets.begin(), uint64_t{0});
  const NgramHash hash{.size = 3,
                       .heads = 16,
                       .boundary_token = 248044,
                       .multipliers = {23703573157769, 20109073645365, 8052911324071},
                       .head_sizes = sizes.data(),
                       .head_offsets = offsets.data()};
  const auto first_and_last = [&](const Row& row) {
    return std::pair<int, int>(hash.table_row(row, 0), hash.table_row(row, 15));
  };
  EXPECT_EQ(first_and_last({9707, {-1, -1, -1}}), std::pair(16410909, 300984276));
  EXPECT_EQ(first_and_last({11, {9707, -1, -1}}), std::pair(18158303, 307699687));
  EXPECT_EQ(first_and_last({248044, {11, 9707, -1}}), std::pair(4679147, 304757900));
  EXPECT_EQ(first_and_last({1879, {248044, 11, 9707}}), std::pair(4534223, 309845962));
}

TEST(Selection, BeginsWhenABlockMustBeDropped) {
  std::array<int32_t, 512> blocks{};
  std::iota(blocks.begin(), blocks.end(), 1);
  const Selection selection{{blocks.data(), DType::kI32, 1, 512}, 4};
  EXPECT_EQ(selection.visible_count(2050), 2051);
  EXPECT_EQ(selection.visible_token(0, 2050, 0), 0);
  EXPECT_EQ(selection.visible_count(2051), 2048);
  EXPECT_EQ(selection.visible_token(0, 2051, 0), 4);
  EXPECT_EQ(selection.visible_count(3001), 2050);
  EXPECT_EQ(selection.visible_token(0, 3001, 2049), 3001);
}

TEST(BlockRank, FavoursEarlyBlocksOnlyAmongTinyScores) {
  EXPECT_GT(block_rank(0, 0), block_rank(0, 1));
  EXPECT_GT(block_rank(0, 1), block_rank(0, 2));
  EXPECT_EQ(block_rank(0.75f, 0), block_rank(0.75f, 29802));
  EXPECT_GT(block_rank(0.75f, 0), block_rank(0.75f, 29803));
}

}  // namespace
}  // namespace godwit
