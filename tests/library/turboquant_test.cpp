// TurboQuant's kernels against its references, and the promises of its header.
#include <cmath>

#include "library/codec_rig.h"

namespace godwit::test {
namespace {

using namespace turboquant;
using enum DType;

/// Normal draws, in vectors whose lengths differ by a factor of up to four.
Floats uneven_vectors(uint64_t seed, int64_t count, int dim, float deviation = 1) {
  Floats values = normal_draws(seed, count * dim, deviation);
  for (int64_t i = 0; i < count; ++i) {
    for (float& value : std::span(&values[i * dim], dim)) value *= 0.4f + 0.2f * float(i * i % 7);
  }
  return values;
}

Array vectors_on(const Device& device, uint64_t seed, int first, int second, int dim,
                 DType type = kF32, float deviation = 1) {
  return upload(device, {first, second, dim}, uneven_vectors(seed, first * second, dim, deviation),
                type);
}

/// A cache on the reference device whose first tokens are encoded.
PackedLayer filled(const Layout& layout, int tokens, float key_deviation = 1,
                   float value_deviation = 1) {
  PackedLayer layer(Device::reference(), layout);
  const auto [heads, capacity, dim] = layout;
  layer.encode(Side::kKeys, vectors_on(layer.device, 1, tokens, heads, dim, kF32, key_deviation));
  layer.encode(Side::kValues,
               vectors_on(layer.device, 2, tokens, heads, dim, kF32, value_deviation));
  return layer;
}

/// Random bytes in place of all that follows the first tokens, under another capacity.
PackedLayer moved_among_garbage(const PackedLayer& layer, int tokens, int capacity) {
  PackedLayer moved(layer.device, {layer.layout.heads, capacity, layer.layout.dim});
  for (const Side side : kSides) {
    Array cache = moved.cache(side);
    Bytes bytes = cache.set(normal_draws(7, cache.bytes() / sizeof(float))).get<std::byte>();
    load_blob(save_blob(side, layer.layout, layer.cache(side).get<std::byte>(), tokens), side,
              moved.layout, bytes);
    cache.set(bytes);
  }
  return moved;
}

struct Shape {
  int dim, heads, group, rows, tokens;

  int query_heads() const { return heads * group; }
  Layout layout() const { return {heads, tokens + 5, dim}; }
  std::string name() const {
    return fmt::format("{} rows of {}/{} heads of {}, {} tokens", rows, query_heads(), heads, dim,
                       tokens);
  }
};

/// Each head size, when decoding and in prefill, with sizes on both sides of the kernels' tiles.
constexpr auto kShapes = std::to_array<Shape>({
    {32, 1, 1, 1, 1},      {32, 3, 5, 2, 33},    {32, 2, 4, 1, 9001},  {32, 1, 3, 150, 150},
    {64, 3, 2, 1, 31},     {64, 1, 35, 1, 513},  {64, 2, 7, 9, 1025},  {64, 1, 1, 67, 200},
    {128, 8, 4, 1, 777},   {128, 1, 4, 1, 8193}, {128, 2, 8, 3, 512},  {128, 2, 4, 70, 97},
    {256, 2, 12, 1, 2051}, {256, 1, 16, 2, 64},  {256, 1, 6, 33, 130}, {256, 3, 1, 5, 5},
    {512, 1, 9, 1, 1100},  {512, 2, 2, 19, 47},  {512, 1, 1, 1, 2},
});

/// The shapes that the tests of equal bits take.
constexpr auto kBatches = std::to_array<Shape>({{32, 2, 3, 40, 530},
                                                {64, 1, 1, 37, 37},
                                                {128, 2, 4, 21, 4110},
                                                {256, 2, 12, 9, 1030},
                                                {512, 1, 2, 18, 70}});

class TurboQuant : public OnDevice {
 protected:
  /// Errors in the scores, whose magnitudes are about 10 here, count as well as those in the sum.
  double attention_share() const { return 2 * packed_share(device()); }

  void expect_same_caches(const PackedLayer& found, const PackedLayer& expected) const {
    EXPECT_TRUE(same_bits(found.keys.get<std::byte>(), expected.keys.get<std::byte>()));
    EXPECT_TRUE(same_bits(found.values.get<std::byte>(), expected.values.get<std::byte>()));
  }

