// QJL against what elizaOS computed. Each test reads the whole of one file.
#include <openssl/sha.h>

#include <cmath>

#include "conformance/qjl_shader.h"
#include "conformance/vector_file.h"
#include "core/numeric.h"
#include "library/codec_rig.h"

namespace godwit::test {
namespace {

using namespace qjl;
using testing::IsEmpty;

/// The files hold few tokens. Copies of them reach the kernels that long inputs take.
constexpr std::array kCopies = {1, 301};
constexpr int kSampled = 16;  // how many entries of each end of the projection are given

void expect_dims(const Field& file) {
  EXPECT_EQ(file["head_dim"].integer(), kKeyDim);
  EXPECT_EQ(file["proj_dim"].integer(), kSketchDim);
}

Bytes bytes_of(const Floats& values) {
  const auto raw = std::as_bytes(std::span(values));
  return {raw.begin(), raw.end()};
}

Bytes sha256(const Bytes& bytes) {
  Bytes digest(SHA256_DIGEST_LENGTH);
  SHA256(reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size(),
         reinterpret_cast<uint8_t*>(digest.data()));
  return digest;
}

/// The bits in each block's last two bytes.
std::vector<int64_t> norm_bits(const Bytes& blocks) {
  std::vector<int64_t> bits;
  for (size_t end = kBlockBytes; end <= blocks.size(); end += kBlockBytes) {
    bits.push_back(std::to_integer<int>(blocks[end - 1]) << 8 |
                   std::to_integer<int>(blocks[end - 2]));
  }
  return bits;
}

/// Blocks [heads, tokens] with their sketches [query_heads], and the lengths behind each.
struct Scoring {
  void check_scores(const Sketcher& sketcher, const Floats& expected) const {
    const auto query_heads = static_cast<int>(queries.size());
    ASSERT_EQ(expected.size(), query_heads * tokens);
    const Device& device = sketcher.device;
    const Floats bounds = score_bounds(queries, query_heads, keys, heads, packed_share(device));
    for (const int copies : kCopies) {
      const Floats found = sketcher.scores(upload(device, {query_heads, kSketchDim}, sketches),
                                           upload(device, {heads, tokens * copies, kBlockBytes},
                                                  repeated(blocks, tokens * kBlockBytes, copies)));
      EXPECT_TRUE(
          within(found, repeated(expected, tokens, copies), repeated(bounds, tokens, copies)))
          << copies << " copies";
    }
    if (is_vulkan(device)) {
      EXPECT_TRUE(within(standalone_scores(sketches, blocks, heads), expected,
                         score_bounds(queries, query_heads, keys, heads, kF32Share)))
          << "qjl.spv";
    }
  }

  /// The first sketch against the first `count` blocks.
  void check_mul_mv(const Sketcher& sketcher, int count, const Floats& expected) const {
    ASSERT_EQ(expected.size(), count);
    const Device& device = sketcher.device;
    const Bytes list = slice(blocks, 0, count * kBlockBytes);
    const Floats bounds =
        score_bounds({queries.at(0)}, 1, slice(keys, 0, count), 1, packed_share(device));
    for (const int copies : kCopies) {
      const Floats found = sketcher.mul_mv(
          upload(device, {kSketchDim}, slice(sketches, 0, kSketchDim)),
          upload(device, {count * copies, kBlockBytes}, repeated(list, list.size(), copies)));
      EXPECT_TRUE(within(found, repeated(expected, count, copies), repeated(bounds, count, copies)))
          << copies << " copies";
    }
  }

