// How a lane keeps the codes of its 16 pairs of weights: see packed.cuh.
//
// The bf16 whose bits are a byte n is n 2^-133: zero, the subnormals and the first binade are
// evenly spaced. So a masked code is already a float. Each kind of codes gives:
//   kBytes, load(from, lane), store(to, lane)
//   set(pair, side, block, i)     takes weight i of a stored block
//   operator[](pair)              two bf16, each (code + kBias) 2^(shift(pair % 2) - 133)
// kBias is zero or a power of two, so that its product with a scale is exact.
#pragma once

#include <array>
#include <bit>
#include <cstddef>

#include "backends/cuda/device.cuh"
#include "formats/weight_formats.h"

namespace godwit::cuda::packing {

inline constexpr uint32_t kBothSides = 0x00010001;

/// (value & mask) | merged, in one instruction even if two of them are constants.
__device__ inline uint32_t mask_and_merge(uint32_t value, uint32_t mask, uint32_t merged) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(value) : "r"(mask), "r"(merged));
  return value;
}

/// A lane's words. Each four lie together, and then the rest, so that a warp's loads are dense.
template <int kWords>
struct LaneWords {
  static constexpr int kBytes = kWords * kWarp * 4;
  static constexpr int kRest = kWords % 4;
  static constexpr int kWhole = kWords - kRest;

  uint32_t words[kWords];

  __device__ void load(const std::byte* from, int lane) {
#pragma unroll
    for (int i = 0; i < kWhole; i += 4) {
      const uint4 v = reinterpret_cast<const uint4*>(from)[i / 4 * kWarp + lane];
      words[i] = v.x, words[i + 1] = v.y, words[i + 2] = v.z, words[i + 3] = v.w;
    }
    if constexpr (kRest == 2) {
      const uint2 v = *reinterpret_cast<const uint2*>(from + 4 * place(kWhole, lane));
      words[kWhole] = v.x, words[kWhole + 1] = v.y;
    } else {
#pragma unroll
      for (int i = kWhole; i < kWords; ++i) {
        words[i] = reinterpret_cast<const uint32_t*>(from)[place(i, lane)];
      }
    }
  }

  __device__ void store(std::byte* to, int lane) const {
#pragma unroll
    for (int i = 0; i < kWords; ++i) reinterpret_cast<uint32_t*>(to)[place(i, lane)] = words[i];
  }

 private:
  __device__ static int place(int i, int lane) {
    return i / 4 * 4 * kWarp + lane * (i < kWhole ? 4 : kRest) + i % 4;
  }
};

/// kBits of each of a lane's 32 weights. The words' low halves hold the pairs' first sides one
/// after another, and their high halves the second sides.
template <int kBits>
struct BitPlane : LaneWords<kBits> {
  static constexpr uint32_t kMask = (1u << kBits) - 1;

  /// The word that has the pair's fields at bits 0 and 16, with other bits above each.
  __device__ uint32_t lowered(int pair) const {
    return this->words[pair * kBits / 16] >> pair * kBits % 16;
  }

  __device__ uint32_t fields(int pair) const {
    const int fitting = 16 - pair * kBits % 16;
    if (fitting >= kBits) return lowered(pair) & kMask * kBothSides;
    const uint32_t low = (1u << fitting) - 1;
    return mask_and_merge(this->words[pair * kBits / 16 + 1] << fitting, (kMask - low) * kBothSides,
                          lowered(pair) & low * kBothSides);
  }

  __device__ void insert(int pair, int side, uint32_t value) {
    const int word = pair * kBits / 16;
    const int first = pair * kBits % 16;
    const uint32_t bits = (value & kMask) << first;
    this->words[word] |= (bits & 0xffff) << 16 * side;
    if (first + kBits > 16) this->words[word + 1] |= bits >> 16 << 16 * side;
  }
};

/// Integers from -kOffset up.
template <class F, int kBits, int kOffset = 0>
struct IntegerCodes : BitPlane<kBits> {
  static constexpr int kBias = kOffset;
  /// Where two fields fit in a byte, the odd pair's stay where they are.
  static constexpr bool kShareBytes = kBits == 2 || kBits == 4;

  static constexpr int shift(int half) { return kShareBytes ? half * kBits : 0; }

  __device__ uint32_t operator[](int pair) const {
    if constexpr (kShareBytes) {
      return this->lowered(pair & ~1) & this->kMask * kBothSides << shift(pair % 2);
    } else if constexpr (kBits == 8) {
      return __byte_perm(this->words[pair / 2], 0, pair % 2 ? 0x4341 : 0x4240);
    } else {
      return this->fields(pair);
    }
  }