  /// `op` holds the options, and `q` lies on the reference device.
  void expect_attention(const PackedLayer& plain, const Array& q, Attend op,
                        DType out = kF32) const {
    op.q = q;
    const Floats expected = plain.attend(op);
    const Array ours = q.copy_to(device());
    op.q = ours;
    EXPECT_TRUE(rows_within(plain.copy_to(device()).attend(op, out), expected, plain.layout.dim,
                            attention_share() + rounding_share(out)));
  }

  void expect_scores(const PackedLayer& plain, const Array& q, int tokens, float scale,
                     Residual residual = Residual::kCompatible) const {
    const auto [heads, capacity, dim] = plain.layout;
    const Floats keys = transposed(lengths(plain.decode(Side::kKeys, tokens), dim), tokens, 1);
    const Floats bounds =
        score_bounds(lengths(q.floats(), dim), static_cast<int>(q.view().shape[1]), keys, heads,
                     packed_share(device()) * std::abs(scale));
    EXPECT_TRUE(within(plain.copy_to(device()).scores(q.copy_to(device()), tokens, scale, residual),
                       plain.scores(q, tokens, scale, residual), bounds));
  }

  void expect_sums(const PackedLayer& plain, const Array& weights, DType out = kF32) const {
    EXPECT_TRUE(rows_within(plain.copy_to(device()).weigh(weights.copy_to(device()), out),
                            plain.weigh(weights), plain.layout.dim,
                            packed_share(device()) + rounding_share(out)));
  }

