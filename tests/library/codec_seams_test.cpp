// Inputs that fall where the codecs' GPU kernels change from one method to another.
#include <cmath>

#include "library/codec_rig.h"

namespace godwit::test {
namespace {

using enum DType;

class CodecSeams : public OnDevice {};

GODWIT_ON_EVERY_DEVICE(CodecSeams);

/// With 66 heads, an H100 lengthens its spans after 4,096 tokens. All 20 rows take one kernel, and
/// fewer take two.
TEST_P(CodecSeams, RowsKeepTheirBitsWhereSpansLengthen) {
  if (!GetParam().starts_with("cuda")) GTEST_SKIP() << "only CUDA's spans depend on the row";
  constexpr int kHeads = 66, kQueryHeads = 132, kDim = 32, kRows = 20, kTokens = 4106;
  const PackedLayer layer(device(), {kHeads, kTokens, kDim});
  for (int seed = 0; const turboquant::Side side : kSides) {
    layer.encode(side, Array(device(), kF32, {kTokens, kHeads, kDim}).randomize(++seed));
  }
  const Array q = Array(device(), kF32, {kRows, kQueryHeads, kDim}).randomize(3);
  const Floats whole = layer.attend({.q = q, .tokens = kTokens});
  const Device cpu = Device::cpu();
  EXPECT_TRUE(rows_within(whole,
                          layer.copy_to(cpu).attend({.q = q.copy_to(cpu), .tokens = kTokens}), kDim,
                          2 * packed_share(device())));
  for (const int chunk : {1, 4, 7}) {
    Floats pieces;
    for (int row = 0; row < kRows; row += chunk) {
      const int end = std::min(kRows, row + chunk);
      const Floats piece =
          layer.attend({.q = part_of(q, row, end - row), .tokens = kTokens - kRows + end});
      pieces.insert(pieces.end(), piece.begin(), piece.end());
    }
    EXPECT_TRUE(same_bits(pieces, whole)) << "chunks of " << chunk;
  }
}

/// On cooperative matrices, Vulkan's spans lengthen after 16,384 tokens. These rows lie on both
/// sides.
TEST_P(CodecSeams, RowsKeepTheirBitsWhereShortSpansEnd) {
  constexpr int kQueryHeads = 3, kDim = 128, kRows = 5, kTokens = 16386;
  const Device cpu = Device::cpu();
  const PackedLayer plain(cpu, {1, kTokens, kDim});
  for (int seed = 0; const turboquant::Side side : kSides) {
    plain.encode(side, Array(cpu, kF32, {kTokens, 1, kDim}).randomize(++seed));
  }
  const PackedLayer layer = plain.copy_to(device());
  const Array q = Array(device(), kF32, {kRows, kQueryHeads, kDim}).randomize(3);
  const Floats whole = layer.attend({.q = q, .tokens = kTokens});
  EXPECT_TRUE(rows_within(whole, plain.attend({.q = q.copy_to(cpu), .tokens = kTokens}), kDim,
                          2 * packed_share(device())));
  for (int row = 0; row < kRows; ++row) {
    const Floats alone =
        layer.attend({.q = part_of(q, row, 1), .tokens = kTokens - kRows + row + 1});
    EXPECT_TRUE(same_bits(alone, slice(whole, row * alone.size(), alone.size()))) << "row " << row;
  }
}

/// Where the count of tokens is read on the device, Vulkan takes at most 16 of these rows at a
/// time. Only some of them see the span that starts at token 1,024.
TEST_P(CodecSeams, RowsKeepTheirBitsInALargeCache) {
  constexpr int kQueryHeads = 16, kDim = 128, kRows = 17, kTokens = 1030, kCapacity = 1 << 18;
  const PackedLayer layer(device(), {1, kCapacity, kDim});
  for (int seed = 0; const turboquant::Side side : kSides) {
    layer.encode(side, Array(device(), kF32, {kTokens, 1, kDim}).randomize(++seed));
  }
  const Array q = Array(device(), kF32, {kRows, kQueryHeads, kDim}).randomize(3);
  const Array count = Array(device(), kI32, {1}).set(std::vector{kTokens});
  const Scalar on_device = Scalar::at(static_cast<const int32_t*>(count.view().data));
  EXPECT_TRUE(same_bits(layer.attend({.q = q, .tokens = on_device}),
                        layer.attend({.q = q, .tokens = kTokens})));
}

/// A Vulkan device may flush subnormal numbers, and these products are among them or vanish.
TEST_P(CodecSeams, QjlEncodesUnderATinyProjectionAsTheReference) {
  Floats projection = qjl::make_projection();
  for (int i = 0; float& entry : projection) entry = std::ldexp(entry, -115 - i++ % 32);
  const Sketcher plain(Device::reference(), projection);
  const Array keys = Array(plain.device, kF32, {1, 5, qjl::kKeyDim}).randomize(1, 0x1p-6f);
  EXPECT_TRUE(
      same_bits(Sketcher(device(), projection).encode(keys.copy_to(device())).get<std::byte>(),
                plain.encode(keys).get<std::byte>()));
}

/// Each key is nearly orthogonal to one column, so that rounding decides that sign.
TEST_P(CodecSeams, QjlEncodesNearTiesAsTheReference) {
  using qjl::kKeyDim, qjl::kSketchDim;
  constexpr int kKeys = 300;
  const Floats projection = qjl::make_projection();
  Floats k = normal_draws(1, kKeys * kKeyDim);
  for (int key = 0; key < kKeys; ++key) {
    const auto column = [&](int i) { return projection[i * kSketchDim + key % kSketchDim]; };
    double product = 0;
    double squares = 0;
    for (int i = 0; i < kKeyDim; ++i) {
      product += double{k[key * kKeyDim + i]} * column(i);
      squares += double{column(i)} * column(i);
    }
    product -= std::ldexp(1.0, -(key % 25));
    for (int i = 0; i < kKeyDim; ++i) k[key * kKeyDim + i] -= float(product / squares) * column(i);
  }
  const Sketcher plain(Device::reference());
  for (const DType type : kFloatTypes) {
    const Array keys = upload(plain.device, {1, kKeys, kKeyDim}, k, type);
    EXPECT_TRUE(same_bits(Sketcher(device()).encode(keys.copy_to(device())).get<std::byte>(),
                          plain.encode(keys).get<std::byte>()));
  }
}

}  // namespace
}  // namespace godwit::test
