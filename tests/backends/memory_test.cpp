// What a back end does besides its ops: packing weights, drawing random ones, and copying.
#include <array>
#include <cstring>

#include "backends/suite.h"
#include "core/thread_pool.h"

namespace godwit::test {

TEST_P(Ops, PackRandomPacksTheHostsRandomMatrix) {
  ThreadPool pool(1);
  for (const WeightType type : formats()) {
    const MatrixShape shape{type, Rig::kVocabulary, 768};
    const RandomWeights random{.seed = 7, .deviation = 0.02f};
    const Buffer packed = backend_->allocate(backend_->packed_bytes(shape));
    const auto rows = [&] {
      return observe({{GetParam().phase, {{0, 0, 300}}}}, [&](Rig& rig) {
        const Tensor out = rig.f32_output("out", static_cast<int>(shape.cols), kExact);
        return std::vector<Op>{Embed{rig.table(), {shape, packed.get()}, out}};
      });
    };
    backend_->pack_random(shape, random, packed.get());
    const Observations made = rows();
    backend_->pack(random_matrix(shape, random, pool), packed.get());
    EXPECT_EQ(exact_differences(made, rows()), "") << type_name(type);
  }
}

TEST_P(Ops, PackRandomAgreesWithPackInAllFormats) {
  ThreadPool pool(1);
  for (const WeightType type : kWeightTypes) {
    const MatrixShape shape{type, 16, 256};
    const RandomWeights random{.seed = 3, .deviation = 0.02f};
    const Buffer packed = backend_->allocate(backend_->packed_bytes(shape));
    std::string found(backend_->packed_bytes(shape), '\0');
    std::string expected = found;
    backend_->upload(packed.get(), found.data(), found.size());
    backend_->pack_random(shape, random, packed.get());
    backend_->download(found.data(), packed.get(), found.size());
    backend_->pack(random_matrix(shape, random, pool), packed.get());
    backend_->download(expected.data(), packed.get(), expected.size());
    EXPECT_TRUE(found == expected) << type_name(type);
  }
}

TEST_P(Ops, WeightsKeepAboutTheirSize) {
  for (const WeightType type : kWeightTypes) {
    const MatrixShape shape{type, 16, 256};
    EXPECT_GE(backend_->packed_bytes(shape), shape.bytes()) << type_name(type);
    EXPECT_LE(backend_->packed_bytes(shape), shape.bytes() * 5 / 4) << type_name(type);
  }
}

TEST_P(Ops, PackAllPacksEachMatrix) {
  // On a GPU the third is cut in two, and shares its trips with its neighbours.
  const int long_rows = backend_->is_host() || is_emulated() ? 32 : 4112;
  const MatrixShape shapes[] = {
      {kQ8_0, 16, 64}, {kQ4_0, 48, 192}, {kF32, long_rows, 4096}, {kBF16, 32, 64}};
  const RandomWeights random{.seed = 5, .deviation = 0.02f};
  ThreadPool pool(2);
  std::vector<Buffer> buffers;
  std::vector<Placement> placements;
  for (const MatrixShape& shape : shapes) {
    buffers.push_back(backend_->allocate(backend_->packed_bytes(shape)));
    placements.push_back({random_matrix(shape, random, pool), buffers.back().get()});
  }
  backend_->pack_all(placements, pool);
  for (const auto& [matrix, to] : placements) {
    std::string found(backend_->packed_bytes(matrix), '\0');
    std::string expected = found;
    backend_->download(found.data(), to, found.size());
    backend_->pack_random(matrix, random, to);
    backend_->download(expected.data(), to, expected.size());
    EXPECT_TRUE(found == expected) << type_name(matrix.type);
  }
}

TEST_P(Ops, FillRandomWritesTheHostsRandomMatrix) {
  ThreadPool pool(1);
  for (const WeightType type : formats()) {
    const MatrixShape shape{type, 301, std::max(block_weights(type), 160)};
    const RandomWeights random{.seed = 11, .deviation = 0.5f};
    const Buffer pinned = backend_->allocate_pinned(shape.bytes());
    backend_->fill_random(shape, random, pinned.get());
    std::byte waited{};
    backend_->download(&waited, backend_->allocate(1).get(), 1);
    const StoredMatrix expected = random_matrix(shape, random, pool);
    EXPECT_EQ(memcmp(pinned.get(), expected.data, shape.bytes()), 0) << type_name(type);
  }
}

TEST_P(Ops, CopiesManyRangesAtOnce) {
  constexpr size_t kBytes = 1 << 20;
  const Buffer from = backend_->allocate_pinned(kBytes);
  const Buffer device = backend_->allocate(kBytes);
  const Buffer to = backend_->allocate_pinned(kBytes);
  for (size_t i = 0; i < kBytes; ++i) from.get()[i] = static_cast<std::byte>(hash64(1, i));
  const auto copy = [&](const Buffer& target, const Buffer& source, std::vector<size_t> sizes) {
    std::vector<Transfer> transfers;
    for (size_t at = 0; at < kBytes; at += transfers.back().bytes) {
      const size_t bytes = std::min(sizes[transfers.size() % sizes.size()], kBytes - at);
      transfers.push_back({target.get() + at, source.get() + at, bytes});
    }
    backend_->copy_all(transfers);
  };
  copy(device, from, {200000, 16, 0, 7, 70001, 8});
  copy(to, device, {48, 100, 12});
  EXPECT_EQ(std::memcmp(to.get(), from.get(), kBytes), 0);
}

TEST_P(Ops, KernelsReachALargePinnedBuffer) {
  // CUDA pins this much in another way.
  constexpr size_t kBytes = (size_t{1} << 30) + 100;
  constexpr size_t kPiece = 64;
  if (backend_->is_host() || is_emulated() || kBytes > backend_->largest_allocation() ||
      GetParam().precision == Precision::kF32 || GetParam().phase == Phase::kPrefill) {
    GTEST_SKIP() << "one setting of a GPU is enough";
  }
  const Buffer pinned = backend_->allocate_pinned(kBytes);
  const Buffer device = backend_->allocate(kPiece);
  std::byte* const last = pinned.get() + kBytes - kPiece;
  std::memset(pinned.get(), 7, kPiece);
  backend_->copy_all(std::array{Transfer{device.get(), pinned.get(), kPiece}});
  backend_->copy_all(std::array{Transfer{last, device.get(), kPiece}});
  EXPECT_EQ(std::memcmp(last, pinned.get(), kPiece), 0);
}

}  // namespace godwit::test
