// How a tile keeps the scales of rows g and g + 8, which four lanes read: see packed.cuh.
//
// Each kind of scales gives:
//   kSpanTiles, kGroup            tiles that have units in common, and columns that have a scale
//   kTileBytes, kSpanBytes        what lies after each tile's codes, and after a span's tiles
//   load(tile, span, g), store(tile, span, g)
//   set(half, col, block, i)      takes the scale of weight i of a stored block
//   at(half, col)                 `half` picks the row, and `col` counts from the tile's start
#pragma once

#include "backends/cuda/packed_codes.cuh"

namespace godwit::cuda::packing {

/// A weight is scale * code - minimum.
struct Affine {
  float scale, minimum;
};

/// kCount fields of kBits for each g, read with as few loads as their size allows.
template <int kCount, int kBits>
class RowFields {
  static constexpr int kRowBytes = kCount * kBits / 8;
  using Word = std::conditional_t<kRowBytes % 4 == 0, uint32_t, uint16_t>;
  static constexpr int kWordBits = 8 * sizeof(Word);

 public:
  static constexpr int kBytes = 8 * kRowBytes;
  static_assert(kBytes % 16 == 0, "tiles are copied and read 16 bytes at a time");

  __device__ void load(const std::byte* from, int g) {
    row_ = reinterpret_cast<const Row*>(from)[g];
  }
  __device__ void store(std::byte* to, int g) const { reinterpret_cast<Row*>(to)[g] = row_; }

  __device__ uint32_t operator[](int index) const {
    const int word = index * kBits / kWordBits;
    const int first = index * kBits % kWordBits;
    uint32_t bits = row_.words[word] >> first;
    if (first + kBits > kWordBits) bits |= row_.words[word + 1] << (kWordBits - first);
    return bits & kMask;
  }

  __device__ void set(int index, uint32_t value) {
    const int word = index * kBits / kWordBits;
    const int first = index * kBits % kWordBits;
    row_.words[word] |= (value & kMask) << first;
    if (first + kBits > kWordBits) row_.words[word + 1] |= (value & kMask) >> (kWordBits - first);
  }

 private:
  static constexpr uint32_t kMask = ~0u >> (32 - kBits);

  struct alignas(kRowBytes & -kRowBytes) Row {
    Word words[kRowBytes / sizeof(Word)];
  };

  Row row_;
};

/// An unsigned integer as large as T.
template <class T>
using BitsOf = std::conditional_t<sizeof(T) == 1, uint8_t,
                                  std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>>;

/// RowFields that hold floats of type T.
template <class T, int kCount>
struct RowFloats : RowFields<kCount, 8 * sizeof(T)> {
  __device__ float at(int index) const {
    return float(bits_as<T>(static_cast<BitsOf<T>>((*this)[index])));
  }
  __device__ void put(int index, T value) { this->set(index, bits_as<BitsOf<T>>(value)); }
};

/// For formats whose blocks have one scale, of type Unit.
template <class F, class Unit = Half>
struct BlockScales {
  static constexpr int kSpanTiles = 1;
  static constexpr int kGroup = F::kWeights == 32 ? 32 : 64;
  static constexpr bool kHasMinimum = requires(typename F::Block block) { block.origin; };
  static constexpr int kCount = 2 * 64 / kGroup;

  RowFloats<Unit, kHasMinimum ? 2 * kCount : kCount> units;

  static constexpr int kTileBytes = decltype(units)::kBytes;
  static constexpr int kSpanBytes = 0;

  __device__ void load(const std::byte* tile, const std::byte* /*span*/, int g) {
    units.load(tile, g);
  }
  __device__ void store(std::byte* tile, std::byte* /*span*/, int g) const { units.store(tile, g); }

  __device__ void set(int half, int col, const typename F::Block& block, int /*i*/) {
    const int index = (half * 64 + col) / kGroup;
    if constexpr (F::kWeights == 1) {
      units.put(index, 1);
    } else {
      units.put(index, block.d);
    }
    if constexpr (kHasMinimum) units.put(kCount + index, F::minimum_unit(block));
  }

  __device__ Affine at(int half, int col) const {
    const int index = (half * 64 + col) / kGroup;
    return {units.at(index), kHasMinimum ? units.at(kCount + index) : 0};
  }
};

/// For formats whose blocks have a unit, and whose groups have multiples of it in kBits.
template <class F, int kBits, bool kSigned = false>
struct GroupScales {
  using Block = typename F::Block;
  using Multiple = decltype(F::scale_code(Block{}, 0));

  static constexpr int kSpanTiles = F::kWeights / 64;
  static constexpr int kGroup = F::kGroup;
  static constexpr bool kHasMinimum = F::kHasMinimum;
  static constexpr int kCount = 2 * 64 / kGroup;

  RowFields<kHasMinimum ? 2 * kCount : kCount, kBits> multiples;
  RowFloats<decltype(F::unit(Block{})), kHasMinimum ? 4 : 2> units;

  static constexpr int kTileBytes = decltype(multiples)::kBytes;
  static constexpr int kSpanBytes = decltype(units)::kBytes;

  __device__ void load(const std::byte* tile, const std::byte* span, int g) {
    multiples.load(tile, g);
    units.load(span, g);
  }
  /// `span` is null for all but a span's first tile, since the others may be padding.
  __device__ void store(std::byte* tile, std::byte* span, int g) const {
    multiples.store(tile, g);
    if (span) units.store(span, g);
  }

  __device__ void set(int half, int col, const Block& block, int i) {
    const int index = (half * 64 + col) / kGroup;
    multiples.set(index, bits_as<BitsOf<Multiple>>(F::scale_code(block, i / kGroup)));
    units.put(half, F::unit(block));
    if constexpr (kHasMinimum) {
      multiples.set(kCount + index, F::minimum_code(block, i / kGroup));
      units.put(2 + half, F::minimum_unit(block));
    }
  }

  __device__ Affine at(int half, int col) const {
    const int index = (half * 64 + col) / kGroup;
    return {units.at(half) * multiple(index) * F::kScaleStep,
            kHasMinimum ? units.at(2 + half) * multiple(kCount + index) : 0};
  }

 private:
  __device__ float multiple(int index) const {
    const uint32_t bits = multiples[index];
    if constexpr (std::is_same_v<Multiple, format::E4M3>) {
      return __uint_as_float(widen_e4m3(bits << 24)) * 0x1p120f;
    } else if constexpr (kSigned) {
      return float(int(bits << (32 - kBits)) >> (32 - kBits));
    } else if constexpr (F::kScaleBias != 0) {
      return float(bits) + F::kScaleBias;
    } else {
      return float(bits);
    }
  }
};

}  // namespace godwit::cuda::packing