  __device__ void set(int pair, int side, const typename F::Block& block, int i) {
    this->insert(pair, side, F::code(block, i) + kBias);
  }
};

/// The odd integers from -15 to 15, without their lowest bit.
template <class F>
struct OddCodes : BitPlane<4> {
  static constexpr int kBias = 16;

  static constexpr int shift(int /*half*/) { return 3; }

  __device__ uint32_t operator[](int pair) const {
    const uint32_t upper_nibbles = pair % 4 == 0 ? words[pair / 4] << 4 : lowered(pair - 1);
    return mask_and_merge(upper_nibbles, 0xf0 * kBothSides, 0x08 * kBothSides);
  }

  __device__ void set(int pair, int side, const typename F::Block& block, int i) {
    insert(pair, side, (F::code(block, i) + kBias) / 2);
  }
};

/// The E4M3 in the upper byte of each half, as bf16 and times 2^-120.
__device__ inline uint32_t widen_e4m3(uint32_t bytes) {
  return mask_and_merge(bytes >> 4, 0x07f0 * kBothSides, bytes & 0x8000 * kBothSides);
}

/// E4M3 floats.
template <class F>
struct FloatCodes : BitPlane<8> {
  static constexpr int kBias = 0;

  static constexpr int shift(int /*half*/) { return 13; }

  __device__ uint32_t operator[](int pair) const {
    return widen_e4m3(words[pair / 2] << (pair % 2 ? 0 : 8));
  }

  __device__ void set(int pair, int side, const typename F::Block& block, int i) {
    if constexpr (F::kWeights == 1) {
      insert(pair, side, block.bits);
    } else {
      insert(pair, side, block.values[i].bits);
    }
  }
};

/// Nibbles, in the order of the weights, that pick among F's 16 levels.
template <class F>
struct TableCodes : LaneWords<4> {
  /// Whether the levels need all eight bits. They then ascend, and a nibble is kept with its lowest
  /// bit on top: the other three pick an odd level, and that one whether to step down from it.
  static constexpr bool kWide = static_cast<int8_t>(F::kLowLevels) < -64;
  static constexpr int kBias = kWide ? 128 : 64;

  static constexpr int shift(int /*half*/) { return 0; }

  __device__ uint32_t operator[](int pair) const {
    const uint32_t word = words[pair / 4];
    const auto pick_four = [pair](uint64_t bytes, uint32_t nibbles) {
      return pick(bytes, pair / 2 % 2 ? __byte_perm(nibbles, 0, 0x32) : nibbles);
    };
    uint32_t four;
    if constexpr (kWide) {
      constexpr uint64_t kOdd = biased_levels(1, 2);
      constexpr uint64_t kSteps = kOdd - biased_levels(0, 2);
      static_assert((kSteps & 0x8080808080808080) == 0);
      four = pick_four(kOdd, word & 0x77777777) - pick_four(kSteps, word);
    } else {
      constexpr uint64_t kLow = biased_levels(0, 1);
      constexpr uint64_t kHigh = biased_levels(8, 1);
      four = pick_four(kLow, word) | pick_four(kHigh, word ^ 0x88888888);
    }
    return __byte_perm(four, 0, pair % 2 ? 0x4342 : 0x4140);
  }

  __device__ void set(int pair, int side, const typename F::Block& block, int i) {
    const uint32_t nibble = F::nibble(block, i);
    const uint32_t kept = kWide ? nibble / 2 + nibble % 2 * 8 : nibble;
    words[pair / 4] |= kept << (pair % 4 * 8 + side * 4);
  }

 private:
  static constexpr uint64_t biased_levels(int first, int step) {
    uint64_t bytes = 0;
    for (int i = 0, nibble = first; i < 8; ++i, nibble += step) {
      const uint64_t levels = nibble < 8 ? F::kLowLevels : F::kHighLevels;
      bytes |= uint64_t(static_cast<int8_t>(levels >> nibble % 8 * 8) + kBias) << 8 * i;
    }
    return bytes;
  }

