// How weights lie on the device.
//
// A matrix is cut into strips of 16 rows, and a strip into tiles of 64 columns, padded with zeros.
// A tile is four A fragments (mma.cuh), so each lane owns 16 pairs of neighbouring weights, which
// it reads with whole 16-byte loads and decodes two at a time without leaving its registers.
// A quantised tile is its codes (packed_codes.cuh), then its scales (packed_scales.cuh). Tiles that
// share a block's units make up a span, which ends with those units. A strip has whole spans.
//
// Packed<F> gives, for format F:
//   kSpanTiles                          tiles that must be read together
//   tile_offset(tile)                   bytes from the start of the strip
//   Raw, load(strip, tile, lane)        a lane's share of a tile; the whole warp must call this
//   store(strip, tile, lane, source)    its inverse, from the weights as stored
//   exact(raw, pair)                    a pair without loss; shrunk_tile.cuh has them in bf16
#pragma once

#include <cstddef>

#include "backends/cuda/formats.cuh"
#include "backends/cuda/kernels.h"
#include "backends/cuda/mma.cuh"
#include "backends/cuda/packed_scales.cuh"

namespace godwit::cuda {

inline constexpr int kTileCols = 64;
inline constexpr int kTilePairs = 16;

/// Where a lane's pair lies in its tile.
__device__ inline int pair_row(int lane, int pair) { return lane / 4 + 8 * (pair % 2); }
__device__ inline int pair_col(int lane, int pair) { return pair / 2 * 8 + lane % 4 * 2; }

/// The stored weights behind one tile. A block is null outside the matrix.
template <class F>
struct TileSource {
  const typename F::Block* blocks;
  int64_t rows, cols, first_row, first_col;

  __device__ const typename F::Block* block(int row, int col) const {
    if (first_row + row >= rows || first_col + col >= cols) return nullptr;
    return blocks + (first_row + row) * ceil_div(cols, F::kWeights) +
           (first_col + col) / F::kWeights;
  }
  __device__ int index(int col) const { return (first_col + col) % F::kWeights; }
};

namespace packing {

template <class F, class CodesOfF, class ScalesOfF>
struct Quantized {
  using Codes = CodesOfF;
  using Scales = ScalesOfF;

  static constexpr int kSpanTiles = Scales::kSpanTiles;
  static constexpr int kTileBytes = Codes::kBytes + Scales::kTileBytes;

  struct Raw {
    Codes codes;
    Scales scales;
  };

  GODWIT_HOST_DEVICE static constexpr int tile_offset(int tile) {
    return tile * kTileBytes + unsigned(tile) / kSpanTiles * Scales::kSpanBytes;
  }
  __device__ static int span_offset(int tile) {
    return tile_offset(tile | (kSpanTiles - 1)) + kTileBytes;
  }

  __device__ static Scales load_scales(const std::byte* strip, int tile, int lane) {
    Scales scales;
    scales.load(strip + tile_offset(tile) + Codes::kBytes, strip + span_offset(tile), lane / 4);
    return scales;
  }

  __device__ static Raw load(const std::byte* strip, int tile, int lane) {
    Raw raw;
    raw.codes.load(strip + tile_offset(tile), lane);
    raw.scales = load_scales(strip, tile, lane);
    return raw;
  }

  __device__ static void store(std::byte* strip, int tile, int lane, const TileSource<F>& source) {
    Raw raw{};
#pragma unroll
    for (int pair = 0; pair < kTilePairs; ++pair) {
      const int col = pair_col(lane, pair);
      const auto* block = source.block(pair_row(lane, pair), col);
      if (!block) continue;
      raw.codes.set(pair, 0, *block, source.index(col));
      raw.codes.set(pair, 1, block[F::kWeights == 1], source.index(col + 1));
      if (pair_col(0, pair) % Scales::kGroup != 0) continue;
      raw.scales.set(pair % 2, pair_col(0, pair), *block, source.index(col));
    }
    raw.codes.store(strip + tile_offset(tile), lane);
    if (lane % 4 != 0) return;
    raw.scales.store(strip + tile_offset(tile) + Codes::kBytes,
                     tile % kSpanTiles == 0 ? strip + span_offset(tile) : nullptr, lane / 4);
  }

