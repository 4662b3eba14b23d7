// The QSA selector against its reference, bit for bit in every mode.
#include <bit>
#include <cmath>

#include "godwit/attention.h"
#include "library/selection.h"
#include "library/targets.h"

namespace godwit::test {
namespace {

using enum DType;
using testing::HasSubstr;

/// Maps a normal draw to an element. A dot of all but `normal` is exact in any order.
using Distribution = float (*)(float);
float normal(float x) { return x; }
float sixteenths(float x) { return std::round(16 * x) / 16; }
float mostly_zero(float x) { return std::abs(x) > 1.7f ? std::copysign(1.0f, x) : 0; }
float rarely_one(float x) { return x > 3.5f ? 1 : 0; }
float nearly_one(float x) { return x > 2 ? 1 + 0x1p-7f : 1; }
float one(float /*x*/) { return 1; }
float zero(float /*x*/) { return 0; }
float minute(float /*x*/) { return 0x1p-14f; }
float minute_sixteenths(float x) { return sixteenths(x) * 0x1p-18f; }
float tiny_sixteenths(float x) { return sixteenths(x) * 0x1p-60f; }
float vast_sixteenths(float x) { return sixteenths(x) * 0x1p100f; }
float rarely_nan(float x) { return x > 3 ? NAN : sixteenths(x); }
float rarely_infinite(float x) { return x > 3.3f ? INFINITY : sixteenths(x); }

enum class Layout { kDense, kPadded, kMisaligned, kTransposed, kReversed, kOverlapping };

struct Operand {
  DType type = kBF16;
  Distribution values = sixteenths;
  Layout layout = Layout::kDense;
};

struct Problem {
  int rows = 1;
  int blocks = 0;  ///< that the last row sees
  int top_k = 512, ratio = 4, heads = 4, dim = 128;
  Operand q, keys;
  bool tf32 = false;

  int tokens() const { return std::max(rows, (blocks + 1) * ratio - 1); }
};

/// Elements `first + i * strides[0] + j * strides[1] + k * strides[2]` of `size`.
struct Placement {
  int64_t first, strides[3], size;

  static Placement of(Layout layout, int64_t outer, int64_t middle, int64_t dim) {
    const auto rows_apart = [&](int64_t first, int64_t pitch) {
      return Placement{first, {middle * pitch, pitch, 1}, first + outer * middle * pitch + dim};
    };
    const int64_t size = outer * middle * dim;
    switch (layout) {
      case Layout::kPadded:
        return rows_apart(8, dim + 24);
      case Layout::kMisaligned:
        return rows_apart(1, dim + 3);
      case Layout::kOverlapping:  // which makes a long row of few numbers
        return rows_apart(0, 8);
      case Layout::kTransposed:
        return {0, {1, outer, outer * middle}, size};
      case Layout::kReversed:
        return {size - 1, {-middle * dim, -dim, -1}, size};
      default:
        return rows_apart(0, dim);
    }
  }
};

/// A problem's inputs on one device, with NaN in the spare blocks and between the vectors.
class Inputs {
 public:
  Inputs(const Device& device, const Problem& p) : device_(device), tokens_(p.tokens()) {
    constexpr int kSpareBlocks = 21;
    const int logical = tokens_ / p.ratio;
    const Input q = place(p.q, p.rows, p.rows, p.heads, p.dim);
    const Input keys = place(p.keys, logical, logical + kSpareBlocks, 1, p.dim);
    const Input pooled(keys.data, keys.type, {keys.shape[0], p.dim},
                       {keys.strides[0], keys.strides[2]});
    selector_ = {q, pooled, tokens_ - p.rows, tokens_, logical, p.top_k, p.ratio, p.tf32};
  }

  const qsa::Selector& selector() const { return selector_; }
  int mask_width() const { return tokens_ + 5; }
  std::vector<SelectedRow> select(const qsa::Selector& selector) const {
    return test::select(device_, selector, mask_width());
  }
  std::vector<SelectedRow> select() const { return select(selector_); }