  /// A byte for each of the four lowest nibbles. One of 8 or more asks for a byte's sign, so zero.
  __device__ static uint32_t pick(uint64_t bytes, uint32_t nibbles) {
    // Blocks are flat, so z is zero. It stops ptxas copying the constant again for each use.
    asm("prmt.b32 %0, %1, %2, %0;"
        : "+r"(nibbles)
        : "r"(static_cast<uint32_t>(bytes) + threadIdx.z), "r"(static_cast<uint32_t>(bytes >> 32)));
    return nibbles;
  }
};

/// Entries of F's grid, which load() turns into TableCodes. Eight weights in a row are one pair in
/// each of four lanes. So lane t of the four looks up the eights of pairs t, t + 4, t + 8 and
/// t + 12, and deals out their bytes. The whole warp must call load().
template <class F>
class GridCodes : public TableCodes<F> {
  static constexpr int kEntries = std::size(F::kGrid);
  static constexpr int kEntriesInEight = 8 / F::kEntryWeights;
  static constexpr bool kHasFlipWord = !F::kFlipsWholeEntries;

  /// What four entries' numbers have beyond a byte. A flip of the whole entry is its highest bit.
  using HighBits = std::conditional_t<F::kFlipsWholeEntries, uint16_t, uint8_t>;
  static constexpr int kHighBits = kEntries > 256 ? 2 * sizeof(HighBits) : 0;

  /// The low bytes of the entries' numbers, then the flips of the lane's own weights.
  using Words = LaneWords<kEntriesInEight + kHasFlipWord>;

 public:
  static constexpr int kBytes = Words::kBytes + kWarp * kHighBits / 2;

  __device__ void load(const std::byte* from, int lane) {
    stored_.load(from, lane);
    high_ = kHighBits > 0 ? reinterpret_cast<const HighBits*>(from + Words::kBytes)[lane] : 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      uint32_t word = look_up(i);
      word = __byte_perm(word, __shfl_xor_sync(kAllLanes, word, 1), lane & 1 ? 0x3715 : 0x6240);
      word = __byte_perm(word, __shfl_xor_sync(kAllLanes, word, 2), lane & 2 ? 0x3276 : 0x5410);
      if constexpr (kHasFlipWord) {
        word = mask_and_merge(stored_.words[kEntriesInEight] << i, 0x88888888, word);
      }
      this->words[i] = word;
    }
  }

  __device__ void store(std::byte* to, int lane) const {
    stored_.store(to, lane);
    if constexpr (kHighBits > 0) reinterpret_cast<HighBits*>(to + Words::kBytes)[lane] = high_;
  }

  __device__ void set(int pair, int side, const typename F::Block& block, int i) {
    const uint32_t flip = F::flips(block, i / 8) >> i % 8 & 1;
    if constexpr (kHasFlipWord) {
      stored_.words[kEntriesInEight] |= flip << (pair % 4 * 8 + side * 4 + 3 - pair / 4);
    }
    if (side > 0 || i % 8 / 2 != pair % 4) return;
#pragma unroll
    for (int j = 0; j < kEntriesInEight; ++j) {
      const uint32_t entry = F::entry(block, i / 8 * kEntriesInEight + j);
      stored_.words[j] |= (entry & 255) << pair / 4 * 8;
      high_ |= (entry >> 8 | (kHasFlipWord ? 0 : flip << 3)) << pair / 4 * kHighBits;
    }
  }

 private:
  using Entry = std::conditional_t<F::kEntryWeights == 8, uint32_t, uint16_t>;

  /// The grid with each entry's nibbles in the order of its weights.
  static constexpr std::array<Entry, kEntries> in_order() {
    std::array<Entry, kEntries> grid{};
    for (int i = 0; i < kEntries; ++i) {
      for (int j = 0; j < F::kEntryWeights; ++j) {
        grid[i] |= (F::kGrid[i] >> (j % 4 * 8 + j / 4 * 4) & 7) << 4 * j;
      }
    }
    return grid;
  }

  __device__ uint32_t look_up(int i) const {
    static constexpr std::array<Entry, kEntries> kGrid = in_order();
    const uint32_t high = high_ >> i * kHighBits;
    uint32_t nibbles = F::kFlipsWholeEntries ? (high & 8) * 0x11111111 : 0;
#pragma unroll
    for (int j = 0; j < kEntriesInEight; ++j) {
      const uint32_t entry = (stored_.words[j] >> 8 * i & 255) | (high << 8 & kEntries - 1);
      nibbles |= uint32_t{kGrid[entry]} << 16 * j;
    }
    return nibbles;
  }

  Words stored_;
  uint32_t high_;
};

}  // namespace godwit::cuda::packing