  __device__ static float2 exact(const Raw& raw, int pair) {
    const auto [scale, minimum] = raw.scales.at(pair % 2, pair_col(0, pair));
    const float unshift = 0x1p33f / (1 << Codes::shift(pair % 2));  // 2^133 is not a float
    const auto weight = [&](float tiny) {
      return scale * (tiny * 0x1p100f * unshift - Codes::kBias) - minimum;
    };
    const float2 codes = unpack_bf16(raw.codes[pair]);
    return {weight(codes.x), weight(codes.y)};
  }
};

/// An F32 tile starts with the BF16 tile that it rounds to, which is all that fast products use.
/// What rounding changed comes after that, as differences of the bits.
template <class F>
struct Plain {
  static constexpr int kSpanTiles = 1;
  static constexpr bool kIsWide = F::kType == WeightType::kF32;
  static constexpr uint32_t kQuietNan = 0x7fc00000;

  using Value = typename F::Block;
  using Raw = LaneWords<8 * sizeof(Value)>;

  GODWIT_HOST_DEVICE static constexpr int tile_offset(int tile) { return tile * Raw::kBytes; }

  __device__ static Raw load(const std::byte* strip, int tile, int lane) {
    Raw raw;
    raw.load(strip + tile_offset(tile), lane);
    return raw;
  }

  __device__ static void store(std::byte* strip, int tile, int lane, const TileSource<F>& source) {
    Raw raw{};
#pragma unroll
    for (int i = 0; i < 2 * kTilePairs; ++i) {
      const Value* value = source.block(pair_row(lane, i / 2), pair_col(lane, i / 2) + i % 2);
      if (!value) continue;
      uint32_t bits = bits_as<BitsOf<Value>>(*value);
      if constexpr (kIsWide) {
        if (isnan(*value)) bits = kQuietNan;  // or rounding might carry it to zero
        raw.words[kTilePairs + i / 2] |= (bits & 0xffff) << i % 2 * 16;
        bits = (bits + 0x8000) >> 16;
      }
      raw.words[i / 2] |= bits << i % 2 * 16;
    }
    raw.store(strip + tile_offset(tile), lane);
  }