 private:
  Input place(const Operand& operand, int used, int outer, int middle, int dim) {
    const auto [first, strides, size] = Placement::of(operand.layout, outer, middle, dim);
    const std::vector<float> draws = normal_draws(arrays_.size() + tokens_, size);
    std::vector<float> values(size, NAN);
    for (int vector = 0; vector < used * middle; ++vector) {
      const int64_t start = first + vector / middle * strides[0] + vector % middle * strides[1];
      const int fresh = operand.layout == Layout::kOverlapping && vector > 0 ? dim - 8 : 0;
      for (int i = fresh; i < dim; ++i) {
        values[start + i * strides[2]] = operand.values(draws[start + i * strides[2]]);
      }
    }
    arrays_.push_back(Array(device_, operand.type, {size}).set_floats(values));
    const auto* data = static_cast<const std::byte*>(arrays_.back().view().data);
    return {data + first * element_bytes(operand.type),
            operand.type,
            {outer, middle, dim},
            {strides[0], strides[1], strides[2]}};
  }

  Device device_;
  int tokens_;
  std::vector<Array> arrays_;
  qsa::Selector selector_;
};

void expect_same(const std::vector<SelectedRow>& found, const std::vector<SelectedRow>& expected) {
  ASSERT_EQ(found.size(), expected.size());
  for (size_t row = 0; row < found.size(); ++row) {
    ASSERT_EQ(found[row].difference(expected[row]), "") << "row " << row;
  }
}

class Selector : public OnDevice {
 protected:
  /// The reference is slow, so of many long rows it checks only a spread.
  void check(const std::string& name, const Problem& problem) {
    SCOPED_TRACE(name);
    const std::vector<SelectedRow> found = Inputs(device(), problem).select();
    const Inputs host(Device::reference(), problem);
    const int step = 1 + problem.rows * (problem.blocks / 256) / 256;
    for (int row = problem.rows - 1; row >= 0; row -= step) {
      // Whether one head is truncated depends on the number of rows.
      const int first = problem.tf32 && row > 0 ? row - 1 : row;
      const int count = problem.tf32 ? std::min(2, problem.rows) : 1;
      const auto expected = host.select(rows_of(host.selector(), first, count));
      ASSERT_EQ(found[row].difference(expected[row - first]), "") << "row " << row;
    }
  }