  const Device reference_ = Device::reference();
};

GODWIT_ON_EVERY_DEVICE(TurboQuant);

TEST_P(TurboQuant, EncodesTheReferencesBytesThroughAnyStrides) {
  for (const int dim : kDims) {
    for (const DType type : kFloatTypes) {
      SCOPED_TRACE(fmt::format("dim {}, type {}", dim, static_cast<int>(type)));
      const Layout layout{3, 50, dim};
      const PackedLayer plain(reference_, layout);
      const PackedLayer dense(device(), layout);
      const PackedLayer strided(device(), layout);
      const Array x = vectors_on(reference_, dim, 43, layout.heads, dim, type);
      for (const Side side : kSides) {
        plain.encode(side, x, 5);
        dense.encode(side, x.copy_to(device()), 5);
        strided.encode(side, Scattered(device(), x).view(), 5);
      }
      expect_same_caches(dense, plain);
      expect_same_caches(strided, plain);
    }
  }
}

TEST_P(TurboQuant, EncodesVectorsOfAnyLength) {
  constexpr int kDim = 64;
  Floats x;
  for (int exponent = -140; exponent <= 124; exponent += 3) {
    const Floats vector = normal_draws(x.size(), kDim, std::ldexp(1.0f, exponent));
    x.insert(x.end(), vector.begin(), vector.end());
  }
  const Layout layout{1, static_cast<int>(x.size() / kDim), kDim};
  const PackedLayer plain(reference_, layout);
  const PackedLayer layer(device(), layout);
  for (const Side side : kSides) {
    plain.encode(side, upload(reference_, {layout.capacity, 1, kDim}, x));
    layer.encode(side, upload(device(), {layout.capacity, 1, kDim}, x));
  }
  expect_same_caches(layer, plain);
}

TEST_P(TurboQuant, EncodesInChunksAsAtOnce) {
  const Layout layout{2, 75, 128};
  const PackedLayer whole(device(), layout);
  const PackedLayer pieces(device(), layout);
  const Array x = vectors_on(device(), 1, layout.capacity, layout.heads, layout.dim, kBF16);
  for (const Side side : kSides) {
    whole.encode(side, x);
    int first = 0;
    for (const int count : {1, 1, 0, 7, 33, 1, 32}) {
      pieces.encode(side, part_of(x, first, count), first);
      first += count;
    }
  }
  expect_same_caches(pieces, whole);
}

TEST_P(TurboQuant, DropsTokensOutsideTheCapacity) {
  const Layout layout{2, 9, 32};
  const Array x = vectors_on(device(), 1, 6, layout.heads, layout.dim);
  for (const int first : {INT32_MIN, -6, -2, 0, 5, 9, INT32_MAX}) {
    SCOPED_TRACE(first);
    const Array position = Array(device(), kI32, {1}).set(std::vector{first});
    const PackedLayer found(device(), layout);
    const PackedLayer expected(device(), layout);
    for (const Side side : kSides) {
      found.encode(side, x, Scalar::at(static_cast<const int32_t*>(position.view().data)));
      for (int64_t i = 0; i < 6; ++i) {
        if (first + i < 0 || first + i >= layout.capacity) continue;
        expected.encode(side, part_of(x, i, 1), static_cast<int>(first + i));
      }
    }
    expect_same_caches(found, expected);
  }
}

TEST_P(TurboQuant, DecodesAsTheReference) {
  constexpr int kTokens = 21;
  for (const int dim : kDims) {
    SCOPED_TRACE(dim);
    const PackedLayer plain = filled({3, kTokens + 2, dim}, kTokens);
    const PackedLayer layer = plain.copy_to(device());
    for (const Side side : kSides) {
      const Floats expected = plain.decode(side, kTokens);
      for (const DType type : kFloatTypes) {
        EXPECT_TRUE(rows_within(layer.decode(side, kTokens, type), expected, dim,
                                kF32Share + rounding_share(type)));
      }
      const Scattered out(device(), Array(reference_, kF32, {kTokens, 3, dim}));
      run_checked(device(), Decode{.side = side,
                                   .layout = layer.layout,
                                   .cache = layer.cache(side),
                                   .signs = layer.signs,
                                   .out = out.view()});
      EXPECT_TRUE(rows_within(out.floats(), expected, dim, kF32Share));
    }
  }
}

TEST_P(TurboQuant, ScoresAreProductsWithTheKeysAsScored) {
  constexpr int kTokens = 19;
  constexpr int kDim = 128;
  const PackedLayer layer = filled({1, kTokens, kDim}, kTokens).copy_to(device());
  const Floats q = normal_draws(3, kDim);
  for (const Residual residual : kResiduals) {
    const Floats keys = layer.decode_as_scored(kTokens, residual);
    Floats products(kTokens);
    for (size_t i = 0; i < keys.size(); ++i) products[i / kDim] += keys[i] * q[i % kDim];
    EXPECT_TRUE(
        within(layer.scores(upload(device(), {1, 1, kDim}, q), kTokens, 1, residual), products,
               score_bounds(lengths(q, kDim), 1, lengths(keys, kDim), 1, packed_share(device()))));
  }
}

TEST_P(TurboQuant, RotatesQueriesAsTheReference) {
  constexpr int kQueries = 3 * 7;
  for (const int dim : kDims) {
    const PackedLayer plain(reference_, {1, 0, dim});
    const PackedLayer layer = plain.copy_to(device());
    for (const DType type : kFloatTypes) {
      SCOPED_TRACE(fmt::format("dim {}, type {}", dim, static_cast<int>(type)));
      const Array q = vectors_on(reference_, dim, 3, 7, dim, type);
      const Floats expected = plain.rotate(q);
      Floats bounds = row_bounds(slice(expected, 0, 2 * kQueries * dim), dim, kF32Share);
      for (const float length : lengths(q.floats(), dim)) bounds.push_back(kF32Share * length);
      EXPECT_TRUE(within(layer.rotate(q.copy_to(device())), expected, bounds));
      EXPECT_TRUE(within(layer.rotate(Scattered(device(), q).view()), expected, bounds));
    }
  }
}

TEST_P(TurboQuant, ScoresAndSumsAsTheReference) {
  for (size_t turn = 0; const Shape& shape : kShapes) {
    SCOPED_TRACE(shape.name());
    const PackedLayer plain = filled(shape.layout(), shape.tokens);
    expect_scores(plain, vectors_on(reference_, 3, shape.rows, shape.query_heads(), shape.dim),
                  shape.tokens, turn % 2 == 0 ? 0.3f : -2, kResiduals[turn % 3]);
    Array weights(reference_, kF32, {shape.rows, shape.query_heads(), shape.tokens});
    expect_sums(plain, weights.randomize(4), kFloatTypes[turn++ % 3]);
  }
}

TEST_P(TurboQuant, AttendsAsTheReference) {
  for (size_t turn = 0; const Shape& shape : kShapes) {
    SCOPED_TRACE(shape.name());
    const PackedLayer plain = filled(shape.layout(), shape.tokens);
    const Array q = vectors_on(reference_, 3, shape.rows, shape.query_heads(), shape.dim,
                               kFloatTypes[turn / 2 % 3]);
    expect_attention(plain, q, {.tokens = shape.tokens, .residual = kResiduals[(turn + 1) % 3]},
                     kFloatTypes[turn % 3]);
    ++turn;
    if (shape.rows == 1) continue;
    expect_attention(plain, q, {.tokens = shape.tokens, .scale = -0.02f, .causal = false});
  }
}

TEST_P(TurboQuant, AttentionIsTheSoftmaxOfItsScores) {
  const Shape shape{64, 2, 3, 6, 41};
  const PackedLayer layer = filled(shape.layout(), shape.tokens).copy_to(device());
  const Array q = vectors_on(reference_, 3, shape.rows, shape.query_heads(), shape.dim);
  Floats weights = layer.scores(q.copy_to(device()), shape.tokens, 1.0f / 8);
  for (int query = 0; query < shape.rows * shape.query_heads(); ++query) {
    const std::span row(&weights[query * shape.tokens], shape.tokens);
    const int position = shape.tokens - shape.rows + query / shape.query_heads();
    float total = 0;
    for (int t = 0; t < shape.tokens; ++t) total += row[t] = t <= position ? std::exp(row[t]) : 0;
    for (float& weight : row) weight /= total;
  }
  const Floats expected =
      layer.weigh(upload(device(), {shape.rows, shape.query_heads(), shape.tokens}, weights));
  EXPECT_TRUE(
      rows_within(layer.attend({.q = Scattered(device(), q).view(), .tokens = shape.tokens}),
                  expected, shape.dim, attention_share()));
}

/// Products in 16 bits must neither overflow nor vanish where float32 does not.
TEST_P(TurboQuant, KeepsItsAccuracyAtAnyMagnitude) {
  struct Deviations {
    float queries, keys, values, weights;
  };
  const Shape shape{128, 1, 4, 2, 300};
  for (const auto [queries, keys, values, weights] : std::to_array<Deviations>(
           {{1e6f, 1e-6f, 2e3f, 1e9f}, {5e-4f, 2e3f, 1e-6f, 1e-12f}, {1e-15f, 1, 1, 1e-20f}})) {
    SCOPED_TRACE(queries);
    const PackedLayer plain = filled(shape.layout(), shape.tokens, keys, values);
    const Array q = vectors_on(reference_, 3, shape.rows, shape.group, shape.dim, kF32, queries);
    expect_scores(plain, q, shape.tokens, 1);
    expect_attention(plain, q, {.tokens = shape.tokens});
    expect_sums(
        plain,
        Array(reference_, kF32, {shape.rows, shape.group, shape.tokens}).randomize(4, weights));
  }
}

TEST_P(TurboQuant, FindsOneKeyAmongThousands) {
  const Layout layout{1, 3000, 128};
  const Floats q = normal_draws(3, layout.dim, 30);
  for (const int token : {0, 1537, 2999}) {
    const PackedLayer plain = filled(layout, layout.capacity);
    plain.encode(Side::kKeys, upload(reference_, {1, 1, layout.dim}, q), token);
    const Array query = upload(device(), {1, 1, layout.dim}, q);
    EXPECT_TRUE(
        rows_within(plain.copy_to(device()).attend({.q = query, .tokens = layout.capacity}),
                    slice(plain.decode(Side::kValues, token + 1), token * layout.dim, layout.dim),
                    layout.dim, packed_share(device())))
        << token;
  }
}

TEST_P(TurboQuant, RowsThatSeeNoTokenGiveZeros) {
  const Array q = vectors_on(reference_, 3, 7, 4, 64);
  const Floats zeros(q.view().size());
  for (const int capacity : {0, 10}) {
    const PackedLayer layer(device(), {2, capacity, 64});
    const Array ours = q.copy_to(device());
    EXPECT_EQ(layer.attend({.q = ours, .tokens = 0}), zeros);
    EXPECT_EQ(layer.attend({.q = ours, .tokens = 0, .causal = false}), zeros);
    EXPECT_EQ(layer.weigh(Array(device(), kF32, {7, 4, 0})), zeros);
  }
  expect_attention(filled({2, 10, 64}, 3), q, {.tokens = 3});
}

TEST_P(TurboQuant, TakesEmptyInput) {
  const PackedLayer layer(device(), {2, 10, 64});
  const Array no_tokens(device(), kF32, {0, 2, 64});
  for (const Side side : kSides) {
    layer.encode(side, no_tokens, 10);
    EXPECT_TRUE(layer.decode(side, 0).empty());
  }
  expect_same_caches(layer, PackedLayer(device(), layer.layout));
  EXPECT_TRUE(layer.scores(no_tokens, 10, 1).empty());
  EXPECT_TRUE(layer.scores(vectors_on(device(), 1, 1, 2, 64), 0, 1).empty());
  EXPECT_TRUE(layer.weigh(Array(device(), kF32, {0, 2, 10})).empty());
  EXPECT_TRUE(layer.attend({.q = no_tokens, .tokens = 10}).empty());
  EXPECT_TRUE(layer.attend({.q = Array(device(), kF32, {3, 0, 64}), .tokens = 10}).empty());
}

TEST_P(TurboQuant, IgnoresTheUnusedCacheAndItsSize) {
  for (const Shape& shape : kBatches) {
    SCOPED_TRACE(shape.name());
    const PackedLayer among_nan = filled(shape.layout(), shape.tokens).copy_to(device());
    const Array q = vectors_on(device(), 3, 2, shape.query_heads(), shape.dim);
    Array weights(device(), kF32, {2, shape.query_heads(), shape.tokens});
    weights.randomize(4);
    for (const int capacity : {shape.tokens, 2 * shape.tokens + 1001}) {
      const PackedLayer moved = moved_among_garbage(among_nan, shape.tokens, capacity);
      const Attend op{.q = q, .tokens = shape.tokens};
      EXPECT_TRUE(same_bits(moved.attend(op), among_nan.attend(op)));
      EXPECT_TRUE(same_bits(moved.weigh(weights), among_nan.weigh(weights)));
      EXPECT_TRUE(
          same_bits(moved.scores(q, shape.tokens, 1), among_nan.scores(q, shape.tokens, 1)));
    }
  }
}

TEST_P(TurboQuant, PrefillsInChunksAndStepwiseAsAtOnce) {
  for (const Shape& shape : kBatches) {
    SCOPED_TRACE(shape.name());
    const PackedLayer layer = filled(shape.layout(), shape.tokens).copy_to(device());
    const Array q = vectors_on(device(), 3, shape.rows, shape.query_heads(), shape.dim);
    const Floats whole = layer.attend({.q = q, .tokens = shape.tokens});
    for (const int chunk : {1, 7}) {
      Floats pieces;
      for (int row = 0; row < shape.rows; row += chunk) {
        const int end = std::min(shape.rows, row + chunk);
        const Floats piece = layer.attend(
            {.q = part_of(q, row, end - row), .tokens = shape.tokens - shape.rows + end});
        pieces.insert(pieces.end(), piece.begin(), piece.end());
      }
      EXPECT_TRUE(same_bits(pieces, whole)) << "chunks of " << chunk;
    }
  }
}

TEST_P(TurboQuant, ARowAloneGivesTheBitsThatItDoesBesideNan) {
  for (const Shape& shape : kBatches) {
    SCOPED_TRACE(shape.name());
    const PackedLayer layer = filled(shape.layout(), shape.tokens).copy_to(device());
    const int row = shape.rows / 2;
    const auto expect_same = [&](const char* op, int width, const auto& result) {
      const size_t count = shape.query_heads() * width;
      Floats values(shape.rows * count, NAN);
      std::ranges::copy(normal_draws(3, count), &values[row * count]);
      const Array batch = upload(device(), {shape.rows, shape.query_heads(), width}, values);
      const Floats alone = result(part_of(batch, row, 1));
      EXPECT_TRUE(within(slice(result(batch), row * alone.size(), alone.size()), alone,
                         Floats(alone.size())))
          << op;
    };
    expect_same("scores", shape.dim, [&](Input q) { return layer.scores(q, shape.tokens, 1); });
    expect_same("weigh", shape.tokens, [&](Input weights) { return layer.weigh(weights); });
    expect_same("attend", shape.dim, [&](Input q) {
      return layer.attend({.q = q, .tokens = shape.tokens, .causal = false});
    });
  }
}

TEST_P(TurboQuant, ALaterTokenThatIsNotFiniteLeavesEarlierRowsAlone) {
  for (const int dim : {64, 128}) {
    const Shape shape{dim, 1, 2, 12, 45};
    const PackedLayer layer = filled(shape.layout(), shape.tokens).copy_to(device());
    const Array q = vectors_on(device(), 3, shape.rows, shape.group, dim);
    const auto earlier_rows = [&] {
      return slice(layer.attend({.q = q, .tokens = shape.tokens}), 0,
                   (shape.rows - 1) * shape.group * dim);
    };
    const Floats expected = earlier_rows();
    for (const float element : {6e4f, INFINITY, NAN}) {
      const Array x = upload(device(), {1, 1, dim}, Floats(dim, element));
      for (const Side side : kSides) layer.encode(side, x, shape.tokens - 1);
      EXPECT_TRUE(same_bits(earlier_rows(), expected)) << element << " in a head of " << dim;
    }
  }
}

TEST_P(TurboQuant, OneRecordingDecodesEveryStep) {
  const Layout layout{2, 1100, 128};
  const PackedLayer direct = filled(layout, layout.capacity).copy_to(device());
  const PackedLayer replayed = direct.copy_to(device());
  const Array q = vectors_on(device(), 3, 1, 8, layout.dim);
  Array x(device(), kF32, {1, layout.heads, layout.dim});
  Array counters(device(), kI32, {2});
  const Array out(device(), kF32, {1, 8, layout.dim});
  const auto* position = static_cast<const int32_t*>(counters.view().data);
  const Attend attend{.q = q,
                      .signs = replayed.signs,
                      .layout = layout,
                      .keys = replayed.keys,
                      .values = replayed.values,
                      .tokens = Scalar::at(position + 1),
                      .out = out};
  const Array workspace = workspace_for(device(), attend);
  const Recording step(device(), [&](const Stream& stream) {
    for (const Side side : kSides) {
      device().run(
          Encode{side, x, replayed.signs, Scalar::at(position), layout, replayed.cache(side)}, {},
          stream);
    }
    device().run(attend, as_workspace(workspace), stream);
  });

  for (const int token : {0, 1, 511, 512, 1099, 40, 5000, -8}) {
    counters.set(std::vector{token, token + 1});
    x.randomize(token);
    step.replay();
    if (token >= 0 && token < layout.capacity) {
      for (const Side side : kSides) direct.encode(side, x, token);
    }
    const int tokens = std::clamp(token + 1, 0, layout.capacity);
    EXPECT_TRUE(same_bits(out.floats(), direct.attend({.q = q, .tokens = tokens}))) << token;
  }
}

TEST_P(TurboQuant, GivesTheSameBitsOnAnyNumberOfThreads) {
  const Shape shape{128, 2, 6, 3, 1700};
  const PackedLayer layer = filled(shape.layout(), shape.tokens).copy_to(device());
  const Array q = vectors_on(device(), 3, shape.rows, shape.query_heads(), shape.dim);
  const Attend op{.q = q, .tokens = shape.tokens};
  for (const int threads : {1, 5}) {
    EXPECT_TRUE(
        same_bits(layer.copy_to(open_target(GetParam(), threads)).attend(op), layer.attend(op)));
  }
}

}  // namespace
}  // namespace godwit::test