  __device__ static float2 exact(const Raw& raw, int pair) {
    if constexpr (kIsWide) {
      const auto join = [&](int shift) {
        const auto rest = static_cast<int16_t>(raw.words[kTilePairs + pair] >> shift);
        return __uint_as_float((raw.words[pair] >> shift << 16) + rest);
      };
      return {join(0), join(16)};
    } else {
      return (F::kType == WeightType::kF16 ? unpack_f16 : unpack_bf16)(raw.words[pair]);
    }
  }
};

template <class F, int kBits, int kBias, class Scales = BlockScales<F>>
using Integers = Quantized<F, IntegerCodes<F, kBits, kBias>, Scales>;
template <class F, class Scales>
using Levels = Quantized<F, TableCodes<F>, Scales>;
template <class F>
using Entries = Quantized<F, GridCodes<F>, GroupScales<F, 4>>;
template <class F>
using Floats = Quantized<F, FloatCodes<F>, BlockScales<F, float>>;

inline constexpr bool kSigned = true;

using namespace format;

// One line per format. These are never called: their return types are the table.
Plain<F32> layout(F32);
Plain<F16> layout(F16);
Plain<BF16> layout(BF16);
Integers<Q8_0, 8, 128> layout(Q8_0);
Integers<Q5_0, 5, 16> layout(Q5_0);
Integers<Q5_1, 5, 0> layout(Q5_1);
Integers<Q4_0, 4, 8> layout(Q4_0);
Integers<Q4_1, 4, 0> layout(Q4_1);
Integers<Q2_0, 2, 1> layout(Q2_0);
Integers<Q6_K, 6, 32, GroupScales<Q6_K, 8, kSigned>> layout(Q6_K);
Integers<Q5_K, 5, 0, GroupScales<Q5_K, 6>> layout(Q5_K);
Integers<Q4_K, 4, 0, GroupScales<Q4_K, 6>> layout(Q4_K);
Integers<Q3_K, 3, 4, GroupScales<Q3_K, 6, kSigned>> layout(Q3_K);
Integers<Q2_K, 2, 0, GroupScales<Q2_K, 4>> layout(Q2_K);
Levels<IQ4_NL, BlockScales<IQ4_NL>> layout(IQ4_NL);
Levels<IQ4_XS, GroupScales<IQ4_XS, 8, kSigned>> layout(IQ4_XS);
Levels<MXFP4, BlockScales<MXFP4, PowerOfTwo>> layout(MXFP4);
Levels<NVFP4, GroupScales<NVFP4, 8>> layout(NVFP4);
// Looked up once, when it is packed. That takes 22% more room, and decodes as cheaply as Q4_K.
Quantized<IQ3_S, OddCodes<IQ3_S>, GroupScales<IQ3_S, 4>> layout(IQ3_S);
Entries<IQ3_XXS> layout(IQ3_XXS);
Entries<IQ2_S> layout(IQ2_S);
Entries<IQ2_XS> layout(IQ2_XS);
Entries<IQ2_XXS> layout(IQ2_XXS);
Entries<IQ1_M> layout(IQ1_M);
Entries<IQ1_S> layout(IQ1_S);
Floats<FP8> layout(FP8);
Floats<F8_E4M3> layout(F8_E4M3);

}  // namespace packing

template <class F>
using Packed = decltype(packing::layout(F{}));

/// A lane's pairs of a tile of any format, without loss. The whole warp must call this.
__device__ __forceinline__ void decode_exactly(WeightType type, const std::byte* strip, int tile,
                                               int lane, float2 (&pairs)[kTilePairs]) {
  with_format(type, [&]<class F>(F) {
    const auto raw = Packed<F>::load(strip, tile, lane);
#pragma unroll
    for (int pair = 0; pair < kTilePairs; ++pair) pairs[pair] = Packed<F>::exact(raw, pair);
  });
}

/// A packed matrix, or one for each expert.
struct Strips {
  const void* data = nullptr;
  const void* const* table = nullptr;
  WeightType type = WeightType::kF32;
  int rows = 0;
  int cols = 0;
  int spans = 0, span_tiles = 0, span_bytes = 0;

  Strips() = default;
  explicit Strips(const MatrixShape& shape)
      : type(shape.type), rows(static_cast<int>(shape.rows)), cols(static_cast<int>(shape.cols)) {
    with_format(type, [&]<class F>(F) {
      span_tiles = Packed<F>::kSpanTiles;
      span_bytes = Packed<F>::tile_offset(span_tiles);
      spans = ceil_div(tiles(), span_tiles);
    });
  }
  Strips(const Weight& weight) : Strips(MatrixShape(weight)) { data = weight.data; }
  Strips(const ExpertWeights& experts) : Strips(MatrixShape(experts)) { table = experts.table; }

  GODWIT_HOST_DEVICE int count() const { return ceil_div(rows, kStripRows); }
  GODWIT_HOST_DEVICE int tiles() const { return ceil_div(cols, kTileCols); }
  GODWIT_HOST_DEVICE int padded_tiles() const { return spans * span_tiles; }
  GODWIT_HOST_DEVICE int strip_bytes() const { return spans * span_bytes; }

  __device__ const std::byte* strip(int index, int expert = 0) const {
    const void* matrix = table ? table[expert] : data;
    __builtin_assume(__isGlobal(matrix));
    return static_cast<const std::byte*>(matrix) + int64_t{index} * strip_bytes();
  }
};

}  // namespace godwit::cuda