  /// With few rows and with many, which take different schedules.
  void check_both_phases(const std::string& name, Problem problem) {
    for (const int rows : {2, 19}) {
      problem.rows = rows;
      check(name + ", " + std::to_string(rows) + " rows", problem);
    }
  }
};

/// For every device but the reference, which is the oracle.
class SelectorKernels : public Selector {};

constexpr Operand kLongRow{.layout = Layout::kOverlapping};

TEST_P(SelectorKernels, OddSizes) {
  check_both_phases("one block more than top_k", {.blocks = 513});
  check_both_phases("top_k of 1", {.blocks = 67, .top_k = 1});
  check_both_phases("one element", {.blocks = 300, .top_k = 7, .ratio = 1, .heads = 1, .dim = 1});
  check_both_phases("odd", {.blocks = 391, .top_k = 129, .ratio = 7, .heads = 5, .dim = 37});
  check_both_phases("wide", {.blocks = 130, .top_k = 33, .ratio = 64, .heads = 9, .dim = 200});
  for (const int rows : {5, 16, 17, 97, 203}) {
    check(std::to_string(rows) + " rows", {.rows = rows, .blocks = 211, .top_k = 40});
  }
}

TEST_P(SelectorKernels, StartOfASequence) {
  check("no block", {.rows = 3, .blocks = 0});
  check("from position 0 past top_k", {.rows = 43, .blocks = 10, .top_k = 6});
  check_both_phases("fewer blocks than top_k", {.blocks = 100});
}

TEST_P(SelectorKernels, LongRows) {
  check("across 8,192 blocks", {.rows = 9, .blocks = 8193, .ratio = 1, .keys = kLongRow});
  check("a small top_k", {.rows = 17, .blocks = 9003, .top_k = 3, .keys = kLongRow});
  check("past 65,536 blocks", {.blocks = 65549, .ratio = 1, .keys = kLongRow});
  check("140,001 blocks", {.rows = 2, .blocks = 140001, .ratio = 1, .heads = 2, .dim = 8});
  check("an odd top_k past 65,536 blocks",
        {.rows = 9, .blocks = 65547, .top_k = 37, .ratio = 1, .heads = 1, .dim = 8});
}

TEST_P(SelectorKernels, EveryPairOfTypes) {
  for (const DType q : {kF32, kF16, kBF16}) {
    for (const DType keys : {kF32, kF16, kBF16}) {
      // Only two operands of the same 16-bit type may be summed in another order.
      const Distribution values = q == keys && q != kF32 ? sixteenths : normal;
      check_both_phases("types " + std::to_string(int(q)) + " and " + std::to_string(int(keys)),
                        {.blocks = 150, .top_k = 20, .q = {q, values}, .keys = {keys, values}});
    }
  }
}

TEST_P(SelectorKernels, AnyStrides) {
  using enum Layout;
  for (const DType type : {kF32, kBF16}) {
    for (const auto& [q, keys] : {std::pair{kPadded, kPadded},
                                  {kMisaligned, kDense},
                                  {kDense, kMisaligned},
                                  {kTransposed, kReversed},
                                  {kReversed, kTransposed}}) {
      check_both_phases("layouts " + std::to_string(int(q)) + " and " + std::to_string(int(keys)),
                        {.blocks = 150,
                         .top_k = 20,
                         .q = {type, sixteenths, q},
                         .keys = {type, sixteenths, keys}});
    }
  }
}

TEST_P(SelectorKernels, TiesAndCrowds) {
  for (const auto& [name, q, keys] : {std::tuple{"all zero", &zero, &sixteenths},
                                      {"all equal", &one, &one},
                                      {"equal and minute", &minute, &minute},
                                      {"crowded", &one, &nearly_one},
                                      {"few distinct", &mostly_zero, &mostly_zero},
                                      {"mostly zero", &one, &rarely_one},
                                      {"overturned", &minute_sixteenths, &minute_sixteenths},
                                      {"nearly subnormal", &tiny_sixteenths, &tiny_sixteenths}}) {
    for (const auto& [rows, blocks] : {std::pair{17, 600}, {1, 5001}, {1, 13003}}) {
      check(name + (", " + std::to_string(blocks)), {.rows = rows,
                                                     .blocks = blocks,
                                                     .q = {kBF16, q},
                                                     .keys = {kBF16, keys, Layout::kOverlapping}});
    }
  }
  // The adjustment is absorbed up to block 29,802 and then falls in steps.
  check("runs of equal ranks",
        {.blocks = 100003, .heads = 1, .dim = 1, .q = {kF32, one}, .keys = {kF32, one}});
}

TEST_P(SelectorKernels, ScoresThatAreNotFinite) {
  for (const DType type : {kF32, kBF16}) {
    check_both_phases("NaN",
                      {.blocks = 300, .top_k = 250, .q = {type}, .keys = {type, rarely_nan}});
    check_both_phases("NaN in some heads",
                      {.blocks = 150, .top_k = 20, .q = {type, rarely_nan}, .keys = {type}});
    check_both_phases("infinite",
                      {.blocks = 300, .top_k = 9, .q = {type}, .keys = {type, rarely_infinite}});
  }
}

TEST_P(SelectorKernels, ElementsBeyondTheRangeOfF16) {
  const Operand vast{kBF16, vast_sixteenths}, tiny{kBF16, tiny_sixteenths};
  check_both_phases("vast queries", {.blocks = 150, .top_k = 20, .q = vast, .keys = tiny});
  check_both_phases("vast keys", {.blocks = 150, .top_k = 20, .q = tiny, .keys = vast});
}

TEST_P(SelectorKernels, Tf32) {
  const Operand f32{kF32, normal};
  check_both_phases("f32", {.blocks = 150, .top_k = 20, .q = f32, .keys = f32, .tf32 = true});
  check_both_phases("f32 by bf16", {.blocks = 150, .top_k = 20, .q = f32, .tf32 = true});
  check_both_phases("one head", {.blocks = 150, .heads = 1, .q = f32, .keys = f32, .tf32 = true});
}

float tf32_of_normal(float x) { return std::bit_cast<float>(std::bit_cast<int>(x) & ~0x1fff); }

TEST_P(Selector, Tf32TruncatesWhereMlxWould) {
  const auto truncates = [&](Problem problem) {
    problem.q.type = problem.keys.type = kF32;
    const auto select = [&](Distribution values, bool tf32) {
      problem.q.values = problem.keys.values = values;
      problem.tf32 = tf32;
      return Inputs(device(), problem).select().back().adjusted_bits;
    };
    const auto whole = select(normal, false);
    const auto truncated = select(tf32_of_normal, false);
    const auto found = select(normal, true);
    EXPECT_NE(whole, truncated);
    EXPECT_THAT(found, testing::AnyOf(whole, truncated));
    return found == truncated;
  };
  EXPECT_TRUE(truncates({.blocks = 9}));
  EXPECT_TRUE(truncates({.rows = 2, .blocks = 9, .heads = 1}));
  EXPECT_FALSE(truncates({.blocks = 1, .heads = 16}));
  EXPECT_FALSE(truncates({.blocks = 9, .heads = 1}));
  EXPECT_FALSE(
      truncates({.rows = 2, .blocks = 9, .heads = 1, .q = {.layout = Layout::kTransposed}}));
}

TEST_P(SelectorKernels, ARowIsTheSameAloneAndInABatch) {
  for (const DType type : {kF32, kF16, kBF16}) {
    const Inputs inputs(device(),
                        {.rows = 101, .blocks = 700, .q = {type, normal}, .keys = {type, normal}});
    const std::vector<SelectedRow> all = inputs.select();
    for (const auto& [first, count] : {std::pair{0, 1}, {100, 1}, {50, 7}, {3, 20}}) {
      expect_same(inputs.select(rows_of(inputs.selector(), first, count)),
                  {all.begin() + first, all.begin() + first + count});
    }
  }
}

TEST_P(SelectorKernels, MoreRowsThanTheWorkspaceHoldsAtOnce) {
  if (GetParam() == "vulkan") GTEST_SKIP() << "Vulkan's holds them all: see AVastCapacity";
  const Problem problem{.rows = 12400, .blocks = 12, .top_k = 2, .ratio = 1024, .q = kLongRow};
  const auto block_ids = [&](const Device& on) {
    const Inputs inputs(on, problem);
    const Array ids(on, kI32, {problem.rows, problem.top_k});
    run(on, qsa::SelectBlocks{inputs.selector(), ids});
    return ids.get<int32_t>();
  };
  EXPECT_TRUE(block_ids(device()) == block_ids(Device::reference()));
}

/// Vulkan plans for the capacity. Its workspace then holds four rows of the first at a time, and
/// its workgroups take 256 rows of the second.
TEST_P(SelectorKernels, AVastCapacity) {
  if (GetParam() != "vulkan") GTEST_SKIP() << "other devices may read spare blocks";
  for (const auto& [rows, capacity] : {std::pair{5, 1 << 23}, {1030, 1 << 16}}) {
    SCOPED_TRACE(capacity);
    const Problem problem{.rows = rows, .blocks = 40, .top_k = 8, .ratio = 32};
    const Inputs inputs(device(), problem);
    qsa::Selector vast = inputs.selector();
    vast.pooled.shape[0] = capacity;
    const Array scalars = Array(device(), kI32, {3})
                              .set(std::vector{vast.pos_start.value, vast.total_tokens.value,
                                               vast.logical_blocks.value});
    expect_same(inputs.select(reading(vast, scalars)),
                Inputs(Device::reference(), problem).select());
  }
}

/// The page table is so wide that a GPU's workspace holds about 30 rows, which cuts through runs.
TEST_P(SelectorKernels, ManyPagedSequences) {
  const int sequences = is_emulated(device()) ? 10 : 41;
  constexpr int kPages = 3, kPageBlocks = 256, kTableWidth = 4096, kTopK = 16;
  std::vector<int32_t> offsets{0}, positions, slots, pages(size_t{kTableWidth} * sequences);
  for (int i = 0; i < sequences; ++i) {
    offsets.push_back(offsets.back() + 1 + i * 5 % 7);
    positions.push_back(i * 997 % 2000);
    slots.push_back(i * 3 % sequences);
    for (int page = 0; page < 2; ++page) pages[i * kTableWidth + page] = (i + page) % kPages;
  }
  const int rows = offsets.back();
  const auto block_ids = [&](const Device& on, Phase phase) {
    const auto ints = [&](const std::vector<int32_t>& values) {
      return Array(on, kI32, {std::ssize(values)}).set(values);
    };
    const auto random = [&](DType type, std::initializer_list<int64_t> shape) {
      Array array(on, type, shape);
      std::vector<float> values = normal_draws(shape.size(), array.view().size());
      std::ranges::transform(values, values.begin(), sixteenths);
      return array.set_floats(values);
    };
    const Array table(on, kU8, {static_cast<int64_t>(ops::Batch::table_bytes(rows, sequences))});
    run(on, ops::DescribeBatch{ints(offsets), ints(positions), ints(slots), {}, rows, table});
    const Array page_table = Array(on, kI32, {sequences, kTableWidth}).set(pages);
    const Array ids(on, kI32, {rows, kTopK});
    run(on, ops::SelectBlocks{{table, rows, sequences, phase, page_table},
                              random(GetParam().starts_with("cuda") && !on.is_host() ? kBF16 : kF32,
                                     {rows, 4, 128}),
                              random(kF16, {kPages, 1, kPageBlocks, 128}),
                              4,
                              ids});
    return ids.get<int32_t>();
  };
  const std::vector<int32_t> expected = block_ids(Device::reference(), Phase::kDecode);
  EXPECT_TRUE(block_ids(device(), Phase::kDecode) == expected);
  EXPECT_TRUE(block_ids(device(), Phase::kPrefill) == expected);
}

TEST_P(Selector, ARecordingReplaysOnNewScalars) {
  for (const int rows : {1, 18}) {
    const Problem problem{.rows = rows, .blocks = rows == 1 ? 8500 : 600, .keys = kLongRow};
    const Inputs inputs(device(), problem);
    const Inputs host(Device::reference(), problem);
    Array scalars(device(), kI32, {3});
    const AllModes modes(device(), reading(inputs.selector(), scalars), inputs.mask_width());
    const Recording recording(device(), [&](const Stream& stream) {
      const int64_t allocations = count_allocations([&] { modes.queue(stream); });
      EXPECT_TRUE(allocations == 0 || may_allocate(device()));
    });
    const int most = problem.tokens();
    for (const auto& [start, total] :
         {std::pair{most - rows, most}, {0, rows}, {2050, 2050 + rows}, {1001, most}}) {
      SCOPED_TRACE(start);
      qsa::Selector known = host.selector();
      known.pos_start = start;
      known.total_tokens = total;
      known.logical_blocks = total / problem.ratio;
      scalars.set(std::vector{start, total, total / problem.ratio});
      recording.replay();
      expect_same(modes.read(), host.select(known));
    }
  }
}

TEST_P(Selector, ClampsLogicalBlocksOnTheDevice) {
  const Inputs inputs(device(), {.blocks = 40, .top_k = 8});
  qsa::Selector full = inputs.selector();
  full.pooled.shape[0] = 30;
  Array scalars(device(), kI32, {3});
  const auto select = [&](int logical) {
    scalars.set(std::vector{full.pos_start.value, full.total_tokens.value, logical});
    return inputs.select(reading(full, scalars));
  };
  EXPECT_EQ(select(30)[0].block_valid, "11111111");
  EXPECT_EQ(select(0)[0].block_valid, "00000000");
  expect_same(select(INT32_MAX), select(30));
  expect_same(select(-7), select(0));
}

TEST_P(Selector, EmptyInput) {
  const Inputs inputs(device(), {.rows = 3, .top_k = 2});
  EXPECT_TRUE(inputs.select(rows_of(inputs.selector(), 0, 0)).empty());

  qsa::Selector no_keys = inputs.selector();
  no_keys.pooled = {nullptr, kBF16, {0, 128}};
  const SelectedRow row = inputs.select(no_keys).at(1);
  EXPECT_EQ(row.block_valid, "00");
  EXPECT_EQ(row.dense_mask, "11000000");
  EXPECT_EQ(row.token_valid, "000000001100");
}

TEST_P(Selector, ErrorsNameTheArgument) {
  const Inputs inputs(device(), {.rows = 2, .blocks = 10, .top_k = 3});
  const Output ids(nullptr, kI32, {2, 3});
  const auto with = [&](auto change) {
    qsa::SelectBlocks op{inputs.selector(), ids};
    change(op.selector);
    return refusal(device(), op);
  };
  using In = qsa::Selector;
  EXPECT_EQ(with([](In&) {}), "accepted");
  EXPECT_THAT(with([](In& in) { in.q = {}; }), HasSubstr("qsa.select_blocks: q is missing"));
  EXPECT_THAT(with([](In& in) { in.q.type = kI32; }), HasSubstr("q: expected f32 or f16 or bf16"));
  EXPECT_THAT(with([](In& in) { in.q.shape[1] = 0; }), HasSubstr("q cannot have 0 heads"));
  EXPECT_THAT(with([](In& in) { in.pooled.shape[1] = 64; }),
              HasSubstr("pooled: expected [any, 128]"));
  EXPECT_THAT(with([](In& in) { in.top_k = 0; }), HasSubstr("top_k must be from 1 to 512"));
  EXPECT_THAT(with([](In& in) { in.top_k = 513; }), HasSubstr("top_k must be from 1 to 512"));
  EXPECT_THAT(with([](In& in) { in.top_k = 4; }), HasSubstr("block_ids: expected [2, 4]"));
  EXPECT_THAT(with([](In& in) { in.ratio = 0; }), HasSubstr("ratio must be"));
  EXPECT_THAT(with([](In& in) { in.pos_start = -1; }), HasSubstr("pos_start must not be negative"));
  EXPECT_THAT(with([](In& in) { in.pos_start = INT32_MAX; }), HasSubstr("pos_start: the rows end"));
  EXPECT_THAT(with([](In& in) { in.total_tokens = 42; }),
              HasSubstr("total_tokens: expected at least 43"));
  EXPECT_THAT(with([](In& in) { in.logical_blocks = 9; }), HasSubstr("logical_blocks: expected"));
  EXPECT_THAT(with([](In& in) { in.pooled.shape[0] = 9; }),
              HasSubstr("logical_blocks: 10 exceeds"));

  const In& in = inputs.selector();
  EXPECT_THAT(refusal(device(), qsa::SelectBlocks{in, ids, ids}),
              HasSubstr("block_valid: expected bool"));
  EXPECT_THAT(refusal(device(), qsa::SelectBlocks{in, ids, {}, ids}),
              HasSubstr("adjusted_scores: expected f32"));
  EXPECT_THAT(refusal(device(), qsa::SelectDenseMask{in, {nullptr, kBool, {2, 42}}}),
              HasSubstr("mask: its 42 columns"));
  EXPECT_THAT(refusal(device(), qsa::SelectRowTokens{in, ids}),
              HasSubstr("token_ids: expected [2, 16]"));
  EXPECT_THAT(refusal(device(), qsa::SelectRowTokens{in, {nullptr, kI32, {2, 16}}}),
              HasSubstr("token_valid is missing"));
}

GODWIT_ON_EVERY_DEVICE(Selector);
INSTANTIATE_TEST_SUITE_P(On, SelectorKernels,
                         testing::ValuesIn(target_names().begin() + 1, target_names().end()),
                         [](const auto& instance) { return instance.param; });

}  // namespace
}  // namespace godwit::test