  int heads, tokens;
  Bytes blocks;
  Floats sketches, queries, keys;
};

void check_projection(const Field& file, const Floats& matrix) {
  EXPECT_TRUE(same_bits(slice(matrix, 0, kSampled), file["projection_head"].floats()));
  EXPECT_TRUE(same_bits(slice(matrix, matrix.size() - kSampled, kSampled),
                        file["projection_tail"].floats()));
  EXPECT_TRUE(same_bits(sha256(bytes_of(matrix)), file["projection_sha256"].bytes()));
}

void check_cache(const Field& file, const Device& device) {
  file["origin"].ignore();
  expect_dims(file);
  const Floats matrix = make_projection(file["seed"].seed());
  check_projection(file, matrix);
  const Sketcher sketcher(device, matrix);

  const int heads = file["n_kv_heads"].integer();
  const int tokens = file["n_tokens"].integer();
  const Floats k = file["k"].floats();
  const Floats q = file["q"].floats();
  const Bytes blocks = file["blocks"].bytes();
  const Floats sketches = file["q_sketch"].floats();
  ASSERT_EQ(blocks.size(), heads * tokens * kBlockBytes);
  EXPECT_EQ(norm_bits(blocks), file["norm_bf16"].integers());
  EXPECT_TRUE(rows_within(sketcher.sketch(upload(device, {file["n_heads"].integer(), kKeyDim}, q)),
                          sketches, kSketchDim, kF32Share));

  const Bytes first_head = slice(blocks, 0, tokens * kBlockBytes);
  const Floats rows = file["get_rows"].floats();
  for (const int copies : kCopies) {
    const Array encoded = sketcher.encode(
        upload(device, {heads, tokens * copies, kKeyDim}, repeated(k, tokens * kKeyDim, copies)));
    EXPECT_TRUE(same_bits(encoded.get<std::byte>(), repeated(blocks, first_head.size(), copies)));
    const Floats decoded = sketcher.get_rows(upload(
        device, {tokens * copies, kBlockBytes}, repeated(first_head, first_head.size(), copies)));
    EXPECT_TRUE(rows_within(decoded, repeated(rows, rows.size(), copies), kKeyDim, kF32Share));
  }

  const Scoring scoring{heads, tokens, blocks, sketches, lengths(q, kKeyDim), lengths(k, kKeyDim)};
  scoring.check_scores(sketcher, file["scores"].floats());
  scoring.check_mul_mv(sketcher, heads * tokens, file["mul_mv"].floats());
  EXPECT_THAT(file.unread(), IsEmpty());
}

class QjlVectors : public WithVectorsOnDevice {};

GODWIT_ON_EVERY_DEVICE(QjlVectors);

TEST_P(QjlVectors, FirstCache) { check_cache(Field::open("qjl_a.json"), device()); }
TEST_P(QjlVectors, SecondCache) { check_cache(Field::open("qjl_b.json"), device()); }

TEST_P(QjlVectors, Projection) {
  const Field file = Field::open("qjl_projection.json");
  file["origin"].ignore();
  expect_dims(file);
  EXPECT_TRUE(
      same_bits(bytes_of(make_projection(file["seed"].seed())), file["rows_f32_hex"].bytes()));
  EXPECT_THAT(file.unread(), IsEmpty());
}

TEST_P(QjlVectors, PublishedFixture) {
  const Field file = Field::open("qjl_upstream_fixture.json");
  EXPECT_EQ(file["kernel"].text(), "qjl");
  EXPECT_EQ(file["block_bytes"].integer(), kBlockBytes);
  expect_dims(file);

  Scoring scoring{.heads = file["n_kv_heads"].integer(),
                  .tokens = file["n_tokens"].integer(),
                  .sketches = file["q_sketch"].floats()};
  for (const int64_t byte : file["k_blocks"].integers()) {
    ASSERT_TRUE(byte >= 0 && byte <= 0xff) << byte;
    scoring.blocks.push_back(std::byte(byte));
  }
  ASSERT_EQ(scoring.blocks.size(), scoring.heads * scoring.tokens * kBlockBytes);
  ASSERT_EQ(scoring.sketches.size(), file["n_heads"].integer() * kSketchDim);
  // The file has neither keys nor queries, but a sketch is about 16 times as long as its query.
  scoring.queries = lengths(scoring.sketches, kSketchDim);
  for (float& length : scoring.queries) length /= std::sqrt(float{kSketchDim});
  for (const int64_t bits : norm_bits(scoring.blocks)) {
    scoring.keys.push_back(std::abs(bits_as<float>(static_cast<uint32_t>(bits << 16))));
  }

  const Sketcher sketcher(device());
  const Floats expected = file["expected_scores"].floats();
  scoring.check_scores(sketcher, expected);
  scoring.check_mul_mv(sketcher, scoring.tokens, slice(expected, 0, scoring.tokens));
  EXPECT_THAT(file.unread(), IsEmpty());
}

class QjlShader : public OnDevice {};

INSTANTIATE_TEST_SUITE_P(On, QjlShader, testing::Values("vulkan"),
                         [](const auto& /*instance*/) { return "vulkan_shader"; });

/// This needs no vectors. An odd count of blocks ends in the middle of a word.
TEST_P(QjlShader, ScoresAsTheReference) {
  constexpr int kHeads = 3, kQueryHeads = 6, kTokens = 37;
  const Sketcher plain(Device::reference());
  const Array k = Array(plain.device, DType::kF32, {kHeads, kTokens, kKeyDim}).randomize(1);
  const Array q = Array(plain.device, DType::kF32, {kQueryHeads, kKeyDim}).randomize(2);
  const Array blocks = plain.encode(k);
  const Floats sketches = plain.sketch(q);
  EXPECT_TRUE(
      within(standalone_scores(sketches, blocks.get<std::byte>(), kHeads),
             plain.scores(upload(plain.device, {kQueryHeads, kSketchDim}, sketches), blocks),
             score_bounds(lengths(q.floats(), kKeyDim), kQueryHeads, lengths(k.floats(), kKeyDim),
                          kHeads, kF32Share)));
}

}  // namespace
}  // namespace godwit::test
